//! Which objects belong to which cluster, and so what a move takes, copies and leaves. No I/O.

use std::collections::{BTreeSet, HashMap};

use super::{item::Item, references};
use crate::api::{Object, host::ByoHost, legacy, machine::ByoMachine, names};

/// Cluster API finds these Secrets by the name `<cluster>-<purpose>` alone.
const SECRET_PURPOSES: [&str; 6] = ["kubeconfig", "ca", "etcd", "sa", "proxy", "apiserver-etcd-client"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MoveAction {
    Move,
    /// Something that stays needs it too.
    Copy,
}

pub type Plan = Vec<(Item, MoveAction)>;

/// Objects are known by their positions in `items`.
pub struct Graph<'a> {
    items: &'a [Item],
    owners: Vec<Vec<usize>>,
    dependants: Vec<Vec<usize>>,
    refers_to: Vec<Vec<usize>>,
    /// The Clusters that each object belongs to.
    clusters_of: Vec<BTreeSet<usize>>,
}

/// All that can be reached from `start`.
fn closure<I: IntoIterator<Item = usize>>(start: Vec<usize>, next: impl Fn(usize) -> I) -> BTreeSet<usize> {
    let (mut open, mut seen) = (start, BTreeSet::new());
    while let Some(index) = open.pop() {
        if seen.insert(index) {
            open.extend(next(index));
        }
    }
    seen
}

impl<'a> Graph<'a> {
    pub fn new(items: &'a [Item]) -> Self {
        let by_uid: HashMap<_, _> = items.iter().enumerate().map(|(index, item)| (item.uid(), index)).collect();
        let mut by_name = HashMap::<_, Vec<usize>>::new();
        for (index, item) in items.iter().enumerate() {
            by_name.entry([item.kind(), item.object.ns(), item.name()]).or_default().push(index);
        }
        let named = |name: references::Named| by_name.get(&name).cloned().unwrap_or_default();
        let owners: Vec<Vec<_>> = items
            .iter()
            .map(|item| item.owners().iter().filter_map(|owner| by_uid.get(owner.uid.as_str()).copied()).collect())
            .collect();
        let refers_to = items.iter().map(|item| references::of(item).into_iter().flat_map(named).collect()).collect();

        let (mut dependants, mut parts) = (vec![Vec::new(); items.len()], vec![Vec::new(); items.len()]);
        for (index, item) in items.iter().enumerate() {
            owners[index].iter().for_each(|owner| dependants[*owner].push(index));
            let cluster = |name: &str| named(["Cluster", item.object.ns(), name]);
            let parents = if item.is_cluster() {
                Vec::new()
            } else if item.is_host() {
                holder(item, items, |name| named(["ByoMachine", item.object.ns(), name]))
            } else if item.is_binding() {
                cluster(item.text("/spec/clusterName").unwrap_or(item.name()))
            } else if owners[index].iter().all(|owner| is_add_on(&items[*owner])) && !item.is_library() {
                cluster_names(item).flat_map(cluster).chain(owners[index].iter().copied()).collect()
            } else {
                owners[index].clone()
            };
            parents.into_iter().for_each(|parent| parts[parent].push(index));
        }

        let mut clusters_of = vec![BTreeSet::new(); items.len()];
        for cluster in (0..items.len()).filter(|index| items[*index].is_cluster()) {
            for member in closure(vec![cluster], |index| parts[index].iter().copied()) {
                clusters_of[member].insert(cluster);
            }
        }
        Self { items, owners, dependants, refers_to, clusters_of }
    }

    /// What becomes of each object that the chosen clusters need, when these leave the namespace.
    pub fn plan(&self, namespace: &str, clusters: &[&str]) -> Plan {
        let all = || 0..self.items.len();
        let is_chosen = |item: &Item| item.object.ns() == namespace && clusters.contains(&item.name());
        let belongs = |index: usize, chosen: bool| {
            self.clusters_of[index].iter().any(|cluster| is_chosen(&self.items[*cluster]) == chosen)
        };
        let is_loose = |index: &usize| self.clusters_of[*index].is_empty() && !self.items[*index].is_host();
        let loose_dependants =
            |index: usize| self.dependants[index].iter().copied().filter(move |it| is_loose(&index) && is_loose(it));

        let is_labelled = |index: &usize| {
            let item = &self.items[*index];
            is_loose(index) && item.has_move_label() && ["", namespace].contains(&item.object.ns())
        };

        let needed = closure(
            all().filter(|index| belongs(*index, true) || (is_labelled(index) && !clusters.is_empty())).collect(),
            |index| {
                let named = self.refers_to[index].iter().filter(|it| is_loose(it) || self.items[**it].is_inert());
                named.chain(self.owners[index].iter().filter(|it| is_loose(it))).copied().chain(loose_dependants(index))
            },
        );
        let must_go = |index: usize| belongs(index, true) && !belongs(index, false) && !self.items[index].is_inert();
        let stays = |index: &usize| {
            let item = &self.items[*index];
            let is_for_others =
                belongs(*index, false) || item.is_library() || is_labelled(index) || item.object.ns() != namespace;
            !needed.contains(index) || (is_for_others && !must_go(*index))
        };
        let kept = closure(all().filter(stays).collect(), |index| {
            let used = self.refers_to[index].iter().chain(&self.owners[index]).copied();
            used.chain(loose_dependants(index)).filter(|it| !must_go(*it))
        });
        let action = |index| if kept.contains(&index) { MoveAction::Copy } else { MoveAction::Move };
        needed.iter().map(|index| (self.items[*index].clone(), action(*index))).collect()
    }
}

/// The ByoMachine that holds this host. One whose claim has ended may be freed at any moment, so it is no cluster's.
fn holder(host: &Item, items: &[Item], machines: impl Fn(&str) -> Vec<usize>) -> Vec<usize> {
    let Some(host) = host.parse::<ByoHost>() else { return Vec::new() };
    let named = host.spec.claim.iter().flat_map(|claim| machines(&claim.holder.byo_machine));
    named.filter(|index| items[*index].parse::<ByoMachine>().is_some_and(|it| it.claim_on(&host).is_some())).collect()
}

/// Such as a HelmChartProxy, which serves many clusters and owns an object for each of them.
fn is_add_on(item: &Item) -> bool {
    item.has_move_label() && item.owners().is_empty() && !item.is_cluster()
}

/// The clusters that an object with no owner says it is for.
fn cluster_names(item: &Item) -> impl Iterator<Item = &str> {
    let purposes = SECRET_PURPOSES.iter().filter(|_| item.is("", "Secret"));
    let by_name = purposes.filter_map(|purpose| item.name().strip_suffix(purpose)?.strip_suffix('-'));
    by_name.chain(item.object.label(names::CLUSTER_NAME))
}

/// Whether a host has no claim, in its spec or on its disk, and nobody has paused it.
pub fn is_free(host: &ByoHost) -> bool {
    host.spec.claim.is_none()
        && host.claim_status().is_none()
        && !legacy::awaits_adoption(host)
        && !host.has_paused_annotation()
}

#[cfg(test)]
mod tests;
