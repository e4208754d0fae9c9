//! Moves of real clusters on real hosts.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, Management, OLD_KUBERNETES, Options, RealHost, Run, Story, Workload, eventually_within};
use futures::future::try_join_all;
use serde_json::json;

use crate::in_pods;

tests![two_clusters_of_one_namespace_leave_in_turn, a_cluster_becomes_its_own_management_cluster];

const TIMEOUT: Duration = Duration::from_secs(600);

/// The kubelet's and every container's process.
async fn processes(hosts: &[RealHost]) -> Result<Vec<String>> {
    let list = "systemctl show kubelet -p MainPID; ! command -v ctr || ctr --namespace k8s.io tasks list | sort";
    try_join_all(hosts.iter().map(|host| host.run(list).ok())).await
}

/// A management cluster, as kubectl sees it.
struct Home<'a> {
    tools: &'a Management,
    kubeconfig: &'a Path,
}

impl Home<'_> {
    fn kubectl(&self, args: &[&str]) -> Run {
        self.tools.kubectl(args).env("KUBECONFIG", self.kubeconfig)
    }

    /// Waits until the objects of this kind show just these values, in any order.
    async fn until(&self, kind: &str, field: &str, wanted: &[(&str, usize)]) -> Result<()> {
        let template = format!("-o=jsonpath={{range .items[*]}}{field}{{\"\\n\"}}{{end}}");
        eventually_within(TIMEOUT, &format!("the {kind} are {wanted:?}"), async || {
            let shown = self.kubectl(&["get", kind, &template]).ok().await?;
            let fits = wanted.iter().all(|(value, count)| shown.lines().filter(|line| line == value).count() == *count);
            ensure!(fits && shown.lines().count() == wanted.iter().map(|it| it.1).sum::<usize>(), "{shown}");
            Ok(())
        })
        .await
    }

    /// Waits for running machines of this version, each on a host whose agent is here, and for free hosts.
    async fn until_fleet(&self, machines: usize, free: usize) -> Result<()> {
        self.until("machines", "{.status.phase}", &[("Running", machines)]).await?;
        let reason = r#"{.status.conditions[?(@.type=="Ready")].reason}"#;
        self.until("byohosts", reason, &[("Provisioned", machines), ("Available", free)]).await
    }

    async fn scale(&self, cluster: &str, workers: usize) -> Result<()> {
        self.kubectl(&["scale", &format!("md/{cluster}-md-0"), &format!("--replicas={workers}")]).ok().await.map(drop)
    }
}

async fn two_clusters_of_one_namespace_leave_in_turn() -> Result<()> {
    let (source, target) =
        futures::try_join!(Management::start(Options::default()), Management::start(Options::default()))?;
    let [old, new] = [&source, &target].map(|tools| Home { tools, kubeconfig: tools.kubeconfig() });
    let hosts = try_join_all(["host-1", "host-2", "host-3"].map(RealHost::boot_bare)).await?;
    let token = source.bootstrap_kubeconfig("default").await?;
    try_join_all(hosts.iter().map(|host| host.enroll(&token, "default", &[]))).await?;
    let create = |name| Workload::create(&source, "default", name, OLD_KUBERNETES, 0);
    let clusters = try_join_all(["a", "b"].map(create)).await?;
    for cluster in &clusters {
        cluster.wait_for_nodes(1).await?;
        cluster
            .kubectl(&["wait", "--for=condition=Ready", "pods", "--all", "-n=kube-system", "--timeout=3m"])
            .ok()
            .await?;
    }
    old.until_fleet(2, 1).await?;
    let before = processes(&hosts).await?;

    let to_target = |run: Run| run.args(["-n", "default", "--to-kubeconfig"]).args([target.kubeconfig()]).ok();
    to_target(source.byohctl(&["move", "--clusters", "a"])).await?;
    futures::try_join!(new.until_fleet(1, 0), old.until_fleet(1, 1))?;
    to_target(source.byohctl(&["handover"])).await?;
    to_target(source.clusterctl(&["move"])).await?;
    futures::try_join!(new.until_fleet(2, 1), old.until_fleet(0, 0))?;
    new.until("kcp", "{.status.upToDateReplicas}/{.status.replicas}", &[("1/1", 2)]).await?;
    let after = processes(&hosts).await?;
    ensure!(after == before, "before the moves: {before:#?}\nafter: {after:#?}");

    new.scale("a", 1).await?;
    new.until_fleet(3, 0).await?;
    clusters[0].ask_a_pod().await?;
    new.scale("a", 0).await?;
    new.scale("b", 1).await?;
    clusters[1].ask_a_pod().await?;
    new.until_fleet(3, 0).await?;
    new.scale("b", 0).await?;

    let upgrade = json!({"spec": {"version": format!("v{KUBERNETES}")}}).to_string();
    new.kubectl(&["patch", "kcp/a-control-plane", "--type=merge", "--patch", &upgrade]).ok().await?;
    let versions = [KUBERNETES, OLD_KUBERNETES].map(|version| format!("v{version}"));
    new.until("machines", "{.status.nodeInfo.kubeletVersion}", &[(&versions[0], 1), (&versions[1], 1)]).await?;
    new.until_fleet(2, 1).await
}

async fn a_cluster_becomes_its_own_management_cluster() -> Result<()> {
    let first = Management::start(Options::default()).await?;
    let Story { hosts, cluster, .. } = Story::run(&first, "default", KUBERNETES, |_| ()).await?;
    in_pods::install(&first, &cluster, &in_pods::debug_image().await?).await?;
    let before = processes(&hosts).await?;

    let to_itself = |run: Run| run.args(["-n", "default", "--to-kubeconfig"]).args([cluster.kubeconfig()]).ok();
    to_itself(first.byohctl(&["handover"])).await?;
    to_itself(first.clusterctl(&["move"])).await?;
    first.manager().stop().await?;
    let itself = Home { tools: &first, kubeconfig: cluster.kubeconfig() };
    itself.until_fleet(2, 1).await?;
    let after = processes(&hosts).await?;
    ensure!(after == before, "before the move: {before:#?}\nafter: {after:#?}");

    itself.scale(Story::CLUSTER, 2).await?;
    itself.until_fleet(3, 0).await
}
