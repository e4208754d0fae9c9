//! The agent's state on disk: which claim the host has, and how far it got. Each change is on disk before it is acted on.

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::host::disk::write_private;
pub use super::host::node::Marker;
use crate::api::{
    host::{Claim, Holder, Problem, Stage},
    reason::Reason,
    unset,
};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entries {
    pub claim: Option<Record>,
    /// The last claim that was released. It is never taken up again, whatever an old backup says.
    pub released: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub holder: Holder,
    pub endpoint: String,
    pub stage: Stage,
    /// Bootstrap data may have run since the last `kubeadm reset`.
    pub needs_reset: bool,
    /// The host was seen to be a node, so it is lost if it no longer is one.
    pub was_node: bool,
    pub failure: Option<Problem>,
    /// Failures in a row, which set the delay before the next try.
    pub failures: u32,
    /// The first of them. What a failed attempt leaves behind often makes the next one fail in another way.
    #[serde(default, skip_serializing_if = "unset")]
    pub first_failure: Option<Problem>,
    /// How often the host was reset after a failed bootstrap.
    #[serde(default, skip_serializing_if = "unset")]
    pub resets: i32,
    /// What `endpoint` resolved to at the last bootstrap.
    #[serde(default, skip_serializing_if = "unset")]
    pub endpoint_addresses: Vec<IpAddr>,
    /// The claim's, as last seen. A release may have to do without the ByoHost.
    #[serde(default, skip_serializing_if = "unset")]
    pub reset_commands: Vec<String>,
}

impl Entries {
    /// Takes up the claim that has made the host's node, if these entries are older than that claim. Returns the ID of
    /// the claim that they had instead.
    pub fn catch_up(&mut self, Marker { holder, endpoint }: Marker) -> Option<String> {
        if self.released == holder.id || self.claim.as_ref().is_some_and(|record| record.holder.id == holder.id) {
            return None;
        }
        let claim = Claim { holder, endpoint, ..Claim::default() };
        self.claim.replace(Record::new(&claim, Stage::Finishing)).map(|outdated| outdated.holder.id)
    }
}

impl Record {
    pub fn new(claim: &Claim, stage: Stage) -> Self {
        let is_node = stage.kubeadm_succeeded();
        Self {
            holder: claim.holder.clone(),
            endpoint: claim.endpoint.clone(),
            stage,
            needs_reset: is_node,
            was_node: is_node,
            failure: None,
            failures: 0,
            first_failure: None,
            resets: 0,
            endpoint_addresses: Vec::new(),
            reset_commands: claim.reset_commands.clone(),
        }
    }

    pub fn marker(&self) -> Marker {
        Marker { holder: self.holder.clone(), endpoint: self.endpoint.clone() }
    }

    /// Moves on, and leaves the failures of the stage before behind.
    pub fn reach(&mut self, stage: Stage) {
        (self.stage, self.failure, self.first_failure, self.failures) = (stage, None, None, 0);
    }

    /// The last failure, followed by the first if that was another.
    pub fn reported_failure(&self) -> Option<Problem> {
        let last = self.failure.as_ref()?;
        // Output has times and process IDs in it.
        let gist = |problem: &Problem| problem.message.replace(|c: char| c.is_ascii_digit(), "");
        let step = |problem: &Problem| problem.message.split([' ', ':']).next().map(str::to_owned);
        let Some(first) = self.first_failure.as_ref().filter(|it| step(it) != step(last) || gist(it) != gist(last))
        else {
            return Some(last.clone());
        };
        let message = format!("{}\nThe first attempt failed in another way: {}", last.message, without_advice(first));
        Some(Problem::new(Reason::reported(&last.reason), message))
    }
}

/// A failed step's message ends with a line of advice.
pub fn without_advice(failure: &Problem) -> &str {
    failure.message.rsplit_once('\n').map_or(&failure.message, |(cause, _)| cause)
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    format: u32,
    #[serde(flatten)]
    entries: T,
}

#[derive(Debug)]
pub struct Journal {
    state_dir: PathBuf,
    entries: Entries,
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("journal.json")
}

fn parse(bytes: &[u8]) -> Result<Entries, String> {
    let damaged = |error| {
        format!("is damaged ({error}). Restore it, or move it away: the agent then adopts the node that it finds")
    };
    match serde_json::from_slice::<File<serde_json::Value>>(bytes).map_err(damaged)? {
        File { format: FORMAT, entries } => serde_json::from_value(entries).map_err(damaged),
        File { format, .. } => Err(format!("has format {format}, from a newer agent. Run that agent again")),
    }
}

impl Journal {
    pub fn open(state_dir: &Path) -> Result<Self, Problem> {
        let entries = match fs::read(path(state_dir)) {
            Ok(bytes) => parse(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Entries::default()),
            Err(error) => Err(format!("cannot be read: {error}")),
        };
        let unusable = |fault| Problem::new(Reason::JournalUnusable, format!("{} {fault}", path(state_dir).display()));
        Ok(Self { state_dir: state_dir.into(), entries: entries.map_err(unusable)? })
    }

    /// See [`Entries::catch_up`]. It holds in memory even if the disk is full, and the next change stores it.
    pub fn catch_up(&mut self, marker: Marker) {
        if let Some(outdated) = self.entries.catch_up(marker) {
            tracing::warn!("the journal has claim {outdated}, but a later claim has made this node; taking that up");
            // That claim was released long ago, and its directory may hold its cluster's keys.
            let _ = fs::remove_dir_all(self.directory(&outdated));
        }
    }

