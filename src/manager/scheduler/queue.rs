//! The machines of one namespace that wait for a host: control-plane machines first, then the oldest.
//!
//! After every call, no host fits a machine that has no reservation. So a new machine only needs to be checked against
//! the hosts, and a host that changes only against the machines, in order of priority.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{
    diagnosis::diagnosis,
    filter::{Availability, Candidate, FilterReason},
    index::HostIndex,
    request::HostRequest,
    score::{choose, is_worth_waiting_for},
};
use crate::api::{Object, core::Machine, machine::ByoMachine};

/// How long a released host is kept for the next machine of its group, which Cluster API has yet to create.
pub const KEPT_FOR: Duration = Duration::from_secs(60);
/// A new diagnosis costs its machine a status write, and computing one costs a scan of every host.
pub const DIAGNOSES_PER_FLUSH: usize = 10;

type Name = Arc<str>;

/// The lowest goes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    pub(super) worker: bool,
    pub(super) created: Option<Timestamp>,
    pub(super) machine: Name,
}

impl Priority {
    pub fn of(byo_machine: &ByoMachine, machine: &Machine) -> Self {
        let created = byo_machine.metadata.creation_timestamp.as_ref().map(|time| time.0);
        Self { worker: !machine.is_control_plane(), created, machine: byo_machine.name().into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ScheduleResult {
    /// The machine should claim this host now.
    Reserved(Name),
    /// The host is reserved for the machine, but cannot be claimed yet.
    AwaitHost {
        host: Name,
        why: &'static str,
    },
    Unschedulable {
        diagnosis: Arc<str>,
    },
}

struct QueuedMachine {
    priority: Priority,
    request: Arc<HostRequest>,
    /// The host that is reserved for it.
    host: Option<Name>,
    /// The diagnosis in its condition, which stands until a flush renews it.
    reported: Option<Diagnosis>,
}

#[derive(Clone)]
struct Diagnosis {
    text: Arc<str>,
    version: u64,
}

#[derive(Default)]
pub struct SchedulingQueue {
    hosts: HostIndex,
    /// Counts the changes of `hosts`.
    version: u64,
    machines: HashMap<Name, QueuedMachine>,
    /// The machines that have no reservation.
    unschedulable: BTreeMap<Priority, Arc<HostRequest>>,
    machine_by_host: HashMap<Name, Name>,
    kept_until: BTreeMap<Name, Instant>,
    /// The last few diagnoses, so that the machines of a template share one diagnosis and one request.
    recent: Vec<(Arc<HostRequest>, Diagnosis)>,
    /// The machines whose result has changed.
    pub to_enqueue: Vec<Name>,
    /// A host was added or removed, or its labels or capacity changed.
    pub inventory_changed: bool,
}

fn wants(request: &HostRequest, host: &Candidate) -> bool {
    host.fits(request) || is_worth_waiting_for(host, request)
}

impl SchedulingQueue {
    pub fn hosts(&self) -> &HostIndex {
        &self.hosts
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.count() == 0 && self.machines.is_empty()
    }

    /// Adds a machine to the queue, or updates its request. A reservation lasts until the machine is removed.
    pub fn schedule(&mut self, priority: Priority, request: &HostRequest) -> ScheduleResult {
        let machine = priority.machine.clone();
        if self.machines.get(&machine).is_none_or(|entry| entry.priority != priority || *entry.request != *request) {
            let former = self.dequeue(&machine);
            let known = self.recent.iter().find(|(known, _)| **known == *request);
            let request = known.map_or_else(|| Arc::new(request.clone()), |(known, _)| known.clone());
            let still_wanted = former.clone().filter(|host| self.hosts.get(host).is_some_and(|it| wants(&request, it)));
            self.unschedulable.insert(priority.clone(), request.clone());
            self.machines.insert(machine.clone(), QueuedMachine { priority, request, host: None, reported: None });
            match still_wanted {
                Some(host) => self.reserve(&machine, host),
                None => _ = self.try_reserve(&machine),
            }
            former.iter().for_each(|host| self.offer(host));
        }
        self.result(&machine)
    }

    /// Whether the host is free and reserved, so that a claim on it is about to be written.
    pub fn is_being_claimed(&self, host: &str) -> bool {
        let is_free = |host: &Candidate| host.excluded.is_none() && host.online;
        self.machine_by_host.contains_key(host) && self.hosts.get(host).is_some_and(is_free)
    }

    pub fn remove(&mut self, machine: &str) {
        if let Some(host) = self.dequeue(machine) {
            self.offer(&host);
        }
    }

    /// Updates or removes a host. `claimant` is the ByoMachine in its `spec.claim`.
    pub fn host_changed(&mut self, name: &str, mut host: Option<Candidate>, claimant: Option<&str>, now: Instant) {
        let was_unclaimed = self.hosts.get(name).is_some_and(|old| old.excluded.is_none());
        let reserved_for = self.machine_by_host.get(name).map(|machine| &**machine);
        if let Some(claimant) = claimant.filter(|_| was_unclaimed && claimant == reserved_for) {
            self.dequeue(claimant);
        }
        let old = self.hosts.get(name);
        self.inventory_changed |= old.zip(host.as_ref()).is_none_or(|(old, new)| !old.has_same_inventory(new));
        if let Some((old, new)) = old.zip(host.as_mut()) {
            let released = old.excluded == Some(FilterReason::Releasing) && claimant.is_none();
            if released && new.to_be_kept {
                self.kept_until.insert(new.name.clone(), now + KEPT_FOR);
            }
            new.kept = (old.kept || released) && new.to_be_kept && claimant.is_none();
            new.leaving = old.leaving && new.excluded == Some(FilterReason::Claimed);
        }
        self.replace(name, host);
    }

    pub fn set_online(&mut self, host: &str, online: bool) {
        self.edit(host, |host| host.online = online || host.no_heartbeats);
    }

    pub fn set_leaving(&mut self, host: &str) {
        self.edit(host, |host| host.leaving = host.excluded == Some(FilterReason::Claimed));
    }

    /// The periodic work: frees the hosts that were kept long enough, and renews a few diagnoses, the oldest first.
    /// Returns whether another flush is needed even if nothing changes.
    pub fn flush(&mut self, now: Instant) -> bool {
        let expired: Vec<_> = self.kept_until.extract_if(.., |_, until| *until <= now).collect();
        expired.iter().for_each(|(host, _)| self.edit(host, |host| host.kept = false));

        let version = self.version;
        self.recent.retain(|(_, diagnosis)| diagnosis.version == version);
        let reported =
            self.machines.values().filter_map(|entry| Some((entry.reported.as_ref()?.version, &entry.priority)));
        let mut outdated: Vec<_> =
            reported.filter(|it| it.0 < version).map(|(at, priority)| (at, priority.clone())).collect();
        outdated.sort_unstable();
        let mut budget = DIAGNOSES_PER_FLUSH;
        for (_, priority) in outdated {
            if budget == 0 {
                return true;
            }
            let Some(request) = self.unschedulable.get(&priority).cloned() else { continue };
            let counted = !self.recent.iter().any(|(known, _)| *known == request);
            let new = self.diagnosis(&request);
            let old = self.machines.get_mut(&priority.machine).and_then(|entry| entry.reported.replace(new.clone()));
            let differs = old.is_none_or(|old| old.text != new.text);
            self.to_enqueue.extend(differs.then_some(priority.machine));
            budget -= usize::from(differs || counted);
        }
        !self.kept_until.is_empty()
    }

    fn result(&mut self, machine: &str) -> ScheduleResult {
        let QueuedMachine { request, host, reported, .. } = &self.machines[machine];
        if let Some(host) = host.as_ref().and_then(|host| self.hosts.get(host)) {
            let why = match host.excluded {
                None if host.online => return ScheduleResult::Reserved(host.name.clone()),
                _ if !host.online => "is offline",
                Some(FilterReason::Claimed) => "still belongs to a Machine that is being deleted",
                _ => "is being released",
            };
            return ScheduleResult::AwaitHost { host: host.name.clone(), why };
        }
        let (request, reported) = (request.clone(), reported.clone());
        let reported = reported.unwrap_or_else(|| self.diagnosis(&request));
        self.machines.entry(machine.into()).and_modify(|entry| entry.reported = Some(reported.clone()));
        ScheduleResult::Unschedulable { diagnosis: reported.text }
    }

    /// It may be as old as the last flush.
    fn diagnosis(&mut self, request: &Arc<HostRequest>) -> Diagnosis {
        if let Some((_, known)) = self.recent.iter().find(|(known, _)| known == request) {
            return known.clone();
        }
        let counted = Diagnosis { text: diagnosis(&self.hosts, request).into(), version: self.version };
        self.recent.insert(0, (request.clone(), counted.clone()));
        self.recent.truncate(2 * DIAGNOSES_PER_FLUSH);
        counted
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Candidate)) {
        if let Some(mut host) = self.hosts.get(name).cloned() {
            edit(&mut host);
            self.replace(name, Some(host));
        }
    }

    fn replace(&mut self, name: &str, mut host: Option<Candidate>) {
        let holder = self.machine_by_host.get(name).cloned();
        let request = holder.as_ref().and_then(|machine| self.machines.get(machine)).map(|entry| &entry.request);
        if let Some(host) = &mut host {
            host.reserved = false;
            host.reserved = request.is_some_and(|request| wants(request, host));
        }
        if self.hosts.get(name) == host.as_ref() {
            return;
        }
        let still_reserved = host.as_ref().is_some_and(|host| host.reserved);
        self.version += 1;
        match host {
            Some(host) => self.hosts.put(host),
            None => self.hosts.remove(name),
        }
        if let Some(entry) = holder.as_ref().filter(|_| !still_reserved).and_then(|it| self.machines.get_mut(it)) {
            entry.host = None;
            self.machine_by_host.remove(name);
            self.unschedulable.insert(entry.priority.clone(), entry.request.clone());
            holder.iter().for_each(|machine| _ = self.try_reserve(machine));
        }
        self.to_enqueue.extend(holder);
        self.offer(name);
    }

    /// Offers a host to the unschedulable machines in order of priority, until one reserves it.
    fn offer(&mut self, name: &str) {
        let mut after = Bound::Unbounded;
        while let Some(host) = self.hosts.get(name).filter(|host| host.availability() != Availability::Unavailable) {
            let mut rest = self.unschedulable.range((after, Bound::Unbounded));
            let Some(priority) = rest.find(|(_, request)| wants(request, host)).map(|(priority, _)| priority.clone())
            else {
                return;
            };
            if self.try_reserve(&priority.machine) {
                self.to_enqueue.push(priority.machine.clone());
            }
            after = Bound::Excluded(priority);
        }
    }

    fn try_reserve(&mut self, machine: &Name) -> bool {
        let chosen = self.machines.get(machine).and_then(|entry| choose(&self.hosts, &entry.request));
        chosen.map(|host| host.name.clone()).map(|host| self.reserve(machine, host)).is_some()
    }

    fn reserve(&mut self, machine: &Name, host: Name) {
        let Some(entry) = self.machines.get_mut(machine) else { return };
        (entry.host, entry.reported) = (Some(host.clone()), None);
        self.unschedulable.remove(&entry.priority);
        self.set_reserved(&host, true);
        self.machine_by_host.insert(host, machine.clone());
    }

    /// Returns the host that was reserved for the machine, which the caller must offer to others or replace.
    fn dequeue(&mut self, machine: &str) -> Option<Name> {
        let entry = self.machines.remove(machine)?;
        self.unschedulable.remove(&entry.priority);
        let host = entry.host?;
        self.machine_by_host.remove(&host);
        self.set_reserved(&host, false);
        Some(host)
    }

    fn set_reserved(&mut self, name: &str, reserved: bool) {
        if let Some(host) = self.hosts.get(name).cloned() {
            self.version += 1;
            self.hosts.put(Candidate { reserved, ..host });
        }
    }
}
