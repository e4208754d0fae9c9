//! A year in the life of a small site, on real hosts with real kubeadm and etcd.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{
    KUBERNETES, Management, OLD_KUBERNETES, Options, REGISTRY, RealHost, Run, eventually, eventually_within,
};
use serde_json::{Value, json};

use super::{PRE_REBOOT, install};
use crate::ctl::ends;
use crate::in_place::site::{NAME, RealSite};
use crate::support::{condition, text};

tests![one_node_is_maintained_restored_and_purged, three_control_planes_are_rebooted_and_restored];

const LONG: Duration = Duration::from_secs(1500);

fn byohctl(site: &RealSite, arguments: &str) -> Run {
    site.management.byohctl(&["--yes"]).args(arguments.split(' ')).within(LONG)
}

async fn says(host: &RealHost, script: &str) -> Result<String> {
    Ok(host.run(script).ok().await?.trim().to_owned())
}

/// Returns the snapshot's name.
async fn lose_a_namespace(site: &RealSite<'_>) -> Result<String> {
    let kubectl = async |arguments: &str| site.cluster.kubectl(&Vec::from_iter(arguments.split(' '))).ok().await;
    kubectl("create namespace precious").await?;
    kubectl("create configmap data --namespace precious --from-literal key=value").await?;
    byohctl(site, &format!("etcd snapshot {NAME}")).ok().await?;
    kubectl("delete namespace precious").await?;
    kubectl("create namespace later").await?;
    let table = byohctl(site, &format!("etcd list {NAME}")).ok().await?;
    Ok(table.split_whitespace().find(|word| word.ends_with("_manual.db")).context(table.clone())?.into())
}

async fn has_it_back(site: &RealSite<'_>, version: &str) -> Result<()> {
    let read = ["get", "configmap/data", "--namespace=precious", "-o=jsonpath={.data.key}"];
    assert_eq!(eventually("the API answers", async || site.cluster.kubectl(&read).ok().await).await?, "value");
    assert!(!site.cluster.kubectl(&["get", "namespaces"]).ok().await?.contains("later"));
    assert!(site.list("clusters").await?[0]["spec"]["paused"].is_null());
    // The controllers and the kubelets follow the restored data.
    site.cluster.kubectl(&["rollout", "restart", "deployment/hello"]).ok().await?;
    site.cluster.kubectl(&["rollout", "status", "deployment/hello", "--timeout=170s"]).ok().await?;
    site.until_settled_at(version).await?;
    site.cluster.ask_a_pod().await.map(drop)
}

