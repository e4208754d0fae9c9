//! Each namespace's line of hosts and waiting machines: kept in step with the caches, and waking whom it concerns.
//!
//! A promise of a host only orders this manager's own workers. The claim itself does not rely on it.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    context::Context,
    liveness::Presence,
    queue::Key,
    schedule::{Answer, Candidate, Demand, Hosts, Line, Turn},
};
use crate::api::host::ByoHost;

/// Tallies, failure domains and capacities follow the hosts at this pace, so that many changes cause one write.
const ROUND: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Pool {
    /// Watches lock this with their cache locked, so no cache may be read while it is held.
    lines: Mutex<HashMap<Box<str>, Line>>,
    changed: Notify,
}

/// A machine's place in line during one pass. Unless the pass keeps it, it is given up, however the pass ends: a
/// machine that cannot use its turn holds up no other.
pub struct Place<'a> {
    ctx: &'a Context,
    machine: &'a Key,
    kept: AtomicBool,
}

impl<'a> Place<'a> {
    pub fn of(ctx: &'a Context, machine: &'a Key) -> Self {
        Self { ctx, machine, kept: AtomicBool::new(false) }
    }

    /// While it keeps its place, the machine is woken when the answer changes.
    pub fn ask(&self, turn: Turn, demand: &Demand) -> Answer {
        change(self.ctx, &self.machine.namespace, |line| line.ask(turn, demand))
    }

    pub fn keep(&self) {
        self.kept.store(true, Ordering::Relaxed);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if !*self.kept.get_mut() {
            change(self.ctx, &self.machine.namespace, |line| line.leave(&self.machine.name));
        }
    }
}

pub fn host_changed(ctx: &Context, key: &Key, host: Option<&ByoHost>) {
    let claimant = host.and_then(|host| Some(host.spec.claim.as_ref()?.holder.byo_machine.as_str()));
    change(ctx, &key.namespace, |line| {
        // Presence is read under the lock, or a change of it could be overwritten.
        let candidate = host.map(|host| Candidate::of(host, is_online(ctx, key)));
        line.host_changed(&key.name, candidate, claimant, Instant::now());
    });
}

pub fn presence_changed(ctx: &Context, host: &Key) {
    change(ctx, &host.namespace, |line| line.set_online(&host.name, is_online(ctx, host)));
}

/// Notes that the host's Machine is being deleted, so that a successor can wait for it.
pub fn host_is_leaving(ctx: &Context, host: &Key) {
    change(ctx, &host.namespace, |line| line.set_leaving(&host.name));
}

pub fn is_being_taken(ctx: &Context, host: &Key) -> bool {
    ctx.pool.lines.lock().get(&host.namespace).is_some_and(|line| line.is_being_taken(&host.name))
}

pub fn is_online(ctx: &Context, host: &Key) -> bool {
    ctx.liveness.of(host) == Presence::Online
}

/// ByoClusters and templates are woken when the hosts' labels or sizes have changed.
pub fn with_hosts<T>(ctx: &Context, namespace: &str, read: impl FnOnce(&Hosts) -> T) -> T {
    read(ctx.pool.lines.lock().get(namespace).map_or(&Hosts::default(), Line::hosts))
}

fn change<T>(ctx: &Context, namespace: &str, edit: impl FnOnce(&mut Line) -> T) -> T {
    let mut lines = ctx.pool.lines.lock();
    let line = lines.entry(namespace.into()).or_default();
    let result = edit(line);
    wake(ctx, namespace, line);
    ctx.pool.changed.notify_one();
    result
}

fn wake(ctx: &Context, namespace: &str, line: &mut Line) {
    line.woken.drain(..).for_each(|machine| ctx.queues.machines.add(Key::new(namespace, &machine)));
}

/// Runs a round after each change, and more for as long as one leaves work.
pub async fn tend(ctx: Arc<Context>) {
    loop {
        tokio::time::sleep(ROUND).await;
        if !round(&ctx) {
            ctx.pool.changed.notified().await;
        }
    }
}

fn round(ctx: &Context) -> bool {
    let (mut unfinished, mut reshaped) = (false, HashSet::new());
    ctx.pool.lines.lock().retain(|namespace, line| {
        unfinished |= line.round(Instant::now());
        wake(ctx, namespace, line);
        reshaped.extend(std::mem::take(&mut line.reshaped).then(|| namespace.clone()));
        !line.is_empty()
    });
    if !reshaped.is_empty() {
        let (caches, queues) = (&ctx.caches, &ctx.queues);
        for (keys, queue) in
            [(caches.byo_clusters.keys(), &queues.clusters), (caches.templates.keys(), &queues.templates)]
        {
            keys.into_iter().filter(|key| reshaped.contains(&key.namespace)).for_each(|key| queue.add(key));
        }
    }
    unfinished
}
