//! ByoMachine and its template.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Initialization, Object, Reference,
    condition::{Condition, impl_conditions},
    host::{ByoHost, Claim, Holder, HostInfo},
    kind::{TemplateSpec, kind},
    names,
    quantity::Resources,
    selector::{LABEL_KEY, Selector},
    unset,
    upgrade::UpgradeStatus,
};

const CHECKSUM_DIGITS: usize = 8;

kind! {
    /// The infrastructure of a Cluster API Machine: a claim on one ByoHost of its namespace.
    ByoMachine, "byomachines", MachineSpec, MachineStatus
}
impl_conditions!(ByoMachine);

kind! {
    /// A template from which Cluster API makes ByoMachines.
    ByoMachineTemplate, "byomachinetemplates", TemplateSpec<HostRequirements>, MachineTemplateStatus
}

/// What the machine requires of its host, and which host is assigned to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MachineSpec {
    #[serde(flatten)]
    pub requirements: HostRequirements,
    /// The host that is assigned to this machine. Written by the manager, before it claims the host.
    #[serde(skip_serializing_if = "unset")]
    pub pick: Option<Pick>,
}

/// What a machine requires of its host: the part of its spec that a template may hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostRequirements {
    /// Selects hosts by their labels. By default any host matches.
    #[serde(skip_serializing_if = "unset")]
    pub selector: Selector,
    /// The minimum that the host's status.capacity must have.
    #[serde(skip_serializing_if = "unset")]
    pub min_resources: Resources,
    /// The processor architecture that the host must have.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(extend("enum" = ["amd64", "arm64", "ppc64le", "s390x"]))]
    pub architecture: String,
    /// Prefer takes a free host that an earlier machine of the same control plane or MachineDeployment used. Wait
    /// also waits for such a host while it is being released or is offline.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "HostReuse")]
    pub host_reuse: Option<HostReuse>,
    /// How long after its creation a machine with hostReuse Wait accepts another host. By default 300.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(range(min = 0))]
    pub host_reuse_timeout_seconds: Option<i32>,
    /// The keys of the host's labels that are copied to its Node.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = 64), inner(regex(pattern = LABEL_KEY)))]
    pub node_labels_from_host: Vec<String>,
    /// The template of an installer's config. Without it or skipInstallation, only hosts whose agent runs with
    /// --skip-installation fit.
    #[serde(skip_serializing_if = "unset")]
    pub installer_ref: Option<Reference>,
    /// Installs nothing on the host, for bootstrap data that brings its own Kubernetes, such as that of k3s, RKE2 or
    /// k0s. The host's agent then needs no --skip-installation.
    #[serde(skip_serializing_if = "unset")]
    pub skip_installation: bool,
    /// Bash commands that remove the node, for a distribution that the agent does not know. They run as root at the
    /// start of each reset, also after a bootstrap that failed halfway, and the first that fails stops it.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = 100), inner(length(max = 10240)))]
    pub reset_commands: Vec<String>,
    /// What the agent does when a command of the bootstrap data exits with an error. Stop, the default, fails the
    /// bootstrap there. Continue goes on to the next command, as cloud-init does; a failed kubeadm still stops it.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "CommandFailurePolicy")]
    pub command_failure_policy: Option<CommandFailurePolicy>,
    /// The ID that ties the Machine to its Node: `byoh://<host>/<6 characters>`. Written by the manager. A machine
    /// that has one never claims another host, so leave it out of templates.
    #[serde(rename = "providerID", skip_serializing_if = "unset")]
    #[schemars(length(max = 512))]
    pub provider_id: String,
}

impl HostRequirements {
    /// `installerRef`, unless `skipInstallation` overrides it.
    pub fn installer(&self) -> Option<&Reference> {
        self.installer_ref.as_ref().filter(|_| !self.skip_installation)
    }

    /// Whether `installerRef` names a third-party installer, which gives scripts. The built-in one gives a plan.
    pub fn has_script_installer(&self) -> bool {
        self.installer_ref.as_ref().is_some_and(|template| template.kind != "K8sInstallerConfigTemplate")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum HostReuse {
    Prefer,
    Wait,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum CommandFailurePolicy {
    #[default]
    Stop,
    Continue,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pick {
    /// The name of the ByoHost.
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9.]{0,252}$"))]
    pub host: String,
    /// The namespace of the ByoHost, for a claim that v0.5.0 made across namespaces. Never set otherwise.
    #[serde(rename = "hostNamespace", default, skip_serializing_if = "unset")]
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9]{0,62}$"))]
    pub host_namespace: String,
    /// The spec.claim.id that this machine has, or is about to write, on the ByoHost.
    #[serde(rename = "claimID")]
    #[schemars(regex(pattern = r"^[a-z0-9]{6,64}$"))]
    pub claim_id: String,
    /// True while the manager withdraws this assignment, because the host could not be claimed.
    #[serde(default, skip_serializing_if = "unset")]
    pub abandoned: bool,
}

/// The observed state of the ByoMachine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    /// True once the host is a node. Cluster API reads this under contract v1beta1.
    #[serde(skip_serializing_if = "unset")]
    pub ready: bool,
    #[serde(skip_serializing_if = "unset")]
    pub initialization: Initialization,
    /// The host's operating system and processor.
    #[serde(skip_serializing_if = "unset")]
    pub hostinfo: HostInfo,
    /// The host's name and addresses.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = 256))]
    pub addresses: Vec<Address>,
    /// The failure domain that the host is in.
    #[serde(skip_serializing_if = "unset")]
    pub failure_domain: String,
    /// The host's labels that were last copied to the Node.
    #[serde(skip_serializing_if = "unset")]
    pub node_labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "unset")]
    pub upgrade: Option<UpgradeStatus>,
    /// The conditions Ready, BYOHostReady and Paused. Ready says what the machine is waiting for, or what failed.
    /// MatchesTemplate is there only while the machine's ByoMachineTemplate is edited in place or missing, and
    /// NodeUpToDate only during an upgrade in place.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
}

