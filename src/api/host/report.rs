//! The part of a ByoHost's status that its agent writes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Holder;
use crate::api::{
    etcd::ScheduleStatus,
    hardware::{Boot, Hardware},
    operation::OperationStatus,
    preflight::PreflightFacts,
    quantity::Resources,
    reason::Reason,
    text::printable,
    unset,
};

pub const MAX_PREPARED_VERSIONS: usize = 16;

/// The part of a host's status that its agent writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The host's operating system and processor.
    #[serde(skip_serializing_if = "unset")]
    pub hostinfo: HostInfo,
    /// The host's network interfaces.
    #[serde(skip_serializing_if = "unset")]
    pub network: Vec<Interface>,
    /// The host's processors, memory and disk.
    #[serde(skip_serializing_if = "unset")]
    pub capacity: Resources,
    #[serde(skip_serializing_if = "unset")]
    pub hardware: Hardware,
    #[serde(skip_serializing_if = "unset")]
    pub boot: Boot,
    /// On a control plane: when the first of the certificates that kubeadm has issued for it expires.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub node_certificates_expire_at: Option<jiff::Timestamp>,
    /// The agent's version.
    #[serde(skip_serializing_if = "unset")]
    pub agent_version: String,
    /// The agent's progress with the claim, its flags, and the facts for the preflight checks.
    #[serde(skip_serializing_if = "unset")]
    pub agent: Option<AgentState>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostInfo {
    /// The operating system: linux.
    #[serde(skip_serializing_if = "unset")]
    pub osname: String,
    /// The distribution, as PRETTY_NAME in os-release gives it.
    #[serde(skip_serializing_if = "unset")]
    pub osimage: String,
    /// The processor architecture, such as amd64 or arm64.
    #[serde(skip_serializing_if = "unset")]
    pub architecture: String,
}

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Interface {
    /// The interface's name.
    #[serde(default, skip_serializing_if = "unset")]
    pub network_interface_name: String,
    /// Its hardware address, or empty.
    pub mac_addr: String,
    /// Its addresses, in CIDR form.
    #[serde(default, skip_serializing_if = "unset")]
    pub ip_addrs: Vec<String>,
    /// Whether it is up.
    #[serde(default, skip_serializing_if = "unset")]
    pub connected: bool,
    /// Whether the default route goes through it.
    #[serde(default, skip_serializing_if = "unset")]
    pub is_default: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct AgentState {
    /// The claim that is recorded in the agent's journal on the host, if any, and its progress.
    #[serde(skip_serializing_if = "unset")]
    pub carries: Option<ClaimStatus>,
    /// The ID of the last claim whose release the agent has completed.
    #[serde(skip_serializing_if = "unset")]
    pub released: String,
    /// Why the agent cannot accept a claim.
    #[serde(skip_serializing_if = "unset")]
    pub obstacle: Option<Problem>,
    /// The agent's --label flags. The manager copies them to the host's labels, never over an operator's.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(extend("maxProperties" = MAX_AGENT_LABELS))]
    pub labels: BTreeMap<String, String>,
    /// Whether the agent runs with --skip-installation.
    #[serde(skip_serializing_if = "unset")]
    pub skip_installation: bool,
    /// The content of /etc/machine-id, by which a Node with another name is recognized.
    #[serde(rename = "machineID", skip_serializing_if = "unset")]
    pub machine_id: String,
    /// A digest of the host's boot ID and MAC addresses. Two hosts that share a key overwrite each other's.
    #[serde(skip_serializing_if = "unset")]
    pub instance: String,
    /// What the agent can do that v0.6.0's could not: ConfirmOldNode, Queries, ResetCommands, ServiceAccountTokens,
    /// SkipInstallation.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = 64))]
    pub declared_features: Vec<String>,
    /// With --host-credentials service-account: the Secret of the token that the agent uses. The manager deletes the
    /// one before it.
    #[serde(skip_serializing_if = "unset")]
    pub token_secret: String,
    /// The types of spec.operation that the agent can carry out.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = 64))]
    pub supported_operations: Vec<String>,
    /// The types that the host's owner has ruled out, with the agent's --forbid-operations.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = 64))]
    pub forbidden_operations: Vec<String>,
    #[serde(skip_serializing_if = "unset")]
    pub etcd_snapshots: Option<ScheduleStatus>,
    /// While the host is free: the Kubernetes versions whose files are in its cache.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = MAX_PREPARED_VERSIONS), inner(length(max = 64)))]
    pub prepared_versions: Vec<String>,
    /// The progress of spec.operation, or else of the last operation.
    #[serde(skip_serializing_if = "unset")]
    pub operation: Option<OperationStatus>,
    /// The facts from which the condition PreflightPassed is derived.
    #[serde(skip_serializing_if = "unset")]
    pub preflight: Option<PreflightFacts>,
    /// The addresses that the agent picked for the node, when they are not simply the default route's.
    #[serde(rename = "nodeIPs", skip_serializing_if = "unset")]
    pub node_ips: Vec<String>,
    /// During a move: the Secret with the target management cluster's bootstrap kubeconfig, once the agent has stored it.
    #[serde(skip_serializing_if = "unset")]
    pub handover: Option<HeldHandover>,
}

/// An entry of `status.agent.declaredFeatures`.
#[derive(Clone, Copy, Debug, PartialEq, strum::VariantArray, strum::IntoStaticStr)]
pub enum Feature {
    ConfirmOldNode,
    Queries,
    ResetCommands,
    ServiceAccountTokens,
    SkipInstallation,
}

impl Feature {
    /// What this release's agent declares.
    pub fn all() -> Vec<String> {
        <Self as strum::VariantArray>::VARIANTS.iter().map(|feature| <&str>::from(feature).into()).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HeldHandover {
    /// The name of the Secret.
    pub name: String,
    /// Why the agent cannot reach the target management cluster with it.
    #[serde(skip_serializing_if = "unset")]
    pub failure: String,
}

pub const MAX_AGENT_LABELS: usize = 64;

/// The progress of a claim, as recorded in the agent's journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimStatus {
    #[serde(flatten)]
    pub holder: Holder,
    /// The stage that the agent has reached. Finishing means that kubeadm has succeeded and commands remain.
    pub stage: Stage,
    /// The step that is running, once it has taken three seconds.
    #[serde(default, skip_serializing_if = "unset")]
    pub step: String,
    /// The last failure, until a retry succeeds.
    #[serde(default, skip_serializing_if = "unset")]
    pub failure: Option<Problem>,
    /// How often the host was reset after a bootstrap of this claim had failed.
    #[serde(default, skip_serializing_if = "unset")]
    pub resets: i32,
    /// A copy of spec.claim.oldNode, by which the agent confirms that the host was no node after it had seen that value.
    #[serde(default, skip_serializing_if = "unset")]
    pub old_node: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
pub enum Stage {
    Accepted,
    Installing,
    Installed,
    Bootstrapping,
    Finishing,
    Provisioned,
    Releasing,
}

impl Stage {
    /// Whether the bootstrap data has yet to run, or to run again after a reset.
    pub fn precedes_bootstrap(self) -> bool {
        match self {
            Self::Accepted | Self::Installing | Self::Installed => true,
            Self::Bootstrapping | Self::Finishing | Self::Provisioned | Self::Releasing => false,
        }
    }

    pub fn kubeadm_succeeded(self) -> bool {
        match self {
            Self::Finishing | Self::Provisioned => true,
            Self::Accepted | Self::Installing | Self::Installed | Self::Bootstrapping | Self::Releasing => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// The cause, as one CamelCase word.
    pub reason: String,
    /// The cause and what to do about it.
    pub message: String,
}

impl Problem {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason: reason.as_str().into(), message: printable(message.as_ref()) }
    }
}
