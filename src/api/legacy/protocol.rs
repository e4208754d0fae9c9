//! Translates between `spec.claim` and the fields that v0.5.0's agent reads and writes.

use super::{awaits_adoption, has_cleaned_up, installs, is_legacy, says, state, without_firewall};
use crate::api::{
    Object,
    agent_protocol::{AgentFeatures, AgentProtocol, InstallMode},
    condition::{COMPONENTS_INSTALLED, NODE_BOOTSTRAPPED},
    host::ByoHost,
    host_metadata,
    host_state::{HostState, PhaseInputs},
    names, unset,
};

/// Without any script the agent would reset the host again and again, and never finish.
const NO_UNINSTALL: &str = "# Nothing to uninstall.\n";

/// `None` unless the host has v0.5.0's agent.
pub fn protocol_of(host: &ByoHost) -> Option<&'static dyn AgentProtocol> {
    is_legacy(host).then_some(&GoAgent)
}

/// Sets or removes the label by which operators select the hosts whose agent they have yet to upgrade.
pub fn set_agent_label(host: &mut ByoHost, present: bool) {
    host_metadata::set(&mut host.metadata.labels, names::LEGACY_AGENT, present.then(String::new));
}

struct GoAgent;

impl AgentProtocol for GoAgent {
    fn features(&self, host: &ByoHost) -> AgentFeatures {
        let installation = InstallMode::ScriptsOnly { known_to_install: installs(host) };
        AgentFeatures { heartbeats: false, journal: false, installation }
    }

    fn user(&self, host: &ByoHost) -> Option<String> {
        Some(super::user(host.name()))
    }

    fn version<'a>(&self, _: &'a ByoHost) -> &'a str {
        "v0.5.0 or older"
    }

    fn has_reported(&self, host: &ByoHost) -> bool {
        host.agent().is_some() || !unset(&host.status.report.hostinfo)
    }

    /// The status must also show no trace of an earlier claim, which the agent would take for the new one's.
    fn is_registered(&self, host: &ByoHost) -> bool {
        !awaits_adoption(host)
            && self.has_reported(host)
            && host.status.machine_ref.is_none()
            && !says(host, NODE_BOOTSTRAPPED)
            && !says(host, COMPONENTS_INSTALLED)
    }

    fn kubeadm_succeeded(&self, host: &ByoHost, _: &str) -> bool {
        says(host, NODE_BOOTSTRAPPED)
    }

    /// This agent reports nothing until it has finished, so silence is all the evidence there is.
    fn awaits_bootstrap(&self, host: &ByoHost, _: &str) -> bool {
        !says(host, NODE_BOOTSTRAPPED)
    }

    fn has_released(&self, host: &ByoHost, claim_id: &str) -> bool {
        host.spec.claim.as_ref().is_some_and(|claim| claim.holder.id == claim_id) && super::has_released(host)
    }

    fn state(&self, host: &ByoHost, inputs: PhaseInputs) -> HostState {
        state::of(host, inputs)
    }

    fn update_derived_fields(&self, host: &mut ByoHost) {
        // Until adoption, the labels and annotations are the only record of the claim.
        if awaits_adoption(host) {
            return;
        }
        set_agent_label(host, true);
        // The agent confirms its cleanup by removing them. Setting them again would start another cleanup.
        let claim = host.spec.claim.clone().filter(|_| !has_cleaned_up(host));
        host_metadata::mirror_claim(host, claim.as_ref());

        let installs = installs(host);
        let spec = &mut host.spec;
        spec.identity.iter_mut().for_each(|identity| identity.legacy_installs = installs);
        spec.uninstallation_script = match (spec.uninstallation_script.as_deref(), claim.and_then(|it| it.release)) {
            (Some(_), Some(release)) if release.skip_uninstall => Some(NO_UNINSTALL.into()),
            (Some(script), _) => Some(without_firewall(script)),
            (None, release) => release.map(|_| NO_UNINSTALL.into()),
        };
    }
}
