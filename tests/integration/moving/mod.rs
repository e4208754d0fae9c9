//! Moves between two real management clusters. Nodes stay in the first, which doubles as the workload cluster.

mod chosen;
mod e2e;
mod go_agents;
mod handover;
mod interrupted;
mod managed;
mod partial;
mod restore;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use byoh_lab::{BOOTSTRAP_KUBECONFIG, Management, Run, apply, eventually};
use kube::ResourceExt;
use kube::api::ListParams;
use libtest_mimic::Trial;
use serde_json::{Value, json};

use crate::support::{JOIN, Member, SKIP, Site, cloud_config, condition};

const KINDS: [&str; 7] =
    ["Cluster", "Machine", "ByoCluster", "ByoMachine", "ByoHost", "K8sInstallerConfigTemplate", "Secret"];

pub fn tests() -> Vec<Trial> {
    let modules = [
        chosen::tests,
        e2e::tests,
        go_agents::tests,
        handover::tests,
        interrupted::tests,
        managed::tests,
        partial::tests,
        restore::tests,
    ];
    modules.iter().flat_map(|module| module()).collect()
}

/// One namespace in two management clusters.
struct Pair {
    source: Site<'static>,
    target: Site<'static>,
}

impl Pair {
    async fn new(prefix: &str) -> Result<Self> {
        Self::between(futures::try_join!(crate::shared(), crate::second())?, prefix).await
    }

    async fn between((first, management): (&'static Management, &'static Management), prefix: &str) -> Result<Self> {
        let source = Site::empty(first, prefix).await?;
        let namespace = source.namespace.clone();
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}});
        apply(&management.client(), object).await?;
        let target = Site { token: management.bootstrap_kubeconfig(&namespace).await?, management, namespace };
        Ok(Self { source, target })
    }

    fn reversed(self) -> Self {
        Self { source: self.target, target: self.source }
    }

    /// A cluster with one control-plane machine of the same name, and that machine's new host.
    async fn cluster(&self, name: &str) -> Result<Member> {
        let site = &self.source;
        site.add_cluster(name, &site.management.kubeconfig_for("workload", Some("system:masters"))?).await?;
        let host = site.host(&[SKIP]).await?;
        add_machine(site, name, name).await?;
        // By this Cluster API finds out again, after a move, that the control plane is up.
        site.patch("Machine", name, json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}})).await?;
        Ok(host)
    }

    fn towards_target(&self, run: Run) -> Run {
        run.args(["-n", &self.source.namespace, "--to-kubeconfig"]).args([self.target.management.kubeconfig()])
    }

    fn byohctl(&self, args: &[&str]) -> Run {
        self.towards_target(self.source.management.byohctl(args))
    }

    async fn clusterctl_move(&self) -> Result<()> {
        self.towards_target(self.source.management.clusterctl(&["move"])).ok().await.map(drop)
    }
}

async fn add_machine(site: &Site<'_>, cluster: &str, name: &str) -> Result<()> {
    site.machine_without_data(cluster, name, json!({})).await?;
    let labels = json!({"cluster.x-k8s.io/cluster-name": cluster});
    site.give_data(name, &cloud_config(&[JOIN])).await?;
    site.patch("Secret", name, json!({"metadata": {"labels": labels}})).await?;
    site.until_running(name).await.map(drop)
}

/// Waits until a cluster from [`Pair::cluster`] has all its status again.
async fn until_settled(site: &Site<'_>, cluster: &str) -> Result<()> {
    site.until_running(cluster).await?;
    let is_up =
        |it: &Value| it["spec"]["paused"] != true && condition(it, "ControlPlaneInitialized")["status"] == "True";
    site.until("Cluster", cluster, "is up", is_up).await.map(drop)
}

/// Waits until the host's agent reports to this site.
async fn until_agent(site: &Site<'_>, host: &Member, phase: &str) -> Result<()> {
    let reports = |it: &Value| {
        it["status"]["phase"] == phase
            && it["status"]["agent"].is_object()
            && condition(it, "Online")["status"] == "True"
    };
    let reported = site.until("ByoHost", &host.name, &format!("is {phase}, with its agent"), reports).await;
    reported.map(drop).map_err(|error| anyhow!("{error:#}\n{}", host.agent().log()))?;
    until_enrolled_in(site, host).await
}

async fn until_enrolled_in(site: &Site<'_>, host: &Member) -> Result<()> {
    eventually(&format!("{} is enrolled in {}", host.name, site.management.server()), async || {
        let credentials = host.read("/root/.byoh/config").await?;
        ensure!(credentials.contains(site.management.server()), "{}", host.agent().log());
        Ok(())
    })
    .await
}

async fn give_token(site: &Site<'_>, host: &Member) -> Result<()> {
    host.write(BOOTSTRAP_KUBECONFIG, &site.token).await
}

fn ensure_untouched(host: &Member) -> Result<()> {
    ensure!(host.ran("join") == 1 && host.ran("reset") == 0, "kubeadm ran {:?}", host.kubeadm_calls());
    Ok(())
}

/// What the site's objects say and who owns them, by `Kind/name`, less all that differs between clusters.
async fn contents(site: &Site<'_>) -> Result<BTreeMap<String, Value>> {
    let mut all = BTreeMap::new();
    for kind in KINDS {
        for object in site.api(kind).list(&ListParams::default()).await? {
            let mut owners: Vec<_> = object.owner_references().iter().map(|it| (&it.kind, &it.name)).collect();
            owners.sort();
            let marks: Vec<_> =
                object.annotations().keys().filter(|key| key.contains("move") || key.contains("paused")).collect();
            let content = json!([object.data["spec"], object.data["data"], object.finalizers(), owners, marks]);
            all.insert(format!("{kind}/{}", object.name_any()), content);
        }
    }
    all.retain(|name, _| !name.starts_with("Secret/byoh-handover-"));
    Ok(all)
}

/// An installer template that these clusters own, and the ownerless Secret that it names.
async fn share_a_template(site: &Site<'_>, clusters: &[&str]) -> Result<()> {
    let mut owners = Vec::new();
    for name in clusters {
        let uid = &site.get("Cluster", name).await?["metadata"]["uid"];
        owners.push(json!({"apiVersion": crate::support::CORE, "kind": "Cluster", "name": name, "uid": uid}));
    }
    site.apply("Secret", "login", json!({"stringData": {"username": "u", "password": "p"}})).await?;
    let spec = json!({"template": {"spec": {"secretRef": {"name": "login"}}}});
    site.apply("K8sInstallerConfigTemplate", "shared", json!({"metadata": {"ownerReferences": owners}, "spec": spec}))
        .await
}
