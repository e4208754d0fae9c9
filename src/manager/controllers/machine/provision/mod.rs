//! Provisioning a ByoMachine. `decide` chooses each step from a `Snapshot`, and `run` applies it to an `Environment`.

mod decide;
mod snapshot;
#[cfg(test)]
mod tests;

pub use self::snapshot::Snapshot;
use self::{
    decide::{Step, decide},
    snapshot::NodeDeletion,
};
use super::{installer::NoSecret, outcome::Outcome, placement};
use crate::{
    api::{
        Object, Reference,
        condition::ConditionUpdate,
        host::{ByoHost, Claim, Holder},
    },
    manager::{
        controllers::claim::{self, ApiServer, ClaimState},
        runtime::{Event, ObjectKey, Result},
        scheduler::{Candidate, Connectivity, HostRequest, Priority, ScheduleResult},
        workload::{Node, NodeChange, NodeLookup},
    },
};

/// All that the provisioning of one ByoMachine does outside its snapshot: the manager, or the simulation.
pub trait Environment {
    type ApiServer: ApiServer;

    fn api_server(&self) -> &Self::ApiServer;
    fn cached_host(&self, key: &ObjectKey) -> Option<ByoHost>;
    fn connectivity(&self, host: &ObjectKey) -> Connectivity;
    /// From the API server: the hosts whose `spec.claim` has this machine's name.
    async fn list_claimed_hosts(&self) -> Result<Vec<ByoHost>>;
    /// The random part of a claim's ID.
    fn random_id(&self) -> String;
    fn publish(&self, snapshot: &Snapshot, event: Event);
    async fn check_for_move(&self) -> Result<Option<ConditionUpdate>>;

    fn schedule(&self, priority: Priority, request: &HostRequest) -> ScheduleResult;
    fn stay_queued(&self);

    async fn create_installer_config(&self, snapshot: &Snapshot, template: &Reference) -> Result<(), NoSecret>;
    async fn installation_secret(&self, snapshot: &Snapshot) -> Result<Reference, NoSecret>;

    fn find_nodes(&self, host: &ByoHost) -> NodeLookup;
    /// Starts the change. Returns why the last attempt failed, if it did.
    fn change_node(&self, node: &Node, change: NodeChange) -> Option<ConditionUpdate>;
    fn stop_watching_nodes(&self);
}

/// Takes the machine as far as it can go now. Afterwards `snapshot` has the latest ByoMachine and ByoHost, also if a
/// step has failed.
pub async fn run(environment: &impl Environment, snapshot: &mut Snapshot) -> Result<Outcome> {
    // A conflict is routine, and must not cost the machine its position. Any other failure lets the next one go first.
    apply_steps(environment, snapshot).await.inspect_err(|error| {
        if error.is_conflict() {
            environment.stay_queued();
        }
    })
}

