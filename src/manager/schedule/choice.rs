//! Choosing one machine's host, as a pure function.

use std::collections::BTreeMap;

use super::{Candidate, Demand, GROUP, Hosts, Prospect, Unfit};
use crate::api::machine::Reuse;

/// The best host for a machine: a predecessor's, then one that spreads the group, then the smallest, so that big hosts
/// stay free. It fits now, or else is worth waiting for.
pub fn choose<'a>(hosts: &'a Hosts, demand: &Demand) -> Option<&'a Candidate> {
    inherited(hosts, demand).or_else(|| spreading(hosts, demand)).or_else(|| smallest(hosts, demand))
}

/// A host whose subnets overlap the cluster's ranges comes after every other, even where it is allowed.
fn smallest<'a>(hosts: &'a Hosts, demand: &Demand) -> Option<&'a Candidate> {
    let best = hosts.smallest(demand, None)?;
    let without_overlap = || hosts.smallest(&demand.refusing_overlap(), None);
    best.overlap(demand).and_then(|_| without_overlap()).or(Some(best))
}

/// Whether the machine would wait for this host, which it cannot have yet.
pub fn is_worth_waiting_for(host: &Candidate, demand: &Demand) -> bool {
    // Cluster API makes the next Machine just as the last one's host is freed, so even a mere preference allows for that.
    let is_due = host.excluded == Some(Unfit::Releasing) && host.online;
    let wanted = if host.was_left_to(demand) {
        is_due || demand.wishes.host_reuse == Some(Reuse::Wait)
    } else {
        is_due && !host.to_be_kept && demand.zone.spreads()
    };
    demand.patient && wanted && host.prospect() == Prospect::Near && host.suits(demand)
}

fn within_reach<'a>(hosts: &'a Hosts, key: &str, value: &str) -> impl Iterator<Item = &'a Candidate> + use<'a> {
    hosts.labelled(key, value).take_while(|host| host.prospect() != Prospect::Far)
}

fn inherited<'a>(hosts: &'a Hosts, demand: &Demand) -> Option<&'a Candidate> {
    demand.wishes.host_reuse?;
    let left = || within_reach(hosts, GROUP, &demand.group);
    // One that is being released is more likely to return than one that has fallen silent.
    let awaited = || left().filter(|host| is_worth_waiting_for(host, demand)).min_by_key(|host| !host.online);
    left().find(|host| host.fits(demand)).or_else(awaited)
}

/// A host in a zone with the fewest of the group, which is the Machine's own zone whenever Cluster API's count is true.
/// It is not if a zone had no host to give, or for machines that are older than the zones.
fn spreading<'a>(hosts: &'a Hosts, demand: &Demand) -> Option<&'a Candidate> {
    let key = demand.zone.spreads().then_some(demand.zone.label.as_str())?;
    let mut siblings = BTreeMap::<_, usize>::new();
    for host in hosts.labelled(GROUP, &demand.group) {
        if host.excluded == Some(Unfit::Claimed) && !host.leaving {
            *siblings.entry(host.label(key)).or_default() += 1;
        }
    }
    let rank = |zone: Option<&str>| (siblings.get(&zone).copied().unwrap_or(0), zone != Some(&demand.zone.name));
    let best_of_each = hosts.values_of(key).filter_map(|zone| hosts.smallest(demand, Some((key, zone))));
    let best = best_of_each.min_by_key(|host| (rank(host.label(key)), host.cost()))?;
    let own_zone_is_better = rank(Some(&demand.zone.name)) < rank(best.label(key));
    let returning = || within_reach(hosts, key, &demand.zone.name).find(|host| is_worth_waiting_for(host, demand));
    own_zone_is_better.then(returning).flatten().or(Some(best))
}
