//! What the node's own cluster says of it, asked with the kubelet's credentials.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::kubeadm;
use crate::{
    agent::{
        flags::system_hostname,
        host::{StepFailure, node},
        install::commands::ask,
    },
    api::version::KubernetesVersion,
    client::describe,
};

const TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// A new kubelet may make the static pods again, a few seconds after it has reported the node as Ready.
pub const MIN_READY: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Requests hang while etcd is away.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// More than one restart takes, which a kubelet may need after a boot.
const MAX_POLLS_WITHOUT_KUBELET: u32 = 15;

/// What must hold of the Node, besides that it is Ready.
#[derive(Default)]
pub struct Expectation<'a> {
    pub kubelet_version: Option<&'a str>,
    /// By this host's clock, as the kubelet's heartbeats are.
    pub heartbeat_since: Option<Timestamp>,
}

async fn get(path: &str) -> Result<Value, String> {
    let client = node::kubelets_client().map_err(|error| format!("cannot use {}: {error}", node::KUBELET_CONF))?;
    let request = http::Request::get(format!("/api/v1/{path}")).body(Vec::new()).map_err(|error| error.to_string())?;
    let answer =
        timeout(REQUEST_TIMEOUT, client.request(request)).await.map_err(|_| "the API server does not answer")?;
    answer.map_err(|error| format!("cannot get {path}: {}", describe(&error)))
}

/// kubeadm's ClusterConfiguration.
pub async fn cluster_configuration() -> Result<Value, String> {
    let config_map = get("namespaces/kube-system/configmaps/kubeadm-config").await?;
    let text = config_map["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
    serde_saphyr::from_str(text).map_err(|_| "the ConfigMap kubeadm-config has no readable ClusterConfiguration".into())
}

/// Waits until the Node and its control-plane pods have been Ready for `min_ready`.
pub async fn wait_until_healthy(expected: &Expectation<'_>, min_ready: Duration) -> Result<(), StepFailure> {
    let failed = |cause: String| Err(StepFailure::new("waiting for the node to be healthy", cause));
    let (give_up, mut healthy_since, mut polls_without_kubelet) = (Instant::now() + TIMEOUT, None, 0);
    loop {
        let has_kubelet = ask("systemctl", &["is-active", "kubelet"]).await.is_ok();
        polls_without_kubelet += u32::from(!has_kubelet);
        if polls_without_kubelet > MAX_POLLS_WITHOUT_KUBELET {
            return failed(format!("the kubelet exits: {}", kubelets_last_error().await));
        }
        match if has_kubelet { check(expected).await } else { Err("the kubelet does not run".into()) } {
            Ok(()) if healthy_since.get_or_insert_with(Instant::now).elapsed() >= min_ready => return Ok(()),
            Ok(()) => {}
            Err(cause) if Instant::now() > give_up => return failed(format!("after {} s, {cause}", TIMEOUT.as_secs())),
            Err(_) => healthy_since = None,
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn kubelets_last_error() -> String {
    let log = ask("journalctl", &["--identifier=kubelet", "--lines=500", "--output=cat", "--no-pager"]).await;
    let line = log.iter().flat_map(|log| log.lines()).rfind(|line| line.contains("err=") || line.starts_with("Error"));
    line.unwrap_or("see `journalctl --unit kubelet`").into()
}

async fn check(expected: &Expectation<'_>) -> Result<(), String> {
    let name = node::node_name(&system_hostname());
    check_node(&get(&format!("nodes/{name}")).await?, expected).map_err(|fault| format!("Node {name} {fault}"))?;
    for component in kubeadm::components() {
        let pod = get(&format!("namespaces/kube-system/pods/{component}-{name}")).await?;
        ready_condition(&pod).ok_or_else(|| format!("the pod {component}-{name} is not Ready"))?;
    }
    Ok(())
}

fn ready_condition(object: &Value) -> Option<&Value> {
    object["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == "Ready" && it["status"] == "True")
}

fn check_node(node: &Value, expected: &Expectation) -> Result<(), &'static str> {
    let heartbeat = ready_condition(node).ok_or("is not Ready")?["lastHeartbeatTime"].as_str();
    let heartbeat = heartbeat.and_then(|time| time.parse().ok()).map(Timestamp::as_second);
    let parse = |version: Option<&str>| version?.parse::<KubernetesVersion>().ok();
    let version = parse(node["status"]["nodeInfo"]["kubeletVersion"].as_str());
    if heartbeat < expected.heartbeat_since.map(Timestamp::as_second) {
        Err("has no heartbeat from the new kubelet")
    } else if expected.kubelet_version.is_some() && version != parse(expected.kubelet_version) {
        Err("reports another version")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_new_kubelets_report_counts() {
        let restart = "2026-01-01T00:00:05.5Z".parse().ok();
        let expected = Expectation { kubelet_version: Some("v1.34.3"), heartbeat_since: restart };
        for (ready, second, version, is_healthy) in [
            ("True", 5, "v1.34.3+site", true),
            ("True", 4, "v1.34.3", false),
            ("False", 6, "v1.34.3", false),
            ("True", 6, "v1.33.4", false),
        ] {
            let ready = serde_json::json!({"type": "Ready", "status": ready, "lastHeartbeatTime": format!("2026-01-01T00:00:0{second}Z")});
            let node = serde_json::json!({"status": {"conditions": [ready], "nodeInfo": {"kubeletVersion": version}}});
            assert_eq!(check_node(&node, &expected).is_ok(), is_healthy, "{node}");
        }
    }
}