    /// Also true for a journal that cannot be read.
    pub fn may_have_claim(state_dir: &Path) -> bool {
        Self::open(state_dir).map_or(true, |journal| journal.entries.claim.is_some())
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// Where a claim's steps keep what they need to resume and to be undone.
    pub fn directory(&self, claim_id: &str) -> PathBuf {
        self.state_dir.join("claims").join(claim_id.replace(['/', '.'], "_"))
    }

    /// Changes nothing, in memory either, unless the change is on disk.
    pub fn change(&mut self, edit: impl FnOnce(&mut Entries)) -> Result<(), Problem> {
        let mut entries = self.entries.clone();
        edit(&mut entries);
        self.save(&entries)?;
        self.entries = entries;
        Ok(())
    }

    pub fn change_record(&mut self, edit: impl FnOnce(&mut Record)) -> Result<(), Problem> {
        self.change(|entries| entries.claim.as_mut().map_or((), edit))
    }

    /// A failure is reported even if it cannot be stored: the disk may be what failed.
    pub fn note_failure(&mut self, failure: &Problem) {
        if let Some(record) = &mut self.entries.claim {
            record.first_failure = record.first_failure.take().or(record.failure.take());
            record.failure = Some(failure.clone());
            record.failures = record.failures.saturating_add(1);
            let _ = self.save(&self.entries);
        }
    }

    fn save(&self, entries: &Entries) -> Result<(), Problem> {
        let path = path(&self.state_dir);
        let json = serde_json::to_vec_pretty(&File { format: FORMAT, entries }).map_err(io::Error::from);
        json.and_then(|json| write_private(&path, &json)).map_err(|error| unwritable(&path, &error))
    }
}

pub fn unwritable(path: &Path, error: &io::Error) -> Problem {
    let message = format!("Cannot write {}: {error}. Free or repair that disk; the agent tries again", path.display());
    Problem::new(Reason::JournalUnusable, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    /// As v0.6.0 wrote it. Every later release must open it.
    const FORMAT_1: &str = r#"{
      "format": 1,
      "claim": {
        "holder": {"id": "abcdef12", "byoMachine": "m", "machine": "m", "cluster": "c"},
        "endpoint": "192.0.2.100", "stage": "Finishing", "needsReset": true, "wasNode": false,
        "failure": {"reason": "CloudInitExecutionFailed", "message": "runcmd[2] failed"}, "failures": 3
      },
      "released": "zyxwvu98"
    }"#;

    fn open(content: &str) -> Result<Entries, Problem> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(path(dir.path()), content).unwrap();
        Journal::open(dir.path()).map(|journal| journal.entries)
    }

    #[test]
    fn format_1_opens_whole() {
        let entries = open(FORMAT_1).unwrap();
        let written = serde_json::json!(File { format: FORMAT, entries });
        assert_eq!(written, serde_json::from_str::<serde_json::Value>(FORMAT_1).unwrap());
    }

    #[test]
    fn a_cut_or_newer_journal_is_never_taken_for_an_empty_one() {
        for length in 0..FORMAT_1.len() {
            assert!(open(&FORMAT_1[..length]).unwrap_err().message.contains("damaged"));
        }
        assert!(open(r#"{"format": 2}"#).unwrap_err().message.contains("newer agent"));
    }

    #[test]
    fn the_first_cause_stays_visible_when_a_retry_fails_in_another_way() {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(dir.path()).unwrap();
        journal.change(|entries| entries.claim = Some(Record::new(&Claim::default(), Stage::Installed))).unwrap();
        let first = "The first attempt failed in another way: pre[1] failed at 10:00";
        for (cause, reported) in [
            ("pre[1] failed at 10:00", String::new()),
            ("pre[1] failed at 10:02", String::new()),
            ("pre[0] failed at 10:04", format!("\n{first}")),
            ("pre[1] found a file", format!("\n{first}")),
        ] {
            journal.note_failure(&Problem::new(Reason::CloudInitExecutionFailed, format!("{cause}\nAdvice")));
            let record = Journal::open(dir.path()).unwrap().entries.claim.unwrap();
            assert_eq!(record.reported_failure().unwrap().message, format!("{cause}\nAdvice{reported}"));
        }
    }

    #[test]
    fn a_journal_from_a_backup_gives_way_to_the_claim_that_made_the_node() {
        let record = |id: &str, stage| {
            Record::new(&Claim { holder: Holder { id: id.into(), ..Holder::default() }, ..Claim::default() }, stage)
        };
        let adopted = Some(record("node", Stage::Finishing));
        for (claim, released, expected) in [
            (Some(record("earlier", Stage::Releasing)), "", adopted.clone()),
            (Some(record("earlier", Stage::Provisioned)), "", adopted.clone()),
            (None, "earlier", adopted),
            (Some(record("node", Stage::Releasing)), "", Some(record("node", Stage::Releasing))),
            (None, "node", None),
        ] {
            let mut entries = Entries { claim, released: released.into() };
            entries.catch_up(record("node", Stage::Provisioned).marker());
            assert_eq!(entries.claim, expected);
        }
    }

    #[test]
    fn a_change_that_is_not_on_disk_did_not_happen() {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(dir.path()).unwrap();
        fs::create_dir(path(dir.path())).unwrap();
        assert!(journal.change(|entries| entries.released = "abcdef".into()).is_err());
        assert_eq!(journal.entries(), &Entries::default());
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_journal_that_is_cut_short_never_reads_as_no_claim(text in damaged(&[FORMAT_1]), kept in 0..FORMAT_1.len()) {
            proptest::prop_assert!(parse(&FORMAT_1.as_bytes()[..kept]).is_err());
            if let Err(fault) = parse(text.as_bytes()) {
                proptest::prop_assert!(fault.contains("is damaged") || fault.contains("newer agent"));
            }
        }
    }
}
