//! The manager's part of a ByoHost's status: phase, conditions and `machineRef`.

use jiff::Timestamp;

use crate::{
    api::{
        Reference,
        condition::{
            self, COMPONENTS_INSTALLED, CORDONED, NODE_BOOTSTRAPPED, ONLINE, PREFLIGHT_PASSED, READY, Verdict,
        },
        host::{ByoHost, Stage},
        host_state::{HostState, Phase},
        machine::ByoMachine,
        names, preflight,
        reason::Reason,
    },
    manager::{legacy::orders, liveness::Presence},
};

/// Until the manager has heard from a host or waited long enough, what it said before a restart stands.
pub fn online(host: &ByoHost, presence: Presence) -> Verdict {
    let before = condition::find(&host.status.conditions, ONLINE).map(|online| online.status.as_str());
    match (presence, before) {
        _ if host.is_legacy() => Verdict::yes(Reason::NoHeartbeatExpected),
        (Presence::Online, _) | (Presence::Unconfirmed, Some("True")) => Verdict::yes(Reason::HeartbeatReceived),
        (Presence::Offline, _) | (Presence::Unconfirmed, Some("False")) => {
            Verdict::no(Reason::AgentOffline, "The agent sends no heartbeat")
        }
        (Presence::Unconfirmed, _) => Verdict { holds: None, ..Verdict::no(Reason::WaitingForHeartbeat, "") },
    }
}

pub fn updated(
    host: &ByoHost,
    state: &HostState,
    online: &Verdict,
    holder: Option<&ByoMachine>,
    now: Timestamp,
) -> ByoHost {
    let mut new = host.clone();
    new.status.phase = state.phase.to_string();
    let cordoned =
        if host.spec.unschedulable { Verdict::yes(Reason::Cordoned) } else { Verdict::no(Reason::NotCordoned, "") };
    for (r#type, verdict) in [(READY, &state.ready), (ONLINE, online), (CORDONED, &cordoned)] {
        condition::set(&mut new.status.conditions, r#type, verdict, now);
    }
    let machine_ref = host.spec.claim.as_ref().map(|claim| Reference {
        api_version: names::API_VERSION.into(),
        kind: "ByoMachine".into(),
        namespace: host.machine_namespace().into(),
        name: claim.holder.byo_machine.clone(),
        uid: holder.and_then(|machine| machine.metadata.uid.clone()).unwrap_or_default(),
        ..Reference::default()
    });
    if host.is_legacy() {
        if !host.awaits_adoption() {
            orders::derive_status(&mut new, holder.zip(machine_ref), now);
        }
        return new;
    }
    new.status.machine_ref = machine_ref;
    condition::set(&mut new.status.conditions, NODE_BOOTSTRAPPED, &bootstrapped(host, state), now);
    if let Some(findings) = preflight::findings(&host.status.report) {
        condition::set(&mut new.status.conditions, PREFLIGHT_PASSED, &preflight::verdict(&findings), now);
    }
    if let Some(installed) = installed(host, state) {
        condition::set(&mut new.status.conditions, COMPONENTS_INSTALLED, &installed, now);
    } else if host.agent().is_some() {
        // Left from the time of a Go agent.
        new.status.conditions.retain(|condition| condition.r#type != COMPONENTS_INSTALLED);
    }
    new
}

/// v0.5.0's condition, which scripts wait on. Its message would repeat Ready's, so it has none.
fn bootstrapped(host: &ByoHost, state: &HostState) -> Verdict {
    let carries_node =
        host.carried().is_some_and(|carried| carried.stage == Stage::Provisioned && carried.failure.is_none());
    match state.phase {
        _ if carries_node => Verdict::yes(Reason::Provisioned),
        Phase::Provisioned => Verdict::yes(Reason::Provisioned),
        Phase::Pending | Phase::Available => Verdict::no(Reason::WaitingForMachineRefToBeAssigned, ""),
        Phase::Releasing | Phase::Quarantined => Verdict::no(Reason::K8sNodeAbsent, ""),
        Phase::Provisioning | Phase::Failed | Phase::Orphaned => Verdict::no(state.ready.reason, ""),
    }
}

/// v0.5.0's condition, on hosts where an installer runs.
fn installed(host: &ByoHost, state: &HostState) -> Option<Verdict> {
    host.agent().filter(|agent| !agent.skip_installation)?;
    Some(match host.carried().map(|carried| carried.stage) {
        None | Some(Stage::Releasing) => Verdict::no(Reason::K8sNodeAbsent, ""),
        Some(Stage::Accepted | Stage::Installing) => Verdict::no(state.ready.reason, ""),
        Some(Stage::Installed | Stage::Bootstrapping | Stage::Finishing | Stage::Provisioned) => {
            Verdict::yes(Reason::Provisioned)
        }
    })
}
