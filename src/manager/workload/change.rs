//! The two changes that the manager makes to a Node.

use std::collections::BTreeMap;

use kube::{
    Api,
    api::{DeleteParams, Patch, Preconditions},
};
use serde_json::json;

use super::node::{Node, NodeObject};
use crate::{api::names, client::Diagnose, manager::runtime::patch_params};

#[derive(Debug, PartialEq)]
pub enum NodeChange {
    /// Sets both in one patch, so that the labels are there when Cluster API removes the Node's uninitialized taint.
    Link {
        provider_id: String,
        labels: BTreeMap<String, String>,
    },
    Delete,
}

/// Both requests have a UID precondition, so that they never affect a new Node of the same name.
pub(super) async fn write(api: &Api<NodeObject>, node: &Node, change: NodeChange) -> kube::Result<()> {
    let written = match change {
        NodeChange::Link { provider_id, labels } => {
            let mut patch = json!({"metadata": {"uid": node.uid}, "spec": {"providerID": provider_id}});
            if labels != node.host_labels {
                let keys = node.host_labels.keys().chain(labels.keys());
                patch["metadata"]["labels"] = keys.map(|key| (key, json!(labels.get(key)))).collect();
                patch["metadata"]["annotations"] = json!({names::HOST_LABELS: json!(labels).to_string()});
            }
            api.patch(&node.name, &patch_params(), &Patch::Merge(patch)).await.map(drop)
        }
        NodeChange::Delete => {
            let params =
                DeleteParams::default().preconditions(Preconditions { uid: node.uid.clone(), resource_version: None });
            api.delete(&node.name, &params).await.map(drop)
        }
    };
    written.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
}
