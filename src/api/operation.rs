//! Host operations: all that is asked of a host besides its claim. The request is in the ByoHost's `spec.operation`,
//! and the agent answers in `status.agent.operation`.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    condition::{Conditions, OPERATION_SUCCEEDED},
    etcd::{RestoreEtcd, SnapshotEtcd},
    host::{ByoHost, random_id},
    reason::Reason,
    unset,
};

/// The `requestedBy` of a Prepare that comes from a ByoCluster's `spec.prepareSpareHosts`.
pub const SPARE_HOSTS_REQUESTER: &str = "prepareSpareHosts";
const DEFAULT_TRIAL: Duration = Duration::from_secs(120);

/// Something that the host's agent is to do once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    /// A random ID. The agent never carries out the same one twice.
    #[schemars(regex(pattern = r"^[a-z0-9]{6,64}$"))]
    pub id: String,
    /// Its parameters, if it has any, are in the field of the same name. RenewCertificates renews those of a control
    /// plane. Purge removes what is left on a free host, and ends its agent.
    #[schemars(with = "String", extend("enum" = OperationType::names(OperationType::KNOWN)))]
    pub r#type: OperationType,
    /// When it was requested.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub requested_at: Time,
    /// What has asked for it, unless that is an upgrade in place: byohctl, prepareSpareHosts, or ByoMaintenance and a
    /// name.
    #[serde(default, skip_serializing_if = "unset")]
    pub requested_by: String,
    /// The spec.claim.id whose node it is for. The operation is removed with that claim.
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
    #[serde(default, skip_serializing_if = "unset")]
    pub reboot: Option<Reboot>,
    #[serde(default, skip_serializing_if = "unset")]
    pub upgrade_agent: Option<UpgradeAgent>,
    #[serde(default, skip_serializing_if = "unset")]
    pub snapshot_etcd: Option<SnapshotEtcd>,
    #[serde(default, skip_serializing_if = "unset")]
    pub restore_etcd: Option<RestoreEtcd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
pub enum OperationType {
    Prepare,
    UpgradeNode,
    Reboot,
    UpgradeAgent,
    RenewCertificates,
    SnapshotEtcd,
    RestoreEtcd,
    Purge,
    /// One that a later release has added.
    #[serde(other)]
    Unknown,
}

impl OperationType {
    pub const KNOWN: &[Self] = &[
        Self::Prepare,
        Self::UpgradeNode,
        Self::Reboot,
        Self::UpgradeAgent,
        Self::RenewCertificates,
        Self::SnapshotEtcd,
        Self::RestoreEtcd,
        Self::Purge,
    ];

    pub fn names<'a>(types: impl IntoIterator<Item = &'a Self>) -> Vec<String> {
        types.into_iter().map(|r#type| <&str>::from(r#type).into()).collect()
    }
}

/// Runs /etc/byoh/pre-reboot, if the host has it, and reboots the host. It drains nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Reboot {
    /// How long that executable may run. By default for ever.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(range(min = 0))]
    pub hook_timeout_seconds: i32,
    /// The operation fails if the host still needs a reboot afterwards.
    #[serde(skip_serializing_if = "unset")]
    pub clears_requirement: bool,
}

/// The new agent. A host goes back to its old one unless the new one reaches the management cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeAgent {
    /// The binary's URL, or its path on the hosts. {arch} stands for the host's architecture.
    pub url: String,
    /// The binary's SHA-256 for each architecture, such as amd64.
    pub sha256: BTreeMap<String, String>,
    /// Its version, such as v0.7.0. Hosts that have it are skipped, and a binary of another is refused.
    #[serde(default, skip_serializing_if = "unset")]
    pub version: String,
    /// How long the new agent has to reach the management cluster. By default 120.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(range(min = 1))]
    pub trial_seconds: Option<i32>,
}

impl UpgradeAgent {
    /// `Err` starts with the name of the field that is wrong.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_web = ["http://", "https://"].iter().any(|scheme| self.url.starts_with(scheme));
        let is_digest = |text: &String| text.len() == 64 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        if !(is_web || self.url.starts_with('/')) || self.url.contains(['@', '?']) {
            Err("url must be an http:// or https:// URL with no login and no query, or an absolute path")
        } else if self.sha256.is_empty() || !self.sha256.values().all(is_digest) {
            Err("sha256 must have 64 hexadecimal digits for each architecture, as `sha256sum` prints them")
        } else {
            Ok(())
        }
    }

    pub fn is_version(&self, version: &str) -> bool {
        !self.version.is_empty() && self.version.trim_start_matches('v') == version.trim_start_matches('v')
    }

    pub fn trial(&self) -> Duration {
        self.trial_seconds.map_or(DEFAULT_TRIAL, |seconds| Duration::from_secs(seconds.unsigned_abs().into()))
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

    pub fn new(r#type: OperationType, now: Timestamp) -> Self {
        Self {
            id: random_id(),
            r#type,
            requested_at: Time(now),
            requested_by: String::new(),
            claim_id: String::new(),
            retries: 0,
            plan_secret: String::new(),
            prepare: None,
            upgrade_node: None,
            reboot: None,
            upgrade_agent: None,
            snapshot_etcd: None,
            restore_etcd: None,
        }
    }

    /// Whether the manager has requested it for an upgrade in place.
    pub fn is_of_upgrade(&self) -> bool {
        !self.claim_id.is_empty() && self.requested_by.is_empty()
    }

    /// A spare host's preparation gives way to a claim and to any other operation, and is left out of the host's history.
    pub fn is_for_spare(&self) -> bool {
        self.r#type == OperationType::Prepare && self.requested_by == SPARE_HOSTS_REQUESTER
    }

    /// The Kubernetes version whose files it needs, if any.
    pub fn kubernetes_version(&self) -> Option<&str> {
        let version = match self.r#type {
            OperationType::Prepare => &self.prepare.as_ref()?.kubernetes_version,
            OperationType::UpgradeNode => &self.upgrade_node.as_ref()?.kubernetes_version,
            _ => return None,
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
        } else if self.agent().is_some_and(|agent| agent.forbidden_operations.iter().any(|it| it == name)) {
            Err(format!("its owner has forbidden the operation {name}, with the agent's --forbid-operations"))
        } else if self.agent().is_some_and(|agent| agent.supported_operations.iter().any(|it| it == name)) {
            Ok(())
        } else {
            Err(format!("its agent does not support the operation {name}. Upgrade the agent"))
        }
    }

    /// What has the host's one operation for now, if anything has, in words that follow "the host is busy with".
    pub fn busy_with(&self) -> Option<String> {
        let is_running = self.operation_status().is_some_and(|status| status.phase == OperationPhase::Running);
        match (self.maintenance_lock(), &self.spec.operation) {
            (Some(lock), _) => Some(format!("ByoMaintenance {}", lock.maintenance)),
            (None, Some(operation)) if operation.is_for_spare() => None,
            // Its result decides that upgrade's next step.
            (None, Some(operation)) if operation.is_of_upgrade() => Some("an upgrade in place".into()),
            (None, Some(operation)) if is_running && self.check_operation(operation.r#type).is_ok() => {
                Some(format!("the operation {}", <&str>::from(operation.r#type)))
            }
            (None, _) => None,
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
