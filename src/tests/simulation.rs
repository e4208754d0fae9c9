//! The manager's provisioning and claim protocol, and the agent's `plan::next`, under random interleavings: several
//! managers at once, stale caches, requests that arrive late, responses that are lost, and crashes between any two requests.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::Status;
use serde_json::{from_value, json};

use crate::{
    agent::{
        journal::{Entries, Record},
        plan::{self, NodeState, Step},
    },
    api::{
        Object, Reference,
        condition::ConditionUpdate,
        core::{Cluster, Machine, WatchFilter},
        host::{AgentState, ByoHost, ClaimStatus, Stage},
        machine::ByoMachine,
    },
    manager::{
        controllers::{
            claim::{self, ApiServer},
            machine::{
                installer::NoSecret,
                placement::Owners,
                provision::{self, Environment, Snapshot},
            },
        },
        runtime::{Event, ObjectKey, Result, WithStep},
        scheduler::{Candidate, Connectivity, HostRequest, Priority, ScheduleResult},
        workload::{Node, NodeChange, NodeLookup},
    },
};

const HOSTS: [&str; 3] = ["h1", "h2", "h3"];
const MACHINES: [&str; 3] = ["m1", "m2", "m3"];
const DELETED: Option<Time> = Some(Time(Timestamp::UNIX_EPOCH));

/// Every version that an object has had; `None` while it does not exist.
type History<K> = BTreeMap<&'static str, Vec<Option<K>>>;

#[derive(Default)]
struct Agent {
    /// How far its watch has come.
    seen: usize,
    journal: Entries,
    /// The claim for which kubeadm has run, until a reset.
    node_of: Option<String>,
}

#[derive(Default)]
struct World {
    rng: fastrand::Rng,
    calm: bool,
    without_fence: bool,
    version: u64,
    hosts: History<ByoHost>,
    byo_machines: History<ByoMachine>,
    machines: BTreeMap<&'static str, Machine>,
    agents: BTreeMap<&'static str, Agent>,
    cluster: Cluster,
    /// The providerID of each Node.
    nodes: BTreeMap<String, String>,
    violation: Option<String>,
}

fn latest<K: Clone>(history: &History<K>, name: &str) -> Option<K> {
    history.get(name)?.last()?.clone()
}

fn failure<T>(code: u16) -> Result<T> {
    Err(kube::Error::Api(Status::failure("simulated", "").with_code(code).boxed())).step("request", "an object")
}

impl World {
    fn stale<K: Clone>(&mut self, history: impl Fn(&Self) -> &History<K>, name: &str) -> Option<K> {
        let lag = if self.calm || self.rng.bool() { 0 } else { self.rng.usize(..8) };
        let versions = history(self).get(name)?;
        versions[(versions.len() - 1).saturating_sub(lag)].clone()
    }

    fn stamp<K: Object>(&mut self, mut object: K) -> K {
        self.version += 1;
        object.meta_mut().resource_version = Some(self.version.to_string());
        object
    }

    fn put_host(&mut self, host: ByoHost) -> ByoHost {
        let host = self.stamp(host);
        self.hosts.get_mut(host.name()).unwrap().push(Some(host.clone()));
        host
    }

    fn put_byo_machine(&mut self, byo_machine: ByoMachine) -> ByoMachine {
        let byo_machine = self.stamp(byo_machine);
        let gone = byo_machine.is_deleting() && byo_machine.metadata.finalizers.iter().flatten().count() == 0;
        self.byo_machines.get_mut(byo_machine.name()).unwrap().push((!gone).then(|| byo_machine.clone()));
        byo_machine
    }

    /// What Cluster API does next for a machine: makes it, deletes it, or finishes deleting it.
    fn cluster_api_acts(&mut self, name: &'static str, may_delete: bool) {
        match (self.machines.get(name).map(Object::is_deleting), latest(&self.byo_machines, name)) {
            (None, _) => {
                let mut machine = Machine::default();
                machine.metadata.name = Some(name.into());
                machine.spec.infrastructure_ref.name = name.into();
                machine.spec.bootstrap.data_secret_name = name.into();
                self.machines.insert(name, machine);
                let mut byo_machine = ByoMachine::default();
                byo_machine.metadata.name = Some(name.into());
                self.put_byo_machine(byo_machine);
            }
            (Some(false), Some(mut byo_machine)) if may_delete => {
                self.machines.get_mut(name).unwrap().metadata.deletion_timestamp = DELETED;
                byo_machine.metadata.deletion_timestamp = DELETED;
                self.put_byo_machine(byo_machine);
            }
            (Some(true), None) => drop(self.machines.remove(name)),
            _ => {}
        }
    }