async fn one_node_is_maintained_restored_and_purged() -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let site = RealSite::at(OLD_KUBERNETES, &management, 1, &["--flavor=single-node"]).await?;
    let (host, name) = (&site.hosts[0], site.hosts[0].name());
    let byo_host = async || anyhow::Ok(site.list("byohosts").await?.remove(0));
    let log = byohctl(&site, &format!("host logs {name} --unit kubelet --tail 5")).ok().await?;
    ensure!(log.lines().count() == 5 && log.contains(" kubelet["), "{log}");
    assert!(byohctl(&site, &format!("host logs {name} --unit bootstrap")).ok().await?.contains("[preflight]"));

    let schedule = json!({"interval": "10s", "retention": 2, "directory": "/mnt/backup"});
    site.patch(&format!("byocluster/{NAME}"), json!({"spec": {"etcdSnapshots": schedule}})).await?;
    eventually("the missing directory is reported", async || {
        let host = byo_host().await?;
        ensure!(text(&condition(&host, "EtcdSnapshotSucceeded")["message"]).contains("no such directory"), "{host}");
        Ok(())
    })
    .await?;
    host.set_connected(false)?;
    let first = says(host, "mkdir /mnt/backup; until ls /mnt/backup/*.db 2>/dev/null; do sleep 1; done").await?;
    let kept = says(host, &format!("while [ -e {first} ]; do sleep 0.2; done; stat -c %a /mnt/backup/*")).await?;
    assert_eq!(kept, "600\n600");
    host.set_connected(true)?;
    site.patch(&format!("byocluster/{NAME}"), json!({"spec": {"etcdSnapshots": {"interval": null}}})).await?;

    let (restore, started) = (format!("etcd restore {NAME} {}", lose_a_namespace(&site).await?), Instant::now());
    ends(management.byohctl(&Vec::from_iter(restore.split(' '))).await?, 3, "Every change since is lost")?;
    ends(byohctl(&site, &restore).await?, 1, "Give --etcdutl-image")?;
    let image = format!("--etcdutl-image {REGISTRY}/etcdutl:3.5");
    ends(
        byohctl(&site, &format!("etcd restore {NAME} /etc/hosts {image}")).await?,
        1,
        "unpacking the snapshot failed",
    )?;
    byohctl(&site, &format!("{restore} {image}")).ok().await?;
    eprintln!("one control plane was restored in {:.0?}", started.elapsed());
    has_it_back(&site, OLD_KUBERNETES).await?;

    let expiry = async || anyhow::Ok(text(&byo_host().await?["status"]["nodeCertificatesExpireAt"]).to_owned());
    let served = "openssl s_client -connect 127.0.0.1:6443 </dev/null 2>/dev/null | openssl x509 -noout -serial";
    let before = (expiry().await?, says(host, served).await?);
    assert!(byohctl(&site, &format!("host renew-certificates {name} --if-required")).ok().await?.contains("1 skipped"));
    byohctl(&site, &format!("host renew-certificates {name}")).ok().await?;
    assert!(expiry().await? > before.0 && says(host, served).await? != before.1);

    let containers =
        "ctr --namespace k8s.io tasks list | grep -v STOPPED | sort; systemctl show --property=MainPID kubelet";
    let before = says(host, containers).await?;
    let digest =
        says(host, "cp /opt/lab/byoh-hostagent /srv/agent; echo >>/srv/agent; sha256sum </srv/agent | cut -c-64")
            .await?;
    byohctl(&site, &format!("agent upgrade {name} --url /srv/agent --sha256 {digest}")).ok().await?;
    assert_eq!(says(host, containers).await?, before);
    assert!(says(host, "byoh-hostagent enroll").await?.starts_with("unchanged"));

    let pod = async || site.cluster.kubectl(&["get", "pods", "-l=app=hello", "-o=name"]).ok().await;
    let before = (pod().await?, byo_host().await?["status"]["boot"]["id"].take());
    byohctl(&site, &format!("host reboot {name}")).ok().await?;
    assert!(pod().await? == before.0 && byo_host().await?["status"]["boot"]["id"] != before.1);
    assert!(says(host, "readlink /proc/$(cat /run/byoh-hostagent.lock)/exe").await?.ends_with(&digest));
    site.until_settled_at(OLD_KUBERNETES).await?;

    management.kubectl(&["delete", "cluster", NAME, "--timeout=170s"]).ok().await?;
    byohctl(&site, &format!("host remove {name} --purge")).ok().await?;
    let left = "systemctl show --property=ActiveState,UnitFileState --value byoh-hostagent
        find /var/lib/containerd /var/log/pods/* /var/lib/byoh/{agents,bundles/*,claims/*} /root/.byoh/* 2>/dev/null
        ls /mnt/backup | wc -l";
    eventually("only the snapshots are left", async || {
        let found = says(host, left).await?;
        ensure!(found == "inactive\ndisabled\n3", "{found}");
        Ok(())
    })
    .await
}

async fn three_control_planes_are_rebooted_and_restored() -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let site = RealSite::at(KUBERNETES, &management, 3, &["--flavor=compact"]).await?;
    site.cluster.kubectl(&["create", "pdb", "keep-hello", "--selector=app=hello", "--min-available=1"]).ok().await?;
    let boot_ids = async || {
        anyhow::Ok(Vec::from_iter(site.list("byohosts").await?.iter().map(|it| it["status"]["boot"]["id"].clone())))
    };
    for host in &site.hosts {
        // By now the drain must have ended the pod.
        install(host, PRE_REBOOT, "! pgrep -f 'http[d]' && touch /root/patched").await?;
    }
    let (before, started) = (boot_ids().await?, Instant::now());
    byohctl(
        &site,
        &format!("host reboot -l cluster.x-k8s.io/cluster-name={NAME} --max-unavailable 3 --name all --no-wait"),
    )
    .ok()
    .await?;
    let (mut has_met_the_budget, mut has_restarted) = (false, false);
    let look = async || {
        let job: Value = site.list("byomaintenances").await?.remove(0);
        let (status, message) = (&job["status"], text(&condition(&job, "Ready")["message"]));
        let mut members = 0;
        for host in &site.hosts {
            members += usize::from(host.run("pgrep -x etcd").await?.status.success());
        }
        assert!(
            members >= 2 && status["running"].as_i64() < Some(2) && status["phase"] != "Failed",
            "{members} members: {status}"
        );
        if message.contains("keep-hello") && !std::mem::replace(&mut has_met_the_budget, true) {
            site.cluster.kubectl(&["scale", "deployment/hello", "--replicas=2"]).ok().await?;
        }
        if message.contains("Reboot: ") && !std::mem::replace(&mut has_restarted, true) {
            management.manager().start(&[]).await?;
        }
        ensure!(status["phase"] == "Succeeded", "{status}");
        Ok(())
    };
    eventually_within(LONG, "all are rebooted", look).await?;
    eprintln!("three control planes were rebooted in {:.0?}", started.elapsed());
    assert!(has_met_the_budget && has_restarted && boot_ids().await?.iter().all(|id| !before.contains(id)));
    for host in &site.hosts {
        says(host, "rm /root/patched").await?;
    }
    site.until_settled_at(KUBERNETES).await?;

    let (snapshot, started) = (lose_a_namespace(&site).await?, Instant::now());
    byohctl(&site, &format!("etcd restore {NAME} {snapshot}")).ok().await?;
    eprintln!("three control planes were restored in {:.0?}", started.elapsed());
    has_it_back(&site, KUBERNETES).await?;
    let is_member = |machine: &Value| condition(machine, "EtcdMemberHealthy")["status"] == "True";
    eventually("etcd has three healthy members", async || {
        ensure!(
            site.list("machines").await?.iter().all(is_member)
                && condition(&site.list("kcp").await?[0], "EtcdClusterHealthy")["status"] == "True"
        );
        Ok(())
    })
    .await
}
