//! ByoHost. The manager writes `spec.claim`, and the agent reports its progress in `status.agent`.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Object, Reference,
    condition::{Condition, impl_conditions},
    etcd::{ScheduleStatus, SnapshotPolicy},
    hardware::{Boot, Hardware},
    kind::kind,
    machine::CommandFailurePolicy,
    names,
    operation::{Operation, OperationStatus},
    preflight::PreflightFacts,
    quantity::Resources,
    query::{Answer, Query},
    reason::Reason,
    unset,
};

pub const MAX_PREPARED_VERSIONS: usize = 16;

kind! {
    /// A Linux host that can become a Kubernetes node. Its name is the full hostname in lower case.
    ByoHost, "byohosts", HostSpec, HostStatus
}
impl_conditions!(ByoHost);

/// The desired state of the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostSpec {
    /// The machine that holds this host. Written by the manager.
    #[serde(skip_serializing_if = "unset")]
    pub claim: Option<Claim>,
    /// The key with which the host's agent authenticates. Written by the manager when the agent enrolls.
    #[serde(skip_serializing_if = "unset")]
    pub identity: Option<Identity>,
    /// What the agent is to do besides the claim. Written by the manager, or by byohctl.
    #[serde(skip_serializing_if = "unset")]
    pub operation: Option<Operation>,
    #[serde(skip_serializing_if = "unset")]
    pub query: Option<Query>,
    /// The etcdSnapshots of the ByoCluster whose control plane the host is in. Written by the manager.
    #[serde(skip_serializing_if = "unset")]
    pub etcd_snapshots: Option<SnapshotPolicy>,
    /// Cordons the host: no new machine claims it. A machine that holds it keeps it.
    #[serde(skip_serializing_if = "unset")]
    pub unschedulable: bool,
    /// The Secret with the claim's bootstrap data, until kubeadm has succeeded. Written by the manager.
    #[serde(skip_serializing_if = "unset")]
    pub bootstrap_secret: Option<Reference>,
    /// The Secret with an installer's scripts, until kubeadm has succeeded. Written by the manager.
    #[serde(skip_serializing_if = "unset")]
    pub installation_secret: Option<Reference>,
    /// The uninstall script, as a v0.5.0 agent stored it. Later agents keep it on the host.
    #[serde(skip_serializing_if = "unset")]
    pub uninstallation_script: Option<String>,
}

/// The binding of a host to one ByoMachine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    #[serde(flatten)]
    pub holder: Holder,
    /// The namespace of the machine, in a claim that v0.5.0 made across namespaces. No new claim has one.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9]{0,62}$"))]
    pub machine_namespace: String,
    /// The Kubernetes version that the node has. It follows the Machine's once an upgrade in place has succeeded.
    #[serde(default, skip_serializing_if = "unset")]
    pub kubernetes_version: String,
    /// The host name or address of the cluster's control plane.
    #[serde(default, skip_serializing_if = "unset")]
    pub endpoint: String,
    /// The pod and Service ranges in the Cluster's spec.clusterNetwork. Traffic to them bypasses the host's proxy.
    #[serde(rename = "clusterCIDRs", default, skip_serializing_if = "unset")]
    pub cluster_cidrs: Vec<String>,
    /// The Cluster's spec.clusterNetwork.serviceDomain. Traffic to names in it bypasses the host's proxy.
    #[serde(default, skip_serializing_if = "unset")]
    pub service_domain: String,
    /// The ByoMachine's commandFailurePolicy.
    #[serde(default, skip_serializing_if = "unset")]
    pub command_failure_policy: CommandFailurePolicy,
    /// The ByoMachine's skipInstallation.
    #[serde(default, skip_serializing_if = "unset")]
    pub skip_installation: bool,
    /// The ByoMachine's resetCommands.
    #[serde(default, skip_serializing_if = "unset")]
    pub reset_commands: Vec<String>,
    /// The ByoCluster's bundleLookupBaseRegistry.
    #[serde(default, skip_serializing_if = "unset")]
    pub bundle_registry: String,
    /// The last status.agent.carries.resets after which the manager has removed the host's Node. The agent does not
    /// try the bootstrap again until the two are equal.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(with = "i32", range(min = 0))]
    pub observed_resets: Option<i32>,
    /// The name and a digest of one version of a Node that seems to be left from an earlier bootstrap. The manager
    /// deletes that version once status.agent.carries.oldNode has the same value.
    #[serde(default, skip_serializing_if = "unset")]
    pub old_node: String,
    /// True once kubeadm has succeeded. From then on only a release resets the host.
    #[serde(default, skip_serializing_if = "unset")]
    pub bootstrapped: bool,
    /// Asks the agent to reset the host and undo this claim.
    #[serde(default, skip_serializing_if = "unset")]
    pub release: Option<Release>,
}

