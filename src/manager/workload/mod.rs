//! The Nodes of workload clusters, watched for as long as a machine needs them, and a little longer.
//!
//! Every request to a workload cluster runs in a task of its own, so one that is unreachable holds up no reconciler.

mod node;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{self, Secret};
use kube::{
    Api,
    api::{DeleteParams, Patch, Preconditions},
    core::ApiResource,
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::Semaphore, task::AbortHandle, time::Instant};

use self::node::NodeObject;
pub use self::node::{HostSigns, Node};
use super::{context::Context, queue::Key, writes::params};
use crate::{
    api::{Object, condition::Verdict, names, reason::Reason},
    client::{self, Backoff, Diagnose, describe, kubeconfig},
};

const WRITES_AT_ONCE: usize = 4;
const WRITE_RETRY: Duration = Duration::from_secs(5);
/// In a rollout the next machine comes soon, and its claim would wait for a new connection and a list of all Nodes.
const LINGER: Duration = Duration::from_secs(60);

pub enum Sight {
    Connecting,
    Unreachable(Verdict),
    Nodes(Vec<Node>),
}

pub enum Change {
    /// One write, so that the labels are there when Cluster API lets pods onto the Node.
    Link {
        provider_id: String,
        labels: BTreeMap<String, String>,
    },
    Delete,
}

#[derive(Default)]
pub struct Workloads(Mutex<HashMap<Key, Workload>>);

struct Workload {
    /// `None` until the first attempt to connect has ended.
    api: Option<Result<Api<NodeObject>, Verdict>>,
    nodes: BTreeMap<String, Node>,
    /// The machines that are looking, by name.
    machines: HashMap<Box<str>, HostSigns>,
    /// When one last stopped looking.
    left: Instant,
    changing: HashSet<String>,
    failed_changes: HashMap<String, Verdict>,
    writers: Arc<Semaphore>,
    watch: AbortHandle,
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.watch.abort();
    }
}

/// The Nodes that match a machine's host. The machine is woken when the answer changes, until it stops looking.
pub fn look(ctx: &Arc<Context>, cluster: &Key, machine: &str, signs: HostSigns) -> Sight {
    let mut workloads = ctx.workloads.0.lock();
    let workload = workloads
        .entry(cluster.clone())
        .or_insert_with(|| Workload::new(ctx.spawn(follow(ctx.clone(), cluster.clone()))));
    let sight = match &workload.api {
        None => Sight::Connecting,
        Some(Err(verdict)) => Sight::Unreachable(verdict.clone()),
        Some(Ok(_)) => Sight::Nodes(workload.nodes.values().filter(|node| signs.matches(node)).cloned().collect()),
    };
    workload.machines.insert(machine.into(), signs);
    sight
}

/// A Node that would be taken for the host of a machine that is looking, but for a providerID that names another host.
pub fn node_with_another_hosts_id(ctx: &Context, cluster: &Key, machine: &str) -> Option<Node> {
    let workloads = ctx.workloads.0.lock();
    let workload = workloads.get(cluster)?;
    let signs = workload.machines.get(machine)?;
    workload.nodes.values().find(|node| signs.resembles(node) && !signs.matches(node)).cloned()
}

pub fn stop_looking(ctx: &Context, machine: &Key) {
    let now = Instant::now();
    ctx.workloads.0.lock().retain(|cluster, workload| {
        if cluster.namespace == machine.namespace && workload.machines.remove(&machine.name).is_some() {
            workload.left = now;
        }
        workload.is_wanted(now)
    });
}

/// A new cluster of the same name must not be answered from the old one's Nodes.
pub fn cluster_is_gone(ctx: &Context, cluster: &Key) {
    if let Some(workload) = ctx.workloads.0.lock().remove(cluster) {
        workload.wake(ctx, cluster, |_| true);
    }
}

pub async fn end_idle_watches(ctx: Arc<Context>) {
    loop {
        tokio::time::sleep(LINGER / 4).await;
        drop_unwanted(&ctx);
    }
}

