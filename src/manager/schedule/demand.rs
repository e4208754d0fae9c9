//! What a machine asks of its host.

use crate::api::{
    cluster_network::ClusterRange,
    core::Machine,
    machine::Wishes,
    preflight::{Minor, Purpose},
};

/// Machines from one template have equal demands.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    pub(super) wishes: Wishes,
    pub(super) least: [u64; 3],
    version: Option<Minor>,
    control_plane: bool,
    pub zone: Zone,
    /// The cluster's pod and Service ranges. A host whose subnets overlap one is taken last.
    pub cluster_ranges: Vec<ClusterRange>,
    /// Such a host is not taken at all.
    pub refuses_overlap: bool,
    /// The machines that it replaces or stands beside.
    pub group: String,
    /// It would still rather wait for a better host that is on its way back than take a free one.
    pub patient: bool,
}

/// A Machine's failure domain.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Zone {
    /// The key of the hosts' label.
    pub label: String,
    /// Empty if any will do.
    pub name: String,
    /// The name only serves to spread the group, and whoever chose it could not know which hosts fit.
    pub advisory: bool,
}

impl Demand {
    pub(super) fn refusing_overlap(&self) -> Self {
        Self { refuses_overlap: true, ..self.clone() }
    }

    pub fn new(wishes: &Wishes, machine: &Machine) -> Self {
        Self {
            wishes: wishes.clone(),
            least: wishes.min_resources.amounts(),
            version: machine.spec.version.parse().ok(),
            control_plane: machine.is_control_plane(),
            ..Self::default()
        }
    }

    pub(super) fn purpose(&self) -> Purpose {
        Purpose { version: self.version, control_plane: self.control_plane }
    }
}

impl Zone {
    /// The label that the host must have.
    pub(super) fn required(&self) -> Option<(&str, &str)> {
        (!self.name.is_empty() && !self.advisory).then_some((&self.label, &self.name))
    }

    pub(super) fn spreads(&self) -> bool {
        !self.name.is_empty() && self.advisory
    }
}
