//! The next step from a new ByoMachine to a Node with a providerID, as a pure function.

use std::time::Duration;

use super::snapshot::{NodeDeletion, Snapshot};
use crate::{
    api::{
        Object, Reference,
        agent_protocol::InstallMode,
        condition::{Condition, ConditionUpdate, Conditions, HOST_READY, READY},
        host::{ByoHost, Claim, Feature, Phase},
        machine::Pick,
        names,
        reason::Reason,
    },
    manager::{
        controllers::{
            claim::{ClaimState, lost_pick, with_claim, with_group},
            host,
            machine::{installer::NoSecret, outcome::Outcome, placement},
            moved,
        },
        legacy,
        scheduler::{Candidate, HostRequest, ScheduleResult},
        workload::{Node, NodeChange, NodeLookup},
    },
};

const INSTALLER_POLL_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    // These fill in a field of `StepResults`, and are followed by another decision.
    CheckForMove,
    CreateInstallerConfig(&'a Reference),
    Schedule(Box<HostRequest>),
    ListClaimedHosts,
    FindNodes(&'a ByoHost),
    Claim {
        host: &'a ByoHost,
        bootstrap_secret: Option<Box<Reference>>,
    },
    VerifyClaim,
    DeleteOldNode {
        host: &'a ByoHost,
        node: &'a Node,
    },
    GetInstallationSecret,
    UpdateHost {
        old: &'a ByoHost,
        new: Box<ByoHost>,
    },

    // These end the reconcile.
    RestorePick(Pick),
    /// `meanwhile` is the outcome, unless the last attempt at this change has failed.
    ChangeNode {
        node: &'a Node,
        change: NodeChange,
        meanwhile: Outcome,
    },
    /// Copies the Node's providerID to the ByoMachine, which is then provisioned.
    SetProviderId(&'a Node),
    /// The machine is provisioned, and needs no more news of its Node.
    StopWatchingNodes,
    /// The machine keeps its position in the scheduling queue. After any other step it leaves the queue.
    StayQueued(Outcome),
    Report(Outcome),
}

pub fn decide(snapshot: &Snapshot) -> Step<'_> {
    match (&snapshot.results.claim, &snapshot.byo_machine.spec.pick) {
        (None, None) => claim_a_host(snapshot),
        (None, Some(_)) => Step::VerifyClaim,
        (Some(ClaimState::Held(host) | ClaimState::Written(host)), _) => provision_host(snapshot, host),
        (Some(ClaimState::Lost), Some(pick)) => {
            let message = format!(
                "ByoHost {} is gone or no longer has this claim. The node is left alone, and is tied to this machine \
                 again once its agent is enrolled here and the host has no other claim. If the node is gone, delete \
                 the Machine",
                pick.host
            );
            Step::Report(Outcome::waiting(Reason::HostMissing, message))
        }
        (Some(ClaimState::Lost), None) | (Some(ClaimState::Changed), _) => Step::Report(Outcome::Unchanged),
    }
}

fn claim_a_host(snapshot: &Snapshot) -> Step<'_> {
    let Snapshot { byo_machine, owners, results, now, .. } = snapshot;
    if let Some(pick) =
        lost_pick(byo_machine, &owners.machine, results.claimed_hosts.as_ref().unwrap_or(&snapshot.claimed_hosts))
    {
        return Step::RestorePick(pick);
    }
    if owners.machine.is_deleting() {
        return Step::Report(Outcome::Unchanged);
    }
    match &results.moved {
        // A Cluster that was applied again has an empty status, so one that is up is spared the request.
        None if !owners.cluster.is_up() => return Step::CheckForMove,
        Some(Some(moved)) => return Step::Report(Outcome::RequeueAfter(moved.clone(), moved::POLL_INTERVAL)),
        None | Some(None) => {}
    }
    if let Some(outcome) = &snapshot.held_back {
        return Step::Report(outcome.clone());
    }
    if let Some(gate) = placement::scheduling_gate(byo_machine, owners) {
        return Step::Report(Outcome::Waiting(gate));
    }
    // Installers expect their config to exist before the claim. A machine that is queued has asked for it already.
    let is_queued = matches!(
        byo_machine.condition_reason(READY),
        Some(Reason::BYOHostsUnavailable | Reason::WaitingForReturningHost)
    );
    if let Some(template) = byo_machine.spec.requirements.installer()
        && !is_queued
        && results.installer_config.is_none()
    {
        return Step::CreateInstallerConfig(template);
    }
    let installer_fault = match &results.installer_config {
        Some(Err(NoSecret::Unusable(fault))) => Some(fault),
        Some(Ok(()) | Err(NoSecret::Waiting(_))) | None => None,
    };
    let Some((request, result)) = &results.scheduled else {
        let mut request = placement::host_request(byo_machine, owners, *now);
        request.installer_is_unusable = installer_fault.is_some();
        return Step::Schedule(Box::new(request));
    };

    let namespace = byo_machine.ns();
    match result {
        ScheduleResult::Unschedulable { .. } | ScheduleResult::AwaitHost { .. }
            if let Some(fault) = installer_fault =>
        {
            Step::StayQueued(Outcome::RequeueAfter(fault.clone(), INSTALLER_POLL_INTERVAL))
        }
        ScheduleResult::Unschedulable { diagnosis } => {
            let message =
                format!("{diagnosis}. Enroll or free a host in this namespace; see `byohctl host list -n {namespace}`");
            Step::StayQueued(Outcome::waiting(Reason::BYOHostsUnavailable, message))
        }
        ScheduleResult::AwaitHost { host, why } => {
            let deadline = placement::preference_deadline(byo_machine);
            let message = format!(
                "Waiting for host {host}, which {why}. At {deadline} any host will do; to go on now, run `byohctl host \
                 cordon {host} -n {namespace}`"
            );
            let condition = ConditionUpdate::mark_false(Reason::WaitingForReturningHost, message);
            Step::StayQueued(Outcome::RequeueAfter(
                condition,
                now.duration_until(deadline).try_into().unwrap_or_default(),
            ))
        }
        // The spec has been rewritten, so it may have had a pick whose claim the cache does not show yet.
        ScheduleResult::Reserved(_) if byo_machine.metadata.generation > Some(1) && results.claimed_hosts.is_none() => {
            Step::ListClaimedHosts
        }
        ScheduleResult::Reserved(_) => {
            // The claim has this version of the host as its precondition, so it is this version that must fit.
            let Some(host) = results.reserved_host.as_ref().filter(|host| Candidate::of(host, true).fits(request))
            else {
                return Step::StayQueued(Outcome::RequeueNow);
            };
            match old_nodes(snapshot) {
                OldNodes::NotLookedUp => Step::FindNodes(host),
                OldNodes::Connecting => Step::StayQueued(Outcome::Unchanged),
                OldNodes::None => Step::Claim { host, bootstrap_secret: bootstrap_secret(snapshot).map(Box::new) },
                OldNodes::Found(_) | OldNodes::Unreachable(_) => Step::Claim { host, bootstrap_secret: None },
            }
        }
    }
}

