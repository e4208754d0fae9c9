//! From an installation of v0.5.0, with a host in each state that it could leave, to ours and back.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use byoh_lab::{Controller, Management, Options, checkout, eventually, package_chart};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::go_agent::{BOOTSTRAPPED, GoAgent, PREFIX};
use super::old_release::{Crds, Repository, VERSION};
use super::stored::{self, NODE};
use crate::support::{CLUSTER, JOIN, Site, cloud_config, condition, text};

tests![
    clusterctl_upgrades_and_every_stored_state_is_adopted,
    shared_files_helm_takes_over_its_own_crds,
    shared_files_there_is_a_way_back_and_forth,
    e2e_clusterctl_upgrades_on_the_oldest_cluster_api_and_kubernetes,
    e2e_helm_takes_over_on_the_oldest_cluster_api_and_kubernetes,
];

#[derive(Clone, Copy)]
enum Way {
    Clusterctl,
    Helm,
}

struct Installation {
    management: Management,
}

impl Installation {
    async fn start(crds: Crds, oldest: bool) -> Result<Self> {
        let repository = Repository::new(crds)?;
        let components = Some(repository.components());
        let options = Options { components, old_core: true, oldest, manager_stopped: true, ..Options::default() };
        let management = Management::start(options).await?;
        repository.publish_ours()?;
        Ok(Self { management })
    }

    /// A namespace with a cluster that v0.5.0 has made ready.
    async fn site(&self, prefix: &str) -> Result<Site<'_>> {
        let management = &self.management;
        let site = Site { management, namespace: management.namespace(prefix).await?, token: String::new() };
        let ready = eventually("the ByoCluster is there", async || {
            site.patch("ByoCluster", CLUSTER, json!({"spec": {"controlPlaneEndpoint": {"port": 6443}}})).await?;
            site.patch_status("ByoCluster", CLUSTER, json!({"ready": true})).await
        });
        let kubeconfig = management.kubeconfig_for("workload", Some("system:masters"))?;
        futures::try_join!(site.add_cluster(CLUSTER, &kubeconfig), ready)?;
        Ok(site)
    }

    async fn crd_uids(&self) -> Result<BTreeSet<String>> {
        let uids = self.management.kubectl(&["get", "crds", "-o=jsonpath={..metadata.uid}"]).ok().await?;
        Ok(uids.split_whitespace().map(String::from).collect())
    }

    async fn deployment(&self) -> Result<Value> {
        let query =
            ["get", "deployment", "byoh-controller-manager", "-n=byoh-system", "-o=jsonpath={.spec.template.spec}"];
        Ok(serde_json::from_str(&self.management.kubectl(&query).ok().await?)?)
    }

    /// The commands of the manual.
    async fn upgrade(&self, way: Way) -> Result<Controller> {
        let (management, crds) = (&self.management, self.crd_uids().await?);
        match way {
            Way::Clusterctl => {
                let upgrade = management.clusterctl(&["upgrade", "apply", &format!("--infrastructure=byoh:{VERSION}")]);
                upgrade.args(["--wait-providers=false"]).ok().await?;
            }
            Way::Helm => {
                management.clusterctl(&["delete", "--infrastructure=byoh"]).ok().await?;
                let chart = package_chart(&checkout("charts/byoh")).await?;
                let install =
                    management.helm(&["install", "byoh", "-n=byoh-system", "--take-ownership", "--force-conflicts"]);
                install.args([chart]).ok().await?;
            }
        }
        assert!(self.crd_uids().await?.is_superset(&crds), "a CRD was deleted, and its objects with it");
        let containers = &self.deployment().await?["containers"];
        assert!(containers[1].is_null() && containers[0]["command"].is_null(), "{containers}");
        // No controller drops the old manager from its Service.
        let slices = ["delete", "endpointslices", "-n=byoh-system", "--all"];
        management.kubectl(&slices).ok().await?;
        management.add_manager(&["--release-timeout=5s"]).await
    }
}

async fn clusterctl_upgrades_and_every_stored_state_is_adopted() -> Result<()> {
    every_state(Installation::start(Crds::Derived, false).await?, Way::Clusterctl).await
}

async fn shared_files_helm_takes_over_its_own_crds() -> Result<()> {
    every_state(Installation::start(Crds::Original, false).await?, Way::Helm).await
}

async fn e2e_clusterctl_upgrades_on_the_oldest_cluster_api_and_kubernetes() -> Result<()> {
    every_state(Installation::start(Crds::Derived, true).await?, Way::Clusterctl).await
}

async fn e2e_helm_takes_over_on_the_oldest_cluster_api_and_kubernetes() -> Result<()> {
    every_state(Installation::start(Crds::Derived, true).await?, Way::Helm).await
}