/// A name or an address of the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Address {
    /// Hostname or InternalIP.
    pub r#type: String,
    /// The name or the address.
    pub address: String,
}

/// What a node made from this template will have, for the cluster autoscaler to scale from zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineTemplateStatus {
    /// The minimum of each resource among the hosts that match the template, or its minResources if none does.
    #[serde(skip_serializing_if = "unset")]
    pub capacity: NodeCapacity,
    /// The node's platform.
    #[serde(skip_serializing_if = "unset")]
    pub node_info: NodeInfo,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeCapacity {
    #[serde(flatten)]
    pub resources: Resources,
    /// GPUs of NVIDIA.
    #[serde(rename = "nvidia.com/gpu", skip_serializing_if = "unset")]
    pub nvidia_gpus: String,
    /// GPUs of AMD.
    #[serde(rename = "amd.com/gpu", skip_serializing_if = "unset")]
    pub amd_gpus: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    /// The processor architecture, unless the hosts that match the template differ in it.
    #[serde(skip_serializing_if = "unset")]
    pub architecture: String,
    /// The operating system: linux.
    #[serde(skip_serializing_if = "unset")]
    pub operating_system: String,
}

impl ByoMachine {
    /// The control plane, MachineDeployment or MachineSet of this machine. It is the same after a rollout or a move.
    pub fn group(&self, cluster: &str) -> String {
        match (self.label(names::CONTROL_PLANE), self.label(names::DEPLOYMENT_NAME), self.label(names::SET_NAME)) {
            (Some(_), ..) => format!("{cluster}/control-plane"),
            (_, Some(deployment), _) => format!("{cluster}/deployment/{deployment}"),
            (_, _, Some(set)) => format!("{cluster}/set/{set}"),
            (None, None, None) => format!("{cluster}/machines"),
        }
    }

    /// The labels of this host that the machine's Node should have.
    pub fn node_labels(&self, host: &ByoHost) -> BTreeMap<String, String> {
        let keys = self.spec.requirements.node_labels_from_host.iter();
        keys.filter_map(|key| Some((key.clone(), host.label(key)?.into()))).collect()
    }

    /// Whether `spec.providerID` is set, and the Node has no labels for the manager to keep up to date.
    pub fn is_done_with_node(&self) -> bool {
        self.provider_id().is_some()
            && unset(&self.spec.requirements.node_labels_from_host)
            && unset(&self.status.node_labels)
    }

    pub fn provider_id(&self) -> Option<&str> {
        Some(self.spec.requirements.provider_id.as_str()).filter(|id| !id.is_empty())
    }

    /// The ID for a new claim. Its end is a checksum of the rest and of this object's UID.
    pub fn new_claim_id(&self, random: &str) -> String {
        let uid = self.metadata.uid.as_deref().unwrap_or_default();
        format!("{random}{}", &names::sha256_hex(format!("{uid}/{random}").as_bytes())[..CHECKSUM_DIGITS])
    }

    /// Whether the claim was made for this very object, and not for an earlier one of its name. A move changes the
    /// UID, so `false` proves nothing.
    pub fn has_made(&self, claim_id: &str) -> bool {
        let random = claim_id.get(..claim_id.len().saturating_sub(CHECKSUM_DIGITS));
        random.is_some_and(|random| self.new_claim_id(random) == claim_id)
    }

    /// The name of the ByoMachineTemplate from which Cluster API made this machine.
    pub fn template_name(&self) -> Option<&str> {
        let kind = self.annotation(names::CLONED_FROM_GROUP_KIND)?;
        self.annotation(names::CLONED_FROM_NAME).filter(|_| kind.starts_with("ByoMachineTemplate."))
    }

    /// Whether `spec.pick` names this claim on this host. A new ByoMachine may have the same name as the holder.
    pub fn picked(&self, host: &str, holder: &Holder) -> bool {
        holder.byo_machine == self.name()
            && self.spec.pick.as_ref().is_some_and(|pick| pick.host == host && pick.claim_id == holder.id)
    }

    /// The host's claim, if it is this machine's.
    pub fn claim_on<'a>(&self, host: &'a ByoHost) -> Option<&'a Claim> {
        let both_agree = host.machine_namespace() == self.ns() && self.host_namespace() == host.ns();
        host.spec.claim.as_ref().filter(|claim| both_agree && self.picked(host.name(), &claim.holder))
    }

    /// The namespace of the ByoHost in `spec.pick`.
    pub fn host_namespace(&self) -> &str {
        let other = self.spec.pick.as_ref().map(|pick| pick.host_namespace.as_str());
        other.filter(|namespace| !namespace.is_empty()).unwrap_or(self.ns())
    }
}
