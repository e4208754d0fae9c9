//! Waiting by watch.

use std::{fmt::Debug, time::Duration};

use anyhow::Result;
use futures::{StreamExt, future::join_all, stream::BoxStream};
use kube::{
    Api, Resource,
    runtime::watcher::{Config, Event},
};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::{
    failure::{Exit, Request, is_unknown_kind},
    output::{indented, remark, warn},
};
use crate::client::{self, Diagnose, describe};

/// The events of a watch. An outage is reported once and retried; a 401 or 403 is an error.
pub fn events<K>(api: Api<K>, config: Config, what: String) -> BoxStream<'static, Result<Event<K>>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut interrupted = false;
    let judged = client::watch(api, config).filter_map(move |event| {
        std::future::ready(match event {
            Err(error) if !matches!(error.code(), Some(400 | 401 | 403)) && !is_unknown_kind(&error) => {
                if !std::mem::replace(&mut interrupted, true) {
                    warn(format!("the watch on {what} broke, and is being retried: {}", describe(&error)));
                }
                None
            }
            event => {
                interrupted &= matches!(event, Ok(Event::Init));
                Some(event.to(format!("watch {what}")))
            }
        })
    });
    judged.boxed()
}

/// One object as it is now and after each change; `None` while it does not exist.
pub fn follow<K>(api: Api<K>, name: &str) -> BoxStream<'static, Result<Option<K>>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut listed = None;
    let config = Config::default().fields(&format!("metadata.name={name}"));
    let states = events(api, config, name.to_owned()).filter_map(move |event| {
        std::future::ready(match event {
            Ok(Event::Init) => {
                listed = None;
                None
            }
            Ok(Event::InitApply(object)) => {
                listed = Some(object);
                None
            }
            Ok(Event::InitDone) => Some(Ok(listed.take())),
            Ok(Event::Apply(object)) => Some(Ok(Some(object))),
            Ok(Event::Delete(_)) => Some(Ok(None)),
            Err(error) => Some(Err(error)),
        })
    });
    states.boxed()
}

/// The work's result, or `None` once the time is up. Zero is no limit.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    if limit.is_zero() { Some(work.await) } else { tokio::time::timeout(limit, work).await.ok() }
}

/// Tells what one host waits for, whenever that changes.
pub struct StatusLine {
    host: String,
    last: String,
}

impl StatusLine {
    pub fn new(host: &str) -> Self {
        Self { host: host.into(), last: String::new() }
    }

    pub fn say(&mut self, state: String) {
        if state != self.last {
            remark(format!("{}: {}", self.host, indented(&state, 2)));
            self.last = state;
        }
    }
}

/// Waits for several hosts side by side, under one time limit.
pub async fn each<I, T>(
    hosts: impl IntoIterator<Item = (String, I)>,
    limit: Duration,
    wait: impl AsyncFn(I, &mut StatusLine) -> Result<T>,
) -> Vec<Result<T>> {
    // Each watch is a connection, and macOS allows a process 256 files.
    let turns = Semaphore::new(32);
    let one = async |(host, item)| {
        let mut status_line = StatusLine { host, last: String::new() };
        let waiting = async {
            let _turn = turns.acquire().await?;
            wait(item, &mut status_line).await
        };
        within(limit, waiting).await.unwrap_or_else(|| {
            let (host, waited) = (status_line.host, humantime::format_duration(limit));
            let state = indented(&status_line.last, 2);
            Err(Exit::TimedOut.because(format!(
                "{host} is not done after {waited}. What was asked for goes on; run the command again to see it \
                 through\n  {state}"
            )))
        })
    };
    join_all(hosts.into_iter().map(one)).await
}
