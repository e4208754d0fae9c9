//! The manager's provisioning and claim protocol, and the agent's `plan::next`, under random interleavings: several
//! managers at once, stale caches, requests that arrive late, responses that are lost, crashes between any two
//! requests, and an operator's accidents.

mod agent;
mod manager;
mod world;

use std::{
    cell::RefCell,
    pin::Pin,
    task::{Context, Waker},
};

use serde_json::{from_value, json};

use self::{
    agent::Agent,
    manager::Simulation,
    world::{HOSTS, MACHINES, World, latest},
};
use crate::{api::Object, manager::runtime::Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Accident {
    ReplacedByoMachine,
    RestoredEtcd,
    RestoredStateDirectory,
}

/// A safeguard that is left out, to show that the simulation would find its fault.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Omission {
    Fence,
    /// `spec.claim.oldNode`, which v0.6.0's agent does not answer.
    Confirmation,
    Marker,
}

type Reconcile<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

fn advance(reconcile: &mut Reconcile) -> bool {
    reconcile.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

/// Returns the number of claims that landed, or the promise that was broken.
fn run(seed: u64, accident: Option<Accident>, omission: Option<Omission>) -> Result<usize, String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let status =
        json!({"infrastructureReady": true, "conditions": [{"type": "ControlPlaneInitialized", "status": "True"}]});
    let cluster = from_value(json!({"status": status})).unwrap();
    let mut world = World { rng: rng.fork(), accident, omission, cluster, ..World::default() };
    for (name, machine) in HOSTS.into_iter().zip(MACHINES) {
        let host =
            from_value(json!({"metadata": {"name": name}, "spec": {"identity": {"keyFingerprint": "f"}}})).unwrap();
        world.etcd.hosts.insert(name, Vec::new());
        world.etcd.byo_machines.insert(machine, vec![None]);
        world.agents.insert(name, Agent::default());
        world.put_host(host);
        world.agent_reports(name);
    }
    let simulation = Simulation(RefCell::new(world));
    let check = || {
        let mut world = simulation.0.borrow_mut();
        if world.is_consistent() {
            world.check_claims();
        }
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
            38..40 => simulation.0.borrow_mut().cordon(host, rng.u8(..3) == 0),
            40 if !reconciles.is_empty() => drop(reconciles.swap_remove(rng.usize(..reconciles.len()))),
            41..46 => match accident {
                Some(Accident::ReplacedByoMachine) if rng.u8(..4) == 0 => {
                    simulation.0.borrow_mut().replace_byo_machine(machine)
                }
                Some(Accident::RestoredEtcd) if rng.u8(..8) == 0 => {
                    reconciles.clear();
                    simulation.0.borrow_mut().back_up_or_restore_etcd();
                }
                Some(Accident::RestoredStateDirectory) => simulation.0.borrow_mut().back_up_or_restore_journal(host),
                _ => {}
            },
            _ => reconciles.retain_mut(|(reconcile, pace)| rng.u8(..*pace * 2) != 0 || !advance(reconcile)),
        }
        check()?;
    }

    // Once the faults end, every machine must become a node on a host of its own.
    simulation.0.borrow_mut().calm = true;
    HOSTS.iter().for_each(|host| simulation.0.borrow_mut().cordon(host, false));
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
    // An etcd restore may leave machines whose nodes are gone and hosts whose machines are, for a person to clear up.
    let must_be_nodes = MACHINES.into_iter().filter(|_| accident != Some(Accident::RestoredEtcd));
    for byo_machine in must_be_nodes.map(|name| latest(&world.etcd.byo_machines, name).unwrap()) {
        let host = byo_machine.spec.pick.as_ref().and_then(|pick| latest(&world.etcd.hosts, &pick.host));
        let node_of = host.and_then(|host| Some((world.agents[host.name()].node_of.clone()?, host)));
        let has_node = node_of.is_some_and(|(marker, host)| byo_machine.picked(host.name(), &marker.holder));
        if !has_node || byo_machine.provider_id().is_none() {
            return Err(format!("seed {seed}: {} ended with no node", byo_machine.name()));
        }
    }
    let claims =
        world.etcd.hosts.values().flatten().filter_map(|host| Some(&host.as_ref()?.spec.claim.as_ref()?.holder.id));
    Ok(claims.collect::<std::collections::BTreeSet<_>>().len())
}

const SEEDS: u64 = 250;

#[test]
fn one_host_one_machine_whatever_the_interleaving() {
    // Each third run has v0.6.0's agents.
    let omission = |seed| Some(Omission::Confirmation).filter(|_| seed % 3 == 0);
    for accident in [None, Some(Accident::ReplacedByoMachine)] {
        let claims: usize = (0..SEEDS).map(|seed| run(seed, accident, omission(seed)).unwrap()).sum();
        assert!(claims as u64 > 3 * SEEDS, "only {claims} claims landed: hosts hardly changed hands");
    }
}

#[test]
fn no_restore_costs_a_node() {
    for accident in [Accident::RestoredEtcd, Accident::RestoredStateDirectory] {
        (0..SEEDS).for_each(|seed| assert_eq!(run(seed, Some(accident), None).err(), None, "{accident:?}"));
    }
}

#[test]
fn the_simulation_finds_the_fault_that_each_safeguard_prevents() {
    for (accident, omission, expected) in [
        (None, Omission::Fence, "no machine picks"),
        (Some(Accident::RestoredEtcd), Omission::Confirmation, "was deleted while its host was a node"),
        (Some(Accident::RestoredStateDirectory), Omission::Marker, "reset a node that nobody had released"),
    ] {
        let violation = (0..SEEDS).find_map(|seed| run(seed, accident, Some(omission)).err());
        assert!(violation.as_ref().is_some_and(|it| it.contains(expected)), "without {omission:?}: {violation:?}");
    }
}
