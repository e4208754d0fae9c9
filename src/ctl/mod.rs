//! `byohctl`, the operator's command line. Results go to standard output and remarks to standard error.

mod approve;
mod args;
mod describe;
mod doctor;
mod drain;
mod failure;
mod holding;
mod hosts;
mod in_place;
mod list;
mod mirror;
mod moving;
mod output;
mod prepare;
mod release;
mod session;
#[cfg(test)]
pub(crate) mod test_fixtures;
mod token;
mod wait;

use std::process::ExitCode;

use anyhow::Result;
use args::{Cli, Command, HostCommand, TokenCommand};
use session::Session;

pub fn main() -> ExitCode {
    crate::client::install_crypto();
    let cli = args::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(cli))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::remark(format!("error: {error:#}"));
            ExitCode::from(failure::exit_of(&error) as u8)
        }
    }
}

async fn run(Cli { global, command }: Cli) -> Result<()> {
    match command {
        Command::Completion { shell } => output::print(args::completion(shell)),
        Command::Mirror(args) => mirror::run(&args, global.output).await,
        Command::Token(TokenCommand::Create(args)) => token::create(&Session::open(global).await?, args).await,
        Command::Host(command) => host(&Session::open(global).await?, command).await,
        Command::InPlace(command) => in_place::run(&Session::open(global).await?, command).await,
        Command::Handover(args) => moving::handover::run(&Session::open(global).await?, args).await,
        Command::Move(args) => moving::run(&Session::open(global).await?, args).await,
        Command::Backup(args) => moving::backup::run(&Session::open(global).await?, args).await,
        Command::Doctor { timeout, kubernetes_version } => {
            doctor::run(&Session::open(global).await?, timeout, kubernetes_version.as_deref()).await
        }
    }
}

async fn host(session: &Session, command: HostCommand) -> Result<()> {
    match command {
        HostCommand::List { selector, watch } => list::run(session, &selector.unwrap_or_default(), watch).await,
        HostCommand::Describe(hosts) => describe::run(session, &hosts).await,
        HostCommand::Approve { names, fingerprint, all: _ } => approve::run(session, &names, &fingerprint).await,
        HostCommand::Cordon(hosts) => hosts::cordon(session, &hosts, true).await,
        HostCommand::Uncordon(hosts) => hosts::cordon(session, &hosts, false).await,
        HostCommand::Drain(args) => drain::run(session, &args, drain::Goal::Drain).await,
        HostCommand::Remove(args) => drain::run(session, &args, drain::Goal::Remove).await,
        HostCommand::Prepare(args) => prepare::run(session, &args).await,
        HostCommand::Release(args) => release::run(session, &args).await,
    }
}
