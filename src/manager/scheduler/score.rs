//! Which of the hosts that fit is the best for a machine.

use std::collections::BTreeMap;

use super::{
    filter::{Availability, Candidate, FilterReason, GROUP},
    index::HostIndex,
    request::HostRequest,
};
use crate::api::machine::HostReuse;

/// The best host for a machine: a predecessor's, then one that spreads the group, then the smallest, so that big hosts
/// stay free, then one that is prepared. It fits now, or else is worth waiting for.
pub fn choose<'a>(hosts: &'a HostIndex, request: &HostRequest) -> Option<&'a Candidate> {
    predecessors_host(hosts, request).or_else(|| {
        let best = spreading(hosts, request).or_else(|| smallest(hosts, request))?;
        prepared_equal(hosts, request, best).or(Some(best))
    })
}

/// A host that is as good as `best`, and need not download the Machine's Kubernetes version.
fn prepared_equal<'a>(hosts: &'a HostIndex, request: &HostRequest, best: &Candidate) -> Option<&'a Candidate> {
    let domain = &request.failure_domain;
    let is_equal = |host: &Candidate| {
        host.is_as_small_as(best)
            && (!domain.spreads() || host.label(&domain.label) == best.label(&domain.label))
            && (host.overlap(request).is_none() || best.overlap(request).is_some())
    };
    let shortlist = hosts.shortlist(request, Some((&request.prepared_key, ""))).map(|host| &**host);
    let mut with_no_more_cpus = shortlist.take_while(|host| host.capacity[0] <= best.capacity[0]);
    with_no_more_cpus.find(|host| host.is_prepared_for(request) && is_equal(host) && host.fits(request))
}

/// A host whose subnets overlap the cluster's ranges comes after every other, even where it is allowed.
fn smallest<'a>(hosts: &'a HostIndex, request: &HostRequest) -> Option<&'a Candidate> {
    let best = hosts.smallest(request, None)?;
    let without_overlap = || hosts.smallest(&request.refusing_overlap(), None);
    best.overlap(request).and_then(|_| without_overlap()).or(Some(best))
}

/// Whether the machine would wait for this host, which it cannot have yet.
pub fn is_worth_waiting_for(host: &Candidate, request: &HostRequest) -> bool {
    // Cluster API makes the next Machine just as the last one's host is freed, so even a mere preference allows for that.
    let is_due = host.excluded == Some(FilterReason::Releasing) && host.online;
    let wanted = if host.is_reusable_by(request) {
        is_due || request.requirements.host_reuse == Some(HostReuse::Wait)
    } else {
        is_due && !host.to_be_kept && request.failure_domain.spreads()
    };
    request.may_wait && wanted && host.availability() == Availability::Soon && host.suits(request)
}

fn within_reach<'a>(hosts: &'a HostIndex, key: &str, value: &str) -> impl Iterator<Item = &'a Candidate> + use<'a> {
    hosts.labelled(key, value).take_while(|host| host.availability() != Availability::Unavailable)
}

fn predecessors_host<'a>(hosts: &'a HostIndex, request: &HostRequest) -> Option<&'a Candidate> {
    request.requirements.host_reuse?;
    let left = || within_reach(hosts, GROUP, &request.group);
    // One that is being released is more likely to return than one that has fallen silent.
    let awaited = || left().filter(|host| is_worth_waiting_for(host, request)).min_by_key(|host| !host.online);
    left().find(|host| host.fits(request)).or_else(awaited)
}

/// A host in the failure domain with the fewest machines of the group. That is the Machine's own failure domain, unless
/// an earlier machine could not get a host in its own, or is older than the failure domains.
fn spreading<'a>(hosts: &'a HostIndex, request: &HostRequest) -> Option<&'a Candidate> {
    let key = request.failure_domain.spreads().then_some(request.failure_domain.label.as_str())?;
    let mut siblings = BTreeMap::<_, usize>::new();
    for host in hosts.labelled(GROUP, &request.group) {
        if host.excluded == Some(FilterReason::Claimed) && !host.leaving {
            *siblings.entry(host.label(key)).or_default() += 1;
        }
    }
    let rank = |failure_domain: Option<&str>| {
        (siblings.get(&failure_domain).copied().unwrap_or(0), failure_domain != Some(&request.failure_domain.name))
    };
    let best_of_each =
        hosts.values_of(key).filter_map(|failure_domain| hosts.smallest(request, Some((key, failure_domain))));
    let best = best_of_each.min_by_key(|host| (rank(host.label(key)), host.cost()))?;
    let own_domain_is_better = rank(Some(&request.failure_domain.name)) < rank(best.label(key));
    let returning =
        || within_reach(hosts, key, &request.failure_domain.name).find(|host| is_worth_waiting_for(host, request));
    own_domain_is_better.then(returning).flatten().or(Some(best))
}
