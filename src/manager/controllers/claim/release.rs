//! Releasing a host. A release resets it, so it is never requested on the basis of a cache.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    acquire::{is_in_journal, with_claim},
    api_server::ApiServer,
};
use crate::{
    api::{
        Object,
        condition::ConditionUpdate,
        host::{ByoHost, Claim, Release},
        host_state::command,
        machine::ByoMachine,
        names::{self, MACHINE_FINALIZER},
        reason::Reason,
    },
    manager::runtime::{Result, with_finalizer},
};

/// How far a ByoMachine's deletion has come.
#[derive(Debug)]
pub enum Deletion {
    /// An object is paused or being moved, or the ByoMachine does not have our finalizer.
    OnHold,
    Refused(ConditionUpdate),
    AwaitingAgent(Box<ByoHost>),
    Ended(ReleaseOutcome),
}

/// The state in which a deleted machine left its host.
#[derive(Debug, PartialEq)]
pub enum ReleaseOutcome {
    NoHost,
    Clean,
    Quarantined,
    Orphaned,
}

/// Takes the deletion of a ByoMachine as far as it can go now, and leaves its latest version in `byo_machine`.
pub async fn delete_machine(
    server: &impl ApiServer,
    byo_machine: &mut ByoMachine,
    now: Timestamp,
    is_overdue: impl Fn(&Release) -> bool,
) -> Result<Deletion> {
    let live = server.byo_machine(byo_machine.name()).await?;
    let Some(live) =
        live.filter(|live| live.is_deleting() && live.has_finalizer(MACHINE_FINALIZER) && !live.is_paused_or_moving())
    else {
        return Ok(Deletion::OnHold);
    };
    *byo_machine = live;
    let deletion = release_host(server, byo_machine, now, is_overdue).await?;
    if matches!(deletion, Deletion::Ended(_)) {
        server.update_byo_machine(byo_machine, &with_finalizer(byo_machine, MACHINE_FINALIZER, false)).await?;
    }
    Ok(deletion)
}

async fn release_host(
    server: &impl ApiServer,
    byo_machine: &ByoMachine,
    now: Timestamp,
    is_overdue: impl Fn(&Release) -> bool,
) -> Result<Deletion> {
    let Some(pick) = &byo_machine.spec.pick else { return Ok(Deletion::Ended(ReleaseOutcome::NoHost)) };
    let host = match server.host(&pick.host).await? {
        Some(host) if byo_machine.claim_on(&host).is_none() => server.fence(&pick.host).await?,
        host => host,
    };
    let Some(host) = host else { return Ok(Deletion::Ended(ReleaseOutcome::NoHost)) };
    let claim = match (byo_machine.claim_on(&host), host.claim_status()) {
        (Some(claim), _) => claim.clone(),
        (None, Some(claim_status)) if host.spec.claim.is_none() && is_in_journal(&host, byo_machine) => {
            Claim { holder: claim_status.holder.clone(), ..Claim::default() }
        }
        (None, _) => return Ok(Deletion::Ended(ReleaseOutcome::NoHost)),
    };
    let reset_commands = byo_machine.spec.requirements.reset_commands.clone();
    match &claim.release {
        Some(_) if host.has_released(&claim.holder.id) => Ok(Deletion::Ended(ReleaseOutcome::Clean)),
        Some(release) if is_overdue(release) => Ok(Deletion::Ended(ReleaseOutcome::Quarantined)),
        Some(_) if claim.reset_commands == reset_commands => Ok(Deletion::AwaitingAgent(Box::new(host))),
        Some(_) => {
            let corrected = with_claim(&host, Some(Claim { reset_commands, ..claim }));
            Ok(Deletion::AwaitingAgent(Box::new(server.update_host(&host, &corrected).await?)))
        }
        None => request_release(server, byo_machine, &host, Claim { reset_commands, ..claim }, now).await,
    }
}

async fn request_release(
    server: &impl ApiServer,
    byo_machine: &ByoMachine,
    host: &ByoHost,
    mut claim: Claim,
    now: Timestamp,
) -> Result<Deletion> {
    let cluster = server.cluster(&claim.holder.cluster).await?;
    let machine = server.machine(&claim.holder.machine).await?;
    let machine = machine.filter(|machine| machine.spec.infrastructure_ref.name == byo_machine.name());
    if cluster.is_some_and(|cluster| cluster.is_paused())
        || machine.as_ref().is_some_and(Object::is_moving_out)
        || host.is_moving_out()
    {
        return Ok(Deletion::OnHold);
    }
    let Some(machine) = machine else { return Ok(Deletion::Ended(ReleaseOutcome::Orphaned)) };
    // A terminating namespace may delete the ByoHost and the agent's Role at any moment, so a reset might never start.
    if server.namespace_is_terminating().await? {
        return Ok(Deletion::Ended(ReleaseOutcome::Orphaned));
    }
    let paused = |kind: &str, name: &str| {
        ConditionUpdate::mark_false(
            Reason::Paused,
            format!("Remove the annotation {} from {kind} {name}", names::PAUSED),
        )
    };
    let refusal = if machine.has_paused_annotation() {
        paused("Machine", machine.name())
    } else if !machine.is_deleting() {
        let message = format!(
            "Machine {} is not being deleted, so its node runs on, and nothing needs to be done. To wipe the node, \
             delete the Machine, or run {}",
            machine.name(),
            command("drain", host)
        );
        ConditionUpdate::mark_false(Reason::MachineNotDeleted, message)
    } else if let hooks @ [_, ..] = &machine.pending_hooks()[..] {
        ConditionUpdate::mark_false(
            Reason::WaitingForDeletionHooks,
            format!("Machine {} waits for {}", machine.name(), hooks.join(", ")),
        )
    } else if host.has_paused_annotation() {
        paused("ByoHost", host.name())
    } else {
        claim.release = Some(Release { requested_at: Time(now), skip_uninstall: false });
        let host = server.update_host(host, &with_claim(host, Some(claim))).await?;
        return Ok(Deletion::AwaitingAgent(Box::new(host)));
    };
    Ok(Deletion::Refused(refusal))
}

/// Removes `spec.claim` once the agent has confirmed the release and the machine is gone. Returns the host if it did.
///
/// Cluster API deletes the old Node by name after the ByoMachine, so until the Machine is gone too, a new Node on
/// this host could be deleted in its place.
pub async fn remove_released_claim(server: &impl ApiServer, host: &ByoHost) -> Result<Option<ByoHost>> {
    let released = |claim: &&Claim| claim.release.is_some() && host.has_released(&claim.holder.id);
    let Some(Claim { holder, .. }) = host.spec.claim.as_ref().filter(released) else { return Ok(None) };
    if server.byo_machine(&holder.byo_machine).await?.is_some_and(|byo_machine| byo_machine.picked(host.name(), holder))
        || server.machine(&holder.machine).await?.is_some_and(|machine| machine.is_deleting())
    {
        return Ok(None);
    }
    let mut free = with_claim(host, None);
    free.spec.uninstallation_script = None;
    server.update_host(host, &free).await.map(Some)
}
