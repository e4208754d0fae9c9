//! Adoption takes two steps: the ByoHost gets `spec.claim` from v0.5.0's labels, then its ByoMachine gets `spec.pick`.

use jiff::Timestamp;

use super::{Legacy, index::host_in_provider_id};
use crate::{
    api::{
        Object,
        condition::{ConditionUpdate, Conditions, READY},
        core::{Cluster, Machine},
        host::{ByoHost, Claim, random_id},
        legacy::{adoption, awaits_adoption, is_legacy},
        machine::{ByoMachine, Pick},
        names,
        reason::Reason,
    },
    manager::runtime::{Event, ObjectKey, Result, with_finalizer},
};

pub async fn adopt_host(legacy: &Legacy, host: &ByoHost) -> Result<Option<ByoHost>> {
    if !awaits_adoption(host) {
        return Ok(None);
    }
    let node_of = legacy.index.machine_with_provider_id_of(&ObjectKey::of(host));
    let mut adopted = adoption::adopted(host, node_of.as_deref(), random_id(), Timestamp::now());
    // After a downgrade, v0.5.0 drops our fields only from the objects that it writes, so `spec.pick` may be left.
    let namespace = adopted.machine_namespace().to_owned();
    if let Some(Claim { holder, .. }) = &mut adopted.spec.claim
        && let Some(byo_machine) = legacy.byo_machines.get(&ObjectKey::new(&namespace, &holder.byo_machine))
        && let Some(pick) = &byo_machine.spec.pick
        && (pick.host.as_str(), byo_machine.host_namespace()) == (host.name(), host.ns())
    {
        holder.id = pick.claim_id.clone();
        holder.machine = byo_machine.cluster_api_owner("Machine").unwrap_or(byo_machine.name()).into();
    }
    let adopted = legacy.hosts.update(host, &adopted.with_derived_fields()).await?;
    legacy.events.publish(&adopted, Event::normal("HostAdopted", "Taken over from v0.5.0"));
    Ok(Some(adopted))
}

/// Whether the host is between the two steps, and so is held by this ByoMachine although `spec.pick` does not say so.
pub fn is_about_to_pick(byo_machine: &ByoMachine, host: &ByoHost) -> bool {
    is_legacy(host) && adoption::was_claimed_for(byo_machine, host)
}

pub enum PickRecovery {
    /// The machine has `spec.pick` already, or had no host.
    NotNeeded,
    Recovered(Box<ByoMachine>),
    /// A host that may be the machine's has yet to be adopted. Until then the machine must neither claim a host nor
    /// lose its finalizer. There is a condition if the adoption needs an operator.
    WaitingForHost(Option<ConditionUpdate>),
}

pub async fn recover_pick(
    legacy: &Legacy,
    byo_machine: &ByoMachine,
    machine: Option<&Machine>,
    cluster: Option<&Cluster>,
) -> Result<PickRecovery> {
    if byo_machine.spec.pick.is_some() {
        return Ok(PickRecovery::NotNeeded);
    }
    let keys = legacy.hosts_of(&ObjectKey::of(byo_machine)).into_iter().chain(host_in_provider_id(byo_machine));
    let hosts: Vec<_> = keys.filter_map(|key| legacy.hosts.get(&key)).filter(is_legacy).collect();
    if let Some(host) = hosts.iter().find(|host| awaits_adoption(host)) {
        return Ok(PickRecovery::WaitingForHost(why_not_adopted(legacy, host)));
    }
    let Some(host) = adoption::host_to_keep(byo_machine, &hosts) else { return Ok(PickRecovery::NotNeeded) };

    // v0.5.0's labels lack some fields of a claim. Fill them in first: with `spec.pick` the agent gets its machineRef back.
    let mut completed = host.clone();
    let Some(claim) = &mut completed.spec.claim else { return Ok(PickRecovery::NotNeeded) };
    claim.bootstrapped |= byo_machine.provider_id().is_some();
    if let Some(owner) = byo_machine.cluster_api_owner("Machine") {
        claim.holder.machine = owner.into();
    }
    if let Some(machine) = machine {
        claim.holder.cluster = machine.spec.cluster_name.clone();
    }
    if let Some(cluster) = cluster.filter(|_| claim.endpoint.is_empty()) {
        claim.endpoint = cluster.spec.control_plane_endpoint.host.clone();
    }
    let claim_id = claim.holder.id.clone();
    legacy.hosts.update(host, &completed.with_derived_fields()).await?;

    // The API server refuses a new finalizer on an object that is being deleted.
    let mut picking = if byo_machine.is_deleting() {
        byo_machine.clone()
    } else {
        with_finalizer(byo_machine, names::MACHINE_FINALIZER, true)
    };
    let host_namespace = if host.ns() == byo_machine.ns() { "" } else { host.ns() }.into();
    picking.spec.pick = Some(Pick { host: host.name().into(), host_namespace, claim_id, abandoned: false });
    Ok(PickRecovery::Recovered(Box::new(legacy.byo_machines.update(byo_machine, &picking).await?)))
}

fn why_not_adopted(legacy: &Legacy, host: &ByoHost) -> Option<ConditionUpdate> {
    let why = match host.condition(READY).filter(|ready| ready.reason == Reason::RequestFailed.as_str()) {
        _ if !legacy.watch_filter.matches(host) => format!("Give it this manager's label {}", names::WATCH_FILTER),
        Some(failure) => failure.message.clone(),
        None => return None,
    };
    let message = format!("v0.5.0 gave this machine ByoHost {}, which is not adopted. {why}", ObjectKey::of(host));
    Some(ConditionUpdate::mark_false(Reason::WaitingForAdoption, message))
}
