//! A host's phase and what it waits for, derived from its claim and its agent's answer.

use std::fmt;

use super::{
    Object,
    condition::Verdict,
    host::{ByoHost, Carried, Claim, Problem, Stage},
    legacy,
    preflight::{self, Purpose},
    reason::Reason,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Available,
    Provisioning,
    Provisioned,
    Failed,
    Releasing,
    Quarantined,
    Orphaned,
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// What a host's state depends on, besides the ByoHost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Surroundings {
    /// A ByoMachine exists whose pick names the host's claim.
    pub held: bool,
    pub offline: bool,
    /// The release timeout has passed.
    pub release_overdue: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostState {
    pub phase: Phase,
    pub ready: Verdict,
}

fn state(phase: Phase, reason: Reason, message: impl AsRef<str>) -> HostState {
    HostState { phase, ready: Verdict::no(reason, message) }
}

fn reported(phase: Phase, problem: &Problem) -> HostState {
    state(phase, Reason::reported(&problem.reason), &problem.message)
}

fn offline(phase: Phase) -> HostState {
    let message =
        "The agent sends no heartbeat. Check that the host is up, then `systemctl status byoh-hostagent` there";
    state(phase, Reason::AgentOffline, message)
}

fn waiting_for_agent(phase: Phase, host: &ByoHost) -> HostState {
    let remedy = match host.key_fingerprint() {
        None if host.is_legacy() => "Upgrade its v0.5.0 agent, and start that with a bootstrap kubeconfig",
        None => "Run `byoh-hostagent enroll` on the host with a bootstrap kubeconfig",
        Some(_) => {
            "After a move or a restore it comes by itself if it was handed over. Otherwise replace its \
             --bootstrap-kubeconfig file, or run `byoh-hostagent enroll --force` on the host, with a new bootstrap \
             kubeconfig"
        }
    };
    let message = format!("No agent has reported here. {remedy} from `byohctl token create -n {}`", host.ns());
    state(phase, Reason::WaitingForAgent, message)
}

/// The `byohctl host` command line for this host.
pub fn command(verb: &str, host: &ByoHost) -> String {
    format!("`byohctl host {verb} {} -n {}`", host.name(), host.ns())
}

pub fn of(host: &ByoHost, around: Surroundings) -> HostState {
    let Some(claim) = &host.spec.claim else { return unclaimed(host, around) };
    if claim.release.is_some() {
        return releasing(host, claim, around);
    }
    if let Some(other) = host.carried().filter(|carried| carried.holder.id != claim.holder.id) {
        let first = if around.held { format!("{} and then ", command("drain", host)) } else { String::new() };
        return carrying_unknown(host, other, &first);
    }
    if !around.held {
        let message = format!(
            "ByoMachine {} no longer holds this host, which is left as it was. Restore the machine, or reset the \
             host with {}",
            claim.holder.byo_machine,
            command("release", host)
        );
        return state(Phase::Orphaned, Reason::MachineMissing, message);
    }
    if host.is_legacy() { legacy::progress(host, claim) } else { claimed(host, claim, around) }
}

fn carrying_unknown(host: &ByoHost, carried: &Carried, first: &str) -> HostState {
    let message = format!(
        "The host carries a claim of ByoMachine {} in cluster {} that its spec lacks, and is left as it was. Restore \
         that machine, or reset the host with {first}{}",
        carried.holder.byo_machine,
        carried.holder.cluster,
        command("release", host)
    );
    state(Phase::Orphaned, Reason::ClaimMissing, message)
}

fn unclaimed(host: &ByoHost, around: Surroundings) -> HostState {
    if host.awaits_adoption() {
        return state(Phase::Pending, Reason::WaitingForAdoption, "The manager is taking this host over from v0.5.0");
    }
    if host.is_legacy() && host.has_reported() {
        return HostState { phase: Phase::Available, ready: Verdict::yes(Reason::Available) };
    }
    let Some(agent) = host.agent() else { return waiting_for_agent(Phase::Pending, host) };
    match (&agent.carries, &agent.obstacle) {
        (Some(carried), _) => carrying_unknown(host, carried, ""),
        (None, _) if around.offline => offline(Phase::Available),
        (None, Some(obstacle)) => reported(Phase::Available, obstacle),
        (None, None) => {
            let findings = preflight::findings(&host.status.report).unwrap_or_default();
            match preflight::obstacles(&findings, Purpose::default()) {
                Some(obstacles) => state(Phase::Available, Reason::PreflightFailed, obstacles),
                None => HostState { phase: Phase::Available, ready: Verdict::yes(Reason::Available) },
            }
        }
    }
}

fn claimed(host: &ByoHost, claim: &Claim, around: Surroundings) -> HostState {
    let carried = host.carried();
    let phase = match carried {
        Some(carried) if carried.stage == Stage::Provisioned => Phase::Provisioned,
        None if claim.bootstrapped => Phase::Provisioned,
        _ => Phase::Provisioning,
    };
    let Some(agent) = host.agent() else { return waiting_for_agent(phase, host) };
    if let Some(problem) = agent.obstacle.as_ref().or(carried.and_then(|carried| carried.failure.as_ref())) {
        return reported(Phase::Failed, problem);
    }
    if around.offline {
        return offline(phase);
    }
    if phase == Phase::Provisioned {
        return HostState { phase, ready: Verdict::yes(Reason::Provisioned) };
    }
    let installed = agent.skip_installation
        || carried.is_some_and(|carried| !matches!(carried.stage, Stage::Accepted | Stage::Installing));
    let started = carried.is_some_and(|carried| carried.stage != Stage::Accepted && carried.stage != Stage::Installed);
    let see = format!("ByoMachine {} says why", claim.holder.byo_machine);
    match (installed, started) {
        (false, false) if host.spec.installation_secret.is_none() => {
            state(phase, Reason::K8sInstallationSecretUnavailable, format!("Waiting for the installer; {see}"))
        }
        (false, _) => state(phase, Reason::Installing, doing("Installing Kubernetes", carried)),
        (true, false) if host.spec.bootstrap_secret.is_none() => {
            state(phase, Reason::BootstrapDataSecretUnavailable, format!("Waiting for bootstrap data; {see}"))
        }
        (true, _) => state(phase, Reason::Bootstrapping, doing("Running the bootstrap data", carried)),
    }
}

fn doing(activity: &str, carried: Option<&Carried>) -> String {
    match carried.filter(|carried| !carried.step.is_empty()) {
        Some(carried) => format!("{activity}, at {}", carried.step),
        None => activity.to_owned(),
    }
}

fn releasing(host: &ByoHost, claim: &Claim, around: Surroundings) -> HostState {
    if host.has_released(&claim.holder.id) {
        let message = format!("The host is clean, and is offered again once Machine {} is gone", claim.holder.machine);
        return state(Phase::Releasing, Reason::WaitingForMachineDeletion, message);
    }
    let carried = host.progress_of(&claim.holder.id).filter(|carried| carried.stage == Stage::Releasing);
    let problem = host.agent().and_then(|agent| agent.obstacle.as_ref()).or(carried.and_then(|c| c.failure.as_ref()));
    let let_go = !around.held && (around.release_overdue || problem.is_some());
    let phase = if let_go { Phase::Quarantined } else { Phase::Releasing };
    match problem {
        Some(problem) => reported(phase, problem),
        None if host.is_legacy() => HostState { phase, ready: legacy::unanswered_release(host, let_go) },
        None if let_go && (around.offline || carried.is_none()) => {
            let message = format!(
                "The agent has not confirmed the release. The host comes back by itself when its agent does; a \
                 re-imaged one needs {}. If it is gone for good, run {}",
                command("approve", host),
                command("remove", host)
            );
            state(phase, Reason::ReleaseUnanswered, message)
        }
        None if around.offline => offline(phase),
        None => state(phase, Reason::Releasing, doing("Resetting the host", carried)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with(mut base: Value, more: Value) -> Value {
        base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        base
    }

    fn holder(id: &str, more: Value) -> Value {
        with(json!({"id": id, "byoMachine": "m", "machine": "m", "cluster": "c"}), more)
    }

    #[test]
    fn every_phase_and_its_reason() {
        use {Phase::*, Reason as R};
        let (none, idle) = (Value::Null, json!({"skipInstallation": true}));
        let claim = holder("a", json!({}));
        let node = holder("a", json!({"bootstrapped": true}));
        let release = holder("a", json!({"release": {"requestedAt": "2026-01-01T00:00:00Z"}}));
        let at = |id, stage: &str| json!({"carries": holder(id, json!({"stage": stage}))});
        let failing = |stage: &str, reason: &str| json!({"carries": holder("a", json!({"stage": stage, "failure": {"reason": reason, "message": "x"}}))});
        let blocked = |reason: &str| json!({"obstacle": {"reason": reason, "message": "x"}});
        let free = Surroundings::default();
        let held = Surroundings { held: true, ..free };
        let silent = Surroundings { offline: true, ..held };
        let overdue = Surroundings { release_overdue: true, ..free };

        let cases = [
            (&none, none.clone(), free, Pending, R::WaitingForAgent),
            (&none, idle.clone(), free, Available, R::Available),
            (&none, blocked("ForeignNode"), free, Available, R::ForeignNode),
            (&none, json!({"preflight": {"systemd": false}}), free, Available, R::PreflightFailed),
            (&none, at("a", "Provisioned"), free, Orphaned, R::ClaimMissing),
            (&claim, json!({}), held, Provisioning, R::K8sInstallationSecretUnavailable),
            (&claim, idle.clone(), held, Provisioning, R::BootstrapDataSecretUnavailable),
            (&claim, at("a", "Installing"), held, Provisioning, R::Installing),
            (&claim, at("a", "Bootstrapping"), held, Provisioning, R::Bootstrapping),
            (&claim, at("a", "Bootstrapping"), silent, Provisioning, R::AgentOffline),
            (&claim, failing("Installed", "CloudInitExecutionFailed"), held, Failed, R::CloudInitExecutionFailed),
            (&claim, failing("Installed", "not a reason"), held, Failed, R::AgentFailed),
            (&claim, at("b", "Provisioned"), held, Orphaned, R::ClaimMissing),
            (&node, at("a", "Finishing"), held, Provisioning, R::Bootstrapping),
            (&node, at("a", "Provisioned"), held, Provisioned, R::Provisioned),
            (&node, none.clone(), held, Provisioned, R::WaitingForAgent),
            (&node, blocked("NodeLost"), held, Failed, R::NodeLost),
            (&node, at("a", "Provisioned"), free, Orphaned, R::MachineMissing),
            (&release, idle.clone(), held, Releasing, R::Releasing),
            (&release, at("a", "Releasing"), free, Releasing, R::Releasing),
            (&release, failing("Installed", "CloudInitExecutionFailed"), free, Releasing, R::Releasing),
            (&release, failing("Releasing", "ResetFailed"), held, Releasing, R::ResetFailed),
            (&release, failing("Releasing", "ResetFailed"), free, Quarantined, R::ResetFailed),
            (&release, at("a", "Provisioned"), overdue, Quarantined, R::ReleaseUnanswered),
            (&release, json!({"released": "a"}), overdue, Releasing, R::WaitingForMachineDeletion),
        ];
        for (claim, agent, around, phase, reason) in cases {
            let object = json!({"spec": {"claim": claim}, "status": {"agent": agent}});
            let state = of(&serde_json::from_value(object.clone()).unwrap(), around);
            assert_eq!((state.phase, state.ready.reason), (phase, reason), "{object} {around:?}");
        }
    }
}
