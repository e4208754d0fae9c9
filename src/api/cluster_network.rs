//! A Cluster's `spec.clusterNetwork`, and whether its ranges overlap the subnets that a host is on.
//!
//! A node routes the pod and Service ranges into the cluster. A host whose own subnet lies in one of them can lose its
//! gateway, and with it the agent that would release the host.

use std::fmt;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::unset;

/// The same in Cluster API's v1beta1 and v1beta2.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterNetwork {
    #[serde(skip_serializing_if = "unset")]
    pods: NetworkRanges,
    #[serde(skip_serializing_if = "unset")]
    services: NetworkRanges,
    #[serde(skip_serializing_if = "unset")]
    pub service_domain: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NetworkRanges {
    cidr_blocks: Vec<String>,
}

/// One of a cluster's pod or Service ranges.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClusterRange {
    pub cidr: IpNet,
    is_for_pods: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Overlap {
    host_subnet: IpNet,
    cluster_range: IpNet,
    is_for_pods: bool,
}

impl ClusterNetwork {
    /// The pod ranges, then the Service ranges. Text that is no CIDR is left for kubeadm to refuse.
    pub fn ranges(&self) -> Vec<ClusterRange> {
        let mut ranges = Vec::new();
        for (blocks, is_for_pods) in [(&self.pods.cidr_blocks, true), (&self.services.cidr_blocks, false)] {
            // Cluster API joins the blocks with commas for kubeadm, so one block may hold both families.
            let cidrs = blocks.iter().flat_map(|block| block.split(',')).filter_map(|cidr| cidr.trim().parse().ok());
            ranges.extend(cidrs.map(|cidr: IpNet| ClusterRange { cidr: cidr.trunc(), is_for_pods }));
        }
        ranges
    }
}

/// The first subnet of the host's addresses that shares an address with one of the ranges.
pub fn overlap(ranges: &[ClusterRange], host_addresses: &[IpNet]) -> Option<Overlap> {
    host_addresses.iter().map(IpNet::trunc).find_map(|host_subnet| {
        let range =
            ranges.iter().find(|range| range.cidr.contains(&host_subnet) || host_subnet.contains(&range.cidr))?;
        Some(Overlap { host_subnet, cluster_range: range.cidr, is_for_pods: range.is_for_pods })
    })
}

impl fmt::Display for Overlap {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kind = if self.is_for_pods { "pod" } else { "Service" };
        write!(
            formatter,
            "subnet {}, which overlaps the cluster's {kind} range {}",
            self.host_subnet, self.cluster_range
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_subnet_overlaps_a_range_that_holds_it_or_that_it_holds() {
        let network: ClusterNetwork = from_value(json!({
            "pods": {"cidrBlocks": ["192.168.0.0/16, fd00:10::1/56", "not a range"]},
            "services": {"cidrBlocks": ["10.128.0.0/12"]},
        }))
        .unwrap();
        for (subnet, expected) in [
            ("192.168.1.0/24", Some("pod range 192.168.0.0/16")),
            ("fd00:10::/64", Some("pod range fd00:10::/56")),
            ("10.0.0.0/8", Some("Service range 10.128.0.0/12")),
            ("10.128.0.7/32", Some("Service range 10.128.0.0/12")),
            ("10.144.0.0/12", None),
            ("192.169.0.0/16", None),
            ("::/8", None),
        ] {
            let found = overlap(&network.ranges(), &["203.0.113.0/24", subnet].map(|cidr| cidr.parse().unwrap()));
            let expected = expected.map(|range| format!("subnet {subnet}, which overlaps the cluster's {range}"));
            assert_eq!(found.map(|overlap| overlap.to_string()), expected);
        }
    }
}