    /// The agent acts on the next version that its watch shows, which may be long outdated.
    fn agent_acts(&mut self, name: &str) {
        let (versions, agent) = (&self.hosts[name], self.agents.get_mut(name).unwrap());
        agent.seen = if self.calm { versions.len() - 1 } else { self.rng.usize(agent.seen..versions.len()) };
        let Some(spec) = versions[agent.seen].as_ref().map(|host| &host.spec) else { return };
        let Some(claim) = &spec.claim else { return };
        let node_state = match &agent.node_of {
            None => NodeState::NoNode,
            Some(id) if *id == claim.holder.id => NodeState::NodeOfClaim,
            Some(_) => NodeState::OtherNode,
        };
        if agent.journal.claim.as_ref().is_some_and(|record| record.holder.id != claim.holder.id) {
            self.violation = Some(format!("{name} was claimed while its journal had another claim"));
        }
        match (plan::next(&agent.journal, Some(spec), node_state, true), &mut agent.journal.claim) {
            (Step::Wait, _) => {}
            (Step::Accept(stage), record) => *record = Some(Record::new(claim, stage)),
            (Step::ConfirmRelease, _) => agent.journal.released = claim.holder.id.clone(),
            // One bootstrap in eight fails, after its kubelet has registered.
            (Step::Bootstrap, Some(record)) => {
                if self.nodes.insert(name.into(), String::new()).is_some() {
                    self.violation = Some(format!("{name} ran kubeadm while its old Node existed"));
                }
                agent.node_of = Some(claim.holder.id.clone());
                record.reach(if self.calm || self.rng.u8(..8) > 0 { Stage::Provisioned } else { Stage::Bootstrapping });
            }
            (Step::Recover, Some(record)) => {
                (record.stage, record.resets, agent.node_of) = (Stage::Installed, record.resets + 1, None);
            }
            (Step::Undo, Some(record)) => {
                agent.journal = Entries { released: record.holder.id.clone(), claim: None };
                agent.node_of = None;
            }
            (step, _) => self.violation = Some(format!("the agent of {name} chose {step:?}")),
        }
    }

    fn agent_reports(&mut self, name: &str) {
        let (mut host, journal) = (latest(&self.hosts, name).unwrap(), self.agents[name].journal.clone());
        let carries = journal.claim.map(|Record { holder, stage, resets, .. }| ClaimStatus {
            holder,
            stage,
            resets,
            step: String::new(),
            failure: None,
        });
        let report =
            AgentState { carries, released: journal.released, skip_installation: true, ..AgentState::default() };
        if host.status.report.agent.replace(report) != host.status.report.agent {
            self.put_host(host);
        }
    }

    /// A machine has one pick, so if each live claim is its machine's pick, no machine has two hosts.
    fn check(&mut self) {
        for host in HOSTS.map(|name| latest(&self.hosts, name).unwrap()) {
            let Some(claim) = &host.spec.claim else {
                if self.agents[host.name()].journal.claim.is_some() {
                    self.violation = Some(format!("{} is free while its journal has a claim", host.name()));
                }
                continue;
            };
            let holder = latest(&self.byo_machines, &claim.holder.byo_machine)
                .filter(|byo_machine| byo_machine.claim_on(&host).is_some());
            match (holder, &claim.release) {
                (None, None) => self.violation = Some(format!("{} has a claim that no machine picks", host.name())),
                (Some(byo_machine), Some(_)) if !byo_machine.is_deleting() => {
                    self.violation = Some(format!("{} is released under a live machine", host.name()))
                }
                _ => {}
            }
        }
    }
}

struct Simulation(RefCell<World>);

