//! The commands and their flags. Help and completions come from here.

use std::{path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;

use super::{
    etcd::args::EtcdCommand,
    maintenance::args::{AgentCommand, DisruptArgs, MaintenanceCommand},
    mirror::MirrorArgs,
    moving::args::{BackupArgs, HandoverArgs, MoveArgs},
    support_bundle::BundleArgs,
};
use crate::{
    api::{
        VERSION,
        bootstrap_kubeconfig::MAX_USES,
        names,
        preflight::Minor,
        query::{LogUnit, MAX_LINES},
        text::printable,
        version::KubernetesVersion,
    },
    artifacts::check_mirror,
};

/// Enrolls, inspects, drains and removes the hosts of a Cluster API management cluster.
#[derive(Debug, Parser)]
#[command(name = "byohctl", version = VERSION, max_term_width = 120, after_help = "\
Examples:
  byohctl token create > bootstrap.conf   Make the file with which hosts enroll
  byohctl host list -A                    See every host
  byohctl host drain node-7               Take a host out for repair
  byohctl doctor                          Find out what is stuck

Exit codes:
  0  Done
  1  Failed
  2  The command line is wrong
  3  Refused as unsafe, or not confirmed
  4  --timeout passed
  5  Something needs attention: doctor found a problem, a host was left out or not reset, or a backup is partial")]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The namespace [default: that of the kubeconfig's context]
    #[arg(short, long, global = true, value_parser = namespace)]
    pub namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
    /// The management cluster's kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// How to print results
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "table")]
    pub output: Format,
    /// Keep metadata.managedFields in JSON and YAML
    #[arg(long, global = true)]
    pub show_managed_fields: bool,
    /// Do not ask before destroying, disrupting or approving
    #[arg(short, long, global = true)]
    pub yes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
    Wide,
    Name,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make, list and revoke the tokens with which hosts enroll
    #[command(subcommand)]
    Token(TokenCommand),
    /// Inspect hosts, and take them in and out of service
    #[command(subcommand)]
    Host(HostCommand),
    /// Upgrade the hosts' agents
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Follow, pause and resume rolling jobs on hosts
    #[command(subcommand)]
    Maintenance(MaintenanceCommand),
    /// Save and restore the etcd of a workload cluster
    #[command(subcommand)]
    Etcd(EtcdCommand),
    /// Let Cluster API upgrade nodes in place, for clusters with the upgradeStrategy InPlace
    #[command(subcommand)]
    InPlace(InPlaceCommand),
    /// Bring a stored ClusterClass to Cluster API's v1beta2
    #[command(subcommand)]
    Clusterclass(super::cluster_class::ClusterClassCommand),
    /// Check the installation and every host, machine and cluster, and explain what is stuck
    ///
    /// It looks in every namespace unless -n names one. To learn whether hosts can enroll it makes a token and a
    /// certificate request that belong to no group of ours, and removes both again.
    #[command(after_help = "\
