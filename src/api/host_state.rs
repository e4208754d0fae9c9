//! A host's phase and Ready condition, derived from `spec.claim` and `status.agent`.

use super::{
    Object,
    condition::ConditionUpdate,
    host::{ByoHost, Claim, ClaimStatus, Holder, Phase, Problem, Stage},
    preflight::{self, MachineKind},
    reason::Reason,
};

/// What a host's state depends on, besides the ByoHost.
#[derive(Clone, Copy, Debug, Default)]
pub struct PhaseInputs {
    /// A ByoMachine exists whose `spec.pick` names the host's claim.
    pub held: bool,
    pub offline: bool,
    /// The release timeout has passed.
    pub release_overdue: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostState {
    pub phase: Phase,
    pub ready: ConditionUpdate,
}

pub(super) fn state(phase: Phase, reason: Reason, message: impl AsRef<str>) -> HostState {
    HostState { phase, ready: ConditionUpdate::mark_false(reason, message) }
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
        None => "Run `byoh-hostagent enroll` on the host with a bootstrap kubeconfig",
        Some(_) => {
            "After a move or a restore, an agent that was sent this cluster's bootstrap kubeconfig connects by itself. \
             Otherwise replace its --bootstrap-kubeconfig file, or run `byoh-hostagent enroll --force` on the host, \
             with a new bootstrap kubeconfig"
        }
    };
    not_reported(phase, host, remedy)
}

pub(super) fn not_reported(phase: Phase, host: &ByoHost, remedy: &str) -> HostState {
    let message = format!("No agent has reported here. {remedy} from `byohctl token create -n {}`", host.ns());
    state(phase, Reason::WaitingForAgent, message)
}

/// The `byohctl host` command line for this host.
pub fn command(verb: &str, host: &ByoHost) -> String {
    format!("`byohctl host {verb} {} -n {}`", host.name(), host.ns())
}

pub(super) fn of(host: &ByoHost, inputs: PhaseInputs) -> HostState {
    let Some(claim) = &host.spec.claim else { return unclaimed(host, inputs) };
    if claim.release.is_some() {
        return releasing(host, claim, inputs);
    }
    if let Some(other) = host.claim_status().filter(|claim_status| claim_status.holder.id != claim.holder.id) {
        let first = if inputs.held { format!("{} and then ", command("drain", host)) } else { String::new() };
        return unknown_claim(host, other, &first);
    }
    if !inputs.held {
        let cause = format!("ByoMachine {} no longer holds this host", claim.holder.byo_machine);
        let message = orphan_advice(host, &cause, "");
        return state(Phase::Orphaned, Reason::MachineMissing, message);
    }
    claimed(host, claim, inputs)
}

fn unknown_claim(host: &ByoHost, claim_status: &ClaimStatus, first: &str) -> HostState {
    let Holder { byo_machine, cluster, .. } = &claim_status.holder;
    let cause =
        format!("The agent reports a claim of ByoMachine {byo_machine} in cluster {cluster} that is not in spec.claim");
    state(Phase::Orphaned, Reason::ClaimMissing, orphan_advice(host, &cause, first))
}

/// `first` is what must be done before the release.
fn orphan_advice(host: &ByoHost, cause: &str, first: &str) -> String {
    format!(
        "{cause}. The host may be a running node, and is left as it is. See whether its cluster still needs it; if so, \
         restore the machine or finish the move. Only if not, wipe the node with {first}{}",
        command("release", host)
    )
}

fn unclaimed(host: &ByoHost, inputs: PhaseInputs) -> HostState {
    let Some(agent) = host.agent() else { return waiting_for_agent(Phase::Pending, host) };
    match (&agent.carries, &agent.obstacle) {
        (Some(claim_status), _) => unknown_claim(host, claim_status, ""),
        (None, _) if inputs.offline => offline(Phase::Available),
        (None, Some(obstacle)) => reported(Phase::Available, obstacle),
        (None, None) => {
            let findings = preflight::findings(&host.status.report).unwrap_or_default();
            match preflight::blockers(&findings, MachineKind::default()) {
                Some(obstacles) => state(Phase::Available, Reason::PreflightFailed, obstacles),
                None => HostState { phase: Phase::Available, ready: ConditionUpdate::mark_true(Reason::Available) },
            }
        }
    }
}

