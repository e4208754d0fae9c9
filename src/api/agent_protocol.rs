//! How the manager and a host's agent communicate through the ByoHost.
//!
//! Code outside `legacy` never asks which agent a host has. It asks the host's [`AgentProtocol`], and
//! [`ByoHost::protocol`] is the one place that chooses it.

use super::{
    host::ByoHost,
    host_metadata,
    host_state::{self, HostState, PhaseInputs},
    identity::HostUser,
    legacy,
};

pub trait AgentProtocol: Sync {
    fn features(&self, host: &ByoHost) -> AgentFeatures;

    /// The user as which the agent authenticates, or `None` before it has enrolled.
    fn user(&self, host: &ByoHost) -> Option<String>;

    fn version<'a>(&self, host: &'a ByoHost) -> &'a str;

    /// Whether the agent has written this status.
    fn has_reported(&self, host: &ByoHost) -> bool;

    /// Whether the ByoHost shows all that the scheduler needs to know, so that it may be given a claim.
    fn is_registered(&self, host: &ByoHost) -> bool;

    /// Whether the agent reports that kubeadm has succeeded for this claim.
    fn kubeadm_succeeded(&self, host: &ByoHost, claim_id: &str) -> bool;

    /// Whether the agent reports that it has taken up this claim on a host that is no node, and has not bootstrapped it.
    fn awaits_bootstrap(&self, host: &ByoHost, claim_id: &str) -> bool;

    /// Whether the agent has confirmed that nothing of this claim is left on the host.
    fn has_released(&self, host: &ByoHost, claim_id: &str) -> bool;

    fn state(&self, host: &ByoHost, inputs: PhaseInputs) -> HostState;

    /// Updates the labels, annotations and spec fields that follow from `spec.claim` and from the agent's report.
    fn update_derived_fields(&self, host: &mut ByoHost);
}

#[derive(Clone, Copy, Debug)]
pub struct AgentFeatures {
    /// The agent renews a Lease. One that does not is always taken to be online.
    pub heartbeats: bool,
    /// The agent keeps its progress in a journal on the host. One that does not keeps it in the ByoHost: it patches
    /// the spec and `status.conditions`, and needs the Secret references for as long as the claim lasts.
    pub journal: bool,
    pub installation: InstallMode,
}

/// Whether and how the agent installs Kubernetes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum InstallMode {
    /// It runs with `--skip-installation`, or its claim has `skipInstallation`.
    #[default]
    Skip,
    /// It needs an installation Secret, from the built-in installer or from any other.
    Required,
    /// It has not reported yet.
    Unknown,
    /// It can run an installer's scripts, but not the built-in installer's plan.
    ScriptsOnly { known_to_install: bool },
}

impl ByoHost {
    pub fn protocol(&self) -> &'static dyn AgentProtocol {
        legacy::protocol_of(self).unwrap_or(&Current)
    }

    pub fn agent_features(&self) -> AgentFeatures {
        self.protocol().features(self)
    }

    pub fn has_reported(&self) -> bool {
        self.protocol().has_reported(self)
    }

    pub fn has_released(&self, claim_id: &str) -> bool {
        self.protocol().has_released(self, claim_id)
    }

    pub fn state(&self, inputs: PhaseInputs) -> HostState {
        self.protocol().state(self, inputs)
    }

    /// A copy with up-to-date derived labels, annotations and spec fields.
    pub fn with_derived_fields(&self) -> Self {
        let mut host = self.clone();
        self.protocol().update_derived_fields(&mut host);
        host
    }
}

/// The manager writes `spec.claim`, and the agent reports in `status.agent`.
struct Current;

impl AgentProtocol for Current {
    fn features(&self, host: &ByoHost) -> AgentFeatures {
        let installation = match host.agent() {
            _ if host.spec.claim.as_ref().is_some_and(|claim| claim.skip_installation) => InstallMode::Skip,
            None => InstallMode::Unknown,
            Some(agent) if agent.skip_installation => InstallMode::Skip,
            Some(_) => InstallMode::Required,
        };
        AgentFeatures { heartbeats: true, journal: true, installation }
    }

    fn user(&self, host: &ByoHost) -> Option<String> {
        HostUser::of(host).map(|user| user.to_string())
    }

    fn version<'a>(&self, host: &'a ByoHost) -> &'a str {
        &host.status.report.agent_version
    }

    fn has_reported(&self, host: &ByoHost) -> bool {
        host.agent().is_some()
    }

    fn is_registered(&self, host: &ByoHost) -> bool {
        // Until the agent's labels are copied, a selector with NotIn or DoesNotExist could match by mistake.
        self.has_reported(host)
            && host.key_fingerprint().is_some()
            && host.with_derived_fields().metadata == host.metadata
    }

    fn kubeadm_succeeded(&self, host: &ByoHost, claim_id: &str) -> bool {
        host.status_of_claim(claim_id).is_some_and(|status| status.stage.kubeadm_succeeded())
    }

    fn awaits_bootstrap(&self, host: &ByoHost, claim_id: &str) -> bool {
        host.status_of_claim(claim_id).is_some_and(|status| status.stage.precedes_bootstrap())
    }

    /// A report that merely lacks the claim is not enough: it may be from before the agent accepted the claim.
    fn has_released(&self, host: &ByoHost, claim_id: &str) -> bool {
        host.agent().is_some_and(|agent| agent.released == claim_id) && host.status_of_claim(claim_id).is_none()
    }

    fn state(&self, host: &ByoHost, inputs: PhaseInputs) -> HostState {
        host_state::of(host, inputs)
    }

    fn update_derived_fields(&self, host: &mut ByoHost) {
        legacy::set_agent_label(host, false);
        host_metadata::mirror_claim(host, host.spec.claim.clone().as_ref());
        host_metadata::copy_agent_labels(host);
        host_metadata::derive_hardware_labels(host);
    }
}
