//! The manager's own reconcilers, with the world as their caches and their API server.

use std::{cell::RefCell, task::Poll};

use jiff::Timestamp;
use kube::core::Status;

use super::{
    Omission,
    world::{HOSTS, World, latest},
};
use crate::{
    api::{
        Object, Reference,
        condition::ConditionUpdate,
        core::{Cluster, Machine, WatchFilter},
        host::ByoHost,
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

fn failure<T>(code: u16) -> Result<T> {
    Err(kube::Error::Api(Status::failure("simulated", "").with_code(code).boxed())).step("request", "an object")
}

pub struct Simulation(pub RefCell<World>);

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

    pub async fn reconcile_machine(&self, name: &'static str) -> Result<()> {
        let Some(mut byo_machine) = self.0.borrow_mut().stale(|etcd| &etcd.byo_machines, name) else { return Ok(()) };
        if byo_machine.is_deleting() {
            let overdue = self.0.borrow_mut().rng.u8(..8) == 0;
            return claim::delete_machine(self, &mut byo_machine, Timestamp::UNIX_EPOCH, |_| overdue).await.map(drop);
        }
        let Some(machine) = self.0.borrow().etcd.machines.get(name).cloned() else { return Ok(()) };
        let owners = Owners { machine, cluster: self.0.borrow().cluster.clone(), ..Owners::default() };
        let mut snapshot = Snapshot::new(byo_machine, owners, WatchFilter::default(), Timestamp::UNIX_EPOCH);
        snapshot.claimed_hosts = HOSTS.iter().filter_map(|host| self.cached_host(&ObjectKey::new("", host))).collect();
        provision::run(self, &mut snapshot).await.map(drop)
    }

    pub async fn reconcile_host(&self, name: &'static str) -> Result<()> {
        let host = self.0.borrow_mut().stale(|etcd| &etcd.hosts, name).unwrap();
        claim::remove_released_claim(self, &host).await.map(drop)
    }
}

impl Environment for Simulation {
    type ApiServer = Self;

    fn api_server(&self) -> &Self {
        self
    }

    fn cached_host(&self, key: &ObjectKey) -> Option<ByoHost> {
        self.0.borrow_mut().stale(|etcd| &etcd.hosts, &key.name)
    }

    fn connectivity(&self, _: &ObjectKey) -> Connectivity {
        Connectivity::Online
    }

    async fn list_claimed_hosts(&self) -> Result<Vec<ByoHost>> {
        self.request(|world| Ok(HOSTS.map(|name| world.host(name)).into())).await
    }

    fn random_id(&self) -> String {
        format!("{:016x}", self.0.borrow_mut().rng.u64(..))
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

    async fn create_installer_config(&self, _: &Snapshot, _: &Reference) -> Result<(), NoSecret> {
        panic!("no machine has an installerRef");
    }

    async fn installation_secret(&self, _: &Snapshot) -> Result<Reference, NoSecret> {
        panic!("every agent skips the installation");
    }

    fn find_nodes(&self, host: &ByoHost) -> NodeLookup {
        NodeLookup::Found {
            nodes: self.0.borrow().nodes.get(host.name()).cloned().into_iter().collect(),
            misidentified: None,
        }
    }

    fn change_node(&self, node: &Node, change: NodeChange) -> Option<ConditionUpdate> {
        let world = &mut *self.0.borrow_mut();
        // Both requests have the Node's version as their precondition.
        let current = world.nodes.get_mut(&node.name).filter(|current| current.version() == node.version())?;
        match change {
            NodeChange::Link { provider_id, .. } => current.provider_id = provider_id,
            NodeChange::Delete if world.agents[&*node.name].node_of.is_some() => {
                world.violation = Some(format!("Node {} was deleted while its host was a node", node.name));
            }
            NodeChange::Delete => drop(world.nodes.remove(&node.name)),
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
        self.request(|world| Ok(latest(&world.etcd.hosts, name))).await
    }

    async fn byo_machine(&self, name: &str) -> Result<Option<ByoMachine>> {
        self.request(|world| Ok(latest(&world.etcd.byo_machines, name))).await
    }

    async fn machine(&self, name: &str) -> Result<Option<Machine>> {
        self.request(|world| Ok(world.etcd.machines.get(name).cloned())).await
    }

    async fn cluster(&self, _: &str) -> Result<Option<Cluster>> {
        Ok(Some(Cluster::default()))
    }

    async fn namespace_is_terminating(&self) -> Result<bool> {
        Ok(false)
    }

    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> Result<ByoHost> {
        self.request(|world| {
            unchanged(latest(&world.etcd.hosts, old.name()), old).map(|()| world.put_host(new.clone()))
        })
        .await
    }

    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> Result<ByoMachine> {
        if old == new {
            return Ok(old.clone());
        }
        let current = |world: &World| latest(&world.etcd.byo_machines, old.name());
        self.request(|world| unchanged(current(world), old).map(|()| world.put_byo_machine(new.clone()))).await
    }

    async fn fence(&self, host: &str) -> Result<Option<ByoHost>> {
        self.request(|world| {
            Ok(latest(&world.etcd.hosts, host)
                .map(|host| if world.omission == Some(Omission::Fence) { host } else { world.put_host(host) }))
        })
        .await
    }
}
