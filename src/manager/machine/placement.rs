//! When a machine may stand in line for a host, and what it asks for there.

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::{
        Object,
        cluster::ByoCluster,
        cluster_network::{ClusterRange, overlap},
        condition::Verdict,
        core::{Cluster, Machine},
        host::ByoHost,
        machine::{ByoMachine, Reuse},
        names,
        reason::Reason,
    },
    manager::{
        context::Context,
        pool::{self, Place},
        queue::Key,
        schedule::{Demand, Turn, Zone},
    },
};

/// Half of what a MachineHealthCheck allows a Node, or it would replace the machine and start the wait over.
const REUSE_TIMEOUT_SECONDS: i32 = 300;
/// For a host that is merely preferred.
const GRACE_SECONDS: i32 = 60;

/// What keeps the machine from asking for a host.
pub fn closed_gate(byo: &ByoMachine, machine: &Machine, cluster: &Cluster) -> Option<Verdict> {
    let (reason, message) = if byo.provider_id().is_some() {
        let message = "This machine has a providerID but no pick, so it claims no host. If v0.5.0 provisioned it, its \
                       ByoHost is gone, and its node is left alone. Otherwise remove providerID from its template and \
                       delete the Machine";
        (Reason::ProviderIDWithoutHost, message.into())
    } else if let Err(fault) = byo.spec.wishes.selector.check() {
        (Reason::InvalidSpec, format!("Correct spec.selector: {fault}"))
    } else if !cluster.infrastructure_provisioned() {
        let name = &cluster.spec.infrastructure_ref.name;
        (Reason::WaitingForClusterInfrastructure, format!("Waiting for ByoCluster {name} to be ready"))
    } else if machine.spec.bootstrap.data_secret_name.is_empty() {
        let after = if cluster.control_plane_initialized() {
            ""
        } else {
            ", which joining nodes get once the control plane is up"
        };
        (Reason::WaitingForBootstrapDataSecret, format!("Waiting for the Machine's bootstrap data{after}"))
    } else {
        return None;
    };
    Some(Verdict::no(reason, message))
}

fn byo_cluster(ctx: &Context, cluster: &Cluster) -> Option<ByoCluster> {
    ctx.caches.byo_clusters.get(&Key::new(cluster.ns(), &cluster.spec.infrastructure_ref.name))
}

/// The host's failure domain, as this cluster sees it.
pub fn zone<'a>(ctx: &Context, cluster: &Cluster, host: &'a ByoHost) -> Option<&'a str> {
    host.label(byo_cluster(ctx, cluster).unwrap_or_default().spec.zone_label())
}

pub fn demand(ctx: &Context, byo: &ByoMachine, machine: &Machine, cluster: &Cluster) -> Demand {
    let byo_cluster = byo_cluster(ctx, cluster);
    // A control-plane provider deals out every domain that we publish, also one where its template fits no host. What
    // a person asked for is binding.
    let unasked = |byo: &ByoCluster| {
        byo.spec.control_plane_failure_domains.is_empty() && byo.annotation(names::MANAGED_BY).is_none()
    };
    let dealt_out = machine.is_control_plane() && !cluster.spec.control_plane_ref.name.is_empty();
    let mut demand = Demand::new(&byo.spec.wishes, machine);
    demand.cluster_ranges = ranges_to_avoid(byo_cluster.as_ref(), cluster);
    // A cluster's ranges cannot change once it has nodes, and it must still scale and be upgraded. Without a ByoCluster
    // there would be no override.
    demand.refuses_overlap = !demand.cluster_ranges.is_empty()
        && byo_cluster.is_some()
        && ctx.caches.nodes_by_cluster.is_empty_under(&Key::of(cluster));
    demand.zone = Zone {
        advisory: dealt_out && byo_cluster.as_ref().is_some_and(unasked),
        label: byo_cluster.unwrap_or_default().spec.zone_label().into(),
        name: machine.spec.failure_domain.clone(),
    };
    demand.group = byo.group(cluster.name());
    let has_preference = demand.zone.advisory || byo.spec.wishes.host_reuse.is_some();
    demand.patient = has_preference && Timestamp::now() < end_of_patience(byo);
    demand
}

fn ranges_to_avoid(byo_cluster: Option<&ByoCluster>, cluster: &Cluster) -> Vec<ClusterRange> {
    let is_allowed = byo_cluster.is_some_and(|byo| byo.spec.allow_network_overlap);
    if is_allowed { Vec::new() } else { cluster.spec.cluster_network.ranges() }
}

/// For a host that a cluster has taken although their networks overlap.
pub fn overlap_warning(ctx: &Context, cluster: &Cluster, host: &ByoHost) -> Option<String> {
    let overlap = overlap(&ranges_to_avoid(byo_cluster(ctx, cluster).as_ref(), cluster), &host.subnets())?;
    Some(format!(
        "ByoHost {} is on {overlap}. Pods may not reach that subnet, and the host may lose its network. To accept \
         that, set spec.allowNetworkOverlap on the ByoCluster",
        host.name()
    ))
}

/// From then on the machine takes any host that fits.
pub fn end_of_patience(byo: &ByoMachine) -> Timestamp {
    let seconds = match byo.spec.wishes.host_reuse {
        Some(Reuse::Wait) => byo.spec.wishes.host_reuse_timeout_seconds.unwrap_or(REUSE_TIMEOUT_SECONDS),
        Some(Reuse::Prefer) | None => GRACE_SECONDS,
    };
    let created = byo.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0);
    created.checked_add(SignedDuration::from_secs(seconds.into())).unwrap_or(created)
}

/// Puts the machines that were waiting before this manager led back in line. Their passes would come in any order.
pub fn line_up(ctx: &Context) {
    let mut waiting: Vec<_> =
        ctx.caches.byo_machines.keys().into_iter().filter_map(|key| Some((recall(ctx, &key)?, key))).collect();
    waiting.sort_unstable_by(|((one, _), _), ((other, _), _)| one.cmp(other));
    for ((turn, demand), key) in waiting {
        let place = Place::of(ctx, &key);
        place.ask(turn, &demand);
        place.keep();
    }
}

/// Tells the pool of a host that is leaving, and returns what a machine without one asks. Its first pass corrects this.
fn recall(ctx: &Context, key: &Key) -> Option<(Turn, Demand)> {
    let byo = ctx.caches.byo_machines.get(key).filter(|byo| ctx.is_ours(byo))?;
    let machine = ctx.caches.machines.get(&key.beside(byo.core_owner("Machine")?))?;
    if let Some(pick) = &byo.spec.pick {
        let host = Key::new(byo.host_namespace(), &pick.host);
        if machine.is_deleting() && ctx.caches.hosts.get(&host).is_some_and(|host| byo.claim_on(&host).is_some()) {
            pool::host_is_leaving(ctx, &host);
        }
        return None;
    }
    let cluster = ctx.caches.clusters.get(&key.beside(&machine.spec.cluster_name))?;
    let is_held = byo.is_deleting() || machine.is_deleting() || byo.has_paused_annotation() || cluster.is_paused();
    (!is_held && closed_gate(&byo, &machine, &cluster).is_none())
        .then(|| (Turn::of(&byo, &machine), demand(ctx, &byo, &machine, &cluster)))
}
