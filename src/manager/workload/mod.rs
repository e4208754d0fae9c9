//! The Nodes of workload clusters, like Cluster API's ClusterCache. A cluster is watched for as long as a ByoMachine
//! waits for one of its Nodes, and a little longer.
//!
//! Those requests run in tasks of their own, so an unreachable cluster blocks no ByoMachine's reconcile.

mod change;
mod drain;
mod maintenance;
mod node;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{self, Secret};
use kube::{
    Api, Client,
    core::ApiResource,
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::AbortHandle, time::Instant};

use self::node::NodeObject;
pub use self::{
    change::NodeChange,
    maintenance::WorkloadCluster,
    node::{Node, NodeMatcher},
};
use super::runtime::{ObjectKey, Queue, Tasks};
use crate::{
    api::{Object, condition::ConditionUpdate, reason::Reason},
    client::{self, Backoff, describe, kubeconfig},
};

const CONCURRENT_WRITES: usize = 4;
const WRITE_RETRY: Duration = Duration::from_secs(5);
/// In a rollout the next machine comes soon, and its claim would wait for a new connection and a list of all Nodes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum NodeLookup {
    Connecting,
    Unreachable(ConditionUpdate),
    Found {
        /// The Nodes that are, or were, the host.
        nodes: Vec<Node>,
        /// A Node that would be among them, but for a providerID that names another host.
        misidentified: Option<Node>,
    },
}

pub struct ClusterCache {
    management: Client,
    machine_queue: Arc<Queue>,
    tasks: Tasks,
    clusters: Mutex<HashMap<ObjectKey, WatchedCluster>>,
}

struct WatchedCluster {
    /// `None` until the first attempt to connect has ended.
    api: Option<Result<Api<NodeObject>, ConditionUpdate>>,
    nodes: BTreeMap<String, Node>,
    /// The ByoMachines to enqueue when a matching Node changes, by name.
    subscribers: HashMap<Box<str>, NodeMatcher>,
    last_unsubscribed: Instant,
    /// The Nodes for which a write is in flight, by name.
    changing: HashSet<String>,
    failed_changes: HashMap<String, ConditionUpdate>,
    writers: Arc<Semaphore>,
    watch: AbortHandle,
}

impl Drop for WatchedCluster {
    fn drop(&mut self) {
        self.watch.abort();
    }
}

impl WatchedCluster {
    fn new(watch: AbortHandle) -> Self {
        Self {
            api: None,
            nodes: BTreeMap::new(),
            subscribers: HashMap::new(),
            last_unsubscribed: Instant::now(),
            changing: HashSet::new(),
            failed_changes: HashMap::new(),
            writers: Arc::new(Semaphore::new(CONCURRENT_WRITES)),
            watch,
        }
    }

    fn is_needed(&self, now: Instant) -> bool {
        !self.subscribers.is_empty() || (matches!(self.api, Some(Ok(_))) && now < self.last_unsubscribed + IDLE_TIMEOUT)
    }
}

