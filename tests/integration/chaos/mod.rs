//! Clusters that scale up and down under a seeded series of faults. `make chaos` runs it at length.
//!
//! The seed fixes the faults and their order. How they interleave with the controllers is up to the machine.

mod proxy;
pub mod watcher;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{Controller, Hook, Management, Options, api, apply, eventually_within};
use futures::future::try_join_all;
use kube::api::ListParams;
use serde_json::{Value, json};

use self::proxy::Proxy;
use self::watcher::Watcher;
use crate::support::{CORE, JOIN, Member, OURS, SKIP, Site, cloud_config, condition};

tests![the_promises_hold_under_faults];

const CLUSTERS: [&str; 2] = ["a", "b"];
/// A step that failed often is retried after as much as five minutes.
const SETTLING: Duration = Duration::from_secs(900);
/// Notes whose node the host has become, once kubeadm has succeeded.
const NOTE_NODE: &str =
    "grep '\"machine\"' /var/lib/byoh/journal.json | cut -d'\"' -f4 | tee /lab/node-of >>/lab/nodes";
const NOTE_WIPE: &str = "[ ! -e /lab/node-of ] || { cat /lab/node-of >>/lab/wipes; rm /lab/node-of; }";
/// No node controller notices that the Node of an interrupted join is dead, which lets the real kubeadm join again.
const DROP_DEAD_NODE: &str = r#"node() { /opt/lab/kubectl --kubeconfig /lab/workload.kubeconfig "$1" --raw "/api/v1/nodes/$HOSTNAME"; }
    if found=$(node get 2>/dev/null) && [[ $found != *providerID* ]]; then node delete >/dev/null; fi"#;

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} must be a number")))
}

struct Fleet<'a> {
    site: Site<'a>,
    hosts: Vec<Member>,
    managers: [&'a Controller; 2],
    manager_flag: String,
    proxy: Proxy,
    random: fastrand::Rng,
    cut_off: Vec<usize>,
    sizes: [usize; 2],
}

impl Fleet<'_> {
    async fn add_cluster(&self, name: &str) -> Result<()> {
        let site = &self.site;
        site.add_cluster(name, &site.management.kubeconfig_for("workload", Some("system:masters"))?).await?;
        site.apply("ByoMachineTemplate", name, json!({"spec": {"template": {"spec": {}}}})).await?;
        let template = json!({"spec": {
            "clusterName": name,
            "version": "v1.34.3+lab",
            "bootstrap": {"dataSecretName": "data"},
            "infrastructureRef": {"apiVersion": OURS, "kind": "ByoMachineTemplate", "name": name},
        }});
        let spec = json!({"clusterName": name, "replicas": 0, "selector": {}, "template": template});
        let metadata = json!({"name": name, "namespace": site.namespace});
        let deployment = json!({"apiVersion": CORE, "kind": "MachineDeployment", "metadata": metadata, "spec": spec});
        apply(&site.management.client(), deployment).await.map(drop)
    }

    async fn scale(&mut self, cluster: usize, size: usize) -> Result<()> {
        let deployments = api(&self.site.management.client(), CORE, "MachineDeployment", Some(&self.site.namespace));
        let patch = kube::api::Patch::Merge(json!({"spec": {"replicas": size}}));
        self.sizes[cluster] = size;
        let scale = async || Ok(deployments.patch(CLUSTERS[cluster], &Default::default(), &patch).await?);
        byoh_lab::eventually("the cluster is scaled", scale).await.map(drop)
    }

    /// Returns the kind of fault.
    async fn fault(&mut self, with_outage: bool) -> Result<&'static str> {
        let index = self.random.usize(..self.hosts.len());
        let host = &self.hosts[index];
        Ok(match self.random.u8(..100) {
            _ if with_outage => {
                self.site.management.restart_api_server(async {}).await?;
                "API server restarts"
            }
            kind @ ..35 => {
                let agent = host.agent();
                // By itself, or with what it started, as systemd would.
                if kind % 2 == 0 {
                    agent.kill().await?
                } else {
                    agent.kill_with_children().await?
                }
                host.start_again().await?;
                "agents killed"
            }
            35..50 => {
                let manager = self.managers[index % 2];
                manager.start(&[&self.manager_flag]).await?;
                "managers killed"
            }
            50..70 => {
                host.set_connected(false)?;
                self.cut_off.push(index);
                if self.cut_off.len() > self.hosts.len() / 5 {
                    self.hosts[self.cut_off.remove(0)].set_connected(true)?;
                }
                "hosts partitioned"
            }
            _ => {
                self.proxy.drop_a_reply().await;
                "replies dropped"
            }
        })
    }

    /// Waits until each machine runs on a host of its own, and every other host is Available.
    async fn settle(&self) -> Result<()> {
        let (site, wanted) = (&self.site, self.sizes.iter().sum::<usize>());
        eventually_within(SETTLING, "the fleet has settled", async || {
            let all = async |kind| {
                anyhow::Ok(site.api(kind).list(&ListParams::default()).await?.into_iter().map(|it| json!(it)))
            };
            let (hosts, machines): (Vec<_>, Vec<_>) =
                (all("ByoHost").await?.collect(), all("ByoMachine").await?.collect());
            for host in &hosts {
                let (ready, claim) = (condition(host, "Ready"), &host["spec"]["claim"]);
                let holds = |machine: &&Value| {
                    machine["spec"]["pick"] == json!({"host": host["metadata"]["name"], "claimID": claim["id"]})
                        && condition(machine, "BYOHostReady")["status"] == "True"
                        && machine["metadata"]["deletionTimestamp"].is_null()
                };
                let is_right = claim.is_null() || machines.iter().filter(holds).count() == 1;
                ensure!(ready["status"] == "True" && is_right, "{}: {ready} {claim}", host["metadata"]["name"]);
            }
            let claimed = hosts.iter().filter(|host| host["spec"]["claim"].is_object()).count();
            ensure!(claimed == wanted && machines.len() == wanted, "{claimed} claims, {} machines", machines.len());
            Ok(())
        })
        .await?;
        for host in &self.hosts {
            let is_claimed = site.get("ByoHost", &host.name).await?["spec"]["claim"].is_object();
            ensure!(host.is_node().await? == is_claimed, "the disk of {} disagrees with its ByoHost", host.name);
        }
        Ok(())
    }
}

