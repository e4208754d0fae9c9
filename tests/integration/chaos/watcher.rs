//! Holds every version of every ByoHost, the Nodes and the hosts' disks to promises 1, 2 and 3.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use byoh_lab::Management;
use futures::StreamExt;
use kube::api::{Api, DynamicObject};
use kube::runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::support::{Member, Site, text};

tests![the_watcher_notices_each_breach];

#[derive(Default)]
struct History {
    /// Each host's present claim.
    claims: HashMap<String, Value>,
    /// The one host that each ByoMachine has ever had a claim on.
    host_of: HashMap<String, String>,
    claim_ids: HashSet<String>,
    breaches: Vec<String>,
}

impl History {
    fn see_host(&mut self, host: &Value, is_continuous: bool) {
        let (name, claim) = (text(&host["metadata"]["name"]), &host["spec"]["claim"]);
        let before = self.claims.insert(name.into(), claim.clone()).unwrap_or_default();
        // A new list may have skipped the release.
        let was_released = before["release"].is_object() && host["status"]["agent"]["released"] == before["id"];
        if before.is_object() && before["id"] != claim["id"] && is_continuous && !(claim.is_null() && was_released) {
            self.breaches.push(format!("{name} went from {before} to {claim} with no confirmed release"));
        }
        if claim.is_object() && claim["release"].is_null() {
            self.claim_ids.insert(text(&claim["id"]).into());
            let first = self.host_of.entry(text(&claim["byoMachine"]).into()).or_insert(name.into());
            if first != name {
                self.breaches.push(format!("{} got both {first} and {name}", claim["byoMachine"]));
            }
        }
    }
}

pub struct Watcher {
    history: Arc<Mutex<History>>,
    machines: Api<DynamicObject>,
    nodes: Api<DynamicObject>,
    /// Their nodes may have been wiped, although they exist again.
    deleted_before_a_restore: HashSet<String>,
    watch: JoinSet<()>,
}

impl Watcher {
    pub fn start(site: &Site, workload: &Management) -> Self {
        let mut watcher = Self {
            history: Arc::default(),
            machines: site.api("Machine"),
            nodes: site.api_as(&workload.client(), "Node"),
            deleted_before_a_restore: HashSet::new(),
            watch: JoinSet::new(),
        };
        watcher.watch_hosts(site);
        watcher
    }

    fn watch_hosts(&mut self, site: &Site) {
        let (seen, events) =
            (self.history.clone(), watcher(site.api("ByoHost"), watcher::Config::default()).default_backoff());
        self.watch.spawn(events.for_each(move |event| {
            match event {
                Ok(watcher::Event::Apply(host)) => seen.lock().see_host(&json!(host), true),
                Ok(watcher::Event::InitApply(host)) => seen.lock().see_host(&json!(host), false),
                _ => {}
            }
            async {}
        }));
    }

    pub fn pause(&mut self) {
        self.watch.abort_all();
    }

    /// A claim that no agent has taken up may be lost, and be made again on another host.
    pub fn resume_after_restore(&mut self, site: &Site) -> Result<()> {
        let mut writes = site.management.writes()?;
        writes.retain(|write| write.verb == "delete" && write.resource == "machines");
        self.deleted_before_a_restore = writes.into_iter().map(|write| write.name).collect();
        self.history.lock().host_of.clear();
        self.watch_hosts(site);
        Ok(())
    }

    pub fn was_deleted_before_a_restore(&self, machine: &str) -> bool {
        self.deleted_before_a_restore.contains(machine)
    }

    /// Returns how many claims there were.
    pub fn check(&self) -> Result<usize> {
        let history = self.history.lock();
        ensure!(history.breaches.is_empty(), "{:#?}", history.breaches);
        Ok(history.claim_ids.len())
    }

    /// No machine was a node on two hosts, no node has lost its Node, and none was wiped whose Machine lives. Returns
    /// the wipes.
    pub async fn check_disks(&self, hosts: &[Member]) -> Result<usize> {
        let (mut host_of, mut wiped) = (HashMap::new(), HashSet::new());
        for host in hosts {
            let node_of = async || host.run("cat /lab/node-of || true").ok().await;
            let before = node_of().await?;
            let has_lost_node = !before.is_empty() && self.nodes.get_opt(&host.name).await?.is_none();
            ensure!(!has_lost_node || node_of().await? != before, "the Node of {} was deleted", host.name);
            let notes = host.run("cat /lab/nodes; echo ---; cat /lab/wipes").ok().await?;
            let (nodes, wipes) = notes.split_once("---\n").unwrap_or_default();
            for machine in nodes.lines() {
                let first = *host_of.entry(machine.to_owned()).or_insert(&host.name);
                ensure!(*first == host.name, "{machine} was a node on {first} and on {}", host.name);
            }
            wiped.extend(wipes.lines().map(str::to_owned));
        }
        // Read after the disks, and a deletion is never taken back.
        let machines = byoh_lab::eventually("the API server answers", async || {
            Ok(self.machines.list(&Default::default()).await?)
        });
        for machine in machines.await? {
            let name = machine.metadata.name.unwrap_or_default();
            ensure!(
                machine.metadata.deletion_timestamp.is_some()
                    || self.was_deleted_before_a_restore(&name)
                    || !wiped.contains(&name),
                "the node of {name} was wiped"
            );
        }
        Ok(wiped.len())
    }
}

async fn the_watcher_notices_each_breach() -> Result<()> {
    let host = |name: &str, claim: Value| json!({"metadata": {"name": name}, "spec": {"claim": claim}});
    let claim = |id: &str, machine: &str| json!({"id": id, "byoMachine": machine});
    let second_host = host("other", claim("2", "m"));
    for next in [second_host, host("h", claim("2", "other")), host("h", Value::Null)] {
        let mut history = History::default();
        history.see_host(&host("h", claim("1", "m")), true);
        ensure!(history.breaches.is_empty());
        history.see_host(&next, true);
        ensure!(history.breaches.len() == 1, "{next}");
    }
    Ok(())
}
