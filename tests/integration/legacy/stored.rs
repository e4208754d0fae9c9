//! Objects as v0.5.0 stored them.

use anyhow::Result;
use serde_json::{Value, json};

use super::go_agent::{BOOTSTRAPPED, INSTALLED, PREFIX, facts, mark};
use crate::support::{CLUSTER, JOIN, OURS, Site, cloud_config};

pub const BUNDLE: &str = "registry.invalid/byoh/byoh-bundle-ubuntu_20.04.1_x86-64_k8s:v1.26.6";

/// Has the marks by which the script of v0.5.0's built-in installer is known, and its worst habit.
pub fn uninstall_script() -> String {
    format!("BUNDLE_ADDR={BUNDLE}\n: containerd.tar conf.tar dpkg --purge\nif true; then\n\tufw enable\nfi\n")
}

/// A Machine, its ByoMachine and its bootstrap data. With a host's name it is that host's node.
pub async fn machine(site: &Site<'_>, name: &str, node: Option<&str>) -> Result<Value> {
    let provider_id = node.map(|host| format!("byoh://{host}/x7k2p9"));
    site.machine(name, provider_id.as_ref().map_or(json!({}), |id| json!({"providerID": id})), &cloud_config(&[JOIN]))
        .await?;
    let finalizers = json!({"finalizers": ["byomachine.infrastructure.cluster.x-k8s.io"]});
    site.patch("ByoMachine", name, json!({"metadata": finalizers})).await?;
    if let Some((host, provider_id)) = node.zip(provider_id) {
        match site.api("Node").get_opt(host).await? {
            Some(_) => site.patch("Node", host, json!({"spec": {"providerID": provider_id}})).await?,
            None => site.add_node(host, &provider_id).await?,
        }
        let ready = json!({"type": "BYOHostReady", "status": "True", "lastTransitionTime": "2024-01-01T00:00:00Z"});
        site.patch_status("ByoMachine", name, json!({"ready": true, "conditions": [ready]})).await?;
    }
    site.until("ByoMachine", name, "has its owner", |it| it["metadata"]["ownerReferences"].is_array()).await
}

/// A ByoMachine that is gone.
pub fn gone(site: &Site<'_>) -> Value {
    json!({"metadata": {"namespace": site.namespace, "name": "gone", "uid": "5d1c1b1e-0000-4000-8000-000000000000"}})
}

/// A ByoHost with those of v0.5.0's marks for this ByoMachine that `marks` names.
pub async fn host(site: &Site<'_>, name: &str, machine: &Value, marks: &str) -> Result<()> {
    let [namespace, byo_machine, uid] =
        ["namespace", "name", "uid"].map(|key| machine["metadata"][key].as_str().unwrap_or_default());
    let mut host = json!({"metadata": {"labels": {"site": "north"}}, "spec": {}, "status": facts()});
    for part in marks.split_whitespace() {
        let mut annotate = |key: String, value: String| host["metadata"]["annotations"][key] = json!(value);
        match part {
            "labels" => {
                annotate(format!("{PREFIX}/endpointip"), site.management.address().ip().to_string());
                annotate(format!("{PREFIX}/k8sversion"), "v1.26.6".into());
                host["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"] = json!(CLUSTER);
                host["metadata"]["labels"][format!("{PREFIX}/byomachine-name")] =
                    json!(format!("{namespace}.{byo_machine}"));
                host["spec"]["bootstrapSecret"] =
                    json!({"kind": "Secret", "namespace": namespace, "name": byo_machine});
            }
            "unregistering" => annotate(format!("{PREFIX}/unregistering"), String::new()),
            "paused" => annotate("cluster.x-k8s.io/paused".into(), String::new()),
            "machineRef" => {
                host["status"]["machineRef"] = json!({"apiVersion": OURS, "kind": "ByoMachine", "namespace": namespace, "name": byo_machine, "uid": uid});
            }
            "bootstrapped" => mark(&mut host, BOOTSTRAPPED, None),
            "installed" => mark(&mut host, INSTALLED, None),
            "script" => host["spec"]["uninstallationScript"] = json!(uninstall_script()),
            _ => anyhow::bail!("no mark is called {part}"),
        }
    }
    let status = host["status"].take();
    site.apply("ByoHost", name, json!({"metadata": host["metadata"], "spec": host["spec"]})).await?;
    site.patch_status("ByoHost", name, status).await
}

/// The marks of a node that the built-in installer has set up.
pub const NODE: &str = "labels machineRef bootstrapped installed script";
