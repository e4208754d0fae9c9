//! Whether a cluster may start on its control-plane endpoint, and whether a new machine would cost it that endpoint.

use std::time::Duration;

use jiff::Timestamp;

use super::context::Context;
use crate::{
    api::{
        Object,
        cluster::{ByoCluster, Endpoint},
        condition::ConditionUpdate,
        core::Cluster,
        machine::ByoMachine,
        names,
        reason::Reason,
    },
    manager::runtime::{ObjectKey, Result},
};

/// No watch shows the end of these waits.
pub const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The Cluster's endpoint, or the one that it is about to copy.
pub fn effective<'a>(cluster: &'a Cluster, byo_cluster: Option<&'a ByoCluster>) -> &'a Endpoint {
    let own = &cluster.spec.control_plane_endpoint;
    byo_cluster.and_then(|it| it.spec.control_plane_endpoint.as_ref()).filter(|_| own.host.is_empty()).unwrap_or(own)
}

/// One of the clusters that have the same endpoint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Contender {
    /// When its ByoCluster was created. `None`, which sorts first, once it runs or has a host.
    waits_since: Option<Timestamp>,
    cluster: ObjectKey,
}

impl Contender {
    fn of(ctx: &Context, key: ObjectKey, endpoint: &str) -> Option<Self> {
        let cluster = ctx.clusters.get(&key)?;
        let byo_cluster = ctx.byo_cluster_of(&cluster);
        if effective(&cluster, byo_cluster.as_ref()).normalized()? != endpoint {
            return None;
        }
        let has_started =
            cluster.control_plane_initialized() || ctx.byo_machines_of(&key).any(|it| it.spec.pick.is_some());
        let waits_since = if has_started { None } else { Some(byo_cluster?.metadata.creation_timestamp?.0) };
        Some(Self { waits_since, cluster: key })
    }

    /// A cluster that has started is never held up: it must still be able to replace its machines.
    fn gives_way_to<'a>(&self, all: &'a [Self]) -> Option<&'a Self> {
        all.iter().min().filter(|first| self.waits_since.is_some() && *first < self)
    }
}

/// Why the cluster must not start, if another was there first.
pub fn in_use(ctx: &Context, cluster: &Cluster, byo_cluster: Option<&ByoCluster>) -> Option<ConditionUpdate> {
    byo_cluster.filter(|it| !it.spec.allow_shared_endpoint && !cluster.control_plane_initialized())?;
    let (own, endpoint) = (ObjectKey::of(cluster), effective(cluster, byo_cluster).normalized()?);
    let names = ctx.indexes.clusters_by_endpoint.iter().flat_map(|index| index.names(&ObjectKey::new("", &endpoint)));
    let keys = names.filter_map(|name| name.split_once('/').map(|(namespace, name)| ObjectKey::new(namespace, name)));
    let others: Vec<_> = keys.filter(|key| *key != own).filter_map(|key| Contender::of(ctx, key, &endpoint)).collect();
    if others.is_empty() {
        return None;
    }
    let first = Contender::of(ctx, own, &endpoint)?.gives_way_to(&others)?;
    let message = format!(
        "Cluster {} has the endpoint {endpoint} already, and this one would take it away. Correct \
         spec.controlPlaneEndpoint. If the two can share it, set spec.allowSharedEndpoint on this ByoCluster",
        first.cluster
    );
    Some(ConditionUpdate::mark_false(Reason::EndpointInUse, message))
}

/// The host in a control-plane machine's `spec.pick`.
struct ControlPlaneHost {
    name: String,
    has_endpoint_address: bool,
}

impl ControlPlaneHost {
    fn of(ctx: &Context, byo_machine: &ByoMachine, endpoint: &str) -> Option<Self> {
        // The node runs on when its ByoHost is deleted, and the ByoMachine remembers its addresses.
        let has_endpoint_address = match ctx.host_held_by(byo_machine).filter(|host| host.has_reported()) {
            Some(host) => host.is_at(endpoint),
            None => byo_machine.status.addresses.iter().any(|it| it.address == endpoint),
        };
        Some(Self { name: byo_machine.spec.pick.as_ref()?.host.clone(), has_endpoint_address })
    }
}

