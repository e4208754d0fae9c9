//! The node as its own cluster sees it, and whether a `kubeadm join` that was interrupted had done all its work.

use std::fs;
use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};

use super::{KUBELET_CONF, KUBELET_FLAGS};
use crate::client::{self, Backoff, describe, kubeconfig};

/// After a reboot, the API server may need this host's own etcd member before it can answer.
const TIMEOUT: Duration = Duration::from_secs(60);
/// kubeadm removes it once the kubelet has a certificate of its own, which is the last that it does on a worker.
const BOOTSTRAP_KUBELET_CONF: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const API_SERVER_POD: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
/// On a control plane, kubeadm's last change is this label.
const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

/// Asks the cluster, with the kubelet's credentials. In doubt the answer is no, and the host is reset and joins again.
pub async fn has_joined(hostname: &str) -> bool {
    if Path::new(BOOTSTRAP_KUBELET_CONF).exists() || !Path::new(KUBELET_CONF).exists() {
        return false;
    }
    let name = node_name(hostname);
    match tokio::time::timeout(TIMEOUT, get_node(&name)).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(Some(node)) => !Path::new(API_SERVER_POD).exists() || node.labels().contains_key(CONTROL_PLANE_LABEL),
        Ok(None) => false,
        Err(error) => {
            tracing::warn!("cannot ask the cluster whether this host has joined it: {error:#}");
            false
        }
    }
}

/// The name under which the kubelet registers.
pub fn node_name(hostname: &str) -> String {
    let flags = fs::read_to_string(KUBELET_FLAGS).unwrap_or_default();
    hostname_override(&flags).unwrap_or(hostname).to_ascii_lowercase()
}

/// A client for the node's own cluster, with the kubelet's credentials.
pub fn kubelets_client() -> anyhow::Result<kube::Client> {
    let mut config = kubeconfig::config(&kubeconfig::parse(&fs::read(KUBELET_CONF)?)?)?;
    config.proxy_url = None;
    Ok(client::connect(config)?)
}

async fn get_node(name: &str) -> anyhow::Result<Option<Node>> {
    let (nodes, mut backoff) = (Api::<Node>::all(kubelets_client()?), Backoff::for_requests());
    loop {
        match nodes.get_opt(name).await {
            Ok(node) => return Ok(node),
            Err(error) => tracing::debug!("cannot get Node {name}: {}", describe(&error)),
        }
        backoff.wait().await;
    }
}

fn hostname_override(kubelet_flags: &str) -> Option<&str> {
    kubelet_flags.split_once("--hostname-override=")?.1.split([' ', '"', '\n']).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_may_have_another_name_than_the_host() {
        assert_eq!(hostname_override("KUBELET_KUBEADM_ARGS=\"--v=2 --hostname-override=a.b\"\n"), Some("a.b"));
        assert_eq!(hostname_override("KUBELET_KUBEADM_ARGS=\"\"\n"), None);
    }
}
