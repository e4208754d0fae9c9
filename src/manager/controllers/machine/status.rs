//! A ByoMachine's status, under both Cluster API contracts.

use jiff::Timestamp;

use crate::api::{
    Object,
    condition::{ConditionUpdate, Conditions, HOST_READY, MATCHES_TEMPLATE, PAUSED, READY},
    host::ByoHost,
    machine::{Address, ByoMachine, ByoMachineTemplate},
    reason::Reason,
};

/// The most that Cluster API's Machine takes.
const MAX_ADDRESSES: usize = 256;

#[derive(Clone, Copy)]
pub struct HeldHost<'a> {
    pub host: &'a ByoHost,
    pub failure_domain: Option<&'a str>,
}

/// Only the Paused condition changes, so the machine keeps the reason that its installer may be waiting for.
pub fn paused(byo_machine: &ByoMachine, now: Timestamp) -> ByoMachine {
    let mut new = byo_machine.clone();
    new.set_condition(PAUSED, &ConditionUpdate::paused(true), now);
    new
}

pub fn updated(
    byo_machine: &ByoMachine,
    update: &ConditionUpdate,
    held: Option<HeldHost>,
    now: Timestamp,
) -> ByoMachine {
    let mut new = byo_machine.clone();
    let status = &mut new.status;
    status.ready |= byo_machine.provider_id().is_some() && byo_machine.spec.pick.is_some();
    status.initialization.provisioned = status.ready;

    if let Some(host) = held.map(|held| held.host).filter(|host| host.has_reported()) {
        status.hostinfo = host.status.report.hostinfo.clone();
        let endpoint = host.spec.claim.as_ref().map(|claim| claim.endpoint.as_str());
        let mut ips: Vec<_> = host.addresses().iter().map(ToString::to_string).collect();
        // Beside an address of its own, the endpoint is a virtual IP that comes and goes.
        if ips.first().map(String::as_str) != endpoint {
            ips.retain(|ip| Some(ip.as_str()) != endpoint);
        }
        let name = Address { r#type: "Hostname".into(), address: host.name().into() };
        let ips = ips.into_iter().map(|address| Address { r#type: "InternalIP".into(), address });
        status.addresses = [name].into_iter().chain(ips).take(MAX_ADDRESSES).collect();
    }
    if let Some(HeldHost { host, failure_domain }) = held {
        status.failure_domain = failure_domain.unwrap_or_default().into();
        // A machine is not called provisioned until its Node has them.
        if update.is_true() {
            status.node_labels = byo_machine.node_labels(host);
        }
    }

    // Ready feeds the Machine's availability, so once there is a node only its loss may take Ready away.
    let node_is_lost = matches!(update.reason, Reason::NodeLost | Reason::ClaimMissing | Reason::HostReleased);
    let node_runs_on = status.ready && !node_is_lost && !byo_machine.is_deleting();
    // Cluster API copies Ready's message to the Machine, where `clusterctl describe` shows it.
    let running = ConditionUpdate {
        message: byo_machine.upgrade_message().into(),
        ..ConditionUpdate::mark_true(Reason::Provisioned)
    };
    let ready = if node_runs_on { &running } else { update };
    for (r#type, update) in [(READY, ready), (HOST_READY, update), (PAUSED, &ConditionUpdate::paused(false))] {
        new.set_condition(r#type, update, now);
    }
    new
}

/// Sets or removes the condition MatchesTemplate. `template` is the one that the machine was made from, if it exists.
pub fn compare_with_template(byo_machine: &mut ByoMachine, template: Option<&ByoMachineTemplate>, now: Timestamp) {
    match template_drift(byo_machine, template) {
        Some(drift) => byo_machine.set_condition(MATCHES_TEMPLATE, &drift, now),
        None => byo_machine.status.conditions.retain(|condition| condition.r#type != MATCHES_TEMPLATE),
    }
}

fn template_drift(byo_machine: &ByoMachine, template: Option<&ByoMachineTemplate>) -> Option<ConditionUpdate> {
    let name = byo_machine.template_name().filter(|_| !byo_machine.is_deleting())?;
    let Some(template) = template else {
        let message = format!("ByoMachineTemplate {name} was deleted. If it is still in use, apply it again");
        return Some(ConditionUpdate::mark_false(Reason::TemplateMissing, message));
    };
    let mut wanted = template.spec.template.spec.clone();
    wanted.provider_id = byo_machine.spec.requirements.provider_id.clone();
    let was_edited = template.metadata.generation > Some(1) && wanted != byo_machine.spec.requirements;
    let message = format!(
        "ByoMachineTemplate {name} was edited after this machine was made, which has no effect on it. Make the same \
         edit here, or point the MachineDeployment or control plane at a new template, which replaces its machines"
    );
    was_edited.then(|| ConditionUpdate::mark_false(Reason::TemplateChanged, message))
}
