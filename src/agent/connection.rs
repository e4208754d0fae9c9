//! Staying with the management cluster: one session after another, as credentials are renewed or the host is moved.

use std::sync::Arc;

use futures::{FutureExt, future};
use tokio::sync::watch;

use super::{
    channels::{HeartbeatResult, WatchedHost, WorkerStatus},
    credentials::{Enrollment, handover::Handovers},
    flags::Flags,
    journal::Journal,
    launcher::Launcher,
    query,
    session::{ReportSource, Session},
};

/// Returns only when the agent has no credentials and cannot get any, or has passed its trial.
pub async fn stay_connected<S: ReportSource>(
    flags: Arc<Flags>,
    new_source: impl AsyncFn() -> S,
    watched: &watch::Sender<Option<WatchedHost>>,
    sole_agent: &watch::Sender<bool>,
    progress: &watch::Receiver<Option<WorkerStatus>>,
) -> anyhow::Result<()> {
    let (enrollment, credentials) = Enrollment::start(flags.clone(), Journal::may_have_claim(&flags.state_dir)).await?;
    let (current, mut changes) = watch::channel(Arc::new(credentials));
    let sessions = async {
        loop {
            let credentials = changes.borrow_and_update().clone();
            // What another cluster, or this one a while ago, asked for no longer counts.
            watched.send_replace(None);
            sole_agent.send_replace(false);
            let (heartbeat, held) = (watch::Sender::new(HeartbeatResult::Accepted), watch::Sender::new(None));
            let handovers = Handovers { enrollment: &enrollment, credentials: &credentials, held: &held };
            let session = Session {
                flags: &flags,
                credentials: &credentials,
                watched,
                sole_agent,
                progress,
                heartbeat: &heartbeat,
                handover: held.subscribe(),
            };
            tokio::select! {
                () = session.run(&new_source) => return Launcher::new(&flags.state_dir).confirm(),
                () = query::answer_all(&flags, watched.subscribe()) => {}
                moved = handovers.follow(watched.subscribe(), heartbeat.subscribe()) => {
                    current.send_replace(Arc::new(moved));
                }
                _ = changes.changed() => {}
            }
        }
    };
    tokio::select! {
        error = enrollment.renew(&current) => Err(error),
        confirmed = sessions => Ok(confirmed?),
        never = enrollment.follow_bootstrap_kubeconfig(&current).then(|()| future::pending()) => never,
    }
}
