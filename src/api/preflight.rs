//! Preflight checks: whether a host's facts allow it to become a node. The manager, `byoh-hostagent check` and `byohctl doctor` share them.
//!
//! What blocks a host is what kubeadm's own preflight, the kubelet or the installer would fail on.

use std::{fmt, ops::Range, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{condition::ConditionUpdate, host::Report, quantity::Quantity, reason::Reason, text::printable, unset};

/// The minor versions of Kubernetes 1 that a rule holds for.
type Minors = Range<u32>;
const EVERY_VERSION: Minors = 0..u32::MAX;

/// The binaries that kubeadm insists on, and bash for the agent.
pub const TOOLS: [(&str, Minors); 8] = [
    ("bash", EVERY_VERSION),
    ("mount", EVERY_VERSION),
    ("conntrack", 0..32),
    ("ip", 0..33),
    ("iptables", 0..33),
    ("nsenter", 0..33),
    ("cp", 33..u32::MAX),
    ("losetup", 33..u32::MAX),
];
/// Reported as missing only if iptables is missing too. A release needs either one to remove packet rules.
pub const NFT: &str = "nft";
/// The kernel modules that the installer loads.
pub const MODULES: [&str; 2] = ["overlay", "br_netfilter"];
/// What an installer would bring.
pub const KUBERNETES_TOOLS: [&str; 2] = ["kubeadm", "kubelet"];
pub const KUBELET_PORT: i32 = 10250;
/// The API server's, etcd's two, the controller manager's and the scheduler's.
pub const CONTROL_PLANE_PORTS: [i32; 5] = [6443, 2379, 2380, 10257, 10259];
pub const LEAST_FREE_GIB: u64 = 2;
const CONTROL_PLANE_CPUS: u64 = 2;
const CONTROL_PLANE_MIB: u64 = 1700;
const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];

/// The facts for the preflight checks. Ports, disk space, etcd's data and swap are left out while the host has a claim
/// or is a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PreflightFacts {
    /// Whether systemd runs the host, and systemctl is there.
    pub systemd: bool,
    /// The cgroup version: v1, v2, or empty if none is mounted.
    #[serde(skip_serializing_if = "unset")]
    pub cgroups: String,
    /// The cgroup controllers that the kubelet needs and the host lacks.
    #[serde(skip_serializing_if = "unset")]
    pub missing_controllers: Vec<String>,
    /// Whether the host's top cgroup cannot enable those controllers for its children, as in some containers.
    #[serde(skip_serializing_if = "unset")]
    pub undelegated_controllers: bool,
    /// The kernel's release.
    #[serde(skip_serializing_if = "unset")]
    pub kernel: String,
    /// The kernel modules that a node needs, and that are neither loaded nor found by modprobe.
    #[serde(skip_serializing_if = "unset")]
    pub missing_modules: Vec<String>,
    /// The binaries that some Kubernetes version needs and that are not on the agent's PATH.
    #[serde(skip_serializing_if = "unset")]
    pub missing_tools: Vec<String>,
    /// The TCP ports of Kubernetes on which something else listens.
    #[serde(skip_serializing_if = "unset")]
    pub ports_in_use: Vec<i32>,
    /// The directories for images and pods that are short of free space.
    #[serde(skip_serializing_if = "unset")]
    #[serde(rename = "fullFolders")]
    pub full_directories: Vec<String>,
    /// Whether the directory for the installer's downloads is short of free space.
    #[serde(skip_serializing_if = "unset")]
    pub full_cache: bool,
    /// Why the agent cannot write to its --state-dir.
    #[serde(skip_serializing_if = "unset")]
    pub state_dir_fault: String,
    /// The directory with the earlier content of files that a release could not put back, if there are any.
    #[serde(skip_serializing_if = "unset")]
    pub unrestored_files: String,
    /// What an earlier cluster has left in the running kernel, which only a reboot removes.
    #[serde(skip_serializing_if = "unset")]
    pub reboot_required: Vec<String>,
    /// Whether /var/lib/etcd holds an etcd member's data.
    #[serde(skip_serializing_if = "unset")]
    pub etcd_data: bool,
    /// Whether swap is on.
    #[serde(skip_serializing_if = "unset")]
    pub swap: bool,
    /// Why the host has no address for a node, or not the one that the agent's flags name.
    #[serde(skip_serializing_if = "unset")]
    pub network_fault: String,
    /// The TCP ports of Kubernetes that the host's firewall closes to every other host.
    #[serde(skip_serializing_if = "unset")]
    pub closed_ports: Vec<i32>,
    /// Whether SELinux is enforcing.
    #[serde(skip_serializing_if = "unset")]
    pub selinux_enforcing: bool,
    /// The checks that the agent's --ignore-preflight turns into warnings.
    #[serde(skip_serializing_if = "unset")]
    pub ignored: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Systemd,
    Architecture,
    Cgroups,
    Kernel,
    Tools,
    Network,
    Disk,
    Ports,
    Etcd,
    Size,
    Reboot,
    Swap,
    Firewall,
    Selinux,
}

