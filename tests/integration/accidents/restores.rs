//! Objects and disks that go back in time.

use std::time::Duration;

use anyhow::{Result, ensure};
use byoh_lab::{Hook, eventually, scratch};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::proxy::Proxy;
use crate::support::{CLUSTER, JOIN, Member, OURS, SKIP, Site, cloud_config, condition, gate, text};

tests![
    a_restored_etcd_costs_no_node,
    a_replaced_byomachine_keeps_its_host,
    a_state_directory_from_an_earlier_release_resets_nothing,
    a_restore_without_owner_references_is_mended,
    a_restored_token_stays_expired,
];

async fn a_restored_etcd_costs_no_node() -> Result<()> {
    crate::exclusively(async |management| {
        // At the default period, the outage falls between two heartbeats.
        let workload = crate::shared().await?;
        let proxy = Proxy::start(management.address()).await?;
        let mut site = Site::empty(management, "restored").await?;
        site.token = proxy.reroute(&site.token)?;
        site.add_cluster(CLUSTER, &workload.kubeconfig_for("workload", Some("system:masters"))?).await?;
        let hosts = try_join_all((0..4).map(|_| site.host(&[SKIP]))).await?;
        hosts.iter().try_for_each(|host| host.set_workload_cluster(workload.kubeconfig()))?;

        // The backup has one join in progress, two machines that wait, and three free hosts.
        let data = cloud_config(&[JOIN]);
        hosts.iter().try_for_each(|host| host.set_hook(Hook::Before, "join", &gate("join")))?;
        site.machine("joining", json!({}), &data).await?;
        site.until_reason("ByoMachine", "joining", "Bootstrapping", "").await?;
        site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await?;
        site.until("ByoMachine", "joining", "is paused", |it| condition(it, "Paused")["status"] == "True").await?;
        try_join_all(["m1", "m2"].map(|name| site.machine(name, json!({}), &data))).await?;
        management.back_up_etcd().await?;

        try_join_all(hosts.iter().map(|host| host.write("/lab/join.go", ""))).await?;
        let nodes = byoh_lab::api(&workload.client(), "v1", "Node", None);
        let resume = async || {
            let unpause = async || site.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await;
            eventually("the cluster is resumed", unpause).await
        };
        let run_all = async || {
            let place = async |name: &str| {
                let spec = site.until_running(name).await?["spec"].take();
                anyhow::Ok((nodes.get(text(&spec["pick"]["host"])).await?.metadata.uid, spec))
            };
            try_join_all(["joining", "m1", "m2"].map(place)).await
        };
        resume().await?;
        let before = run_all().await?;
        proxy.set_round_trip(Duration::from_millis(100));
        hosts.iter().try_for_each(|host| host.set_connected(false))?;
        management.restore_etcd().await?;
        let earlier_writes = management.writes()?.len();

        // Until the agents are heard, a machine waits or has its own claim back.
        resume().await?;
        for (name, (_, spec)) in ["m1", "m2"].into_iter().zip(&before[1..]) {
            let has_decided = |it: &Value| {
                it["spec"]["pick"].is_object() || condition(it, "Ready")["reason"] == "WaitingForHeartbeat"
            };
            let pick = site.until("ByoMachine", name, "waits or picks", has_decided).await?["spec"]["pick"].take();
            assert!(pick.is_null() || pick == spec["pick"], "{name} picked {pick}");
        }
        hosts.iter().try_for_each(|host| host.set_connected(true))?;
        assert_eq!(run_all().await?, before);
        let writes = management.writes()?.split_off(earlier_writes);
        for (_, spec) in &before {
            let agent = format!("byoh:agent:{}:{}:", site.namespace, text(&spec["pick"]["host"]));
            let first = writes.iter().find(|write| write.user.starts_with(&agent) && write.code == 200);
            assert_eq!(first.map(|write| &*write.subresource), Some("status"), "a heartbeat came first: {first:?}");
        }
        let calls = |subcommand| hosts.iter().map(|host| host.ran(subcommand)).sum::<usize>();
        assert_eq!((calls("join"), calls("reset")), (3, 0));
        let directory = scratch("all")?.join("backup");
        let backup = management.byohctl(&["backup", "-A", "--to-directory"]).args([&directory]).await?;
        let is_saved =
            |host: &Member| directory.join(format!("ByoHost_{}_{}.yaml", site.namespace, host.name)).exists();
        assert!(hosts.iter().all(is_saved), "{backup:?}");
        // No agent has stayed deaf.
        site.delete("Cluster", CLUSTER).await?;
        try_join_all(hosts.iter().map(|host| site.until_phase(&host.name, "Available"))).await.map(drop)
    })
    .await
}

