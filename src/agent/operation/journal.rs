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
        operation::{Operation, OperationStatus, OperationType, Reboot, UpgradeNode},
    },
};

/// Enough for any backup of the management cluster that would still be restored.
const REMEMBERED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entries {
    pub running: Option<RunningUpgrade>,
    pub reboot: Option<RunningReboot>,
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

/// A Reboot, from the start of the owner's executable until the next boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunningReboot {
    pub id: String,
    pub parameters: Reboot,
    pub boot_id: String,
    pub has_run_hook: bool,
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
    /// The upgrade that is running.
    Resume,
    /// For the operation with this ID.
    Reboot(&'a str),
    ConfirmReboot(RunningReboot),
    Fail {
        id: String,
        cause: &'static str,
    },
}

impl Entries {
    /// `claim` is the one in the claims' journal, whose own steps come first.
    pub fn next<'a>(
        &self,
        spec: Option<&'a HostSpec>,
        claim: Option<&Record>,
        forbidden: &[OperationType],
        boot_id: &str,
    ) -> Next<'a> {
        let is_node_of = |id: &str| claim.is_some_and(|it| it.holder.id == id && it.stage == Stage::Provisioned);
        if let Some(running) = &self.running {
            return match is_node_of(&running.claim.holder.id) {
                true => Next::Resume,
                false => Next::Fail { id: running.id.clone(), cause: "the host was released" },
            };
        }
        let requested = spec.and_then(|spec| spec.operation.as_ref()).filter(|it| self.result_of(&it.id).is_none());
        if let Some(reboot) = &self.reboot {
            let fail = |cause| Next::Fail { id: reboot.id.clone(), cause };
            match (reboot.boot_id != boot_id, reboot.has_run_hook) {
                (true, true) => return Next::ConfirmReboot(reboot.clone()),
                (true, false) => return fail("the host went down while /etc/byoh/pre-reboot ran"),
                // The node may be back in service by now, so it takes the management cluster's word to go on.
                (false, _) if spec.is_none() => return Next::Wait,
                (false, _) if requested.is_none_or(|it| it.id != reboot.id) => {
                    return fail("the request was taken back");
                }
                (false, _) => {}
            }
        }
        let Some(operation) = requested else { return Next::Wait };
        let fail = |cause| Next::Fail { id: operation.id.clone(), cause };
        let in_spec = spec.and_then(|spec| spec.claim.as_ref());
        let is_its_node =
            in_spec.is_some_and(|it| it.holder.id == operation.claim_id) && is_node_of(&operation.claim_id);
        let is_free = in_spec.is_none() && claim.is_none();
        match operation.r#type {
            OperationType::Unknown => fail("this agent does not know that type of operation. Upgrade the agent"),
            r#type if forbidden.contains(&r#type) => {
                fail("the host's owner has forbidden it, with --forbid-operations")
            }
            OperationType::Prepare if operation.kubernetes_version().is_none() => {
                fail("prepare.kubernetesVersion is not set")
            }
            OperationType::UpgradeNode if operation.upgrade_node.is_none() => fail("upgradeNode is not set"),
            OperationType::UpgradeNode
            | OperationType::RenewCertificates
            | OperationType::SnapshotEtcd
            | OperationType::RestoreEtcd
                if !is_its_node =>
            {
                fail("the host is not the node of the claim in claimID")
            }
            OperationType::Reboot if !(is_its_node || is_free) => {
                fail("the host has another claim than the one in claimID")
            }
            OperationType::Purge if !is_free => fail("the host has a claim"),
            OperationType::Reboot if self.reboot.as_ref().is_some_and(|it| it.has_run_hook) => {
                Next::Reboot(&operation.id)
            }
            _ if operation.kubernetes_version().is_some() && operation.plan_secret.is_empty() => Next::Wait,
            _ => Next::Start(operation),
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

    pub fn advance_reboot(&mut self, reboot: RunningReboot) -> Result<(), StepFailure> {
        self.entries.reboot = Some(reboot);
        self.save()
    }

    pub fn finish(&mut self, status: OperationStatus) {
        let Entries { running, reboot, finished } = &mut self.entries;
        (*running, *reboot) = (None, None);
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
        let done = &Entries {
            finished: vec![OperationStatus { id: "op".into(), ..Default::default() }],
            ..Entries::default()
        };
        let rebooting = |boot_id: &str, has_run_hook| {
            let reboot =
                RunningReboot { id: "op".into(), parameters: Reboot::default(), boot_id: boot_id.into(), has_run_hook };
            Entries { reboot: Some(reboot), ..Entries::default() }
        };
        let of = |r#type: &str, claim_id: &str| Some(json!({"type": r#type, "claimID": claim_id}));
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
            (new, of("UpgradeAgent", "a"), node, "Fail"),
            (new, of("Purge", ""), node, "Fail"),
            (new, of("RestoreEtcd", "b"), node, "Fail"),
            (new, of("Reboot", ""), node, "Fail"),
            (new, of("Reboot", "a"), node, "Start"),
            (&rebooting("now", false), of("Reboot", "a"), node, "Start"),
            (&rebooting("now", true), of("Reboot", "a"), node, "Reboot"),
            (&rebooting("now", true), None, node, "Wait"),
            (&rebooting("now", true), of("Reboot", "a"), None, "Fail"),
            (&rebooting("earlier", false), of("Reboot", "a"), node, "Fail"),
            (&rebooting("earlier", true), None, node, "ConfirmReboot"),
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
            let next =
                format!("{:?}", entries.next(spec.as_ref(), record.as_ref(), &[OperationType::UpgradeAgent], "now"));
            assert!(next.starts_with(expected), "{next} for {spec:?} with {in_journal:?}");
        }
    }
}
