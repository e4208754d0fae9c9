//! Snapshots of a workload cluster's etcd: their schedule, their files' names, and the steps of a restore.

use std::time::Duration;

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{names, unset};

const DEFAULT_RETENTION: usize = 5;
const MIN_INTERVAL: Duration = Duration::from_secs(10);
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

/// Where and how often each control-plane host saves a snapshot of etcd. The agents keep to it by themselves, also
/// while the management cluster is out of reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotPolicy {
    /// The time between two snapshots, such as 6h. Without it, only `byohctl etcd snapshot` takes any.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(regex(pattern = r"^([0-9]{1,6}[smhd])+$"))]
    pub interval: String,
    /// How many of its scheduled snapshots each host keeps. By default 5.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(range(min = 1, max = 1000))]
    pub retention: Option<i32>,
    /// A directory that exists on the hosts, such as a mounted share. By default the snapshots are in the agent's state
    /// directory, and are removed when the host is released.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(regex(pattern = "^/"))]
    pub directory: String,
}

impl SnapshotPolicy {
    pub fn interval(&self) -> Option<Duration> {
        humantime::parse_duration(&self.interval).ok().map(|interval| interval.max(MIN_INTERVAL))
    }

    pub fn retention(&self) -> usize {
        self.retention.and_then(|count| usize::try_from(count).ok()).map_or(DEFAULT_RETENTION, |count| count.max(1))
    }
}

/// How the host's scheduled snapshots of etcd are going.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ScheduleStatus {
    /// When the last one was saved.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_success: Option<Timestamp>,
    /// Why the last attempt failed, if it did.
    #[serde(skip_serializing_if = "unset")]
    pub failure: String,
}

/// Saves a snapshot of the node's etcd member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SnapshotEtcd {
    /// As in the ByoCluster's etcdSnapshots.
    #[serde(skip_serializing_if = "unset")]
    pub directory: String,
}

/// One host's part in one step of `byohctl etcd restore`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreEtcd {
    /// Unpack makes a data directory from the snapshot, and disturbs nothing. Stop stops the control plane. Start
    /// starts it with that data, as etcd's only member. Join starts it with no data, as a new member.
    pub step: RestoreStep,
    /// For Unpack: the snapshot's path.
    #[serde(default, skip_serializing_if = "unset")]
    pub snapshot: String,
    /// For Unpack: an image with /usr/local/bin/etcdutl. By default the node's image of etcd.
    #[serde(default, skip_serializing_if = "unset")]
    pub etcdutl_image: String,
    /// For Join: the IP addresses of the host whose member has started.
    #[serde(default, skip_serializing_if = "unset")]
    pub member_addresses: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum RestoreStep {
    Unpack,
    Stop,
    Start,
    Join,
}

/// A snapshot, as a host lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotFile {
    pub name: String,
    pub path: String,
    pub time: Timestamp,
    pub size_bytes: u64,
}

/// Names the snapshots of one host in one cluster. Many of both may share a directory.
pub struct SnapshotNames {
    of_cluster: String,
    of_host: String,
}

impl SnapshotNames {
    pub fn new(namespace: &str, cluster: &str, host: &str) -> Self {
        // No object's name has an underscore.
        let of_cluster = format!("{namespace}_{}_", names::label_value(cluster));
        Self { of_host: format!("{of_cluster}{}_", names::label_value(host)), of_cluster }
    }

    pub fn name(&self, time: Timestamp, is_scheduled: bool) -> String {
        format!(
            "{}{}_{}.db",
            self.of_host,
            time.strftime(TIME_FORMAT),
            if is_scheduled { "scheduled" } else { "manual" }
        )
    }

    /// Of a snapshot while it is being written.
    pub fn draft(&self) -> String {
        format!(".{}draft", self.of_host)
    }

    /// When it was taken, if it is this cluster's.
    pub fn time_of(&self, name: &str) -> Option<Timestamp> {
        let time = name.strip_prefix(&self.of_cluster)?.strip_suffix(".db")?.split('_').nth(1)?;
        Offset::UTC.to_timestamp(DateTime::strptime(TIME_FORMAT, time).ok()?).ok()
    }

    /// Those of these files that the retention removes: only this host's scheduled ones, and never `newest`, which
    /// has an old date if the clock was set back.
    pub fn expired<'a>(&self, names: &'a [String], newest: &str, retention: usize) -> Vec<&'a String> {
        let is_own = |name: &&String| self.time_of(name).is_some_and(|time| self.name(time, true) == **name);
        let mut older: Vec<_> = names.iter().filter(is_own).filter(|name| *name != newest).collect();
        older.sort();
        older.truncate((older.len() + 1).saturating_sub(retention));
        older
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_retention_removes_only_this_hosts_scheduled_snapshots() {
        let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap();
        let own = SnapshotNames::new("n", "c", "h");
        let mut files = Vec::from([3, 1, 2, 4].map(|number| own.name(day(number), true)));
        let others = [["n", "c", "h2"], ["n", "c2", "h"], ["n2", "c", "h"]];
        files.extend(
            others.map(|[namespace, cluster, host]| SnapshotNames::new(namespace, cluster, host).name(day(0), true)),
        );
        files.extend([own.name(day(0), false), "n_c_h_notes_scheduled.db".into()]);
        assert_eq!(files[0], "n_c_h_19700104T000000Z_scheduled.db");
        for (newest, retention, expired) in [(4, 5, vec![]), (4, 2, vec![1, 2]), (1, 1, vec![2, 3, 4])] {
            let found = own.expired(&files, &own.name(day(newest), true), retention);
            assert!(found.iter().map(|name| own.time_of(name).unwrap()).eq(expired.into_iter().map(day)), "{found:?}");
        }
    }
}
