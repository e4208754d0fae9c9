//! A one-node cluster is upgraded in place, and another by hand, behind a slow link.

use std::time::{Duration, Instant};

use anyhow::Result;
use byoh_lab::{KUBERNETES, Management, Mirror, OLD_KUBERNETES, Options, RealHost, Shape, Workload, api, link};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::json;

use super::join::{BITS_PER_SECOND, available_host, has_condition, when};
use super::site::NAMESPACE;
use super::table::{Row, Table, time};

const GOAL: f64 = 1.1;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(table: &mut Table) -> Result<()> {
    let ((by_hand, away_by_hand), (took, away)) = (measure(true).await?, measure(false).await?);
    let ratio = took.div_duration_f64(by_hand);
    table.add(
        Row::new("A one-node upgrade in place", format!("{}, {ratio:.2} times the baseline", time(took)))
            .baseline(format!("{}: by hand", time(by_hand)))
            .goal(format!("{GOAL} times"), ratio <= GOAL),
    );
    table.add(
        Row::new("Its API is away for", time(away))
            .baseline(format!("{}: by hand", time(away_by_hand)))
            .goal("no longer", away <= away_by_hand),
    );
    Ok(())
}

/// The time until the Node is Ready with the new kubelet, and for how much of it the API did not answer.
async fn measure(is_by_hand: bool) -> Result<(Duration, Duration)> {
    let management = Management::start(Options { in_place_gates: true, ..Options::default() }).await?;
    management.byohctl(&["in-place", "enable"]).ok().await?;
    let host = available_host(&management, if is_by_hand { "upgraded-by-hand" } else { "upgraded" }).await?;
    let shape = Shape { endpoint: Some(host.address()), upgrade_strategy: "InPlace", is_emulated: false };
    let cluster =
        Workload::generate(&management, NAMESPACE, "site", OLD_KUBERNETES, &["--flavor=single-node"], shape).await?;
    cluster.wait_for_nodes(1).await?;
    management.kubectl(&["wait", "machines", "--all", "--for=condition=Ready", "--timeout=170s"]).ok().await?;
    let (client, mirror) = (cluster.client().await?, Mirror::start().await?);
    let nodes = api(&client, "v1", "Node", None);
    let is_upgraded = async || {
        let Ok(node) = nodes.get(host.name()).await else { return Ok(false) };
        Ok(node.data["status"]["nodeInfo"]["kubeletVersion"] == format!("v{KUBERNETES}")
            && has_condition(&node, "Ready"))
    };

    link::limit(Some(BITS_PER_SECOND));
    let (start, mut away) = (Timestamp::now(), Duration::ZERO);
    let upgrade = async {
        if is_by_hand {
            by_hand(&host, &mirror).await?;
        } else {
            let version = json!({"spec": {"version": format!("v{KUBERNETES}")}}).to_string();
            management.kubectl(&["patch", "kcp/site-control-plane", "--type=merge", "--patch", &version]).ok().await?;
        }
        when("the Node has the new kubelet", is_upgraded).await
    };
    let end = tokio::select! {
        end = upgrade => end?,
        failed = count_outage(&client, &mut away) => failed?,
    };
    link::limit(None);
    Ok((end.duration_since(start).try_into()?, away))
}

/// The commands of Kubernetes' manual, without the drain.
async fn by_hand(host: &RealHost, mirror: &Mirror) -> Result<()> {
    let script = format!(
        "set -e; mkdir /var/tmp/new; cd /var/tmp/new
         for binary in kubeadm kubelet kubectl; do
             curl -fsSO {}/dl.k8s.io/release/v{KUBERNETES}/bin/linux/$(dpkg --print-architecture)/$binary
         done
         chmod +x *
         ./kubeadm upgrade apply --yes v{KUBERNETES}
         mv * /usr/local/bin
         systemctl restart kubelet",
        mirror.url()
    );
    host.run(&script).within(Duration::from_secs(1200)).ok().await.map(drop)
}

/// Ends only in failure.
async fn count_outage(client: &Client, away: &mut Duration) -> Result<Timestamp> {
    loop {
        let (start, request) = (Instant::now(), http::Request::get("/api/v1/namespaces/default").body(Vec::new())?);
        let answer = tokio::time::timeout(PROBE_TIMEOUT, client.request_text(request)).await;
        tokio::time::sleep(PROBE_INTERVAL).await;
        if !matches!(answer, Ok(Ok(_))) {
            *away += start.elapsed();
        }
    }
}