impl Check {
    /// The others only ever warn.
    pub const BLOCKING: [Self; 11] = {
        use Check::*;
        [Systemd, Architecture, Cgroups, Kernel, Tools, Network, Disk, Ports, Etcd, Size, Reboot]
    };

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A Kubernetes version, as far as preflight cares: the 35 of v1.35.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minor(u32);

impl FromStr for Minor {
    type Err = &'static str;

    fn from_str(version: &str) -> Result<Self, Self::Err> {
        let minor = version.trim().trim_start_matches(['v', 'V']).strip_prefix("1.");
        let minor = minor.and_then(|rest| rest.split('.').next()?.parse::<u16>().ok());
        minor.map(|minor| Self(minor.into())).ok_or("write a Kubernetes version, such as v1.35.0 or 1.35")
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Kubernetes 1.{}", self.0)
    }
}

/// The Kubernetes version and role of the machine that a host is checked for. The default means any machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct MachineKind {
    pub version: Option<Minor>,
    pub control_plane: bool,
}

/// The machines that a finding blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    minors: Minors,
    control_plane_only: bool,
}

const EVERY_MACHINE: Option<Scope> = versions(EVERY_VERSION);
const CONTROL_PLANES: Option<Scope> = Some(Scope { minors: EVERY_VERSION, control_plane_only: true });
const WARNING: Option<Scope> = None;

const fn versions(minors: Minors) -> Option<Scope> {
    Some(Scope { minors, control_plane_only: false })
}

impl Scope {
    pub fn covers(&self, machine_kind: MachineKind) -> bool {
        let version = machine_kind.version.map_or(self.minors == EVERY_VERSION, |minor| self.minors.contains(&minor.0));
        version && (machine_kind.control_plane || !self.control_plane_only)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.minors.start, self.minors.end) {
            _ if self.control_plane_only => write!(formatter, "control planes"),
            (0, u32::MAX) => write!(formatter, "every machine"),
            (0, end) => write!(formatter, "Kubernetes before 1.{end}"),
            (start, u32::MAX) => write!(formatter, "Kubernetes 1.{start} and later"),
            (start, end) => write!(formatter, "Kubernetes 1.{start} to 1.{}", end - 1),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub check: Check,
    /// None for a warning.
    pub scope: Option<Scope>,
    /// The cause and the remedy.
    pub message: String,
}

impl Finding {
    pub fn blocks(&self, machine_kind: MachineKind) -> bool {
        self.scope.as_ref().is_some_and(|scope| scope.covers(machine_kind))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let effect = self.scope.as_ref().map_or("warning".into(), |scope| format!("blocks {scope}"));
        write!(formatter, "{} ({effect}): {}", self.check.name(), self.message)
    }
}

/// All findings for a host, the most severe first. `None` if `status.agent.preflight` is not set.
pub fn findings(report: &Report) -> Option<Vec<Finding>> {
    let agent = report.agent.as_ref()?;
    let facts = agent.preflight.as_ref()?;
    let mut findings = Findings { ignored: &facts.ignored, found: Vec::new() };
    findings.of_system(facts);
    findings.of_conflicts(facts);
    findings.of_size(report);
    findings.of_modules(facts, agent.skip_installation);
    if agent.skip_installation {
        findings.of_own_installation(facts);
    } else {
        findings.for_installer(facts, &report.hostinfo.architecture);
    }
    findings.of_protection(facts);
    findings.found.sort_by_key(|finding| (!finding.blocks(MachineKind::default()), finding.scope.is_none()));
    Some(findings.found)
}

/// The condition PreflightPassed. It is false only if no machine at all could use the host.
pub fn condition(findings: &[Finding]) -> ConditionUpdate {
    let message = printable(&list(findings, "\n"));
    match findings {
        [] => ConditionUpdate::mark_true(Reason::PreflightPassed),
        _ if findings.iter().any(|it| it.blocks(MachineKind::default())) => {
            ConditionUpdate::mark_false(Reason::PreflightFailed, message)
        }
        _ => ConditionUpdate { message, ..ConditionUpdate::mark_true(Reason::PreflightWarnings) },
    }
}

/// The findings that block such a machine, one on each line.
pub fn blockers(findings: &[Finding], machine_kind: MachineKind) -> Option<String> {
    Some(list(findings.iter().filter(|finding| finding.blocks(machine_kind)), "\n")).filter(|text| !text.is_empty())
}

fn list(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

struct Findings<'a> {
    ignored: &'a [String],
    found: Vec<Finding>,
}

impl Findings<'_> {
    fn add(&mut self, check: Check, scope: Option<Scope>, message: impl AsRef<str>) {
        let scope = scope.filter(|_| !self.ignored.contains(&check.name()));
        self.found.push(Finding { check, scope, message: printable(message.as_ref()) });
    }

