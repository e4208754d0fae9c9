//! An agent without a host, for `make bench`: the real credentials, watch, status and heartbeat, and a fixed report.

use std::{ffi::OsString, sync::Arc};

use tokio::sync::watch;

use super::{channels::WorkerStatus, connection::stay_connected, flags::Flags, session::ReportSource};
use crate::api::host::{ByoHost, Report};

struct Fixed(Report);

impl ReportSource for Fixed {
    fn instance(&self) -> &str {
        "simulated"
    }

    async fn read(&mut self, _: &ByoHost, _: WorkerStatus) -> Report {
        self.0.clone()
    }
}

/// Takes the agent's command line. It has no worker, so it writes only to its state directory and its credentials.
pub async fn run(args: Vec<OsString>, report: Report) -> anyhow::Result<()> {
    let flags = Arc::new(Flags::read(args)?);
    let (watched, sole_agent) = (watch::Sender::new(None), watch::Sender::new(false));
    let progress = watch::Sender::new(Some(WorkerStatus::default()));
    stay_connected(flags, async || Fixed(report.clone()), &watched, &sole_agent, &progress.subscribe()).await
}
