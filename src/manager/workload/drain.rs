//! Evicts a Node's pods, within their PodDisruptionBudgets.

use futures::{StreamExt, stream};
use kube::{
    api::{ListParams, PostParams},
    core::DynamicObject,
};
use serde_json::{Value, json};

use super::maintenance::{WorkloadCluster, failed};
use crate::{
    api::Object,
    client::{Diagnose, describe},
};

const CONCURRENT_EVICTIONS: usize = 8;
const PODS_NAMED: usize = 3;

#[derive(Debug, PartialEq)]
enum Treatment {
    Skip,
    Wait,
    Evict,
}

/// As Cluster API's own drain does it, and with its label.
fn treatment(pod: &DynamicObject) -> Treatment {
    let is_of_daemon_set = pod.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "DaemonSet");
    let has_ended = matches!(pod.data["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    match pod.label("cluster.x-k8s.io/drain") {
        _ if is_of_daemon_set || has_ended || pod.annotation("kubernetes.io/config.mirror").is_some() => {
            Treatment::Skip
        }
        Some("skip") => Treatment::Skip,
        Some("wait-completed") => Treatment::Wait,
        _ if pod.is_deleting() => Treatment::Wait,
        _ => Treatment::Evict,
    }
}

impl WorkloadCluster {
    /// Evicts what it can. It fails, and names the pods, until none is left.
    pub async fn drain(&self, node: &str) -> Result<(), String> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let mut pods = self.api("Pod", None).list(&on_node).await.map_err(failed("list pods"))?.items;
        pods.retain(|pod| treatment(pod) != Treatment::Skip);
        let evictions: Vec<_> = pods.iter().map(|pod| self.evict(pod)).collect();
        let mut left: Vec<_> = stream::iter(evictions).buffered(CONCURRENT_EVICTIONS).collect().await;
        // Those with a cause come first.
        left.sort_by_key(|line| !line.ends_with(')'));
        match left.len() {
            0 => Ok(()),
            count => {
                Err(format!("Pods left on Node {node}: {count}, such as {}", left[..count.min(PODS_NAMED)].join(", ")))
            }
        }
    }

    /// Returns the pod's name, with the cause if it must stay for now.
    async fn evict(&self, pod: &DynamicObject) -> String {
        let name = format!("{}/{}", pod.ns(), pod.name());
        if treatment(pod) != Treatment::Evict {
            return name;
        }
        let options = json!({"preconditions": {"uid": pod.metadata.uid}});
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}, "deleteOptions": options});
        let api = self.api("Pod", Some(pod.ns()));
        match api.create_subresource::<_, Value>("eviction", pod.name(), &PostParams::default(), &eviction).await {
            Err(error) if !error.is_not_found() && !error.is_conflict() => format!("{name} ({})", cause(&error)),
            _ => name,
        }
    }
}

/// A refusal's details name the budget.
fn cause(error: &kube::Error) -> String {
    let kube::Error::Api(status) = error else { return describe(error) };
    let cause = status.details.as_ref().and_then(|details| details.causes.first());
    cause.map_or_else(|| describe(error), |cause| cause.message.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_leaves_the_pods_that_belong_to_the_node() {
        let daemon_set = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "u"}]);
        for (metadata, phase, expected) in [
            (json!({}), "Running", Treatment::Evict),
            (json!({}), "Succeeded", Treatment::Skip),
            (json!({"ownerReferences": daemon_set}), "Running", Treatment::Skip),
            (json!({"annotations": {"kubernetes.io/config.mirror": "x"}}), "Running", Treatment::Skip),
            (json!({"labels": {"cluster.x-k8s.io/drain": "skip"}}), "Running", Treatment::Skip),
            (json!({"labels": {"cluster.x-k8s.io/drain": "wait-completed"}}), "Running", Treatment::Wait),
            (json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}), "Running", Treatment::Wait),
        ] {
            let pod = serde_json::from_value(json!({"metadata": metadata, "status": {"phase": phase}})).unwrap();
            assert_eq!(treatment(&pod), expected, "{metadata} {phase}");
        }
    }
}
