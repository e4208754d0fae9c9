//! Watches that never give up.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt};
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

use super::{Backoff, Diagnose};

const STABLE_AFTER: Duration = Duration::from_secs(20);

/// Lists, then watches, for ever. Each failure is passed on, and followed by a growing delay and a new list.
///
/// The server may have been restored from a backup meanwhile. A watch that resumed from a resourceVersion in that
/// server's future would be accepted, and show nothing.
pub fn watch<K>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = kube::Result<Event<K>>> + Send + Unpin
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let start = move || watcher::watcher(api.clone(), config.clone()).boxed();
    let state = (start(), start, Backoff::for_requests(), None::<Instant>, false);
    futures::stream::unfold(state, |(mut events, start, mut backoff, mut last_wait, mut failed)| async move {
        loop {
            if failed {
                // A list that succeeds does not show that the watch after it will, so only time ends the backoff.
                if last_wait.is_some_and(|ended| ended.elapsed() > STABLE_AFTER) {
                    backoff.reset();
                }
                backoff.wait().await;
                last_wait = Some(Instant::now());
            }
            let item = events.next().await?.map_err(cause);
            failed = item.is_err();
            match item.as_ref().err().map(Diagnose::code) {
                // The history that we asked for is gone, and a new list follows.
                Some(Some(410)) => continue,
                // A list would add to the load of a server that is merely busy.
                None | Some(Some(429)) => {}
                Some(_) => events = start(),
            }
            return Some((item, (events, start, backoff, last_wait, failed)));
        }
    })
    .boxed()
}

fn cause(error: watcher::Error) -> kube::Error {
    match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => cause,
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        other => kube::Error::Service(other.into()),
    }
}
