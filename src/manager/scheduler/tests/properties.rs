//! The scheduling queue under random histories, against a scheduler that looks at every host and every machine.

use std::{collections::BTreeMap, time::Instant};

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{api::tests::properties::seeded, manager::scheduler::score::is_worth_waiting_for};

#[derive(Clone, Debug)]
enum Event {
    Host(Candidate),
    HostGone(String),
    Leaving(String),
    Schedule(Priority, Box<HostRequest>),
    Remove(String),
    Claim(String),
    Flush,
}

fn one_of<T: Clone + std::fmt::Debug + 'static>(choices: &[T]) -> impl Strategy<Value = T> + use<T> {
    prop::sample::select(choices.to_vec())
}

/// With `preferences`, there is reuse and spreading too.
fn events(preferences: bool) -> impl Strategy<Value = Vec<Event>> {
    let (host_name, machine_name) = (|| "h[0-5]", || "m[0-7]");
    let states = [None, None, Some(FilterReason::Claimed), Some(FilterReason::Releasing)];
    let labels = (one_of(&["a", "b"]), one_of(&["x", "y"]), one_of(&["g", "other"]));
    let host = (host_name(), labels, [1..4u64, 1..4], one_of(&states), prop::bool::weighted(0.8), any::<bool>());
    let host =
        host.prop_map(move |(name, (pool, failure_domain, group), [cpu, memory], excluded, online, to_be_kept)| {
            let host = labelled(&name, &[("pool", pool), (names::ZONE, failure_domain), (GROUP, group)]);
            let to_be_kept = to_be_kept && preferences;
            Event::Host(Candidate { capacity: [cpu, memory, 1], excluded, online, to_be_kept, ..host })
        });
    let selectors = [
        json!({}),
        json!({"matchLabels": {"pool": "a"}}),
        json!({"matchLabels": {"pool": "none"}}),
        json!({"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["a"]}]}),
    ];
    let reuse = one_of(if preferences { &[None, Some("Prefer"), Some("Wait")] } else { &[None] });
    let requirements = (one_of(&selectors), [0..3, 0..3], reuse).prop_map(|(selector, [cpu, memory], reuse)| {
        json!({"selector": selector, "minResources": {"cpu": cpu, "memory": memory}, "hostReuse": reuse})
    });
    let schedule = (machine_name(), requirements, one_of(&["", "x"]), any::<[bool; 3]>(), 0..4i64);
    let schedule =
        schedule.prop_map(move |(name, requirements, failure_domain, [worker, advisory, may_wait], created)| {
            let mut request = request(requirements, json!({"spec": {"failureDomain": failure_domain}}));
            (request.failure_domain.advisory, request.may_wait) = (advisory && preferences, may_wait);
            Event::Schedule(priority(&name, worker, created), Box::new(request))
        });
    // Most machines come from one template.
    let usual = machine_name().prop_map(|name| {
        let requirements = json!({"minResources": {"memory": 2}});
        Event::Schedule(priority(&name, true, 0), Box::new(request(requirements, json!({}))))
    });
    let event = prop_oneof![
        6 => host,
        4 => schedule,
        3 => usual,
        1 => host_name().prop_map(Event::HostGone),
        1 => host_name().prop_map(Event::Leaving),
        1 => machine_name().prop_map(Event::Remove),
        2 => machine_name().prop_map(Event::Claim),
        1 => Just(Event::Flush),
    ];
    prop::collection::vec(event, 0..60)
}

#[derive(Default)]
struct World {
    queue: SchedulingQueue,
    machines: BTreeMap<Arc<str>, (Priority, HostRequest)>,
}

/// Each machine's host, and whether it may take it now.
type Reservations = BTreeMap<Arc<str>, (Arc<str>, bool)>;

impl World {
    fn reservations(&mut self) -> Reservations {
        let reserve =
            |(priority, request): &(Priority, HostRequest)| match self.queue.schedule(priority.clone(), request) {
                ScheduleResult::Reserved(host) => Some((priority.machine.clone(), (host, true))),
                ScheduleResult::AwaitHost { host, .. } => Some((priority.machine.clone(), (host, false))),
                ScheduleResult::Unschedulable { .. } => None,
            };
        self.machines.values().filter_map(reserve).collect()
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Host(host) => put(&mut self.queue, host),
            Event::HostGone(host) => self.queue.host_changed(&host, None, None, Instant::now()),
            Event::Leaving(host) => self.queue.set_leaving(&host),
            Event::Schedule(priority, request) => {
                self.queue.schedule(priority.clone(), &request);
                self.machines.insert(priority.machine.clone(), (priority, *request));
            }
            Event::Remove(machine) => {
                self.queue.remove(&machine);
                self.machines.remove(&*machine);
            }
            Event::Claim(machine) => {
                let Some((host, true)) = self.reservations().remove(&*machine) else { return };
                let claimed = Candidate { excluded: Some(FilterReason::Claimed), ..self.unreserved(&host) };
                self.queue.host_changed(&host, Some(claimed), Some(&machine), Instant::now());
                self.machines.remove(&*machine);
            }
            Event::Flush => _ = self.queue.flush(Instant::now() + KEPT_FOR),
        }
    }

    fn unreserved(&self, host: &str) -> Candidate {
        Candidate { reserved: false, ..self.queue.hosts().get(host).unwrap().clone() }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_host_is_reserved_twice_or_idles_while_a_machine_could_use_it(events in events(true)) {
        let mut world = World::default();
        for event in events {
            let before = world.reservations();
            let asking = if let Event::Schedule(priority, _) = &event { Some(priority.machine.clone()) } else { None };
            world.queue.to_enqueue.clear();
            world.apply(event);
            let after = world.reservations();

            let mut reserved_hosts: Vec<_> = after.values().map(|(host, _)| host).collect();
            reserved_hosts.sort();
            let reserved: Vec<_> = world.queue.hosts().iter().filter(|it| it.reserved).map(|it| &it.name).collect();
            prop_assert_eq!(reserved_hosts, reserved);
            for (machine, (_, request)) in &world.machines {
                match after.get(machine) {
                    Some((host, true)) => prop_assert!(world.unreserved(host).fits(request)),
                    Some((host, false)) => prop_assert!(is_worth_waiting_for(&world.unreserved(host), request)),
                    None => prop_assert!(!world.queue.hosts().iter().any(|host| host.fits(request))),
                }
                let has_news = before.get(machine) != after.get(machine) && asking.as_ref() != Some(machine);
                prop_assert!(!has_news || world.queue.to_enqueue.contains(machine), "{} is not enqueued", machine);
            }
        }
    }

    #[test]
    fn a_new_host_goes_to_the_first_in_the_queue_that_it_fits_and_enqueues_no_other(events in events(false), cpu in 1..4u64) {
        let mut world = World::default();
        events.into_iter().for_each(|event| world.apply(event));
        let reservations = world.reservations();
        let host = Candidate { capacity: [cpu, 3, 1], ..labelled("new", &[("pool", "a"), (names::ZONE, "x")]) };
        let able = world.machines.values().filter(|(priority, it)| !reservations.contains_key(&priority.machine) && host.fits(it));
        let first = able.map(|(priority, _)| (priority.worker, priority.created, priority.machine.clone())).min().map(|it| it.2);

        world.queue.to_enqueue.clear();
        put(&mut world.queue, host);
        prop_assert_eq!(&world.queue.to_enqueue, &Vec::from_iter(first.clone()));
        prop_assert_eq!(world.reservations().into_iter().find(|(_, (host, _))| &**host == "new").map(|it| it.0), first);
    }

    #[test]
    fn a_new_machine_gets_the_smallest_host_that_fits_whatever_came_before(events in events(false)) {
        let mut world = World::default();
        for event in events {
            if let Event::Schedule(priority, request) = &event && !world.machines.contains_key(&priority.machine) {
                let fitting = world.queue.hosts().iter().filter(|host| host.fits(request));
                let smallest = fitting.min_by_key(|host| (host.capacity, &host.name)).map(|host| host.name.clone());
                let taken = match world.queue.schedule(priority.clone(), request) {
                    ScheduleResult::Reserved(host) => Some(host),
                    _ => None,
                };
                prop_assert_eq!(taken, smallest);
            }
            world.apply(event);
        }
    }
}
