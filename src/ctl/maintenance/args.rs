//! The flags of the commands that make and steer a ByoMaintenance.

use std::time::Duration;

use clap::{Args, Subcommand};

use crate::{
    api::maintenance::DAYS,
    ctl::args::{Hosts, host_name, narrowing_selector, object_name},
};

#[derive(Debug, Subcommand)]
pub enum MaintenanceCommand {
    /// Show a ByoMaintenance's progress until it ends
    #[command(after_help = "Examples:\n  byohctl maintenance watch reboot-x7k2p")]
    Watch {
        #[command(flatten)]
        job: JobName,
        #[command(flatten)]
        follow: FollowArgs,
    },
    /// Start no further host, and give a drain up. A host that is rebooting is finished
    #[command(after_help = "Examples:\n  byohctl maintenance pause reboot-x7k2p")]
    Pause(JobName),
    /// Go on after a pause, or after a failure with the host that failed
    #[command(after_help = "Examples:\n  byohctl maintenance resume reboot-x7k2p")]
    Resume(JobName),
}

#[derive(Debug, Subcommand)]
pub enum AgentCommand {
    /// Upgrade the agents of hosts; no node is disturbed
    ///
    /// Each host verifies the new agent and tries it, and goes back to its old one unless the new one reaches the
    /// management cluster. This makes a ByoMaintenance and follows it.
    #[command(after_help = "\
Examples:
  byohctl agent upgrade --all --version v0.7.0 --mirror https://files.example.org/byoh/v0.7.0 --max-unavailable 10%
  byohctl agent upgrade -l site=north --url 'https://files.example.org/agent-{arch}' --checksums SHA256SUMS")]
    Upgrade(UpgradeArgs),
}

#[derive(Debug, Args)]
pub struct JobName {
    /// The ByoMaintenance's name
    #[arg(value_parser = object_name)]
    pub name: String,
}

#[derive(Debug, Args)]
pub struct FollowArgs {
    /// How long to follow the job, which goes on regardless; 0 means no limit
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
pub struct DisruptArgs {
    #[command(flatten)]
    pub hosts: Hosts,
    /// Skip the hosts that report no need for it
    #[arg(long)]
    pub if_required: bool,
    #[command(flatten)]
    pub job: JobArgs,
}

#[derive(Debug, Args)]
pub struct UpgradeArgs {
    /// The hosts' names
    #[arg(value_name = "HOST", value_parser = host_name, required_unless_present_any = ["selector", "all"])]
    pub names: Vec<String>,
    /// The hosts with these labels
    #[arg(short = 'l', long, value_parser = narrowing_selector, conflicts_with = "names")]
    pub selector: Option<String>,
    /// Every host of the namespace
    #[arg(long, conflicts_with_all = ["names", "selector"])]
    pub all: bool,
    /// The binary's URL, or its path on the hosts; {arch} stands for a host's architecture
    #[arg(long, required_unless_present = "mirror", conflicts_with = "mirror")]
    pub url: Option<String>,
    /// A URL with the files of a release, such as byoh-hostagent_v0.7.0_linux_amd64 and SHA256SUMS
    #[arg(long, value_name = "URL", requires = "version")]
    pub mirror: Option<String>,
    /// The new version; hosts that have it are skipped
    #[arg(long)]
    pub version: Option<String>,
    /// The binary's digest, for one architecture or for all
    #[arg(long, value_name = "[ARCH=]HEX", value_delimiter = ',', required_unless_present_any = ["mirror", "checksums"])]
    pub sha256: Vec<String>,
    /// A file or URL with the digests, as `sha256sum` prints them [default: the mirror's SHA256SUMS]
    #[arg(long, value_name = "FILE", conflicts_with = "sha256")]
    pub checksums: Option<String>,
    /// How long the new agent has to reach the management cluster [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    pub trial_timeout: Option<i32>,
    #[command(flatten)]
    pub job: JobArgs,
}

#[derive(Debug, Args)]
pub struct JobArgs {
    /// How many hosts at once: a number or a percentage [default: 1]
    #[arg(long, value_name = "COUNT")]
    pub max_unavailable: Option<String>,
    /// Start on hosts only between these times, such as 22:00-04:00
    #[arg(long, value_name = "START-END", value_parser = window)]
    pub window: Option<(String, String)>,
    /// The days on which that window opens, such as sat,sun [default: all]
    #[arg(long, value_delimiter = ',', requires = "window", value_parser = day)]
    pub days: Vec<String>,
    /// That window's time zone, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE", requires = "window")]
    pub time_zone: Option<String>,
    /// How long each host may take, not counting its drain [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    pub host_timeout: Option<i32>,
    /// The name of the ByoMaintenance [default: a random one]
    #[arg(long, value_parser = object_name)]
    pub name: Option<String>,
    /// Print what would happen, or with -o the ByoMaintenance, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Make the ByoMaintenance, and do not follow it
    #[arg(long)]
    pub no_wait: bool,
    #[command(flatten)]
    pub follow: FollowArgs,
}

fn seconds(text: &str) -> Result<i32, &'static str> {
    let seconds = humantime::parse_duration(text.trim()).ok().and_then(|it| i32::try_from(it.as_secs()).ok());
    seconds.filter(|seconds| *seconds > 0).ok_or("write a time of at least a second with its unit, such as 90s or 5m")
}

fn window(text: &str) -> Result<(String, String), &'static str> {
    let (start, end) = text.split_once(['-', '–']).ok_or("write two times with a dash between, such as 22:00-04:00")?;
    Ok((start.trim().into(), end.trim().into()))
}

fn day(text: &str) -> Result<String, &'static str> {
    let start = text.trim().to_lowercase();
    let found = DAYS.into_iter().find(|day| start.len() >= 3 && day.to_lowercase().starts_with(&start));
    found.map(String::from).ok_or("write days such as Saturday or sat, with commas between")
}
