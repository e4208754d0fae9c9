//! Gauges of hosts and machines, as their statuses show them. Each watch event adjusts them, so a scrape costs the
//! same for any size of fleet.

use std::collections::BTreeMap;

use jiff::Timestamp;
use parking_lot::Mutex;
use strum::VariantArray;

use crate::{
    api::{
        condition::{Condition, Conditions, ETCD_SNAPSHOT_SUCCEEDED, ONLINE, PAUSED, READY},
        host::{ByoHost, Phase},
        machine::ByoMachine,
        maintenance::{ByoMaintenance, MaintenancePhase},
        reason::Reason,
        upgrade::UpgradePhase,
    },
    daemon::Labels,
};

#[derive(Default)]
pub struct FleetMetrics(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// By phase, by whether offline, and by whether cordoned.
    hosts: BTreeMap<(Phase, bool, bool), i64>,
    reboots_required: i64,
    failing_snapshots: i64,
    /// How many hosts' node certificates expire in each second.
    certificates: BTreeMap<i64, i64>,
    maintenances: BTreeMap<MaintenancePhase, i64>,
    machines: i64,
    upgrades: BTreeMap<UpgradePhase, i64>,
    /// For each reason, how many machines have not been Ready since each second.
    waiting: BTreeMap<&'static str, BTreeMap<i64, i64>>,
}

/// The old and the new state of an object, each with what it adds to a count.
fn weighed<K>(change: [Option<&K>; 2]) -> impl Iterator<Item = (&K, i64)> {
    change.into_iter().zip([-1, 1]).filter_map(|(object, weight)| Some((object?, weight)))
}

/// Keeps no second whose count is zero, so that the first key is the earliest time.
fn add(by_second: &mut BTreeMap<i64, i64>, second: i64, weight: i64) {
    let count = by_second.entry(second).or_default();
    *count += weight;
    if *count == 0 {
        by_second.remove(&second);
    }
}

fn by_phase<P: VariantArray + Copy + Ord + Into<&'static str>>(counts: &BTreeMap<P, i64>) -> Vec<(Labels, i64)> {
    P::VARIANTS.iter().map(|&phase| (vec![("phase", phase.into())], counts.get(&phase).copied().unwrap_or(0))).collect()
}

/// Why a machine is not Ready, and since when.
fn wait_of(machine: &ByoMachine) -> Option<(Reason, i64)> {
    let ready = machine.condition(READY).filter(|ready| !ready.is_true())?;
    // A paused machine keeps its last reason, about which nothing is being done.
    let paused = machine.condition(PAUSED).is_some_and(Condition::is_true);
    let reason = if paused { Reason::Paused } else { Reason::reported(&ready.reason) };
    Some((reason, ready.last_transition_time.0.as_second()))
}

impl FleetMetrics {
    pub fn host_changed(&self, old_and_new: [Option<&ByoHost>; 2]) {
        let counts = &mut *self.0.lock();
        for (host, weight) in weighed(old_and_new) {
            // The host controller has yet to write the first status.
            let phase = host.status.phase.unwrap_or(Phase::Pending);
            let offline = host.condition(ONLINE).is_some_and(Condition::is_false);
            *counts.hosts.entry((phase, offline, host.spec.unschedulable)).or_default() += weight;
            let is_failing = host.condition(ETCD_SNAPSHOT_SUCCEEDED).is_some_and(Condition::is_false);
            counts.failing_snapshots += weight * i64::from(is_failing);
            counts.reboots_required += weight * i64::from(!host.status.report.boot.reboot_required.is_empty());
            if let Some(expiry) = host.status.report.node_certificates_expire_at {
                add(&mut counts.certificates, expiry.as_second(), weight);
            }
        }
    }

    pub fn maintenance_changed(&self, old_and_new: [Option<&ByoMaintenance>; 2]) {
        let maintenances = &mut self.0.lock().maintenances;
        for (job, weight) in weighed(old_and_new) {
            *maintenances.entry(job.status.phase.unwrap_or(MaintenancePhase::Waiting)).or_default() += weight;
        }
    }

    pub fn machine_changed(&self, old_and_new: [Option<&ByoMachine>; 2]) {
        let counts = &mut *self.0.lock();
        for (machine, weight) in weighed(old_and_new) {
            counts.machines += weight;
            if let Some(phase) = machine.upgrade_phase() {
                *counts.upgrades.entry(phase).or_default() += weight;
            }
            let Some((reason, since)) = wait_of(machine) else { continue };
            add(counts.waiting.entry(reason.as_str()).or_default(), since, weight);
        }
    }

