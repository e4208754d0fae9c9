//! K8sInstallerConfig and its template, and what any installer's config reports.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Reference,
    condition::{Condition, impl_conditions},
    kind::{TemplateSpec, TemplateStatus, kind},
    unset,
};

/// The keys of an installer's Secret.
pub const INSTALL_SCRIPT: &str = "install";
pub const UNINSTALL_SCRIPT: &str = "uninstall";
/// The only key of the built-in installer's Secret.
pub const PLAN: &str = "plan";

kind! {
    /// How Kubernetes is installed on one ByoMachine's host. It has the machine's name.
    K8sInstallerConfig, "k8sinstallerconfigs", InstallerSpec, InstallerStatus
}
impl_conditions!(K8sInstallerConfig);

kind! {
    /// A template from which each ByoMachine's K8sInstallerConfig is made.
    K8sInstallerConfigTemplate, "k8sinstallerconfigtemplates", TemplateSpec<InstallerSpec>, TemplateStatus
}

/// Where the software comes from, and how containerd gets images. An empty spec installs the official releases.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InstallerSpec {
    /// An OCI repository that holds v0.5.0's bundles. v0.5.0's default, like none, means the official releases.
    #[serde(skip_serializing_if = "unset")]
    pub bundle_repo: String,
    /// Not used.
    #[serde(skip_serializing_if = "unset")]
    pub bundle_type: String,
    /// A directory that `byohctl mirror` filled: its http or https URL, or its absolute path on the hosts.
    #[serde(skip_serializing_if = "unset")]
    pub mirror: String,
    /// The credentials and the CA for the mirror or the bundles' registry.
    #[serde(skip_serializing_if = "unset")]
    pub secret_ref: Option<AccessSecret>,
    /// Versions to install instead of the defaults, and digests to require instead of the published ones.
    #[serde(skip_serializing_if = "unset")]
    pub pins: Vec<Pin>,
    /// Where the sandbox image comes from. By default, the imageRepository of the cluster's KubeadmControlPlane.
    #[serde(skip_serializing_if = "unset")]
    pub image_repository: String,
    /// The full name of the sandbox image. By default, kubeadm's pause image in the image repository.
    #[serde(skip_serializing_if = "unset")]
    pub sandbox_image: String,
    /// Mirrors, CAs and credentials for the registries that containerd pulls from.
    #[serde(skip_serializing_if = "unset")]
    pub registries: Vec<RegistrySpec>,
}

impl InstallerSpec {
    /// The names of the Secrets that it refers to.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let of_mirrors = self.registries.iter().flat_map(|registry| &registry.mirrors).map(|mirror| &mirror.secret_ref);
        let of_registries = self.registries.iter().map(|registry| &registry.secret_ref);
        of_mirrors.chain(of_registries).chain([&self.secret_ref]).flatten().map(|secret| secret.name.as_str())
    }
}

/// A Secret of this namespace with ca.crt, credentials (username and password, or .dockerconfigjson), or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AccessSecret {
    /// The Secret's name.
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Component {
    Kubeadm,
    Kubelet,
    Kubectl,
    Crictl,
    Containerd,
    Runc,
    CniPlugins,
}

impl Component {
    pub const ALL: [Self; 7] =
        [Self::Kubeadm, Self::Kubelet, Self::Kubectl, Self::Crictl, Self::Containerd, Self::Runc, Self::CniPlugins];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Kubeadm => "kubeadm",
            Self::Kubelet => "kubelet",
            Self::Kubectl => "kubectl",
            Self::Crictl => "crictl",
            Self::Containerd => "containerd",
            Self::Runc => "runc",
            Self::CniPlugins => "cni-plugins",
        }
    }

    /// Whether its version is that of Kubernetes.
    pub fn is_kubernetes(self) -> bool {
        matches!(self, Self::Kubeadm | Self::Kubelet | Self::Kubectl)
    }
}

impl std::fmt::Display for Component {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// One version of one component.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pin {
    /// What is pinned. kubeadm, kubelet and kubectl follow the Machine's version, so they take a pin for each one.
    pub component: Component,
    /// Such as 2.1.4.
    pub version: String,
    /// The release file's digest, by architecture. With any here, a host of another architecture is refused.
    #[serde(default, skip_serializing_if = "unset")]
    pub sha256: BTreeMap<String, String>,
}

/// How containerd reaches one registry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RegistrySpec {
    /// The registry as images name it, such as docker.io or registry.example.org:5000, or _default for all others.
    pub name: String,
    /// Its URL, if that is not https:// and its name.
    #[serde(default, skip_serializing_if = "unset")]
    pub url: String,
    /// Its credentials and CA.
    #[serde(default, skip_serializing_if = "unset")]
    pub secret_ref: Option<AccessSecret>,
    /// Servers to try first, in order.
    #[serde(default, skip_serializing_if = "unset")]
    pub mirrors: Vec<RegistryMirror>,
}

/// A server that has another registry's images.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RegistryMirror {
    /// Its URL. A path is the whole root of its API, such as /v2/dockerhub.
    pub url: String,
    /// Its credentials and CA.
    #[serde(default, skip_serializing_if = "unset")]
    pub secret_ref: Option<AccessSecret>,
}

/// The observed state of the K8sInstallerConfig.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InstallerStatus {
    /// True once installationSecret is set.
    #[serde(skip_serializing_if = "unset")]
    pub ready: bool,
    /// The Secret with the installation plan, or with another installer's scripts install and uninstall.
    #[serde(skip_serializing_if = "unset")]
    pub installation_secret: Option<Reference>,
    /// Why the installer cannot make the Secret. It is shown on the ByoMachine.
    #[serde(skip_serializing_if = "unset")]
    pub failure_message: String,
    /// The conditions Ready and Paused. Ready says what the config is waiting for, or what is wrong with it.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
}
