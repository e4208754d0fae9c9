//! The requests to a workload cluster around the disruption of a node. An error is a message for a condition.

use kube::{
    Api, Client,
    api::{ListParams, Patch},
    core::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::{Value, json};

use crate::{
    api::{Object, names, version::KubernetesVersion},
    client::describe,
    manager::runtime::patch_params,
};

const KUBEADM_CONFIG: &str = "kubeadm-config";
const VERSION_KEY: &str = "kubernetesVersion:";

pub struct WorkloadCluster(pub(super) Client);

pub(super) fn failed(step: impl std::fmt::Display) -> impl FnOnce(kube::Error) -> String {
    move |error| format!("Cannot {step} in the workload cluster: {}", describe(&error))
}

fn is_ready(object: &DynamicObject) -> bool {
    let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
}

impl WorkloadCluster {
    pub(super) fn api(&self, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.0.clone(), namespace, &resource),
            None => Api::all_with(self.0.clone(), &resource),
        }
    }

    async fn node(&self, name: &str) -> Result<DynamicObject, String> {
        self.api("Node", None).get(name).await.map_err(failed(format!("get Node {name}")))
    }

    pub async fn has_several_nodes(&self) -> Result<bool, String> {
        let listed = self.api("Node", None).list_metadata(&ListParams::default().limit(2)).await;
        Ok(listed.map_err(failed("list Nodes"))?.items.len() > 1)
    }

    /// Checks that the Node is Ready, at this version if one is given, and so is its etcd if it has one.
    pub async fn check_node(&self, name: &str, version: Option<&str>) -> Result<(), String> {
        let node = self.node(name).await?;
        let found = node.data["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap_or_default();
        if !is_ready(&node) || self.etcd_pod(name).await?.is_some_and(|pod| !is_ready(&pod)) {
            Err(format!("Waiting for Node {name} and its control plane, if it has one, to be Ready"))
        } else if let Some(version) = version.filter(|it| it.parse::<KubernetesVersion>() != found.parse()) {
            Err(format!("Waiting for Node {name} to report {version}; it has {found}"))
        } else {
            Ok(())
        }
    }

    /// Checks that the Node's status was written during this boot of its host, if it names one.
    pub async fn check_boot_id(&self, name: &str, boot_id: &str) -> Result<(), String> {
        match self.node(name).await?.data["status"]["nodeInfo"]["bootID"].as_str() {
            Some(found) if !found.is_empty() && found != boot_id => {
                Err(format!("Waiting for Node {name} to report the new boot ID"))
            }
            Some(_) | None => Ok(()),
        }
    }

    /// The ID of the container of the Node's etcd, if it has one.
    pub async fn etcd_container(&self, node: &str) -> Result<Option<String>, String> {
        let pod = self.etcd_pod(node).await?;
        Ok(pod.and_then(|pod| Some(pod.data["status"]["containerStatuses"][0]["containerID"].as_str()?.into())))
    }

    async fn etcd_pod(&self, node: &str) -> Result<Option<DynamicObject>, String> {
        self.api("Pod", Some("kube-system")).get_opt(&format!("etcd-{node}")).await.map_err(failed("get etcd's pod"))
    }

    /// A Node that someone else has cordoned stays so.
    pub async fn set_cordon(&self, name: &str, cordoned: bool) -> Result<(), String> {
        let node = self.node(name).await?;
        let is_due = if cordoned {
            node.data["spec"]["unschedulable"] != true
        } else {
            node.annotation(names::DISRUPTED).is_some()
        };
        if is_due {
            let annotations = json!({names::DISRUPTED: cordoned.then_some("")});
            let metadata = json!({"resourceVersion": node.metadata.resource_version, "annotations": annotations});
            let patch =
                Patch::Merge(json!({"metadata": metadata, "spec": {"unschedulable": cordoned.then_some(true)}}));
            self.api("Node", None)
                .patch(name, &patch_params(), &patch)
                .await
                .map_err(failed(format!("patch Node {name}")))?;
        }
        Ok(())
    }

    /// The version from which `kubeadm upgrade node` and `kubeadm join` take that of a control plane.
    pub async fn kubeadm_version(&self) -> Result<String, String> {
        let config_map = self.kubeadm_config().await?;
        let line = configuration(&config_map.data).lines().find_map(|line| line.strip_prefix(VERSION_KEY));
        Ok(line.unwrap_or_default().trim().into())
    }

    pub async fn set_kubeadm_version(&self, version: &str) -> Result<(), String> {
        let config_map = self.kubeadm_config().await?;
        let old = configuration(&config_map.data);
        let set =
            |line: &str| if line.starts_with(VERSION_KEY) { format!("{VERSION_KEY} {version}\n") } else { line.into() };
        let new: String = old.split_inclusive('\n').map(set).collect();
        if new != old {
            let metadata = json!({"resourceVersion": config_map.metadata.resource_version});
            let patch = Patch::Merge(json!({"metadata": metadata, "data": {"ClusterConfiguration": new}}));
            let api = self.api("ConfigMap", Some("kube-system"));
            api.patch(KUBEADM_CONFIG, &patch_params(), &patch).await.map_err(failed("patch kubeadm-config"))?;
        }
        Ok(())
    }

    async fn kubeadm_config(&self) -> Result<DynamicObject, String> {
        self.api("ConfigMap", Some("kube-system")).get(KUBEADM_CONFIG).await.map_err(failed("get kubeadm-config"))
    }
}

fn configuration(config_map: &Value) -> &str {
    config_map["data"]["ClusterConfiguration"].as_str().unwrap_or_default()
}
