//! The machines of a namespace that wait for a host: control planes first, then the oldest.
//!
//! After every call, no host fits a machine that has not been promised one. So a machine that joins need only look at
//! the hosts, and a host that changes need only be shown to the machines, in their turn.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{
    Candidate, Demand, Hosts, Prospect, Unfit,
    choice::{choose, is_worth_waiting_for},
    tally::tally,
};
use crate::api::{Object, core::Machine, machine::ByoMachine};

/// How long Cluster API has to make the successor for which a released host is kept.
pub const KEPT_FOR: Duration = Duration::from_secs(60);
/// A new tally costs its machine a write, and counting one costs a look at every host.
pub const TALLIES_PER_ROUND: usize = 10;

type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub(super) worker: bool,
    pub(super) created: Option<Timestamp>,
    pub(super) machine: Name,
}

impl Turn {
    pub fn of(byo: &ByoMachine, machine: &Machine) -> Self {
        let created = byo.metadata.creation_timestamp.as_ref().map(|time| time.0);
        Self { worker: !machine.is_control_plane(), created, machine: byo.name().into() }
    }
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Take(Name),
    /// The host will be this machine's once it is back.
    Await {
        host: Name,
        why: &'static str,
    },
    Nothing {
        tally: Arc<str>,
    },
}

struct Ticket {
    turn: Turn,
    demand: Arc<Demand>,
    host: Option<Name>,
    /// What the machine was told, which stands until a round renews it.
    told: Option<Tally>,
}

#[derive(Clone)]
struct Tally {
    text: Arc<str>,
    version: u64,
}

#[derive(Default)]
pub struct Line {
    hosts: Hosts,
    /// Counts the changes of `hosts`.
    version: u64,
    tickets: HashMap<Name, Ticket>,
    /// The tickets that have no host.
    unserved: BTreeMap<Turn, Arc<Demand>>,
    machine_by_host: HashMap<Name, Name>,
    kept_until: BTreeMap<Name, Instant>,
    /// The last few tallies, so that the machines of a template share one count and one demand.
    recent: Vec<(Arc<Demand>, Tally)>,
    /// The machines whose answer has changed.
    pub woken: Vec<Name>,
    /// A host has come, gone, or changed its labels or size.
    pub reshaped: bool,
}

fn wants(demand: &Demand, host: &Candidate) -> bool {
    host.fits(demand) || is_worth_waiting_for(host, demand)
}

