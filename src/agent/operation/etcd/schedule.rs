//! Takes snapshots by `spec.etcdSnapshots`. A copy of that is in the claim's directory, so the schedule holds while the
//! management cluster is out of reach.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::store::Store;
use crate::{
    agent::host::{StepFailure, disk, node::control_plane::Parking},
    api::{
        etcd::{ScheduleStatus, SnapshotPolicy},
        host::ByoHost,
    },
};

const RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    policy: SnapshotPolicy,
    store: Store,
    last_attempt: Option<Timestamp>,
    status: ScheduleStatus,
}

impl Record {
    fn is_due(&self, now: Timestamp) -> bool {
        let Some(interval) = self.policy.interval() else { return false };
        let wait = if self.status.failure.is_empty() { interval } else { interval.min(RETRY) };
        // Also if the clock was set back.
        self.last_attempt.is_none_or(|last| now.duration_since(last).unsigned_abs() >= wait)
    }
}

/// The record counts in memory even if it cannot be stored, so that a full disk is reported and is not hammered.
#[derive(Default)]
pub struct Schedule {
    claim_directory: Option<PathBuf>,
    record: Option<Record>,
}

fn path(claim_directory: &Path) -> PathBuf {
    claim_directory.join("snapshot-schedule.json")
}

impl Schedule {
    /// `claim_directory` is that of the host's node, if it is one. `host` is `None` unless it has that node's claim.
    pub fn follow(&mut self, claim_directory: Option<PathBuf>, host: Option<&ByoHost>) {
        if self.claim_directory != claim_directory {
            self.record = claim_directory.as_ref().and_then(|it| disk::read_record(&path(it)).ok().flatten().flatten());
            self.claim_directory = claim_directory;
        }
        let Some(host) = host.filter(|_| self.claim_directory.is_some()) else { return };
        let wanted = host.spec.etcd_snapshots.clone().filter(|policy| policy.interval().is_some()).map(|policy| {
            let store = Store::of(host, &policy.directory);
            match self.record.clone().filter(|record| record.store == store) {
                Some(record) => Record { policy, ..record },
                None => Record { policy, store, last_attempt: None, status: ScheduleStatus::default() },
            }
        });
        if wanted != self.record {
            self.set(wanted);
        }
    }

    pub fn status(&self) -> Option<ScheduleStatus> {
        self.record.as_ref().map(|record| record.status.clone())
    }

    /// Takes a snapshot if one is due. Returns whether one was.
    pub async fn run(&mut self) -> bool {
        let due = self.record.clone().filter(|record| record.is_due(Timestamp::now()));
        let directory =
            self.claim_directory.clone().filter(|directory| due.is_some() && !Parking::new(directory).is_in_use());
        let Some((mut record, directory)) = due.zip(directory) else { return false };
        match record.store.save(&directory, Some(record.policy.retention())).await {
            Ok(path) => {
                tracing::info!("saved {}", path.display());
                let now = Timestamp::from_second(Timestamp::now().as_second()).ok();
                record.status = ScheduleStatus { last_success: now, failure: String::new() };
            }
            Err(error) => {
                record.status.failure = StepFailure::new("The scheduled snapshot", format!("{error:#}")).to_string();
                tracing::warn!("{}", record.status.failure);
            }
        }
        self.set(Some(Record { last_attempt: Some(Timestamp::now()), ..record }));
        true
    }

    fn set(&mut self, record: Option<Record>) {
        self.record = record;
        if let Some(Err(error)) = self.claim_directory.as_ref().map(|it| disk::write_record(&path(it), &self.record)) {
            tracing::warn!(%error, "cannot record the schedule of snapshots");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_outlasts_the_agent_and_tries_again_soon_after_a_failure() {
        let dir = tempfile::tempdir().unwrap();
        let host = serde_json::from_value(serde_json::json!({"spec": {"etcdSnapshots": {"interval": "1h"}}})).unwrap();
        let stored = |host: Option<&ByoHost>| {
            Schedule::default().follow(Some(dir.path().into()), host);
            let mut restarted = Schedule::default();
            restarted.follow(Some(dir.path().into()), None);
            restarted.record
        };
        let mut record = stored(Some(&host)).unwrap();
        let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        assert!(record.is_due(at(0)));
        record.last_attempt = Some(at(100));
        assert_eq!([0, 101, 159, 160].map(|minute| record.is_due(at(minute))), [true, false, false, true]);
        record.status.failure = "no".into();
        assert!(record.is_due(at(101)));
        assert_eq!(stored(Some(&ByoHost::default())), None);
    }
}
