//! Carries out `spec.operation`, one step at a time. No operation resets the host, whatever fails.

mod agent;
mod api_server;
mod certificates;
mod cluster;
mod etcd;
mod journal;
mod kubeadm;
mod kubelet_flags;
mod purge;
mod reboot;
mod upgrade;

use std::{path::PathBuf, sync::Arc};

use self::{
    etcd::restore::Restore,
    journal::{Journal, RunningReboot, RunningUpgrade, UpgradeStep},
    upgrade::NodeUpgrade,
};
pub use self::{
    etcd::{schedule::Schedule, store::Store},
    journal::Next,
    purge::stop_agent,
};
use super::{
    flags::Flags,
    host::{Runner, StepFailure, sysctl},
    install::{self, Installation},
    journal::Record,
};
use crate::{
    api::{
        host::{ByoHost, Claim, HostSpec},
        operation::{Operation, OperationPhase, OperationStatus, OperationType},
        text::printable,
    },
    artifacts::Plan,
};

/// Told of the step that is running.
pub type Observer = Box<dyn Fn(OperationStatus) + Send + Sync>;

/// Told of the step that starts.
type OnStep<'a> = &'a (dyn Fn(&str) + Sync);

pub struct Operations {
    journal: Journal,
    flags: Arc<Flags>,
    observer: Observer,
    /// The Purge that has succeeded. The agent stops once it has reported that.
    pub purged_by: Option<String>,
}

/// Where an operation runs.
pub struct Workplace<'a> {
    pub runner: &'a Runner,
    /// The directory of the claim whose node the host is, if it is one.
    pub claim_directory: Option<PathBuf>,
}

impl Operations {
    pub fn new(flags: Arc<Flags>, observer: Observer) -> Self {
        Self { journal: Journal::open(&flags.state_dir), flags, observer, purged_by: None }
    }