fn drop_unwanted(ctx: &Context) {
    let now = Instant::now();
    ctx.workloads.0.lock().retain(|_, workload| workload.is_wanted(now));
}

/// Starts a change to a Node, unless one is under way. Returns why the last attempt failed, if it did.
pub fn change(ctx: &Arc<Context>, cluster: &Key, machine: &str, node: &Node, change: Change) -> Option<Verdict> {
    let mut workloads = ctx.workloads.0.lock();
    let workload = workloads.get_mut(cluster)?;
    let last_failure = workload.failed_changes.get(&node.name).cloned();
    let Some(Ok(api)) = workload.api.clone().filter(|api| api.is_ok() && workload.changing.insert(node.name.clone()))
    else {
        return last_failure;
    };
    let (ctx, cluster, machine, node) = (ctx.clone(), cluster.clone(), cluster.beside(machine), node.clone());
    let writers = workload.writers.clone();
    ctx.clone().spawn(async move {
        let permit = writers.acquire().await;
        let written = write(&api, &node, change).await;
        drop(permit);
        if let Err(error) = &written {
            let message = format!("Cannot change Node {} in the workload cluster: {}", node.name, describe(error));
            edit(&ctx, &cluster, |workload| {
                workload
                    .failed_changes
                    .insert(node.name.clone(), Verdict::no(Reason::WorkloadClusterUnreachable, message));
            });
            ctx.queues.machines.add(machine.clone());
            tokio::time::sleep(WRITE_RETRY).await;
        }
        edit(&ctx, &cluster, |workload| {
            workload.changing.remove(&node.name);
            workload.failed_changes.retain(|name, _| written.is_err() || *name != node.name);
        });
        // The watch wakes the machine sooner, unless it has stalled.
        ctx.queues.machines.add_after(machine, Duration::from_secs(1));
    });
    last_failure
}

/// Both changes name the UID, so that they never hit a new Node of the same name.
async fn write(api: &Api<NodeObject>, node: &Node, change: Change) -> kube::Result<()> {
    let written = match change {
        Change::Link { provider_id, labels } => {
            let mut patch = json!({"metadata": {"uid": node.uid}, "spec": {"providerID": provider_id}});
            if labels != node.host_labels {
                let keys = node.host_labels.keys().chain(labels.keys());
                patch["metadata"]["labels"] = keys.map(|key| (key, json!(labels.get(key)))).collect();
                patch["metadata"]["annotations"] = json!({names::HOST_LABELS: json!(labels).to_string()});
            }
            api.patch(&node.name, &params(), &Patch::Merge(patch)).await.map(drop)
        }
        Change::Delete => {
            let params =
                DeleteParams::default().preconditions(Preconditions { uid: node.uid.clone(), resource_version: None });
            api.delete(&node.name, &params).await.map(drop)
        }
    };
    written.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
}

fn edit(ctx: &Context, cluster: &Key, edit: impl FnOnce(&mut Workload)) {
    ctx.workloads.0.lock().get_mut(cluster).map(edit);
}

impl Workload {
    fn new(watch: AbortHandle) -> Self {
        Self {
            api: None,
            nodes: BTreeMap::new(),
            machines: HashMap::new(),
            left: Instant::now(),
            changing: HashSet::new(),
            failed_changes: HashMap::new(),
            writers: Arc::new(Semaphore::new(WRITES_AT_ONCE)),
            watch,
        }
    }

    fn is_wanted(&self, now: Instant) -> bool {
        !self.machines.is_empty() || (matches!(self.api, Some(Ok(_))) && now < self.left + LINGER)
    }

    fn wake(&self, ctx: &Context, cluster: &Key, concerned: impl Fn(&HostSigns) -> bool) {
        for (machine, _) in self.machines.iter().filter(|(_, signs)| concerned(signs)) {
            ctx.queues.machines.add(cluster.beside(machine));
        }
    }