Examples:
  byohctl doctor
  byohctl doctor -n rack-4 -o json
  byohctl doctor --kubernetes-version v1.35.0")]
    Doctor {
        /// Also say which hosts could not run this version, and which sources lack it, as before an upgrade
        #[arg(long, value_name = "VERSION", value_parser = minor_or_whole_version)]
        kubernetes_version: Option<String>,
        /// How long to wait for each probe's answer; 0 means no limit
        #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Write an archive with doctor's findings, this provider's objects and hosts' logs, and no secret
    #[command(after_help = "\
Examples:
  byohctl support-bundle -A
  byohctl support-bundle node-7 --file node-7.tar.gz")]
    SupportBundle(BundleArgs),
    /// Download what hosts without Internet access install, and list the images that their cluster pulls
    ///
    /// Any static web server can serve the directory. Files that are there are kept, and an interrupted run resumes. The
    /// images are printed one to a line; to learn them it runs the kubeadm that it downloaded. It needs no cluster.
    #[command(after_help = "\
Examples:
  byohctl mirror /srv/byoh --kubernetes-version v1.33.4,v1.34.3 --arch amd64,arm64 > images.txt
  byohctl mirror /srv/byoh --kubernetes-version v1.34.3 --from https://files.example.org/byoh")]
    Mirror(MirrorArgs),
    /// Send agents another management cluster's bootstrap kubeconfig, before `clusterctl move`
    ///
    /// Each agent switches by itself once its ByoHost has left this cluster and arrived in that one. The hosts that do
    /// not hold the handover are listed.
    #[command(after_help = "\
Examples:
  byohctl handover --to-kubeconfig new.kubeconfig
  byohctl handover --to-kubeconfig new.kubeconfig --server https://manage.example.org:6443
  byohctl handover --cancel --to-kubeconfig new.kubeconfig")]
    Handover(HandoverArgs),
    /// Move some of a namespace's clusters to another management cluster, with their hosts and agents
    ///
    /// Each cluster moves whole or not at all. If the command is interrupted, run it again to finish, or with
    /// --rollback. Objects that clusters which stay need too are copied.
    #[command(after_help = "\
Examples:
  byohctl move --clusters a,b --to-kubeconfig new.kubeconfig --dry-run
  byohctl move -l site=north --free-hosts=site=north --to-kubeconfig new.kubeconfig
  byohctl move --rollback --to-kubeconfig new.kubeconfig")]
    Move(MoveArgs),
    /// Write clusters to files, which `clusterctl move --from-directory` restores
    ///
    /// What could not be restored is left out and named, and the exit code is then 5. With -A alone it takes every
    /// cluster and every free host.
    #[command(after_help = "\
Examples:
  byohctl backup -A --to-directory backup-all
  byohctl backup --clusters a --to-directory backup-a
  byohctl backup -l site=north --free-hosts --to-directory backup-north")]
    Backup(BackupArgs),
    /// Print the version of byohctl, and the manager's image
    #[command(after_help = "\
Examples:
  byohctl version --client")]
    Version {
        /// Do not ask the cluster
        #[arg(long)]
        client: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  source <(byohctl completion bash)
  byohctl completion zsh > \"${fpath[1]}/_byohctl\"
  byohctl completion fish > ~/.config/fish/completions/byohctl.fish")]
    Completion { shell: Shell },
}

#[derive(Debug, Subcommand)]
pub enum InPlaceCommand {
    /// Register the manager's runtime hooks with Cluster API
    ///
    /// From then on Cluster API does not start while the manager is down, so run two replicas of it. Run this again
    /// after each `clusterctl upgrade` of this provider, which removes the registration.
    #[command(after_help = "\
Examples:
  byohctl in-place enable
  byohctl in-place enable --namespace-label hosts=byoh")]
    Enable {
        /// Only for namespaces with this label, as when another extension serves the others [default: all]
        #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = host_label)]
        namespace_label: Vec<(String, String)>,
        /// How long to wait for Cluster API to discover the hooks; 0 means no limit
        #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Remove that registration, unless a Machine is being updated
    #[command(after_help = "\
Examples:
  byohctl in-place disable")]
    Disable,
}

#[derive(Debug, Subcommand)]
pub enum TokenCommand {
    /// Print a bootstrap kubeconfig, with which hosts enroll in one namespace
    #[command(after_help = "\
Examples:
  byohctl token create > bootstrap.conf
  byohctl token create -n rack-4 --server https://manage.example.org:6443 --ttl 2h > bootstrap.conf")]
    Create(TokenArgs),
    /// List tokens, without their secrets
    #[command(
        visible_alias = "ls",
        after_help = "\
Examples:
  byohctl token list -A"
    )]
    List,
    /// Revoke tokens; hosts that have enrolled with them stay enrolled
    #[command(after_help = "\
Examples:
  byohctl token delete token-x7k2p")]
    Delete {
        /// The names of the BootstrapKubeconfigs
        #[arg(value_name = "NAME", required = true, value_parser = |text: &str| object_name(without_kind("bootstrapkubeconfig", text)))]
        names: Vec<String>,
    },
}

