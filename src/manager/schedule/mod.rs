//! Which machine gets which host. Nothing here does I/O or reads a clock.
//!
//! This file says whether a host fits a machine, `choice` which one is best, and `line` whose turn it is.

mod choice;
mod demand;
mod hosts;
mod line;
#[cfg(test)]
mod properties;
mod tally;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ipnet::IpNet;

pub use self::{
    demand::{Demand, Zone},
    hosts::Hosts,
    line::{Answer, Line, Turn},
};
use super::host::metadata;
use crate::api::{
    Object,
    cluster_network::{Overlap, overlap},
    host::ByoHost,
    legacy, names,
    preflight::{self, Check, Scope},
    reason::Reason,
};

/// These two are kept and indexed with a host's labels, under keys that no label can have.
const ARCHITECTURE: &str = ":architecture";
const GROUP: &str = ":group";

/// `key=value`. Hosts that have the same one share it.
type Label = Arc<str>;

fn label(key: &str, value: &str) -> Label {
    [key, "=", value].concat().into()
}

fn value_of<'a>(label: &'a str, key: &str) -> Option<&'a str> {
    label.strip_prefix(key)?.strip_prefix('=')
}

/// What the choice needs to know of a host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    name: Arc<str>,
    labels: Box<[Label]>,
    pub capacity: [u64; 3],
    subnets: Box<[IpNet]>,
    needs_installer: bool,
    go_agent: Option<GoAgent>,
    /// What rules the host out for every machine.
    excluded: Option<Unfit>,
    /// The preflight findings that rule it out for some machines, or for all.
    limits: Box<[(Check, Scope)]>,
    cordoned: bool,
    /// Its machine asked that the host be kept for a successor.
    to_be_kept: bool,
    online: bool,
    /// It has just been released, and only a successor may take it yet.
    kept: bool,
    /// Its Machine is being deleted.
    leaving: bool,
    /// It is promised to a machine.
    reserved: bool,
}

/// v0.5.0's agent. It has no heartbeat, so it counts as online, and its host is taken last.
#[derive(Clone, Copy, Debug, PartialEq)]
struct GoAgent {
    installs: bool,
}

/// How soon a host can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect {
    Free,
    /// By some machines, or after a wait.
    Near,
    Far,
}

/// In the order in which a tally lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Unfit {
    Claimed,
    Releasing,
    Orphaned,
    Pending,
    Offline,
    Cordoned,
    Kept,
    Paused,
    ForeignNode,
    Obstacle,
    Selector,
    Zone,
    Architecture,
    Cpu,
    Memory,
    Storage,
    NoInstaller,
    GoAgent,
    Preflight(Check),
    NetworkOverlap,
}

fn exclusion(host: &ByoHost) -> Option<Unfit> {
    if let Some(claim) = &host.spec.claim {
        return Some(if claim.release.is_some() { Unfit::Releasing } else { Unfit::Claimed });
    }
    if host.is_legacy() {
        return match legacy::is_idle(host) {
            false => Some(Unfit::Pending),
            true if host.spec.unschedulable => Some(Unfit::Cordoned),
            true => {
                (host.has_paused_annotation() || host.is_moving_out() || host.is_deleting()).then_some(Unfit::Paused)
            }
        };
    }
    // Until the agent's labels are copied, a selector such as NotIn could match by mistake.
    let settled = host.key_fingerprint().is_some() && metadata::derived(host).metadata == host.metadata;
    let Some(agent) = host.agent().filter(|_| settled) else { return Some(Unfit::Pending) };
    match &agent.obstacle {
        _ if agent.carries.is_some() => Some(Unfit::Orphaned),
        _ if host.spec.unschedulable => Some(Unfit::Cordoned),
        _ if host.has_paused_annotation() || host.is_moving_out() || host.is_deleting() => Some(Unfit::Paused),
        Some(obstacle) if Reason::reported(&obstacle.reason) == Reason::ForeignNode => Some(Unfit::ForeignNode),
        Some(_) => Some(Unfit::Obstacle),
        None => None,
    }
}

