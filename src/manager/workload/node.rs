//! The fields that are cached of a Node, and how a host's Node is recognized.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::NodeAddress;
use kube::core::Object as Partial;
use serde::Deserialize;

use crate::api::{Object, host::ByoHost, names};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    addresses: Vec<NodeAddress>,
    node_info: NodeInfo,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "machineID")]
    machine_id: String,
}

pub type NodeObject = Partial<NodeSpec, NodeStatus>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub provider_id: String,
    /// The labels that we copied from its host.
    pub host_labels: BTreeMap<String, String>,
    pub uid: Option<String>,
    pub resource_version: Option<String>,
    machine_id: String,
    addresses: Vec<String>,
}

impl From<NodeObject> for Node {
    fn from(object: NodeObject) -> Self {
        let copied = object.annotation(names::HOST_LABELS).and_then(|json| serde_json::from_str(json).ok());
        let status = object.status.unwrap_or_default();
        Self {
            host_labels: copied.unwrap_or_default(),
            name: object.metadata.name.unwrap_or_default(),
            provider_id: object.spec.provider_id,
            uid: object.metadata.uid,
            resource_version: object.metadata.resource_version,
            machine_id: status.node_info.machine_id,
            addresses: status.addresses.into_iter().map(|address| address.address).collect(),
        }
    }
}

impl Node {
    /// The value for `spec.claim.oldNode`. A kubelet that registers under the Node's name changes it.
    pub fn version(&self) -> String {
        let digest = names::sha256_hex(format!("{:?}{:?}", self.uid, self.resource_version).as_bytes());
        format!("{}/{}", self.name, &digest[..16])
    }
}

/// Recognizes a host's Node by its providerID or, before it has one, by its name, machine ID and addresses.
pub struct NodeMatcher {
    name: String,
    machine_id: String,
    addresses: Vec<String>,
}

impl NodeMatcher {
    pub fn of(host: &ByoHost) -> Self {
        Self {
            name: host.name().into(),
            machine_id: host.agent().map(|agent| agent.machine_id.clone()).unwrap_or_default(),
            addresses: host.addresses().iter().map(ToString::to_string).collect(),
        }
    }

    pub(super) fn matches(&self, node: &Node) -> bool {
        names::host_of_provider_id(&node.provider_id).map_or_else(|| self.resembles(node), |host| host == self.name)
    }

    /// Whether the Node would match if it had no providerID.
    pub(super) fn resembles(&self, node: &Node) -> bool {
        let known = !self.machine_id.is_empty() && !node.machine_id.is_empty();
        let same_machine = known.then(|| self.machine_id == node.machine_id);
        // Cloned machines share their machine ID, so under another name an address must agree as well.
        let shares_address = || node.addresses.iter().any(|address| self.addresses.contains(address));
        if node.name == self.name {
            same_machine != Some(false)
        } else {
            same_machine == Some(true) && shares_address()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_node_is_told_from_its_clones_and_namesakes() {
        let matcher = NodeMatcher { name: "h".into(), machine_id: "id".into(), addresses: vec!["192.0.2.1".into()] };
        let cases = [
            ("h", "", "", "", true),
            ("h", "", "other", "192.0.2.1", false),
            ("renamed", "", "id", "192.0.2.1", true),
            ("clone", "", "id", "192.0.2.2", false),
            ("reused-address", "", "other", "192.0.2.1", false),
            ("before-reimaging", "byoh://h/abcdef", "other", "192.0.2.2", true),
            ("h", "byoh://h2/abcdef", "id", "192.0.2.1", false),
        ];
        for (name, provider_id, machine_id, address, expected) in cases {
            let (name, provider_id, machine_id) = (name.into(), provider_id.into(), machine_id.into());
            let node = Node { name, provider_id, machine_id, addresses: vec![address.into()], ..Node::default() };
            assert_eq!(matcher.matches(&node), expected, "{node:?}");
        }
    }
}
