//! A work queue, like client-go's: it holds each key once, never reconciles a key twice at a time, and backs off after
//! a failure.
//!
//! kube's `Controller` does this too, but only over a store of whole objects.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Error, ObjectKey, Result};
use crate::client::Backoff;

const RECONCILE_TIMEOUT: Duration = Duration::from_secs(60);
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// When to reconcile an object again, after a reconcile that succeeded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    AwaitChange,
    /// After this time, or when the object changes, whichever is first.
    RequeueAfter(Duration),
}

impl From<Option<Duration>> for Action {
    fn from(requeue_after: Option<Duration>) -> Self {
        requeue_after.map_or(Self::AwaitChange, Self::RequeueAfter)
    }
}

pub struct QueueMetrics(Family<[(&'static str, &'static str); 2], Counter>);

impl QueueMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let reconciles = Family::default();
        registry.register("reconciles", "Reconciles, by kind and result", reconciles.clone());
        Self(reconciles)
    }
}

pub struct Queue {
    kind: &'static str,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    ready: VecDeque<ObjectKey>,
    /// The keys in `ready`, and running keys that must run again.
    dirty: HashSet<ObjectKey>,
    running: HashSet<ObjectKey>,
    timers: BTreeSet<(Instant, ObjectKey)>,
    timer_of: HashMap<ObjectKey, Instant>,
    backoffs: HashMap<ObjectKey, Backoff>,
}

impl State {
    fn add(&mut self, key: ObjectKey) {
        if self.dirty.insert(key.clone()) && !self.running.contains(&key) {
            self.ready.push_back(key);
        }
    }

    fn add_at(&mut self, key: ObjectKey, due: Instant) {
        if self.timer_of.get(&key).is_none_or(|set| due < *set) {
            self.cancel_timer(&key);
            self.timer_of.insert(key.clone(), due);
            self.timers.insert((due, key));
        }
    }

    fn cancel_timer(&mut self, key: &ObjectKey) {
        if let Some(due) = self.timer_of.remove(key) {
            self.timers.remove(&(due, key.clone()));
        }
    }

    fn start_next(&mut self, now: Instant) -> Option<ObjectKey> {
        while let Some((_, key)) = self.timers.first().filter(|(due, _)| *due <= now).cloned() {
            self.cancel_timer(&key);
            self.add(key);
        }
        let key = self.ready.pop_front()?;
        self.dirty.remove(&key);
        self.cancel_timer(&key);
        self.running.insert(key.clone());
        Some(key)
    }

    fn finish(&mut self, key: ObjectKey, result: &Result<Action>, now: Instant) {
        self.running.remove(&key);
        let action = match result {
            Ok(action) => {
                self.backoffs.remove(&key);
                *action
            }
            Err(_) => {
                Action::RequeueAfter(self.backoffs.entry(key.clone()).or_insert(Backoff::for_requests()).next_delay())
            }
        };
        if self.dirty.contains(&key) {
            self.ready.push_back(key);
        } else if let Action::RequeueAfter(delay) = action
            && let Some(due) = now.checked_add(delay)
        {
            self.add_at(key, due);
        }
    }
}

impl Queue {
    pub fn new(kind: &'static str) -> Arc<Self> {
        Arc::new(Self { kind, state: Mutex::default(), changed: Notify::new() })
    }

    pub fn add(&self, key: ObjectKey) {
        self.state.lock().add(key);
        self.changed.notify_one();
    }

    /// For changes that can wait, so that many of them cause one reconcile.
    pub fn add_after(&self, key: ObjectKey, delay: Duration) {
        self.state.lock().add_at(key, Instant::now() + delay);
        self.changed.notify_one();
    }

    pub async fn run<F>(
        &self,
        workers: usize,
        reconcile: impl Fn(ObjectKey) -> F,
        metrics: &QueueMetrics,
        stop: &CancellationToken,
    ) where
        F: Future<Output = Result<Action>> + Send + 'static,
    {
        let mut running = JoinSet::new();
        while !stop.is_cancelled() {
            while running.len() < workers {
                let Some(key) = self.state.lock().start_next(Instant::now()) else { break };
                running.spawn(guarded(reconcile(key.clone())).map(|result| (key, result)));
            }
            let timer = self.state.lock().timers.first().map(|(due, _)| *due).filter(|_| running.len() < workers);
            tokio::select! {
                Some(Ok((key, result))) = running.join_next() => {
                    let label = self.log(&key, &result);
                    metrics.0.get_or_create(&[("kind", self.kind), ("result", label)]).inc();
                    self.state.lock().finish(key, &result, Instant::now());
                }
                () = self.changed.notified() => {}
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
                () = stop.cancelled() => {}
            }
        }
        let _ = timeout(SHUTDOWN_GRACE_PERIOD, running.join_all()).await;
    }

    /// Returns the value of the metric's `result` label.
    fn log(&self, key: &ObjectKey, result: &Result<Action>) -> &'static str {
        match result {
            Ok(_) => "success",
            Err(error) if error.is_stale() => {
                tracing::debug!(kind = self.kind, object = %key, "requeuing: {error}");
                "stale"
            }
            Err(error) => {
                tracing::warn!(kind = self.kind, object = %key, "will retry: {error}");
                "error"
            }
        }
    }
}

/// Keeps one object's hang or panic from holding a worker, or its key, for ever.
async fn guarded(reconcile: impl Future<Output = Result<Action>>) -> Result<Action> {
    match timeout(RECONCILE_TIMEOUT, AssertUnwindSafe(reconcile).catch_unwind()).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) => Err(Error::Panicked),
        Err(_) => Err(Error::TimedOut(RECONCILE_TIMEOUT)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_changes_while_it_runs_runs_once_more() {
        let (mut state, key, now) = (State::default(), ObjectKey::new("a", "b"), Instant::now());
        state.add(key.clone());
        state.add(key.clone());
        assert_eq!(state.start_next(now), Some(key.clone()));
        state.add(key.clone());
        state.add(key.clone());
        assert_eq!(state.start_next(now), None);
        state.finish(key.clone(), &Ok(Action::AwaitChange), now);
        assert_eq!(state.start_next(now), Some(key.clone()));
        state.finish(key, &Ok(Action::AwaitChange), now);
        assert_eq!(state.start_next(now), None);
    }

    #[test]
    fn a_failure_is_retried_later() {
        let (mut state, key, now) = (State::default(), ObjectKey::new("a", "b"), Instant::now());
        state.finish(key.clone(), &Err(Error::Panicked), now);
        assert_eq!(state.start_next(now), None);
        assert_eq!(state.start_next(now + Duration::from_secs(1)), Some(key));
    }
}