/// Each host: its marks, its machine, whether it is a node, its phase once adopted, and what the rehearsal says of it.
const HOSTS: [(&str, &str, &str, bool, &str, &str); 15] = [
    ("free", "", "", false, "Available", ""),
    ("node", NODE, "node", true, "Provisioned", ""),
    ("paused", "labels machineRef bootstrapped paused", "paused", true, "Provisioned", "paused annotation"),
    ("restored", "labels", "restored", true, "Provisioned", ""),
    ("unlabelled", "machineRef bootstrapped", "unlabelled", true, "Provisioned", ""),
    ("recreated", "", "recreated", true, "Provisioned", ""),
    ("half-claimed", "labels", "new", false, "Provisioned", "still being provisioned"),
    ("second", "labels", "node", false, "Orphaned", "has another host"),
    ("abandoned", NODE, "", true, "Orphaned", "byohctl host release abandoned"),
    (
        "scriptless",
        "labels machineRef bootstrapped installed unregistering",
        "",
        true,
        "Available",
        "want of an uninstall script",
    ),
    (
        "deaf",
        "labels machineRef bootstrapped installed script unregistering paused",
        "",
        true,
        "Available",
        "stuck in its release",
    ),
    ("skipping", "labels machineRef bootstrapped unregistering", "", true, "Available", "stuck in its release"),
    ("half-clean", "machineRef", "", false, "Available", "left a machineRef"),
    ("abroad", NODE, "abroad", true, "Provisioned", "across namespaces"),
    ("twin", "", "", false, "Available", "in namespaces"),
];

