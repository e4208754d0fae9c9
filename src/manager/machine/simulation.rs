//! The claim protocol's own code under random interleavings: several managers at once, stale caches, requests that
//! land late, replies that are lost, and crashes between any two requests.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::Status;

use super::{claim, release, server::Server};
use crate::api::{
    Object,
    core::{Cluster, Machine},
    host::{AgentState, ByoHost, Carried, Claim, Holder, Stage},
    machine::ByoMachine,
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
    disk: AgentState,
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
    violation: Option<String>,
}

fn latest<K: Clone>(history: &History<K>, name: &str) -> Option<K> {
    history.get(name)?.last()?.clone()
}

fn failure(code: u16) -> kube::Error {
    kube::Error::Api(Status::failure("simulated", "").with_code(code).boxed())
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

    fn put_byo_machine(&mut self, byo: ByoMachine) -> ByoMachine {
        let byo = self.stamp(byo);
        let gone = byo.is_deleting() && byo.metadata.finalizers.iter().flatten().count() == 0;
        self.byo_machines.get_mut(byo.name()).unwrap().push((!gone).then(|| byo.clone()));
        byo
    }

    /// What Cluster API does next for a machine: makes it, deletes it, or finishes deleting it.
    fn cluster_api_acts(&mut self, name: &'static str, may_delete: bool) {
        match (self.machines.get(name).map(Object::is_deleting), latest(&self.byo_machines, name)) {
            (None, _) => {
                let mut machine = Machine::default();
                machine.spec.infrastructure_ref.name = name.into();
                self.machines.insert(name, machine);
                let mut byo = ByoMachine::default();
                byo.metadata.name = Some(name.into());
                self.put_byo_machine(byo);
            }
            (Some(false), Some(mut byo)) if may_delete => {
                self.machines.get_mut(name).unwrap().metadata.deletion_timestamp = DELETED;
                byo.metadata.deletion_timestamp = DELETED;
                self.put_byo_machine(byo);
            }
            (Some(true), None) => drop(self.machines.remove(name)),
            _ => {}
        }
    }

    /// The agent acts on the next version that its watch shows, which may be long outdated.
    fn agent_acts(&mut self, name: &str) {
        let (versions, agent) = (&self.hosts[name], self.agents.get_mut(name).unwrap());
        agent.seen = if self.calm { versions.len() - 1 } else { self.rng.usize(agent.seen..versions.len()) };
        let Some(claim) = versions[agent.seen].as_ref().and_then(|host| host.spec.claim.clone()) else { return };
        match (&agent.disk.carries, claim.release) {
            (Some(carried), _) if carried.holder.id != claim.holder.id => {
                self.violation = Some(format!("{name} was claimed while it carried another claim"));
            }
            (_, Some(_)) => (agent.disk.carries, agent.disk.released) = (None, claim.holder.id),
            (None, None) if agent.disk.released != claim.holder.id => {
                agent.disk.carries = Some(Carried {
                    resets: 0,
                    holder: claim.holder,
                    stage: Stage::Bootstrapping,
                    step: String::new(),
                    failure: None,
                });
            }
            _ => {}
        }
    }

    fn agent_reports(&mut self, name: &str) {
        let (mut host, disk) = (latest(&self.hosts, name).unwrap(), Some(self.agents[name].disk.clone()));
        if std::mem::replace(&mut host.status.report.agent, disk) != host.status.report.agent {
            self.put_host(host);
        }
    }

    /// A machine has one pick, so if each live claim is its machine's pick, no machine has two hosts.
    fn check(&mut self) {
        for host in HOSTS.map(|name| latest(&self.hosts, name).unwrap()) {
            let Some(claim) = &host.spec.claim else {
                if self.agents[host.name()].disk.carries.is_some() {
                    self.violation = Some(format!("{} is offered while it carries a claim", host.name()));
                }
                continue;
            };
            let holder =
                latest(&self.byo_machines, &claim.holder.byo_machine).filter(|byo| byo.claim_on(&host).is_some());
            match (holder, &claim.release) {
                (None, None) => self.violation = Some(format!("{} has a claim that no machine picks", host.name())),
                (Some(byo), Some(_)) if !byo.is_deleting() => {
                    self.violation = Some(format!("{} is released under a live machine", host.name()))
                }
                _ => {}
            }
        }
    }
}

