//! The controllers' metrics. They outlive a term as the leader, except for the fleet's gauges, which only a leader with
//! synced caches serves.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use super::{claim::ReleaseOutcome, fleet_metrics::FleetMetrics};
use crate::{
    api::machine::ByoMachine,
    daemon::{Labels, register_reading},
    manager::runtime::QueueMetrics,
};

pub struct Metrics {
    pub queues: QueueMetrics,
    pub durations: Arc<Durations>,
    leader: Gauge,
    fleet: Arc<Mutex<Option<Arc<FleetMetrics>>>>,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            queues: QueueMetrics::register(registry),
            durations: Arc::new(Durations::register(registry)),
            leader: Gauge::default(),
            fleet: Arc::default(),
        };
        registry.register("leader", "Whether this replica leads", metrics.leader.clone());
        let mut count = |name, help, read: fn(&FleetMetrics) -> Vec<(Labels, i64)>| {
            let fleet = metrics.fleet.clone();
            register_reading(registry, name, help, move || fleet.lock().as_deref().map(read).unwrap_or_default());
        };
        count("hosts", "ByoHosts, by phase and by whether they are offline or cordoned.", FleetMetrics::hosts);
        count("hosts_reboot_required", "ByoHosts that need a reboot.", FleetMetrics::reboots_required);
        count(
            "hosts_etcd_snapshot_failing",
            "ByoHosts whose last scheduled snapshot failed.",
            FleetMetrics::failing_snapshots,
        );
        count(
            "node_certificate_expiry_timestamp_seconds",
            "When the first certificate of any control plane expires.",
            FleetMetrics::first_certificate_expiry,
        );
        count("maintenances", "ByoMaintenances, by phase.", FleetMetrics::maintenances);
        count("machines", "ByoMachines.", FleetMetrics::machines);
        count("machines_upgrading", "ByoMachines, by the phase of their upgrade in place.", FleetMetrics::upgrades);
        count("machines_waiting", "ByoMachines that are not Ready, by reason.", FleetMetrics::waiting);
        count("machines_longest_wait_seconds", "How long the oldest of those has not been Ready.", |fleet| {
            fleet.longest_waits(Timestamp::now())
        });
        metrics
    }

    /// Sets `byoh_leader` until the result is dropped.
    pub fn lead(&self) -> Leading<'_> {
        self.leader.set(1);
        Leading(self)
    }
}

pub struct Leading<'a>(&'a Metrics);

impl Leading<'_> {
    /// Call it once the caches have synced.
    pub fn publish(&self, fleet: Arc<FleetMetrics>) {
        *self.0.fleet.lock() = Some(fleet);
    }
}

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        *self.0.fleet.lock() = None;
        self.0.leader.set(0);
    }
}

/// How long machines take. Each time starts at a timestamp of the ByoMachine, so a change of leader loses none.
pub struct Durations {
    claim: Histogram,
    provision: Histogram,
    release: Family<[(&'static str, &'static str); 1], Histogram>,
}

/// The API server's timestamps are whole seconds, so no finer bucket would mean anything.
fn histogram() -> Histogram {
    Histogram::new([1, 2, 5, 10, 20, 30, 60, 120, 180, 300, 600, 1200, 1800, 3600].map(f64::from))
}

fn result(outcome: &ReleaseOutcome) -> Option<[(&'static str, &'static str); 1]> {
    let result = match outcome {
        ReleaseOutcome::NoHost => return None,
        ReleaseOutcome::Clean => "clean",
        ReleaseOutcome::Quarantined => "quarantined",
        ReleaseOutcome::Orphaned => "orphaned",
    };
    Some([("result", result)])
}

fn observe(histogram: &Histogram, start: &Option<Time>, now: Timestamp) {
    if let Some(Time(start)) = start {
        // The API server's clock may be ahead of ours.
        histogram.observe(now.duration_since(*start).as_secs_f64().max(0.0));
    }
}

impl Durations {
    fn register(registry: &mut Registry) -> Self {
        let (claim, provision) = (histogram(), histogram());
        let release: Family<_, Histogram> = Family::new_with_constructor(histogram);
        // A series that first appears at one would show no increase.
        for labels in
            [ReleaseOutcome::Clean, ReleaseOutcome::Quarantined, ReleaseOutcome::Orphaned].iter().filter_map(result)
        {
            release.get_or_create_owned(&labels);
        }
        let machine = registry.sub_registry_with_prefix("machine");
        machine.register("claim_duration_seconds", "From a ByoMachine's creation to its claim", claim.clone());
        machine.register("provision_duration_seconds", "From a ByoMachine's creation to its Node", provision.clone());
        machine.register("release_duration_seconds", "From a ByoMachine's deletion to its end", release.clone());
        Self { claim, provision, release }
    }

    pub fn claimed(&self, machine: &ByoMachine, now: Timestamp) {
        observe(&self.claim, &machine.metadata.creation_timestamp, now);
    }

    pub fn provisioned(&self, machine: &ByoMachine, now: Timestamp) {
        observe(&self.provision, &machine.metadata.creation_timestamp, now);
    }

    pub fn released(&self, machine: &ByoMachine, outcome: &ReleaseOutcome, now: Timestamp) {
        if let Some(labels) = result(outcome) {
            observe(&self.release.get_or_create(&labels), &machine.metadata.deletion_timestamp, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;

    fn text(registry: &Registry) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, registry).unwrap();
        text
    }

    #[test]
    fn the_fleet_is_served_only_from_synced_caches_and_while_leading() {
        let mut registry = crate::daemon::new_registry();
        let metrics = Metrics::register(&mut registry);
        let served = || {
            let text = text(&registry);
            (text.contains("\nbyoh_leader 1\n"), text.contains("\nbyoh_machines 0\n"))
        };
        assert_eq!(served(), (false, false));
        let leading = metrics.lead();
        assert_eq!(served(), (true, false));
        leading.publish(Arc::default());
        assert_eq!(served(), (true, true));
        drop(leading);
        assert_eq!(served(), (false, false));
    }

    #[test]
    fn times_start_at_the_machines_own_timestamps() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let metadata = json!({"creationTimestamp": at(100), "deletionTimestamp": at(500)});
        let machine = serde_json::from_value(json!({"metadata": metadata, "spec": {}})).unwrap();
        let mut registry = Registry::default();
        let durations = Durations::register(&mut registry);
        durations.claimed(&machine, at(99));
        durations.provisioned(&machine, at(160));
        durations.released(&machine, &ReleaseOutcome::Clean, at(507));
        durations.released(&machine, &ReleaseOutcome::NoHost, at(600));
        let served = text(&registry);
        let sums = served.lines().filter(|line| line.contains("_sum")).map(|line| &line["machine_".len()..]);
        let expected = [
            "claim_duration_seconds_sum 0.0",
            "provision_duration_seconds_sum 60.0",
            "release_duration_seconds_sum{result=\"clean\"} 7.0",
            "release_duration_seconds_sum{result=\"orphaned\"} 0.0",
            "release_duration_seconds_sum{result=\"quarantined\"} 0.0",
        ];
        assert_eq!(BTreeSet::from_iter(sums), expected.into());
    }
}
