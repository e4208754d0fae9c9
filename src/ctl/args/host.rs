//! The commands and flags of `byohctl host`.

use std::time::Duration;

use clap::{Args, Subcommand};

use super::values::{fingerprint, host_name, narrowing_selector, object_name, reason, whole_version};
use crate::{
    api::query::{LogUnit, MAX_LINES},
    artifacts::check_mirror,
    ctl::maintenance::args::DisruptArgs,
};

#[derive(Debug, Subcommand)]
pub enum HostCommand {
    /// List hosts, with the reason and the next command for those that are stuck
    #[command(
        visible_alias = "ls",
        after_help = "\
Examples:
  byohctl host list -A
  byohctl host list node-7 -o wide
  byohctl host list -l site=north --watch"
    )]
    List(ListArgs),
    /// Show the details of hosts
    #[command(after_help = "\
Examples:
  byohctl host describe node-7
  byohctl host describe node-7 -o yaml")]
    Describe(Hosts),
    /// List a host's last claims, releases and operations
    #[command(after_help = "\
Examples:
  byohctl host history node-7")]
    History {
        /// The host's name
        #[arg(value_name = "HOST", value_parser = host_name)]
        name: String,
    },
    /// Print the end of one of a host's logs, redacted; it takes the right to get the namespace's Secrets
    #[command(after_help = "\
Examples:
  byohctl host logs node-7 --unit kubelet
  byohctl host logs node-7 --unit bootstrap")]
    Logs(LogsArgs),
    /// Reboot hosts in turn: drain, run the host's /etc/byoh/pre-reboot, reboot, wait for a healthy Node, uncordon
    ///
    /// This makes a ByoMaintenance and follows it. It stops at the first failure.
    #[command(after_help = "\
Examples:
  byohctl host reboot node-7
  byohctl host reboot -l site=north --if-required --max-unavailable 2 --dry-run
  byohctl host reboot -l site=north --window 22:00-04:00 --days sat --time-zone Europe/Berlin --no-wait")]
    Reboot(DisruptArgs),
    /// Renew the certificates of control-plane nodes in turn, and restart their control planes
    ///
    /// This makes a ByoMaintenance and follows it. It is required where they have under 60 days left.
    #[command(after_help = "\
Examples:
  byohctl host renew-certificates -l cluster.x-k8s.io/cluster-name=blue --if-required")]
    RenewCertificates(DisruptArgs),
    /// Approve an agent's certificate request: a re-imaged host's, or any under MANUAL_CSR_APPROVAL
    ///
    /// Whoever has the approved key becomes that host, and gets the bootstrap data of machines that claim it. Compare
    /// the fingerprint with the one in the agent's log.
    #[command(after_help = "\
Examples:
  byohctl host approve node-7
  byohctl host approve --all
  byohctl host approve node-7 --fingerprint 9f86d081884c7d65 --yes")]
    Approve {
        /// The hosts' names
        #[arg(value_name = "HOST", required_unless_present = "all", value_parser = host_name)]
        names: Vec<String>,
        /// Every host that waits for approval
        #[arg(long, conflicts_with_all = ["names", "fingerprint"])]
        all: bool,
        /// Only this key, by at least the first 16 digits of its fingerprint; give one for each host
        #[arg(long, value_name = "HEX", value_parser = fingerprint)]
        fingerprint: Vec<String>,
    },
    /// Mark hosts as unschedulable; a machine that holds one keeps it
    #[command(after_help = "\
Examples:
  byohctl host cordon node-7 node-8
  byohctl host cordon -l rack=4 --reason 'new power supply'")]
    Cordon {
        #[command(flatten)]
        hosts: Hosts,
        #[command(flatten)]
        why: ReasonArgs,
    },
    /// Mark hosts as schedulable
    #[command(after_help = "\
Examples:
  byohctl host uncordon node-7")]
    Uncordon(Hosts),
    /// Have hosts download and verify a Kubernetes version, and nodes pull its images; nothing is disturbed
    #[command(after_help = "\
Examples:
  byohctl host prepare node-7 --kubernetes-version v1.34.3
  byohctl host prepare -l site=north --kubernetes-version v1.34.3 --installer-template north")]
    Prepare(PrepareArgs),
    /// Wipe the nodes on hosts, unlike `kubectl drain`: cordon the hosts, delete their Machines, and wait for the reset
    ///
    /// To move pods off a node and keep it, use `kubectl drain` in the workload cluster. To reboot it, use `host reboot`.
    ///
    /// A Machine's MachineSet or control plane replaces it on another host, as soon as one is free. An interrupted
    /// drain goes on in the cluster; run the command again to follow it.
    #[command(after_help = "\