fn provision_host<'a>(snapshot: &'a Snapshot, host: &'a ByoHost) -> Step<'a> {
    let Snapshot { byo_machine, results, .. } = snapshot;
    let Some(claim) = &host.spec.claim else { return Step::Report(Outcome::Unchanged) };
    if claim.release.is_some() {
        let message = format!("Host {} was released under this machine. Delete the Machine", host.name());
        return Step::Report(Outcome::waiting(Reason::HostReleased, message));
    }
    let is_node = byo_machine.provider_id().is_some();
    // Backfill the machine-group annotation on claims that lack it, and pass on an edit of spec.resetCommands.
    let mut current = host.clone();
    if !host.is_paused_or_moving() {
        current = with_group(current, byo_machine);
        current
            .spec
            .claim
            .iter_mut()
            .for_each(|it| it.reset_commands = byo_machine.spec.requirements.reset_commands.clone());
    }
    let Desired { host: desired, blocked } = if claim.bootstrapped {
        Desired { host: current, blocked: None }
    } else if is_node || host.protocol().kubeadm_succeeded(host, &claim.holder.id) {
        let bootstrapped =
            current.spec.claim.clone().map(|it| Claim { bootstrapped: true, old_node: String::new(), ..it });
        Desired { host: with_claim(&current, bootstrapped), blocked: None }
    } else if host.ns() != byo_machine.ns() {
        let message = format!(
            "v0.5.0 gave this machine host {}/{}, which may no longer read the Secrets of this namespace. Delete the \
             Machine, and enroll hosts here",
            host.ns(),
            host.name()
        );
        Desired { host: current, blocked: Some(Outcome::waiting(Reason::ClaimAcrossNamespaces, message)) }
    } else {
        match prepare_bootstrap(snapshot, host, claim, current) {
            Ok(desired) => desired,
            Err(first) => return first,
        }
    };
    if desired != *host && !results.host_updated {
        return Step::UpdateHost { old: host, new: Box::new(desired) };
    }
    if let Some(blocked) = blocked {
        return Step::Report(blocked);
    }

    let state = host::status::state(host, results.connectivity, true, false);
    match state.phase {
        Phase::Provisioned if is_node && node_has_labels(snapshot, host) => Step::StopWatchingNodes,
        Phase::Provisioned => link_node(snapshot, host, claim),
        Phase::Pending
        | Phase::Available
        | Phase::Provisioning
        | Phase::Failed
        | Phase::Releasing
        | Phase::Quarantined
        | Phase::Orphaned => {
            Step::Report(Outcome::waiting(state.ready.reason, format!("Host {}: {}", host.name(), state.ready.message)))
        }
    }
}

