//! ByoHost. The manager asks in `spec.claim`; the agent answers in `status.agent`.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Object, Reference,
    condition::{self, Condition},
    kind::kind,
    legacy,
    machine::CommandFailurePolicy,
    names,
    preflight::Survey,
    quantity::Resources,
    reason::Reason,
    unset,
};

kind! {
    /// A Linux host that can become a Kubernetes node. It is named by its whole hostname in lower case.
    ByoHost, "byohosts", HostSpec, HostStatus
}

/// What is asked of the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostSpec {
    /// The machine that holds this host. Written by the manager.
    #[serde(skip_serializing_if = "unset")]
    pub claim: Option<Claim>,
    /// The key that the host's agent proves itself with. Written by the manager when the agent enrols.
    #[serde(skip_serializing_if = "unset")]
    pub identity: Option<Identity>,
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

/// A machine's hold on a host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    #[serde(flatten)]
    pub holder: Holder,
    /// The namespace of the machine, in a claim that v0.5.0 made across namespaces. No new claim has one.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9]{0,62}$"))]
    pub machine_namespace: String,
    /// The Kubernetes version of the Machine.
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
    /// The ByoCluster's bundleLookupBaseRegistry.
    #[serde(default, skip_serializing_if = "unset")]
    pub bundle_registry: String,
    /// The last status.agent.carries.resets after which the manager has removed the host's Node. The agent does not
    /// try the bootstrap again until the two are equal.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(with = "i32", range(min = 0))]
    pub observed_resets: Option<i32>,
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

/// Which claim, and for whom. Names only, since UIDs do not survive a move.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    /// A random id that tells this claim from every other.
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
    /// Leaves out the installer's uninstall script, for one that can never succeed.
    #[serde(default, skip_serializing_if = "unset")]
    pub skip_uninstall: bool,
}

/// Who may speak for a host.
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

/// What is known of the host. All of it can be rebuilt from specs and from the host's disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostStatus {
    /// Where the host is in its life: Pending, Available, Provisioning, Provisioned, Failed, Releasing, Quarantined
    /// or Orphaned.
    #[serde(skip_serializing_if = "unset")]
    pub phase: String,
    /// Ready says what the host waits for or what failed. Online and Cordoned stand beside the phase.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
    /// The ByoMachine that holds the host, derived from spec.claim.
    #[serde(skip_serializing_if = "unset")]
    pub machine_ref: Option<Reference>,
    #[serde(flatten, deserialize_with = "report_or_none")]
    pub report: Report,
}

/// A host that writes what we cannot decode must not thereby make its ByoHost unreadable, and so unreleasable.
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
    /// The agent's version.
    #[serde(skip_serializing_if = "unset")]
    pub agent_version: String,
    /// What the agent finds on the host's disk and in its own flags.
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
    /// The claim that the host carries on its disk, if any.
    #[serde(skip_serializing_if = "unset")]
    pub carries: Option<Carried>,
    /// The id of a claim whose release the agent has seen, and of which nothing is left on the host.
    #[serde(skip_serializing_if = "unset")]
    pub released: String,
    /// What keeps the host from taking up a claim.
    #[serde(skip_serializing_if = "unset")]
    pub obstacle: Option<Problem>,
    /// The agent's --label flags. The manager copies them to the host's labels, never over an operator's.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(extend("maxProperties" = MAX_AGENT_LABELS))]
    pub labels: BTreeMap<String, String>,
    /// Whether the agent runs with --skip-installation.
    #[serde(skip_serializing_if = "unset")]
    pub skip_installation: bool,
    /// The content of /etc/machine-id, by which a Node with another name is recognised.
    #[serde(rename = "machineID", skip_serializing_if = "unset")]
    pub machine_id: String,
    /// The facts from which the condition PreflightPassed is derived.
    #[serde(skip_serializing_if = "unset")]
    pub preflight: Option<Survey>,
    /// The addresses that the agent picked for the node, when they are not simply the default route's.
    #[serde(rename = "nodeIPs", skip_serializing_if = "unset")]
    pub node_ips: Vec<String>,
    /// The handover that the agent holds, by which it follows this ByoHost to another management cluster.
    #[serde(skip_serializing_if = "unset")]
    pub handover: Option<HeldHandover>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HeldHandover {
    /// The name of the handover's Secret.
    pub name: String,
    /// Why the agent could not follow it now.
    #[serde(skip_serializing_if = "unset")]
    pub failure: String,
}

pub const MAX_AGENT_LABELS: usize = 64;

