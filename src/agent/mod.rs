//! The agent on each host. It enrolls, reports, and carries out one claim at a time from a journal on disk.
//!
//! It writes only its ByoHost's status and its Lease. Once kubeadm has succeeded, nothing but a release request for
//! the claim in its journal makes it reset the host.

mod channels;
mod cloud_config;
mod commands;
mod connection;
mod credentials;
mod enroll;
mod environment;
mod flags;
pub(crate) mod host;
mod install;
pub(crate) mod journal;
mod launcher;
mod legacy;
mod lock;
mod metrics;
mod operation;
pub(crate) mod plan;
mod preflight;
mod query;
mod session;
pub mod simulated;
mod status;
mod steps;
mod worker;

use std::{process::ExitCode, sync::Arc};

use anyhow::{anyhow, ensure};
use tokio::sync::watch;

use self::{
    connection::stay_connected,
    flags::{Action, Flags},
    launcher::Launcher,
    lock::HostLock,
    session::ThisHost,
};
use crate::{api::preflight::MachineKind, client, daemon};

pub fn main() -> ExitCode {
    let flags = Flags::read(std::env::args_os()).unwrap_or_else(|error| error.exit());
    daemon::start_logging(&flags.log);
    client::install_crypto();
    daemon::exit("byoh-hostagent", dispatch(flags))
}

/// The connection, the watch and the heartbeat are tasks on the runtime's one worker thread. Whatever reads or writes a
/// disk stays off that thread, so that a hung disk or mount does not make the host look offline.
#[tokio::main(worker_threads = 1)]
async fn dispatch(mut flags: Flags) -> anyhow::Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "must run as root, since it sets up and resets this host; use sudo");
    flags.state_dir = std::path::absolute(&flags.state_dir)?;
    let launcher = Launcher::new(&flags.state_dir);
    if flags.action.is_none()
        && let Some(trial) = launcher.due_trial()
        && daemon::shutdown_signal()?.run_until_cancelled(launcher.run_trial(trial)).await.is_none()
    {
        return Ok(());
    }
    // `enroll` may be how a new binary is installed.
    if !matches!(flags.action, Some(Action::Enroll { .. })) {
        launcher.hand_over();
    }
    match flags.action {
        Some(Action::Enroll { timeout, force }) => enroll::run(&flags, timeout, force).await,
        Some(Action::Status { output }) => status::run(&flags, output),
        Some(Action::Check { kubernetes_version: version, control_plane }) => {
            commands::check(&flags, MachineKind { version, control_plane }).await
        }
        Some(Action::Reset { yes, skip_uninstall }) => commands::reset(&flags, yes, skip_uninstall).await,
        None => serve(Arc::new(flags)).await,
    }
}

async fn serve(flags: Arc<Flags>) -> anyhow::Result<()> {
    let _lock = HostLock::take()?;
    legacy::refuse_beside_go_agent(&flags.state_dir)?;
    let shutdown = daemon::shutdown_signal()?;
    tracing::info!(version = crate::api::VERSION, "starting");
    tokio::spawn(metrics::serve(flags.metrics_address.clone()));
    let (watched, assigned) = watch::channel(None);
    let (progress, reported) = watch::channel(None);
    let (sole_agent, is_sole_agent) = watch::channel(false);
    // An agent on trial can be ended at any moment, so its worker is told of nothing to do.
    let assigned = if flags.trial { watch::channel(None).1 } else { assigned };

    // The worker has a thread of its own, so that a step which blocks is still reported.
    let (own_flags, stop) = (flags.clone(), shutdown.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut worker = tokio::task::spawn_blocking(move || {
        runtime.block_on(stop.run_until_cancelled(worker::run(own_flags, assigned, is_sole_agent, progress)))
    });

    let this_host = async || ThisHost::new(flags.clone()).await;
    let outcome = tokio::select! {
        outcome = stay_connected(flags.clone(), this_host, &watched, &sole_agent, &reported) => outcome,
        ended = &mut worker => return ended.map(drop).map_err(|error| anyhow!("internal error: {error}")),
    };
    // Stopping the worker ends the processes of its running step.
    shutdown.cancel();
    worker.await?;
    outcome
}
