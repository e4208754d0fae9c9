//! Hosts come back, and nothing is wiped by accident.

use anyhow::Result;
use byoh_lab::{BOOTSTRAP_KUBECONFIG, Hook};
use serde_json::json;

use crate::support::{CLUSTER, JOIN, Member, SKIP, Site, cloud_config, condition, gate};

tests![
    a_host_is_offered_again_only_once_its_machine_and_node_are_gone,
    a_bootstrap_that_still_runs_is_ended,
    a_host_without_kubeadm_comes_back,
    an_unreachable_cluster_holds_no_release_up,
    a_reboot_in_the_middle_is_resumed,
    a_dead_agents_host_is_quarantined_until_it_returns,
    a_reimaged_host_comes_back_once_approved,
    a_live_machine_or_a_hook_holds_the_release_back,
    a_missing_machine_leaves_an_orphan_that_a_namesake_does_not_inherit,
    a_move_is_no_release,
    a_deleted_host_is_untouched_and_returns_as_an_orphan,
    a_restored_host_is_tied_to_its_machine_again,
    a_deleted_namespace_leaves_its_hosts_untouched,
    a_node_of_something_else_is_never_claimed_or_reset,
    the_agents_own_commands_need_no_management_cluster,
];

async fn byohctl_host(site: &Site<'_>, verb: &str, host: &Member) -> Result<()> {
    site.management.byohctl(&["host", verb, &host.name, "-n", &site.namespace, "--yes"]).ok().await.map(drop)
}

async fn enroll_again(site: &Site<'_>, host: &Member) -> Result<()> {
    host.write(BOOTSTRAP_KUBECONFIG, &site.management.bootstrap_kubeconfig(&site.namespace).await?).await
}

/// Deletes a ByoHost that a machine holds, as a move does.
async fn take_host_away(site: &Site<'_>, host: &Member) -> Result<()> {
    let moving = json!({"metadata": {"annotations": {"clusterctl.cluster.x-k8s.io/delete-for-move": ""}}});
    site.patch("ByoHost", &host.name, moving).await?;
    site.delete("ByoHost", &host.name).await?;
    host.wait_for_log("was deleted").await
}

async fn a_host_is_offered_again_only_once_its_machine_and_node_are_gone() -> Result<()> {
    let site = Site::new("reuse").await?;
    let host = site.node("old").await?;
    let old_node = site.get("Node", &host.name).await?;
    site.patch("Machine", "old", json!({"metadata": {"finalizers": ["machine.cluster.x-k8s.io", "example.org/slow"]}}))
        .await?;
    site.machine("new", json!({}), &cloud_config(&[JOIN])).await?;
    site.delete("Machine", "old").await?;
    site.until_gone("ByoMachine", "old").await?;
    site.until_reason("ByoHost", &host.name, "WaitingForMachineDeletion", "Machine old").await?;
    site.until_reason("ByoMachine", "new", "BYOHostsUnavailable", "1 releasing").await?;
    // With no control-plane Machine, Cluster API leaves the Node, and `kubeadm join` would refuse its name.
    assert_eq!(site.get("Node", &host.name).await?["metadata"]["uid"], old_node["metadata"]["uid"]);

    site.patch("Machine", "old", json!({"metadata": {"finalizers": null}})).await?;
    let machine = site.until_running("new").await?;
    assert_ne!(machine["spec"]["providerID"], old_node["spec"]["providerID"]);
    assert_eq!((host.ran("join"), host.ran("reset")), (2, 1));
    Ok(())
}

async fn a_bootstrap_that_still_runs_is_ended() -> Result<()> {
    let site = Site::new("running").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::After, "join", &format!("echo $$ >/lab/pid; {}", gate("join")))?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    host.wait_for_file("/lab/join.reached").await?;
    site.release("m", &host).await?;
    assert!(!host.is_node().await? && !host.exists("/etc/from-bootstrap").await?);
    assert!(!host.run("grep -qs '^State:.[RSD]' /proc/$(cat /lab/pid)/status").await?.status.success());

    // That attempt left a Node with no providerID, which no Machine ever knew of.
    host.remove_hook(Hook::After, "join")?;
    site.machine("next", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_running("next").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (2, 1));
    Ok(())
}

async fn a_host_without_kubeadm_comes_back() -> Result<()> {
    let site = Site::new("bare").await?;
    let host = site.host(&[SKIP]).await?;
    site.machine("m", json!({}), &cloud_config(&["umount /usr/bin/kubeadm && rm /usr/bin/kubeadm", JOIN])).await?;
    site.until_reason("ByoMachine", "m", "CloudInitExecutionFailed", "kubeadm: command not found").await?;
    site.release("m", &host).await
}

