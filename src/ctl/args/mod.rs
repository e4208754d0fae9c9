//! The commands and their flags. Help and completions come from here.

mod host;
mod token;
mod values;

use std::{path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;

use self::values::{host_label, minor_or_whole_version, namespace};
pub use self::{
    host::{DrainArgs, HostCommand, Hosts, ListArgs, LogsArgs, PrepareArgs, ReleaseArgs, WaitArgs},
    token::{TokenArgs, TokenCommand},
    values::{host_name, lifetime, narrowing_selector, object_name},
};
use super::{
    etcd::args::EtcdCommand,
    maintenance::args::{AgentCommand, MaintenanceCommand},
    mirror::MirrorArgs,
    moving::args::{BackupArgs, HandoverArgs, MoveArgs},
    support_bundle::BundleArgs,
};
use crate::api::VERSION;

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
