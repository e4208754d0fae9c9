//! What Cluster API is rolling out: which control plane or MachineDeployment a Machine belongs to, and how the node
//! that this owner wants differs from the one that runs. It reads from the API server, and has no cache.

mod node_config;
mod owner;

use kube::{
    Api, Client,
    core::{ApiResource, DynamicObject, GroupVersionKind},
};

pub use self::{
    node_config::NodeConfig,
    owner::{Owner, OwnerRef},
};
use super::runtime::{ObjectKey, Result, WithStep};
use crate::api::{
    cluster::ByoCluster,
    core::{Cluster, CoreVersion, Machine},
};

/// Updates in place came with this version of Cluster API's kinds.
pub const CORE_VERSION: CoreVersion = CoreVersion::V1beta2;

/// One of Cluster API's kinds, by the start of its group.
pub fn cluster_api(client: &Client, namespace: &str, group_prefix: &str, kind: &str) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk(&format!("{group_prefix}cluster.x-k8s.io"), CORE_VERSION.as_str(), kind);
    Api::namespaced_with(client.clone(), namespace, &ApiResource::from_gvk(&kind))
}

pub fn machines(client: &Client, namespace: &str) -> Api<Machine> {
    Api::namespaced_with(client.clone(), namespace, &CORE_VERSION)
}

/// Whether the Cluster has the upgradeStrategy InPlace, and is not being deleted.
pub async fn upgrades_in_place(client: &Client, key: &ObjectKey) -> Result<bool> {
    let clusters = Api::<Cluster>::namespaced_with(client.clone(), &key.namespace, &CORE_VERSION);
    let cluster = clusters.get_opt(&key.name).await.step("get Cluster", key)?;
    let is_ours =
        |it: &Cluster| it.spec.infrastructure_ref.kind == "ByoCluster" && it.metadata.deletion_timestamp.is_none();
    let Some(cluster) = cluster.filter(is_ours) else { return Ok(false) };
    let key = key.sibling(&cluster.spec.infrastructure_ref.name);
    let byo_cluster = Api::<ByoCluster>::namespaced(client.clone(), &key.namespace).get_opt(&key.name).await;
    Ok(byo_cluster.step("get ByoCluster", &key)?.is_some_and(|it| it.spec.upgrades_in_place()))
}