/// A DNS name cannot be matched against addresses, so `spec.endpointOnHost` decides for a single host.
fn endpoint_holder(hosts: &[ControlPlaneHost], endpoint_on_host: bool) -> Option<&ControlPlaneHost> {
    match hosts {
        [only] if endpoint_on_host => Some(only),
        _ => hosts.iter().find(|host| host.has_endpoint_address),
    }
}

/// Why a new control-plane machine must wait, if Cluster API would then delete the one whose host is the endpoint.
pub async fn would_be_lost(
    ctx: &Context,
    cluster: &Cluster,
    byo_cluster: Option<&ByoCluster>,
) -> Result<Option<ConditionUpdate>> {
    let spec = byo_cluster.map(|it| it.spec.clone()).unwrap_or_default();
    let (key, endpoint) = (ObjectKey::of(cluster), &effective(cluster, byo_cluster).host);
    let is_leaving = |name: &str| ctx.machines.get(&key.sibling(name)).is_none_or(|machine| machine.is_deleting());
    let control_plane: Vec<_> = (ctx.byo_machines_of(&key))
        .filter(|it| {
            it.label(names::CONTROL_PLANE).is_some() && !it.cluster_api_owner("Machine").is_some_and(is_leaving)
        })
        .collect();
    let hosts: Vec<_> = control_plane.iter().filter_map(|it| ControlPlaneHost::of(ctx, it, endpoint)).collect();
    let holder = endpoint_holder(&hosts, spec.endpoint_on_host);
    // Without a control-plane provider, nothing deletes a Machine in return for a new one.
    let is_replaceable = !spec.allow_endpoint_host_replacement && !cluster.spec.control_plane_ref.name.is_empty();
    let Some(holder) = holder.filter(|_| is_replaceable) else { return Ok(None) };
    let replicas = ctx.kubeadm_control_plane(cluster).await?["spec"]["replicas"].as_u64();
    if replicas.is_some_and(|replicas| control_plane.len() as u64 <= replicas) {
        return Ok(None);
    }
    let message = format!(
        "This machine would replace the one on host {}, and the endpoint {endpoint} is that host's own: the cluster \
         would be lost. It takes no host, and the cluster runs on. Undo the change to the control plane, then delete \
         this new Machine. If you will move the endpoint yourself, set spec.allowEndpointHostReplacement on the ByoCluster",
        holder.name
    );
    Ok(Some(ConditionUpdate::mark_false(Reason::WouldReplaceEndpointHost, message)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_endpoint_is_held_by_the_host_with_its_address_or_by_the_only_one() {
        for (has_address, endpoint_on_host, expected) in [
            (&[][..], true, None),
            (&[false], false, None),
            (&[false], true, Some("0")),
            (&[true], false, Some("0")),
            (&[false, true], false, Some("1")),
            (&[false, false], true, None),
        ] {
            let host =
                |(index, has): (usize, &bool)| ControlPlaneHost { name: index.to_string(), has_endpoint_address: *has };
            let hosts: Vec<_> = has_address.iter().enumerate().map(host).collect();
            let holder = endpoint_holder(&hosts, endpoint_on_host).map(|host| host.name.as_str());
            assert_eq!(holder, expected, "{has_address:?} {endpoint_on_host}");
        }
    }

    #[test]
    fn the_cluster_that_has_started_keeps_the_endpoint_and_otherwise_the_older_one() {
        let contender = |name, second: Option<i64>| Contender {
            waits_since: second.map(|second| Timestamp::from_second(second).unwrap()),
            cluster: ObjectKey::new("n", name),
        };
        for (own, other, gives_way) in [
            (Some(1), None, true),
            (None, Some(1), false),
            (None, None, false),
            (Some(2), Some(1), true),
            (Some(1), Some(2), false),
            (Some(1), Some(1), true),
        ] {
            let others = [contender("a", other)];
            assert_eq!(contender("b", own).gives_way_to(&others).is_some(), gives_way, "{own:?} {other:?}");
        }
    }
}
