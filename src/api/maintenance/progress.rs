//! How far a ByoMaintenance has come. It is in annotations, so that a lost status repeats nothing.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Action, ByoMaintenance};
use crate::api::{Object, host::ByoHost, host_metadata::set, names, unset};

/// On a ByoMaintenance: which hosts are done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// A digest of the work to which the rest applies.
    revision: String,
    /// Short digests of the hosts' names, since annotations are limited to 256 KiB.
    #[serde(skip_serializing_if = "unset")]
    done: BTreeSet<String>,
    #[serde(skip_serializing_if = "unset")]
    pub failure: Option<Failure>,
    /// Hosts that match the selector later are left alone.
    #[serde(skip_serializing_if = "unset")]
    pub completed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub host: String,
    pub message: String,
    /// `spec.retry` at that time.
    pub retry: i32,
}

fn short_digest(text: &str) -> String {
    names::sha256_hex(text.as_bytes())[..12].into()
}

impl Progress {
    pub fn is_done(&self, host: &str) -> bool {
        self.done.contains(&short_digest(host))
    }

    pub fn add_done(&mut self, host: &str) {
        self.done.insert(short_digest(host));
    }
}

impl ByoMaintenance {
    /// Changes when the hosts are to have other work done, and the progress then starts over.
    pub fn revision(&self) -> String {
        let agent = self.spec.agent.as_ref().map(|agent| (&agent.version, &agent.sha256));
        short_digest(&serde_json::json!([self.spec.action, agent, self.spec.standing]).to_string())
    }

    pub fn progress(&self) -> Progress {
        let stored = self.annotation(names::PROGRESS).and_then(|json| serde_json::from_str::<Progress>(json).ok());
        let revision = self.revision();
        let mut progress =
            stored.filter(|it| it.revision == revision).unwrap_or(Progress { revision, ..Progress::default() });
        progress.failure.take_if(|failure| failure.retry != self.spec.retry);
        progress
    }

    pub fn with_progress(&self, progress: &Progress) -> Self {
        let mut changed = self.clone();
        if *progress != self.progress() {
            set(&mut changed.metadata.annotations, names::PROGRESS, serde_json::to_string(progress).ok());
        }
        changed
    }
}

/// On a ByoHost: a ByoMaintenance is at work here. No other starts on it, and no machine claims it. The lock holds all
/// that is needed to put the node back in service, even once that ByoMaintenance is deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lock {
    pub maintenance: String,
    pub revision: String,
    pub action: Action,
    #[serde(rename = "operationID")]
    pub operation_id: String,
    pub stage: LockStage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum LockStage {
    Draining,
    /// The operation was requested. `etcd_container` is the ID that the node's had then, if the operation restarts it.
    Operating {
        deadline: Timestamp,
        etcd_container: Option<String>,
    },
    /// The ByoMaintenance has recorded a failure, or has given the drain up.
    Returning,
}

impl ByoHost {
    pub fn maintenance_lock(&self) -> Option<Lock> {
        serde_json::from_str(self.annotation(names::MAINTENANCE)?).ok()
    }

    pub fn set_maintenance_lock(&mut self, lock: Option<&Lock>) {
        set(&mut self.metadata.annotations, names::MAINTENANCE, lock.and_then(|lock| serde_json::to_string(lock).ok()));
    }
}
