//! The README's story, which the demo shows and a test checks.

use anyhow::Result;
use futures::future::try_join_all;

use crate::workload::hosts_in;
use crate::{Management, RealHost, Snapshot, Workload, eventually};

/// Three real hosts: a control plane, a worker and a spare.
pub struct Story<'a> {
    pub hosts: Vec<RealHost>,
    /// Each host before any claim.
    pub snapshots: Vec<Snapshot>,
    pub cluster: Workload<'a>,
    /// What a pod said.
    pub answer: String,
}

impl<'a> Story<'a> {
    /// The cluster's name.
    pub const CLUSTER: &'static str = "demo";

    /// Goes from no host to a pod that answers, telling `step` of each step as it begins.
    pub async fn run(
        management: &'a Management,
        namespace: &str,
        kubernetes: &str,
        step: impl Fn(&str),
    ) -> Result<Self> {
        step("Boot three hosts with nothing but Debian on them");
        let names = ["host-1", "host-2", "host-3"];
        let hosts = try_join_all(names.map(RealHost::boot_bare)).await?;

        step("Enroll their agents with `byohctl token create`");
        let token = management.bootstrap_kubeconfig(namespace).await?;
        try_join_all(hosts.iter().map(|host| host.enroll(&token, namespace, &[]))).await?;
        eventually("three hosts are Available", async || hosts_in(management, namespace, &["Available"; 3]).await)
            .await?;
        let snapshots = try_join_all(hosts.iter().map(RealHost::snapshot)).await?;

        step("Apply what `clusterctl generate cluster` makes");
        let cluster = Workload::create(management, namespace, Self::CLUSTER, kubernetes, 1).await?;

        step("Claim a host, install Kubernetes, and run `kubeadm init`");
        cluster.client().await?;

        step("Claim another, install Kubernetes, and run `kubeadm join`");
        cluster.wait_for_nodes(2).await?;
        cluster.wait_for_hosts(&["Provisioned", "Provisioned", "Available"]).await?;

        step("Ask a pod on the worker");
        let answer = cluster.ask_a_pod().await?;

        step("Have the pod call its Service by name");
        cluster.ask_a_service_by_name().await?;
        Ok(Self { hosts, snapshots, cluster, answer })
    }
}
