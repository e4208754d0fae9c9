//! Carries out `spec.operation`, one step at a time. No operation resets the host, whatever fails.

mod api_server;
mod cluster;
mod etcd;
mod journal;
mod kubeadm;
mod kubelet_flags;
mod upgrade;

use std::path::{Path, PathBuf};

pub use self::journal::Next;
use self::{
    journal::{Journal, RunningUpgrade, UpgradeStep},
    upgrade::NodeUpgrade,
};
use super::{
    host::Runner,
    install::{self, Installation},
    journal::Record,
};
use crate::{
    api::{
        host::{Claim, HostSpec},
        operation::{Operation, OperationPhase, OperationStatus, OperationType},
        text::printable,
    },
    artifacts::Plan,
};

/// Told of the step that is running.
pub type Observer = Box<dyn Fn(OperationStatus) + Send + Sync>;

pub struct Operations {
    journal: Journal,
    cache: PathBuf,
    observer: Observer,
}

/// Where an operation runs.
pub struct Workplace<'a> {
    pub runner: &'a Runner,
    /// The directory of the claim whose node the host is, if it is one.
    pub claim_directory: Option<PathBuf>,
}

impl Operations {
    pub fn new(state_dir: &Path, cache: &Path, observer: Observer) -> Self {
        Self { journal: Journal::open(state_dir), cache: cache.into(), observer }
    }

    pub fn next<'a>(&self, spec: Option<&'a HostSpec>, claim: Option<&Record>) -> Next<'a> {
        self.journal.entries.next(spec, claim)
    }

    /// The result of the operation in the spec, or else of the last one. `None` while one is running.
    pub fn result(&self, spec: Option<&HostSpec>) -> Option<OperationStatus> {
        let entries = &self.journal.entries;
        let of_spec = spec.and_then(|spec| entries.result_of(&spec.operation.as_ref()?.id));
        of_spec.or(entries.finished.last()).filter(|_| entries.running.is_none()).cloned()
    }

    /// The claim of the upgrade that is running.
    pub fn running_claim(&self) -> Option<&Claim> {
        self.journal.entries.running.as_ref().map(|running| &running.claim)
    }

    /// Whether the next step may be dropped halfway, since it only downloads or waits.
    pub fn is_interruptible(&self) -> bool {
        self.journal.entries.running.as_ref().is_none_or(|running| match running.step {
            UpgradeStep::SnapshotEtcd | UpgradeStep::Verify { .. } => true,
            UpgradeStep::Kubeadm { .. } | UpgradeStep::RestartKubelet | UpgradeStep::RollBack { .. } => false,
        })
    }

    pub fn fail(&mut self, id: &str, cause: &str) {
        self.finish(id, Err(cause.into()), false);
    }

    /// Does all of a Prepare, or that part of an UpgradeNode which disturbs nothing.
    pub async fn start(
        &mut self,
        operation: &Operation,
        claim: Option<&Claim>,
        plan: Option<&Plan>,
        at: Workplace<'_>,
    ) {
        let version = operation.kubernetes_version().unwrap_or_default();
        let on_step = |step: &str| self.report(&operation.id, step);
        // The manager's request is for an upgrade, and must fail on a node that cannot have one.
        let is_upgradable = |directory: &&PathBuf| {
            !operation.claim_id.is_empty() || Installation::new(directory, at.runner).bin_dir().is_some()
        };
        let node =
            at.claim_directory.as_ref().filter(is_upgradable).map(|it| NodeUpgrade::new(it, at.runner, &on_step));
        let upgrade = operation.upgrade_node.as_ref().filter(|_| operation.r#type == OperationType::UpgradeNode);
        let result = match (&node, claim.zip(upgrade), plan) {
            (Some(node), Some((claim, parameters)), _) => match node.begin(parameters, plan, &self.cache).await {
                Ok(step) => {
                    let (id, claim, parameters) = (operation.id.clone(), claim.clone(), parameters.clone());
                    return self.advance(RunningUpgrade { id, claim, parameters, step });
                }
                Err(error) => Err(error),
            },
            (Some(node), None, Some(plan)) => {
                node.prepare(plan, &self.cache).await.map(|()| "downloaded, verified and pulled")
            }
            (None, None, Some(plan)) => {
                on_step("downloading");
                install::upgrade::download(plan, &self.cache).await.map(|()| "downloaded and verified")
            }
            (None, Some(_), _) | (_, None, None) => return self.fail(&operation.id, "the host is not a node"),
        };
        node.iter().for_each(NodeUpgrade::clean_up);
        let is_partial = upgrade.is_some() && kubeadm::has_upgraded_to(version);
        let result = result.map(|done| format!("Kubernetes {version} is {done}")).map_err(|error| error.to_string());
        self.finish(&operation.id, result, is_partial);
    }

    /// Does the next step of the upgrade that is running.
    pub async fn resume(&mut self, at: Workplace<'_>) {
        let (Some(running), Some(directory)) = (self.journal.entries.running.clone(), at.claim_directory) else {
            return;
        };
        if running.step == (UpgradeStep::Kubeadm { has_started: false }) {
            self.advance(RunningUpgrade { step: UpgradeStep::Kubeadm { has_started: true }, ..running.clone() });
            if !matches!(&self.journal.entries.running, Some(it) if matches!(it.step, UpgradeStep::Kubeadm { .. })) {
                return;
            }
        }
        let on_step = |step: &str| self.report(&running.id, step);
        let node = NodeUpgrade::new(&directory, at.runner, &on_step);
        match node.run(&running.step, &running.parameters).await {
            upgrade::Outcome::Continue(step) => self.advance(RunningUpgrade { step, ..running }),
            upgrade::Outcome::Ended(result) => {
                let is_partial = result.is_err() && kubeadm::has_upgraded_to(&running.parameters.kubernetes_version);
                // Recorded first, since the last step cannot be repeated without its files.
                self.finish(&running.id, result.map(|()| "the node is upgraded".into()), is_partial);
                NodeUpgrade::new(&directory, at.runner, &|_| {}).clean_up();
            }
        }
    }

    /// A step that is not on disk must not run, since a crash would hide it.
    fn advance(&mut self, running: RunningUpgrade) {
        let may_go_unrecorded = matches!(running.step, UpgradeStep::Verify { .. } | UpgradeStep::RollBack { .. });
        if let Err(failure) = self.journal.advance(running.clone())
            && !may_go_unrecorded
        {
            self.advance(RunningUpgrade { step: UpgradeStep::RollBack { cause: failure.to_string() }, ..running });
        }
    }

    fn report(&self, id: &str, step: &str) {
        tracing::info!(operation = id, "{step}");
        (self.observer)(OperationStatus { id: id.into(), message: step.into(), ..OperationStatus::default() });
    }

    fn finish(&mut self, id: &str, result: Result<String, String>, partial: bool) {
        let phase = if result.is_ok() { OperationPhase::Succeeded } else { OperationPhase::Failed };
        let message = printable(result.unwrap_or_else(|cause| cause).trim_end());
        tracing::info!(operation = id, "{phase:?}: {message}");
        self.journal.finish(OperationStatus { id: id.into(), phase, message, partial });
    }
}
