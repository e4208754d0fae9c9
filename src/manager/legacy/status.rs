//! Translates `spec.claim` into the status fields that v0.5.0's agent reads.

use jiff::Timestamp;

use crate::api::{
    Object, Reference,
    condition::{COMPONENTS_INSTALLED, ConditionUpdate, Conditions, NODE_BOOTSTRAPPED},
    host::ByoHost,
    legacy,
    machine::{ByoMachine, HostRequirements},
    reason::Reason,
};

/// Completes the status of a host whose agent has no journal. `holder` is the ByoMachine, with a reference to it.
pub fn update_status(host: &mut ByoHost, holder: Option<(&ByoMachine, Reference)>, now: Timestamp) {
    if !legacy::awaits_adoption(host) {
        translate_claim(host, holder, now);
    }
    // The agent drops this field whenever it patches the list, and would have the manager write it again.
    host.status.conditions.iter_mut().for_each(|condition| condition.observed_generation = None);
}

/// Brings `machineRef` and the agent's two conditions in line with the claim. They must be stored in one write: given
/// a `machineRef` without both conditions, the agent runs kubeadm on a live node, fails, and resets it.
fn translate_claim(host: &mut ByoHost, holder: Option<(&ByoMachine, Reference)>, now: Timestamp) {
    let set = |host: &mut ByoHost, r#type, is_true: bool| {
        if legacy::says(host, r#type) != is_true {
            let update = if is_true {
                ConditionUpdate::mark_true(Reason::Provisioned)
            } else {
                ConditionUpdate::mark_false(Reason::K8sNodeAbsent, "")
            };
            host.set_condition(r#type, &update, now);
        }
    };
    let Some(claim) = host.spec.claim.clone().filter(|_| !legacy::has_cleaned_up(host)) else {
        // The agent would take them for the next claim's.
        set(host, NODE_BOOTSTRAPPED, false);
        set(host, COMPONENTS_INSTALLED, false);
        host.status.machine_ref.take_if(|_| host.spec.claim.is_none());
        return;
    };
    if let Some((byo_machine, reference)) = holder.filter(|_| claim.release.is_none()) {
        host.status.machine_ref = Some(reference);
        // With no bootstrap Secret the agent insists on False, and can run nothing.
        if (claim.bootstrapped || byo_machine.provider_id().is_some()) && host.spec.bootstrap_secret.is_some() {
            set(host, NODE_BOOTSTRAPPED, true);
        }
    }
    if legacy::would_skip_reset(host) {
        set(host, COMPONENTS_INSTALLED, true);
    }
}

/// The condition for a machine that has no scripts for its Go agent. Only the agent's conditions show if it needs any.
pub fn missing_installer(host: &ByoHost, requirements: &HostRequirements) -> Option<ConditionUpdate> {
    if host.spec.installation_secret.is_some() || legacy::says(host, COMPONENTS_INSTALLED) {
        return None;
    }
    let start = format!("Host {} has v0.5.0's agent", host.name());
    let cannot = format!("{start}, which cannot run the built-in installer");
    let has_failed = legacy::denies(host, NODE_BOOTSTRAPPED, Reason::CloudInitExecutionFailed);
    match (legacy::installs(host), &requirements.installer_ref) {
        (true, Some(_)) => {
            Some(ConditionUpdate::mark_false(Reason::LegacyAgent, format!("{cannot}; {}", legacy::UPGRADE)))
        }
        (true, None) => Some(ConditionUpdate::mark_false(
            Reason::InstallerUnusable,
            format!("{start}, which waits for an installer. Set spec.installerRef, or run it with --skip-installation"),
        )),
        (false, Some(_)) if !has_failed => Some(ConditionUpdate::mark_false(
            Reason::Bootstrapping,
            format!("{cannot}. With --skip-installation it goes on; otherwise {}", legacy::UPGRADE),
        )),
        (false, _) => None,
    }
}
