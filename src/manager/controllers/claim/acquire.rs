//! Writing a claim, and checking one that `spec.pick` names.

use super::api_server::ApiServer;
use crate::{
    api::{
        Object, Reference,
        core::Machine,
        host::{ByoHost, Claim, Holder, Stage},
        machine::{ByoMachine, HostReuse, Pick},
        names::{self, MACHINE_FINALIZER},
    },
    manager::runtime::{Result, with_finalizer},
};

/// The state of the claim that a machine's `spec.pick` names.
#[derive(Clone, Debug)]
pub enum ClaimState {
    Held(Box<ByoHost>),
    /// The claim has just been written, and is held.
    Written(Box<ByoHost>),
    /// The host is gone or has lost the claim. The machine has a providerID or is in the agent's journal, so it may
    /// claim no other.
    Lost,
    /// The ByoMachine has changed, so its watch will enqueue it again.
    Changed,
}

/// The host with another claim, or none. The Secret references are only needed until the bootstrap, so they go.
pub fn with_claim(host: &ByoHost, claim: Option<Claim>) -> ByoHost {
    let mut host = host.clone();
    // An agent without a journal needs them for as long as the claim lasts. Its Role decides if it may read the Secrets.
    if host.agent_features().journal || host.spec.claim.is_none() || claim.is_none() {
        host.spec.bootstrap_secret = None;
        host.spec.installation_secret = None;
    }
    host.spec.claim = claim;
    host.with_derived_fields()
}

/// The host with the machine-group annotation. It outlasts the claim, so that the group's next machine can find the host.
pub fn with_group(mut host: ByoHost, byo_machine: &ByoMachine) -> ByoHost {
    let Some(claim) = &host.spec.claim else { return host };
    let annotations = host.metadata.annotations.get_or_insert_default();
    annotations.insert(names::MACHINE_GROUP.into(), byo_machine.group(&claim.holder.cluster));
    match byo_machine.spec.requirements.host_reuse {
        Some(HostReuse::Wait) => annotations.insert(names::KEEP_FOR_GROUP.into(), String::new()),
        Some(HostReuse::Prefer) | None => annotations.remove(names::KEEP_FOR_GROUP),
    };
    host
}

/// Writes `spec.pick` on a machine that has none, then claims the host. `host` must have been read before this call.
pub async fn acquire(
    server: &impl ApiServer,
    byo_machine: &mut ByoMachine,
    host: &ByoHost,
    claim: Claim,
    bootstrap_secret: Option<Reference>,
) -> Result<ByoHost> {
    let mut picking = with_finalizer(byo_machine, MACHINE_FINALIZER, true);
    picking.spec.pick = Some(Pick { host: host.name().into(), claim_id: claim.holder.id.clone(), ..Pick::default() });
    *byo_machine = server.update_byo_machine(byo_machine, &picking).await?;

    let mut claimed = with_group(with_claim(host, Some(claim)), byo_machine);
    claimed.spec.bootstrap_secret = bootstrap_secret;
    server.update_host(host, &claimed).await
}

/// Checks that the host in `spec.pick` has the claim. If not, writes `claim`, or withdraws the pick.
pub async fn verify(
    server: &impl ApiServer,
    byo_machine: &mut ByoMachine,
    cached: Option<ByoHost>,
    mut claim: Claim,
    fits: impl Fn(&ByoHost) -> bool,
) -> Result<ClaimState> {
    let Some(pick) = byo_machine.spec.pick.clone() else { return Ok(ClaimState::Changed) };
    if let Some(host) =
        cached.filter(|host| byo_machine.claim_on(host).is_some() && !pick.abandoned && !is_hopeless(host))
    {
        return hold(server, byo_machine, host).await;
    }
    let host = server.host(&pick.host).await?;
    let current = server.byo_machine(byo_machine.name()).await?;
    if current.is_none_or(|current| current.metadata.resource_version != byo_machine.metadata.resource_version) {
        return Ok(ClaimState::Changed);
    }
    let is_node = byo_machine.provider_id().is_some();
    // An agent never accepts a claim that it has released.
    let can_start = |host: &ByoHost| !is_node && !host.has_released(&pick.claim_id) && fits(host);
    match host {
        Some(host) if byo_machine.claim_on(&host).is_some() && is_hopeless(&host) && !is_node => {
            server.update_host(&host, &with_claim(&host, None)).await?;
            abandon_pick(server, byo_machine, &pick.host).await
        }
        Some(host) if byo_machine.claim_on(&host).is_some() => hold(server, byo_machine, host).await,
        Some(host)
            if host.spec.claim.is_none()
                && !pick.abandoned
                && (is_in_journal(&host, byo_machine) || can_start(&host)) =>
        {
            claim.bootstrapped =
                is_node || host.claim_status().is_some_and(|claim_status| claim_status.stage.kubeadm_succeeded());
            let host = server.update_host(&host, &with_group(with_claim(&host, Some(claim)), byo_machine)).await?;
            Ok(ClaimState::Written(Box::new(host)))
        }
        Some(host) if !pick.abandoned && is_in_journal(&host, byo_machine) => Ok(ClaimState::Lost),
        _ if is_node => Ok(ClaimState::Lost),
        _ => abandon_pick(server, byo_machine, &pick.host).await,
    }
}