async fn the_promises_hold_under_faults() -> Result<()> {
    let (faults, seed) = (setting("BYOH_CHAOS_FAULTS", 30)?, setting("BYOH_CHAOS_SEED", 1)?);
    let hosts = usize::try_from(setting("BYOH_CHAOS_HOSTS", 5)?)?;
    // Both managers lead, which no promise may mind.
    let manager_args =
        ["--leader-elect=false", "--host-offline-after=15s", "--release-timeout=20s"].map(Into::into).into();
    let management = Management::start(Options { manager_args, ..Options::default() }).await?;
    let proxy = Proxy::start(management.address()).await?;
    let manager_flag = format!("--kubeconfig={}", proxy.kubeconfig_for(management.manager())?.display());
    management.manager().start(&[&manager_flag]).await?;
    let rival = management.add_manager(&[&manager_flag]).await?;
    let mut site = Site::empty(&management, "chaos").await?;
    site.token = proxy.reroute(&site.token)?;
    site.apply("Secret", "data", json!({"stringData": {"value": cloud_config(&[JOIN, NOTE_NODE])}})).await?;
    let hosts = try_join_all((0..hosts).map(|_| site.host(&[SKIP]))).await?;
    for host in &hosts {
        host.set_hook(Hook::Before, "reset", NOTE_WIPE)?;
        host.set_hook(Hook::Before, "join", DROP_DEAD_NODE)?;
        host.run("touch /lab/nodes /lab/wipes").ok().await?;
    }

    let watcher = Watcher::start(&site);
    let (managers, random) = ([management.manager(), &rival], fastrand::Rng::with_seed(seed));
    let mut fleet = Fleet { site, hosts, managers, manager_flag, proxy, random, cut_off: Vec::new(), sizes: [0; 2] };
    try_join_all(CLUSTERS.map(|name| fleet.add_cluster(name))).await?;
    let (began, mut diagnosis) = (Instant::now(), std::collections::BTreeMap::<_, u64>::new());
    let most = fleet.hosts.len() / 2;
    for count in 0..faults {
        if count % 8 == 0 {
            let size = if count < 16 { most } else { fleet.random.usize(..=most) };
            fleet.scale((count / 8 % 2).try_into()?, size).await?;
        }
        let kind = fleet.fault(count % 100 == 20).await.with_context(|| format!("fault {count} of seed {seed}"))?;
        *diagnosis.entry(kind).or_default() += 1;
        watcher.check()?;
        if count % 10 == 0 {
            watcher.check_disks(&fleet.hosts).await?;
        }
        // The pace of the faults; nothing is awaited.
        tokio::time::sleep(Duration::from_millis(fleet.random.u64(..600))).await;
    }
    fleet.hosts.iter().try_for_each(|host| host.set_connected(true))?;
    fleet.settle().await?;
    watcher.check_disks(&fleet.hosts).await?;
    for cluster in 0..CLUSTERS.len() {
        fleet.scale(cluster, 0).await?;
    }
    fleet.settle().await?;
    let nodes = watcher.check_disks(&fleet.hosts).await?;
    let claims = watcher.check()?;
    eprintln!(
        "seed {seed}: {diagnosis:?} in {} s; {claims} claims, {nodes} nodes made and reset",
        began.elapsed().as_secs()
    );
    ensure!(nodes > 0, "no machine got as far as a node");
    Ok(())
}
