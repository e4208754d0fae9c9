//! The ByoCluster reconciler. There is nothing to provision: a cluster is ready once it has an endpoint. Its
//! failure domains are those of the hosts beside it.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    context::Context,
    moved, pool,
    queue::{Key, Pass},
    writes::with_finalizer,
};
use crate::api::{
    Object,
    cluster::{ByoCluster, DEFAULT_PORT, MAX_FAILURE_DOMAINS},
    condition::{self, PAUSED, READY, Verdict},
    core::{self, Cluster, CoreVersion},
    names::{self, CLUSTER_FINALIZER},
    reason::Reason,
};

pub async fn reconcile(ctx: Arc<Context>, key: Key) -> Pass {
    let Some(mut byo) = ctx.caches.byo_clusters.get(&key).filter(|byo| ctx.is_ours(byo)) else { return Ok(None) };
    if byo.annotation(names::MANAGED_BY).is_some() || byo.is_moving_out() {
        return Ok(None);
    }
    let owner = byo.core_owner("Cluster").map(|name| key.beside(name));
    let cluster = owner.as_ref().and_then(|owner| ctx.caches.clusters.get(owner));
    let paused = byo.has_paused_annotation() || cluster.as_ref().is_some_and(Cluster::is_paused);

    let moved = match &owner {
        Some(owner) if !paused && !byo.is_deleting() && !byo.status.ready => moved::refusal(&ctx, owner).await?,
        _ => None,
    };

    let ready = match &cluster {
        _ if paused => None,
        _ if byo.is_deleting() => {
            // Once the Cluster is gone nothing would delete its machines, or wake us.
            let machines =
                owner.filter(|_| cluster.is_some()).map(|owner| ctx.caches.byo_machines_by_cluster.under(&owner));
            let Some(count) = machines.map(|machines| machines.len()).filter(|count| *count > 0) else {
                ctx.update(&byo, &with_finalizer(&byo, CLUSTER_FINALIZER, false)).await?;
                return Ok(None);
            };
            let message =
                format!("Waiting for the cluster's {count} ByoMachines to go. Deleting the Cluster removes them");
            Some(Verdict::no(Reason::WaitingForMachines, message))
        }
        None => Some(Verdict::no(
            Reason::WaitingForOwner,
            "Waiting for a Cluster whose infrastructureRef names this object",
        )),
        Some(cluster) => {
            let mut wanted = with_finalizer(&byo, CLUSTER_FINALIZER, true);
            if let Some(endpoint) = wanted.spec.control_plane_endpoint.as_mut().filter(|endpoint| endpoint.port == 0) {
                endpoint.port = DEFAULT_PORT;
            }
            byo = ctx.update(&byo, &wanted).await?;
            Some(moved.clone().unwrap_or_else(|| readiness(&byo, cluster)))
        }
    };

    let (mut new, now) = (byo.clone(), Timestamp::now());
    if let Some(ready) = ready {
        // A control-plane provider may supply the endpoint, and some wait for the infrastructure first.
        new.status.ready |= cluster.is_some() && !byo.is_deleting() && moved.is_none();
        new.status.initialization.provisioned = new.status.ready;
        if new.status.ready && !byo.is_deleting() {
            let zones = pool::with_hosts(&ctx, &key.namespace, |hosts| {
                hosts.values_of(byo.spec.zone_label()).take(MAX_FAILURE_DOMAINS).map(str::to_owned).collect()
            });
            new.status.failure_domains = failure_domains(&byo, zones, ctx.core);
        }
        condition::set(&mut new.status.conditions, READY, &ready, now);
    }
    condition::set(&mut new.status.conditions, PAUSED, &Verdict::paused(paused), now);
    ctx.update_status(&byo, &new).await?;
    Ok(moved.map(|_| moved::LOOK_AGAIN))
}

fn readiness(byo: &ByoCluster, cluster: &Cluster) -> Verdict {
    let mut endpoints = byo.spec.control_plane_endpoint.iter().chain([&cluster.spec.control_plane_endpoint]);
    if endpoints.any(|endpoint| !endpoint.host.is_empty()) {
        return Verdict::yes(Reason::Provisioned);
    }
    let message = "Set spec.controlPlaneEndpoint.host to the control plane's virtual IP, load balancer or only host";
    Verdict::no(Reason::EndpointMissing, message)
}

/// The zones in the shape that the installed Cluster API reads. Any other shape stops it from reconciling the Cluster.
fn failure_domains(byo: &ByoCluster, zones: Vec<String>, core: CoreVersion) -> Value {
    let chosen = &byo.spec.control_plane_failure_domains;
    let mut domains = BTreeMap::new();
    for zone in chosen.iter().chain(&zones) {
        if domains.len() < MAX_FAILURE_DOMAINS {
            domains.insert(zone, chosen.is_empty() || chosen.contains(zone));
        }
    }
    // Cluster API may be upgraded under a running manager. It then rewrites its owner reference.
    let new_core = format!("{}/{}", core::GROUP, CoreVersion::V1beta2.as_str());
    let upgraded = byo.metadata.owner_references.iter().flatten().any(|owner| owner.api_version == new_core);
    if domains.is_empty() {
        Value::Null
    } else if core == CoreVersion::V1beta2 || upgraded {
        domains.iter().map(|(name, control_plane)| json!({"name": name, "controlPlane": control_plane})).collect()
    } else {
        domains.iter().map(|(name, control_plane)| (*name, json!({"controlPlane": control_plane}))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn the_shape_follows_an_upgrade_of_the_core() {
        let published = |version: &str, zones: &[&str]| {
            let owner =
                json!({"apiVersion": format!("cluster.x-k8s.io/{version}"), "kind": "Cluster", "name": "c", "uid": ""});
            let byo = from_value(json!({"metadata": {"ownerReferences": [owner]}})).unwrap();
            failure_domains(&byo, zones.iter().map(ToString::to_string).collect(), CoreVersion::V1beta1)
        };
        assert_eq!(published("v1beta1", &["a"]), json!({"a": {"controlPlane": true}}));
        assert_eq!(published("v1beta2", &["a"]), json!([{"name": "a", "controlPlane": true}]));
        assert_eq!(published("v1beta2", &[]), Value::Null);
    }

    #[test]
    fn the_control_planes_domains_are_published_however_many_others_there_are() {
        let byo = from_value(json!({"spec": {"controlPlaneFailureDomains": ["z", "z"]}})).unwrap();
        let domains = failure_domains(&byo, (0..150).map(|zone| zone.to_string()).collect(), CoreVersion::V1beta1);
        assert_eq!(domains.as_object().unwrap().len(), MAX_FAILURE_DOMAINS);
        assert_eq!([&domains["z"]["controlPlane"], &domains["0"]["controlPlane"]], [true, false]);
    }
}
