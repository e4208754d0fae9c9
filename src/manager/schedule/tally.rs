//! Why no host fits, in one line. Each host counts once, under the first thing that rules it out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use super::{Demand, Hosts, Unfit};
use crate::api::{
    preflight::{Check, Purpose},
    quantity::Quantity,
};

pub fn tally(hosts: &Hosts, demand: &Demand) -> String {
    let mut counts = BTreeMap::<Unfit, usize>::new();
    hosts.iter().filter_map(|host| host.unfit(demand)).for_each(|unfit| *counts.entry(unfit).or_default() += 1);
    let least = &demand.wishes.min_resources;
    let mut text = format!("0 of {} hosts fit", hosts.count());
    for (index, (unfit, count)) in counts.into_iter().enumerate() {
        let under = |amount: &Option<Quantity>, what: &str| {
            let amount = amount.as_ref().map(ToString::to_string).unwrap_or_default();
            format!("{} under {amount} {what}", if count == 1 { "has" } else { "have" })
        };
        let why: &str = match unfit {
            Unfit::Claimed => "claimed",
            Unfit::Releasing => "releasing or quarantined",
            Unfit::Orphaned => "orphaned",
            Unfit::Pending => "pending",
            Unfit::Offline => "offline",
            Unfit::Cordoned => "cordoned",
            Unfit::Kept => "kept for a rollout",
            Unfit::Paused => "paused",
            Unfit::ForeignNode => "already a node of something else",
            Unfit::Obstacle => "reporting a problem",
            Unfit::Selector => "not matching the selector",
            Unfit::Zone => &format!("not labelled {}={}", demand.zone.label, demand.zone.name),
            Unfit::Architecture => &format!("not {}", demand.wishes.architecture),
            Unfit::Cpu => &under(&least.cpu, "CPUs"),
            Unfit::Memory => &under(&least.memory, "of memory"),
            Unfit::Storage => &under(&least.ephemeral_storage, "of storage"),
            Unfit::NoInstaller => "needing spec.installerRef here, or --skip-installation on the agent",
            Unfit::GoAgent => "with v0.5.0's agent, which cannot run the built-in installer (upgrade the agent)",
            Unfit::Preflight(check) => &failing(check, demand.purpose()),
            Unfit::NetworkOverlap => &overlapping(hosts, demand),
        };
        let _ = write!(text, "{} {count} {why}", if index == 0 { ":" } else { "," });
    }
    text
}

/// Names one overlap only, since the hosts may be on many subnets.
fn overlapping(hosts: &Hosts, demand: &Demand) -> String {
    let unfit = hosts.iter().filter(|host| host.unfit(demand) == Some(Unfit::NetworkOverlap));
    let overlaps: BTreeSet<_> = unfit.filter_map(|host| host.overlap(demand)).collect();
    let example = overlaps.first().map(ToString::to_string).unwrap_or_default();
    let such_as = if overlaps.len() > 1 { "networks such as " } else { "" };
    format!(
        "on {such_as}{example} (create the Cluster with other ranges in spec.clusterNetwork, or set \
         spec.allowNetworkOverlap on the ByoCluster)"
    )
}

fn failing(check: Check, purpose: Purpose) -> String {
    let version = purpose.version.map_or("Kubernetes".into(), |version| version.to_string());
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