async fn an_unreachable_cluster_holds_no_release_up() -> Result<()> {
    let site = Site::new("cut-off").await?;
    let host = site.node("m").await?;
    site.delete("Secret", &format!("{CLUSTER}-kubeconfig")).await?;
    site.delete("Cluster", CLUSTER).await?;
    site.until_gone("Cluster", CLUSTER).await?;
    site.until_phase(&host.name, "Available").await?;
    // v0.5.0 refused this even after the cluster was gone.
    site.delete("ByoHost", &host.name).await
}

async fn a_reboot_in_the_middle_is_resumed() -> Result<()> {
    let site = Site::new("reboot").await?;
    let host = site.node("m").await?;
    host.reboot().await?;
    host.start_again().await?;
    site.two_heartbeats(&host.name).await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0), "a plain reboot changes nothing");

    host.set_hook(Hook::Before, "reset", &gate("reset"))?;
    site.delete("Machine", "m").await?;
    host.wait_for_file("/lab/reset.reached").await?;
    host.reboot().await?;
    host.remove_hook(Hook::Before, "reset")?;
    host.start_again().await?;
    site.until_phase(&host.name, "Available").await?;
    assert!(!host.is_node().await?);
    Ok(())
}

async fn quarantined(site: &Site<'_>) -> Result<Member> {
    let host = site.node("m").await?;
    host.agent().kill().await?;
    site.until_reason("ByoHost", &host.name, "AgentOffline", "").await?;
    assert_eq!(condition(&site.get("ByoMachine", "m").await?, "Ready")["status"], "True", "the node runs on");
    site.delete("Machine", "m").await?;
    site.until_gone("Machine", "m").await?;
    site.until_phase(&host.name, "Quarantined").await?;
    site.until_reason("ByoHost", &host.name, "ReleaseUnanswered", "byohctl host remove").await?;
    Ok(host)
}

async fn a_dead_agents_host_is_quarantined_until_it_returns() -> Result<()> {
    let site = Site::new("dead").await?;
    let host = quarantined(&site).await?;
    site.patch("ByoHost", &host.name, json!({"spec": {"claim": {"release": {"requestedAt": "2020-01-01T00:00:00Z"}}}}))
        .await?;
    host.start_again().await?;
    site.until_phase(&host.name, "Available").await?;
    assert!(host.ran("reset") == 1 && !host.is_node().await?);
    Ok(())
}

async fn a_reimaged_host_comes_back_once_approved() -> Result<()> {
    let site = Site::new("reimaged").await?;
    let host = quarantined(&site).await?;
    let old_key = site.get("ByoHost", &host.name).await?["spec"]["identity"].clone();
    host.reimage().await?;
    enroll_again(&site, &host).await?;
    host.start_again().await?;
    host.wait_for_log("known by another key").await?;
    assert_eq!(site.get("ByoHost", &host.name).await?["spec"]["identity"], old_key);

    byohctl_host(&site, "approve", &host).await?;
    assert_ne!(site.until_phase(&host.name, "Available").await?["spec"]["identity"], old_key);
    assert_eq!(host.ran("reset"), 0);
    Ok(())
}

async fn a_live_machine_or_a_hook_holds_the_release_back() -> Result<()> {
    let site = Site::new("hooks").await?;
    let host = site.node("m").await?;
    let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/backup";
    site.patch("Machine", "m", json!({"metadata": {"annotations": {hook: ""}}})).await?;
    site.delete("ByoMachine", "m").await?;
    site.until_reason("ByoMachine", "m", "MachineNotDeleted", "byohctl host drain").await?;
    site.delete("Machine", "m").await?;
    site.until_reason("ByoMachine", "m", "WaitingForDeletionHooks", hook).await?;
    assert!(site.get("ByoHost", &host.name).await?["spec"]["claim"]["release"].is_null());

    site.patch("Machine", "m", json!({"metadata": {"annotations": {hook: null}}})).await?;
    site.until_phase(&host.name, "Available").await.map(drop)
}

async fn a_missing_machine_leaves_an_orphan_that_a_namesake_does_not_inherit() -> Result<()> {
    let site = Site::new("orphan").await?;
    let host = site.node("m").await?;
    let paused = json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}});
    site.patch("Machine", "m", paused).await?;
    site.delete("Machine", "m").await?;
    site.patch("Machine", "m", json!({"metadata": {"finalizers": null}})).await?;
    site.until_gone("ByoMachine", "m").await?;
    site.until_reason("ByoHost", &host.name, "MachineMissing", "byohctl host release").await?;

    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", "0 of 1 hosts fit").await?;
    assert_eq!(site.get("ByoHost", &host.name).await?["status"]["phase"], "Orphaned");
    assert_eq!(host.ran("reset"), 0);

    byohctl_host(&site, "release", &host).await?;
    site.until_running("m").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (2, 1));
    Ok(())
}

