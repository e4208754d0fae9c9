//! Claiming a host, so that no machine gets two hosts and no host two machines.
//!
//! A claim is written only over a version of the host that was read before the machine's pick was last known to
//! stand. Whoever gives a pick up first ends it (a mark, or the machine's deletion), then changes the host's version.
//! After that no claim for the pick can land, so the host as it then is tells the truth.

use super::server::Server;
use crate::{
    api::{
        Object, Reference,
        host::{ByoHost, Claim},
        machine::{ByoMachine, Pick, Reuse},
        names::{self, MACHINE_FINALIZER},
    },
    manager::{host::metadata, writes::with_finalizer},
};

/// Where a machine's pick stands.
#[derive(Debug)]
pub enum Standing {
    Held(Box<ByoHost>),
    /// The claim was missing, and has just been written.
    Claimed(Box<ByoHost>),
    /// The host is gone or has moved on, and the machine, being a node already, can take no other.
    Lost,
    /// The machine has changed, which starts another pass.
    Changed,
}

pub fn new_claim_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(20).collect()
}

/// The host with another claim, or none. Secrets belong to a claim that is still being set up, so they are dropped.
pub fn with_claim(host: &ByoHost, claim: Option<Claim>) -> ByoHost {
    let mut host = host.clone();
    // A Go agent needs the references for as long as the claim lasts. Its Role says whether it may follow them.
    if !(host.is_legacy() && host.spec.claim.is_some() && claim.is_some()) {
        host.spec.bootstrap_secret = None;
        host.spec.installation_secret = None;
    }
    host.spec.claim = claim;
    metadata::mirror_claim(&mut host);
    host
}

/// The host with a note of its machine's group. The note outlasts the claim, so that a successor can find the host.
pub fn with_group(mut host: ByoHost, byo: &ByoMachine) -> ByoHost {
    let Some(claim) = &host.spec.claim else { return host };
    let annotations = host.metadata.annotations.get_or_insert_default();
    annotations.insert(names::MACHINE_GROUP.into(), byo.group(&claim.holder.cluster));
    match byo.spec.wishes.host_reuse {
        Some(Reuse::Wait) => annotations.insert(names::KEEP_FOR_GROUP.into(), String::new()),
        Some(Reuse::Prefer) | None => annotations.remove(names::KEEP_FOR_GROUP),
    };
    host
}

/// Notes the pick on a machine that has none, then claims the host. `host` must have been read before this call.
pub async fn take(
    server: &impl Server,
    byo: &mut ByoMachine,
    host: &ByoHost,
    claim: Claim,
    bootstrap_secret: Option<Reference>,
) -> kube::Result<ByoHost> {
    let mut picking = with_finalizer(byo, MACHINE_FINALIZER, true);
    picking.spec.pick = Some(Pick { host: host.name().into(), claim_id: claim.holder.id.clone(), ..Pick::default() });
    *byo = server.update_byo_machine(byo, &picking).await?;

    let mut claimed = with_group(with_claim(host, Some(claim)), byo);
    claimed.spec.bootstrap_secret = bootstrap_secret;
    server.update_host(host, &claimed).await
}

/// Settles a pick that may have no claim behind it: finishes the claim, restores it, or gives the pick up.
pub async fn settle(
    server: &impl Server,
    byo: &mut ByoMachine,
    cached: Option<ByoHost>,
    terms: Claim,
    fits: impl Fn(&ByoHost) -> bool,
) -> kube::Result<Standing> {
    let Some(pick) = byo.spec.pick.clone() else { return Ok(Standing::Changed) };
    if let Some(host) = cached.filter(|host| byo.claim_on(host).is_some() && !pick.abandoned) {
        return hold(server, byo, host).await;
    }
    let host = server.host(&pick.host).await?;
    let current = server.byo_machine(byo.name()).await?;
    if current.is_none_or(|current| current.metadata.resource_version != byo.metadata.resource_version) {
        return Ok(Standing::Changed);
    }
    let is_node = byo.provider_id().is_some();
    // An agent never takes up a claim that it has released.
    let can_start = |host: &ByoHost| !is_node && !host.has_released(&pick.claim_id) && fits(host);
    match host {
        Some(host) if byo.claim_on(&host).is_some() => hold(server, byo, host).await,
        Some(host) if host.spec.claim.is_none() && !pick.abandoned && (carries(&host, byo) || can_start(&host)) => {
            let mut claim = terms;
            claim.holder.id = pick.claim_id;
            claim.bootstrapped = is_node || host.carried().is_some_and(|carried| carried.stage.kubeadm_succeeded());
            let host = server.update_host(&host, &with_group(with_claim(&host, Some(claim)), byo)).await?;
            Ok(Standing::Claimed(Box::new(host)))
        }
        _ if is_node => Ok(Standing::Lost),
        _ => give_up(server, byo, &pick.host).await,
    }
}

/// Whether the host's disk has this machine's claim, whatever its spec says.
pub fn carries(host: &ByoHost, byo: &ByoMachine) -> bool {
    host.carried().is_some_and(|carried| byo.picked(host.name(), &carried.holder))
}

async fn hold(server: &impl Server, byo: &mut ByoMachine, host: ByoHost) -> kube::Result<Standing> {
    let mut holding = with_finalizer(byo, MACHINE_FINALIZER, true);
    holding.spec.pick.iter_mut().for_each(|pick| pick.abandoned = false);
    *byo = server.update_byo_machine(byo, &holding).await?;
    Ok(Standing::Held(Box::new(host)))
}

async fn give_up(server: &impl Server, byo: &mut ByoMachine, host: &str) -> kube::Result<Standing> {
    let mut next = byo.clone();
    next.spec.pick.iter_mut().for_each(|pick| pick.abandoned = true);
    *byo = server.update_byo_machine(byo, &next).await?;

    if let Some(host) = server.fence(host).await?.filter(|host| byo.claim_on(host).is_some()) {
        return hold(server, byo, host).await;
    }
    let mut next = byo.clone();
    next.spec.pick = None;
    *byo = server.update_byo_machine(byo, &next).await?;
    Ok(Standing::Changed)
}