impl Line {
    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.count() == 0 && self.tickets.is_empty()
    }

    /// Puts a machine in line, or brings its demand up to date. A host that it is promised is its own until it leaves.
    pub fn ask(&mut self, turn: Turn, demand: &Demand) -> Answer {
        let machine = turn.machine.clone();
        if self.tickets.get(&machine).is_none_or(|ticket| ticket.turn != turn || *ticket.demand != *demand) {
            let former = self.take_out(&machine);
            let known = self.recent.iter().find(|(known, _)| **known == *demand);
            let demand = known.map_or_else(|| Arc::new(demand.clone()), |(known, _)| known.clone());
            let still_wanted = former.clone().filter(|host| self.hosts.get(host).is_some_and(|it| wants(&demand, it)));
            self.unserved.insert(turn.clone(), demand.clone());
            self.tickets.insert(machine.clone(), Ticket { turn, demand, host: None, told: None });
            match still_wanted {
                Some(host) => self.promise(&machine, host),
                None => _ = self.serve(&machine),
            }
            former.iter().for_each(|host| self.pass_on(host));
        }
        self.answer(&machine)
    }

    /// Whether a machine has been told to take this host.
    pub fn is_being_taken(&self, host: &str) -> bool {
        let is_free = |host: &Candidate| host.excluded.is_none() && host.online;
        self.machine_by_host.contains_key(host) && self.hosts.get(host).is_some_and(is_free)
    }

    pub fn leave(&mut self, machine: &str) {
        if let Some(host) = self.take_out(machine) {
            self.pass_on(&host);
        }
    }

    /// Takes in what a ByoHost now says, or that it is gone. `claimant` is the machine in its claim.
    pub fn host_changed(&mut self, name: &str, mut host: Option<Candidate>, claimant: Option<&str>, now: Instant) {
        let was_unclaimed = self.hosts.get(name).is_some_and(|old| old.excluded.is_none());
        let promised_to = self.machine_by_host.get(name).map(|machine| &**machine);
        if let Some(claimant) = claimant.filter(|_| was_unclaimed && claimant == promised_to) {
            self.take_out(claimant);
        }
        let old = self.hosts.get(name);
        self.reshaped |= old.zip(host.as_ref()).is_none_or(|(old, new)| !old.is_built_like(new));
        if let Some((old, new)) = old.zip(host.as_mut()) {
            let released = old.excluded == Some(Unfit::Releasing) && claimant.is_none();
            if released && new.to_be_kept {
                self.kept_until.insert(new.name.clone(), now + KEPT_FOR);
            }
            new.kept = (old.kept || released) && new.to_be_kept && claimant.is_none();
            new.leaving = old.leaving && new.excluded == Some(Unfit::Claimed);
        }
        self.replace(name, host);
    }

    pub fn set_online(&mut self, host: &str, online: bool) {
        self.edit(host, |host| host.online = online || host.go_agent.is_some());
    }

    pub fn set_leaving(&mut self, host: &str) {
        self.edit(host, |host| host.leaving = host.excluded == Some(Unfit::Claimed));
    }

    /// Does what can wait: frees the hosts that were kept long enough, and renews a few tallies, the most outdated
    /// first. True if there is more to do, even should nothing change.
    pub fn round(&mut self, now: Instant) -> bool {
        let expired: Vec<_> = self.kept_until.extract_if(.., |_, until| *until <= now).collect();
        expired.iter().for_each(|(host, _)| self.edit(host, |host| host.kept = false));

        let version = self.version;
        self.recent.retain(|(_, tally)| tally.version == version);
        let told = self.tickets.values().filter_map(|ticket| Some((ticket.told.as_ref()?.version, &ticket.turn)));
        let mut outdated: Vec<_> = told.filter(|it| it.0 < version).map(|(at, turn)| (at, turn.clone())).collect();
        outdated.sort_unstable();
        let mut budget = TALLIES_PER_ROUND;
        for (_, turn) in outdated {
            if budget == 0 {
                return true;
            }
            let Some(demand) = self.unserved.get(&turn).cloned() else { continue };
            let counted = !self.recent.iter().any(|(known, _)| *known == demand);
            let new = self.tally(&demand);
            let old = self.tickets.get_mut(&turn.machine).and_then(|ticket| ticket.told.replace(new.clone()));
            let differs = old.is_none_or(|old| old.text != new.text);
            self.woken.extend(differs.then_some(turn.machine));
            budget -= usize::from(differs || counted);
        }
        !self.kept_until.is_empty()
    }

    fn answer(&mut self, machine: &str) -> Answer {
        let Ticket { demand, host, told, .. } = &self.tickets[machine];
        if let Some(host) = host.as_ref().and_then(|host| self.hosts.get(host)) {
            let why = match host.excluded {
                None if host.online => return Answer::Take(host.name.clone()),
                _ if !host.online => "is offline",
                Some(Unfit::Claimed) => "still belongs to a Machine that is being deleted",
                _ => "is being released",
            };
            return Answer::Await { host: host.name.clone(), why };
        }
        let (demand, told) = (demand.clone(), told.clone());
        let told = told.unwrap_or_else(|| self.tally(&demand));
        self.tickets.entry(machine.into()).and_modify(|ticket| ticket.told = Some(told.clone()));
        Answer::Nothing { tally: told.text }
    }

    /// It may be as old as the last round.
    fn tally(&mut self, demand: &Arc<Demand>) -> Tally {
        if let Some((_, known)) = self.recent.iter().find(|(known, _)| known == demand) {
            return known.clone();
        }
        let counted = Tally { text: tally(&self.hosts, demand).into(), version: self.version };
        self.recent.insert(0, (demand.clone(), counted.clone()));
        self.recent.truncate(2 * TALLIES_PER_ROUND);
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
        let demand = holder.as_ref().and_then(|machine| self.tickets.get(machine)).map(|ticket| &ticket.demand);
        if let Some(host) = &mut host {
            host.reserved = false;
            host.reserved = demand.is_some_and(|demand| wants(demand, host));
        }
        if self.hosts.get(name) == host.as_ref() {
            return;
        }
        let still_promised = host.as_ref().is_some_and(|host| host.reserved);
        self.version += 1;
        match host {
            Some(host) => self.hosts.put(host),
            None => self.hosts.remove(name),
        }
        if let Some(ticket) = holder.as_ref().filter(|_| !still_promised).and_then(|it| self.tickets.get_mut(it)) {
            ticket.host = None;
            self.machine_by_host.remove(name);
            self.unserved.insert(ticket.turn.clone(), ticket.demand.clone());
            holder.iter().for_each(|machine| _ = self.serve(machine));
        }
        self.woken.extend(holder);
        self.pass_on(name);
    }

    /// Shows a host to the machines in their turn, until one takes it.
    fn pass_on(&mut self, name: &str) {
        let mut after = Bound::Unbounded;
        while let Some(host) = self.hosts.get(name).filter(|host| host.prospect() != Prospect::Far) {
            let mut rest = self.unserved.range((after, Bound::Unbounded));
            let Some(turn) = rest.find(|(_, demand)| wants(demand, host)).map(|(turn, _)| turn.clone()) else { return };
            if self.serve(&turn.machine) {
                self.woken.push(turn.machine.clone());
            }
            after = Bound::Excluded(turn);
        }
    }

    fn serve(&mut self, machine: &Name) -> bool {
        let chosen = self.tickets.get(machine).and_then(|ticket| choose(&self.hosts, &ticket.demand));
        chosen.map(|host| host.name.clone()).map(|host| self.promise(machine, host)).is_some()
    }

    fn promise(&mut self, machine: &Name, host: Name) {
        let Some(ticket) = self.tickets.get_mut(machine) else { return };
        (ticket.host, ticket.told) = (Some(host.clone()), None);
        self.unserved.remove(&ticket.turn);
        self.reserve(&host, true);
        self.machine_by_host.insert(host, machine.clone());
    }

    /// Returns the host that the machine was promised, which the caller must pass on or replace.
    fn take_out(&mut self, machine: &str) -> Option<Name> {
        let ticket = self.tickets.remove(machine)?;
        self.unserved.remove(&ticket.turn);
        let host = ticket.host?;
        self.machine_by_host.remove(&host);
        self.reserve(&host, false);
        Some(host)
    }

    fn reserve(&mut self, name: &str, reserved: bool) {
        if let Some(host) = self.hosts.get(name).cloned() {
            self.version += 1;
            self.hosts.put(Candidate { reserved, ..host });
        }
    }
}
