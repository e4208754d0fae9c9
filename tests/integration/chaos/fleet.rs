//! The hosts and clusters of a run, the faults that befall them, and the operator who clears up after a restore.

use std::time::Duration;

use anyhow::{Result, ensure};
use byoh::api::names::{DISRUPTED, MAINTENANCE};
use byoh_lab::{Controller, Management, api, apply, eventually, eventually_within};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::watcher::Watcher;
use crate::accidents::restores::{replace_byo_machine, roll_back_state};
use crate::fleet::{PRE_REBOOT, install};
use crate::proxy::Proxy;
use crate::support::{CORE, Member, OURS, Site, condition, text};

pub const CLUSTERS: [&str; 2] = ["a", "b"];
/// A step that failed often is retried after as much as five minutes.
const SETTLING: Duration = Duration::from_secs(900);

pub struct Fleet<'a> {
    pub site: Site<'a>,
    pub workload: &'a Management,
    pub hosts: Vec<Member>,
    pub managers: [&'a Controller; 2],
    pub manager_flag: String,
    pub proxy: Proxy,
    pub watcher: Watcher,
    pub random: fastrand::Rng,
    pub cut_off: Vec<usize>,
    pub sizes: [usize; 2],
}

impl Fleet<'_> {
    pub async fn add_cluster(&self, name: &str) -> Result<()> {
        let site = &self.site;
        site.add_cluster(name, &self.workload.kubeconfig_for("workload", Some("system:masters"))?).await?;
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

    pub async fn scale(&mut self, cluster: usize, size: usize) -> Result<()> {
        let deployments = api(&self.site.management.client(), CORE, "MachineDeployment", Some(&self.site.namespace));
        let patch = kube::api::Patch::Merge(json!({"spec": {"replicas": size}}));
        self.sizes[cluster] = size;
        let scale = async || Ok(deployments.patch(CLUSTERS[cluster], &Default::default(), &patch).await?);
        eventually("the cluster is scaled", scale).await.map(drop)
    }

    /// Returns the kind of fault.
    pub async fn fault(&mut self) -> Result<&'static str> {
        let index = self.random.usize(..self.hosts.len());
        let host = &self.hosts[index];
        Ok(match self.random.u8(..100) {
            kind @ ..28 => {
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
            28..40 => {
                let manager = self.managers[index % 2];
                manager.start(&[&self.manager_flag]).await?;
                "managers killed"
            }
            40..55 => {
                host.set_connected(false)?;
                self.cut_off.push(index);
                if self.cut_off.len() > self.hosts.len() / 5 {
                    self.hosts[self.cut_off.remove(0)].set_connected(true)?;
                }
                "hosts partitioned"
            }
            55..60 => {
                self.proxy.set_round_trip(Duration::from_millis([0, 0, 20, 100][self.random.usize(..4)]));
                "delays changed"
            }
            60..65 => {
                self.proxy.silence_a_connection();
                "connections silenced"
            }
            65..73 if self.replace_machine_of(host).await? => "ByoMachines replaced",
            73..83 if self.roll_back(host).await? => "state directories rolled back",
            83..91 => self.start_a_job(index).await?,
            _ => {
                self.proxy.drop_a_reply().await;
                "replies dropped"
            }
        })
    }

    /// A reboot gets as far as the host's hook, which refuses it. Every other job takes the place of an earlier one.
    async fn start_a_job(&mut self, index: usize) -> Result<&'static str> {
        let (name, host) = (format!("job-{}", self.random.u8(..4)), &self.hosts[index]);
        let (kind, mut spec) = if self.random.bool() {
            install(host, PRE_REBOOT, "sleep 1; exit 1").await?;
            ("reboots begun", json!({"action": "Reboot"}))
        } else {
            let digest = install(host, "/srv/agent", r#"exec byoh-hostagent "$@""#).await?;
            let agent = json!({"url": "/srv/agent", "sha256": {"amd64": digest, "arm64": digest}, "trialSeconds": 10});
            ("agent upgrades begun", json!({"action": "UpgradeAgent", "agent": agent}))
        };
        (spec["hosts"], spec["timeoutSeconds"]) = (json!([host.name]), json!(30));
        eventually("the job is made", async || {
            // There may be none.
            let _ = self.site.delete("ByoMaintenance", &name).await;
            self.site.apply("ByoMaintenance", &name, json!({"spec": spec})).await
        })
        .await
        .map(|()| kind)
    }

    /// Returns whether the host has a machine.
    async fn replace_machine_of(&self, host: &Member) -> Result<bool> {
        let claim = self.site.get("ByoHost", &host.name).await?["spec"]["claim"].take();
        let name = text(&claim["byoMachine"]);
        let is_live = |it: &Value| it["metadata"]["name"] == name && it["metadata"]["deletionTimestamp"].is_null();
        Ok(self.all("ByoMachine").await?.iter().any(is_live) && replace_byo_machine(&self.site, name).await?)
    }

    /// Returns whether the host is a node, and has a copy of its state directory from a reset before that.
    async fn roll_back(&self, host: &Member) -> Result<bool> {
        host.agent().kill_with_children().await?;
        let can_roll_back = host.exists("/lab/node-of").await? && host.exists("/lab/state").await?;
        if can_roll_back {
            roll_back_state(host).await?;
            host.write("/lab/rolled-back", "").await?;
        }
        host.start_again().await.map(|()| can_roll_back)
    }

    /// Every host is reachable meanwhile. Nothing could tell that one which is not has become a waiting machine's node.
    pub async fn restore_etcd(&mut self) -> Result<()> {
        self.cut_off.drain(..).try_for_each(|index| self.hosts[index].set_connected(true))?;
        self.watcher.pause();
        self.site.management.restore_etcd().await?;
        self.watcher.resume_after_restore(&self.site)?;
        try_join_all(self.hosts.iter().map(|host| self.site.two_heartbeats(&host.name))).await?;
        self.clear_up().await
    }

    /// Follows the conditions' advice: deletes the Machines whose deletion a restore has taken back, and releases the
    /// Orphaned hosts whose Machines are gone.
    async fn clear_up(&self) -> Result<()> {
        let (hosts, machines) = (self.all("ByoHost").await?, self.all("Machine").await?);
        let names: Vec<_> = machines.iter().map(|machine| text(&machine["metadata"]["name"])).collect();
        for name in names.iter().filter(|name| self.watcher.was_deleted_before_a_restore(name)) {
            // The next round tries again.
            let _ = self.site.delete("Machine", name).await;
        }
        for host in hosts.iter().filter(|host| host["status"]["phase"] == "Orphaned") {
            let claims = [&host["spec"]["claim"], &host["status"]["agent"]["carries"]];
            if !claims.iter().any(|claim| names.contains(&text(&claim["machine"]))) {
                let release = ["host", "release", text(&host["metadata"]["name"]), "--yes", "--timeout=1s", "-n"];
                self.site.management.byohctl(&release).args([&self.site.namespace]).await?;
            }
        }
        Ok(())
    }

    async fn all(&self, kind: &str) -> Result<Vec<Value>> {
        let list = async || Ok(self.site.api(kind).list(&Default::default()).await?);
        Ok(eventually("the API server answers", list).await?.into_iter().map(|it| json!(it)).collect())
    }

    /// Waits until each machine runs on a host of its own, and every other host is Available.
    pub async fn settle(&self) -> Result<()> {
        let (site, wanted) = (&self.site, self.sizes.iter().sum::<usize>());
        eventually_within(SETTLING, "the fleet has settled", async || {
            self.clear_up().await?;
            let (hosts, machines) = (self.all("ByoHost").await?, self.all("ByoMachine").await?);
            for host in &hosts {
                let (ready, claim) = (condition(host, "Ready"), &host["spec"]["claim"]);
                let holds = |machine: &&Value| {
                    machine["spec"]["pick"] == json!({"host": host["metadata"]["name"], "claimID": claim["id"]})
                        && condition(machine, "BYOHostReady")["status"] == "True"
                        && machine["metadata"]["deletionTimestamp"].is_null()
                };
                ensure!(host["metadata"]["annotations"][MAINTENANCE].is_null(), "{} is locked", host["metadata"]);
                let is_right = claim.is_null() || machines.iter().filter(holds).count() == 1;
                ensure!(ready["status"] == "True" && is_right, "{}: {ready} {claim}", host["metadata"]["name"]);
            }
            for machine in self.all("Machine").await? {
                ensure!(machine["metadata"]["annotations"][DISRUPTED].is_null(), "{} is marked", machine["metadata"]);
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