fn claimed(host: &ByoHost, claim: &Claim, inputs: PhaseInputs) -> HostState {
    let claim_status = host.claim_status();
    let phase = match claim_status {
        Some(claim_status) if claim_status.stage == Stage::Provisioned => Phase::Provisioned,
        None if claim.bootstrapped => Phase::Provisioned,
        _ => Phase::Provisioning,
    };
    let Some(agent) = host.agent() else { return waiting_for_agent(phase, host) };
    if let Some(problem) =
        agent.obstacle.as_ref().or(claim_status.and_then(|claim_status| claim_status.failure.as_ref()))
    {
        return reported(Phase::Failed, problem);
    }
    if inputs.offline {
        return offline(phase);
    }
    if phase == Phase::Provisioned {
        return HostState { phase, ready: ConditionUpdate::mark_true(Reason::Provisioned) };
    }
    let skips_installation = agent.skip_installation || claim.skip_installation;
    let (installed, started) = match claim_status.map(|status| status.stage) {
        None | Some(Stage::Accepted) => (skips_installation, false),
        Some(Stage::Installing) => (skips_installation, true),
        Some(Stage::Installed) => (true, false),
        Some(Stage::Bootstrapping | Stage::Finishing | Stage::Provisioned | Stage::Releasing) => (true, true),
    };
    let see = format!("ByoMachine {} says why", claim.holder.byo_machine);
    match (installed, started) {
        (false, false) if host.spec.installation_secret.is_none() => {
            state(phase, Reason::K8sInstallationSecretUnavailable, format!("Waiting for the installer; {see}"))
        }
        (false, _) => state(phase, Reason::Installing, doing("Installing Kubernetes", claim_status)),
        (true, false) if !claim.old_node.is_empty() => {
            let node = claim.old_node.split('/').next().unwrap_or_default();
            let message = format!(
                "Node {node} is removed once the agent confirms that the host is no node. If this lasts, see \
                 `byoh-hostagent status` there"
            );
            state(phase, Reason::RemovingOldNode, message)
        }
        (true, false) if host.spec.bootstrap_secret.is_none() => {
            state(phase, Reason::BootstrapDataSecretUnavailable, format!("Waiting for bootstrap data; {see}"))
        }
        (true, _) => state(phase, Reason::Bootstrapping, doing("Running the bootstrap data", claim_status)),
    }
}

fn doing(activity: &str, claim_status: Option<&ClaimStatus>) -> String {
    match claim_status.filter(|claim_status| !claim_status.step.is_empty()) {
        Some(claim_status) => format!("{activity}, at {}", claim_status.step),
        None => activity.to_owned(),
    }
}

fn releasing(host: &ByoHost, claim: &Claim, inputs: PhaseInputs) -> HostState {
    if host.has_released(&claim.holder.id) {
        let message =
            format!("The host is clean, and can be claimed again once Machine {} is gone", claim.holder.machine);
        return state(Phase::Releasing, Reason::WaitingForMachineDeletion, message);
    }
    let reported_status = host.status_of_claim(&claim.holder.id);
    let claim_status = reported_status.filter(|claim_status| claim_status.stage == Stage::Releasing);
    // With a full disk the agent cannot even record that the release has begun.
    let is_about_release =
        |failure: &&Problem| claim_status.is_some() || Reason::reported(&failure.reason) == Reason::JournalUnusable;
    let failure = reported_status.and_then(|status| status.failure.as_ref()).filter(is_about_release);
    let problem = host.agent().and_then(|agent| agent.obstacle.as_ref()).or(failure);
    let is_quarantined = !inputs.held && (inputs.release_overdue || problem.is_some());
    let phase = if is_quarantined { Phase::Quarantined } else { Phase::Releasing };
    match problem {
        Some(problem) => reported(phase, problem),
        None if is_quarantined && (inputs.offline || claim_status.is_none()) => {
            let message = format!(
                "The agent has not confirmed the release. The host comes back by itself when its agent does; a \
                 re-imaged one needs {}. If it is gone for good, run {}",
                command("approve", host),
                command("remove", host)
            );
            state(phase, Reason::ReleaseUnanswered, message)
        }
        None if inputs.offline => offline(phase),
        None => state(phase, Reason::Releasing, doing("Resetting the host", claim_status)),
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
        let free = PhaseInputs::default();
        let held = PhaseInputs { held: true, ..free };
        let silent = PhaseInputs { offline: true, ..held };
        let overdue = PhaseInputs { release_overdue: true, ..free };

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
            (&release, failing("Provisioned", "JournalUnusable"), held, Releasing, R::JournalUnusable),
            (
                &holder("a", json!({"skipInstallation": true})),
                json!({}),
                held,
                Provisioning,
                R::BootstrapDataSecretUnavailable,
            ),
            (&holder("a", json!({"oldNode": "n/1"})), at("a", "Installed"), held, Provisioning, R::RemovingOldNode),
            (&release, failing("Releasing", "ResetFailed"), held, Releasing, R::ResetFailed),
            (&release, failing("Releasing", "ResetFailed"), free, Quarantined, R::ResetFailed),
            (&release, at("a", "Provisioned"), overdue, Quarantined, R::ReleaseUnanswered),
            (&release, json!({"released": "a"}), overdue, Releasing, R::WaitingForMachineDeletion),
        ];
        for (claim, agent, inputs, phase, reason) in cases {
            let object = json!({"spec": {"claim": claim}, "status": {"agent": agent}});
            let state = of(&serde_json::from_value(object.clone()).unwrap(), inputs);
            assert_eq!((state.phase, state.ready.reason), (phase, reason), "{object} {inputs:?}");
        }
    }
}
