//! The commands and flags of `byohctl token`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand};

use super::values::{host_label, lifetime, object_name, without_kind};
use crate::api::bootstrap_kubeconfig::MAX_USES;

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
