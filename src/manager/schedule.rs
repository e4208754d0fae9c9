//! Choosing a host for a machine, as a pure function.

use std::{collections::BTreeMap, fmt::Write};

use super::host::metadata;
use crate::api::{
    Object,
    core::Machine,
    host::ByoHost,
    legacy,
    machine::Wishes,
    names,
    preflight::{self, Check, Purpose, Scope},
    reason::Reason,
};

/// What the choice needs to know of a host.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    labels: Box<[(Box<str>, Box<str>)]>,
    architecture: Box<str>,
    capacity: [u64; 3],
    needs_installer: bool,
    /// What rules the host out for every machine.
    excluded: Option<Unfit>,
    /// The preflight findings that rule it out for some machines, or for all.
    limits: Box<[(Check, Scope)]>,
    pub online: bool,
    /// A claim on it is being written.
    pub reserved: bool,
}

/// In the order in which a tally lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Unfit {
    Claimed,
    Releasing,
    Orphaned,
    Pending,
    Offline,
    Cordoned,
    Paused,
    ForeignNode,
    Obstacle,
    Selector,
    Zone,
    Architecture,
    Cpu,
    Memory,
    Storage,
    NoInstaller,
    Preflight(Check),
}

/// What a machine asks of its host.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    wishes: &'a Wishes,
    zone: &'a str,
    least: [u64; 3],
    purpose: Purpose,
}

impl<'a> Demand<'a> {
    pub fn new(wishes: &'a Wishes, machine: &'a Machine) -> Self {
        let purpose = Purpose { version: machine.spec.version.parse().ok(), control_plane: machine.is_control_plane() };
        Self { wishes, zone: &machine.spec.failure_domain, least: wishes.min_resources.amounts(), purpose }
    }
}

fn exclusion(host: &ByoHost) -> Option<Unfit> {
    if let Some(claim) = &host.spec.claim {
        return Some(if claim.release.is_some() { Unfit::Releasing } else { Unfit::Claimed });
    }
    if host.is_legacy() {
        return match legacy::is_idle(host) {
            false => Some(Unfit::Pending),
            true if host.spec.unschedulable => Some(Unfit::Cordoned),
            true => {
                (host.has_paused_annotation() || host.is_moving_out() || host.is_deleting()).then_some(Unfit::Paused)
            }
        };
    }
    // Until the agent's labels are copied, a selector such as NotIn could match by mistake.
    let settled = host.key_fingerprint().is_some() && metadata::derived(host).metadata == host.metadata;
    let Some(agent) = host.agent().filter(|_| settled) else { return Some(Unfit::Pending) };
    match &agent.obstacle {
        _ if agent.carries.is_some() => Some(Unfit::Orphaned),
        _ if host.spec.unschedulable => Some(Unfit::Cordoned),
        _ if host.has_paused_annotation() || host.is_moving_out() || host.is_deleting() => Some(Unfit::Paused),
        Some(obstacle) if Reason::reported(&obstacle.reason) == Reason::ForeignNode => Some(Unfit::ForeignNode),
        Some(_) => Some(Unfit::Obstacle),
        None => None,
    }
}

impl Candidate {
    pub fn of(host: &ByoHost, online: bool) -> Self {
        let labels = host.metadata.labels.iter().flatten();
        let labels = labels.filter(|(key, _)| ![names::CLUSTER_NAME, names::BYOMACHINE_NAME].contains(&key.as_str()));
        let findings = preflight::findings(&host.status.report).into_iter().flatten();
        Self {
            labels: labels.map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect(),
            architecture: host.status.report.hostinfo.architecture.as_str().into(),
            capacity: host.status.report.capacity.amounts(),
            needs_installer: !host.is_legacy() && !host.agent().is_some_and(|agent| agent.skip_installation),
            excluded: exclusion(host),
            limits: findings.filter_map(|finding| Some((finding.check, finding.scope?))).collect(),
            online: online || host.is_legacy(),
            reserved: false,
        }
    }

    pub fn is_free(&self) -> bool {
        self.excluded.is_none() && self.online && !self.reserved
    }

    pub fn fits(&self, demand: Demand) -> bool {
        self.unfit(demand).is_none()
    }

