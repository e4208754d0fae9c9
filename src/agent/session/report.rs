//! What the agent says of its host in the ByoHost's status.

use std::{net::IpAddr, sync::Arc};

use super::inventory::Inventory;
use crate::{
    agent::{
        channels::WorkerStatus,
        flags::Flags,
        host::{Facts, NodeNetwork, sysctl},
        preflight::PreflightCollector,
    },
    api::{
        VERSION,
        hardware::Boot,
        host::{AgentState, ByoHost, Feature, HostInfo, Interface, MAX_PREPARED_VERSIONS, Report},
        names,
        operation::OperationType,
        preflight::PreflightFacts,
        quantity::{Quantity, Resources},
    },
    artifacts,
};

/// Where reports come from. The benchmark has thousands of agents in one process, and no host for them.
pub trait ReportSource {
    /// For `status.agent.instance`.
    fn instance(&self) -> &str;

    async fn read(&mut self, host: &ByoHost, status: WorkerStatus) -> Report;
}

pub struct ThisHost {
    flags: Arc<Flags>,
    instance: String,
    collector: PreflightCollector,
    inventory: Inventory,
}

impl ThisHost {
    pub async fn new(flags: Arc<Flags>) -> Self {
        let instance = instance(&Facts::gather().await);
        Self { flags, instance, collector: PreflightCollector::default(), inventory: Inventory::new() }
    }
}

impl ReportSource for ThisHost {
    fn instance(&self) -> &str {
        &self.instance
    }

    async fn read(&mut self, host: &ByoHost, status: WorkerStatus) -> Report {
        let (flags, facts) = (&*self.flags, Facts::gather().await);
        let preflight_facts = self.collector.preflight_facts(flags, &facts, status.carries.is_some()).await;
        // No DNS lookup here: a transient failure would flap the status.
        let endpoint = host.spec.claim.as_ref().and_then(|claim| claim.endpoint.parse().ok());
        let mut report = report(flags, facts, preflight_facts, endpoint, status);
        self.inventory.add_to(&mut report, &flags.state_dir);
        report
    }
}

/// A snapshot of a running virtual machine has the same boot ID, but gets other network cards.
fn instance(facts: &Facts) -> String {
    let cards: String = facts.interfaces.iter().map(|link| link.mac.as_str()).collect();
    names::sha256_hex(format!("{}{cards}", sysctl::boot_id()).as_bytes())[..12].into()
}

pub fn report(
    flags: &Flags,
    facts: Facts,
    preflight_facts: PreflightFacts,
    endpoint: Option<IpAddr>,
    progress: WorkerStatus,
) -> Report {
    let is_free = progress.carries.is_none();
    let mut prepared_versions =
        if is_free { artifacts::prepared_versions(flags.download_path.as_ref()) } else { Vec::new() };
    prepared_versions.truncate(MAX_PREPARED_VERSIONS);
    let endpoint = endpoint.map_or(progress.endpoint, |address| vec![address]);
    let network = NodeNetwork::choose(&facts, &flags.network(), &endpoint);
    let facts = facts.without_virtual_ip(&flags.network(), &endpoint);
    let interface = |link: crate::agent::host::Interface| Interface {
        network_interface_name: link.name,
        mac_addr: link.mac,
        ip_addrs: link.addresses,
        connected: link.up,
        is_default: link.is_default,
    };
    Report {
        hostinfo: HostInfo { osname: "linux".into(), osimage: facts.os_image, architecture: facts.architecture },
        network: facts.interfaces.into_iter().map(interface).collect(),
        capacity: Resources {
            cpu: Some(Quantity::Text(facts.cpus.to_string())),
            memory: Some(Quantity::bytes(facts.memory_bytes)),
            ephemeral_storage: Some(Quantity::bytes(facts.ephemeral_storage_bytes)),
        },
        boot: Boot { kernel_version: facts.kernel_version, ..Boot::default() },
        agent_version: VERSION.into(),
        agent: Some(AgentState {
            carries: progress.carries,
            released: progress.released,
            obstacle: progress.obstacle,
            labels: flags.labels(),
            skip_installation: flags.skip_installation,
            machine_id: facts.machine_id.unwrap_or_default(),
            preflight: Some(preflight_facts),
            node_ips: network.pinned.iter().map(IpAddr::to_string).collect(),
            declared_features: Feature::all(),
            supported_operations: OperationType::names(OperationType::KNOWN),
            forbidden_operations: OperationType::names(
                OperationType::KNOWN.iter().filter(|it| flags.forbid_operations.contains(it)),
            ),
            etcd_snapshots: progress.etcd_snapshots,
            prepared_versions,
            operation: progress.operation,
            ..AgentState::default()
        }),
        ..Report::default()
    }
}