impl ClusterCache {
    pub fn new(management: Client, machine_queue: Arc<Queue>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { management, machine_queue, tasks, clusters: Mutex::default() })
    }

    /// Looks for a host's Nodes, and subscribes the ByoMachine: it is enqueued whenever the result changes.
    pub fn find_nodes(self: &Arc<Self>, key: &ObjectKey, byo_machine: &str, matcher: NodeMatcher) -> NodeLookup {
        let mut clusters = self.clusters.lock();
        let start = || {
            WatchedCluster::new(
                self.tasks.spawn_essential(format!("the watch on cluster {key}"), self.clone().watch(key.clone())),
            )
        };
        let cluster = clusters.entry(key.clone()).or_insert_with(start);
        let lookup = match &cluster.api {
            None => NodeLookup::Connecting,
            Some(Err(condition)) => NodeLookup::Unreachable(condition.clone()),
            Some(Ok(_)) => {
                let similar = cluster.nodes.values().filter(|node| matcher.matches(node) || matcher.resembles(node));
                let (nodes, others): (Vec<_>, Vec<_>) = similar.cloned().partition(|node| matcher.matches(node));
                NodeLookup::Found { nodes, misidentified: others.into_iter().next() }
            }
        };
        cluster.subscribers.insert(byo_machine.into(), matcher);
        lookup
    }

    pub fn unsubscribe(&self, byo_machine: &ObjectKey) {
        let now = Instant::now();
        self.clusters.lock().retain(|key, cluster| {
            if key.namespace == byo_machine.namespace && cluster.subscribers.remove(&byo_machine.name).is_some() {
                cluster.last_unsubscribed = now;
            }
            cluster.is_needed(now)
        });
    }

    /// Forgets a deleted Cluster, so that a new one of the same name is not answered from the old one's Nodes.
    pub fn remove(&self, key: &ObjectKey) {
        if let Some(cluster) = self.clusters.lock().remove(key) {
            self.enqueue_subscribers(key, &cluster, |_| true);
        }
    }

    /// Starts a change to a Node, unless one is in flight. Returns why the last attempt failed, if it did.
    pub fn change_node(
        self: &Arc<Self>,
        key: &ObjectKey,
        byo_machine: &str,
        node: Node,
        change: NodeChange,
    ) -> Option<ConditionUpdate> {
        let mut clusters = self.clusters.lock();
        let cluster = clusters.get_mut(key)?;
        let last_failure = cluster.failed_changes.get(&node.name).cloned();
        let Some(Ok(api)) = cluster.api.clone() else { return last_failure };
        if !cluster.changing.insert(node.name.clone()) {
            return last_failure;
        }
        let (cache, writers) = (self.clone(), cluster.writers.clone());
        let (key, byo_machine) = (key.clone(), key.sibling(byo_machine));
        self.tasks.spawn(async move {
            let permit = writers.acquire().await;
            let written = change::write(&api, &node, change).await;
            drop(permit);
            if let Err(error) = &written {
                let message = format!("Cannot change Node {} in the workload cluster: {}", node.name, describe(error));
                let failure = ConditionUpdate::mark_false(Reason::WorkloadClusterUnreachable, message);
                cache.edit(&key, |cluster| drop(cluster.failed_changes.insert(node.name.clone(), failure)));
                cache.machine_queue.add(byo_machine.clone());
                tokio::time::sleep(WRITE_RETRY).await;
            }
            cache.edit(&key, |cluster| {
                cluster.changing.remove(&node.name);
                cluster.failed_changes.retain(|name, _| written.is_err() || *name != node.name);
            });
            // The watch enqueues the machine sooner, unless it has stalled.
            cache.machine_queue.add_after(byo_machine, Duration::from_secs(1));
        });
        last_failure
    }

    /// Runs for ever.
    pub async fn close_idle_watches(&self) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT / 4).await;
            self.remove_unneeded();
        }
    }

    fn remove_unneeded(&self) {
        let now = Instant::now();
        self.clusters.lock().retain(|_, cluster| cluster.is_needed(now));
    }

    fn edit(&self, key: &ObjectKey, edit: impl FnOnce(&mut WatchedCluster)) {
        self.clusters.lock().get_mut(key).map(edit);
    }

    fn enqueue_subscribers(&self, key: &ObjectKey, cluster: &WatchedCluster, affected: impl Fn(&NodeMatcher) -> bool) {
        for (byo_machine, _) in cluster.subscribers.iter().filter(|(_, matcher)| affected(matcher)) {
            self.machine_queue.add(key.sibling(byo_machine));
        }
    }

    fn node_changed(&self, key: &ObjectKey, name: String, new: Option<Node>) {
        self.edit(key, |cluster| {
            let old = cluster.nodes.remove(&name);
            if old != new {
                self.enqueue_subscribers(key, cluster, |matcher| {
                    old.iter().chain(&new).any(|node| matcher.matches(node) || matcher.resembles(node))
                });
            }
            cluster.nodes.extend(new.map(|node| (name, node)));
        });
    }

    /// Reconnects after each failure. The kubeconfig Secret may have been created or renewed meanwhile, so it is read
    /// again too, ever less often.
    async fn watch(self: Arc<Self>, key: ObjectKey) {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
        let mut read_backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(300));
        let (mut api, mut next_read) = (Err(String::new()), Instant::now());
        loop {
            if next_read <= Instant::now() {
                api =
                    self.connect(&key).await.map(|client| Api::all_with(client, &ApiResource::erase::<v1::Node>(&())));
                next_read = Instant::now() + read_backoff.next_delay();
            }
            let on_success = || [&mut backoff, &mut read_backoff].into_iter().for_each(Backoff::reset);
            let cause = match &api {
                Ok(api) => self.watch_nodes(&key, api.clone(), on_success).await,
                Err(cause) => cause.clone(),
            };
            let message =
                format!("Cannot reach cluster {}: {cause}. The manager needs its control-plane endpoint", key.name);
            let failure = ConditionUpdate::mark_false(Reason::WorkloadClusterUnreachable, message);
            self.edit(&key, |cluster| {
                if !matches!(cluster.api.replace(Err(failure.clone())), Some(Err(before)) if before == failure) {
                    self.enqueue_subscribers(&key, cluster, |_| true);
                }
            });
            self.remove_unneeded();
            backoff.wait().await;
        }
    }

    /// A new connection, for work that may wait for it.
    pub async fn open(&self, key: &ObjectKey) -> Result<WorkloadCluster, String> {
        self.connect(key).await.map(WorkloadCluster)
    }

    async fn connect(&self, key: &ObjectKey) -> Result<Client, String> {
        let name = format!("{}-kubeconfig", key.name);
        let secret = Api::<Secret>::namespaced(self.management.clone(), &key.namespace).get(&name).await;
        let secret = secret.map_err(|error| format!("cannot get Secret {name}: {}", describe(&error)))?;
        let value = secret.data.unwrap_or_default().remove("value").unwrap_or_default();
        let config = kubeconfig::untrusted_config(&value.0);
        let config = config.map_err(|error| format!("Secret {name} is unusable: {error}"))?;
        client::connect(config).map_err(|error| describe(&error))
    }

    /// Returns why the watch failed.
    async fn watch_nodes(&self, key: &ObjectKey, api: Api<NodeObject>, mut on_success: impl FnMut()) -> String {
        // A short watch notices sooner that the endpoint has moved to another host.
        let mut events = client::watch(api.clone(), watcher::Config::default().page_size(100).timeout(30));
        let mut listed = BTreeMap::new();
        loop {
            match events.next().await {
                None => return "the watch ended".into(),
                Some(Err(error)) => return describe(&error),
                Some(Ok(Event::Init)) => listed.clear(),
                Some(Ok(Event::InitApply(node))) => drop(listed.insert(node.name().to_owned(), Node::from(node))),
                Some(Ok(Event::InitDone)) => self.edit(key, |cluster| {
                    on_success();
                    (cluster.api, cluster.nodes) = (Some(Ok(api.clone())), std::mem::take(&mut listed));
                    self.enqueue_subscribers(key, cluster, |_| true);
                }),
                Some(Ok(Event::Apply(node))) => self.node_changed(key, node.name().into(), Some(node.into())),
                Some(Ok(Event::Delete(node))) => self.node_changed(key, node.name().into(), None),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_watch_outlasts_its_machines_only_for_a_while_and_only_if_it_works() {
        client::install_crypto();
        let client = client::connect(kube::Config::new("http://127.0.0.1:1".parse().unwrap())).unwrap();
        let mut cluster = WatchedCluster::new(tokio::spawn(async {}).abort_handle());
        let needed = |cluster: &WatchedCluster| {
            [IDLE_TIMEOUT / 2, IDLE_TIMEOUT].map(|later| cluster.is_needed(cluster.last_unsubscribed + later))
        };
        assert_eq!(needed(&cluster), [false, false]);
        cluster.api = Some(Ok(Api::all_with(client, &ApiResource::erase::<v1::Node>(&()))));
        assert_eq!(needed(&cluster), [true, false]);
        cluster.api = Some(Err(ConditionUpdate::mark_false(Reason::WorkloadClusterUnreachable, "")));
        assert_eq!(needed(&cluster), [false, false]);
        cluster.subscribers.insert("m".into(), NodeMatcher::of(&Default::default()));
        assert_eq!(needed(&cluster), [true, true]);
    }
}
