//! Counts of hosts and machines, as their statuses show them. Each change of the caches adjusts them, so reading them
//! costs the same for any fleet.

use std::collections::BTreeMap;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    api::{
        condition::{self, ONLINE, PAUSED, READY},
        host::ByoHost,
        machine::ByoMachine,
        reason::Reason,
    },
    daemon::Labels,
};

const PHASES: [&str; 8] =
    ["Pending", "Available", "Provisioning", "Provisioned", "Failed", "Releasing", "Quarantined", "Orphaned"];
const FLAGS: [&str; 2] = ["false", "true"];

#[derive(Default)]
pub struct Census(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// By phase, by whether offline, and by whether cordoned.
    hosts: [[[i64; 2]; 2]; PHASES.len()],
    machines: i64,
    /// For each reason, how many machines have not been Ready since each second.
    waiting: BTreeMap<&'static str, BTreeMap<i64, i64>>,
}

/// The old and the new state of an object, each with what it adds to a count.
fn weighed<K>(change: [Option<&K>; 2]) -> impl Iterator<Item = (&K, i64)> {
    change.into_iter().zip([-1, 1]).filter_map(|(object, weight)| Some((object?, weight)))
}

/// Why a machine is not Ready, and since when.
fn wait_of(machine: &ByoMachine) -> Option<(Reason, i64)> {
    let conditions = &machine.status.conditions;
    let ready = condition::find(conditions, READY).filter(|ready| !ready.is_true())?;
    // A paused machine keeps its last reason, about which nothing is being done.
    let paused = condition::find(conditions, PAUSED).is_some_and(|paused| paused.is_true());
    let reason = if paused { Reason::Paused } else { Reason::reported(&ready.reason) };
    Some((reason, ready.last_transition_time.0.as_second()))
}

impl Census {
    pub fn host_changed(&self, old_and_new: [Option<&ByoHost>; 2]) {
        let hosts = &mut self.0.lock().hosts;
        for (host, weight) in weighed(old_and_new) {
            // A host that has no phase yet is Pending.
            let phase = PHASES.iter().position(|phase| *phase == host.status.phase).unwrap_or(0);
            let offline = condition::find(&host.status.conditions, ONLINE).is_some_and(|it| it.status == "False");
            hosts[phase][usize::from(offline)][usize::from(host.spec.unschedulable)] += weight;
        }
    }

    pub fn machine_changed(&self, old_and_new: [Option<&ByoMachine>; 2]) {
        let counts = &mut *self.0.lock();
        for (machine, weight) in weighed(old_and_new) {
            counts.machines += weight;
            let Some((reason, since)) = wait_of(machine) else { continue };
            let waiting = counts.waiting.entry(reason.as_str()).or_default();
            let count = waiting.entry(since).or_default();
            *count += weight;
            if *count == 0 {
                waiting.remove(&since);
            }
        }
    }

    pub fn hosts(&self) -> Vec<(Labels, i64)> {
        let (hosts, mut series) = (self.0.lock().hosts, Vec::new());
        for (phase, hosts) in PHASES.into_iter().zip(hosts) {
            for (offline, hosts) in FLAGS.into_iter().zip(hosts) {
                for (cordoned, count) in FLAGS.into_iter().zip(hosts) {
                    series.push((vec![("phase", phase), ("offline", offline), ("cordoned", cordoned)], count));
                }
            }
        }
        series
    }

    pub fn machines(&self) -> Vec<(Labels, i64)> {
        vec![(Labels::new(), self.0.lock().machines)]
    }

    pub fn waiting(&self) -> Vec<(Labels, i64)> {
        self.by_reason(|waiting| waiting.values().sum())
    }

    pub fn longest_waits(&self, now: Timestamp) -> Vec<(Labels, i64)> {
        self.by_reason(|waiting| waiting.keys().next().map_or(0, |since| (now.as_second() - since).max(0)))
    }