    fn node_changed(&mut self, ctx: &Context, cluster: &Key, name: &str, new: Option<Node>) {
        let old = self.nodes.remove(name);
        if old != new {
            self.wake(ctx, cluster, |signs| {
                old.iter().chain(&new).any(|node| signs.matches(node) || signs.resembles(node))
            });
        }
        self.nodes.extend(new.map(|node| (name.into(), node)));
    }
}

/// Connects anew after each failure, since the kubeconfig may have been written or renewed meanwhile.
async fn follow(ctx: Arc<Context>, cluster: Key) {
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
    loop {
        let fault = match connect(&ctx, &cluster).await {
            Ok(api) => watch_nodes(&ctx, &cluster, api, &mut backoff).await,
            Err(fault) => fault,
        };
        let message =
            format!("Cannot reach cluster {}: {fault}. The manager needs its control-plane endpoint", cluster.name);
        let verdict = Verdict::no(Reason::WorkloadClusterUnreachable, message);
        edit(&ctx, &cluster, |workload| {
            if !matches!(workload.api.replace(Err(verdict.clone())), Some(Err(before)) if before == verdict) {
                workload.wake(&ctx, &cluster, |_| true);
            }
        });
        drop_unwanted(&ctx);
        backoff.wait().await;
    }
}

async fn connect(ctx: &Context, cluster: &Key) -> Result<Api<NodeObject>, String> {
    let name = format!("{}-kubeconfig", cluster.name);
    let secret = ctx.api::<Secret>(&cluster.namespace).get(&name).await.map_err(|error| describe(&error))?;
    let value = secret.data.unwrap_or_default().remove("value").unwrap_or_default();
    let config =
        kubeconfig::untrusted_config(&value.0).await.map_err(|error| format!("Secret {name} is unusable: {error}"))?;
    let client = client::connect(config).map_err(|error| describe(&error))?;
    Ok(Api::all_with(client, &ApiResource::erase::<v1::Node>(&())))
}

/// Returns why the watch failed.
async fn watch_nodes(ctx: &Context, cluster: &Key, api: Api<NodeObject>, backoff: &mut Backoff) -> String {
    // A short watch notices sooner that the endpoint has moved to another host.
    let mut events = client::watch(api.clone(), watcher::Config::default().page_size(100).timeout(30));
    let mut listed = BTreeMap::new();
    loop {
        match events.next().await {
            None => return "the watch ended".into(),
            Some(Err(error)) => return describe(&error),
            Some(Ok(Event::Init)) => listed.clear(),
            Some(Ok(Event::InitApply(node))) => drop(listed.insert(node.name().to_owned(), Node::from(node))),
            Some(Ok(Event::InitDone)) => edit(ctx, cluster, |workload| {
                backoff.reset();
                (workload.api, workload.nodes) = (Some(Ok(api.clone())), std::mem::take(&mut listed));
                workload.wake(ctx, cluster, |_| true);
            }),
            Some(Ok(Event::Apply(node))) => {
                let name = node.name().to_owned();
                edit(ctx, cluster, |workload| workload.node_changed(ctx, cluster, &name, Some(node.into())));
            }
            Some(Ok(Event::Delete(node))) => {
                edit(ctx, cluster, |workload| workload.node_changed(ctx, cluster, node.name(), None))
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
        let mut workload = Workload::new(tokio::spawn(async {}).abort_handle());
        let wanted = |workload: &Workload| [LINGER / 2, LINGER].map(|later| workload.is_wanted(workload.left + later));
        assert_eq!(wanted(&workload), [false, false]);
        workload.api = Some(Ok(Api::all_with(client, &ApiResource::erase::<v1::Node>(&()))));
        assert_eq!(wanted(&workload), [true, false]);
        workload.api = Some(Err(Verdict::no(Reason::WorkloadClusterUnreachable, "")));
        assert_eq!(wanted(&workload), [false, false]);
        workload.machines.insert("m".into(), HostSigns::of(&Default::default()));
        assert_eq!(wanted(&workload), [true, true]);
    }
}
