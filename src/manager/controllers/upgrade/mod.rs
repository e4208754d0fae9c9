//! The upgrade controller. It reconciles a whole Cluster, since a node's turn depends on the others.
//!
//! Cluster API decides when a Machine is updated in place. This controller decides whether it can be, prepares it, and
//! carries it out; Cluster API's hooks are answered from the `status.upgrade` that it writes.

mod checks;
mod decide;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, Patch, Preconditions};
use serde_json::json;

pub use self::snapshot::is_upgrading;
use self::{
    decide::{Report, Step, SurgeStep},
    snapshot::{Group, Member},
};
use super::{
    context::Context,
    disruption::{self, Cause, Progress},
    events,
};
use crate::{
    api::{
        Object,
        condition::{ConditionStatus, ConditionUpdate, Conditions, NODE_UP_TO_DATE},
        host::ByoHost,
        machine::ByoMachine,
        names,
        operation::Operation,
        upgrade::{UpgradePhase, UpgradeStatus},
        version::KubernetesVersion,
    },
    manager::{
        rollout::{self, NodeConfig},
        runtime::{Action, Event, ObjectKey, Result, WithStep, patch_params},
        workload::WorkloadCluster,
    },
};

/// No watch shows a drain's progress, or a Machine's health.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const POLL_INTERVAL_WHILE_BLOCKED: Duration = Duration::from_secs(10);
/// Each pass lists the cluster's Machines.
const POLL_TIME_PER_MACHINE: Duration = Duration::from_millis(50);
const CONCURRENT_MACHINES: usize = 8;

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(cluster) = ctx.clusters.get(&key).filter(|it| !it.is_paused() && !it.is_deleting()) else {
        return Ok(Action::AwaitChange);
    };
    let Some(byo_cluster) = ctx.byo_cluster_of(&cluster).filter(|it| ctx.manages(it)) else {
        return Ok(Action::AwaitChange);
    };
    let may_begin =
        byo_cluster.spec.upgrades_in_place() && !ctx.indexes.outdated_machines_by_cluster.is_empty_for(&key);
    if ctx.core_version != rollout::CORE_VERSION || (!may_begin && ctx.indexes.upgrades_by_cluster.is_empty_for(&key)) {
        return Ok(Action::AwaitChange);
    }
    let snapshot = snapshot::observe(&ctx, &cluster).await?;
    let (mut results, mut is_blocked, mut machines) = (Vec::new(), true, 0);
    for group in &snapshot.groups {
        let (steps, applier) =
            (decide::decide(&snapshot, group), Applier { ctx: &ctx, cluster: &key, group, now: snapshot.now });
        is_blocked &= steps.iter().all(is_idle);
        machines += steps.len() as u32;
        let surge_step = decide::decide_on_surge(group, &steps);
        let applied: Vec<_> =
            group.members.iter().zip(steps).map(|(member, step)| applier.apply(member, step)).collect();
        results.extend(stream::iter(applied).buffer_unordered(CONCURRENT_MACHINES).collect::<Vec<_>>().await);
        if let Some(step) = surge_step {
            results.push(applier.apply_surge_step(step).await);
        }
    }
    let interval = if is_blocked { POLL_INTERVAL_WHILE_BLOCKED } else { POLL_INTERVAL };
    let result: Result<()> = results.into_iter().collect();
    result.map(|()| Action::RequeueAfter(interval + POLL_TIME_PER_MACHINE * machines))
}

fn is_idle(step: &Step) -> bool {
    use UpgradePhase::{Blocked, Failed, Replacing, Upgrading};
    matches!(step, Step::Keep | Step::Report(Report { phase: Blocked | Failed | Replacing | Upgrading, .. }))
}

struct Applier<'a> {
    ctx: &'a Context,
    cluster: &'a ObjectKey,
    group: &'a Group,
    now: Timestamp,
}