/// A claim as the agent's journal has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Carried {
    #[serde(flatten)]
    pub holder: Holder,
    /// How far the agent got. Finishing means that kubeadm has succeeded and commands remain.
    pub stage: Stage,
    /// The step that is running, once it has taken a while.
    #[serde(default, skip_serializing_if = "unset")]
    pub step: String,
    /// The last failure, until a retry succeeds.
    #[serde(default, skip_serializing_if = "unset")]
    pub failure: Option<Problem>,
    /// How often the host was reset after a bootstrap of this claim had failed.
    #[serde(default, skip_serializing_if = "unset")]
    pub resets: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    pub fn kubeadm_succeeded(self) -> bool {
        matches!(self, Self::Finishing | Self::Provisioned)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// The cause, as one word for programs.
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
    pub fn agent(&self) -> Option<&AgentState> {
        // Only a forgery could put a report on a Go agent's host.
        self.status.report.agent.as_ref().filter(|_| self.spec.identity.as_ref().is_none_or(|it| !it.legacy))
    }

    /// Whether an agent of either kind has written this status.
    pub fn has_reported(&self) -> bool {
        self.agent().is_some() || (self.is_legacy() && !unset(&self.status.report.hostinfo))
    }

    /// Where the machine of the host's claim is.
    pub fn machine_namespace(&self) -> &str {
        let other = self.spec.claim.as_ref().map(|claim| claim.machine_namespace.as_str());
        other.filter(|namespace| !namespace.is_empty()).unwrap_or(self.ns())
    }

    /// Whether the agent says that kubeadm has succeeded for this claim.
    pub fn kubeadm_succeeded(&self, claim_id: &str) -> bool {
        self.progress_of(claim_id).is_some_and(|carried| carried.stage.kubeadm_succeeded())
            || (self.is_legacy() && legacy::says(self, condition::NODE_BOOTSTRAPPED))
    }

    pub fn carried(&self) -> Option<&Carried> {
        self.agent()?.carries.as_ref()
    }

    /// The agent's progress with this claim, if it carries it.
    pub fn progress_of(&self, claim_id: &str) -> Option<&Carried> {
        self.carried().filter(|carried| carried.holder.id == claim_id)
    }

    /// The agent's count of resets, if it has reset the host and waits for the manager to remove that attempt's Node.
    pub fn awaited_reset(&self) -> Option<i32> {
        let claim = self.spec.claim.as_ref()?;
        let carried = self.progress_of(&claim.holder.id).filter(|carried| carried.stage == Stage::Installed)?;
        Some(carried.resets).filter(|resets| claim.has_unobserved_reset(*resets))
    }

    /// Whether the agent has confirmed that nothing of this claim is left. A report that merely lacks the claim may
    /// be older than the agent's start on it.
    pub fn has_released(&self, claim_id: &str) -> bool {
        if self.is_legacy() {
            return self.spec.claim.as_ref().is_some_and(|it| it.holder.id == claim_id) && legacy::has_released(self);
        }
        self.agent().is_some_and(|agent| agent.released == claim_id) && self.progress_of(claim_id).is_none()
    }

    /// The labels that the manager last copied from the agent.
    pub fn copied_labels(&self) -> BTreeMap<String, String> {
        self.annotation(names::AGENT_LABELS).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn key_fingerprint(&self) -> Option<&str> {
        Some(self.spec.identity.as_ref()?.key_fingerprint.as_str()).filter(|fingerprint| !fingerprint.is_empty())
    }

    /// Whether the host's agent is v0.5.0's.
    pub fn is_legacy(&self) -> bool {
        self.spec.identity.as_ref().is_some_and(|identity| identity.legacy) || self.awaits_adoption()
    }

    /// Whether this is a host as v0.5.0 left it, whose labels and `machineRef` are the only record of its claim.
    pub fn awaits_adoption(&self) -> bool {
        let go_agent_reported = self.agent().is_none() && !unset(&self.status.report.hostinfo);
        self.spec.identity.is_none()
            && self.spec.claim.is_none()
            && (go_agent_reported || self.label(names::BYOMACHINE_NAME).is_some())
    }

    /// The addresses of the interfaces that are up, with their prefixes, those of the default route's interface first.
    fn interface_addresses(&self) -> impl Iterator<Item = IpNet> {
        let mut interfaces: Vec<_> = self.status.report.network.iter().filter(|link| link.connected).collect();
        interfaces.sort_by_key(|interface| !interface.is_default);
        let reachable = |address: &IpNet| match address.addr() {
            IpAddr::V4(v4) => !v4.is_loopback() && !v4.is_link_local(),
            IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
        };
        let cidrs = interfaces.into_iter().flat_map(|interface| &interface.ip_addrs);
        cidrs.filter_map(|cidr| cidr.parse().ok()).filter(reachable)
    }

    /// The subnets that the host is on.
    pub fn subnets(&self) -> Box<[IpNet]> {
        self.interface_addresses().map(|address| address.trunc()).collect()
    }

    /// The addresses at which the host can be reached, the node's first, then those of the default route's interface.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut all: Vec<_> = self.interface_addresses().map(|address| address.addr()).collect();
        let picked = self.agent().map(|agent| &agent.node_ips[..]).unwrap_or_default();
        all.sort_by_key(|ip| picked.iter().take(2).position(|it| it.parse() == Ok(*ip)).unwrap_or(usize::MAX));
        all
    }
}
