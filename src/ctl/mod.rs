//! `byohctl`, the operator's command line. Results go to standard output and remarks to standard error.

mod approve;
mod args;
mod cluster_class;
mod describe;
mod doctor;
mod drain;
mod etcd;
mod failure;
mod history;
mod holding;
mod hosts;
mod in_place;
mod list;
mod maintenance;
mod mirror;
mod moving;
mod operation;
mod output;
mod prepare;
mod query;
mod release;
mod session;
mod support_bundle;
#[cfg(test)]
pub(crate) mod test_fixtures;
mod token;
mod version;
mod wait;

use std::process::ExitCode;

use anyhow::Result;
use args::{Cli, Command, Format, HostCommand, TokenCommand};
use drain::Goal;
use failure::Exit;
use maintenance::args::AgentCommand;
use session::Session;

use crate::api::maintenance::Action;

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
    let is_list = matches!(command, Command::Host(HostCommand::List(_)) | Command::Token(TokenCommand::List));
    if matches!(global.output, Format::Wide | Format::Name) && !is_list {
        return Err(Exit::Usage.because("-o wide and -o name are for `host list` and `token list`"));
    }
    match command {
        Command::Version { client } => version::run(global, client).await,
        Command::Token(TokenCommand::List) => token::list(&Session::open(global)?).await,
        Command::Token(TokenCommand::Delete { names }) => token::delete(&Session::open(global)?, &names).await,
        Command::Agent(AgentCommand::Upgrade(args)) => maintenance::upgrade_agents(&Session::open(global)?, args).await,
        Command::Maintenance(command) => maintenance::run(&Session::open(global)?, command).await,
        Command::Etcd(command) => etcd::run(&Session::open(global)?, command).await,
        Command::SupportBundle(args) => support_bundle::run(&Session::open(global)?, args).await,
        Command::Completion { shell } => output::print(args::completion(shell)),
        Command::Mirror(args) => mirror::run(&args, global.output).await,
        Command::Token(TokenCommand::Create(args)) => token::create(&Session::open(global)?, args).await,
        Command::Host(command) => host(&Session::open(global)?, command).await,
        Command::InPlace(command) => in_place::run(&Session::open(global)?, command).await,
        Command::Clusterclass(command) => cluster_class::run(&Session::open(global)?, command).await,
        Command::Handover(args) => moving::handover::run(&Session::open(global)?, args).await,
        Command::Move(args) => moving::run(&Session::open(global)?, args).await,
        Command::Backup(args) => moving::backup::run(&Session::open(global)?, args).await,
        Command::Doctor { timeout, kubernetes_version } => {
            doctor::run(&Session::open(global)?, timeout, kubernetes_version.as_deref()).await
        }
    }
}

async fn host(session: &Session, command: HostCommand) -> Result<()> {
    match command {
        HostCommand::List(args) => list::run(session, &args).await,
        HostCommand::History { name } => history::run(session, name).await,
        HostCommand::Logs(args) => query::logs(session, &args).await,
        HostCommand::Reboot(args) => maintenance::disrupt(session, Action::Reboot, args).await,
        HostCommand::RenewCertificates(args) => maintenance::disrupt(session, Action::RenewCertificates, args).await,
        HostCommand::Describe(hosts) => describe::run(session, &hosts).await,
        HostCommand::Approve { names, fingerprint, all: _ } => approve::run(session, &names, &fingerprint).await,
        HostCommand::Cordon { hosts, why } => hosts::cordon(session, &hosts, true, why.reason.as_deref()).await,
        HostCommand::Uncordon(hosts) => hosts::cordon(session, &hosts, false, None).await,
        HostCommand::Drain(args) => drain::run(session, &args, Goal::Drain).await,
        HostCommand::Remove { args, purge } => {
            drain::run(session, &args, if purge { Goal::Purge } else { Goal::Remove }).await
        }
        HostCommand::Prepare(args) => prepare::run(session, &args).await,
        HostCommand::Release(args) => release::run(session, &args).await,
    }
}