/// The ByoHost as it should be now, and what keeps its agent from going on, if anything does.
struct Desired {
    host: ByoHost,
    blocked: Option<Outcome>,
}

/// Gives the agent each Secret once it may use it, and lets it try again after a reset. `Err` is a step that must
/// run before this can be decided.
fn prepare_bootstrap<'a>(
    snapshot: &'a Snapshot,
    host: &'a ByoHost,
    claim: &Claim,
    mut desired: ByoHost,
) -> Result<Desired, Step<'a>> {
    let (needs_data, awaited_reset) = (host.spec.bootstrap_secret.is_none(), host.awaited_reset());
    let mut blocked = None;
    // `kubeadm join` fails while a Node of the host's name exists.
    if needs_data || awaited_reset.is_some() {
        let allow_retry = |desired: &mut ByoHost| {
            if let Some(claim) = &mut desired.spec.claim {
                claim.observed_resets = awaited_reset.or(claim.observed_resets);
                claim.old_node.clear();
            }
        };
        match old_nodes(snapshot) {
            OldNodes::NotLookedUp => return Err(Step::FindNodes(host)),
            OldNodes::Connecting => {}
            OldNodes::None => {
                desired.spec.bootstrap_secret = desired.spec.bootstrap_secret.or(bootstrap_secret(snapshot));
                allow_retry(&mut desired);
            }
            OldNodes::Unreachable(unreachable) => {
                blocked = needs_data.then(|| Outcome::Waiting(unreachable.clone()));
                // The cluster may be unreachable until this very host is its control plane again.
                allow_retry(&mut desired);
            }
            OldNodes::Found(node) if !is_confirmed_as_old(host, claim, node) => {
                if let Some(claim) = desired.spec.claim.as_mut().filter(|_| host.declares(Feature::ConfirmOldNode)) {
                    claim.old_node = node.version();
                }
            }
            OldNodes::Found(node) => {
                let origin = if awaited_reset.is_some() { "a failed bootstrap" } else { "the host's earlier claim" };
                let message = format!("Removing Node {}, left from {origin}", node.name);
                blocked = match &snapshot.results.old_node {
                    None => return Err(Step::DeleteOldNode { host, node }),
                    Some(NodeDeletion::Started) => Some(Outcome::waiting(Reason::RemovingOldNode, message)),
                    Some(NodeDeletion::Failed(failure)) => Some(Outcome::Waiting(failure.clone())),
                    Some(NodeDeletion::Skipped) => None,
                };
            }
        }
    }

    let requirements = &snapshot.byo_machine.spec.requirements;
    match host.agent_features().installation {
        InstallMode::Skip | InstallMode::Unknown => {}
        InstallMode::ScriptsOnly { .. } if !requirements.has_script_installer() => {
            blocked = blocked.or(legacy::missing_installer(host, requirements).map(Outcome::Waiting));
        }
        InstallMode::Required | InstallMode::ScriptsOnly { .. } if host.spec.installation_secret.is_some() => {}
        InstallMode::Required | InstallMode::ScriptsOnly { .. } => match snapshot.results.installation_secret.clone() {
            None => return Err(Step::GetInstallationSecret),
            Some(Ok(secret)) => desired.spec.installation_secret = Some(secret),
            Some(Err(NoSecret::Waiting(condition))) => blocked = Some(Outcome::Waiting(condition)),
            Some(Err(NoSecret::Unusable(condition))) => {
                blocked = Some(Outcome::RequeueAfter(condition, INSTALLER_POLL_INTERVAL));
            }
        },
    }
    Ok(Desired { host: desired, blocked })
}

/// Whether the host has taken up the claim, and has said that it is not this Node.
///
/// Any status may be from an etcd backup, and the host a node by now. Only an answer that names this version of the
/// Node cannot be older than the Node.
fn is_confirmed_as_old(host: &ByoHost, claim: &Claim, node: &Node) -> bool {
    let id = &claim.holder.id;
    host.protocol().awaits_bootstrap(host, id)
        && if host.declares(Feature::ConfirmOldNode) {
            host.status_of_claim(id).is_some_and(|status| status.old_node == node.version())
        } else {
            host.awaited_reset().is_some() || node.provider_id != names::provider_id(host.name(), id)
        }
}

