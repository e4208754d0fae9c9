//! The agent on each host. It enrols, reports, and carries out one claim at a time from a journal on disk.
//!
//! It writes only its ByoHost's status and its Lease. Once kubeadm has succeeded, nothing but a release request for
//! the claim that it carries makes it reset the host.

mod cloud_config;
mod commands;
mod credentials;
mod enroll;
mod environment;
mod flags;
mod host;
mod install;
mod journal;
mod legacy;
mod lock;
mod metrics;
mod plan;
mod preflight;
mod session;
mod steps;
mod worker;

use std::{process::ExitCode, sync::Arc};

use anyhow::{anyhow, ensure};
use tokio::sync::watch;

use self::{
    credentials::{Enrolment, handover::Handovers},
    flags::{Action, Flags},
    journal::Journal,
    lock::HostLock,
    session::{Contact, Session},
    worker::{Assignment, Progress},
};
use crate::{api::preflight::Purpose, client, daemon};

pub fn main() -> ExitCode {
    let flags = Flags::read(std::env::args_os()).unwrap_or_else(|error| error.exit());
    daemon::start_logging(&flags.log);
    client::install_crypto();
    daemon::exit("byoh-hostagent", dispatch(flags))
}

#[tokio::main(flavor = "current_thread")]
async fn dispatch(mut flags: Flags) -> anyhow::Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "must run as root, since it sets up and resets this host; use sudo");
    flags.state_dir = std::path::absolute(&flags.state_dir)?;
    match flags.action {
        Some(Action::Enroll { timeout, force }) => enroll::run(&flags, timeout, force).await,
        Some(Action::Status) => commands::status(&flags).await,
        Some(Action::Check { kubernetes_version: version, control_plane }) => {
            commands::check(&flags, Purpose { version, control_plane }).await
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
    // The default port is a popular one, and a host is worth more than its metrics.
    if let Err(error) = flags.metrics_address.serve(daemon::metrics_routes(metrics::registry())).await {
        tracing::warn!(
            "serving no metrics on {}: {error}; choose another address with --metricsbindaddress",
            flags.metrics_address
        );
    }
    let (assignment, assigned) = watch::channel(None);
    let (progress, reported) = watch::channel(None);

    // The worker has a thread of its own, so that a hung disk or mount never stops the heartbeat.
    let (work, stop) = (worker::run(flags.clone(), assigned, progress), shutdown.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut worker = tokio::task::spawn_blocking(move || runtime.block_on(stop.run_until_cancelled(work)));

    let outcome = tokio::select! {
        error = stay_connected(flags, &assignment, &reported) => Err(error),
        ended = &mut worker => return ended.map(drop).map_err(|error| anyhow!("internal error: {error}")),
    };
    // Stopping the worker ends the processes of its running step.
    shutdown.cancel();
    worker.await?;
    outcome
}

/// A journal that cannot be read may hold one.
fn carries_claim(flags: &Flags) -> bool {
    Journal::open(&flags.state_dir).map_or(true, |journal| journal.entries().claim.is_some())
}

/// Returns only when the agent has no credentials and cannot get any.
async fn stay_connected(
    flags: Arc<Flags>,
    assignment: &watch::Sender<Option<Assignment>>,
    progress: &watch::Receiver<Option<Progress>>,
) -> anyhow::Error {
    let (enrolment, credentials) = match Enrolment::start(flags.clone(), carries_claim(&flags)).await {
        Ok(started) => started,
        Err(error) => return error,
    };
    let (current, mut changes) = watch::channel(Arc::new(credentials));
    let sessions = async {
        loop {
            let credentials = changes.borrow_and_update().clone();
            // What another cluster, or this one a while ago, asked for no longer counts.
            assignment.send_replace(None);
            let (contact, held) = (watch::Sender::new(Contact::Heard), watch::Sender::new(None));
            let handovers = Handovers { enrolment: &enrolment, credentials: &credentials, held: &held };
            let session = Session {
                flags: &flags,
                credentials: &credentials,
                assignment,
                progress,
                contact: &contact,
                handover: held.subscribe(),
            };
            tokio::select! {
                () = session.run() => {}
                moved = handovers.follow(assignment.subscribe(), contact.subscribe()) => {
                    current.send_replace(Arc::new(moved));
                }
                _ = changes.changed() => {}
            }
        }
    };
    tokio::select! {
        error = enrolment.renew(&current) => error,
        ((), ()) = async { tokio::join!(sessions, enrolment.follow_bootstrap_kubeconfig(&current)) } => anyhow!("the connection ended"),
    }
}