Examples:
  byohctl host drain node-7 --dry-run
  byohctl host drain node-7
  byohctl host drain node-7 --force --yes   When its pods cannot be evicted")]
    Drain(DrainArgs),
    /// Wipe the nodes on hosts that no machine holds: orphaned or quarantined ones
    #[command(after_help = "\
Examples:
  byohctl host release node-7
  byohctl host release node-7 --skip-uninstall")]
    Release(ReleaseArgs),
    /// Wipe the nodes on hosts as `drain` does, then delete their ByoHosts, which revokes their agents' access
    ///
    /// A host that is orphaned, or whose agent is dead, is removed without being reset.
    #[command(after_help = "\
Examples:
  byohctl host remove node-7
  byohctl host remove -l rack=4 --purge --yes")]
    Remove {
        #[command(flatten)]
        args: DrainArgs,
        /// Also remove images, downloads, pod logs and the agent's credentials from the hosts, and stop their agents
        #[arg(long)]
        purge: bool,
    },
}

#[derive(Debug, Args)]
pub struct ListArgs {
    /// Only these hosts
    #[arg(value_name = "HOST", value_parser = host_name)]
    pub names: Vec<String>,
    /// Only hosts with these labels, such as 'site=north,disk!=hdd'
    #[arg(short = 'l', long, conflicts_with = "names")]
    pub selector: Option<String>,
    /// After the list, watch for changes
    #[arg(short, long)]
    pub watch: bool,
    /// Add a column with the labels
    #[arg(long)]
    pub show_labels: bool,
}

#[derive(Debug, Args)]
pub struct LogsArgs {
    /// The host's name
    #[arg(value_name = "HOST", value_parser = host_name)]
    pub name: String,
    /// Whose log; bootstrap is the output of the last two attempts
    #[arg(short, long, default_value = "agent")]
    pub unit: LogUnit,
    /// How many lines at most [default: 1000, and for bootstrap all]
    #[arg(long, alias = "lines", value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..=i64::from(MAX_LINES)))]
    pub tail: Option<i32>,
}

#[derive(Debug, Args)]
pub struct ReasonArgs {
    /// Why, for `host describe` and `host history`
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: Option<String>,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
pub struct Hosts {
    /// The hosts' names
    #[arg(value_name = "HOST", value_parser = host_name)]
    pub names: Vec<String>,
    /// The hosts with these labels, such as 'site=north,disk!=hdd'
    #[arg(short = 'l', long, value_parser = narrowing_selector)]
    pub selector: Option<String>,
}

#[derive(Debug, Args)]
pub struct DrainArgs {
    #[command(flatten)]
    pub hosts: Hosts,
    /// Evict no pods, wait for no volumes, and go ahead even if it costs etcd's quorum or the only control plane
    #[arg(long)]
    pub force: bool,
    /// Make the checks, print what would happen, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub why: ReasonArgs,
    #[command(flatten)]
    pub wait_args: WaitArgs,
}

#[derive(Debug, Args)]
pub struct PrepareArgs {
    #[command(flatten)]
    pub hosts: Hosts,
    /// Such as v1.34.3
    #[arg(long, value_name = "VERSION", value_parser = whole_version)]
    pub kubernetes_version: String,
    /// The K8sInstallerConfigTemplate with the source [default: that of the host's machine, or the namespace's only one]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub installer_template: Option<String>,
    /// The mirror, unless that template names one [default: the ByoCluster's installerMirror]
    #[arg(long, value_name = "URL", value_parser = |text: &str| check_mirror(text).map(|()| text.to_owned()))]
    pub mirror: Option<String>,
    #[command(flatten)]
    pub wait_args: WaitArgs,
}

#[derive(Debug, Args)]
pub struct ReleaseArgs {
    #[command(flatten)]
    pub hosts: Hosts,
    /// Leave out an uninstall script that can never succeed; also for a release that is under way
    #[arg(long)]
    pub skip_uninstall: bool,
    #[command(flatten)]
    pub wait_args: WaitArgs,
}

#[derive(Debug, Args)]
pub struct WaitArgs {
    /// How long to wait; 0 means no limit
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}
