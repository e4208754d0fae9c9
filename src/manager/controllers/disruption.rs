//! Taking a node out of service, and back. Whatever disrupts a node goes through here.
//!
//! The Machine is marked before anything else is changed and unmarked last, so either half can be repeated after a crash.

use jiff::{SignedDuration, Timestamp};
use kube::{
    Api,
    api::{ListParams, Patch},
    core::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::json;

use super::context::Context;
use crate::{
    api::{Object, condition::ConditionStatus, core::Machine, names},
    manager::{
        runtime::{ObjectKey, Result, WithStep, patch_params},
        workload::WorkloadCluster,
    },
};

/// KubeadmControlPlane reads the date again once this is gone.
const CERTIFICATES_EXPIRY: &str = "machine.cluster.x-k8s.io/certificates-expiry";
const INSPECTION_INTERVAL: SignedDuration = SignedDuration::from_secs(15);

/// `Err` says what the step still waits for.
pub type Progress = Result<(), String>;

/// For whom a node is out of service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause<'a> {
    Upgrade,
    Maintenance(&'a str),
}

pub fn cause(machine: &Machine) -> Option<Cause<'_>> {
    machine
        .annotation(names::DISRUPTED)
        .map(|name| if name.is_empty() { Cause::Upgrade } else { Cause::Maintenance(name) })
}

/// From the API server: the cache lacks their conditions, and a stale one could let two members go at once.
pub async fn machines_of(ctx: &Context, cluster: &ObjectKey) -> Result<Vec<Machine>> {
    let selector = ListParams::default().labels(&format!("{}={}", names::CLUSTER_NAME, cluster.name));
    let listed = machines(ctx, &cluster.namespace).list(&selector).await;
    Ok(listed.step("list the Machines of Cluster", cluster)?.items)
}

pub async fn connect(ctx: &Context, cluster: &ObjectKey) -> Result<WorkloadCluster, String> {
    ctx.workload.open(cluster).await.map_err(|cause| format!("Cannot reach the workload cluster: {cause}"))
}

/// `peers` are the Nodes of the other members of a control plane, which must be Ready.
pub async fn check_peers(workload: &WorkloadCluster, peers: &[String]) -> Progress {
    for peer in peers {
        workload.check_node(peer, None).await?;
    }
    Ok(())
}

/// Marks the Machine, and shields it from health checks.
pub async fn begin(ctx: &Context, machine: &Machine, by: Cause<'_>) -> Result<()> {
    if cause(machine) == Some(by) {
        return Ok(());
    }
    let mark = match by {
        Cause::Upgrade => "",
        Cause::Maintenance(name) => name,
    };
    let shield = machine.annotation(names::SKIP_REMEDIATION).unwrap_or(names::DISRUPTED);
    annotate(ctx, machine, json!({names::DISRUPTED: mark, names::SKIP_REMEDIATION: shield})).await
}

/// Cordons and drains the Machine's Node. With `draining_since`, its nodeDrainTimeoutSeconds counts from then.
pub async fn drain(workload: &WorkloadCluster, machine: &Machine, draining_since: Option<Timestamp>) -> Progress {
    let (node, timeout) = (&machine.status.node_ref.name, machine.spec.deletion.node_drain_timeout_seconds);
    let is_overdue =
        timeout > 0 && draining_since.is_some_and(|since| Timestamp::now().duration_since(since).as_secs() >= timeout);
    // The pods of a cluster's only node have nowhere to go.
    if machine.annotation(names::EXCLUDE_NODE_DRAINING).is_some() || !workload.has_several_nodes().await? {
        return Ok(());
    }
    workload.set_cordon(node, true).await?;
    if is_overdue { Ok(()) } else { workload.drain(node).await }
}

