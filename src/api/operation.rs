//! Host operations: all that is asked of a host besides its claim. The request is in the ByoHost's `spec.operation`,
//! and the agent answers in `status.agent.operation`.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    condition::{Conditions, OPERATION_SUCCEEDED},
    host::{ByoHost, random_id},
    reason::Reason,
    unset,
};

/// Something that the host's agent is to do once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    /// A random ID. The agent never carries out the same one twice.
    #[schemars(regex(pattern = r"^[a-z0-9]{6,64}$"))]
    pub id: String,
    /// Prepare or UpgradeNode. Its parameters are in the field of the same name.
    #[schemars(with = "String", extend("enum" = ["Prepare", "UpgradeNode"]))]
    pub r#type: OperationType,
    /// When it was requested.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub requested_at: Time,
    /// The spec.claim.id whose node the manager is upgrading. The operation is removed with that claim.
    #[serde(rename = "claimID", default, skip_serializing_if = "unset")]
    pub claim_id: String,
    /// How many requests for the same work have failed before this one.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(range(min = 0))]
    pub retries: i32,
    /// The Secret with the installation plan, which the host may read until it is done. Written by the manager.
    #[serde(default, skip_serializing_if = "unset")]
    pub plan_secret: String,
    #[serde(default, skip_serializing_if = "unset")]
    pub prepare: Option<Prepare>,
    #[serde(default, skip_serializing_if = "unset")]
    pub upgrade_node: Option<UpgradeNode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
pub enum OperationType {
    Prepare,
    UpgradeNode,
    /// One that a later release has added.
    #[serde(other)]
    Unknown,
}

impl OperationType {
    /// For `status.agent.supportedOperations`.
    pub fn supported() -> Vec<String> {
        [Self::Prepare, Self::UpgradeNode].map(|r#type| <&str>::from(r#type).into()).into()
    }
}

/// Downloads and verifies a Kubernetes version. A node also pulls its images. Nothing that runs is disturbed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Prepare {
    /// Such as v1.34.3.
    pub kubernetes_version: String,
    /// The K8sInstallerConfigTemplate that says where the files come from. By default that is the one in the
    /// installerRef of the host's machine, and for a free host the official releases.
    #[serde(default, skip_serializing_if = "unset")]
    pub installer_template: String,
    /// The mirror, if that config names no source. By default the installerMirror of the host's ByoCluster.
    #[serde(default, skip_serializing_if = "unset")]
    pub mirror: String,
}

/// Upgrades the host's node with kubeadm, changes its kubelet's flags, or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UpgradeNode {
    /// The new version. Without one, the node keeps its binaries.
    #[serde(skip_serializing_if = "unset")]
    pub kubernetes_version: String,
    /// Flags to give the kubelet, in place of any of the same names.
    #[serde(skip_serializing_if = "unset")]
    pub kubelet_args: Vec<Arg>,
    /// The names of flags to take away from the kubelet.
    #[serde(skip_serializing_if = "unset")]
    pub removed_kubelet_args: Vec<String>,
    /// kubeadm's --patches.
    #[serde(skip_serializing_if = "unset")]
    pub patches_directory: String,
    /// kubeadm's --ignore-preflight-errors.
    #[serde(skip_serializing_if = "unset")]
    pub ignore_preflight_errors: Vec<String>,
}

/// A flag of the kubelet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Arg {
    /// Its name, without dashes in front.
    pub name: String,
    /// Its value.
    #[serde(default)]
    pub value: String,
}

impl Arg {
    /// Whether it is one word in `kubeadm-flags.env`, and means the same there.
    pub fn is_plain(&self) -> bool {
        let is_name = self.name.starts_with(|c: char| c.is_ascii_alphabetic())
            && self.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        is_name && self.value.chars().all(|c| c.is_ascii_graphic() && !"\"'`\\$".contains(c))
    }
}

/// The progress of an operation, as recorded on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OperationStatus {
    /// The operation's ID.
    pub id: String,
    /// Running, Succeeded or Failed.
    pub phase: OperationPhase,
    /// The step that is running, what was done, or why it failed.
    #[serde(default, skip_serializing_if = "unset")]
    pub message: String,
    /// True if a failed UpgradeNode has left components of the control plane at the new version.
    #[serde(default, skip_serializing_if = "unset")]
    pub partial: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum OperationPhase {
    #[default]
    Running,
    Succeeded,
    Failed,
}

impl Operation {
    pub fn prepare(prepare: Prepare, now: Timestamp) -> Self {
        Self { prepare: Some(prepare), ..Self::new(OperationType::Prepare, now) }
    }

    pub fn upgrade_node(upgrade_node: UpgradeNode, now: Timestamp) -> Self {
        Self { upgrade_node: Some(upgrade_node), ..Self::new(OperationType::UpgradeNode, now) }
    }

    fn new(r#type: OperationType, now: Timestamp) -> Self {
        Self {
            id: random_id(),
            r#type,
            requested_at: Time(now),
            claim_id: String::new(),
            retries: 0,
            plan_secret: String::new(),
            prepare: None,
            upgrade_node: None,
        }
    }

    /// The Kubernetes version whose files it needs, if any.
    pub fn kubernetes_version(&self) -> Option<&str> {
        let version = match self.r#type {
            OperationType::Prepare => &self.prepare.as_ref()?.kubernetes_version,
            OperationType::UpgradeNode => &self.upgrade_node.as_ref()?.kubernetes_version,
            OperationType::Unknown => return None,
        };
        Some(version.as_str()).filter(|version| !version.is_empty())
    }
}

impl ByoHost {
    /// Why the agent must not be asked for such an operation, if it must not.
    pub fn check_operation(&self, r#type: OperationType) -> Result<(), String> {
        let name = <&str>::from(r#type);
        if !self.has_reported() {
            Err("its agent has not reported yet".into())
        } else if self.agent().is_some_and(|agent| agent.supported_operations.iter().any(|it| it == name)) {
            Ok(())
        } else {
            Err(format!("its agent does not support the operation {name}. Upgrade the agent"))
        }
    }

    /// The agent's answer to `spec.operation`.
    pub fn operation_answer(&self) -> Option<&OperationStatus> {
        let id = &self.spec.operation.as_ref()?.id;
        self.agent()?.operation.as_ref().filter(|status| status.id == *id)
    }

    /// How far `spec.operation` has come. It counts as failed while the manager cannot make its plan.
    pub fn operation_status(&self) -> Option<OperationStatus> {
        let id = self.spec.operation.as_ref()?.id.clone();
        let refusal = self.condition(OPERATION_SUCCEEDED).filter(|it| {
            it.observed_generation == self.metadata.generation && it.reason == Reason::InvalidSpec.as_str()
        });
        let unanswered = |phase, message: &str| OperationStatus { id, phase, message: message.into(), partial: false };
        Some(match (self.operation_answer(), refusal) {
            (Some(answer), _) => answer.clone(),
            (None, Some(refusal)) => unanswered(OperationPhase::Failed, &refusal.message),
            (None, None) => unanswered(OperationPhase::Running, "waiting for the agent"),
        })
    }
}