impl Candidate {
    pub fn of(host: &ByoHost, online: bool) -> Self {
        let labels = host.metadata.labels.iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()));
        let labels = labels.filter(|(key, _)| ![names::CLUSTER_NAME, names::BYOMACHINE_NAME].contains(key));
        let architecture = (ARCHITECTURE, host.status.report.hostinfo.architecture.as_str());
        let group = host.annotation(names::MACHINE_GROUP).map(|group| (GROUP, group));
        let findings = preflight::findings(&host.status.report).into_iter().flatten();
        Self {
            name: host.name().into(),
            labels: labels.chain([architecture]).chain(group).map(|(key, value)| label(key, value)).collect(),
            capacity: host.status.report.capacity.amounts(),
            subnets: host.subnets(),
            needs_installer: !host.is_legacy() && !host.agent().is_some_and(|agent| agent.skip_installation),
            excluded: exclusion(host),
            limits: findings.filter_map(|finding| Some((finding.check, finding.scope?))).collect(),
            cordoned: host.spec.unschedulable,
            to_be_kept: host.annotation(names::KEEP_FOR_GROUP).is_some(),
            online: online || host.is_legacy(),
            go_agent: host.is_legacy().then(|| GoAgent { installs: legacy::installs(host) }),
            ..Self::default()
        }
    }

    /// Whether the machine can have the host now.
    pub fn fits(&self, demand: &Demand) -> bool {
        self.unfit(demand).is_none()
    }

    /// Whether the machine could have the host, were it free.
    pub fn suits(&self, demand: &Demand) -> bool {
        self.is_selected(demand) && self.shortfall(demand).is_none()
    }

    pub fn architecture(&self) -> &str {
        self.label(ARCHITECTURE).unwrap_or_default()
    }

    fn unfit(&self, demand: &Demand) -> Option<Unfit> {
        (!self.is_selected(demand))
            .then_some(Unfit::Selector)
            .or(self.excluded)
            .or(self.reserved.then_some(Unfit::Claimed))
            .or((!self.online).then_some(Unfit::Offline))
            .or_else(|| self.shortfall(demand))
            .or((self.kept && !self.was_left_to(demand)).then_some(Unfit::Kept))
    }

    fn is_selected(&self, demand: &Demand) -> bool {
        demand.wishes.selector.matches(|key| self.label(key))
    }

    fn shortfall(&self, demand: &Demand) -> Option<Unfit> {
        let Demand { wishes, least, .. } = demand;
        let purpose = demand.purpose();
        let too_small = [Unfit::Cpu, Unfit::Memory, Unfit::Storage].into_iter().zip(0..);
        let too_small = too_small.filter(|(_, index)| self.capacity[*index] < least[*index]).map(|(unfit, _)| unfit);
        let other_architecture = !wishes.architecture.is_empty() && wishes.architecture != self.architecture();
        let cannot_install = self.go_agent.is_some_and(|agent| agent.installs) && !legacy::can_install_for(wishes);
        (demand.zone.required().is_some_and(|(key, zone)| self.label(key) != Some(zone)))
            .then_some(Unfit::Zone)
            .or(other_architecture.then_some(Unfit::Architecture))
            .or(too_small.min())
            .or(((self.needs_installer || cannot_install) && wishes.installer_ref.is_none())
                .then_some(Unfit::NoInstaller))
            .or(cannot_install.then_some(Unfit::GoAgent))
            .or_else(|| self.limits.iter().find(|(_, scope)| scope.covers(purpose)).map(|it| Unfit::Preflight(it.0)))
            .or_else(|| self.overlap(demand).filter(|_| demand.refuses_overlap).map(|_| Unfit::NetworkOverlap))
    }

    fn overlap(&self, demand: &Demand) -> Option<Overlap> {
        overlap(&demand.cluster_ranges, &self.subnets)
    }

    /// Whether the machine asks for its predecessors' hosts, and this is one.
    fn was_left_to(&self, demand: &Demand) -> bool {
        demand.wishes.host_reuse.is_some() && self.label(GROUP) == Some(&demand.group)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find_map(|label| value_of(label, key))
    }

    /// Of two hosts that fit, the one with the lesser is taken.
    fn cost(&self) -> (bool, &[u64; 3], &str) {
        (self.go_agent.is_some(), &self.capacity, &self.name)
    }

    fn prospect(&self) -> Prospect {
        match self.excluded {
            _ if self.reserved || self.cordoned => Prospect::Far,
            None if self.online && !self.kept => Prospect::Free,
            None | Some(Unfit::Releasing) => Prospect::Near,
            Some(_) if self.leaving => Prospect::Near,
            Some(_) => Prospect::Far,
        }
    }

    /// Whether the two differ in no more than who has them, or can.
    fn is_built_like(&self, other: &Self) -> bool {
        let is_own = |label: &&Label| value_of(label, GROUP).is_none();
        (self.capacity, self.needs_installer, &self.limits) == (other.capacity, other.needs_installer, &other.limits)
            && self.labels.iter().filter(is_own).eq(other.labels.iter().filter(is_own))
    }
}
