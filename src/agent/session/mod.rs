//! The agent's whole traffic under one set of credentials: a watch on its ByoHost, its status, and its Lease.

mod duplicate;
mod heartbeat;
mod host_watch;
mod inventory;
mod report;
mod status;

use std::sync::{Arc, atomic::AtomicBool};

use kube::Api;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
};

pub use self::report::{ReportSource, ThisHost, report};
use self::{duplicate::DuplicateDetector, host_watch::ListRequest};
use super::{
    channels::{HeartbeatResult, WatchedHost, WorkerStatus},
    credentials::Credentials,
    flags::Flags,
    metrics,
};
use crate::api::host::{ByoHost, HeldHandover};

pub struct Session<'a> {
    pub flags: &'a Flags,
    pub credentials: &'a Arc<Credentials>,
    pub watched: &'a watch::Sender<Option<WatchedHost>>,
    /// Whether no other host is found to be this ByoHost.
    pub sole_agent: &'a watch::Sender<bool>,
    pub progress: &'a watch::Receiver<Option<WorkerStatus>>,
    pub heartbeat: &'a watch::Sender<HeartbeatResult>,
    pub handover: watch::Receiver<Option<HeldHandover>>,
}

/// What the watch, the heartbeat and the status share.
struct Shared {
    credentials: Arc<Credentials>,
    watched: watch::Sender<Option<WatchedHost>>,
    heartbeat: watch::Sender<HeartbeatResult>,
    list_requests: mpsc::UnboundedSender<ListRequest>,
    /// Whether the watch is down, or may have missed something.
    must_list: AtomicBool,
    /// The last [`WatchedHost::lists`] after which the status was found or made right.
    reported: watch::Sender<u64>,
    /// Told of each renewal of the Lease.
    renewed: Notify,
    duplicates: Mutex<DuplicateDetector>,
}

impl Session<'_> {
    /// Returns only in an agent on trial, once the management cluster has taken its status and its heartbeat.
    pub async fn run<S: ReportSource>(&self, new_source: impl AsyncFn() -> S) {
        metrics::certificate(self.credentials.renew_at, self.credentials.expires);
        let (list_requests, requested_lists) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            credentials: self.credentials.clone(),
            watched: self.watched.clone(),
            heartbeat: self.heartbeat.clone(),
            list_requests,
            must_list: AtomicBool::new(true),
            reported: watch::Sender::new(0),
            renewed: Notify::new(),
            duplicates: Mutex::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(host_watch::run(shared.clone(), requested_lists));
        tasks.spawn(heartbeat::send(shared.clone()));
        let status = async { status::keep_current(self, &shared, new_source().await).await };
        // A task's panic is passed on, and ends the agent.
        let forever = async { tokio::join!(tasks.join_all(), status) };
        let mut reported = shared.reported.subscribe();
        let is_through = async {
            shared.renewed.notified().await;
            reported.wait_for(|lists| *lists > 0).await.map(drop)
        };
        tokio::select! {
            _ = forever => {}
            _ = is_through, if self.flags.trial => {}
        }
    }
}

impl Shared {
    fn hosts(&self) -> Api<ByoHost> {
        Api::namespaced(self.credentials.client.clone(), &self.credentials.user.namespace)
    }

    fn set_heartbeat(&self, heartbeat: HeartbeatResult) {
        self.heartbeat.send_if_modified(|known| std::mem::replace(known, heartbeat) != heartbeat);
    }
}
