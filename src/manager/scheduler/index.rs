//! The hosts of a namespace, indexed so that a choice looks at few of them.

use std::{
    cell::RefCell,
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use super::{
    filter::{ARCHITECTURE, Availability, Candidate, Label, label, value_of},
    request::HostRequest,
};

const BOOKMARKS: usize = 16;

#[derive(Default)]
pub struct HostIndex {
    by_name: BTreeMap<Arc<str>, Arc<Candidate>>,
    all: BTreeSet<Ranked>,
    by_label: BTreeMap<Label, BTreeSet<Ranked>>,
    /// Where the last few searches ended: no earlier free host fits. So a burst of machines from one template passes
    /// over each host once, even where no index helps. They change no answer.
    bookmarks: RefCell<Vec<(HostRequest, Ranked)>>,
}

/// Free hosts first, then the smallest, then by name.
#[derive(Clone)]
struct Ranked(Arc<Candidate>);

impl Ord for Ranked {
    fn cmp(&self, other: &Self) -> Ordering {
        let [this, other] = [self, other].map(|Self(host)| (host.availability(), host.cost()));
        this.cmp(&other)
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ranked {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ranked {}

static NONE: BTreeSet<Ranked> = BTreeSet::new();

impl HostIndex {
    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Candidate> {
        self.by_name.values().map(|host| &**host)
    }

    /// The values that hosts have for this label, in order, without the empty one.
    pub fn values_of<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let labels = self.by_label.range(label(key, "")..);
        labels.map_while(move |(label, _)| value_of(label, key)).filter(|value| !value.is_empty())
    }

    pub(super) fn get(&self, name: &str) -> Option<&Candidate> {
        self.by_name.get(name).map(|host| &**host)
    }

    /// The hosts with this label, in their rank.
    pub(super) fn labelled(&self, key: &str, value: &str) -> impl Iterator<Item = &Candidate> + use<'_> {
        self.having(key, value).iter().map(|Ranked(host)| &**host)
    }

    /// The smallest free host that fits, of those with the label `within`.
    pub(super) fn smallest(&self, request: &HostRequest, within: Option<(&str, &str)>) -> Option<&Candidate> {
        let is_within = |host: &Candidate| within.is_none_or(|(key, value)| host.label(key) == Some(value));
        let mut passed = None;
        let found = self.shortlist(request, within).find(|host| {
            let fits = is_within(host) && host.fits(request);
            passed = if fits { passed } else { Some(*host) };
            fits
        });
        if let Some(last) = passed.filter(|_| within.is_none()) {
            let mut bookmarks = self.bookmarks.borrow_mut();
            bookmarks.retain(|(known, _)| known != request);
            bookmarks.insert(0, (request.clone(), Ranked(last.clone())));
            bookmarks.truncate(BOOKMARKS);
        }
        found.map(|host| &**host)
    }

    /// Free hosts, smallest first, among which are all that fit and have the label `within`.
    pub(super) fn shortlist<'a>(
        &'a self,
        request: &HostRequest,
        within: Option<(&str, &str)>,
    ) -> impl Iterator<Item = &'a Arc<Candidate>> + use<'a> {
        let selected =
            request.requirements.selector.match_labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let architecture =
            Some((ARCHITECTURE, request.requirements.architecture.as_str())).filter(|it| !it.1.is_empty());
        let needed = selected.chain(architecture).chain(request.failure_domain.required()).chain(within);
        let fewest = needed.map(|(key, value)| self.having(key, value)).min_by_key(|hosts| hosts.len());
        let min_capacity =
            || Ranked(Arc::new(Candidate { capacity: request.min_capacity, online: true, ..Candidate::default() }));
        let bookmark = self.bookmarks.borrow().iter().find(|(known, _)| known == request).map(|(_, last)| last.clone());
        let start = bookmark.map_or_else(|| Bound::Included(min_capacity()), Bound::Excluded);
        let hosts = fewest.unwrap_or(&self.all).range((start, Bound::Unbounded)).map(|Ranked(host)| host);
        hosts.take_while(|host| host.availability() == Availability::Free)
    }

    fn having(&self, key: &str, value: &str) -> &BTreeSet<Ranked> {
        self.by_label.get(&label(key, value)).unwrap_or(&NONE)
    }

    pub(super) fn put(&mut self, mut host: Candidate) {
        self.remove(&host.name);
        for label in &mut host.labels {
            if let Some((shared, _)) = self.by_label.get_key_value(label) {
                *label = shared.clone();
            }
        }
        self.bookmarks.get_mut().retain(|(request, _)| !host.fits(request));
        let host = Arc::new(host);
        for label in &host.labels {
            self.by_label.entry(label.clone()).or_default().insert(Ranked(host.clone()));
        }
        self.all.insert(Ranked(host.clone()));
        self.by_name.insert(host.name.clone(), host);
    }

    pub(super) fn remove(&mut self, name: &str) {
        let Some(host) = self.by_name.remove(name).map(Ranked) else { return };
        self.all.remove(&host);
        for label in &host.0.labels {
            if self.by_label.get_mut(label).is_some_and(|hosts| hosts.remove(&host) && hosts.is_empty()) {
                self.by_label.remove(label);
            }
        }
    }
}
