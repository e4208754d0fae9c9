//! ByoCluster and its template.

use std::net::IpAddr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{
    Initialization,
    condition::{Condition, impl_conditions},
    etcd::SnapshotPolicy,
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
    /// Says that the endpoint is the address of the only control-plane host. The first control-plane machine then takes
    /// no other host.
    #[serde(skip_serializing_if = "unset")]
    pub endpoint_on_host: bool,
    /// Lets Cluster API replace the control-plane machine whose host has the endpoint as its own address. The cluster
    /// is unreachable from then on, until you move that address or name to another of its hosts.
    #[serde(skip_serializing_if = "unset")]
    pub allow_endpoint_host_replacement: bool,
    /// Lets the cluster start although another has the same endpoint, as behind a load balancer that tells them apart.
    /// On one network, the new cluster would take the address from the other.
    #[serde(skip_serializing_if = "unset")]
    pub allow_shared_endpoint: bool,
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
    /// Replace, the default, wipes each host in an upgrade and joins a new node. InPlace upgrades the nodes where they
    /// are, and needs no spare host; run `byohctl in-place enable` first.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "UpgradeStrategy")]
    pub upgrade_strategy: Option<UpgradeStrategy>,
    /// Under InPlace: for how long the replacement of a machine is announced, when a change cannot be made in place.
    /// By default 600.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(range(min = 0))]
    pub replacement_notice_seconds: Option<i32>,
    #[serde(skip_serializing_if = "unset")]
    pub etcd_snapshots: Option<SnapshotPolicy>,
    /// Has the free hosts that suit this cluster's ByoMachineTemplates download its Kubernetes version, three at a
    /// time, so that a new Machine need not wait for that.
    #[serde(skip_serializing_if = "unset")]
    pub prepare_spare_hosts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradeStrategy {
    Replace,
    InPlace,
}

impl ClusterSpec {
    pub fn upgrades_in_place(&self) -> bool {
        self.upgrade_strategy == Some(UpgradeStrategy::InPlace)
    }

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

impl Endpoint {
    /// `host:port` in one spelling, or `None` without a host.
    pub fn normalized(&self) -> Option<String> {
        let port = if self.port == 0 { DEFAULT_PORT } else { self.port };
        match self.host.parse() {
            _ if self.host.is_empty() => None,
            Ok(IpAddr::V6(address)) => Some(format!("[{address}]:{port}")),
            _ => Some(format!("{}:{port}", self.host.trim_end_matches('.').to_ascii_lowercase())),
        }
    }

    /// Why kubeadm would refuse the host, or no client could resolve it.
    pub fn check(&self) -> Result<(), &'static str> {
        let name = self.host.trim_end_matches('.').to_ascii_lowercase();
        let ends_in_number = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|it| it.is_ascii_digit()));
        if self.host.is_empty() || self.host.parse::<IpAddr>().is_ok() {
            Ok(())
        } else if name.contains("://") {
            Err("it is a URL. Give only the host name or address")
        } else if name.starts_with('[') {
            Err("an IPv6 address takes no brackets here")
        } else if name.matches(':').count() == 1 {
            Err("it has a port. Give that in the field port")
        } else if ends_in_number || !names::is_object_name(&name) {
            Err("it is neither an IP address nor a host name")
        } else {
            Ok(())
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(host: &str, port: i32) -> Endpoint {
        Endpoint { host: host.into(), port }
    }

    #[test]
    fn an_endpoints_host_is_a_name_or_an_address() {
        for host in ["", "192.0.2.1", "2001:db8::1", "API.example.org.", "node-1", "1.example"] {
            assert_eq!(endpoint(host, 0).check(), Ok(()), "{host}");
        }
        for (host, fault) in [
            ("10.0.0.2000", "neither"),
            ("10.0.0", "neither"),
            ("192.0.2.1/24", "neither"),
            ("192.0.2.1 ", "neither"),
            ("https://a.example", "URL"),
            ("a.example:6443", "port"),
            ("[2001:db8::1]", "brackets"),
        ] {
            assert!(endpoint(host, 0).check().unwrap_err().contains(fault), "{host}");
        }
    }

    #[test]
    fn one_endpoint_has_one_spelling() {
        assert_eq!(endpoint("A.example.", 0).normalized(), endpoint("a.example", 6443).normalized());
        assert_eq!(endpoint("2001:DB8:0::1", 443).normalized().unwrap(), "[2001:db8::1]:443");
        assert_eq!(endpoint("", 443).normalized(), None);
    }
}
