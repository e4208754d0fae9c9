//! ByoHost. The manager writes `spec.claim`, and the agent reports its progress in `status.agent`.

mod report;

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::report::*;
use super::{
    Object, Reference,
    condition::{Condition, impl_conditions},
    etcd::SnapshotPolicy,
    kind::kind,
    machine::CommandFailurePolicy,
    names,
    operation::Operation,
    query::{Answer, Query},
    unset,
};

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