    pub fn next<'a>(&self, spec: Option<&'a HostSpec>, claim: Option<&Record>) -> Next<'a> {
        self.journal.entries.next(spec, claim, &self.flags.forbid_operations, &sysctl::boot_id())
    }

    /// The result of the operation in the spec, or else of the last one. `None` while one is running.
    pub fn result(&self, spec: Option<&HostSpec>) -> Option<OperationStatus> {
        let entries = &self.journal.entries;
        let of_spec = spec.and_then(|spec| entries.result_of(&spec.operation.as_ref()?.id));
        of_spec.or(entries.finished.last()).filter(|_| entries.running.is_none() && entries.reboot.is_none()).cloned()
    }

    /// The claim of the upgrade that is running.
    pub fn running_claim(&self) -> Option<&Claim> {
        self.journal.entries.running.as_ref().map(|running| &running.claim)
    }

    /// Whether this step may be dropped halfway, since it only downloads, reads or waits.
    pub fn is_interruptible(&self, next: &Next) -> bool {
        match (next, &self.journal.entries.running) {
            (Next::Start(operation), _) => match operation.r#type {
                OperationType::Prepare
                | OperationType::UpgradeNode
                | OperationType::UpgradeAgent
                | OperationType::SnapshotEtcd
                | OperationType::Unknown => true,
                OperationType::Reboot
                | OperationType::RenewCertificates
                | OperationType::RestoreEtcd
                | OperationType::Purge => false,
            },
            (_, Some(running)) => match running.step {
                UpgradeStep::SnapshotEtcd | UpgradeStep::Verify { .. } => true,
                UpgradeStep::Kubeadm { .. } | UpgradeStep::RestartKubelet | UpgradeStep::RollBack { .. } => false,
            },
            (_, None) => true,
        }
    }

    pub fn fail(&mut self, id: &str, cause: &str) {
        self.finish(id, Err(cause.into()), false);
    }

    /// Does all of an operation that can simply be repeated after a crash, or the first step of any other.
    pub async fn start(&mut self, operation: &Operation, host: &ByoHost, plan: Option<&Plan>, at: Workplace<'_>) {
        let on_step: OnStep = &|step| self.report(&operation.id, step);
        let text = |failure: StepFailure| failure.to_string();
        let result = match (operation.r#type, &operation.upgrade_agent, &operation.restore_etcd, &at.claim_directory) {
            (OperationType::Prepare | OperationType::UpgradeNode, ..) => {
                return self.start_upgrade(operation, host.spec.claim.as_ref(), plan, at).await;
            }
            (OperationType::Reboot, ..) => return self.start_reboot(operation, at.runner).await,
            (OperationType::UpgradeAgent, Some(parameters), ..) => {
                agent::upgrade(&operation.id, parameters, &self.flags.state_dir, on_step).await
            }
            (OperationType::RenewCertificates, ..) => certificates::renew(at.runner, on_step).await.map_err(text),
            (OperationType::SnapshotEtcd, .., Some(directory)) => {
                on_step("taking a snapshot of etcd");
                let store = Store::of(host, operation.snapshot_etcd.as_ref().map_or("", |it| &it.directory));
                let saved = store.save(directory, None).await;
                saved.map(|path| format!("saved {}", path.display())).map_err(|error| format!("{error:#}"))
            }
            (OperationType::RestoreEtcd, _, Some(parameters), Some(directory)) => {
                Restore::new(directory, at.runner, on_step).run(parameters).await
            }
            (OperationType::Purge, ..) => purge::purge(&self.flags, at.runner, on_step).await.map_err(text),
            (OperationType::UpgradeAgent | OperationType::SnapshotEtcd | OperationType::RestoreEtcd, ..)
            | (OperationType::Unknown, ..) => Err("its parameters are not set".into()),
        };
        if operation.r#type == OperationType::Purge && result.is_ok() {
            self.purged_by = Some(operation.id.clone());
        }
        self.finish(&operation.id, result, false);
    }

    /// The hook's start is recorded, so that one which reboots the host by itself does not run at each boot.
    async fn start_reboot(&mut self, operation: &Operation, runner: &Runner) {
        let (id, parameters) = (operation.id.clone(), operation.reboot.clone().unwrap_or_default());
        let reboot = RunningReboot { id, parameters, boot_id: sysctl::boot_id(), has_run_hook: false };
        let result = async {
            self.journal.advance_reboot(reboot.clone())?;
            reboot::run_hook(runner, &reboot.parameters, &|step| self.report(&reboot.id, step)).await?;
            self.journal.advance_reboot(RunningReboot { has_run_hook: true, ..reboot.clone() })
        };
        if let Err(failure) = result.await {
            self.fail(&operation.id, &failure.to_string());
        }
    }

    /// Ends only if the host stays up.
    pub async fn reboot(&mut self, id: &str, runner: &Runner) {
        let failure = reboot::reboot(runner, &|step| self.report(id, step)).await;
        self.fail(id, &failure.to_string());
    }

    pub async fn confirm_reboot(&mut self, reboot: &RunningReboot) {
        let result = reboot::confirm(&reboot.parameters, &self.flags.state_dir).await;
        self.finish(&reboot.id, result, false);
    }

    /// Does all of a Prepare, or that part of an UpgradeNode which disturbs nothing.
    async fn start_upgrade(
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
            (Some(node), Some((claim, parameters)), _) => {
                match node.begin(parameters, plan, self.flags.download_path.as_ref()).await {
                    Ok(step) => {
                        let (id, claim, parameters) = (operation.id.clone(), claim.clone(), parameters.clone());
                        return self.advance(RunningUpgrade { id, claim, parameters, step });
                    }
                    Err(error) => Err(error),
                }
            }
            (Some(node), None, Some(plan)) => {
                node.prepare(plan, self.flags.download_path.as_ref()).await.map(|()| "downloaded, verified and pulled")
            }
            (None, None, Some(plan)) => {
                on_step("downloading");
                install::upgrade::download(plan, self.flags.download_path.as_ref())
                    .await
                    .map(|()| "downloaded and verified")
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