#[derive(Debug, Args)]
pub struct TokenArgs {
    /// The API server's address as hosts see it [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// The PEM certificates by which hosts trust that server [default: the kubeconfig's]
    #[arg(long, value_name = "FILE")]
    pub certificate_authority: Option<PathBuf>,
    /// How long the token lasts
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = lifetime)]
    pub ttl: i32,
    /// How many hosts it admits [default: any number]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..=i64::from(MAX_USES)))]
    pub max_uses: Option<i32>,
    /// A label for each host that it admits. No host can give itself one under
    /// trusted.byoh.infrastructure.cluster.x-k8s.io/
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = host_label)]
    pub label: Vec<(String, String)>,
    /// The name of the BootstrapKubeconfig [default: a random one]
    #[arg(long, value_parser = object_name)]
    pub name: Option<String>,
    /// The manager's --watch-filter, if it has one
    #[arg(long, value_name = "VALUE")]
    pub watch_filter: Option<String>,
    /// How long to wait for the manager; 0 means no limit
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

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

fn minor_or_whole_version(text: &str) -> Result<String, &'static str> {
    text.parse::<Minor>().map(|_| format!("v{}", text.trim().trim_start_matches(['v', 'V'])))
}

fn whole_version(text: &str) -> Result<String, String> {
    text.parse::<KubernetesVersion>()?;
    Ok(minor_or_whole_version(text)?)
}

fn reason(text: &str) -> Result<String, &'static str> {
    let line = printable(text).split_whitespace().collect::<Vec<_>>().join(" ");
    (line.chars().count() <= 200).then_some(line).ok_or("a reason is up to 200 characters")
}

/// So that what `-o name` prints can be given back.
fn without_kind<'a>(kind: &str, text: &'a str) -> &'a str {
    text.split_once('/').filter(|(start, _)| start.split('.').next() == Some(kind)).map_or(text, |(_, name)| name)
}

pub fn host_name(text: &str) -> Result<String, &'static str> {
    object_name(without_kind("byohost", &text.to_ascii_lowercase()))
}

/// An unset shell variable must not choose the whole fleet.
pub fn narrowing_selector(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.into()).ok_or("an empty selector would choose every host")
}

fn host_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
    names::check_token_label(key.trim(), value.trim()).map(|()| (key.trim().into(), value.trim().into()))
}

fn fingerprint(text: &str) -> Result<String, &'static str> {
    let is_digest = (16..=64).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_digest.then(|| text.to_ascii_lowercase()).ok_or("a fingerprint is 16 to 64 hexadecimal digits")
}

fn namespace(text: &str) -> Result<String, &'static str> {
    names::is_dns_label(text).then(|| text.into()).ok_or("a namespace is up to 63 small letters, digits and '-'")
}

pub fn object_name(text: &str) -> Result<String, &'static str> {
    names::is_object_name(text).then(|| text.into()).ok_or("a name is up to 253 small letters, digits, '-' and '.'")
}

pub fn lifetime(text: &str) -> Result<i32, String> {
    let seconds = humantime::parse_duration(text).map_err(|error| error.to_string())?.as_secs();
    i32::try_from(seconds).ok().filter(|seconds| *seconds > 0).ok_or("a token lasts from 1s to 68 years".into())
}

pub fn parse() -> Cli {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let is_plugin = program.file_stem().is_some_and(|name| name == "kubectl-byoh");
    let mut command = Cli::command().bin_name(if is_plugin { "kubectl byoh" } else { "byohctl" });
    Cli::from_arg_matches(&command.get_matches_mut()).unwrap_or_else(|error| error.format(&mut command).exit())
}

pub fn completion(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "byohctl", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_is_current() {
        crate::tests::reference::check_flags(Cli::command());
    }
}
