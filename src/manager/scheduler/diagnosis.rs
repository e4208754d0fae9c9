//! Why no host fits, in one line. Each host counts once, under the first filter that rules it out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use super::{filter::FilterReason, index::HostIndex, request::HostRequest};
use crate::api::{
    preflight::{Check, MachineKind},
    quantity::Quantity,
};

pub fn diagnosis(hosts: &HostIndex, request: &HostRequest) -> String {
    let mut counts = BTreeMap::<FilterReason, usize>::new();
    hosts
        .iter()
        .filter_map(|host| host.filter_reason(request))
        .for_each(|filter_reason| *counts.entry(filter_reason).or_default() += 1);
    let min_capacity = &request.requirements.min_resources;
    let mut text = format!("0 of {} hosts fit", hosts.count());
    for (index, (filter_reason, count)) in counts.into_iter().enumerate() {
        let under = |amount: &Option<Quantity>, what: &str| {
            let amount = amount.as_ref().map(ToString::to_string).unwrap_or_default();
            format!("{} under {amount} {what}", if count == 1 { "has" } else { "have" })
        };
        let why: &str = match filter_reason {
            FilterReason::Claimed => "claimed",
            FilterReason::Releasing => "releasing or quarantined",
            FilterReason::Orphaned => "orphaned",
            FilterReason::Pending => "pending",
            FilterReason::Offline => "offline",
            FilterReason::Cordoned => "cordoned",
            FilterReason::Kept => "kept for a rollout",
            FilterReason::Paused => "paused",
            FilterReason::Maintenance => "under maintenance",
            FilterReason::ForeignNode => "already a node of something else",
            FilterReason::Obstacle => "reporting a problem",
            FilterReason::Duplicate => "shared by two hosts",
            FilterReason::Selector => &format!("not matching the selector {}", request.requirements.selector),
            FilterReason::Address => &format!(
                "without the endpoint's address {} (see spec.endpointOnHost of the ByoCluster)",
                request.address.map(|address| address.to_string()).unwrap_or_default()
            ),
            FilterReason::OldAgent => "with an agent too old for spec.skipInstallation or spec.resetCommands",
            FilterReason::FailureDomain => {
                &format!("not labelled {}={}", request.failure_domain.label, request.failure_domain.name)
            }
            FilterReason::Architecture => &format!("not {}", request.requirements.architecture),
            FilterReason::Cpu => &under(&min_capacity.cpu, "CPUs"),
            FilterReason::Memory => &under(&min_capacity.memory, "of memory"),
            FilterReason::Storage => &under(&min_capacity.ephemeral_storage, "of storage"),
            FilterReason::NoInstaller => "needing spec.installerRef here, or --skip-installation on the agent",
            FilterReason::NeedsScripts => {
                "with v0.5.0's agent, which cannot run the built-in installer (upgrade the agent)"
            }
            FilterReason::Preflight(check) => &failing(check, request.machine_kind()),
            FilterReason::NetworkOverlap => &overlapping(hosts, request),
        };
        let _ = write!(text, "{} {count} {why}", if index == 0 { ":" } else { "," });
    }
    text
}

/// Names one overlap only, since the hosts may be on many subnets.
fn overlapping(hosts: &HostIndex, request: &HostRequest) -> String {
    let filtered = hosts.iter().filter(|host| host.filter_reason(request) == Some(FilterReason::NetworkOverlap));
    let overlaps: BTreeSet<_> = filtered.filter_map(|host| host.overlap(request)).collect();
    let example = overlaps.first().map(ToString::to_string).unwrap_or_default();
    let such_as = if overlaps.len() > 1 { "networks such as " } else { "" };
    format!(
        "on {such_as}{example} (create the Cluster with other ranges in spec.clusterNetwork, or set \
         spec.allowNetworkOverlap on the ByoCluster)"
    )
}

fn failing(check: Check, machine_kind: MachineKind) -> String {
    let version = machine_kind.version.map_or("Kubernetes".into(), |version| version.to_string());
    let why = match check {
        Check::Systemd => "no systemd",
        Check::Architecture => "an architecture that the installer lacks",
        Check::Cgroups => &format!("cgroups that {version} refuses"),
        Check::Kernel => &format!("a kernel that {version} refuses, or that lacks modules"),
        Check::Tools => &format!("missing tools that {version} needs"),
        Check::Network => "no node address",
        Check::Disk => "too little free disk space, or an unwritable state directory",
        Check::Ports => "ports in use",
        Check::Etcd => "old etcd data",
        Check::Size => "too small for a control plane",
        Check::Reboot => "a reboot is required",
        Check::Swap | Check::Firewall | Check::Selinux => &check.name(),
    };
    format!("failing preflight ({why})")
}