async fn apply_steps(environment: &impl Environment, snapshot: &mut Snapshot) -> Result<Outcome> {
    let server = environment.api_server();
    loop {
        match decide(snapshot) {
            Step::CheckForMove => snapshot.results.moved = Some(environment.check_for_move().await?),
            Step::CreateInstallerConfig(template) => {
                snapshot.results.installer_config = Some(environment.create_installer_config(snapshot, template).await);
            }
            Step::Schedule(request) => {
                let result =
                    environment.schedule(Priority::of(&snapshot.byo_machine, &snapshot.owners.machine), &request);
                if let ScheduleResult::Reserved(host) = &result {
                    snapshot.results.reserved_host =
                        environment.cached_host(&ObjectKey::new(snapshot.byo_machine.ns(), host));
                }
                snapshot.results.scheduled = Some((request, result));
            }
            Step::ListClaimedHosts => snapshot.results.claimed_hosts = Some(environment.list_claimed_hosts().await?),
            Step::RestorePick(pick) => {
                let event = Event::normal(
                    "HostAssignmentRestored",
                    format!("spec.pick was lost; ByoHost {} has the claim", pick.host),
                );
                snapshot.byo_machine =
                    claim::restore_pick(server, &snapshot.byo_machine, &snapshot.owners.machine, pick).await?;
                environment.publish(snapshot, event);
                return Ok(Outcome::Unchanged);
            }
            Step::FindNodes(host) => snapshot.results.nodes = Some(environment.find_nodes(host)),
            Step::Claim { host, bootstrap_secret } => {
                let id = snapshot.byo_machine.new_claim_id(&environment.random_id());
                let (host, new_claim) = (host.clone(), new_claim(snapshot, id));
                let bootstrap_secret = bootstrap_secret.map(|secret| *secret);
                let host =
                    claim::acquire(server, &mut snapshot.byo_machine, &host, new_claim, bootstrap_secret).await?;
                record_claim(environment, snapshot, ClaimState::Written(Box::new(host)));
            }
            Step::VerifyClaim => {
                let state = verify_claim(environment, snapshot).await?;
                record_claim(environment, snapshot, state);
            }
            Step::DeleteOldNode { host, node } => {
                // The agent runs kubeadm only after a change to this spec. So if the spec is still the same now, the
                // Node that was found before is not the new one.
                let is_unchanged = server.host(host.name()).await?.is_some_and(|live| live.spec == host.spec);
                snapshot.results.old_node = Some(if is_unchanged {
                    environment
                        .change_node(node, NodeChange::Delete)
                        .map_or(NodeDeletion::Started, NodeDeletion::Failed)
                } else {
                    NodeDeletion::Skipped
                });
            }
            Step::GetInstallationSecret => {
                snapshot.results.installation_secret = Some(environment.installation_secret(snapshot).await);
            }
            Step::UpdateHost { old, new } => {
                snapshot.results.claim = Some(ClaimState::Held(Box::new(server.update_host(old, &new).await?)));
                snapshot.results.host_updated = true;
            }
            Step::ChangeNode { node, change, meanwhile } => {
                return Ok(environment.change_node(node, change).map_or(meanwhile, Outcome::Waiting));
            }
            Step::SetProviderId(node) => {
                let event = Event::normal("NodeProvisionedSucceeded", format!("The host is Node {}", node.name));
                let mut linked = snapshot.byo_machine.clone();
                linked.spec.requirements.provider_id = node.provider_id.clone();
                snapshot.byo_machine = server.update_byo_machine(&snapshot.byo_machine, &linked).await?;
                environment.publish(snapshot, event);
                return Ok(Outcome::Provisioned);
            }
            Step::StopWatchingNodes => {
                environment.stop_watching_nodes();
                return Ok(Outcome::Provisioned);
            }
            Step::StayQueued(outcome) => {
                environment.stay_queued();
                return Ok(outcome);
            }
            Step::Report(outcome) => return Ok(outcome),
        }
    }
}

async fn verify_claim(environment: &impl Environment, snapshot: &mut Snapshot) -> Result<ClaimState> {
    let Some(pick) = &snapshot.byo_machine.spec.pick else { return Ok(ClaimState::Changed) };
    let key = ObjectKey::new(snapshot.byo_machine.host_namespace(), &pick.host);
    let claim = new_claim(snapshot, pick.claim_id.clone());
    let request = placement::host_request(&snapshot.byo_machine, &snapshot.owners, snapshot.now);
    let fits = |host: &ByoHost| {
        let is_online = environment.connectivity(&key) == Connectivity::Online;
        snapshot.watch_filter.matches(host) && Candidate::of(host, is_online).fits(&request)
    };
    claim::verify(environment.api_server(), &mut snapshot.byo_machine, environment.cached_host(&key), claim, fits).await
}

fn record_claim(environment: &impl Environment, snapshot: &mut Snapshot, state: ClaimState) {
    if let ClaimState::Written(host) = &state {
        placement::claim_events(&snapshot.owners, host).into_iter().for_each(|it| environment.publish(snapshot, it));
    }
    snapshot.results.claim = Some(state);
    if let Some(host) = snapshot.held_host() {
        snapshot.results.connectivity = environment.connectivity(&ObjectKey::of(host));
    }
}

fn new_claim(Snapshot { byo_machine, owners, .. }: &Snapshot, id: String) -> Claim {
    let network = &owners.cluster.spec.cluster_network;
    Claim {
        holder: Holder {
            id,
            byo_machine: byo_machine.name().into(),
            machine: owners.machine.name().into(),
            cluster: owners.cluster.name().into(),
        },
        machine_namespace: String::new(),
        kubernetes_version: owners.machine.kubernetes_version().into(),
        endpoint: owners.cluster.spec.control_plane_endpoint.host.clone(),
        cluster_cidrs: network.ranges().iter().map(|range| range.cidr.to_string()).collect(),
        service_domain: network.service_domain.clone(),
        command_failure_policy: byo_machine.spec.requirements.command_failure_policy.unwrap_or_default(),
        bundle_registry: owners
            .byo_cluster
            .as_ref()
            .map(|it| it.spec.bundle_lookup_base_registry.clone())
            .unwrap_or_default(),
        skip_installation: byo_machine.spec.requirements.skip_installation,
        reset_commands: byo_machine.spec.requirements.reset_commands.clone(),
        observed_resets: Some(0),
        old_node: String::new(),
        bootstrapped: false,
        release: None,
    }
}