impl Applier<'_> {
    async fn apply(&self, member: &Member, step: Step) -> Result<()> {
        let byo_machine = &member.byo_machine;
        match step {
            Step::Keep => Ok(()),
            Step::Clear => self.clear(member).await,
            Step::Record(node) => self.record(byo_machine, Some(&node)).await.map(drop),
            Step::Report(report) => {
                if report.phase == UpgradePhase::Verifying {
                    disruption::request_inspection_if_due(self.ctx, &member.machine).await?;
                }
                self.report(byo_machine, Some(report)).await
            }
            Step::Request(operation, report) => {
                self.update_host(member, |host| host.spec.operation = Some(*operation)).await?;
                if report.is_some() { self.report(byo_machine, report).await } else { Ok(()) }
            }
            Step::Disrupt(operation, target) => {
                let (phase, message) = match self.disrupt(member, *operation).await? {
                    Ok(()) => (UpgradePhase::Upgrading, "Upgrading the node: waiting for the agent".into()),
                    Err(waiting) => (UpgradePhase::Draining, waiting),
                };
                self.report(byo_machine, Some(Report { phase, message, target })).await
            }
            Step::Finish { node, report } => match self.restore(member, &node).await? {
                Ok(()) => self.report(&self.record(byo_machine, Some(&node)).await?, Some(report)).await,
                Err(message) => {
                    self.report(byo_machine, Some(Report { phase: UpgradePhase::Verifying, message, ..report })).await
                }
            },
            Step::CopyTaints => self.copy_taints(byo_machine).await,
        }
    }

    async fn apply_surge_step(&self, step: SurgeStep<'_>) -> Result<()> {
        match step {
            SurgeStep::StartUpdate(member) => {
                // KubeadmControlPlane writes kubeadm-config only in a pass in which no Machine is being updated.
                let wanted =
                    self.group.rollout.as_ref().map(|it| it.owner.machine_spec().version.parse::<KubernetesVersion>());
                let written = async { self.workload().await?.kubeadm_version().await };
                match written.await {
                    Ok(version) if Some(version.parse()) == wanted => {
                        disruption::annotate(self.ctx, &member.machine, json!({names::UPDATE_IN_PROGRESS: ""})).await
                    }
                    other => {
                        tracing::info!(cluster = %self.cluster, "waiting for kubeadm-config to have the new version: {other:?}");
                        Ok(())
                    }
                }
            }
            SurgeStep::Delete(machine) => {
                let seen = Preconditions { uid: machine.metadata.uid.clone(), resource_version: None };
                let api = rollout::machines(&self.ctx.client, machine.ns());
                let deleted = api.delete(machine.name(), &DeleteParams::default().preconditions(seen)).await;
                deleted.step("delete Machine", ObjectKey::of(machine)).map(drop)
            }
        }
    }

    async fn workload(&self) -> Result<WorkloadCluster, String> {
        disruption::connect(self.ctx, self.cluster).await
    }

    async fn disrupt(&self, member: &Member, operation: Operation) -> Result<Progress> {
        let machine = &member.machine;
        let connect = async {
            let workload = self.workload().await?;
            if let Some(version) = operation.kubernetes_version().filter(|_| machine.is_control_plane()) {
                workload.set_kubeadm_version(version).await?;
            }
            Ok(workload)
        };
        let workload = match connect.await {
            Ok(workload) => workload,
            Err(waiting) => return Ok(Err(waiting)),
        };
        let peers =
            self.group.members.iter().filter(|it| machine.is_control_plane() && it.machine.name() != machine.name());
        let peers: Vec<_> = peers.map(|peer| peer.machine.status.node_ref.name.clone()).collect();
        let draining = member.byo_machine.status.upgrade.as_ref().filter(|it| it.phase == UpgradePhase::Draining);
        if let Err(waiting) = disruption::check_peers(&workload, &peers).await {
            return Ok(Err(waiting));
        }
        disruption::begin(self.ctx, machine, Cause::Upgrade).await?;
        let progress = disruption::drain(&workload, machine, draining.map(|it| it.since.0)).await;
        if progress.is_ok() {
            self.update_host(member, |host| host.spec.operation = Some(operation)).await?;
        }
        Ok(progress)
    }

    async fn restore(&self, member: &Member, node: &NodeConfig) -> Result<Progress> {
        let machine = &member.machine;
        if member.is_disrupted() {
            disruption::forget_certificates_expiry(self.ctx, machine).await?;
            let progress = disruption::end(self.ctx, machine, Some(&node.version)).await?;
            if progress.is_err() {
                return Ok(progress);
            }
        }
        let set_version =
            |host: &mut ByoHost| host.spec.claim.iter_mut().for_each(|it| it.kubernetes_version = node.version.clone());
        self.update_host(member, set_version).await.map(Ok)
    }

    /// The status goes last, since it is what brings the machine back here after a failure.
    async fn clear(&self, member: &Member) -> Result<()> {
        let Member { machine, byo_machine, .. } = member;
        // KubeadmControlPlane leaves the version of an upgrade that was taken back in kubeadm-config.
        let was_taken_back =
            byo_machine.status.upgrade.as_ref().is_some_and(|it| it.kubernetes_version != machine.kubernetes_version());
        if was_taken_back && machine.is_control_plane() && !self.group.members.iter().any(|it| it.machine.is_outdated())
        {
            let repaired = async { self.workload().await?.set_kubeadm_version(&machine.spec.version).await };
            if let Err(cause) = repaired.await {
                tracing::warn!(cluster = %self.cluster, "{cause}");
                return Ok(());
            }
        }
        if member.operation().is_some() {
            self.update_host(member, |host| host.spec.operation = None).await?;
        }
        self.report(&self.record(byo_machine, None).await?, None).await
    }

    async fn copy_taints(&self, byo_machine: &ByoMachine) -> Result<()> {
        let Some(owner) = self.group.rollout.as_ref().map(|rollout| &rollout.owner) else { return Ok(()) };
        let taints = &owner.spec()["kubeadmConfigSpec"]["initConfiguration"]["nodeRegistration"]["taints"];
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": owner.object.metadata.resource_version},
            "spec": {"kubeadmConfigSpec": {"joinConfiguration": {"nodeRegistration": {"taints": taints}}}},
        }));
        let reference = &owner.reference;
        reference
            .api(&self.ctx.client)
            .patch(&reference.key.name, &patch_params(), &patch)
            .await
            .step("patch", reference)?;
        let note = format!("Copied the taints of {reference} from its initConfiguration to its joinConfiguration");
        self.ctx.events.publish(byo_machine, Event::normal("TaintsCopied", note));
        Ok(())
    }

    async fn update_host(&self, member: &Member, change: impl FnOnce(&mut ByoHost)) -> Result<()> {
        let Some(host) = &member.host else { return Ok(()) };
        let mut changed = host.clone();
        change(&mut changed);
        self.ctx.update_host(host, &changed.with_derived_fields()).await.map(drop)
    }

    async fn record(&self, byo_machine: &ByoMachine, node: Option<&NodeConfig>) -> Result<ByoMachine> {
        let mut recorded = byo_machine.clone();
        match node {
            Some(node) => recorded
                .metadata
                .annotations
                .get_or_insert_default()
                .insert(names::NODE_CONFIG.into(), json!(node).to_string()),
            None => {
                recorded.metadata.annotations.as_mut().and_then(|annotations| annotations.remove(names::NODE_CONFIG))
            }
        };
        self.ctx.byo_machines.update(byo_machine, &recorded).await
    }

    /// Writes or removes `status.upgrade` and its condition, and then an Event if the reason has changed.
    async fn report(&self, byo_machine: &ByoMachine, report: Option<Report>) -> Result<()> {
        let owner_generation = self.group.rollout.as_ref().map_or(0, |rollout| rollout.owner.generation());
        let updated = with_report(byo_machine, report, owner_generation, self.now);
        self.ctx.byo_machines.update_status(byo_machine, &updated).await?;
        let reason = updated
            .condition_reason(NODE_UP_TO_DATE)
            .filter(|it| byo_machine.condition_reason(NODE_UP_TO_DATE) != Some(*it));
        if let Some(reason) = reason {
            let event = if reason.needs_attention() { Event::warning } else { Event::normal };
            let event = event(reason.as_str(), updated.upgrade_message().to_owned());
            self.ctx.events.publish(byo_machine, events::of_machine(byo_machine, event));
        }
        Ok(())
    }
}

fn with_report(byo_machine: &ByoMachine, report: Option<Report>, owner_generation: i64, now: Timestamp) -> ByoMachine {
    let mut updated = byo_machine.clone();
    let Some(Report { phase, message, target }) = report else {
        updated.status.upgrade = None;
        updated.status.conditions.retain(|condition| condition.r#type != NODE_UP_TO_DATE);
        return updated;
    };
    let revision = target.revision();
    let unchanged = updated.status.upgrade.take().filter(|old| (old.phase, &old.revision) == (phase, &revision));
    let since = unchanged.map_or(Time(decide::whole_seconds(now)), |old| old.since);
    updated.status.upgrade =
        Some(UpgradeStatus { phase, since, kubernetes_version: target.version, revision, owner_generation });
    let mut condition = ConditionUpdate::mark_false(phase.reason(), message);
    if phase == UpgradePhase::Completed {
        condition.status = ConditionStatus::True;
    }
    updated.set_condition(NODE_UP_TO_DATE, &condition, now);
    updated
}