/// Whether the agent will never accept `spec.claim`, since it has another that nobody has asked it to release. Such a
/// claim was written on a status from a backup.
fn is_hopeless(host: &ByoHost) -> bool {
    let is_new = |claim: &&Claim| !claim.bootstrapped && claim.release.is_none();
    host.spec.claim.as_ref().filter(is_new).zip(host.claim_status()).is_some_and(|(claim, in_journal)| {
        in_journal.holder.id != claim.holder.id && in_journal.stage != Stage::Releasing
    })
}

/// The pick for a claim on one of these hosts that was made for this very machine. `kubectl replace` drops a pick, and
/// so does the restore of an etcd backup from before it.
pub fn lost_pick(byo_machine: &ByoMachine, machine: &Machine, hosts: &[ByoHost]) -> Option<Pick> {
    let claims = hosts.iter().flat_map(|host| host.live_claims().map(move |holder| (host, holder)));
    let is_own = |(host, holder): &(&ByoHost, &Holder)| {
        let has_its_node = names::host_of_provider_id(&machine.spec.provider_id) == Some(host.name());
        holder.byo_machine == byo_machine.name() && (byo_machine.has_made(&holder.id) || has_its_node)
    };
    // One that an agent has taken up comes before one that it may never take.
    let (host, holder) =
        claims.filter(is_own).min_by_key(|(host, holder)| host.status_of_claim(&holder.id).is_none())?;
    Some(Pick { host: host.name().into(), claim_id: holder.id.clone(), ..Pick::default() })
}

/// Writes a [`lost_pick`], with what else is lost along with it.
pub async fn restore_pick(
    server: &impl ApiServer,
    byo_machine: &ByoMachine,
    machine: &Machine,
    pick: Pick,
) -> Result<ByoMachine> {
    let mut restored = with_finalizer(byo_machine, MACHINE_FINALIZER, true);
    restored.spec.pick = Some(pick);
    if restored.provider_id().is_none() {
        restored.spec.requirements.provider_id = machine.spec.provider_id.clone();
    }
    server.update_byo_machine(byo_machine, &restored).await
}

/// Whether the agent reports this machine's claim in `status.agent.carries`, whatever `spec.claim` says.
pub fn is_in_journal(host: &ByoHost, byo_machine: &ByoMachine) -> bool {
    host.claim_status().is_some_and(|claim_status| byo_machine.picked(host.name(), &claim_status.holder))
}

async fn hold(server: &impl ApiServer, byo_machine: &mut ByoMachine, host: ByoHost) -> Result<ClaimState> {
    let mut holding = with_finalizer(byo_machine, MACHINE_FINALIZER, true);
    holding.spec.pick.iter_mut().for_each(|pick| pick.abandoned = false);
    *byo_machine = server.update_byo_machine(byo_machine, &holding).await?;
    Ok(ClaimState::Held(Box::new(host)))
}

async fn abandon_pick(server: &impl ApiServer, byo_machine: &mut ByoMachine, host: &str) -> Result<ClaimState> {
    let mut next = byo_machine.clone();
    next.spec.pick.iter_mut().for_each(|pick| pick.abandoned = true);
    *byo_machine = server.update_byo_machine(byo_machine, &next).await?;

    if let Some(host) = server.fence(host).await?.filter(|host| byo_machine.claim_on(host).is_some()) {
        return hold(server, byo_machine, host).await;
    }
    let mut next = byo_machine.clone();
    next.spec.pick = None;
    *byo_machine = server.update_byo_machine(byo_machine, &next).await?;
    Ok(ClaimState::Changed)
}