/// Once the Node is Ready, at this version if one is given, undoes [`drain`] and [`begin`].
pub async fn end(ctx: &Context, machine: &Machine, version: Option<&str>) -> Result<Progress> {
    let node = &machine.status.node_ref.name;
    let restored = async {
        let workload = connect(ctx, &ObjectKey::new(machine.ns(), &machine.spec.cluster_name)).await?;
        workload.check_node(node, version).await?;
        workload.set_cordon(node, false).await
    };
    if let Err(waiting) = restored.await {
        return Ok(Err(waiting));
    }
    let shield = machine.annotation(names::SKIP_REMEDIATION).filter(|value| *value != names::DISRUPTED);
    let unmarked =
        json!({names::DISRUPTED: null, names::INSPECTION_REQUESTED_AT: null, names::SKIP_REMEDIATION: shield});
    annotate(ctx, machine, unmarked).await.map(Ok)
}

/// KubeadmControlPlane reports etcd's health as Unknown while a Node has the taint `unreachable`, and does not notice
/// when that goes. Any change to the Machine makes it look again.
pub async fn request_inspection_if_due(ctx: &Context, machine: &Machine) -> Result<()> {
    let now = Timestamp::now();
    if !is_inspection_due(machine, now) {
        return Ok(());
    }
    annotate(ctx, machine, json!({names::INSPECTION_REQUESTED_AT: format!("{now:.0}")})).await
}

fn is_inspection_due(machine: &Machine, now: Timestamp) -> bool {
    let mut of_etcd = machine.status.conditions.iter().filter(|it| it.r#type.starts_with("Etcd"));
    let last = machine.annotation(names::INSPECTION_REQUESTED_AT).and_then(|time| time.parse().ok());
    cause(machine).is_some()
        && !machine.is_deleting()
        && of_etcd.any(|it| it.status == ConditionStatus::Unknown)
        && last.is_none_or(|last| now.duration_since(last).abs() >= INSPECTION_INTERVAL)
}

/// Has KubeadmControlPlane learn that the Machine's certificates are new.
pub async fn forget_certificates_expiry(ctx: &Context, machine: &Machine) -> Result<()> {
    let config = &machine.spec.bootstrap.config_ref;
    if !machine.is_control_plane() || config.kind != "KubeadmConfig" {
        return Ok(());
    }
    let kind = GroupVersionKind::gvk("bootstrap.cluster.x-k8s.io", ctx.core_version.as_str(), &config.kind);
    let api = Api::<DynamicObject>::namespaced_with(ctx.client.clone(), machine.ns(), &ApiResource::from_gvk(&kind));
    let patch = Patch::Merge(json!({"metadata": {"annotations": {CERTIFICATES_EXPIRY: null}}}));
    let patched = api.patch(&config.name, &patch_params(), &patch).await;
    patched.step("patch KubeadmConfig", ObjectKey::new(machine.ns(), &config.name)).map(drop)
}

pub async fn annotate(ctx: &Context, machine: &Machine, annotations: serde_json::Value) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"uid": machine.metadata.uid, "annotations": annotations}}));
    let patched = machines(ctx, machine.ns()).patch(machine.name(), &patch_params(), &patch).await;
    patched.step("patch Machine", ObjectKey::of(machine)).map(drop)
}

fn machines(ctx: &Context, namespace: &str) -> Api<Machine> {
    Api::namespaced_with(ctx.client.clone(), namespace, &ctx.core_version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inspection_is_requested_while_a_disrupted_members_health_is_unknown() {
        let now = "2026-01-01T00:01:00Z".parse().unwrap();
        for (mark, health, last, is_due) in [
            (names::DISRUPTED, "Unknown", "", true),
            (names::DISRUPTED, "Unknown", "2026-01-01T00:00:45Z", true),
            (names::DISRUPTED, "Unknown", "2026-01-01T00:00:46Z", false),
            (names::DISRUPTED, "Unknown", "2027-01-01T00:00:00Z", true),
            (names::DISRUPTED, "False", "", false),
            (names::DISRUPTED, "True", "", false),
            ("example.org/other", "Unknown", "", false),
        ] {
            let machine = json!({
                "metadata": {"annotations": {mark: "job", names::INSPECTION_REQUESTED_AT: last}},
                "status": {"conditions": [{"type": "EtcdPodHealthy", "status": health}]},
            });
            assert_eq!(is_inspection_due(&serde_json::from_value(machine.clone()).unwrap(), now), is_due, "{machine}");
        }
    }
}