    fn of_system(&mut self, facts: &PreflightFacts) {
        if !facts.systemd {
            let message = "systemd does not run this host, or systemctl is not on the agent's PATH. Boot with systemd";
            self.add(Check::Systemd, EVERY_MACHINE, message);
        }
        match facts.cgroups.as_str() {
            "" => self.add(Check::Cgroups, EVERY_MACHINE, "/sys/fs/cgroup holds no cgroups. Mount cgroup2 there"),
            "v1" => self.add(
                Check::Cgroups,
                versions(35..u32::MAX),
                "the host has cgroup v1. Boot with systemd.unified_cgroup_hierarchy=1",
            ),
            _ => {}
        }
        if !facts.missing_controllers.is_empty() {
            let missing = list(&facts.missing_controllers, ", ");
            let message = format!("these controllers are off: {missing}. Boot with cgroup_enable= for each");
            self.add(Check::Cgroups, EVERY_MACHINE, message);
        }
        if facts.undelegated_controllers {
            let message = "the top cgroup has processes of its own, so it cannot enable controllers for the kubelet. \
                           Start this container so that /sys/fs/cgroup/cgroup.procs is empty";
            self.add(Check::Cgroups, EVERY_MACHINE, message);
        }
        let mut numbers = facts.kernel.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse::<u32>().ok());
        if numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|kernel| kernel < (4, 19)) {
            let message = format!("kubeadm refuses kernel {}. Upgrade it to 4.19 or later", facts.kernel);
            self.add(Check::Kernel, versions(32..34), message);
        }
        for (tool, minors) in TOOLS.into_iter().filter(|(tool, _)| facts.lacks(tool)) {
            self.add(Check::Tools, versions(minors), format!("{tool} is not on the agent's PATH. Install it"));
        }
        if facts.lacks(NFT) {
            let message = "neither nft nor iptables is on the agent's PATH, so a release cannot remove packet rules, \
                           and the host will need a reboot after each. Install nftables";
            self.add(Check::Tools, WARNING, message);
        }
        if !facts.network_fault.is_empty() {
            self.add(Check::Network, EVERY_MACHINE, &facts.network_fault);
        }
    }

    /// Without the installer it is only a warning, since some network plugins and snapshotters need neither module.
    fn of_modules(&mut self, facts: &PreflightFacts, skip_installation: bool) {
        for module in &facts.missing_modules {
            let kernel = &facts.kernel;
            let message = format!(
                "kernel {kernel} has no module {module}. Install its modules (kernel-modules-extra-{kernel} on the \
                 RHEL family), or reboot if the kernel was upgraded"
            );
            self.add(Check::Kernel, if skip_installation { WARNING } else { EVERY_MACHINE }, message);
        }
    }

    fn of_conflicts(&mut self, facts: &PreflightFacts) {
        if !facts.reboot_required.is_empty() {
            let left = list(&facts.reboot_required, "; ");
            self.add(Check::Reboot, EVERY_MACHINE, format!("an earlier cluster has left {left}. Reboot the host"));
        }
        if !facts.state_dir_fault.is_empty() {
            let message = format!("cannot write to {}. Repair that disk, or move --state-dir", facts.state_dir_fault);
            self.add(Check::Disk, EVERY_MACHINE, message);
        }
        if !facts.full_directories.is_empty() {
            let directories = list(&facts.full_directories, " and ");
            self.add(
                Check::Disk,
                EVERY_MACHINE,
                format!("under {LEAST_FREE_GIB} GiB is free for {directories}. Make room"),
            );
        }
        for port in [KUBELET_PORT].iter().chain(&CONTROL_PLANE_PORTS).filter(|it| facts.ports_in_use.contains(it)) {
            let scope = if *port == KUBELET_PORT { EVERY_MACHINE } else { CONTROL_PLANES };
            let message = format!("port {port} is in use. Stop what `ss -ltnp sport = :{port}` shows");
            self.add(Check::Ports, scope, message);
        }
        if !facts.unrestored_files.is_empty() {
            let directory = &facts.unrestored_files;
            let message =
                format!("{directory} has files that a release could not put back. Restore them, and delete it");
            self.add(Check::Disk, WARNING, message);
        }
        if facts.etcd_data {
            self.add(Check::Etcd, CONTROL_PLANES, "/var/lib/etcd holds an etcd member's data. Move it away");
        }
    }

    fn of_size(&mut self, report: &Report) {
        let (cpus, memory) = (report.capacity.cpu.as_ref(), report.capacity.memory.as_ref());
        let least_cpus = Quantity::Text(CONTROL_PLANE_CPUS.to_string());
        let least_memory = Quantity::bytes(CONTROL_PLANE_MIB << 20);
        if cpus.is_some_and(|cpus| cpus.amount() < least_cpus.amount())
            || memory.is_some_and(|memory| memory.amount() < least_memory.amount())
        {
            let message = format!("kubeadm wants {CONTROL_PLANE_CPUS} CPUs and {CONTROL_PLANE_MIB} MiB of memory");
            self.add(Check::Size, CONTROL_PLANES, message);
        }
    }

    /// Only warnings, since bootstrap commands often take care of these.
    fn of_own_installation(&mut self, facts: &PreflightFacts) {
        for tool in KUBERNETES_TOOLS.into_iter().filter(|tool| facts.lacks(tool)) {
            let remedy = "Install it, here or in preKubeadmCommands, or drop --skip-installation";
            self.add(Check::Tools, WARNING, format!("{tool} is not on the agent's PATH. {remedy}"));
        }
        if facts.swap {
            self.add(Check::Swap, WARNING, "swap is on. Turn it off, or set the kubelet's failSwapOn to false");
        }
    }

    fn for_installer(&mut self, facts: &PreflightFacts, architecture: &str) {
        if !ARCHITECTURES.contains(&architecture) {
            let remedy = "Install Kubernetes yourself and give the agent --skip-installation";
            let message = format!("the installer knows {}, not {architecture}. {remedy}", list(ARCHITECTURES, " and "));
            self.add(Check::Architecture, EVERY_MACHINE, message);
        }
        // What is in the cache already may be all that a claim needs.
        if facts.full_cache {
            let message =
                format!("under {LEAST_FREE_GIB} GiB is free for downloads. Make room, or move --downloadpath");
            self.add(Check::Disk, WARNING, message);
        }
    }

    fn of_protection(&mut self, facts: &PreflightFacts) {
        if !facts.closed_ports.is_empty() {
            let message = format!(
                "the firewall closes TCP {}. Open {KUBELET_PORT} on every node, the others on control planes, and \
                 your network plugin's ports",
                list(&facts.closed_ports, ", ")
            );
            self.add(Check::Firewall, WARNING, message);
        }
        if facts.selinux_enforcing {
            let message = "SELinux is enforcing, and may deny pods their host paths, as etcd and network plugins use \
                           them. Install container-selinux, and look for denials with `ausearch -m avc`";
            self.add(Check::Selinux, WARNING, message);
        }
    }
}

impl PreflightFacts {
    fn lacks(&self, tool: &str) -> bool {
        self.missing_tools.iter().any(|missing| missing == tool)
    }
}

#[cfg(test)]
mod tests;
