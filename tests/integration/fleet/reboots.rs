//! ByoMaintenance with the action Reboot, on stand-in hosts. Those have no kubelet, so the tests update the Node.

use anyhow::{Result, ensure};
use byoh_lab::eventually;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{PRE_REBOOT, byohctl, history, install};
use crate::ctl::ends;
use crate::support::{CLUSTER, Member, SKIP, Site, condition};

tests![a_node_is_drained_patched_and_rebooted, a_standing_job_reboots_within_its_window];

const JOB: &str = "ByoMaintenance";

/// A new agent looks at once.
async fn require_reboot(site: &Site<'_>, host: &Member) -> Result<()> {
    host.run("touch /run/reboot-required; echo libc6 >/run/reboot-required.pkgs").ok().await?;
    host.agent().stop().await?;
    host.start_again().await?;
    let says_so = |it: &Value| it["status"]["boot"]["rebootRequired"] == "/run/reboot-required exists, for libc6";
    site.until("ByoHost", &host.name, "needs a reboot", says_so).await.map(drop)
}

fn reboots(host: &Member) -> usize {
    host.systemctl_calls().iter().filter(|call| *call == "reboot").count()
}

async fn until_in_service(site: &Site<'_>, host: &Member) -> Result<()> {
    let is_unmarked = |it: &Value| !it["metadata"]["annotations"].to_string().contains("x-k8s.io/maintenance");
    site.until("ByoHost", &host.name, "has no lock", is_unmarked).await?;
    let (node, machine) = (site.get("Node", &host.name).await?, site.get("Machine", "m").await?);
    ensure!(node["spec"]["unschedulable"].is_null(), "{node}");
    ensure!(!machine["metadata"]["annotations"].to_string().contains("disrupted"), "{machine}");
    Ok(())
}

async fn a_node_is_drained_patched_and_rebooted() -> Result<()> {
    let site = Site::new("reboot").await?;
    let (host, other_node) = (site.node("m").await?, byoh_lab::unique("other"));
    let name = &host.name;
    site.add_node(&other_node, "other://node").await?;
    require_reboot(&site, &host).await?;
    let pod = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "slow"}},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "slow"},
         "spec": {"nodeName": name, "serviceAccountName": "slow", "containers": [{"name": "c", "image": "none"}]}},
    ]});
    site.management.apply(&site.namespace, &pod.to_string()).await?;
    install(&host, PRE_REBOOT, "echo >>/lab/hook-runs; echo the mirror is down; exit 7").await?;

    let plan = byohctl(&site, &format!("host reboot {name} --if-required --dry-run")).ok().await?;
    ensure!(plan.contains("Drained") && site.api(JOB).list(&Default::default()).await?.items.is_empty(), "{plan}");
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await?;
    site.until("ByoMachine", "m", "is paused", |it| condition(it, "Paused")["status"] == "True").await?;
    let reboot = format!("host reboot {name} --if-required --name job");
    ends(byohctl(&site, &format!("{reboot} --timeout 1s")).await?, 4, "goes on")?;
    site.until_reason(JOB, "job", "MaintenanceWaiting", "its cluster is paused").await?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await?;

    // With no kubelet, the evicted pod never ends.
    site.until_reason(JOB, "job", "MaintenanceRunning", &format!("{}/slow", site.namespace)).await?;
    assert_eq!(site.get("Node", name).await?["spec"]["unschedulable"], true);
    assert!(
        site.get("Machine", "m").await?["metadata"]["annotations"]["cluster.x-k8s.io/skip-remediation"].is_string()
    );
    byohctl(&site, "maintenance pause job").ok().await?;
    until_in_service(&site, &host).await?;
    assert!(!host.exists("/lab/hook-runs").await?);

    site.management.kubectl(&["delete", "pod", "slow", "--force", "-n", &site.namespace]).ok().await?;
    byohctl(&site, "maintenance resume job").ok().await?;
    ends(byohctl(&site, &reboot).await?, 1, "the mirror is down")?;
    until_in_service(&site, &host).await?;

    install(&host, PRE_REBOOT, "echo >>/lab/hook-runs").await?;
    byohctl(&site, "maintenance resume job").ok().await?;
    host.start_after_reboot().await?;
    site.until_reason(JOB, "job", "MaintenanceRunning", "to report the new boot ID").await?;
    let boot_id = host.read("/proc/sys/kernel/random/boot_id").await?;
    site.patch_status("Node", name, json!({"nodeInfo": {"bootID": boot_id.trim()}})).await?;
    assert_eq!(byohctl(&site, "maintenance watch job").ok().await?, "job: 1 done, 0 skipped, 0 waiting\n");
    until_in_service(&site, &host).await?;

    site.patch(JOB, "job", json!({"spec": {"ifRequired": false}})).await?;
    let lose = kube::api::Patch::Merge(json!({"status": null}));
    site.api(JOB).patch_status("job", &Default::default(), &lose).await?;
    site.until(JOB, "job", "has its status back", |it| {
        it["status"]["phase"] == "Succeeded" && it["status"]["done"] == 1
    })
    .await?;
    assert_eq!((reboots(&host), host.read("/lab/hook-runs").await?.len(), host.ran("reset")), (1, 2, 0));

    byohctl(&site, &format!("host drain {name} --reason new-disk")).ok().await?;
    let expected = "Claim Succeeded, Bootstrap Succeeded, Reboot Failed, Reboot Succeeded, Cordon Succeeded, \
                    Release Requested, Release Succeeded";
    eventually("the history is whole", async || {
        let found = history(&site, name).await?;
        ensure!(found == expected, "{found}");
        let description = byohctl(&site, &format!("host describe {name}")).ok().await?;
        ensure!(
            description.contains("new-disk") && description.contains("claimed again (Cluster c, Machine m)"),
            "{description}"
        );
        Ok(())
    })
    .await?;
    site.delete("Node", &other_node).await
}

