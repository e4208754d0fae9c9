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
    Link { provider_id: String, labels: BTreeMap<String, String> },
    /// Deletes this very version of the Node.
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
            let seen = Preconditions { uid: node.uid.clone(), resource_version: node.resource_version.clone() };
            match api.delete(&node.name, &DeleteParams::default().preconditions(seen)).await {
                // The watch shows the new version, on which the machine decides again.
                Err(error) if error.is_conflict() => Ok(()),
                deleted => deleted.map(drop),
            }
        }
    };
    written.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
}
