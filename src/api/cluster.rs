//! ByoCluster and its template.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{
    Initialization,
    condition::{Condition, impl_conditions},
    kind::{TemplateSpec, kind},
    names,
    selector::{LABEL_KEY, LABEL_VALUE},
    unset,
};

pub const DEFAULT_PORT: i32 = 6443;
/// The limit in Cluster API's contract.
pub const MAX_FAILURE_DOMAINS: usize = 100;

kind! {
    /// The infrastructure of a Cluster API Cluster: the endpoint of its control plane.
    ByoCluster, "byoclusters", ClusterSpec, ClusterStatus
}
impl_conditions!(ByoCluster);

kind! {
    /// A template from which a ClusterClass makes ByoClusters.
    ByoClusterTemplate, "byoclustertemplates", TemplateSpec<ClusterSpec>
}

/// The cluster's control-plane endpoint and failure domains.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    /// The endpoint of the control plane: a virtual IP, a load balancer, or the only control-plane host.
    #[serde(skip_serializing_if = "unset")]
    pub control_plane_endpoint: Option<Endpoint>,
    /// Copied to an annotation of each claimed host, for third-party installers.
    #[serde(skip_serializing_if = "unset")]
    pub bundle_lookup_base_registry: String,
    /// The default for spec.mirror in this cluster's K8sInstallerConfigs that set neither mirror nor bundleRepo. A
    /// ClusterClass can patch this field, but not those.
    #[serde(skip_serializing_if = "unset")]
    pub installer_mirror: String,
    /// The label of a host that names its failure domain. By default topology.kubernetes.io/zone.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(regex(pattern = LABEL_KEY))]
    pub failure_domain_label: String,
    /// Restricts the control plane to these failure domains: each of its Machines waits for a host in its own
    /// spec.failureDomain. By default the control plane is spread over all domains that have free hosts.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = MAX_FAILURE_DOMAINS), inner(regex(pattern = LABEL_VALUE)))]
    pub control_plane_failure_domains: Vec<String>,
    /// Lets the cluster take hosts whose own subnets overlap the pod or Service ranges in the Cluster's
    /// spec.clusterNetwork. Such a host can lose its network once the network plugin starts.
    #[serde(skip_serializing_if = "unset")]
    pub allow_network_overlap: bool,
}

impl ClusterSpec {
    pub fn failure_domain_label_key(&self) -> &str {
        if self.failure_domain_label.is_empty() { names::ZONE } else { &self.failure_domain_label }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Endpoint {
    /// A host name or an IP address.
    #[serde(skip_serializing_if = "unset")]
    pub host: String,
    /// The port; 0 or none means 6443.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(range(min = 0, max = 65535))]
    pub port: i32,
}

/// The observed state of the ByoCluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    /// True once the cluster can have machines. Cluster API reads this under contract v1beta1.
    #[serde(skip_serializing_if = "unset")]
    pub ready: bool,
    #[serde(skip_serializing_if = "unset")]
    pub initialization: Initialization,
    /// The failure domains of the namespace's hosts: a map under contract v1beta1, a list under v1beta2.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(schema_with = "any_shape")]
    pub failure_domains: serde_json::Value,
    /// The conditions Ready and Paused. Ready says what the cluster is waiting for.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
}

fn any_shape(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}