fn bootstrap_secret(snapshot: &Snapshot) -> Option<Reference> {
    let name = &snapshot.owners.machine.spec.bootstrap.data_secret_name;
    (!name.is_empty()).then(|| Reference::secret(snapshot.byo_machine.ns(), name))
}

/// The Nodes that a host has left in the workload cluster, from before its next bootstrap.
enum OldNodes<'a> {
    NotLookedUp,
    Connecting,
    Unreachable(&'a ConditionUpdate),
    None,
    Found(&'a Node),
}

/// Before its control plane is initialized a cluster has no Nodes. The Cluster's status may have been lost, though,
/// so a worker looks all the same.
fn old_nodes(Snapshot { owners, results, .. }: &Snapshot) -> OldNodes<'_> {
    let is_initialized = owners.cluster.control_plane_initialized();
    match &results.nodes {
        _ if !is_initialized && owners.machine.is_control_plane() => OldNodes::None,
        None => OldNodes::NotLookedUp,
        Some(NodeLookup::Connecting) => OldNodes::Connecting,
        Some(NodeLookup::Unreachable(_)) if !is_initialized => OldNodes::None,
        Some(NodeLookup::Unreachable(condition)) => OldNodes::Unreachable(condition),
        Some(NodeLookup::Found { nodes, .. }) => nodes.first().map_or(OldNodes::None, OldNodes::Found),
    }
}

/// Goes by `status.nodeLabels`, so that a provisioned machine needs no connection to its workload cluster.
fn node_has_labels(Snapshot { byo_machine, .. }: &Snapshot, host: &ByoHost) -> bool {
    // While BYOHostReady is False a patch may be in flight, even if the host's labels have been changed back since.
    let is_settled = byo_machine.condition(HOST_READY).is_some_and(Condition::is_true);
    byo_machine.is_done_with_node() || (is_settled && byo_machine.status.node_labels == byo_machine.node_labels(host))
}

/// Gives the host's Node a providerID and the host's labels, and then the ByoMachine the same providerID.
fn link_node<'a>(Snapshot { byo_machine, results, .. }: &'a Snapshot, host: &'a ByoHost, claim: &Claim) -> Step<'a> {
    let (nodes, misidentified) = match &results.nodes {
        None => return Step::FindNodes(host),
        Some(NodeLookup::Connecting) => return Step::Report(Outcome::Unchanged),
        Some(NodeLookup::Unreachable(condition)) => return Step::Report(Outcome::Waiting(condition.clone())),
        Some(NodeLookup::Found { nodes, misidentified }) => (nodes, misidentified),
    };
    let labels = byo_machine.node_labels(host);
    // The kubelet may have been given a providerID of our form, which then stands.
    let linked = nodes.iter().find(|node| names::host_of_provider_id(&node.provider_id) == Some(host.name()));
    let unlinked = nodes.iter().find(|node| node.provider_id.is_empty());
    match (linked, unlinked, nodes.first().or(misidentified.as_ref())) {
        (Some(node), ..) if node.host_labels != labels => Step::ChangeNode {
            node,
            change: NodeChange::Link { provider_id: node.provider_id.clone(), labels },
            meanwhile: Outcome::waiting(Reason::WaitingForNode, format!("Copying labels to Node {}", node.name)),
        },
        (Some(node), ..) if byo_machine.provider_id().is_none() => Step::SetProviderId(node),
        (Some(_), ..) => Step::Report(Outcome::Provisioned),
        (None, Some(node), _) => {
            let new = || names::provider_id(host.name(), &claim.holder.id);
            let provider_id = byo_machine.provider_id().map_or_else(new, str::to_owned);
            Step::ChangeNode { node, change: NodeChange::Link { provider_id, labels }, meanwhile: Outcome::Unchanged }
        }
        (None, None, Some(node)) => {
            let message = format!(
                "Node {} has providerID {}, which cannot be changed. Remove provider-id from the kubelet's flags in \
                 the bootstrap template, then delete the Machine",
                node.name, node.provider_id
            );
            Step::Report(Outcome::waiting(Reason::NodeHasOtherProviderID, message))
        }
        (None, None, None) => {
            let message = format!(
                "Host {} is bootstrapped, and its Node has not appeared. See `journalctl -u kubelet` there",
                host.name()
            );
            Step::Report(Outcome::waiting(Reason::WaitingForNode, message))
        }
    }
}
