//! Keeps the node's API server from hanging while kubeadm replaces the etcd member that it uses.
//!
//! Left alone, it takes requests and answers none until its liveness probe fails. The kubelet waits for one of them
//! before it starts the new etcd. A stopped API server refuses them at once, and the kubelet starts it again.

use std::{convert::Infallible, fs, future, time::Duration};

use tokio::time::sleep;

use crate::agent::{flags::system_hostname, host::node};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Runs beside kubeadm, and stops the API server once if etcd's manifest changes. A failure only costs time.
pub async fn restart_with_etcd() -> Infallible {
    let read = || fs::read(node::ETCD_POD).ok();
    if let Some(old) = read() {
        while read().as_ref() == Some(&old) {
            sleep(POLL_INTERVAL).await;
        }
        let pod = format!("kube-apiserver-{}", node::node_name(&system_hostname()));
        match node::stop_static_pod("kube-system", &pod).await {
            Ok(was_running) => tracing::info!(was_running, "stopped the API server while etcd is replaced"),
            Err(failure) => tracing::warn!("the API server will be away for longer: {failure}"),
        }
    }
    future::pending().await
}
