//! A host's history, in annotations of its ByoHost, so that it outlasts Events, a move and a new disk.
//!
//! Each entry has an annotation of its own, and the oldest is overwritten. So the manager adds one without having the
//! others in its cache, and in the same write as the change that it records.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Object,
    host::{ByoHost, Holder},
    host_metadata::set,
    names,
    operation::OperationPhase,
    text::printable,
    unset,
};

/// Followed by a number below `LENGTH`.
pub const ENTRY_PREFIX: &str = "history.byoh.infrastructure.cluster.x-k8s.io/";
pub const LENGTH: u32 = 40;
const MAX_MESSAGE_CHARS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// Counts from 0. The clocks of two management clusters may disagree.
    pub index: u32,
    pub time: Timestamp,
    /// Claim, Bootstrap, Release, Cordon, Uncordon, or the type of an operation.
    pub action: String,
    /// Succeeded, Failed, Requested, Superseded or Found.
    pub outcome: String,
    #[serde(skip_serializing_if = "unset")]
    pub cluster: String,
    #[serde(skip_serializing_if = "unset")]
    pub machine: String,
    #[serde(skip_serializing_if = "unset")]
    pub message: String,
}

/// What the history has recorded of the host's state.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    next: u32,
    #[serde(skip_serializing_if = "unset")]
    claim: String,
    #[serde(skip_serializing_if = "unset")]
    stage: ClaimStage,
    /// The ID of the last operation that has ended.
    #[serde(skip_serializing_if = "unset")]
    operation: String,
    #[serde(skip_serializing_if = "unset")]
    cordoned: bool,
    /// A short digest of the cordon's reason.
    #[serde(skip_serializing_if = "unset")]
    reason: String,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
enum ClaimStage {
    #[default]
    Claimed,
    Failed,
    Bootstrapped,
    Releasing,
}

/// Oldest first.
pub fn entries(host: &ByoHost) -> Vec<Entry> {
    let annotations = host.metadata.annotations.iter().flatten().filter(|(key, _)| key.starts_with(ENTRY_PREFIX));
    let mut entries: Vec<Entry> = annotations.filter_map(|(_, json)| serde_json::from_str(json).ok()).collect();
    entries.sort_by_key(|entry| entry.index);
    entries
}

/// `new`, which is about to be written over `old`, with an entry for each change that the history lacks.
pub fn recorded(old: &ByoHost, new: &ByoHost, now: Timestamp) -> ByoHost {
    let stored = old.annotation(names::HISTORY).and_then(|json| serde_json::from_str::<Cursor>(json).ok());
    let stored = stored.unwrap_or_default();
    let time = Timestamp::from_second(now.as_second()).unwrap_or(now);
    let mut recorder = Recorder { host: new.clone(), cursor: stored.clone(), time };
    recorder.cordon(new);
    recorder.operation(old, new);
    recorder.claim(old, new);
    let Recorder { mut host, cursor, .. } = recorder;
    if cursor != stored {
        set(&mut host.metadata.annotations, names::HISTORY, serde_json::to_string(&cursor).ok());
    }
    host
}

struct Recorder {
    host: ByoHost,
    cursor: Cursor,
    time: Timestamp,
}

impl Recorder {
    fn add(&mut self, holder: Option<&Holder>, action: &str, outcome: &str, message: &str) {
        let entry = Entry {
            index: self.cursor.next,
            time: self.time,
            action: action.into(),
            outcome: outcome.into(),
            cluster: holder.map(|it| it.cluster.clone()).unwrap_or_default(),
            machine: holder.map(|it| it.machine.clone()).unwrap_or_default(),
            message: printable(message.lines().next().unwrap_or_default()).chars().take(MAX_MESSAGE_CHARS).collect(),
        };
        let key = format!("{ENTRY_PREFIX}{}", entry.index % LENGTH);
        set(&mut self.host.metadata.annotations, &key, serde_json::to_string(&entry).ok());
        self.cursor.next = entry.index.wrapping_add(1);
    }

    fn cordon(&mut self, host: &ByoHost) {
        let reason = Some(host.cordon_reason()).filter(|reason| !reason.is_empty());
        let digest = reason.map(|reason| names::sha256_hex(reason.as_bytes())[..8].into()).unwrap_or_default();
        if (host.spec.unschedulable, &digest) != (self.cursor.cordoned, &self.cursor.reason) {
            (self.cursor.cordoned, self.cursor.reason) = (host.spec.unschedulable, digest);
            let action = if host.spec.unschedulable { "Cordon" } else { "Uncordon" };
            self.add(host.holder(), action, "Succeeded", host.cordon_reason());
        }
    }