    pub fn hosts(&self) -> Vec<(Labels, i64)> {
        let (hosts, mut series) = (self.0.lock().hosts.clone(), Vec::new());
        let label = |value| if value { "true" } else { "false" };
        for &phase in Phase::VARIANTS {
            for (offline, cordoned) in [(false, false), (false, true), (true, false), (true, true)] {
                let labels = vec![("phase", phase.into()), ("offline", label(offline)), ("cordoned", label(cordoned))];
                series.push((labels, hosts.get(&(phase, offline, cordoned)).copied().unwrap_or(0)));
            }
        }
        series
    }

    pub fn machines(&self) -> Vec<(Labels, i64)> {
        vec![(Labels::new(), self.0.lock().machines)]
    }

    pub fn upgrades(&self) -> Vec<(Labels, i64)> {
        by_phase(&self.0.lock().upgrades)
    }

    pub fn maintenances(&self) -> Vec<(Labels, i64)> {
        by_phase(&self.0.lock().maintenances)
    }

    pub fn reboots_required(&self) -> Vec<(Labels, i64)> {
        vec![(Labels::new(), self.0.lock().reboots_required)]
    }

    pub fn failing_snapshots(&self) -> Vec<(Labels, i64)> {
        vec![(Labels::new(), self.0.lock().failing_snapshots)]
    }

    pub fn first_certificate_expiry(&self) -> Vec<(Labels, i64)> {
        self.0.lock().certificates.keys().take(1).map(|second| (Labels::new(), *second)).collect()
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
    fn a_host_is_counted_once_wherever_it_goes() {
        let host = |phase: &str, online: &str, cordoned: bool| -> ByoHost {
            let status = json!({"phase": phase, "conditions": [condition(ONLINE, online, "", 0)]});
            serde_json::from_value(json!({"spec": {"unschedulable": cordoned}, "status": status})).unwrap()
        };
        let (fleet, mut old) = (FleetMetrics::default(), None);
        for (new, counted) in [
            (host("made\" up", "Unknown", false), "Pending false false 1"),
            (host("Available", "True", true), "Available false true 1"),
            (host("Provisioned", "False", false), "Provisioned true false 1"),
        ] {
            fleet.host_changed([old.as_ref(), Some(&new)]);
            assert_eq!((above_zero(fleet.hosts()), fleet.hosts().len()), (vec![counted.into()], 32));
            old = Some(new);
        }
        fleet.host_changed([old.as_ref(), None]);
        assert!(above_zero(fleet.hosts()).is_empty());
    }

    #[test]
    fn the_first_certificate_to_expire_is_that_of_a_host_that_still_has_it() {
        let [early, late] = [10, 20].map(|second| -> ByoHost {
            serde_json::from_value(json!({"status": {"nodeCertificatesExpireAt": at(second)}})).unwrap()
        });
        let fleet = FleetMetrics::default();
        for (change, expected) in [
            ([None, Some(&late)], vec![" 20"]),
            ([None, Some(&early)], vec![" 10"]),
            ([Some(&early), None], vec![" 20"]),
            ([Some(&late), None], vec![]),
        ] {
            fleet.host_changed(change);
            assert_eq!(above_zero(fleet.first_certificate_expiry()), expected);
        }
    }

    #[test]
    fn machines_wait_by_reason_and_the_oldest_sets_the_time() {
        let machine = |status: &str, reason: &str, since: i64, paused: &str| -> ByoMachine {
            let conditions = [condition(READY, status, reason, since), condition(PAUSED, paused, "", 0)];
            serde_json::from_value(json!({"spec": {}, "status": {"conditions": conditions}})).unwrap()
        };
        let waiting = |since| machine("False", "BYOHostsUnavailable", since, "False");
        let (fleet, paused) = (FleetMetrics::default(), machine("False", "BYOHostsUnavailable", 1, "True"));
        for new in [waiting(10), waiting(10), waiting(70), paused, machine("False", "made up", 200, "False")] {
            fleet.machine_changed([None, Some(&new)]);
        }
        assert_eq!(above_zero(fleet.waiting()), ["AgentFailed 1", "BYOHostsUnavailable 3", "Paused 1"]);
        fleet.machine_changed([Some(&waiting(10)), Some(&machine("True", "Provisioned", 90, "True"))]);
        assert_eq!(above_zero(fleet.longest_waits(at(100))), ["BYOHostsUnavailable 90", "Paused 99"]);
        fleet.machine_changed([Some(&waiting(10)), None]);
        assert_eq!(above_zero(fleet.longest_waits(at(100))), ["BYOHostsUnavailable 30", "Paused 99"]);
        assert_eq!(fleet.machines(), [(vec![], 4)]);
    }
}