    fn unfit(&self, Demand { wishes, zone, least, purpose }: Demand) -> Option<Unfit> {
        let label = |key: &str| self.labels.iter().find(|(name, _)| **name == *key).map(|(_, value)| &**value);
        let too_small = [Unfit::Cpu, Unfit::Memory, Unfit::Storage].into_iter().zip(0..);
        let too_small = too_small.filter(|(_, index)| self.capacity[*index] < least[*index]).map(|(unfit, _)| unfit);
        (!wishes.selector.matches(label))
            .then_some(Unfit::Selector)
            .or(self.excluded)
            .or(self.reserved.then_some(Unfit::Claimed))
            .or((!self.online).then_some(Unfit::Offline))
            .or((!zone.is_empty() && label(names::ZONE) != Some(zone)).then_some(Unfit::Zone))
            .or((!["", &*self.architecture].contains(&wishes.architecture.as_str())).then_some(Unfit::Architecture))
            .or(too_small.min())
            .or((self.needs_installer && wishes.installer_ref.is_none()).then_some(Unfit::NoInstaller))
            .or_else(|| self.limits.iter().find(|(_, scope)| scope.covers(purpose)).map(|it| Unfit::Preflight(it.0)))
    }
}

/// The smallest host that fits, so that big hosts stay free. Failing that, why none does.
pub fn choose<'a>(hosts: &'a BTreeMap<Box<str>, Candidate>, demand: Demand) -> Result<&'a str, String> {
    let fitting = hosts.iter().filter(|(_, host)| host.is_free() && host.fits(demand));
    let smallest = fitting.min_by_key(|(_, host)| host.capacity);
    smallest.map(|(name, _)| &**name).ok_or_else(|| tally(hosts, demand))
}

fn tally(hosts: &BTreeMap<Box<str>, Candidate>, demand: Demand) -> String {
    let mut counts = BTreeMap::<Unfit, usize>::new();
    hosts.values().filter_map(|host| host.unfit(demand)).for_each(|unfit| *counts.entry(unfit).or_default() += 1);
    let least = &demand.wishes.min_resources;
    let under = |amount: &Option<_>, what: &str| {
        format!("with under {} of {what}", amount.as_ref().map(ToString::to_string).unwrap_or_default())
    };
    let mut text = format!("0 of {} hosts fit", hosts.len());
    for (index, (unfit, count)) in counts.into_iter().enumerate() {
        let why: &str = match unfit {
            Unfit::Claimed => "claimed",
            Unfit::Releasing => "releasing or quarantined",
            Unfit::Orphaned => "orphaned",
            Unfit::Pending => "pending",
            Unfit::Offline => "offline",
            Unfit::Cordoned => "cordoned",
            Unfit::Paused => "paused",
            Unfit::ForeignNode => "already a node of something else",
            Unfit::Obstacle => "reporting a problem",
            Unfit::Selector => "not matching the selector",
            Unfit::Zone => &format!("not labelled {}={}", names::ZONE, demand.zone),
            Unfit::Architecture => &format!("not {}", demand.wishes.architecture),
            Unfit::Cpu => &under(&least.cpu, "CPU"),
            Unfit::Memory => &under(&least.memory, "memory"),
            Unfit::Storage => &under(&least.ephemeral_storage, "storage"),
            Unfit::NoInstaller => "needing spec.installerRef here, or --skip-installation on the agent",
            Unfit::Preflight(check) => &failing(check, demand.purpose),
        };
        let _ = write!(text, "{} {count} {why}", if index == 0 { ":" } else { "," });
    }
    text
}

