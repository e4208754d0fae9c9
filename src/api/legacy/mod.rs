//! Hosts that run v0.5.0's agent, which was written in Go.
//!
//! That agent does not know `spec.claim`, and keeps its progress in the ByoHost. It bootstraps when
//! `status.machineRef` is set, and cleans up when the `unregistering` annotation is set. It reports in two conditions,
//! and by removing the claim's labels, annotations and Secret references.

pub mod adoption;
mod protocol;
mod state;
#[cfg(test)]
mod tests;

pub use protocol::{protocol_of, set_agent_label};
pub use state::UPGRADE;

use super::{
    Object,
    condition::{COMPONENTS_INSTALLED, Condition, Conditions, NODE_BOOTSTRAPPED},
    host::ByoHost,
    names,
    reason::Reason,
    unset,
};

/// The group of Go agents.
pub const GROUP: &str = "byoh:hosts";
/// The reason with which v0.5.0's manager approved their certificate requests.
pub const APPROVAL_REASON: &str = "Approved by ByoAdmission Controller";
/// The ClusterRoles by which v0.5.0 let that group change every host and read every Secret.
pub const CLUSTER_ROLES: [&str; 2] = ["byoh-byohost-editor-role", "byoh-secret-reader-clusterrole"];
/// The annotations that a Go agent removes when it has cleaned up, and the labels.
pub const CLAIM_ANNOTATIONS: [&str; 4] =
    [names::UNREGISTERING, names::ENDPOINT_IP, names::KUBERNETES_VERSION, names::BUNDLE_REGISTRY];
pub const CLAIM_LABELS: [&str; 2] = [names::CLUSTER_NAME, names::BYOMACHINE_NAME];

const USER_PREFIX: &str = "byoh:host:";
const BUNDLE_NAME: &str = "/byoh-bundle-ubuntu_20.04.1_x86-64_k8s:";

/// A Go agent's user name. It has no namespace.
pub fn user(host: &str) -> String {
    format!("{USER_PREFIX}{host}")
}

pub fn host_of_user(user: &str) -> Option<&str> {
    user.strip_prefix(USER_PREFIX).filter(|host| names::is_object_name(host))
}

/// Whether the host's agent is v0.5.0's.
pub fn is_legacy(host: &ByoHost) -> bool {
    host.spec.identity.as_ref().is_some_and(|identity| identity.legacy) || awaits_adoption(host)
}

/// Whether this is a ByoHost as v0.5.0 left it, whose labels and `status.machineRef` are the only record of its claim.
pub fn awaits_adoption(host: &ByoHost) -> bool {
    let go_agent_reported = host.agent().is_none() && !unset(&host.status.report.hostinfo);
    host.spec.identity.is_none()
        && host.spec.claim.is_none()
        && (go_agent_reported || host.label(names::BYOMACHINE_NAME).is_some())
}

/// Whether one of the Go agent's two conditions is True.
pub fn says(host: &ByoHost, r#type: &str) -> bool {
    host.condition(r#type).is_some_and(Condition::is_true)
}

/// Whether one of them is False, for this reason.
pub fn denies(host: &ByoHost, r#type: &str, reason: Reason) -> bool {
    host.condition(r#type).is_some_and(|it| !it.is_true() && it.reason == reason.as_str())
}

/// Whether the agent has removed all that a release asks it to. Nobody does all of that by hand.
pub fn has_cleaned_up(host: &ByoHost) -> bool {
    host.spec.claim.as_ref().is_some_and(|claim| claim.release.is_some())
        && host.annotation(names::UNREGISTERING).is_none()
        && host.label(names::BYOMACHINE_NAME).is_none()
        && host.spec.bootstrap_secret.is_none()
        && host.spec.uninstallation_script.is_none()
}

/// Whether the cleanup's last write, which removes `status.machineRef` whichever machine it names, has landed or will never come.
pub fn has_released(host: &ByoHost) -> bool {
    let later_pass_ran = denies(host, NODE_BOOTSTRAPPED, Reason::BootstrapDataSecretUnavailable);
    has_cleaned_up(host) && (host.status.machine_ref.is_none() || later_pass_ran)
}

/// Whether a cleanup now would leave a node running: the agent resets only if it believes that it has installed.
pub fn would_skip_reset(host: &ByoHost) -> bool {
    needs_reset(host) && !says(host, COMPONENTS_INSTALLED)
}

/// Whether the host was made a node, and has not said since that it is none.
pub fn needs_reset(host: &ByoHost) -> bool {
    let was_reset = |release: bool| release && denies(host, NODE_BOOTSTRAPPED, Reason::K8sNodeAbsent);
    let claim_made_node =
        host.spec.claim.as_ref().is_some_and(|it| it.bootstrapped && !was_reset(it.release.is_some()));
    says(host, NODE_BOOTSTRAPPED) || claim_made_node
}

/// Whether the agent is known to run without `--skip-installation`, which it does not report.
pub fn installs(host: &ByoHost) -> bool {
    // The manager sets this condition too, with a reason, and a cleanup then turns it to K8sNodeAbsent.
    let is_the_agents = |it: &Condition| {
        awaits_adoption(host) || ![Reason::Provisioned.as_str(), Reason::K8sNodeAbsent.as_str()].contains(&&*it.reason)
    };
    host.spec.identity.as_ref().is_some_and(|identity| identity.legacy_installs)
        || host.condition(COMPONENTS_INSTALLED).is_some_and(is_the_agents)
}

/// The address of the bundle, if this is the uninstall script of v0.5.0's built-in installer.
pub fn bundle_of_script(script: &str) -> Option<&str> {
    let address = script.lines().find_map(|line| line.strip_prefix("BUNDLE_ADDR="))?.trim();
    let undoes_bundle = ["containerd.tar", "conf.tar", "dpkg --purge"].iter().all(|part| script.contains(part));
    (undoes_bundle && address.contains(BUNDLE_NAME)).then_some(address)
}

/// That script without its `ufw enable`, which locks people out. Any other script is returned as it is.
pub fn without_firewall(script: &str) -> String {
    let is_built_in = bundle_of_script(script).is_some();
    let spared = |line: &str| match line.trim() {
        "ufw enable" if is_built_in => line.replace("ufw enable", ": the firewall is left as it is"),
        _ => line.to_owned(),
    };
    script.split_inclusive('\n').map(spared).collect()
}
