//! What a move to another management cluster stores: the record of its progress, and the Secret that
//! hands agents over to the target.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::{Object, names};

/// A handover's Secret, Role and RoleBindings have names that start with this.
pub const HANDOVER_PREFIX: &str = "byoh-handover-";
/// The key of the target's bootstrap kubeconfig in a handover's Secret.
pub const HANDOVER_KEY: &str = "bootstrap-kubeconfig";
/// The annotation that says when the token in a handover's Secret ends.
pub const HANDOVER_EXPIRES: &str = "byoh.infrastructure.cluster.x-k8s.io/expires";

pub fn handover_has_expired(secret: &impl Object, now: Timestamp) -> bool {
    secret.annotation(HANDOVER_EXPIRES).and_then(|time| time.parse().ok()).is_some_and(|end| now > end)
}

/// The progress of a move. The target's controllers are unpaused from `Starting` on, and the source's only before
/// `Copying` and from `Undoing` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MoveStage {
    /// The source is complete, and the target has a paused copy of some of it.
    Copying,
    /// The target's paused copy is complete, and the source's is being removed.
    Leaving,
    /// The move is decided, and the target is being unpaused.
    Starting,
    Moved,
    /// A rollback is restoring the source from the target's copy.
    Returning,
    /// The source is complete again, and the target's copy is being removed.
    Undoing,
}

/// The record of one cluster's move, or of a namespace's free hosts'. It is a Lease in the source, since nothing
/// takes Leases along to another cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveRecord {
    /// Marks the objects that this move has touched.
    pub id: String,
    pub stage: MoveStage,
    /// The Cluster's name. Free hosts have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// The target's address, for messages.
    pub target: String,
    /// The UID of the target's namespace kube-system, by which it is recognized at any address.
    #[serde(rename = "targetID")]
    pub target_id: String,
    /// Whether someone had paused the Cluster before. It then stays paused.
    #[serde(default)]
    pub was_paused: bool,
    /// Further namespaces from which objects are copied: that of a ClusterClass.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_namespaces: Vec<String>,
}

impl MoveRecord {
    pub fn lease_name(cluster: Option<&str>) -> String {
        cluster.map_or("byoh-free-hosts-move".into(), |name| names::object_name(&format!("byoh-move-{name}")))
    }

    pub fn read(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.annotation(names::MOVE_RECORD)?).ok()
    }

    pub fn lease(&self, resource_version: Option<String>) -> Lease {
        let metadata = ObjectMeta {
            name: Some(Self::lease_name(self.cluster.as_deref())),
            resource_version,
            labels: Some([(names::MOVE_RECORD.into(), String::new())].into()),
            annotations: Some([(names::MOVE_RECORD.into(), serde_json::json!(self).to_string())].into()),
            ..ObjectMeta::default()
        };
        let holder_identity = Some(format!("{:?}: {}", self.stage, self.target));
        Lease { metadata, spec: Some(LeaseSpec { holder_identity, ..LeaseSpec::default() }) }
    }

    /// What is moving, for messages.
    pub fn title(&self) -> String {
        self.cluster.as_ref().map_or("free hosts".into(), |name| format!("cluster {name}"))
    }

    /// The flag by which `byohctl move` chooses it.
    pub fn flag(&self) -> String {
        self.cluster.as_ref().map_or("--free-hosts".into(), |name| format!("--clusters {name}"))
    }

    /// Whether a Cluster of this name in the source may be a second one, beside the real one in the target.
    pub fn has_left(&self) -> bool {
        !matches!(self.stage, MoveStage::Copying | MoveStage::Undoing)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_stored_record_opens() {
        let stored = r#"{"id":"19b5a1","stage":"Moved","cluster":"a","target":"https://t:6443","targetID":"u"}"#;
        let lease = from_value(json!({"metadata": {"annotations": {names::MOVE_RECORD: stored}}})).unwrap();
        let record = MoveRecord::read(&lease).unwrap();
        assert!(record.has_left() && !record.was_paused);
        assert_eq!(record.lease(None).name(), "byoh-move-a");
        assert_eq!(MoveRecord::read(&record.lease(None)), Some(record));
    }
}
