//! The flags of `handover`, `move` and `backup`.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use crate::ctl::args::{host_name, lifetime, narrowing_selector, object_name};

#[derive(Debug, Args)]
#[command(next_help_heading = "The target")]
pub struct TargetArgs {
    /// The kubeconfig of the management cluster to move to
    #[arg(long, value_name = "FILE")]
    pub to_kubeconfig: Option<PathBuf>,
    /// That kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME", visible_alias = "to-kubeconfig-context", requires = "to_kubeconfig")]
    pub to_context: Option<String>,
    /// The target's address as hosts see it [default: that kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// The PEM certificates by which hosts trust the target [default: that kubeconfig's]
    #[arg(long, value_name = "FILE")]
    pub certificate_authority: Option<PathBuf>,
    /// How long the handover lasts, for hosts that are offline
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = lifetime)]
    pub ttl: i32,
}

#[derive(Debug, Args)]
#[command(mut_arg("to_kubeconfig", |arg| arg.required_unless_present("cancel")))]
pub struct HandoverArgs {
    /// Only these hosts [default: all of the namespace]
    #[arg(value_name = "HOST", value_parser = host_name, conflicts_with = "selector")]
    pub names: Vec<String>,
    /// Only the hosts with these labels
    #[arg(short = 'l', long, value_parser = narrowing_selector)]
    pub selector: Option<String>,
    /// Cancel the namespace's handovers; with --to-kubeconfig, their tokens are revoked too
    #[arg(long, conflicts_with_all = ["names", "selector", "server", "certificate_authority", "ttl"])]
    pub cancel: bool,
    /// How long to wait for the agents; 0 means no limit
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Clone, Debug, Args)]
pub struct Choice {
    /// The clusters' names
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = cluster_name, conflicts_with = "selector")]
    pub clusters: Vec<String>,
    /// The clusters with these labels, such as 'site=north'
    #[arg(short = 'l', long, value_parser = narrowing_selector)]
    pub selector: Option<String>,
    /// Also the hosts that no machine holds: all, or those with these labels
    #[arg(long, value_name = "SELECTOR", require_equals = true, value_parser = narrowing_selector)]
    #[allow(clippy::option_option, reason = "that is how clap tells a flag from a flag with a value")]
    pub free_hosts: Option<Option<String>>,
}

impl Choice {
    pub fn is_empty(&self) -> bool {
        self.clusters.is_empty() && self.selector.is_none() && self.free_hosts.is_none()
    }
}

#[derive(Debug, Args)]
#[command(mut_arg("to_kubeconfig", |arg| arg.required(true)))]
pub struct MoveArgs {
    #[command(flatten)]
    pub choice: Choice,
    /// Print what would move, be copied and stay, make the checks, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Undo the namespace's unfinished move
    #[arg(long, conflicts_with = "dry_run")]
    pub rollback: bool,
    /// Flux or Argo CD manages the objects, and is suspended
    #[arg(long)]
    pub gitops_suspended: bool,
    /// Hand no agent over; each then needs a new bootstrap kubeconfig
    #[arg(long, conflicts_with_all = ["server", "certificate_authority", "ttl"])]
    pub no_handover: bool,
    /// How long to wait, each time, for agents and for controllers; 0 means no limit
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub target: TargetArgs,
}

#[derive(Debug, Args)]
pub struct BackupArgs {
    #[command(flatten)]
    pub choice: Choice,
    /// The directory to write to, which must be new or empty
    #[arg(long, value_name = "DIRECTORY")]
    pub to_directory: PathBuf,
}

fn cluster_name(text: &str) -> Result<String, &'static str> {
    object_name(text.trim())
}