    fn operation(&mut self, old: &ByoHost, new: &ByoHost) {
        let unrecorded = old.spec.operation.as_ref().filter(|it| it.id != self.cursor.operation && !it.is_for_spare());
        let Some(operation) = unrecorded else { return };
        let stays = new.spec.operation.as_ref().is_some_and(|it| it.id == operation.id);
        let (outcome, message) = match old.operation_answer().map(|answer| (answer.phase, answer.message.as_str())) {
            Some((OperationPhase::Succeeded, message)) => ("Succeeded", message),
            Some((OperationPhase::Failed, message)) => ("Failed", message),
            Some((OperationPhase::Running, _)) | None if stays => return,
            Some((OperationPhase::Running, _)) | None => ("Superseded", ""),
        };
        self.cursor.operation = operation.id.clone();
        // An upgrade tries again by itself, and would soon be all that is left here.
        if outcome == "Succeeded" || operation.retries == 0 {
            let by = Some(&operation.requested_by).filter(|by| !by.is_empty()).map(|by| format!("{by}: "));
            self.add(old.holder(), operation.r#type.into(), outcome, &(by.unwrap_or_default() + message));
        }
    }

    fn claim(&mut self, old: &ByoHost, new: &ByoHost) {
        let id = new.holder().map_or("", |holder| &holder.id);
        if self.cursor.claim != id {
            let last = std::mem::replace(&mut self.cursor.claim, id.into());
            self.cursor.stage = ClaimStage::Claimed;
            match old.holder().filter(|holder| holder.id == last) {
                _ if last.is_empty() => {}
                holder if old.has_released(&last) => self.add(holder, "Release", "Succeeded", "The host is clean"),
                holder => self.add(holder, "Claim", "Superseded", "The claim was removed with no reset"),
            }
            match &new.spec.claim {
                Some(claim) if claim.bootstrapped => {
                    self.cursor.stage = ClaimStage::Bootstrapped;
                    self.add(new.holder(), "Claim", "Found", "The host was this node already");
                }
                Some(claim) => self.add(new.holder(), "Claim", "Succeeded", &claim.kubernetes_version),
                None => {}
            }
        }
        let Some(claim) = &new.spec.claim else { return };
        let (stage, action, outcome, message) = match new.status_of_claim(id).and_then(|it| it.failure.as_ref()) {
            _ if claim.release.is_some() => (ClaimStage::Releasing, "Release", "Requested", new.cordon_reason()),
            _ if claim.bootstrapped => (ClaimStage::Bootstrapped, "Bootstrap", "Succeeded", ""),
            Some(failure) => (ClaimStage::Failed, "Bootstrap", "Failed", failure.message.as_str()),
            None => return,
        };
        if self.cursor.stage < stage {
            self.cursor.stage = stage;
            self.add(new.holder(), action, outcome, message);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Makes a write of the manager's, on a host of which its cache has dropped the entries.
    fn write(stored: &mut ByoHost, spec: Value, agent: Value) {
        stored.status.report.agent = serde_json::from_value(agent).unwrap();
        let mut cached = stored.clone();
        cached.metadata.annotations.iter_mut().for_each(|it| it.retain(|key, _| !key.starts_with(ENTRY_PREFIX)));
        let wanted = ByoHost { spec: serde_json::from_value(spec).unwrap(), ..cached.clone() };
        let written = recorded(&cached, &wanted, Timestamp::UNIX_EPOCH);
        stored.metadata.annotations.get_or_insert_default().extend(written.metadata.annotations.into_iter().flatten());
        stored.spec = written.spec;
    }

    #[test]
    fn each_change_is_recorded_once() {
        let holder = json!({"id": "a", "byoMachine": "b", "machine": "m", "cluster": "c"});
        let with = |field: &str, value: Value| {
            let mut object = holder.clone();
            object[field] = value;
            object
        };
        let time = "2026-01-01T00:00:00Z";
        let mut failing = with("stage", json!("Installed"));
        failing["failure"] = json!({"reason": "AgentFailed", "message": "no\nadvice"});
        let reboot = |id| json!({"operation": {"id": id, "type": "Reboot", "requestedAt": time}});
        let mut host = ByoHost::default();
        for (spec, agent, added) in [
            (json!({}), json!({}), ""),
            (json!({"claim": holder}), json!({}), "Claim Succeeded c m "),
            (json!({"claim": holder}), json!({"carries": failing}), "Bootstrap Failed c m no"),
            (json!({"claim": with("bootstrapped", json!(true))}), json!({}), "Bootstrap Succeeded c m "),
            (json!({"claim": with("release", json!({"requestedAt": time}))}), json!({}), "Release Requested c m "),
            (json!({}), json!({"released": "a"}), "Release Succeeded c m The host is clean"),
            (reboot("one"), json!({}), ""),
            (
                reboot("one"),
                json!({"operation": {"id": "one", "phase": "Failed", "message": "x"}}),
                "Reboot Failed   x",
            ),
            (reboot("two"), json!({}), ""),
            (json!({}), json!({}), "Reboot Superseded   "),
            (
                json!({"claim": with("bootstrapped", json!(true))}),
                json!({}),
                "Claim Found c m The host was this node already",
            ),
        ] {
            let before = entries(&host).len();
            (0..2).for_each(|_| write(&mut host, spec.clone(), agent.clone()));
            let line = |it: &Entry| [&*it.action, &it.outcome, &it.cluster, &it.machine, &it.message].join(" ");
            assert_eq!(entries(&host)[before..].iter().map(line).collect::<String>(), added);
        }
    }

    #[test]
    fn the_oldest_entries_give_way() {
        let mut host = ByoHost::default();
        (0..100).for_each(|round| write(&mut host, json!({"unschedulable": round % 2 == 0}), json!({})));
        assert!(entries(&host).iter().map(|entry| entry.index).eq(100 - LENGTH..100));
    }
}
