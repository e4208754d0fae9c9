//! `make bench`. Each part has a management cluster of its own; `docs/reference/performance.md` gives the method.

mod agent;
mod burst;
mod ctl;
mod fleet;
mod heartbeat;
mod herd;
mod install;
mod join;
mod latency;
mod site;
mod table;
mod upgrade;
mod usage;
mod webhook;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};

use self::table::Table;

#[derive(Args)]
pub struct Settings {
    /// The parts to run; by default all
    parts: Vec<Part>,
    /// How many machines claim as many hosts in the burst
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(10..=100_000))]
    claims: u32,
    /// The size of the fleet. Half of it gets machines
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(500..=100_000))]
    hosts: u32,
    /// The size of the herd, and of the move
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(10..=10_000))]
    agents: u32,
    /// For how long the herd is watched when settled, and its API server is away
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u64).range(40..))]
    outage_seconds: u64,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Many machines claim hosts at once
    Burst,
    /// Memory, single claims and heartbeats, as one namespace fills with hosts
    Fleet,
    /// The admission webhook under load
    Webhook,
    /// An idle agent
    Agent,
    /// The built-in installer
    Install,
    /// From a Machine to a Ready Node, on real hosts behind a slow link
    Join,
    /// A one-node cluster's upgrade in place, behind that link
    Upgrade,
    /// Thousands of agents enroll, settle and lose their API server
    Herd,
    /// `byohctl move`
    Move,
}

pub async fn run(settings: Settings) -> Result<()> {
    let parts = if settings.parts.is_empty() { Part::value_variants() } else { &settings.parts };
    let (mut table, start, machine) = (Table::default(), Instant::now(), usage::machine()?);
    let stolen_before = usage::stolen()?;
    for part in parts {
        let ran = match part {
            Part::Burst => burst::run(&mut table, settings.claims).await,
            Part::Fleet => fleet::run(&mut table, settings.hosts).await,
            Part::Webhook => webhook::run(&mut table).await,
            Part::Agent => agent::run(&mut table).await,
            Part::Install => install::run(&mut table).await,
            Part::Join => join::run(&mut table).await,
            Part::Upgrade => upgrade::run(&mut table).await,
            Part::Herd => herd::run(&mut table, settings.agents, Duration::from_secs(settings.outage_seconds)).await,
            Part::Move => ctl::move_hosts(&mut table, settings.agents).await,
        };
        ran.with_context(|| format!("measuring {part:?}"))?;
    }
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    println!("\n{table}\nMeasured on a {build} build in {} s, on {machine}.", start.elapsed().as_secs());
    println!("Meanwhile a hypervisor kept the cores waiting for {}.", table::time(usage::stolen()? - stolen_before));
    ensure!(table.missed().is_empty(), "goals were missed:\n  {}", table.missed().join("\n  "));
    Ok(())
}
