//! `make demo`, `make demo-shell`, `make demo-down` and `make bench`.

mod bench;
mod demo;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// A real cluster from plain hosts, in private namespaces on this machine.
#[derive(Parser)]
enum Command {
    /// Build the cluster and leave it running
    Demo,
    /// Start a shell in the demo's network, or on one of its hosts
    DemoShell { host: Option<String> },
    /// Remove all that the demo made
    DemoDown,
    /// Measure the binaries beside this one, and fail if they miss a goal
    Bench(bench::Settings),
    #[command(hide = true)]
    ServeDemo,
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    byoh_lab::become_root()?;
    match command {
        Command::Demo => tokio::runtime::Runtime::new()?.block_on(demo::up()),
        Command::DemoShell { host } => demo::shell::start(host.as_deref()),
        Command::DemoDown => demo::down().map(|()| println!("The demo is gone.")),
        Command::Bench(settings) => {
            byoh_lab::enter();
            tokio::runtime::Runtime::new()?.block_on(bench::run(settings))
        }
        Command::ServeDemo => {
            byoh_lab::enter();
            tokio::runtime::Runtime::new()?.block_on(demo::serve())
        }
    }
}