/// `kubectl replace` with the manifest from which the ByoMachine was made. Returns whether it still existed.
pub async fn replace_byo_machine(site: &Site<'_>, name: &str) -> Result<bool> {
    let metadata = json!({"name": name, "namespace": site.namespace});
    let manifest = json!({"apiVersion": OURS, "kind": "ByoMachine", "metadata": metadata, "spec": {}}).to_string();
    eventually("the replacement meets no conflict", async || {
        let output = site.management.kubectl(&["replace", "-f", "-"]).stdin(manifest.clone()).await?;
        ensure!(output.status.success() || output.stderr.contains("NotFound"), "{output:?}");
        Ok(output.status.success())
    })
    .await
}

async fn a_replaced_byomachine_keeps_its_host() -> Result<()> {
    let site = Site::new("replace").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::Before, "join", &gate("join"))?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    host.wait_for_file("/lab/join.reached").await?;
    let (spare, pick) = (site.host(&[SKIP]).await?, site.get("ByoMachine", "m").await?["spec"]["pick"].take());

    assert!(replace_byo_machine(&site, "m").await?);
    site.until("ByoMachine", "m", "has its pick again", |it| it["spec"]["pick"] == pick).await?;
    host.write("/lab/join.go", "").await?;
    let spec = site.until_running("m").await?["spec"].take();
    assert!(replace_byo_machine(&site, "m").await?);
    site.until("ByoMachine", "m", "has its pick and its providerID again", |it| it["spec"] == spec).await?;

    site.release("m", &host).await?;
    assert_eq!([host.ran("join"), host.ran("reset"), spare.ran("join")], [1, 1, 0]);
    Ok(())
}

/// A hook that copies the state directory to where [`roll_back_state`] finds it.
pub const BACK_UP_STATE: &str = "rm -rf /lab/state*; cp -a /var/lib/byoh /lab/state.new; mv /lab/state.new /lab/state";

/// The agent must not be running.
pub async fn roll_back_state(host: &Member) -> Result<()> {
    host.run("rm -r /var/lib/byoh && cp -a /lab/state /var/lib/byoh").ok().await.map(drop)
}

async fn a_state_directory_from_an_earlier_release_resets_nothing() -> Result<()> {
    let site = Site::new("rollback").await?;
    let host = site.node("earlier").await?;
    host.set_hook(Hook::Before, "reset", BACK_UP_STATE)?;
    site.release("earlier", &host).await?;
    site.machine("later", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_running("later").await?;

    host.agent().stop().await?;
    roll_back_state(&host).await?;
    assert!(host.read("/var/lib/byoh/journal.json").await?.contains("Releasing"));
    host.start_again().await?;
    eventually("the journal has caught up", async || {
        let journal: Value = serde_json::from_str(&host.read("/var/lib/byoh/journal.json").await?)?;
        ensure!(journal.to_string().contains("later") && journal["claim"]["stage"] == "Provisioned", "{journal}");
        Ok(())
    })
    .await?;
    site.until_running("later").await?;
    assert_eq!((host.ran("reset"), host.is_node().await?), (1, true));
    site.release("later", &host).await?;
    assert!(!host.is_node().await?);
    Ok(())
}

async fn a_restore_without_owner_references_is_mended() -> Result<()> {
    let site = Site::new("ownerless").await?;
    site.apply("K8sInstallerConfigTemplate", "t", json!({"spec": {"template": {"spec": {}}}})).await?;
    let installer = json!({"apiVersion": OURS, "kind": "K8sInstallerConfigTemplate", "name": "t"});
    site.machine("m", json!({"installerRef": installer}), &cloud_config(&[JOIN])).await?;
    let is_owned = |it: &Value| it["metadata"]["ownerReferences"][0]["kind"] == "ByoMachine";
    site.until("K8sInstallerConfig", "m", "has its owner", is_owned).await?;
    site.patch("K8sInstallerConfig", "m", json!({"metadata": {"ownerReferences": null}})).await?;
    site.until("K8sInstallerConfig", "m", "has its owner again", is_owned).await?;
    site.delete("Machine", "m").await?;
    site.until_gone("K8sInstallerConfig", "m").await
}

async fn a_restored_token_stays_expired() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "revived").await?;
    let mut spec = json!(site.api("BootstrapKubeconfig").list(&Default::default()).await?.items)[0]["spec"].take();
    spec["ttlSeconds"] = json!(600);
    site.apply("BootstrapKubeconfig", "new", json!({"spec": spec})).await?;
    let is_ready = |it: &Value| condition(it, "Ready")["status"] == "True";
    let mut annotations =
        site.until("BootstrapKubeconfig", "new", "is ready", is_ready).await?["metadata"]["annotations"].take();

    // A backup keeps the annotations, and its restore gives each object a new creationTimestamp.
    let expiry =
        annotations.as_object_mut().and_then(|all| all.iter_mut().find(|(key, _)| key.ends_with("/expires-at")));
    *anyhow::Context::context(expiry, "the expiry is in no annotation")?.1 = json!("2026-01-01T00:00:00Z");
    site.apply("BootstrapKubeconfig", "restored", json!({"metadata": {"annotations": annotations}, "spec": spec}))
        .await?;
    site.until_reason("BootstrapKubeconfig", "restored", "TokenExpired", "").await.map(drop)
}