async fn every_state(old: Installation, way: Way) -> Result<()> {
    let (site, tenant) = futures::try_join!(old.site("pool"), old.site("tenant"))?;
    let mut agents = Vec::new();
    for (name, marks, machine, is_node, ..) in HOSTS {
        let home = if name == "abroad" { &tenant } else { &site };
        let machine = match machine {
            "" => stored::gone(&site),
            _ if name == "second" => site.get("ByoMachine", machine).await?,
            _ => stored::machine(home, machine, is_node.then_some(name)).await?,
        };
        stored::host(&site, name, &machine, marks).await?;
        let skips = !marks.contains("installed");
        agents.push(GoAgent { is_node: is_node.into(), ..GoAgent::of(&site, name, skips).await? });
    }
    stored::host(&tenant, "twin", &Value::Null, "").await?;
    let agent = |name| agents.iter().find(|agent| agent.name == name).expect("a host of the table");
    assert!(agent("scriptless").pass().await.is_err_and(|error| error.to_string().contains("not found")));
    agent("scriptless").ran.take();
    let any_secret = json!({"namespace": tenant.namespace, "name": "c-kubeconfig"});
    agent("free").secret(&any_secret, "value").await?;
    the_rehearsal_tells_of_each_and_writes_nothing(&old.management).await?;

    // An agent may start at any moment of it. One that has nothing to write needs only to read its host.
    let reading = async {
        loop {
            try_join_all(agents.iter().map(async |agent| agent.hosts().get(&agent.name).await)).await?;
            if agent("free").secret(&any_secret, "value").await.is_err() {
                return anyhow::Ok(());
            }
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    };
    let closed = async { tokio::time::timeout(std::time::Duration::from_secs(600), reading).await? };
    let (_manager, ()) = futures::try_join!(old.upgrade(way), closed)?;

    for ((name, _, machine, is_node, phase, _), agent) in HOSTS.iter().zip(&agents) {
        agent.start().await?;
        let host = agent.until_phase(phase).await?;
        assert_eq!(
            (&host["spec"]["identity"]["legacy"], &host["metadata"]["labels"]["site"]),
            (&json!(true), &json!("north"))
        );
        if *phase == "Provisioned" {
            let byo_machine = if *name == "abroad" { &tenant } else { &site }.until_running(machine).await?;
            assert_eq!(byo_machine["spec"]["pick"]["host"], *name);
            assert_eq!(text(&byo_machine["spec"]["providerID"]).ends_with("/x7k2p9"), *is_node);
            agent.pass().await?;
        }
        let expected: &[&str] = match *name {
            "half-claimed" => &["join"],
            "scriptless" => &["reset", "# Nothing to uninstall.\n"],
            "deaf" => &["reset", &stored::uninstall_script().replace("ufw enable", ": the firewall is left as it is")],
            "skipping" => &["reset"],
            _ => &[],
        };
        assert_eq!(agent.ran.take(), expected, "{name}");
    }
    let findings = old.management.byohctl(&["doctor", "-n", &site.namespace]).await?.stdout;
    assert!(findings.contains("15 hosts have yet to be upgraded") && !findings.contains("still open"), "{findings}");

    // Each kind of claim can be ended.
    let release = old.management.byohctl(&["host", "release", "abandoned", "--yes", "-n", &site.namespace]);
    futures::try_join!(release.ok(), agent("abandoned").until_phase("Available"))?;
    for (name, home) in [("node", &site), ("restored", &site), ("recreated", &site), ("abroad", &tenant)] {
        home.delete("Machine", name).await?;
        agent(name).until_phase("Available").await?;
        home.until_gone("Machine", name).await?;
    }
    for name in ["abandoned", "node", "restored", "recreated", "abroad"] {
        assert_eq!(agent(name).ran.borrow().iter().filter(|it| *it == "reset").count(), 1, "{name}");
    }
    a_pick_takes_no_host_of_another_namespace(&site, &tenant).await
}

async fn the_rehearsal_tells_of_each_and_writes_nothing(management: &Management) -> Result<()> {
    let kubeconfig = byoh_lab::scratch("doctor")?.join("kubeconfig");
    std::fs::write(&kubeconfig, management.kubeconfig_for("doctor", Some("system:masters"))?)?;
    let doctor = management.byohctl(&["doctor", "-o", "json"]).env("KUBECONFIG", &kubeconfig).await?;
    let report: Value = serde_json::from_str(&doctor.stdout)?;
    for (name, .., said) in HOSTS {
        let is_about = |it: &&Value| {
            let subject = text(&it["subject"]);
            (subject.starts_with("ByoHost ") && subject.ends_with(&format!("/{name}")))
                || subject == format!("Host name {name}")
        };
        let about: Vec<_> = report["findings"].as_array().into_iter().flatten().filter(is_about).collect();
        assert!(
            about.is_empty() == said.is_empty() && json!(about).to_string().contains(said),
            "{name}: {}",
            doctor.stdout
        );
    }
    assert!(doctor.stdout.contains("16 are adopted: 7 stay with their machines, 4 are free"), "{}", doctor.stdout);
    assert!(doctor.stdout.contains("clusterctl upgrade apply") && !doctor.status.success());
    assert!(management.writes()?.iter().all(|write| write.user != "doctor"));
    Ok(())
}

async fn a_pick_takes_no_host_of_another_namespace(site: &Site<'_>, tenant: &Site<'_>) -> Result<()> {
    let pick = json!({"host": "free", "hostNamespace": site.namespace, "claimID": "abcdef"});
    tenant.machine("intruder", json!({"selector": {"matchLabels": {"site": "none"}}}), &cloud_config(&[JOIN])).await?;
    tenant.patch("ByoMachine", "intruder", json!({"spec": {"pick": pick}})).await?;
    tenant.until("ByoMachine", "intruder", "loses its pick", |it| it["spec"]["pick"].is_null()).await?;
    let host = site.get("ByoHost", "free").await?;
    assert!(host["spec"]["claim"].is_null() && host["metadata"]["annotations"].is_null(), "{host}");
    Ok(())
}

async fn shared_files_there_is_a_way_back_and_forth() -> Result<()> {
    let old = Installation::start(Crds::Original, false).await?;
    let (management, site) = (&old.management, old.site("pool").await?);
    let mut agents = Vec::new();
    for name in ["host-written", "machine-written"] {
        stored::host(&site, name, &stored::machine(&site, name, Some(name)).await?, NODE).await?;
        agents.push(GoAgent { is_node: true.into(), ..GoAgent::of(&site, name, false).await? });
    }
    let record = |host: Value| {
        let label = &host["metadata"]["labels"][format!("{PREFIX}/byomachine-name")];
        json!([label, host["status"]["machineRef"], host["spec"]["bootstrapSecret"], condition(&host, BOOTSTRAPPED)])
    };
    let before = record(site.get("ByoHost", "host-written").await?);
    let manager = old.upgrade(Way::Clusterctl).await?;
    try_join_all(agents.iter().map(|agent| agent.until_running(&agent.name))).await?;
    let any_secret = json!({"namespace": site.namespace, "name": "c-kubeconfig"});
    let until_open = async |open: bool| {
        eventually("v0.5.0's grants are as they should be", async || {
            ensure!(agents[0].secret(&any_secret, "value").await.is_ok() == open);
            Ok(())
        })
        .await
    };
    until_open(false).await?;

    management.clusterctl(&["delete", "--infrastructure=byoh"]).ok().await?;
    manager.remove().await?;
    management.kubectl(&["label", "namespace", "byoh-system", "pod-security.kubernetes.io/enforce-"]).ok().await?;
    management.clusterctl(&["init", "--infrastructure=byoh:v0.5.0"]).ok().await?;
    until_open(true).await?;
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old"}, "spec": old.deployment().await?});
    management.kubectl(&["create", "--dry-run=server", "-n=byoh-system", "-f=-"]).stdin(pod.to_string()).ok().await?;
    let host = site.until("ByoHost", "host-written", "has lost our fields", |it| it["spec"]["claim"].is_null()).await?;
    assert_eq!(record(host), before);

    // Our fields stay in etcd until their object is written, so either half of a claim may come back alone.
    let touch = json!({"metadata": {"annotations": {"example.org/touched": ""}}});
    site.patch("ByoHost", "host-written", touch.clone()).await?;
    site.patch("ByoMachine", "machine-written", touch).await?;
    let _manager = old.upgrade(Way::Clusterctl).await?;
    for agent in &agents {
        agent.until("ByoHost", &agent.name, |host| host["spec"]["claim"].is_object()).await?;
        site.until("ByoMachine", &agent.name, "has its pick", |it| it["spec"]["pick"].is_object()).await?;
        agent.release(&agent.name).await?;
        assert_eq!(agent.ran.borrow().iter().filter(|it| *it == "reset").count(), 1);
    }
    Ok(())
}