impl Claim {
    /// Whether a Node may be left from an attempt that has been reset. A claim made by v0.6.0 has no such count.
    pub fn has_unobserved_reset(&self, resets: i32) -> bool {
        self.observed_resets.is_some_and(|observed| observed < resets)
    }
}

/// The random part of a claim's ID.
pub fn random_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(14).collect()
}

/// The ID of a claim and the objects that hold it. They are given by name, since UIDs change in a move.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    /// A random ID that is unique to this claim.
    #[schemars(regex(pattern = r"^[a-z0-9]{6,64}$"))]
    pub id: String,
    /// The name of the ByoMachine.
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9.]{0,252}$"))]
    pub byo_machine: String,
    /// The name of its Machine.
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9.]{0,252}$"))]
    pub machine: String,
    /// The name of its Cluster.
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9.]{0,252}$"))]
    pub cluster: String,
}

/// A request to release a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    /// When the release was requested. A new time makes the agent try again at once.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub requested_at: Time,
    /// Skips the installer's uninstall script, for one that can never succeed.
    #[serde(default, skip_serializing_if = "unset")]
    pub skip_uninstall: bool,
}

/// The identity of a host's agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    /// The SHA-256 of the agent's public key (its DER SubjectPublicKeyInfo), in hexadecimal.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(regex(pattern = r"^[0-9a-f]{64}$"))]
    pub key_fingerprint: String,
    /// True while the host has v0.5.0's agent, the user `byoh:host:<name>`, whose key is not known.
    #[serde(skip_serializing_if = "unset")]
    pub legacy: bool,
    /// True once that agent is known to run without --skip-installation.
    #[serde(skip_serializing_if = "unset")]
    pub legacy_installs: bool,
}

/// The observed state of the host. All of it can be rebuilt from specs and from the host's disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostStatus {
    /// A summary of the host's state: Pending, Available, Provisioning, Provisioned, Failed, Releasing, Quarantined
    /// or Orphaned.
    #[serde(skip_serializing_if = "unset", deserialize_with = "known_phase")]
    #[schemars(with = "String")]
    pub phase: Option<Phase>,
    /// Ready says what the host is waiting for, or what failed. Online, Cordoned and PreflightPassed are independent
    /// of the phase. OperationSucceeded is about spec.operation, and EtcdSnapshotSucceeded about spec.etcdSnapshots.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
    /// The ByoMachine that holds the host, derived from spec.claim.
    #[serde(skip_serializing_if = "unset")]
    pub machine_ref: Option<Reference>,
    #[serde(skip_serializing_if = "unset")]
    pub answer: Option<Answer>,
    #[serde(flatten, deserialize_with = "report_or_none")]
    pub report: Report,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::VariantArray,
    strum::IntoStaticStr,
)]
pub enum Phase {
    Pending,
    Available,
    Provisioning,
    Provisioned,
    Failed,
    Releasing,
    Quarantined,
    Orphaned,
}

/// A phase that a later release has added must not make the ByoHost unreadable.
fn known_phase<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Phase>, D::Error> {
    Ok(serde_json::from_value(Deserialize::deserialize(deserializer)?).ok())
}

/// An agent that writes what we cannot decode must not make its ByoHost unreadable, which would block its release.
fn report_or_none<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Report, D::Error> {
    Ok(Report::deserialize(deserializer).unwrap_or_default())
}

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
        Self { reason: reason.as_str().into(), message: super::text::printable(message.as_ref()) }
    }
}

