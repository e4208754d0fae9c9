//! ByoMachine and its template.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Initialization, Object, Reference,
    condition::Condition,
    host::{ByoHost, Claim, Holder, HostInfo},
    kind::{TemplateSpec, TemplateStatus, kind},
    quantity::Resources,
    selector::Selector,
    unset,
};

kind! {
    /// The infrastructure of a Cluster API Machine: a claim on one ByoHost of its namespace.
    ByoMachine, "byomachines", MachineSpec, MachineStatus
}

kind! {
    /// A template from which Cluster API makes ByoMachines.
    ByoMachineTemplate, "byomachinetemplates", TemplateSpec<Wishes>, TemplateStatus
}

/// Which host the machine wants, and which it has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MachineSpec {
    #[serde(flatten)]
    pub wishes: Wishes,
    /// The host that was chosen for this machine. Written by the manager, before it claims the host.
    #[serde(skip_serializing_if = "unset")]
    pub pick: Option<Pick>,
}

/// The part of a machine's spec that a template may hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Wishes {
    /// Chooses hosts by their labels. By default any host will do.
    #[serde(skip_serializing_if = "unset")]
    pub selector: Selector,
    /// The least that the host must have.
    #[serde(skip_serializing_if = "unset")]
    pub min_resources: Resources,
    /// The processor architecture that the host must have.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(extend("enum" = ["amd64", "arm64", "ppc64le", "s390x"]))]
    pub architecture: String,
    /// The template of an installer's config. Without it, only hosts whose agent runs with --skip-installation fit.
    #[serde(skip_serializing_if = "unset")]
    pub installer_ref: Option<Reference>,
    /// The ID that ties the Machine to its Node: `byoh://<host>/<6 characters>`. Written by the manager. A machine
    /// that has one never claims another host, so leave it out of templates.
    #[serde(rename = "providerID", skip_serializing_if = "unset")]
    #[schemars(length(max = 512))]
    pub provider_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pick {
    /// The name of the ByoHost.
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9.]{0,252}$"))]
    pub host: String,
    /// The namespace of the ByoHost, for a claim that v0.5.0 made across namespaces. No new pick has one.
    #[serde(rename = "hostNamespace", default, skip_serializing_if = "unset")]
    #[schemars(regex(pattern = r"^[a-z0-9][-a-z0-9]{0,62}$"))]
    pub host_namespace: String,
    /// The id of the claim on it.
    #[serde(rename = "claimID")]
    #[schemars(regex(pattern = r"^[a-z0-9]{6,64}$"))]
    pub claim_id: String,
    /// True while the manager gives this pick up.
    #[serde(default, skip_serializing_if = "unset")]
    pub abandoned: bool,
}

/// What is known of the machine.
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
    /// The zone of the host, when the Machine asks for one.
    #[serde(skip_serializing_if = "unset")]
    pub failure_domain: String,
    /// Ready says what the machine waits for or what failed.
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

impl ByoMachine {
    pub fn provider_id(&self) -> Option<&str> {
        Some(self.spec.wishes.provider_id.as_str()).filter(|id| !id.is_empty())
    }

    /// Whether this machine's pick names this claim on this host. Sharing the holder's name is not enough.
    pub fn picked(&self, host: &str, holder: &Holder) -> bool {
        holder.byo_machine == self.name()
            && self.spec.pick.as_ref().is_some_and(|pick| pick.host == host && pick.claim_id == holder.id)
    }

    /// The host's claim, if it is this machine's.
    pub fn claim_on<'a>(&self, host: &'a ByoHost) -> Option<&'a Claim> {
        let both_agree = host.machine_namespace() == self.ns() && self.host_namespace() == host.ns();
        host.spec.claim.as_ref().filter(|claim| both_agree && self.picked(host.name(), &claim.holder))
    }

    /// Where the host of this machine's pick is.
    pub fn host_namespace(&self) -> &str {
        let other = self.spec.pick.as_ref().map(|pick| pick.host_namespace.as_str());
        other.filter(|namespace| !namespace.is_empty()).unwrap_or(self.ns())
    }
}
