//! The line under random histories, against a scheduler that looks at every host and every machine.

use std::{collections::BTreeMap, time::Instant};

use proptest::prelude::*;
use serde_json::json;

use super::{
    choice::is_worth_waiting_for,
    line::KEPT_FOR,
    tests::{demand, labelled, put, turn},
    *,
};
use crate::api::properties::seeded;

#[derive(Clone, Debug)]
enum Event {
    Host(Candidate),
    HostGone(String),
    Leaving(String),
    Ask(Turn, Box<Demand>),
    Leave(String),
    Claim(String),
    Round,
}

fn one_of<T: Clone + std::fmt::Debug + 'static>(choices: &[T]) -> impl Strategy<Value = T> + use<T> {
    prop::sample::select(choices.to_vec())
}

/// With `preferences`, there is reuse and spreading too.
fn events(preferences: bool) -> impl Strategy<Value = Vec<Event>> {
    let (host_name, machine_name) = (|| "h[0-5]", || "m[0-7]");
    let states = [None, None, Some(Unfit::Claimed), Some(Unfit::Releasing)];
    let labels = (one_of(&["a", "b"]), one_of(&["x", "y"]), one_of(&["g", "other"]));
    let host = (host_name(), labels, [1..4u64, 1..4], one_of(&states), prop::bool::weighted(0.8), any::<bool>());
    let host = host.prop_map(move |(name, (pool, zone, group), [cpu, memory], excluded, online, to_be_kept)| {
        let host = labelled(&name, &[("pool", pool), (names::ZONE, zone), (GROUP, group)]);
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
    let wishes = (one_of(&selectors), [0..3, 0..3], reuse).prop_map(|(selector, [cpu, memory], reuse)| {
        json!({"selector": selector, "minResources": {"cpu": cpu, "memory": memory}, "hostReuse": reuse})
    });
    let ask = (machine_name(), wishes, one_of(&["", "x"]), any::<[bool; 3]>(), 0..4i64);
    let ask = ask.prop_map(move |(name, wishes, zone, [worker, advisory, patient], created)| {
        let mut demand = demand(wishes, json!({"spec": {"failureDomain": zone}}));
        (demand.zone.advisory, demand.patient) = (advisory && preferences, patient);
        Event::Ask(turn(&name, worker, created), Box::new(demand))
    });
    // Most machines come from one template.
    let usual = machine_name().prop_map(|name| {
        let wishes = json!({"minResources": {"memory": 2}});
        Event::Ask(turn(&name, true, 0), Box::new(demand(wishes, json!({}))))
    });
    let event = prop_oneof![
        6 => host,
        4 => ask,
        3 => usual,
        1 => host_name().prop_map(Event::HostGone),
        1 => host_name().prop_map(Event::Leaving),
        1 => machine_name().prop_map(Event::Leave),
        2 => machine_name().prop_map(Event::Claim),
        1 => Just(Event::Round),
    ];
    prop::collection::vec(event, 0..60)
}

#[derive(Default)]
struct World {
    line: Line,
    machines: BTreeMap<Arc<str>, (Turn, Demand)>,
}

/// Each machine's host, and whether it may take it now.
type Promises = BTreeMap<Arc<str>, (Arc<str>, bool)>;

impl World {
    fn promises(&mut self) -> Promises {
        let promise = |(turn, demand): &(Turn, Demand)| match self.line.ask(turn.clone(), demand) {
            Answer::Take(host) => Some((turn.machine.clone(), (host, true))),
            Answer::Await { host, .. } => Some((turn.machine.clone(), (host, false))),
            Answer::Nothing { .. } => None,
        };
        self.machines.values().filter_map(promise).collect()
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Host(host) => put(&mut self.line, host),
            Event::HostGone(host) => self.line.host_changed(&host, None, None, Instant::now()),
            Event::Leaving(host) => self.line.set_leaving(&host),
            Event::Ask(turn, demand) => {
                self.line.ask(turn.clone(), &demand);
                self.machines.insert(turn.machine.clone(), (turn, *demand));
            }
            Event::Leave(machine) => {
                self.line.leave(&machine);
                self.machines.remove(&*machine);
            }
            Event::Claim(machine) => {
                let Some((host, true)) = self.promises().remove(&*machine) else { return };
                let claimed = Candidate { excluded: Some(Unfit::Claimed), ..self.unreserved(&host) };
                self.line.host_changed(&host, Some(claimed), Some(&machine), Instant::now());
                self.machines.remove(&*machine);
            }
            Event::Round => _ = self.line.round(Instant::now() + KEPT_FOR),
        }
    }

    fn unreserved(&self, host: &str) -> Candidate {
        Candidate { reserved: false, ..self.line.hosts().get(host).unwrap().clone() }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_host_is_promised_twice_or_idles_while_a_machine_could_use_it(events in events(true)) {
        let mut world = World::default();
        for event in events {
            let before = world.promises();
            let asking = if let Event::Ask(turn, _) = &event { Some(turn.machine.clone()) } else { None };
            world.line.woken.clear();
            world.apply(event);
            let after = world.promises();

            let mut promised: Vec<_> = after.values().map(|(host, _)| host).collect();
            promised.sort();
            let reserved: Vec<_> = world.line.hosts().iter().filter(|it| it.reserved).map(|it| &it.name).collect();
            prop_assert_eq!(promised, reserved);
            for (machine, (_, demand)) in &world.machines {
                match after.get(machine) {
                    Some((host, true)) => prop_assert!(world.unreserved(host).fits(demand)),
                    Some((host, false)) => prop_assert!(is_worth_waiting_for(&world.unreserved(host), demand)),
                    None => prop_assert!(!world.line.hosts().iter().any(|host| host.fits(demand))),
                }
                let has_news = before.get(machine) != after.get(machine) && asking.as_ref() != Some(machine);
                prop_assert!(!has_news || world.line.woken.contains(machine), "{} sleeps on", machine);
            }
        }
    }

    #[test]
    fn a_new_host_goes_to_the_first_in_line_that_it_fits_and_wakes_no_other(events in events(false), cpu in 1..4u64) {
        let mut world = World::default();
        events.into_iter().for_each(|event| world.apply(event));
        let served = world.promises();
        let host = Candidate { capacity: [cpu, 3, 1], ..labelled("new", &[("pool", "a"), (names::ZONE, "x")]) };
        let able = world.machines.values().filter(|(turn, it)| !served.contains_key(&turn.machine) && host.fits(it));
        let first = able.map(|(turn, _)| (turn.worker, turn.created, turn.machine.clone())).min().map(|it| it.2);

        world.line.woken.clear();
        put(&mut world.line, host);
        prop_assert_eq!(&world.line.woken, &Vec::from_iter(first.clone()));
        prop_assert_eq!(world.promises().into_iter().find(|(_, (host, _))| &**host == "new").map(|it| it.0), first);
    }

    #[test]
    fn a_new_machine_gets_the_smallest_host_that_fits_whatever_came_before(events in events(false)) {
        let mut world = World::default();
        for event in events {
            if let Event::Ask(turn, demand) = &event && !world.machines.contains_key(&turn.machine) {
                let fitting = world.line.hosts().iter().filter(|host| host.fits(demand));
                let smallest = fitting.min_by_key(|host| (host.capacity, &host.name)).map(|host| host.name.clone());
                let taken = match world.line.ask(turn.clone(), demand) {
                    Answer::Take(host) => Some(host),
                    _ => None,
                };
                prop_assert_eq!(taken, smallest);
            }
            world.apply(event);
        }
    }
}
