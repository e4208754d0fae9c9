//! A machine of v0.5.0 picks the host that it had.

use super::links;
use crate::{
    api::{
        Object,
        condition::{self, READY, Verdict},
        core::{Cluster, Machine},
        host::ByoHost,
        legacy::adoption,
        machine::{ByoMachine, Pick},
        names,
        reason::Reason,
    },
    manager::{context::Context, host::metadata, queue::Key, writes::with_finalizer},
};

pub enum Inheritance {
    /// The machine has its pick, or had no host.
    Settled,
    /// A host that may be the machine's has yet to be adopted. There is a verdict if that will not happen by itself.
    Awaited(Option<Verdict>),
}

/// Until this is settled the machine must neither claim a host nor go.
pub async fn inherit(
    ctx: &Context,
    byo: &mut ByoMachine,
    machine: Option<&Machine>,
    cluster: Option<&Cluster>,
) -> kube::Result<Inheritance> {
    if byo.spec.pick.is_some() {
        return Ok(Inheritance::Settled);
    }
    let keys = ctx.legacy.hosts_of(&Key::of(byo)).into_iter().chain(links::host_of_pickless_node(byo));
    let hosts: Vec<_> = keys.filter_map(|key| ctx.caches.hosts.get(&key)).filter(ByoHost::is_legacy).collect();
    if let Some(host) = hosts.iter().find(|host| host.awaits_adoption()) {
        return Ok(Inheritance::Awaited(obstacle(ctx, host)));
    }
    let Some(host) = adoption::inheritance(byo, &hosts) else { return Ok(Inheritance::Settled) };

    // v0.5.0's record lacks some of a claim. It is whole before the pick, on which the agent gets its machineRef back.
    let mut whole = host.clone();
    let Some(claim) = &mut whole.spec.claim else { return Ok(Inheritance::Settled) };
    claim.bootstrapped |= byo.provider_id().is_some();
    if let Some(owner) = byo.core_owner("Machine") {
        claim.holder.machine = owner.into();
    }
    if let Some(machine) = machine {
        claim.holder.cluster = machine.spec.cluster_name.clone();
    }
    if let Some(cluster) = cluster.filter(|_| claim.endpoint.is_empty()) {
        claim.endpoint = cluster.spec.control_plane_endpoint.host.clone();
    }
    let claim_id = claim.holder.id.clone();
    ctx.update(host, &metadata::derived(&whole)).await?;

    // What is being deleted takes no new finalizer.
    let mut picking = if byo.is_deleting() { byo.clone() } else { with_finalizer(byo, names::MACHINE_FINALIZER, true) };
    let host_namespace = if host.ns() == byo.ns() { "" } else { host.ns() }.into();
    picking.spec.pick = Some(Pick { host: host.name().into(), host_namespace, claim_id, abandoned: false });
    *byo = ctx.update(byo, &picking).await?;
    Ok(Inheritance::Settled)
}

fn obstacle(ctx: &Context, host: &ByoHost) -> Option<Verdict> {
    let failure =
        condition::find(&host.status.conditions, READY).filter(|it| it.reason == Reason::RequestFailed.as_str());
    let why = match failure {
        _ if !ctx.is_ours(host) => format!("Give it this manager's label {}", names::WATCH_FILTER),
        Some(failure) => failure.message.clone(),
        None => return None,
    };
    let message =
        format!("v0.5.0 gave this machine ByoHost {}/{}, which is not adopted. {why}", host.ns(), host.name());
    Some(Verdict::no(Reason::WaitingForAdoption, message))
}
