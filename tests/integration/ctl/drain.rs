//! `host drain` and `host remove`, with Cluster API at work.

use anyhow::{Result, ensure};
use byoh_lab::{api, apply, eventually};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{Background, bash, ends, host_command};
use crate::support::{CLUSTER, CORE, JOIN, Member, OURS, SKIP, Site, cloud_config, condition};

tests![
    just_that_machine_goes_and_its_replacement_waits_for_a_host,
    nothing_changes_without_a_yes,
    the_control_plane_keeps_its_quorum,
    a_stuck_drain_says_why_and_can_be_forced,
    a_stuck_drain_says_why_and_can_be_forced_with_the_old_core,
    an_interrupted_drain_resumes_and_reports_a_quarantine,
    remove_resets_a_live_host_and_does_not_wait_for_a_dead_one,
];

async fn is_untouched(site: &Site<'_>, host: &Member, machine: &str) -> Result<bool> {
    let cordoned = site.get("ByoHost", &host.name).await?["spec"]["unschedulable"] == true;
    Ok(!cordoned && site.get("Machine", machine).await?["metadata"]["deletionTimestamp"].is_null())
}

async fn control_plane(site: &Site<'_>, machine: &str) -> Result<Member> {
    let host = site.node(machine).await?;
    site.patch("Machine", machine, json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}})).await?;
    until_health(site, machine, "True").await?;
    Ok(host)
}

async fn until_health(site: &Site<'_>, machine: &str, status: &str) -> Result<()> {
    let shown = |machine: &Value| condition(machine, "NodeHealthy")["status"] == status;
    site.until("Machine", machine, "shows its Node's health", shown).await.map(drop)
}

/// Says for the kubelet, which a stand-in host lacks, whether its Node is ready.
async fn set_ready(site: &Site<'_>, host: &Member, ready: &str) -> Result<()> {
    let status = Patch::Strategic(json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}));
    site.api("Node").patch_status(&host.name, &PatchParams::default(), &status).await?;
    Ok(())
}

async fn just_that_machine_goes_and_its_replacement_waits_for_a_host() -> Result<()> {
    let site = Site::new("drain").await?;
    let (chosen, other) = (site.host(&[SKIP]).await?, site.host(&[SKIP]).await?);
    site.apply("Secret", "data", json!({"stringData": {"value": cloud_config(&[JOIN])}})).await?;
    site.apply("ByoMachineTemplate", "workers", json!({"spec": {"template": {"spec": {}}}})).await?;
    let infrastructure = json!({"apiVersion": OURS, "kind": "ByoMachineTemplate", "name": "workers"});
    let spec =
        json!({"clusterName": CLUSTER, "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": infrastructure});
    let set = json!({
        "apiVersion": CORE,
        "kind": "MachineSet",
        "metadata": {"name": "workers", "namespace": site.namespace},
        "spec": {"clusterName": CLUSTER, "replicas": 2, "selector": {}, "template": {"spec": spec}},
    });
    apply(&site.management.client(), set).await?;
    site.until_phase(&chosen.name, "Provisioned").await?;
    let kept = site.until_phase(&other.name, "Provisioned").await?["spec"]["claim"]["machine"].take();

    let drained = ends(host_command(&site, &["drain", &chosen.name, "--yes"]).await?, 0, "worker Machine workers-")?;
    assert!(drained.starts_with(&format!("{} drained", chosen.name)), "{drained}");
    assert!(!chosen.is_node().await? && other.is_node().await?);
    assert!(is_untouched(&site, &other, kept.as_str().unwrap_or_default()).await?);
    eventually("doctor says what the replacement waits for", async || {
        let report = site.management.byohctl(&["doctor", "-n", &site.namespace]).ok().await?;
        ensure!(report.contains("BYOHostsUnavailable") && report.contains("1 cordoned"), "{report}");
        Ok(())
    })
    .await?;

    // Nothing is left to destroy, so there is nothing to ask.
    host_command(&site, &["drain", &chosen.name]).ok().await?;
    host_command(&site, &["uncordon", &chosen.name]).ok().await?;
    site.until_phase(&chosen.name, "Provisioned").await?;
    assert_eq!([chosen.ran("join"), chosen.ran("reset"), other.ran("reset")], [2, 1, 0]);
    Ok(())
}

async fn nothing_changes_without_a_yes() -> Result<()> {
    let site = Site::new("ask").await?;
    let host = site.node("m").await?;
    let at_terminal = async |answer: &str| {
        let drain = format!("byohctl host drain {} -n {}", host.name, site.namespace);
        bash(site.management, &format!("echo {answer} | script -qec '{drain}' /dev/null")).await
    };
    for verb in ["drain", "remove"] {
        ends(host_command(&site, &[verb, &host.name]).stdin("y\n").await?, 3, "give --yes")?;
        ends(host_command(&site, &[verb, &host.name, "misspelt", "--yes"]).await?, 1, "no host misspelt")?;
    }
    let dry_run = host_command(&site, &["drain", &host.name, "--dry-run", "--yes"]).await?;
    assert!(ends(dry_run, 0, "its node will be wiped, unlike with `kubectl drain`")?.contains("unchanged"));
    for answer in ["", "n"] {
        assert!(ends(at_terminal(answer).await?, 3, "")?.contains("Go ahead?"));
    }
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await?;
    ends(host_command(&site, &["remove", &host.name, "--force", "--yes"]).await?, 3, "is paused")?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await?;
    assert!(is_untouched(&site, &host, "m").await?);

    assert_eq!(ends(at_terminal("y").await?, 0, "")?.matches("Go ahead?").count(), 1);
    assert_eq!(host.ran("reset"), 1);
    Ok(())
}

