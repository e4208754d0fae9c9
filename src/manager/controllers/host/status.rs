//! The manager's part of a ByoHost's status: phase, conditions and `machineRef`.

use jiff::Timestamp;

use crate::{
    api::{
        Reference,
        agent_protocol::InstallMode,
        condition::{
            COMPONENTS_INSTALLED, CORDONED, ConditionStatus, ConditionUpdate, Conditions, NODE_BOOTSTRAPPED, ONLINE,
            PREFLIGHT_PASSED, READY,
        },
        host::{ByoHost, Phase, Stage},
        host_state::{HostState, PhaseInputs},
        machine::ByoMachine,
        names, preflight,
        reason::Reason,
    },
    manager::{legacy, scheduler::Connectivity},
};

pub fn state(host: &ByoHost, connectivity: Connectivity, held: bool, release_overdue: bool) -> HostState {
    let offline = online(host, connectivity).status == ConditionStatus::False;
    host.state(PhaseInputs { held, offline, release_overdue })
}

/// After a restart the condition keeps its status until a heartbeat arrives or is overdue.
fn online(host: &ByoHost, connectivity: Connectivity) -> ConditionUpdate {
    let status = match connectivity {
        _ if !host.agent_features().heartbeats => return ConditionUpdate::mark_true(Reason::NoHeartbeatExpected),
        Connectivity::Online => ConditionStatus::True,
        Connectivity::Offline => ConditionStatus::False,
        Connectivity::Unconfirmed => host.condition(ONLINE).map_or(ConditionStatus::Unknown, |online| online.status),
    };
    match status {
        ConditionStatus::True => ConditionUpdate::mark_true(Reason::HeartbeatReceived),
        ConditionStatus::False => ConditionUpdate::mark_false(Reason::AgentOffline, "The agent sends no heartbeat"),
        ConditionStatus::Unknown => ConditionUpdate::mark_unknown(Reason::WaitingForHeartbeat),
    }
}

pub fn updated(
    host: &ByoHost,
    state: &HostState,
    connectivity: Connectivity,
    holder: Option<&ByoMachine>,
    now: Timestamp,
) -> ByoHost {
    let mut new = host.clone();
    new.status.phase = Some(state.phase);
    let cordoned = if host.spec.unschedulable {
        ConditionUpdate {
            status: ConditionStatus::True,
            ..ConditionUpdate::mark_false(Reason::Cordoned, host.cordon_reason())
        }
    } else {
        ConditionUpdate::mark_false(Reason::NotCordoned, "")
    };
    for (r#type, update) in [(READY, &state.ready), (ONLINE, &online(host, connectivity)), (CORDONED, &cordoned)] {
        new.set_condition(r#type, update, now);
    }
    let machine_ref = host.spec.claim.as_ref().map(|claim| Reference {
        api_version: names::API_VERSION.into(),
        kind: "ByoMachine".into(),
        namespace: host.machine_namespace().into(),
        name: claim.holder.byo_machine.clone(),
        uid: holder.and_then(|machine| machine.metadata.uid.clone()).unwrap_or_default(),
        ..Reference::default()
    });
    if !host.agent_features().journal {
        legacy::update_status(&mut new, holder.zip(machine_ref), now);
        return new;
    }
    new.status.machine_ref = machine_ref;
    new.set_condition(NODE_BOOTSTRAPPED, &bootstrapped(host, state), now);
    if let Some(findings) = preflight::findings(&host.status.report) {
        new.set_condition(PREFLIGHT_PASSED, &preflight::condition(&findings), now);
    }
    if let Some(installed) = installed(host, state) {
        new.set_condition(COMPONENTS_INSTALLED, &installed, now);
    } else if host.agent().is_some() {
        // An earlier agent on this host may have installed.
        new.status.conditions.retain(|condition| condition.r#type != COMPONENTS_INSTALLED);
    }
    new
}

/// K8sNodeBootstrapSucceeded, which scripts wait on. Its message would repeat Ready's, so it has none.
fn bootstrapped(host: &ByoHost, state: &HostState) -> ConditionUpdate {
    let is_node = host
        .claim_status()
        .is_some_and(|claim_status| claim_status.stage == Stage::Provisioned && claim_status.failure.is_none());
    match state.phase {
        _ if is_node => ConditionUpdate::mark_true(Reason::Provisioned),
        Phase::Provisioned => ConditionUpdate::mark_true(Reason::Provisioned),
        Phase::Pending | Phase::Available => ConditionUpdate::mark_false(Reason::WaitingForMachineRefToBeAssigned, ""),
        Phase::Releasing | Phase::Quarantined => ConditionUpdate::mark_false(Reason::K8sNodeAbsent, ""),
        Phase::Provisioning | Phase::Failed | Phase::Orphaned => ConditionUpdate::mark_false(state.ready.reason, ""),
    }
}

/// K8sComponentsInstallationSucceeded, on hosts where an installer runs.
fn installed(host: &ByoHost, state: &HostState) -> Option<ConditionUpdate> {
    host.agent().filter(|_| host.agent_features().installation != InstallMode::Skip)?;
    Some(match host.claim_status().map(|claim_status| claim_status.stage) {
        None | Some(Stage::Releasing) => ConditionUpdate::mark_false(Reason::K8sNodeAbsent, ""),
        Some(Stage::Accepted | Stage::Installing) => ConditionUpdate::mark_false(state.ready.reason, ""),
        Some(Stage::Installed | Stage::Bootstrapping | Stage::Finishing | Stage::Provisioned) => {
            ConditionUpdate::mark_true(Reason::Provisioned)
        }
    })
}
