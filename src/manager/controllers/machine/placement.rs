//! Whether a machine may be scheduled, and what it requires of a host. All pure.

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::{
        Object,
        cluster::ByoCluster,
        cluster_network::{ClusterRange, overlap},
        condition::ConditionUpdate,
        core::{Cluster, Machine},
        host::ByoHost,
        machine::{ByoMachine, HostReuse},
        names,
        reason::Reason,
    },
    manager::{
        runtime::Event,
        scheduler::{FailureDomain, HostRequest},
    },
};

/// Half of a MachineHealthCheck's default nodeStartupTimeout, after which it would replace the machine.
const REUSE_TIMEOUT_SECONDS: i32 = 300;
/// For a host that is merely preferred.
const GRACE_SECONDS: i32 = 60;

/// The objects above a ByoMachine.
#[derive(Clone, Debug, Default)]
pub struct Owners {
    pub machine: Machine,
    pub cluster: Cluster,
    pub byo_cluster: Option<ByoCluster>,
    /// Whether any ByoMachine of the cluster has a providerID.
    pub cluster_has_nodes: bool,
}

impl Owners {
    /// The host's failure domain, by the label that this cluster uses.
    pub fn failure_domain_of<'a>(&self, host: &'a ByoHost) -> Option<&'a str> {
        host.label(&self.failure_domain_label())
    }

    fn failure_domain_label(&self) -> String {
        self.byo_cluster.as_ref().unwrap_or(&ByoCluster::default()).spec.failure_domain_label_key().into()
    }

    fn ranges_to_avoid(&self) -> Vec<ClusterRange> {
        let is_allowed = self.byo_cluster.as_ref().is_some_and(|it| it.spec.allow_network_overlap);
        if is_allowed { Vec::new() } else { self.cluster.spec.cluster_network.ranges() }
    }
}

/// What keeps the machine out of the scheduling queue, like a Pod's scheduling gate.
pub fn scheduling_gate(byo_machine: &ByoMachine, Owners { machine, cluster, .. }: &Owners) -> Option<ConditionUpdate> {
    let (reason, message) = if byo_machine.provider_id().is_some() || !machine.spec.provider_id.is_empty() {
        let message = "This machine has a providerID but no assigned host, so it claims none. If v0.5.0 provisioned \
                       it, its ByoHost is gone, and its node is left alone. Otherwise remove providerID from its \
                       template and delete the Machine";
        (Reason::ProviderIDWithoutHost, message.into())
    } else if let Err(fault) = byo_machine.spec.requirements.selector.check() {
        (Reason::InvalidSpec, format!("Correct spec.selector: {fault}"))
    } else if !cluster.infrastructure_provisioned() {
        let name = &cluster.spec.infrastructure_ref.name;
        (Reason::WaitingForClusterInfrastructure, format!("Waiting for ByoCluster {name} to be ready"))
    } else if machine.spec.bootstrap.data_secret_name.is_empty() {
        let after = if cluster.control_plane_initialized() {
            ""
        } else {
            ", which joining nodes get once the control plane is up"
        };
        (Reason::WaitingForBootstrapDataSecret, format!("Waiting for the Machine's bootstrap data{after}"))
    } else {
        return None;
    };
    Some(ConditionUpdate::mark_false(reason, message))
}

pub fn host_request(byo_machine: &ByoMachine, owners: &Owners, now: Timestamp) -> HostRequest {
    let Owners { machine, cluster, byo_cluster, cluster_has_nodes } = owners;
    let mut request = HostRequest::new(&byo_machine.spec.requirements, machine);
    request.cluster_ranges = owners.ranges_to_avoid();
    // A cluster's ranges cannot change once it has nodes, and it must still scale and be upgraded. Without a ByoCluster
    // there would be no spec.allowNetworkOverlap to set.
    request.refuses_overlap = !request.cluster_ranges.is_empty() && byo_cluster.is_some() && !cluster_has_nodes;

    // A control-plane provider spreads its Machines over every failure domain that we publish, also one in which no
    // host fits its template. So its choice is only binding if a user has listed the domains.
    let chosen_by_provider = machine.is_control_plane() && !cluster.spec.control_plane_ref.name.is_empty();
    let domains_are_discovered = byo_cluster.as_ref().is_some_and(|byo_cluster| {
        byo_cluster.spec.control_plane_failure_domains.is_empty() && byo_cluster.annotation(names::MANAGED_BY).is_none()
    });
    request.failure_domain = FailureDomain {
        label: owners.failure_domain_label(),
        name: machine.spec.failure_domain.clone(),
        advisory: chosen_by_provider && domains_are_discovered,
    };
    let is_first_control_plane = machine.is_control_plane() && !cluster_has_nodes;
    if is_first_control_plane && byo_cluster.as_ref().is_some_and(|it| it.spec.endpoint_on_host) {
        request.address = cluster.spec.control_plane_endpoint.host.parse().ok();
    }
    request.group = byo_machine.group(cluster.name());
    let has_preference = request.failure_domain.advisory || byo_machine.spec.requirements.host_reuse.is_some();
    request.may_wait = has_preference && now < preference_deadline(byo_machine);
    request
}

/// From then on the machine takes any host that fits.
pub fn preference_deadline(byo_machine: &ByoMachine) -> Timestamp {
    let requirements = &byo_machine.spec.requirements;
    let seconds = match requirements.host_reuse {
        Some(HostReuse::Wait) => requirements.host_reuse_timeout_seconds.unwrap_or(REUSE_TIMEOUT_SECONDS),
        Some(HostReuse::Prefer) | None => GRACE_SECONDS,
    };
    let created = byo_machine.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0);
    created.checked_add(SignedDuration::from_secs(seconds.into())).unwrap_or(created)
}

/// The Events for a ByoMachine that has just claimed this host.
pub fn claim_events(owners: &Owners, host: &ByoHost) -> Vec<Event> {
    let (name, requested) = (host.name(), &owners.machine.spec.failure_domain);
    let mut events = vec![Event::normal("ByoHostAttachSucceeded", format!("Claimed ByoHost {name}"))];
    if !requested.is_empty() && owners.failure_domain_of(host) != Some(requested) {
        let note = format!(
            "ByoHost {name} is outside failure domain {requested}. To make a control plane wait for its domain, set \
             spec.controlPlaneFailureDomains on the ByoCluster"
        );
        events.push(Event::warning("OutsideFailureDomain", note));
    }
    if let Some(overlap) = overlap(&owners.ranges_to_avoid(), &Vec::from_iter(host.interface_addresses())) {
        let note = format!(
            "ByoHost {name} is on {overlap}. Pods may not reach that subnet, and the host may lose its network. To \
             accept that, set spec.allowNetworkOverlap on the ByoCluster"
        );
        events.push(Event::warning("NetworkOverlap", note));
    }
    events
}
