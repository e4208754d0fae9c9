//! The agent's whole traffic under one set of credentials: a watch on its ByoHost, its status, and its Lease.

mod duplicate;
mod heartbeat;
mod inventory;
mod report;
mod status;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use futures::StreamExt;
use kube::{
    Api,
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
};

use self::duplicate::DuplicateDetector;
pub use self::report::{ReportSource, ThisHost, report};
use super::{
    channels::{HeartbeatResult, WatchedHost, WorkerStatus},
    credentials::Credentials,
    flags::Flags,
    metrics,
};
use crate::{
    api::host::{ByoHost, HeldHandover},
    client::{self, Diagnose, describe},
};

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
    /// Has the watch start over with a list.
    list_again: Notify,
    /// Set by a watch that has failed, which then waits for `list_again`.
    watch_is_down: AtomicBool,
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
        let shared = Arc::new(Shared {
            credentials: self.credentials.clone(),
            watched: self.watched.clone(),
            heartbeat: self.heartbeat.clone(),
            list_again: Notify::new(),
            watch_is_down: AtomicBool::new(false),
            reported: watch::Sender::new(0),
            renewed: Notify::new(),
            duplicates: Mutex::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(watch_host(shared.clone()));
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

    fn list_again(&self) {
        self.watch_is_down.store(false, Ordering::SeqCst);
        self.list_again.notify_one();
    }

    fn set_heartbeat(&self, heartbeat: HeartbeatResult) {
        self.heartbeat.send_if_modified(|known| std::mem::replace(known, heartbeat) != heartbeat);
    }
}

/// After a failure it leaves it to the heartbeat to find out when the API server is back.
async fn watch_host(shared: Arc<Shared>) {
    let config = watcher::Config::default().fields(&format!("metadata.name={}", shared.credentials.user.host));
    let publish = |host: Option<ByoHost>, lists| {
        let client = shared.credentials.client.clone();
        shared.watched.send_replace(host.map(|host| WatchedHost { host: Arc::new(host), client, lists }));
    };
    let (mut events, mut listed, mut lists) = (client::watch(shared.hosts(), config.clone()), None, 0);
    let mut is_listing = false;
    loop {
        tokio::select! {
            Some(event) = events.next() => match event {
                Ok(Event::Init) => (listed, is_listing) = (None, true),
                Ok(Event::InitApply(host)) => listed = Some(host),
                Ok(Event::InitDone) => {
                    (lists, is_listing) = (lists + 1, false);
                    publish(listed.take(), lists);
                }
                Ok(Event::Apply(host)) => publish(Some(host), lists),
                Ok(Event::Delete(_)) => {
                    publish(None, lists);
                    shared.set_heartbeat(HeartbeatResult::Refused);
                }
                Err(error) => {
                    tracing::debug!("cannot watch the ByoHost: {}", describe(&error));
                    // A watch resumes after a 429. A list gets them for seconds while a new API server fills its caches.
                    if error.code() != Some(429) || (is_listing && lists > 0) {
                        shared.watch_is_down.store(true, Ordering::SeqCst);
                        shared.list_again.notified().await;
                        shared.watch_is_down.store(false, Ordering::SeqCst);
                        events = client::watch(shared.hosts(), config.clone());
                    }
                }
            },
            () = shared.list_again.notified() => events = client::watch(shared.hosts(), config.clone()),
        }
    }
}