async fn a_standing_job_reboots_within_its_window() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "standing").await?;
    let (host, forbidding) = futures::try_join!(site.host(&[SKIP]), site.host(&[SKIP, "--forbid-operations=reboot"]))?;
    let window = |hours: [i64; 2]| {
        let zone = jiff::tz::TimeZone::get("Asia/Kolkata").expect("it is bundled");
        let [start, end] = hours.map(|it| (Timestamp::now() + SignedDuration::from_hours(it)).to_zoned(zone.clone()));
        json!({"start": start.strftime("%H:%M").to_string(), "end": end.strftime("%H:%M").to_string(), "timeZone": "Asia/Kolkata"})
    };
    let spec = json!({"action": "Reboot", "selector": {}, "standing": true, "window": window([2, 3])});
    site.apply(JOB, "pool", json!({"spec": spec})).await?;
    site.until_reason(
        JOB,
        "pool",
        "MaintenanceDone",
        &format!("{}: It is not asked: its owner has forbidden", forbidding.name),
    )
    .await?;
    require_reboot(&site, &host).await?;
    site.until_reason(JOB, "pool", "MaintenanceWaiting", "The window opens at").await?;

    install(&host, PRE_REBOOT, "touch /lab/hook-ran").await?;
    host.run(&format!("chown nobody {PRE_REBOOT}")).ok().await?;
    site.patch(JOB, "pool", json!({"spec": {"window": window([-1, 1])}})).await?;
    site.until_reason(JOB, "pool", "MaintenanceFailed", "can be changed by others than root").await?;
    ends(byohctl(&site, "doctor").await?, 5, "problem")
        .map(|it| assert!(it.contains("maintenance resume pool"), "{it}"))?;
    host.run(&format!("rm {PRE_REBOOT}")).ok().await?;
    site.patch(JOB, "pool", json!({"spec": {"retry": 1}})).await?;
    for round in 1..=2 {
        if round == 2 {
            // The agent may be gone before the ByoHost is seen to need the reboot.
            host.run("touch /run/reboot-required").ok().await?;
        }
        host.start_after_reboot().await?;
        site.until(JOB, "pool", "is Idle", |it| it["status"]["phase"] == "Idle").await?;
        assert_eq!([reboots(&host), reboots(&forbidding)], [round, 0]);
    }
    assert!(!host.exists("/lab/hook-ran").await?);
    site.delete(JOB, "pool").await
}
