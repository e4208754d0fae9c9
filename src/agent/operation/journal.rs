//! Which operations the host has carried out and how far it is with one, and what follows from that.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    agent::{
        host::{StepFailure, disk},
        journal::Record,
    },
    api::{
        host::{Claim, HostSpec, Stage},
        operation::{Operation, OperationStatus, OperationType, UpgradeNode},
    },
};

/// Enough for any backup of the management cluster that would still be restored.
const REMEMBERED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entries {
    pub running: Option<RunningUpgrade>,
    /// Oldest first.
    pub finished: Vec<OperationStatus>,
}

/// An UpgradeNode that has all it needs on disk. It goes on without the management cluster, which may run on this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunningUpgrade {
    pub id: String,
    pub claim: Claim,
    pub parameters: UpgradeNode,
    pub step: UpgradeStep,
}

/// Each step can be repeated. A release may come between any two.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum UpgradeStep {
    SnapshotEtcd,
    /// With `has_started`, an earlier run was cut short.
    Kubeadm {
        has_started: bool,
    },
    RestartKubelet,
    Verify {
        restarted_at: Timestamp,
    },
    RollBack {
        cause: String,
    },
}

#[derive(Debug, PartialEq)]
pub enum Next<'a> {
    Wait,
    Start(&'a Operation),
    Resume,
    Fail { id: String, cause: &'static str },
}

impl Entries {
    /// `claim` is the one in the claims' journal, whose own steps come first.
    pub fn next<'a>(&self, spec: Option<&'a HostSpec>, claim: Option<&Record>) -> Next<'a> {
        let is_node_of = |id: &str| claim.is_some_and(|it| it.holder.id == id && it.stage == Stage::Provisioned);
        if let Some(running) = &self.running {
            return match is_node_of(&running.claim.holder.id) {
                true => Next::Resume,
                false => Next::Fail { id: running.id.clone(), cause: "the host was released" },
            };
        }
        let Some(operation) =
            spec.and_then(|spec| spec.operation.as_ref()).filter(|it| self.result_of(&it.id).is_none())
        else {
            return Next::Wait;
        };
        let fail = |cause| Next::Fail { id: operation.id.clone(), cause };
        let is_claim_in_spec =
            spec.and_then(|spec| spec.claim.as_ref()).is_some_and(|it| it.holder.id == operation.claim_id);
        match operation.r#type {
            OperationType::Unknown => fail("this agent does not know that type of operation. Upgrade the agent"),
            OperationType::Prepare if operation.kubernetes_version().is_none() => {
                fail("prepare.kubernetesVersion is not set")
            }
            OperationType::UpgradeNode if operation.upgrade_node.is_none() => fail("upgradeNode is not set"),
            OperationType::UpgradeNode if !(is_claim_in_spec && is_node_of(&operation.claim_id)) => {
                fail("the host is not the node of the claim in claimID")
            }
            _ if operation.kubernetes_version().is_some() && operation.plan_secret.is_empty() => Next::Wait,
            OperationType::Prepare | OperationType::UpgradeNode => Next::Start(operation),
        }
    }

    pub fn result_of(&self, id: &str) -> Option<&OperationStatus> {
        self.finished.iter().find(|status| status.id == id)
    }
}

pub struct Journal {
    path: PathBuf,
    pub entries: Entries,
}

impl Journal {
    /// A damaged file counts as empty: every operation checks the node before it changes it.
    pub fn open(state_dir: &Path) -> Self {
        let path = state_dir.join("operations.json");
        let entries =
            disk::read_record(&path).inspect_err(|error| tracing::warn!("forgetting earlier operations: {error}"));
        Self { entries: entries.ok().flatten().unwrap_or_default(), path }
    }

    /// The step counts in memory even if it cannot be stored, so that a full disk does not prevent a rollback.
    pub fn advance(&mut self, running: RunningUpgrade) -> Result<(), StepFailure> {
        self.entries.running = Some(running);
        self.save()
    }

    pub fn finish(&mut self, status: OperationStatus) {
        let Entries { running, finished } = &mut self.entries;
        *running = None;
        finished.push(status);
        finished.drain(..finished.len().saturating_sub(REMEMBERED));
        if let Err(failure) = self.save() {
            tracing::warn!("{failure}");
        }
    }

    fn save(&self) -> Result<(), StepFailure> {
        disk::write_record(&self.path, &self.entries)
            .map_err(|error| StepFailure::new(format!("writing {}", self.path.display()), error))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_operation_runs_once_and_only_on_its_own_node() {
        let claim = |id: &str| json!({"id": id, "byoMachine": "m", "machine": "m", "cluster": "c"});
        let parse = |id: &str| serde_json::from_value::<Claim>(claim(id)).unwrap();
        let upgrade = json!({"type": "UpgradeNode", "claimID": "a", "upgradeNode": {}});
        let prepare =
            |secret| json!({"type": "Prepare", "prepare": {"kubernetesVersion": "v1.34.3"}, "planSecret": secret});
        let (node, releasing) = (Some(("a", Stage::Provisioned)), Some(("a", Stage::Releasing)));
        let running = RunningUpgrade {
            id: "op".into(),
            claim: parse("a"),
            parameters: UpgradeNode::default(),
            step: UpgradeStep::RestartKubelet,
        };
        let (new, running) = (&Entries::default(), &Entries { running: Some(running), ..Entries::default() });
        let done =
            &Entries { finished: vec![OperationStatus { id: "op".into(), ..Default::default() }], running: None };
        for (entries, operation, in_journal, expected) in [
            (new, None, node, "Wait"),
            (new, Some(prepare("")), None, "Wait"),
            (new, Some(prepare("plan")), None, "Start"),
            (new, Some(upgrade.clone()), node, "Start"),
            (done, Some(upgrade.clone()), node, "Wait"),
            (new, Some(upgrade.clone()), Some(("b", Stage::Provisioned)), "Fail"),
            (new, Some(upgrade.clone()), Some(("a", Stage::Installing)), "Fail"),
            (new, Some(json!({"type": "Dance"})), node, "Fail"),
            (new, Some(json!({"type": "Prepare"})), node, "Fail"),
            (running, None, node, "Resume"),
            (running, Some(prepare("plan")), node, "Resume"),
            (running, Some(upgrade.clone()), releasing, "Fail"),
            (running, Some(upgrade), None, "Fail"),
        ] {
            let spec = operation.map(|mut operation| {
                (operation["id"], operation["requestedAt"]) = (json!("op"), json!("2026-01-01T00:00:00Z"));
                serde_json::from_value::<HostSpec>(json!({"claim": claim("a"), "operation": operation})).unwrap()
            });
            let record = in_journal.map(|(id, stage)| Record::new(&parse(id), stage));
            let next = format!("{:?}", entries.next(spec.as_ref(), record.as_ref()));
            assert!(next.starts_with(expected), "{next} for {spec:?} with {in_journal:?}");
        }
    }
}
