//! The phase of a host, from its Go agent's two conditions. They have no message, so only its log has the details.

use super::{awaits_adoption, denies, installs, says};
use crate::api::{
    condition::{COMPONENTS_INSTALLED, ConditionUpdate, Conditions, NODE_BOOTSTRAPPED},
    host::{ByoHost, Claim, Phase},
    host_state::{self, HostState, PhaseInputs, command, state},
    reason::Reason,
};

pub const UPGRADE: &str = "upgrade the agent: stop it, and start this release's byoh-hostagent with the same flags";

pub fn of(host: &ByoHost, inputs: PhaseInputs) -> HostState {
    match &host.spec.claim {
        None if awaits_adoption(host) => {
            state(Phase::Pending, Reason::WaitingForAdoption, "The manager is taking this host over from v0.5.0")
        }
        None if host.has_reported() => {
            HostState { phase: Phase::Available, ready: ConditionUpdate::mark_true(Reason::Available) }
        }
        None => {
            let remedy = "Upgrade its v0.5.0 agent, and start that with a bootstrap kubeconfig";
            host_state::not_reported(Phase::Pending, host, remedy)
        }
        Some(claim) if claim.release.is_none() && inputs.held => claimed(host, claim),
        Some(claim) if claim.release.is_some() && !host.has_released(&claim.holder.id) => {
            releasing(host, !inputs.held && inputs.release_overdue)
        }
        // Orphaned, or clean: neither depends on the agent.
        Some(_) => host_state::of(host, inputs),
    }
}

fn claimed(host: &ByoHost, claim: &Claim) -> HostState {
    if claim.bootstrapped || says(host, NODE_BOOTSTRAPPED) {
        return HostState { phase: Phase::Provisioned, ready: ConditionUpdate::mark_true(Reason::Provisioned) };
    }
    let failed = |step: &str| format!("v0.5.0's agent failed at {step}, and tries again. Only its log says why");
    let waiting = |what: &str| format!("Waiting for {what}; ByoMachine {} says why", claim.holder.byo_machine);
    let is_installed = !installs(host) || says(host, COMPONENTS_INSTALLED);
    let (phase, reason, message) = if denies(host, COMPONENTS_INSTALLED, Reason::K8sComponentsInstallationFailed) {
        (Phase::Failed, Reason::K8sComponentsInstallationFailed, failed("the install script"))
    } else if host.condition(NODE_BOOTSTRAPPED).is_some_and(|it| it.severity == "Error") {
        (Phase::Failed, Reason::CloudInitExecutionFailed, failed("the bootstrap"))
    } else if !is_installed && host.spec.installation_secret.is_none() {
        (Phase::Provisioning, Reason::K8sInstallationSecretUnavailable, waiting("the installer"))
    } else if host.spec.bootstrap_secret.is_none() {
        (Phase::Provisioning, Reason::BootstrapDataSecretUnavailable, waiting("bootstrap data"))
    } else {
        let message = "v0.5.0's agent has all that it needs. It sends no heartbeat and reports only when it has \
                       finished, so if this lasts, check that it runs";
        (Phase::Provisioning, Reason::Bootstrapping, message.into())
    };
    state(phase, reason, message)
}

fn releasing(host: &ByoHost, is_overdue: bool) -> HostState {
    if !is_overdue {
        return state(Phase::Releasing, Reason::Releasing, "Waiting for v0.5.0's agent to reset the host");
    }
    let message = format!(
        "v0.5.0's agent has not cleaned up, and only its log says why. If its uninstall script fails, run {} with \
         --skip-uninstall, or {UPGRADE}. If the host is gone for good, run {}",
        command("release", host),
        command("remove", host)
    );
    state(Phase::Quarantined, Reason::ReleaseUnanswered, message)
}