/// Lets the others run.
async fn yield_now() {
    let mut arrived = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut arrived, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

impl Simulation {
    async fn request<T>(&self, effect: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        yield_now().await;
        let (answer, lost) = {
            let world = &mut *self.0.borrow_mut();
            (effect(world), !world.calm && world.rng.u8(..10) == 0)
        };
        yield_now().await;
        if lost { failure(504) } else { answer }
    }

    async fn reconcile_machine(&self, name: &'static str) -> Result<()> {
        let Some(mut byo_machine) = self.0.borrow_mut().stale(|world| &world.byo_machines, name) else { return Ok(()) };
        if byo_machine.is_deleting() {
            let overdue = self.0.borrow_mut().rng.u8(..8) == 0;
            return claim::delete_machine(self, &mut byo_machine, Timestamp::UNIX_EPOCH, |_| overdue).await.map(drop);
        }
        let Some(machine) = self.0.borrow().machines.get(name).cloned() else { return Ok(()) };
        let owners = Owners { machine, cluster: self.0.borrow().cluster.clone(), ..Owners::default() };
        let mut snapshot = Snapshot::new(byo_machine, owners, WatchFilter::default(), Timestamp::UNIX_EPOCH);
        provision::run(self, &mut snapshot).await.map(drop)
    }

    async fn reconcile_host(&self, name: &'static str) -> Result<()> {
        let host = self.0.borrow_mut().stale(|world| &world.hosts, name).unwrap();
        claim::remove_released_claim(self, &host).await.map(drop)
    }
}

impl Environment for Simulation {
    type ApiServer = Self;

    fn api_server(&self) -> &Self {
        self
    }

    fn cached_host(&self, key: &ObjectKey) -> Option<ByoHost> {
        self.0.borrow_mut().stale(|world| &world.hosts, &key.name)
    }

    fn connectivity(&self, _: &ObjectKey) -> Connectivity {
        Connectivity::Online
    }

    fn new_claim_id(&self) -> String {
        format!("claim{}", self.0.borrow_mut().rng.u64(..))
    }

    fn publish(&self, _: &Snapshot, _: Event) {}

    async fn check_for_move(&self) -> Result<Option<ConditionUpdate>> {
        Ok(None)
    }

    /// With no reservations, as between two managers, so that machines compete for the same host.
    fn schedule(&self, _: Priority, request: &HostRequest) -> ScheduleResult {
        let mut hosts = HOSTS.into_iter().filter_map(|name| self.cached_host(&ObjectKey::new("", name)));
        match hosts.find(|host| host.spec.claim.is_none() && Candidate::of(host, true).fits(request)) {
            Some(host) => ScheduleResult::Reserved(host.name().into()),
            None => ScheduleResult::Unschedulable { diagnosis: "".into() },
        }
    }

    fn stay_queued(&self) {}

    async fn create_installer_config(&self, _: &Snapshot, _: &Reference) {
        panic!("no machine has an installerRef");
    }

    async fn installation_secret(&self, _: &Snapshot) -> Result<Reference, NoSecret> {
        panic!("every agent skips the installation");
    }

    fn find_nodes(&self, host: &ByoHost) -> NodeLookup {
        let node = self.0.borrow().nodes.get(host.name()).map(|provider_id| {
            let mut node = Node::default();
            (node.name, node.provider_id) = (host.name().into(), provider_id.clone());
            node
        });
        NodeLookup::Found { nodes: node.into_iter().collect(), misidentified: None }
    }

    fn change_node(&self, node: &Node, change: NodeChange) -> Option<ConditionUpdate> {
        let nodes = &mut self.0.borrow_mut().nodes;
        match change {
            NodeChange::Link { provider_id, .. } => drop(nodes.insert(node.name.clone(), provider_id)),
            NodeChange::Delete => drop(nodes.remove(&node.name)),
        }
        None
    }

    fn stop_watching_nodes(&self) {}
}

fn unchanged<K: Object>(current: Option<K>, old: &K) -> Result<()> {
    match current {
        None => failure(404),
        Some(current) if current.meta().resource_version != old.meta().resource_version => failure(409),
        Some(_) => Ok(()),
    }
}

impl ApiServer for Simulation {
    async fn host(&self, name: &str) -> Result<Option<ByoHost>> {
        self.request(|world| Ok(latest(&world.hosts, name))).await
    }

    async fn byo_machine(&self, name: &str) -> Result<Option<ByoMachine>> {
        self.request(|world| Ok(latest(&world.byo_machines, name))).await
    }

    async fn machine(&self, name: &str) -> Result<Option<Machine>> {
        self.request(|world| Ok(world.machines.get(name).cloned())).await
    }

    async fn cluster(&self, _: &str) -> Result<Option<Cluster>> {
        Ok(Some(Cluster::default()))
    }

    async fn namespace_is_terminating(&self) -> Result<bool> {
        Ok(false)
    }

    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> Result<ByoHost> {
        self.request(|world| unchanged(latest(&world.hosts, old.name()), old).map(|()| world.put_host(new.clone())))
            .await
    }

    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> Result<ByoMachine> {
        if old == new {
            return Ok(old.clone());
        }
        let current = |world: &World| latest(&world.byo_machines, old.name());
        self.request(|world| unchanged(current(world), old).map(|()| world.put_byo_machine(new.clone()))).await
    }

    async fn fence(&self, host: &str) -> Result<Option<ByoHost>> {
        self.request(|world| {
            Ok(latest(&world.hosts, host).map(|host| if world.without_fence { host } else { world.put_host(host) }))
        })
        .await
    }
}

type Reconcile<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

fn advance(reconcile: &mut Reconcile) -> bool {
    reconcile.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn cordon(world: &mut World, name: &str, cordoned: bool) {
    let mut host = latest(&world.hosts, name).unwrap();
    host.spec.unschedulable = cordoned;
    world.put_host(host);
}

/// Returns the number of claims that landed, or the promise that was broken.
fn run(seed: u64, without_fence: bool) -> Result<usize, String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let status =
        json!({"infrastructureReady": true, "conditions": [{"type": "ControlPlaneInitialized", "status": "True"}]});
    let cluster = from_value(json!({"status": status})).unwrap();
    let mut world = World { rng: rng.fork(), without_fence, cluster, ..World::default() };
    for (name, machine) in HOSTS.into_iter().zip(MACHINES) {
        let host =
            from_value(json!({"metadata": {"name": name}, "spec": {"identity": {"keyFingerprint": "f"}}})).unwrap();
        world.hosts.insert(name, Vec::new());
        world.byo_machines.insert(machine, vec![None]);
        world.agents.insert(name, Agent::default());
        world.put_host(host);
        world.agent_reports(name);
    }
    let simulation = Simulation(RefCell::new(world));
    let check = || {
        let mut world = simulation.0.borrow_mut();
        world.check();
        world.violation.take().map_or(Ok(()), |violation| Err(format!("seed {seed}: {violation}")))
    };

    // Each reconcile has its own pace, so that some requests land long after they were decided on.
    let mut reconciles: Vec<(Reconcile, u8)> = Vec::new();
    for _ in 0..1000 {
        let (host, machine, pace) = (HOSTS[rng.usize(..3)], MACHINES[rng.usize(..3)], [1, 1, 2, 12][rng.usize(..4)]);
        match rng.u8(..100) {
            0..14 => reconciles.push((Box::pin(simulation.reconcile_machine(machine)), pace)),
            14..20 => reconciles.push((Box::pin(simulation.reconcile_host(host)), pace)),
            20..26 => simulation.0.borrow_mut().cluster_api_acts(machine, rng.u8(..3) == 0),
            26..32 => simulation.0.borrow_mut().agent_acts(host),
            32..38 => simulation.0.borrow_mut().agent_reports(host),
            38..40 => cordon(&mut simulation.0.borrow_mut(), host, rng.u8(..3) == 0),
            40 if !reconciles.is_empty() => drop(reconciles.swap_remove(rng.usize(..reconciles.len()))),
            _ => reconciles.retain_mut(|(reconcile, pace)| rng.u8(..*pace * 2) != 0 || !advance(reconcile)),
        }
        check()?;
    }

    // Once the faults end, every machine must become a node on a host of its own.
    simulation.0.borrow_mut().calm = true;
    HOSTS.iter().for_each(|host| cordon(&mut simulation.0.borrow_mut(), host, false));
    for (host, machine) in HOSTS.into_iter().zip(MACHINES).cycle().take(60) {
        simulation.0.borrow_mut().cluster_api_acts(machine, false);
        simulation.0.borrow_mut().agent_acts(host);
        simulation.0.borrow_mut().agent_reports(host);
        reconciles.extend([
            (Box::pin(simulation.reconcile_machine(machine)) as Reconcile, 1),
            (Box::pin(simulation.reconcile_host(host)), 1),
        ]);
        for (mut reconcile, _) in reconciles.drain(..) {
            while !advance(&mut reconcile) {
                check()?;
            }
        }
    }
    let world = simulation.0.borrow();
    for byo_machine in MACHINES.map(|name| latest(&world.byo_machines, name).unwrap()) {
        let host = byo_machine.spec.pick.as_ref().and_then(|pick| latest(&world.hosts, &pick.host));
        if !host.is_some_and(|host| byo_machine.claim_on(&host).is_some() && byo_machine.provider_id().is_some()) {
            return Err(format!("seed {seed}: {} ended with no node", byo_machine.name()));
        }
    }
    let claims = world.hosts.values().flatten().filter_map(|host| Some(&host.as_ref()?.spec.claim.as_ref()?.holder.id));
    Ok(claims.collect::<std::collections::BTreeSet<_>>().len())
}

const SEEDS: u64 = 400;

#[test]
fn one_host_one_machine_whatever_the_interleaving() {
    let claims: usize = (0..SEEDS).map(|seed| run(seed, false).unwrap()).sum();
    assert!(claims as u64 > 4 * SEEDS, "only {claims} claims landed: hosts hardly changed hands");
}

#[test]
fn the_simulation_finds_the_race_that_the_fence_closes() {
    let violation = (0..SEEDS).find_map(|seed| run(seed, true).err());
    assert!(violation.is_some_and(|violation| violation.contains("no machine picks")));
}
