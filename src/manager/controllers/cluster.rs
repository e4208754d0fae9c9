//! The ByoCluster controller. There is nothing to provision: a cluster is ready once it has an endpoint. Its failure
//! domains are those of the hosts in its namespace.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{context::Context, endpoint, moved};
use crate::api::{
    Object,
    cluster::{ByoCluster, DEFAULT_PORT, Endpoint, MAX_FAILURE_DOMAINS},
    condition::{ConditionUpdate, Conditions, PAUSED, READY},
    core::{self, Cluster, CoreVersion},
    names::{self, CLUSTER_FINALIZER},
    reason::Reason,
};
use crate::artifacts;
use crate::manager::runtime::{Action, ObjectKey, Result, with_finalizer};

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(mut byo_cluster) = ctx.byo_clusters.get(&key).filter(|byo_cluster| ctx.manages(byo_cluster)) else {
        return Ok(Action::AwaitChange);
    };
    if byo_cluster.annotation(names::MANAGED_BY).is_some() || byo_cluster.is_moving_out() {
        return Ok(Action::AwaitChange);
    }
    let owner = byo_cluster.cluster_api_owner("Cluster").map(|name| key.sibling(name));
    let cluster = owner.as_ref().and_then(|owner| ctx.clusters.get(owner));
    let paused = byo_cluster.has_paused_annotation() || cluster.as_ref().is_some_and(Cluster::is_paused);

    let mut held_back = match &owner {
        Some(owner) if !paused && !byo_cluster.is_deleting() && !byo_cluster.status.ready => {
            moved::check(&ctx, owner).await?
        }
        _ => None,
    };

    let ready = match &cluster {
        _ if paused => None,
        _ if byo_cluster.is_deleting() => {
            // Once the Cluster is gone nothing would delete its machines, or enqueue this object.
            let machines =
                owner.filter(|_| cluster.is_some()).map(|owner| ctx.indexes.byo_machines_by_cluster.names(&owner));
            let Some(count) = machines.map(|machines| machines.len()).filter(|count| *count > 0) else {
                ctx.byo_clusters.update(&byo_cluster, &with_finalizer(&byo_cluster, CLUSTER_FINALIZER, false)).await?;
                return Ok(Action::AwaitChange);
            };
            let message = format!(
                "This object stays while the cluster has its {count} ByoMachines, which run on until the Cluster is deleted"
            );
            Some(ConditionUpdate::mark_false(Reason::WaitingForMachines, message))
        }
        None => Some(ConditionUpdate::mark_false(
            Reason::WaitingForOwner,
            "Waiting for a Cluster whose infrastructureRef names this object",
        )),
        Some(cluster) => {
            let mut wanted = with_finalizer(&byo_cluster, CLUSTER_FINALIZER, true);
            if let Some(endpoint) = wanted.spec.control_plane_endpoint.as_mut().filter(|endpoint| endpoint.port == 0) {
                endpoint.port = DEFAULT_PORT;
            }
            byo_cluster = ctx.byo_clusters.update(&byo_cluster, &wanted).await?;
            // Cluster API copies the endpoint once the cluster is ready, and never again.
            held_back =
                held_back.or(invalid_endpoint(&byo_cluster)).or(endpoint::in_use(&ctx, cluster, Some(&byo_cluster)));
            Some(held_back.clone().unwrap_or_else(|| readiness(&byo_cluster, cluster)))
        }
    };

    let (mut new, now) = (byo_cluster.clone(), Timestamp::now());
    if let Some(ready) = ready {
        // A control-plane provider may supply the endpoint, and some wait for the infrastructure first.
        new.status.ready |= cluster.is_some() && !byo_cluster.is_deleting() && held_back.is_none();
        new.status.initialization.provisioned = new.status.ready;
        if new.status.ready && !byo_cluster.is_deleting() {
            let domains_of_hosts = ctx.scheduler.with_hosts(&key.namespace, |hosts| {
                hosts
                    .values_of(byo_cluster.spec.failure_domain_label_key())
                    .take(MAX_FAILURE_DOMAINS)
                    .map(str::to_owned)
                    .collect()
            });
            new.status.failure_domains = failure_domains(&byo_cluster, domains_of_hosts, ctx.core_version);
        }
        new.set_condition(READY, &ready, now);
    }
    new.set_condition(PAUSED, &ConditionUpdate::paused(paused), now);
    ctx.byo_clusters.update_status(&byo_cluster, &new).await?;
    Ok(held_back.map(|_| endpoint::POLL_INTERVAL).into())
}

fn invalid_endpoint(byo_cluster: &ByoCluster) -> Option<ConditionUpdate> {
    let fault = byo_cluster.spec.control_plane_endpoint.as_ref()?.check().err()?;
    Some(ConditionUpdate::mark_false(Reason::InvalidSpec, format!("Correct spec.controlPlaneEndpoint.host: {fault}")))
}

