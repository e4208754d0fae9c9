//! A ByoMachine's status, under both Cluster API contracts.

use jiff::Timestamp;

use crate::api::{
    Object,
    condition::{self, HOST_READY, PAUSED, READY, Verdict},
    host::ByoHost,
    machine::{Address, ByoMachine},
    reason::Reason,
};

/// Cluster API takes no more.
const MAX_ADDRESSES: usize = 256;

/// A paused machine reports that alone, and so keeps the reason that its installer may be waiting for.
pub fn paused(byo: &ByoMachine, now: Timestamp) -> ByoMachine {
    let mut new = byo.clone();
    condition::set(&mut new.status.conditions, PAUSED, &Verdict::paused(true), now);
    new
}

pub fn updated(
    byo: &ByoMachine,
    verdict: &Verdict,
    host: Option<&ByoHost>,
    zone: Option<&str>,
    now: Timestamp,
) -> ByoMachine {
    let mut new = byo.clone();
    let status = &mut new.status;
    status.ready |= byo.provider_id().is_some() && byo.spec.pick.is_some();
    status.initialization.provisioned = status.ready;

    if let Some(host) = host.filter(|host| host.has_reported()) {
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
    if let Some(host) = host {
        status.failure_domain = zone.unwrap_or_default().into();
        // A machine is not called provisioned until its Node has them.
        if verdict.is_yes() {
            status.node_labels = byo.node_labels(host);
        }
    }

    // Ready feeds the Machine's availability, so once there is a node only its loss may take Ready away.
    let node_is_lost = matches!(verdict.reason, Reason::NodeLost | Reason::ClaimMissing | Reason::HostReleased);
    let node_runs_on = status.ready && !node_is_lost && !byo.is_deleting();
    let ready = if node_runs_on { &Verdict::yes(Reason::Provisioned) } else { verdict };
    for (r#type, verdict) in [(READY, ready), (HOST_READY, verdict), (PAUSED, &Verdict::paused(false))] {
        condition::set(&mut status.conditions, r#type, verdict, now);
    }
    new
}