async fn the_control_plane_keeps_its_quorum() -> Result<()> {
    let site = Site::new("quorum").await?;
    let drain = |args: &[&str]| host_command(&site, &["drain", "--yes"]).args(args);
    let a = control_plane(&site, "a").await?;
    ends(drain(&[&a.name]).await?, 3, "no control plane")?;
    let (b, c) = (control_plane(&site, "b").await?, control_plane(&site, "c").await?);
    ends(drain(&[&a.name, &b.name]).await?, 3, "(a would be removed, b would be removed, c stays)")?;

    // Every condition still says that c is healthy.
    c.agent().kill().await?;
    ends(drain(&[&a.name]).await?, 3, "c sends no heartbeat")?;
    c.start_again().await?;
    set_ready(&site, &c, "False").await?;
    until_health(&site, "c", "False").await?;
    ends(drain(&[&a.name]).await?, 3, "would lose its etcd quorum")?;
    assert!(is_untouched(&site, &a, "a").await? && is_untouched(&site, &b, "b").await?);

    drain(&[&c.name]).ok().await?;
    drain(&[&b.name]).ok().await?;
    ends(drain(&[&a.name, "--force"]).await?, 0, "warning: cluster c would be left with no control plane")?;
    assert_eq!([&a, &b, &c].map(|host| host.ran("reset")), [1, 1, 1]);
    Ok(())
}

async fn a_stuck_drain_says_why_and_can_be_forced() -> Result<()> {
    force_a_stuck_drain(Site::new("stuck").await?).await
}

async fn a_stuck_drain_says_why_and_can_be_forced_with_the_old_core() -> Result<()> {
    force_a_stuck_drain(Site::on(crate::shared_with_old_core().await?, "stuck").await?).await
}

async fn force_a_stuck_drain(site: Site<'_>) -> Result<()> {
    // Cluster API drains only while the cluster has a control plane.
    let last = control_plane(&site, "control").await?;
    ends(host_command(&site, &["drain", &last.name, "--yes"]).await?, 3, "no control plane")?;
    let host = site.node("m").await?;
    // No kubelet is there to end this pod.
    let spec = json!({"nodeName": host.name, "containers": [{"name": "web", "image": "web"}]});
    let metadata = json!({"name": "web", "namespace": site.namespace});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    apply(&site.management.client(), pod).await?;
    set_ready(&site, &host, "False").await?;

    let mut drain = Background::start(site.management, &["host", "drain", &host.name, "-n", &site.namespace, "--yes"])?;
    drain.stderr.until("Its Node is not ready").await?;
    drain.stderr.until("--force").await?;
    let pods = api(&site.management.client(), "v1", "Pod", Some(&site.namespace));
    eventually("the pod is evicted", async || {
        ensure!(pods.get("web").await?.metadata.deletion_timestamp.is_some(), "it is not");
        Ok(())
    })
    .await?;
    ends(host_command(&site, &["drain", &host.name, "--timeout=1s"]).await?, 4, "Deleting Machine m")?;
    assert!(host.is_node().await?);

    ends(host_command(&site, &["drain", &host.name, "--force"]).await?, 3, "without evicting its pods")?;
    host_command(&site, &["drain", &host.name, "--force", "--yes"]).ok().await?;
    drain.stdout.until("drained").await?;
    assert_eq!((drain.exit_code().await?, host.ran("reset")), (Some(0), 1));
    Ok(())
}

async fn an_interrupted_drain_resumes_and_reports_a_quarantine() -> Result<()> {
    let site = Site::new("resume").await?;
    let host = site.node("m").await?;
    let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/backup";
    site.patch("Machine", "m", json!({"metadata": {"annotations": {hook: ""}}})).await?;
    host.agent().kill().await?;
    let drain = ["host", "drain", &host.name, "-n", &site.namespace, "--yes"];
    Background::start(site.management, &drain)?.stderr.until(hook).await?;

    let mut again = Background::start(site.management, &drain[..5])?;
    again.stderr.until(hook).await?;
    site.patch("Machine", "m", json!({"metadata": {"annotations": {hook: null}}})).await?;
    again.stderr.until("was not reset. Quarantined").await?;
    assert_eq!((again.exit_code().await?, host.ran("reset")), (Some(5), 0));

    let mut release =
        Background::start(site.management, &["host", "release", &host.name, "-n", &site.namespace, "-y"])?;
    release.stderr.until("The agent is offline. The request stays").await?;
    host.start_again().await?;
    release.stdout.until("released").await?;
    assert_eq!((release.exit_code().await?, host.ran("reset")), (Some(0), 1));
    Ok(())
}

async fn remove_resets_a_live_host_and_does_not_wait_for_a_dead_one() -> Result<()> {
    let site = Site::on(crate::second().await?, "remove").await?;
    let (live, dead) = (site.node("live").await?, site.node("dead").await?);
    dead.agent().kill().await?;

    let output = host_command(&site, &["remove", &live.name, &dead.name, "--yes"]).await?;
    assert_eq!(output.stderr.matches("byoh-hostagent reset").count(), 1, "{output:?}");
    let removed = ends(output, 0, &format!("warning: {} was not reset", dead.name))?;
    assert_eq!(removed, format!("{} removed\n{} removed\n", live.name, dead.name));
    assert!(!live.is_node().await? && dead.is_node().await?);
    site.until_gone("Machine", "dead").await?;
    ends(host_command(&site, &["list"]).await?, 0, "no hosts").map(drop)
}
