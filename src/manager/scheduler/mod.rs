//! Which machine gets which host. Each namespace has its own queue of machines and its own index of hosts.
//!
//! A reservation only keeps this manager's workers from choosing the same host. The claim protocol does not rely on it.
//! Nothing here does I/O.

mod diagnosis;
mod filter;
mod index;
mod liveness;
mod queue;
mod request;
mod score;
#[cfg(test)]
mod tests;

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

use self::queue::SchedulingQueue;
pub use self::{
    filter::Candidate,
    index::HostIndex,
    liveness::{Connectivity, Liveness},
    queue::{Priority, ScheduleResult},
    request::{FailureDomain, HostRequest},
};
use super::runtime::{ObjectKey, Queue};
use crate::api::host::ByoHost;

/// Diagnoses, failure domains and template capacities are updated this often, so that many changes cause one write.
const FLUSH_INTERVAL: Duration = Duration::from_secs(3);

pub struct Scheduler {
    pub liveness: Liveness,
    /// By namespace. Watch handlers lock this with their cache locked, so no cache may be read while it is held.
    queues: Mutex<HashMap<Box<str>, SchedulingQueue>>,
    changed: Notify,
    machine_queue: Arc<Queue>,
}

impl Scheduler {
    pub fn new(host_offline_after: Duration, machine_queue: Arc<Queue>) -> Self {
        let liveness = Liveness::new(host_offline_after);
        Self { liveness, queues: Mutex::default(), changed: Notify::new(), machine_queue }
    }

    pub fn position<'a>(&'a self, byo_machine: &'a ObjectKey) -> QueuePosition<'a> {
        QueuePosition { scheduler: self, byo_machine, kept: AtomicBool::new(false) }
    }

    pub fn host_changed(&self, key: &ObjectKey, host: Option<&ByoHost>) {
        let claimant = host.and_then(|host| Some(host.spec.claim.as_ref()?.holder.byo_machine.as_str()));
        self.edit(&key.namespace, |queue| {
            // Connectivity is read under the lock, or a concurrent change of it could be overwritten.
            let candidate = host.map(|host| Candidate::of(host, self.is_online(key)));
            queue.host_changed(&key.name, candidate, claimant, Instant::now());
        });
    }

    pub fn connectivity_changed(&self, host: &ObjectKey) {
        self.edit(&host.namespace, |queue| queue.set_online(&host.name, self.is_online(host)));
    }

    /// Records that the host's Machine is being deleted, so that the next machine of its group can wait for it.
    pub fn host_is_leaving(&self, host: &ObjectKey) {
        self.edit(&host.namespace, |queue| queue.set_leaving(&host.name));
    }

    pub fn is_being_claimed(&self, host: &ObjectKey) -> bool {
        self.queues.lock().get(&host.namespace).is_some_and(|queue| queue.is_being_claimed(&host.name))
    }

    pub fn with_hosts<T>(&self, namespace: &str, read: impl FnOnce(&HostIndex) -> T) -> T {
        read(self.queues.lock().get(namespace).map_or(&HostIndex::default(), SchedulingQueue::hosts))
    }

    /// Flushes the queues for ever. `on_inventory_change` gets the namespaces whose hosts' labels or sizes changed.
    pub async fn run(&self, on_inventory_change: impl Fn(&HashSet<Box<str>>)) {
        loop {
            tokio::time::sleep(FLUSH_INTERVAL).await;
            let (mut unfinished, mut namespaces) = (false, HashSet::new());
            self.queues.lock().retain(|namespace, queue| {
                unfinished |= queue.flush(Instant::now());
                self.enqueue_machines(namespace, queue);
                namespaces.extend(std::mem::take(&mut queue.inventory_changed).then(|| namespace.clone()));
                !queue.is_empty()
            });
            if !namespaces.is_empty() {
                on_inventory_change(&namespaces);
            }
            if !unfinished {
                self.changed.notified().await;
            }
        }
    }

    fn is_online(&self, host: &ObjectKey) -> bool {
        self.liveness.of(host) == Connectivity::Online
    }

    fn edit<T>(&self, namespace: &str, edit: impl FnOnce(&mut SchedulingQueue) -> T) -> T {
        let mut queues = self.queues.lock();
        let queue = queues.entry(namespace.into()).or_default();
        let result = edit(queue);
        self.enqueue_machines(namespace, queue);
        self.changed.notify_one();
        result
    }

    fn enqueue_machines(&self, namespace: &str, queue: &mut SchedulingQueue) {
        queue.to_enqueue.drain(..).for_each(|machine| self.machine_queue.add(ObjectKey::new(namespace, &machine)));
    }
}

/// A ByoMachine's position in the scheduling queue, during one reconcile. Unless the reconcile calls `keep`, the
/// machine leaves the queue when this is dropped: a machine that cannot use its reservation blocks no other.
pub struct QueuePosition<'a> {
    scheduler: &'a Scheduler,
    byo_machine: &'a ObjectKey,
    kept: AtomicBool,
}

impl QueuePosition<'_> {
    /// While the machine stays in the queue, it is reconciled whenever the result changes.
    pub fn schedule(&self, priority: Priority, request: &HostRequest) -> ScheduleResult {
        self.scheduler.edit(&self.byo_machine.namespace, |queue| queue.schedule(priority, request))
    }

    pub fn keep(&self) {
        self.kept.store(true, Ordering::Relaxed);
    }
}

impl Drop for QueuePosition<'_> {
    fn drop(&mut self) {
        if !*self.kept.get_mut() {
            self.scheduler.edit(&self.byo_machine.namespace, |queue| queue.remove(&self.byo_machine.name));
        }
    }
}
