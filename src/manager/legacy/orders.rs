//! Says a claim in the terms that a Go agent obeys, and keeps it out of its own traps.

use jiff::Timestamp;

use crate::api::{
    Object, Reference,
    condition::{self, COMPONENTS_INSTALLED, NODE_BOOTSTRAPPED, Verdict},
    host::ByoHost,
    legacy,
    machine::{ByoMachine, Wishes},
    reason::Reason,
};

/// Without any script the agent would reset the host again and again, and never finish.
const NO_UNINSTALL: &str = "# Nothing to uninstall.\n";

/// The parts of the spec that are derived on an adopted host.
pub fn derive_spec(host: &mut ByoHost) {
    let (installs, has_cleaned_up) = (legacy::installs(host), legacy::has_cleaned_up(host));
    let spec = &mut host.spec;
    spec.identity.iter_mut().for_each(|identity| identity.legacy_installs = installs);
    let release = spec.claim.as_ref().and_then(|claim| claim.release.as_ref()).filter(|_| !has_cleaned_up);
    spec.uninstallation_script = match (spec.uninstallation_script.as_deref(), release) {
        (Some(script), _) if release.is_none_or(|it| !it.skip_uninstall) => Some(legacy::without_firewall(script)),
        (_, release) => release.map(|_| NO_UNINSTALL.into()),
    };
}

/// Brings `machineRef` and the agent's two conditions in line with the claim. They must be stored in one write: given
/// a `machineRef` without both conditions, the agent runs kubeadm on a live node, fails, and resets it.
pub fn derive_status(host: &mut ByoHost, holder: Option<(&ByoMachine, Reference)>, now: Timestamp) {
    let set = |host: &mut ByoHost, r#type, holds: bool| {
        if legacy::says(host, r#type) != holds {
            let verdict =
                if holds { Verdict::yes(Reason::Provisioned) } else { Verdict::no(Reason::K8sNodeAbsent, "") };
            condition::set(&mut host.status.conditions, r#type, &verdict, now);
        }
    };
    let Some(claim) = host.spec.claim.clone().filter(|_| !legacy::has_cleaned_up(host)) else {
        // The agent would take them for the next claim's.
        set(host, NODE_BOOTSTRAPPED, false);
        set(host, COMPONENTS_INSTALLED, false);
        host.status.machine_ref.take_if(|_| host.spec.claim.is_none());
        return;
    };
    if let Some((byo, reference)) = holder.filter(|_| claim.release.is_none()) {
        host.status.machine_ref = Some(reference);
        // With no bootstrap Secret the agent insists on False, and can run nothing.
        if (claim.bootstrapped || byo.provider_id().is_some()) && host.spec.bootstrap_secret.is_some() {
            set(host, NODE_BOOTSTRAPPED, true);
        }
    }
    if legacy::would_skip_reset(host) {
        set(host, COMPONENTS_INSTALLED, true);
    }
}

/// What to say of a machine that has no scripts to give its Go agent. Only the agent's answer shows if it needs any.
pub fn missing_installer(host: &ByoHost, wishes: &Wishes) -> Option<Verdict> {
    if host.spec.installation_secret.is_some() || legacy::says(host, COMPONENTS_INSTALLED) {
        return None;
    }
    let start = format!("Host {} has v0.5.0's agent", host.name());
    let cannot = format!("{start}, which cannot run the built-in installer");
    let has_failed = legacy::denies(host, NODE_BOOTSTRAPPED, Reason::CloudInitExecutionFailed);
    match (legacy::installs(host), &wishes.installer_ref) {
        (true, Some(_)) => Some(Verdict::no(Reason::LegacyAgent, format!("{cannot}; {}", legacy::UPGRADE))),
        (true, None) => Some(Verdict::no(
            Reason::InstallerUnusable,
            format!("{start}, which waits for an installer. Set spec.installerRef, or run it with --skip-installation"),
        )),
        (false, Some(_)) if !has_failed => Some(Verdict::no(
            Reason::Bootstrapping,
            format!("{cannot}. With --skip-installation it goes on; otherwise {}", legacy::UPGRADE),
        )),
        (false, _) => None,
    }
}