impl ByoHost {
    /// `status.phase`, or an empty string.
    pub fn phase_name(&self) -> &'static str {
        self.status.phase.map_or("", Into::into)
    }

    pub fn agent(&self) -> Option<&AgentState> {
        // v0.5.0's agent never writes status.agent, so on its host that would be forged.
        self.status.report.agent.as_ref().filter(|_| self.spec.identity.as_ref().is_none_or(|it| !it.legacy))
    }

    /// The holder of `spec.claim`.
    pub fn holder(&self) -> Option<&Holder> {
        self.spec.claim.as_ref().map(|claim| &claim.holder)
    }

    /// Empty unless it is cordoned, and someone has said why.
    pub fn cordon_reason(&self) -> &str {
        self.annotation(names::CORDON_REASON).filter(|_| self.spec.unschedulable).unwrap_or_default()
    }

    pub fn declares(&self, feature: Feature) -> bool {
        self.agent().is_some_and(|agent| agent.declared_features.iter().any(|name| name == <&str>::from(feature)))
    }

    /// The claims in `spec.claim` and in the agent's journal, unless their release has been requested.
    pub fn live_claims(&self) -> impl Iterator<Item = &Holder> {
        let in_spec = self.spec.claim.as_ref();
        let is_only_in_journal = move |status: &&ClaimStatus| {
            status.stage != Stage::Releasing && in_spec.is_none_or(|claim| claim.holder.id != status.holder.id)
        };
        let in_journal = self.claim_status().filter(is_only_in_journal).map(|status| &status.holder);
        in_journal.into_iter().chain(in_spec.filter(|claim| claim.release.is_none()).map(|claim| &claim.holder))
    }

    /// The namespace of the ByoMachine in `spec.claim`.
    pub fn machine_namespace(&self) -> &str {
        let other = self.spec.claim.as_ref().map(|claim| claim.machine_namespace.as_str());
        other.filter(|namespace| !namespace.is_empty()).unwrap_or(self.ns())
    }

    pub fn claim_status(&self) -> Option<&ClaimStatus> {
        self.agent()?.carries.as_ref()
    }

    /// `status.agent.carries`, if that is about this claim.
    pub fn status_of_claim(&self, claim_id: &str) -> Option<&ClaimStatus> {
        self.claim_status().filter(|claim_status| claim_status.holder.id == claim_id)
    }

    /// The agent's count of resets, if it has reset the host and waits for the manager to remove that attempt's Node.
    pub fn awaited_reset(&self) -> Option<i32> {
        let claim = self.spec.claim.as_ref()?;
        let claim_status =
            self.status_of_claim(&claim.holder.id).filter(|claim_status| claim_status.stage == Stage::Installed)?;
        Some(claim_status.resets).filter(|resets| claim.has_unobserved_reset(*resets))
    }

    /// The labels that the manager last copied from the agent.
    pub fn copied_labels(&self) -> BTreeMap<String, String> {
        self.annotation(names::AGENT_LABELS).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn key_fingerprint(&self) -> Option<&str> {
        Some(self.spec.identity.as_ref()?.key_fingerprint.as_str()).filter(|fingerprint| !fingerprint.is_empty())
    }

    /// The addresses of the interfaces that are up, with their prefixes, those of the default route's interface first.
    pub fn interface_addresses(&self) -> impl Iterator<Item = IpNet> {
        let mut interfaces: Vec<_> = self.status.report.network.iter().filter(|link| link.connected).collect();
        interfaces.sort_by_key(|interface| !interface.is_default);
        let reachable = |address: &IpNet| match address.addr() {
            IpAddr::V4(v4) => !v4.is_loopback() && !v4.is_link_local(),
            IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
        };
        let cidrs = interfaces.into_iter().flat_map(|interface| &interface.ip_addrs);
        cidrs.filter_map(|cidr| cidr.parse().ok()).filter(reachable)
    }

    /// Whether a control-plane endpoint is this host's own name or address. The agent reports no virtual IP.
    pub fn is_at(&self, endpoint: &str) -> bool {
        // An agent without a journal does report one, with a prefix of its full length.
        let is_own = |it: &IpNet| self.agent_features().journal || it.prefix_len() < it.max_prefix_len();
        endpoint.eq_ignore_ascii_case(self.name())
            || self.interface_addresses().filter(is_own).any(|address| endpoint.parse() == Ok(address.addr()))
    }

    /// The addresses at which the host can be reached, the node's first, then those of the default route's interface.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut all: Vec<_> = self.interface_addresses().map(|address| address.addr()).collect();
        let picked = self.agent().map(|agent| &agent.node_ips[..]).unwrap_or_default();
        all.sort_by_key(|ip| picked.iter().take(2).position(|it| it.parse() == Ok(*ip)).unwrap_or(usize::MAX));
        all
    }
}
