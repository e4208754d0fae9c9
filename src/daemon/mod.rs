//! What the manager and the agent share as long-running processes: Go-style flags, logs, signals and metrics.

mod flags;
mod listen;
mod log;
mod metrics;

use std::process::ExitCode;

pub use flags::{LogFlags, go_arguments, go_switches};
pub use listen::ListenAddress;
pub use log::start_logging;
pub use metrics::{Labels, metrics_routes, new_registry, register_reading};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A token that is cancelled by SIGTERM or SIGINT.
pub fn shutdown_signal() -> std::io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = CancellationToken::new();
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
        trigger.cancel();
    });
    Ok(shutdown)
}

/// The one way out: status 0, or status 1 and the reason.
pub fn exit(program: &str, result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    log::last_words(&format!("{program}: {}", crate::api::text::printable(&format!("{error:#}"))));
    ExitCode::FAILURE
}