fn readiness(byo_cluster: &ByoCluster, cluster: &Cluster) -> ConditionUpdate {
    if let Err(fault) = artifacts::check_mirror(&byo_cluster.spec.installer_mirror) {
        return ConditionUpdate::mark_false(Reason::InvalidSpec, format!("Correct spec.installerMirror: {fault}"));
    }
    let own = byo_cluster.spec.control_plane_endpoint.as_ref().and_then(Endpoint::normalized);
    match (own, cluster.spec.control_plane_endpoint.normalized()) {
        (Some(own), Some(copied)) if own != copied => {
            let message = format!(
                "spec.controlPlaneEndpoint is {own}, which has no effect: Cluster {} has {copied}, and its certificates \
                 and nodes use that. Change it back. Another endpoint takes a new cluster",
                cluster.name()
            );
            return ConditionUpdate::mark_false(Reason::EndpointChanged, message);
        }
        (None, None) => {}
        _ => return ConditionUpdate::mark_true(Reason::Provisioned),
    }
    let message = match cluster.spec.control_plane_ref.kind.as_str() {
        "KamajiControlPlane" => {
            "Waiting for Kamaji to set spec.controlPlaneEndpoint. If it does not, see the conditions of the \
             KamajiControlPlane: its provider needs kamaji-rbac.yaml, and ByoCluster in --dynamic-infrastructure-clusters"
        }
        _ => "Set spec.controlPlaneEndpoint.host to the control plane's virtual IP, load balancer or only host",
    };
    ConditionUpdate::mark_false(Reason::EndpointMissing, message)
}

/// The failure domains in the shape that the installed Cluster API reads. Any other shape stops it from reconciling the Cluster.
fn failure_domains(byo_cluster: &ByoCluster, domains_of_hosts: Vec<String>, core: CoreVersion) -> Value {
    let chosen = &byo_cluster.spec.control_plane_failure_domains;
    let mut domains = BTreeMap::new();
    for domain in chosen.iter().chain(&domains_of_hosts) {
        if domains.len() < MAX_FAILURE_DOMAINS {
            domains.insert(domain, chosen.is_empty() || chosen.contains(domain));
        }
    }
    // Cluster API may be upgraded under a running manager. It then rewrites its owner reference.
    let new_core = format!("{}/{}", core::GROUP, CoreVersion::V1beta2.as_str());
    let upgraded = byo_cluster.metadata.owner_references.iter().flatten().any(|owner| owner.api_version == new_core);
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
    fn ready_names_what_is_wrong_with_the_spec() {
        let at = |host: &str| json!({"controlPlaneEndpoint": {"host": host}});
        for (own, copied, reason) in [
            (json!({}), json!({}), Reason::EndpointMissing),
            (json!({}), at("a"), Reason::Provisioned),
            (at("A"), at("a"), Reason::Provisioned),
            (at("b"), at("a"), Reason::EndpointChanged),
            (json!({"installerMirror": "htp:/x"}), at("a"), Reason::InvalidSpec),
        ] {
            let ready =
                readiness(&from_value(json!({"spec": own})).unwrap(), &from_value(json!({"spec": copied})).unwrap());
            assert_eq!(ready.reason, reason, "{own} {copied}");
        }
    }

    #[test]
    fn the_shape_follows_an_upgrade_of_the_core() {
        let published = |version: &str, domains_of_hosts: &[&str]| {
            let owner =
                json!({"apiVersion": format!("cluster.x-k8s.io/{version}"), "kind": "Cluster", "name": "c", "uid": ""});
            let byo_cluster = from_value(json!({"metadata": {"ownerReferences": [owner]}})).unwrap();
            failure_domains(
                &byo_cluster,
                domains_of_hosts.iter().map(ToString::to_string).collect(),
                CoreVersion::V1beta1,
            )
        };
        assert_eq!(published("v1beta1", &["a"]), json!({"a": {"controlPlane": true}}));
        assert_eq!(published("v1beta2", &["a"]), json!([{"name": "a", "controlPlane": true}]));
        assert_eq!(published("v1beta2", &[]), Value::Null);
    }

    #[test]
    fn the_control_planes_domains_are_published_however_many_others_there_are() {
        let byo_cluster = from_value(json!({"spec": {"controlPlaneFailureDomains": ["z", "z"]}})).unwrap();
        let domains =
            failure_domains(&byo_cluster, (0..150).map(|domain| domain.to_string()).collect(), CoreVersion::V1beta1);
        assert_eq!(domains.as_object().unwrap().len(), MAX_FAILURE_DOMAINS);
        assert_eq!([&domains["z"]["controlPlane"], &domains["0"]["controlPlane"]], [true, false]);
    }
}