async fn a_move_is_no_release() -> Result<()> {
    let site = Site::new("move").await?;
    let host = site.node("m").await?;
    let moving = json!({"metadata": {"annotations": {"clusterctl.cluster.x-k8s.io/delete-for-move": ""}}});
    site.patch("ByoMachine", "m", moving).await?;
    site.delete("Machine", "m").await?;
    site.until("ByoMachine", "m", "is being deleted", |byo_machine| {
        byo_machine["metadata"]["deletionTimestamp"].is_string()
    })
    .await?;
    site.two_heartbeats(&host.name).await?;
    site.patch("ByoMachine", "m", json!({"metadata": {"finalizers": null}})).await?;
    site.until_phase(&host.name, "Orphaned").await?;
    assert_eq!(host.ran("reset"), 0);
    Ok(())
}

async fn a_deleted_host_is_untouched_and_returns_as_an_orphan() -> Result<()> {
    let site = Site::new("host-first").await?;
    let host = site.node("m").await?;
    take_host_away(&site, &host).await?;
    site.delete("Machine", "m").await?;
    site.until_gone("Machine", "m").await?;

    enroll_again(&site, &host).await?;
    site.until_reason("ByoHost", &host.name, "ClaimMissing", "ByoMachine m in cluster c").await?;
    assert!(host.ran("reset") == 0 && host.is_node().await?);
    byohctl_host(&site, "release", &host).await?;
    site.until_phase(&host.name, "Available").await?;
    assert!(!host.is_node().await?);
    Ok(())
}

async fn a_restored_host_is_tied_to_its_machine_again() -> Result<()> {
    let site = Site::new("restored").await?;
    let (host, spare) = (site.node("m").await?, site.host(&[SKIP]).await?);
    let claim = site.get("ByoHost", &host.name).await?["spec"]["claim"].clone();
    take_host_away(&site, &host).await?;
    site.until("ByoMachine", "m", "misses its host", |byo_machine| {
        condition(byo_machine, "BYOHostReady")["reason"] == "HostMissing"
    })
    .await?;

    enroll_again(&site, &host).await?;
    assert_eq!(site.until_phase(&host.name, "Provisioned").await?["spec"]["claim"], claim);
    assert_eq!((host.ran("join"), host.ran("reset"), spare.ran("join")), (1, 0, 0));
    Ok(())
}

async fn a_deleted_namespace_leaves_its_hosts_untouched() -> Result<()> {
    let site = Site::new("namespace").await?;
    let host = site.node("m").await?;
    site.delete("Namespace", &site.namespace).await?;
    site.until_gone("Namespace", &site.namespace).await?;

    site.management.kubectl(&["create", "namespace", &site.namespace]).ok().await?;
    enroll_again(&site, &host).await?;
    site.until_phase(&host.name, "Orphaned").await?;
    assert!(host.ran("reset") == 0 && host.is_node().await?);
    Ok(())
}

async fn a_node_of_something_else_is_never_claimed_or_reset() -> Result<()> {
    let site = Site::new("foreign").await?;
    let host = site.boot("host").await?;
    host.run("kubeadm join").ok().await?;
    let host = site.enroll(host, &[SKIP]).await?;
    site.until_reason("ByoHost", &host.name, "ForeignNode", "never reset").await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", "1 already a node of something else").await?;

    // Not even a claim written by hand, and then released, resets it.
    let release = json!({"requestedAt": "2026-01-01T00:00:00Z"});
    let claim = json!({"id": "byhand", "byoMachine": "x", "machine": "x", "cluster": CLUSTER, "release": release});
    site.patch("ByoHost", &host.name, json!({"spec": {"claim": claim}})).await?;
    site.until("ByoHost", &host.name, "has no claim", |host| host["spec"]["claim"].is_null()).await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));

    host.run("kubeadm reset --force").ok().await?;
    site.until_running("m").await.map(drop)
}

async fn the_agents_own_commands_need_no_management_cluster() -> Result<()> {
    let site = Site::new("alone").await?;
    let host = site.node("m").await?;
    host.set_connected(false)?;
    let agent = async |arguments: &[&str]| host.start_agent(arguments).await?.wait().await;
    let status = agent(&["status"]).await?.log;
    for part in
        ["running, process", &format!("{}/{}", site.namespace, host.name), "ByoMachine m in cluster c", "Provisioned"]
    {
        assert!(status.contains(part), "{part} is not in {status}");
    }
    assert!(agent(&["reset", "--yes"]).await?.log.contains("stop it first"));
    host.agent().stop().await?;
    assert!(agent(&["reset"]).await?.log.contains("give --yes"));
    assert!(host.is_node().await?);

    assert_eq!(agent(&["reset", "--yes"]).await?.status.code(), Some(0));
    assert!(!host.is_node().await? && !host.exists("/etc/from-bootstrap").await?);
    let status = agent(&["status"]).await?.log;
    assert!(status.contains("not enrolled") && status.contains("not running"), "{status}");
    Ok(())
}