fn failing(check: Check, purpose: Purpose) -> String {
    let version = purpose.version.map_or("Kubernetes".into(), |version| version.to_string());
    let why = match check {
        Check::Systemd => "no systemd",
        Check::Architecture => "an architecture that the installer lacks",
        Check::Cgroups => &format!("cgroups that {version} refuses"),
        Check::Kernel => &format!("a kernel that {version} refuses"),
        Check::Tools => &format!("missing tools that {version} needs"),
        Check::Network => "no node address",
        Check::Disk => "too little free disk space",
        Check::Ports => "ports in use",
        Check::Etcd => "old etcd data",
        Check::Size => "too small for a control plane",
        Check::Swap | Check::Firewall | Check::Selinux => &check.name(),
    };
    format!("failing preflight ({why})")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn host(memory: &str, change: impl Fn(&mut Value)) -> Candidate {
        let mut host = json!({
            "spec": {"identity": {"keyFingerprint": "f"}},
            "status": {"agent": {"skipInstallation": true}, "capacity": {"cpu": 4, "memory": memory}},
        });
        change(&mut host);
        Candidate::of(&from_value(host).unwrap(), true)
    }

    fn choice(hosts: Vec<Candidate>, wishes: Value, zone: &str) -> Result<String, String> {
        choice_for(hosts, wishes, json!({"spec": {"failureDomain": zone}}))
    }

    fn choice_for(hosts: Vec<Candidate>, wishes: Value, machine: Value) -> Result<String, String> {
        let hosts = hosts.into_iter().zip('a'..).map(|(host, name)| (name.to_string().into(), host)).collect();
        choose(&hosts, Demand::new(&from_value(wishes).unwrap(), &from_value(machine).unwrap())).map(str::to_owned)
    }

    #[test]
    fn the_smallest_host_that_fits_wins_and_then_the_first_by_name() {
        let hosts = ["64Gi", "8Gi", "16Gi", "16Gi"].map(|memory| host(memory, |_| {})).to_vec();
        assert_eq!(choice(hosts, json!({"minResources": {"memory": "12Gi"}}), ""), Ok("c".into()));
    }

    #[test]
    fn a_machines_zone_and_architecture_are_obeyed() {
        let placed = |zone: &str, architecture: &str| {
            host("8Gi", |host| {
                host["metadata"]["labels"] = json!({names::ZONE: zone});
                host["status"]["hostinfo"]["architecture"] = json!(architecture);
            })
        };
        let hosts = vec![placed("one", "arm64"), placed("two", "amd64"), placed("two", "arm64")];
        assert_eq!(choice(hosts, json!({"architecture": "arm64"}), "two"), Ok("c".into()));
    }

    #[test]
    fn preflight_is_judged_by_the_machines_version_and_role() {
        let found = |cgroups: &str, ports: &[i32]| {
            let survey = json!({"systemd": true, "cgroups": cgroups, "portsInUse": ports});
            host("8Gi", |host| host["status"]["agent"]["preflight"] = survey.clone())
        };
        let choice = |version: &str, labels: Value| {
            let machine = json!({"metadata": {"labels": labels}, "spec": {"version": version}});
            choice_for(vec![found("v1", &[]), found("v2", &[6443])], json!({}), machine)
        };
        assert_eq!(choice("v1.34.3", json!({names::CONTROL_PLANE: ""})), Ok("a".into()));
        assert_eq!(choice("v1.35.0", json!({})), Ok("b".into()));
        let tally = "0 of 2 hosts fit: 1 failing preflight (cgroups that Kubernetes 1.35 refuses), 1 failing preflight \
                     (ports in use)";
        assert_eq!(choice("v1.35.0", json!({names::CONTROL_PLANE: ""})), Err(tally.into()));
    }

    #[test]
    fn the_tally_says_why_no_host_fits() {
        let holder = json!({"id": "a", "byoMachine": "m", "machine": "m", "cluster": "c", "stage": "Provisioned"});
        let hosts = vec![
            host("64Gi", |host| host["spec"]["claim"] = holder.clone()),
            Candidate { reserved: true, ..host("64Gi", |_| {}) },
            host("64Gi", |host| host["status"]["agent"]["carries"] = holder.clone()),
            host("64Gi", |host| host["status"]["agent"]["labels"] = json!({"not": "copied-yet"})),
            Candidate { online: false, ..host("64Gi", |_| {}) },
            host("64Gi", |host| host["spec"]["unschedulable"] = json!(true)),
            host("8Gi", |_| {}),
        ];
        let tally =
            "0 of 7 hosts fit: 2 claimed, 1 orphaned, 1 pending, 1 offline, 1 cordoned, 1 with under 16Gi of memory";
        assert_eq!(choice(hosts, json!({"minResources": {"memory": "16Gi"}}), ""), Err(tally.into()));
        assert_eq!(choice(vec![], json!({}), ""), Err("0 of 0 hosts fit".into()));
    }
}
