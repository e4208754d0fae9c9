//! What a machine requires of its host, from its ByoMachine, its Machine and its cluster.

use std::net::IpAddr;

use super::filter::prepared_key;
use crate::api::{
    cluster_network::ClusterRange,
    core::Machine,
    machine::HostRequirements,
    preflight::{MachineKind, Minor},
};

/// Machines from one template have equal requests.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostRequest {
    pub(super) requirements: HostRequirements,
    pub(super) min_capacity: [u64; 3],
    version: Option<Minor>,
    /// The key under which hosts that have the Machine's version in their cache are indexed.
    pub(super) prepared_key: String,
    control_plane: bool,
    pub failure_domain: FailureDomain,
    /// An address that the host must have.
    pub address: Option<IpAddr>,
    /// `installerRef` names nothing that can be read, so only a host that needs no installer will do.
    pub installer_is_unusable: bool,
    /// The cluster's pod and Service ranges. A host whose subnets overlap one is taken last.
    pub cluster_ranges: Vec<ClusterRange>,
    /// Such a host is not taken at all.
    pub refuses_overlap: bool,
    /// The control plane or MachineDeployment that the machine belongs to.
    pub group: String,
    /// The machine may still wait for a preferred host that is being released, instead of taking a free one.
    pub may_wait: bool,
}

/// A Machine's failure domain.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FailureDomain {
    /// The key of the hosts' label.
    pub label: String,
    /// Empty if any failure domain will do.
    pub name: String,
    /// The name only serves to spread the group: the controller that chose it could not know which hosts fit.
    pub advisory: bool,
}

impl HostRequest {
    pub(super) fn refusing_overlap(&self) -> Self {
        Self { refuses_overlap: true, ..self.clone() }
    }

    pub fn new(requirements: &HostRequirements, machine: &Machine) -> Self {
        Self {
            requirements: requirements.clone(),
            min_capacity: requirements.min_resources.amounts(),
            version: machine.spec.version.parse().ok(),
            prepared_key: prepared_key(machine.kubernetes_version()),
            control_plane: machine.is_control_plane(),
            ..Self::default()
        }
    }

    pub(super) fn machine_kind(&self) -> MachineKind {
        MachineKind { version: self.version, control_plane: self.control_plane }
    }
}

impl FailureDomain {
    /// The label that the host must have.
    pub(super) fn required(&self) -> Option<(&str, &str)> {
        (!self.name.is_empty() && !self.advisory).then_some((&self.label, &self.name))
    }

    pub(super) fn spreads(&self) -> bool {
        !self.name.is_empty() && self.advisory
    }
}
