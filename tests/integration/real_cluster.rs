//! The README's story, on hosts with real systemd, containerd, kubelet and kubeadm.

use anyhow::{Context, Result};
use byoh_lab::{KUBERNETES, RealHost, Snapshot, Story};
use kube::ResourceExt;

tests![hosts_become_a_cluster_and_come_back];

async fn hosts_become_a_cluster_and_come_back() -> Result<()> {
    let management = crate::second().await?;
    let Story { hosts, snapshots, cluster, answer } = Story::run(management, "default", KUBERNETES, |_| ()).await?;

    let mut workers = Vec::new();
    for node in cluster.wait_for_nodes(2).await? {
        let id = node.data["spec"]["providerID"].as_str().context("a Node has no providerID")?;
        let suffix = id.strip_prefix(&format!("byoh://{}/", node.name_any()));
        assert_eq!(suffix.map(str::len), Some(6), "{id}");
        if !node.labels().contains_key("node-role.kubernetes.io/control-plane") {
            workers.extend(hosts.iter().zip(&snapshots).find(|(host, _)| host.name() == node.name_any()));
        }
    }
    let [(worker, before)] = workers[..] else { panic!("{} hosts are workers", workers.len()) };
    assert_eq!(answer, format!("Hello from a pod on {}\n", worker.name()));

    assert_eq!(cluster.ask_a_service_by_name().await?, answer);
    let runtimes = ["get", "nodes", "-o=jsonpath={.items[*].status.nodeInfo.containerRuntimeVersion}"];
    assert_eq!(cluster.kubectl(&runtimes).ok().await?.matches("containerd://2.").count(), 2);

    management.kubectl(&["scale", "machinedeployment", "demo-md-0", "--replicas=0"]).ok().await?;
    let names = cluster.wait_for_hosts(&["Provisioned", "Available", "Available"]).await?;
    assert_ne!(names[0], worker.name());
    check_reset(worker, before).await?;
    cluster.wait_for_nodes(1).await?;

    management.kubectl(&["delete", "cluster", Story::CLUSTER, "--timeout=5m"]).ok().await?;
    cluster.wait_for_hosts(&["Available"; 3]).await?;
    for (host, before) in hosts.iter().zip(&snapshots) {
        check_reset(host, before).await?;
    }
    Ok(())
}

async fn check_reset(host: &RealHost, before: &Snapshot) -> Result<()> {
    let left = host.run("pgrep --list-full 'containerd|kube|etcd|pause|httpd' || true").ok().await?;
    assert_eq!(left, "", "processes are left on {}", host.name());
    before.is_kept_by(host).await
}
