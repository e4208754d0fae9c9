//! How far a Go agent has come, from its two conditions. They carry no message, so its log has the details.

use super::{condition, denies, installs, says};
use crate::api::{
    condition::{COMPONENTS_INSTALLED, NODE_BOOTSTRAPPED, Verdict},
    host::{ByoHost, Claim},
    host_state::{HostState, Phase, command},
    reason::Reason,
};

pub const UPGRADE: &str = "upgrade the agent: stop it, and start this release's byoh-hostagent with the same flags";

/// The state of a host whose claim is held, and not released.
pub fn progress(host: &ByoHost, claim: &Claim) -> HostState {
    if claim.bootstrapped || says(host, NODE_BOOTSTRAPPED) {
        return HostState { phase: Phase::Provisioned, ready: Verdict::yes(Reason::Provisioned) };
    }
    let failed = |step: &str| format!("v0.5.0's agent failed at {step}, and tries again. Only its log says why");
    let waiting = |what: &str| format!("Waiting for {what}; ByoMachine {} says why", claim.holder.byo_machine);
    let is_installed = !installs(host) || says(host, COMPONENTS_INSTALLED);
    let (phase, reason, message) = if denies(host, COMPONENTS_INSTALLED, Reason::K8sComponentsInstallationFailed) {
        (Phase::Failed, Reason::K8sComponentsInstallationFailed, failed("the install script"))
    } else if condition(host, NODE_BOOTSTRAPPED).is_some_and(|it| it.severity == "Error") {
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
    HostState { phase, ready: Verdict::no(reason, message) }
}

/// What to say while a Go agent has not cleaned up.
pub fn unanswered_release(host: &ByoHost, is_overdue: bool) -> Verdict {
    if !is_overdue {
        return Verdict::no(Reason::Releasing, "Waiting for v0.5.0's agent to reset the host");
    }
    let message = format!(
        "v0.5.0's agent has not cleaned up, and only its log says why. If its uninstall script fails, run {} with \
         --skip-uninstall, or {UPGRADE}. If the host is gone for good, run {}",
        command("release", host),
        command("remove", host)
    );
    Verdict::no(Reason::ReleaseUnanswered, message)
}