struct Sim(RefCell<World>);

/// Lets the others run.
async fn travel() {
    let mut arrived = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut arrived, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

impl Sim {
    async fn request<T>(&self, effect: impl FnOnce(&mut World) -> kube::Result<T>) -> kube::Result<T> {
        travel().await;
        let (answer, lost) = {
            let world = &mut *self.0.borrow_mut();
            (effect(world), !world.calm && world.rng.u8(..10) == 0)
        };
        travel().await;
        if lost { Err(failure(504)) } else { answer }
    }

    async fn machine_pass(&self, name: &'static str) -> kube::Result<()> {
        let Some(mut byo) = self.0.borrow_mut().stale(|world| &world.byo_machines, name) else { return Ok(()) };
        let cached = |host: &str| self.0.borrow_mut().stale(|world| &world.hosts, host);
        let fits = |host: &ByoHost| host.spec.claim.is_none() && host.carried().is_none() && !host.spec.unschedulable;
        let id = format!("claim{}", self.0.borrow_mut().rng.u64(..));
        let holder = Holder { id, byo_machine: name.into(), machine: name.into(), cluster: "c".into() };
        let terms = Claim { holder, ..Claim::default() };
        if byo.is_deleting() {
            let overdue = self.0.borrow_mut().rng.u8(..8) == 0;
            release::delete(self, &mut byo, Timestamp::UNIX_EPOCH, |_| overdue).await?;
        } else if let Some(pick) = byo.spec.pick.clone() {
            claim::settle(self, &mut byo, cached(&pick.host), terms, fits).await?;
        } else if let Some(host) = HOSTS.into_iter().filter_map(cached).find(fits) {
            claim::take(self, &mut byo, &host, terms, None).await?;
        }
        Ok(())
    }

    async fn host_pass(&self, name: &'static str) -> kube::Result<()> {
        let host = self.0.borrow_mut().stale(|world| &world.hosts, name).unwrap();
        release::end_claim(self, &host).await.map(drop)
    }
}

fn unchanged<K: Object>(current: Option<K>, old: &K) -> kube::Result<()> {
    match current {
        None => Err(failure(404)),
        Some(current) if current.meta().resource_version != old.meta().resource_version => Err(failure(409)),
        Some(_) => Ok(()),
    }
}

impl Server for Sim {
    async fn host(&self, name: &str) -> kube::Result<Option<ByoHost>> {
        self.request(|world| Ok(latest(&world.hosts, name))).await
    }

    async fn byo_machine(&self, name: &str) -> kube::Result<Option<ByoMachine>> {
        self.request(|world| Ok(latest(&world.byo_machines, name))).await
    }

    async fn machine(&self, name: &str) -> kube::Result<Option<Machine>> {
        self.request(|world| Ok(world.machines.get(name).cloned())).await
    }

    async fn cluster(&self, _: &str) -> kube::Result<Option<Cluster>> {
        Ok(Some(Cluster::default()))
    }

    async fn namespace_is_going(&self) -> kube::Result<bool> {
        Ok(false)
    }

    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> kube::Result<ByoHost> {
        self.request(|world| unchanged(latest(&world.hosts, old.name()), old).map(|()| world.put_host(new.clone())))
            .await
    }

    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> kube::Result<ByoMachine> {
        if old == new {
            return Ok(old.clone());
        }
        let current = |world: &World| latest(&world.byo_machines, old.name());
        self.request(|world| unchanged(current(world), old).map(|()| world.put_byo_machine(new.clone()))).await
    }

    async fn fence(&self, host: &str) -> kube::Result<Option<ByoHost>> {
        self.request(|world| {
            Ok(latest(&world.hosts, host).map(|host| if world.without_fence { host } else { world.put_host(host) }))
        })
        .await
    }
}

type Pass<'a> = Pin<Box<dyn Future<Output = kube::Result<()>> + 'a>>;

fn advance(pass: &mut Pass) -> bool {
    pass.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn cordon(world: &mut World, name: &str, cordoned: bool) {
    let mut host = latest(&world.hosts, name).unwrap();
    host.spec.unschedulable = cordoned;
    world.put_host(host);
}

/// Returns the number of claims that landed, or the promise that was broken.
fn run(seed: u64, without_fence: bool) -> Result<usize, String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut world = World { rng: rng.fork(), without_fence, ..World::default() };
    for (name, machine) in HOSTS.into_iter().zip(MACHINES) {
        let mut host = ByoHost::default();
        host.metadata.name = Some(name.into());
        world.hosts.insert(name, Vec::new());
        world.byo_machines.insert(machine, vec![None]);
        world.agents.insert(name, Agent::default());
        world.put_host(host);
    }
    let sim = Sim(RefCell::new(world));
    let verdict = || {
        let mut world = sim.0.borrow_mut();
        world.check();
        world.violation.take().map_or(Ok(()), |violation| Err(format!("seed {seed}: {violation}")))
    };

    // Each pass has its own pace, so that some requests land long after they were decided on.
    let mut passes: Vec<(Pass, u8)> = Vec::new();
    for _ in 0..1000 {
        let (host, machine, pace) = (HOSTS[rng.usize(..3)], MACHINES[rng.usize(..3)], [1, 1, 2, 12][rng.usize(..4)]);
        match rng.u8(..100) {
            0..14 => passes.push((Box::pin(sim.machine_pass(machine)), pace)),
            14..20 => passes.push((Box::pin(sim.host_pass(host)), pace)),
            20..26 => sim.0.borrow_mut().cluster_api_acts(machine, rng.u8(..3) == 0),
            26..32 => sim.0.borrow_mut().agent_acts(host),
            32..38 => sim.0.borrow_mut().agent_reports(host),
            38..40 => cordon(&mut sim.0.borrow_mut(), host, rng.u8(..3) == 0),
            40 if !passes.is_empty() => drop(passes.swap_remove(rng.usize(..passes.len()))),
            _ => passes.retain_mut(|(pass, pace)| rng.u8(..*pace * 2) != 0 || !advance(pass)),
        }
        verdict()?;
    }

    // Once the faults end, every machine must get a host of its own.
    sim.0.borrow_mut().calm = true;
    HOSTS.iter().for_each(|host| cordon(&mut sim.0.borrow_mut(), host, false));
    for (host, machine) in HOSTS.into_iter().zip(MACHINES).cycle().take(30) {
        sim.0.borrow_mut().cluster_api_acts(machine, false);
        sim.0.borrow_mut().agent_acts(host);
        sim.0.borrow_mut().agent_reports(host);
        passes.extend([(Box::pin(sim.machine_pass(machine)) as Pass, 1), (Box::pin(sim.host_pass(host)), 1)]);
        for (mut pass, _) in passes.drain(..) {
            while !advance(&mut pass) {
                verdict()?;
            }
        }
    }
    let world = sim.0.borrow();
    for byo in MACHINES.map(|name| latest(&world.byo_machines, name).unwrap()) {
        let host = byo.spec.pick.as_ref().and_then(|pick| latest(&world.hosts, &pick.host));
        if !host.is_some_and(|host| byo.claim_on(&host).is_some() && claim::carries(&host, &byo)) {
            return Err(format!("seed {seed}: {} ended with no host", byo.name()));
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
