//! The shape for production, on real hosts.

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, Management, Options, RealHost, Workload, apply, eventually};
use futures::future::try_join_all;
use serde_json::json;

use super::KUBE_VIP;

tests![three_control_planes_outlive_the_holder_of_their_address];

/// Waits until just one of these hosts has the cluster's address.
async fn holder<'a>(cluster: &Workload<'_>, hosts: &[&'a RealHost]) -> Result<&'a RealHost> {
    let question = format!("ip -o address show to {}", cluster.address().ip());
    eventually("one host holds the address", async || {
        let mut holders = Vec::new();
        for host in hosts {
            holders.extend((!host.run(&question).ok().await?.is_empty()).then_some(*host));
        }
        ensure!(holders.len() == 1, "{} do", holders.len());
        Ok(holders[0])
    })
    .await
}

async fn three_control_planes_outlive_the_holder_of_their_address() -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let hosts = try_join_all(["host-1", "host-2", "host-3"].map(RealHost::boot_bare)).await?;
    let hosts: Vec<_> = hosts.iter().collect();
    let token = management.bootstrap_kubeconfig("default").await?;
    try_join_all(hosts.iter().map(|host| host.enroll(&token, "default", &[]))).await?;
    let cluster = Workload::create_highly_available(&management, "default", "production", KUBERNETES).await?;
    cluster.wait_for_nodes(3).await?;
    cluster.wait_for_hosts(&["Provisioned"; 3]).await?;
    let pods = try_join_all(hosts.iter().map(|host| host.read(KUBE_VIP))).await?;
    assert_eq!(pods.iter().filter(|pod| pod.contains("super-admin.conf")).count(), 1);
    let identities = ["get", "nodes", "-o=jsonpath={.items[*].metadata.uid}"];
    let before = eventually("the Nodes are listed", async || cluster.kubectl(&identities).ok().await).await?;

    let first = holder(&cluster, &hosts).await?;
    first.power_off().await?;
    let others: Vec<_> = hosts.iter().copied().filter(|host| host.name() != first.name()).collect();
    holder(&cluster, &others).await?;
    let client = cluster.client().await?;
    let note = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "note", "namespace": "default"}});
    eventually("the cluster takes a write at its address", async || apply(&client, note.clone()).await).await?;

    first.power_on().await?;
    let read = "kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 10s get configmap note --server";
    let read = format!("{read} https://{}:6443", first.address());
    eventually("the host that was off serves that write", async || first.run(&read).ok().await).await?;
    holder(&cluster, &hosts).await?;
    cluster.wait_for_nodes(3).await?;
    assert_eq!(eventually("the Nodes are listed", async || cluster.kubectl(&identities).ok().await).await?, before);
    Ok(())
}