    /// A reason that has been seen stays, at zero, so that an alert on it ends at once.
    fn by_reason(&self, value: impl Fn(&BTreeMap<i64, i64>) -> i64) -> Vec<(Labels, i64)> {
        let waiting = &mut self.0.lock().waiting;
        waiting.entry(Reason::BYOHostsUnavailable.as_str()).or_default();
        waiting.iter().map(|(reason, waiting)| (vec![("reason", *reason)], value(waiting))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::host_state::Phase;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn condition(r#type: &str, status: &str, reason: &str, since: i64) -> Value {
        json!({"type": r#type, "status": status, "reason": reason, "lastTransitionTime": at(since)})
    }

    fn above_zero(series: Vec<(Labels, i64)>) -> Vec<String> {
        let values = |labels: Labels| Vec::from_iter(labels.into_iter().map(|(_, value)| value)).join(" ");
        series.into_iter().filter(|(_, n)| *n != 0).map(|(labels, n)| format!("{} {n}", values(labels))).collect()
    }

    #[test]
    fn every_phase_has_its_series() {
        use Phase::*;
        for phase in [Pending, Available, Provisioning, Provisioned, Failed, Releasing, Quarantined, Orphaned] {
            // A new phase stops this from compiling.
            let (Pending | Available | Provisioning | Provisioned | Failed | Releasing | Quarantined | Orphaned) =
                phase;
            assert_eq!(PHASES[phase as usize], phase.to_string());
        }
    }

    #[test]
    fn a_host_is_counted_once_wherever_it_goes() {
        let host = |phase: &str, online: &str, cordoned: bool| -> ByoHost {
            let status = json!({"phase": phase, "conditions": [condition(ONLINE, online, "", 0)]});
            serde_json::from_value(json!({"spec": {"unschedulable": cordoned}, "status": status})).unwrap()
        };
        let (census, mut old) = (Census::default(), None);
        for (new, counted) in [
            (host("made\" up", "Unknown", false), "Pending false false 1"),
            (host("Available", "True", true), "Available false true 1"),
            (host("Provisioned", "False", false), "Provisioned true false 1"),
        ] {
            census.host_changed([old.as_ref(), Some(&new)]);
            assert_eq!((above_zero(census.hosts()), census.hosts().len()), (vec![counted.into()], 32));
            old = Some(new);
        }
        census.host_changed([old.as_ref(), None]);
        assert!(above_zero(census.hosts()).is_empty());
    }

    #[test]
    fn machines_wait_by_reason_and_the_oldest_sets_the_time() {
        let machine = |status: &str, reason: &str, since: i64, paused: &str| -> ByoMachine {
            let conditions = [condition(READY, status, reason, since), condition(PAUSED, paused, "", 0)];
            serde_json::from_value(json!({"spec": {}, "status": {"conditions": conditions}})).unwrap()
        };
        let waiting = |since| machine("False", "BYOHostsUnavailable", since, "False");
        let (census, paused) = (Census::default(), machine("False", "BYOHostsUnavailable", 1, "True"));
        for new in [waiting(10), waiting(10), waiting(70), paused, machine("False", "made up", 200, "False")] {
            census.machine_changed([None, Some(&new)]);
        }
        assert_eq!(above_zero(census.waiting()), ["AgentFailed 1", "BYOHostsUnavailable 3", "Paused 1"]);
        census.machine_changed([Some(&waiting(10)), Some(&machine("True", "Provisioned", 90, "True"))]);
        assert_eq!(above_zero(census.longest_waits(at(100))), ["BYOHostsUnavailable 90", "Paused 99"]);
        census.machine_changed([Some(&waiting(10)), None]);
        assert_eq!(above_zero(census.longest_waits(at(100))), ["BYOHostsUnavailable 30", "Paused 99"]);
        assert_eq!(census.machines(), [(vec![], 4)]);
    }
}
