//! The watch on this host's ByoHost. It starts when the heartbeat asks for a list, and after a failure waits for the
//! next such request. Only a 429 on a running watch is retried here.

use std::sync::{Arc, atomic::Ordering};

use futures::{StreamExt, stream};
use kube::runtime::watcher::{Config, Event};
use tokio::sync::{mpsc, oneshot};

use super::Shared;
use crate::{
    agent::channels::{HeartbeatResult, WatchedHost},
    api::host::ByoHost,
    client::{self, Diagnose, describe},
};

/// Has the watch start over with a list. The answer is that list's [`WatchedHost::lists`], or its failure.
pub(super) type ListRequest = oneshot::Sender<kube::Result<u64>>;

pub(super) async fn run(shared: Arc<Shared>, mut requests: mpsc::UnboundedReceiver<ListRequest>) {
    let config = Config::default().fields(&format!("metadata.name={}", shared.credentials.user.host));
    let publish = |host: Option<ByoHost>, lists| {
        let client = shared.credentials.client.clone();
        shared.watched.send_replace(host.map(|host| WatchedHost { host: Arc::new(host), client, lists }));
    };
    let (mut events, mut listed, mut lists) = (stream::pending().boxed(), None, 0);
    let mut unanswered = None::<ListRequest>;
    loop {
        tokio::select! {
            Some(request) = requests.recv() => {
                shared.must_list.store(false, Ordering::SeqCst);
                (events, unanswered) = (client::watch(shared.hosts(), config.clone()).boxed(), Some(request));
            }
            Some(event) = events.next() => match event {
                Ok(Event::Init) => listed = None,
                Ok(Event::InitApply(host)) => listed = Some(host),
                Ok(Event::InitDone) => {
                    lists += 1;
                    publish(listed.take(), lists);
                    unanswered.take().map(|request| request.send(Ok(lists)));
                }
                Ok(Event::Apply(host)) => publish(Some(host), lists),
                Ok(Event::Delete(_)) => {
                    publish(None, lists);
                    shared.set_heartbeat(HeartbeatResult::Refused);
                }
                // The server is only busy, and the watch resumes where it was.
                Err(error) if error.code() == Some(429) && unanswered.is_none() => {}
                Err(error) => {
                    tracing::debug!("cannot watch the ByoHost: {}", describe(&error));
                    events = stream::pending().boxed();
                    shared.must_list.store(true, Ordering::SeqCst);
                    unanswered.take().map(|request| request.send(Err(error)));
                }
            },
        }
    }
}
