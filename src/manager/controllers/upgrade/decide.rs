//! The next step for each machine of a cluster, as a pure function.
//!
//! All that can fail without harm comes before `Prepared`, while Cluster API has changed nothing and the user can
//! still take the change back. Once Cluster API has begun, the same checks are made again on what it has written.

use jiff::{SignedDuration, Timestamp};

use super::{
    checks,
    snapshot::{Group, Member, Rollout, Snapshot},
};
use crate::{
    api::{
        Object,
        core::Machine,
        operation::{Operation, OperationPhase, OperationType, Prepare, UpgradeNode},
        upgrade::UpgradePhase::{self, *},
    },
    manager::rollout::{NodeConfig, Owner},
};

const DEFAULT_NOTICE_SECONDS: i32 = 600;
/// Of one MachineDeployment, so that a mirror is not overrun.
const CONCURRENT_DOWNLOADS: usize = 10;
/// The first and the longest delay before another try, in seconds.
const PREPARE_RETRY: (i64, i64) = (5, 120);
/// A try may take a single node's API away.
const UPGRADE_RETRY: (i64, i64) = (30, 3600);
/// For how long a Machine may still be called outdated after its update.
const SETTLING_SECONDS: i64 = 10;
const TAINTS: &str = "joinConfiguration.nodeRegistration.taints";

/// The next `status.upgrade`, with the message of its condition.
#[derive(Clone, Debug)]
pub struct Report {
    pub phase: UpgradePhase,
    pub message: String,
    pub target: NodeConfig,
}

#[derive(Clone, Debug)]
pub enum Step {
    Keep,
    /// Remove all traces of an upgrade.
    Clear,
    Record(NodeConfig),
    Report(Report),
    /// Write `spec.operation`, and then this report, if there is one.
    Request(Box<Operation>, Option<Report>),
    /// Take the node out of service, and then request the operation.
    Disrupt(Box<Operation>, NodeConfig),
    /// Put the node back in service, record that it has `node`, and end Cluster API's update.
    Finish {
        node: NodeConfig,
        report: Report,
    },
    /// Copy the taints of a control plane's `initConfiguration` to its `joinConfiguration`.
    CopyTaints,
}

/// KubeadmControlPlane updates in place only once its surge Machine is a node, and then deletes another Machine. So
/// the surge Machine gets no host, and the manager takes both of these steps for it.
#[derive(Debug)]
pub enum SurgeStep<'a> {
    StartUpdate(&'a Member),
    Delete(&'a Machine),
}

/// One step for each of the group's members.
pub fn decide(snapshot: &Snapshot, group: &Group) -> Vec<Step> {
    let mut steps: Vec<_> = group.members.iter().map(|member| Case { snapshot, group, member }.decide()).collect();
    let is_downloading =
        |it: &&Member| it.operation().is_some_and(|(_, status)| status.phase == OperationPhase::Running);
    let mut downloads = group.members.iter().filter(is_downloading).count();
    for step in &mut steps {
        if let Step::Request(_, Some(report)) = step {
            downloads += 1;
            if downloads > CONCURRENT_DOWNLOADS {
                *step = Step::Report(Report { message: "Waiting for other hosts' downloads".into(), ..report.clone() });
            }
        }
    }
    // No node is disturbed while another is known to be unable to follow.
    let is_unprepared = |step: &Step| match step {
        Step::Report(report) => matches!(report.phase, Preparing | Blocked),
        Step::Record(_) | Step::Request(..) | Step::CopyTaints => true,
        Step::Keep | Step::Clear | Step::Disrupt(..) | Step::Finish { .. } => false,
    };
    if let Some(index) = steps.iter().position(is_unprepared) {
        for step in &mut steps {
            if let Step::Report(report @ Report { phase: Prepared, .. }) = step {
                let name = group.members[index].byo_machine.name();
                (report.phase, report.message) =
                    (Waiting, format!("Waiting for ByoMachine {name}, which is not prepared"));
            }
        }
    }
    steps
}

pub fn decide_on_surge<'a>(group: &'a Group, steps: &[Step]) -> Option<SurgeStep<'a>> {
    let surge = surge_machine(group).filter(|machine| !machine.is_deleting())?;
    if group.members.iter().any(|member| member.machine.is_updating()) {
        // Any earlier, KubeadmControlPlane would make another.
        return group.members.iter().any(|it| it.machine.awaits_update_hook()).then_some(SurgeStep::Delete(surge));
    }
    let prepared = group
        .members
        .iter()
        .zip(steps)
        .filter(|(_, step)| matches!(step, Step::Report(Report { phase: Prepared, .. })));
    prepared
        .map(|(member, _)| member)
        .min_by_key(|it| it.machine.metadata.creation_timestamp.clone())
        .map(SurgeStep::StartUpdate)
}

fn surge_machine(group: &Group) -> Option<&Machine> {
    let has_surged = |owner: &Owner| owner.is_control_plane() && group.size > owner.replicas();
    group.hostless.first().filter(|_| group.rollout.as_ref().is_some_and(|rollout| has_surged(&rollout.owner)))
}

/// A step that must come before the rest can be decided.
type Decided<T = ()> = Result<T, Box<Step>>;

fn report(phase: UpgradePhase, target: &NodeConfig, message: impl Into<String>) -> Step {
    Step::Report(Report { phase, message: message.into(), target: target.clone() })
}

/// Turns a check's objection into a report.
fn or_report(checked: Result<(), String>, phase: UpgradePhase, target: &NodeConfig) -> Decided {
    checked.map_err(|message| report(phase, target, message).into())
}

fn retry_delay((first, longest): (i64, i64), retries: i32) -> SignedDuration {
    SignedDuration::from_secs((first << retries.clamp(0, 16)).min(longest))
}

struct Case<'a> {
    snapshot: &'a Snapshot,
    group: &'a Group,
    member: &'a Member,
}

impl Case<'_> {
    fn decide(&self) -> Step {
        let Member { machine, own, .. } = self.member;
        let clear = if self.member.has_traces_of_an_upgrade() { Step::Clear } else { Step::Keep };
        if machine.is_deleting() || machine.is_paused_or_moving() || self.member.byo_machine.is_paused_or_moving() {
            return Step::Keep;
        }
        let Some(rollout) = &self.group.rollout else { return clear };
        let (recorded, desired) = (self.member.recorded(), rollout.desired.as_ref());
        let is_desired = |config: &NodeConfig| desired.is_ok_and(|desired| desired.revision() == config.revision());
        // An abandoned change that is wanted again looks finished to Cluster API.
        let lags =
            |own: &NodeConfig| is_desired(own) && recorded.as_ref().is_some_and(|it| it.upgrade_to(own).is_some());
        let rolls_out = machine.is_outdated() && self.snapshot.spec.upgrades_in_place() && rollout.owner.rolls_out();
        let decided = match (own, &recorded) {
            (Some(own), None) if self.member.is_being_upgraded() => {
                Ok(Step::Record(own.at_unknown_flags(self.member.node_version())))
            }
            (Some(own), Some(node)) if self.member.is_being_upgraded() || lags(own) => {
                self.carry_out(rollout, node, own)
            }
            _ if self.member.is_being_upgraded() => Ok(Step::Keep),
            _ if !rolls_out => Ok(clear),
            (None, None) => Ok(Step::Keep),
            (Some(own), None) => Ok(Step::Record(own.at_version(self.member.node_version()))),
            (_, Some(node))
                if is_desired(node)
                    && self.age_of(&[Completed], node).is_some_and(|it| it.as_secs() < SETTLING_SECONDS) =>
            {
                Ok(Step::Keep)
            }
            (_, Some(node)) => self.judge(rollout, node),
        };
        decided.unwrap_or_else(|step| *step)
    }

    /// Before Cluster API has begun: can `node` become what its owner wants, and is all ready for that?
    fn judge(&self, rollout: &Rollout, node: &NodeConfig) -> Decided<Step> {
        let Self { snapshot, group, member } = *self;
        let (owner, unknown) = (&rollout.owner, node.at_version(&rollout.owner.machine_spec().version));
        let target = rollout.desired.as_ref().map_err(|fault| report(Blocked, &unknown, fault))?;
        or_report(checks::versions(snapshot, member, &node.version, &target.version), Blocked, target)?;
        self.check_init_and_join(rollout, target)?;
        let mut causes = node.fixed_differences(target);
        causes.extend(owner.forced_rollout(&member.machine, snapshot.now).map(String::from));
        if !causes.is_empty() {
            return Ok(self.announce_replacement(target, &causes.join(", ")));
        }
        if !snapshot.has_extension {
            return Ok(report(
                Blocked,
                target,
                "Cluster API does not know the provider's hooks. Run `byohctl in-place enable`",
            ));
        }
        if !owner.allows_unavailable() {
            let message = format!(
                "{} would replace a machine, since none may be unavailable. Set its maxUnavailable to 1 and its maxSurge to 0",
                owner.reference
            );
            return Ok(report(Blocked, target, message));
        }
        if let Some(work) = node.upgrade_to(target) {
            or_report(checks::is_idle(member), Waiting, target)?;
            or_report(checks::host(member, &work), Blocked, target)?;
            self.prepare(&work, target)?;
        }
        or_report(checks::turn(snapshot, group, member, &target.version), Waiting, target)?;
        Ok(report(Prepared, target, "Prepared. Waiting for Cluster API to choose this machine"))
    }

    /// Cluster API records an updated first node as one that has joined, whatever it really has.
    fn check_init_and_join(&self, rollout: &Rollout, target: &NodeConfig) -> Decided {
        let for_init = rollout.desired_for_init.as_ref().filter(|_| self.member.is_made_by_init);
        let differences = for_init.map(|it| it.differences(target)).unwrap_or_default();
        let join = &rollout.owner.spec()["kubeadmConfigSpec"]["joinConfiguration"];
        if differences.is_empty() {
            Ok(())
        } else if differences == [TAINTS]
            && join["nodeRegistration"]["taints"].is_null()
            && rollout.owner.replicas() == 1
        {
            Err(Step::CopyTaints.into())
        } else {
            let message = format!(
                "The initConfiguration and the joinConfiguration of {} differ in {}. Make them agree",
                rollout.owner.reference,
                differences.join(", ").replace("joinConfiguration.", "")
            );
            Err(report(Blocked, target, message).into())
        }
    }

    fn announce_replacement(&self, target: &NodeConfig, causes: &str) -> Step {
        let Self { snapshot, group, member } = *self;
        let cause = format!("A change of {causes} cannot be made in place");
        if checks::holds_the_endpoint(snapshot, group, member) {
            let message = format!(
                "{cause}, and replacing this machine would lose the cluster, so it runs on as it is. Undo that change"
            );
            return report(Blocked, target, message);
        }
        let notice = SignedDuration::from_secs(
            snapshot.spec.replacement_notice_seconds.unwrap_or(DEFAULT_NOTICE_SECONDS).into(),
        );
        let announced_for = self.age_of(&[ReplacementAnnounced], target);
        if announced_for >= Some(notice) || self.age_of(&[Replacing], target).is_some() {
            return report(
                Replacing,
                target,
                format!("{cause}, so Cluster API replaces this machine, which wipes its node"),
            );
        }
        let due = whole_seconds(snapshot.now) - announced_for.unwrap_or_default() + notice;
        let message = format!(
            "{cause}. From {due} on, this machine will be replaced and its node wiped. To keep it, undo that change"
        );
        report(ReplacementAnnounced, target, message)
    }

    /// Passes once the host has all that `work` needs.
    fn prepare(&self, work: &UpgradeNode, target: &NodeConfig) -> Decided {
        let (version, now) = (&work.kubernetes_version, self.snapshot.now);
        let Some(host) = self.member.host.as_ref().filter(|_| !version.is_empty()) else { return Ok(()) };
        let request = |retries, report| {
            let prepare = Prepare { kubernetes_version: version.clone(), ..Prepare::default() };
            Step::Request(self.for_the_claim(Operation::prepare(prepare, now), retries), report)
        };
        let preparing = |step: &str| Report {
            phase: Preparing,
            message: format!("Host {} prepares {version}: {step}", host.name()),
            target: target.clone(),
        };
        let Some((operation, status)) =
            self.member.operation().filter(|(it, _)| it.kubernetes_version() == Some(version))
        else {
            return Err(request(0, Some(preparing("waiting for the agent"))).into());
        };
        let is_blocked = self.age_of(&[Blocked], target).is_some();
        let is_due = now.duration_since(operation.requested_at.0) >= retry_delay(PREPARE_RETRY, operation.retries);
        Err(Box::new(match status.phase {
            _ if operation.r#type == OperationType::UpgradeNode => return Ok(()),
            OperationPhase::Succeeded => return Ok(()),
            // The last failure stays on show while it is tried again.
            OperationPhase::Running if operation.retries > 0 && is_blocked => {
                report(Blocked, target, self.member.byo_machine.upgrade_message())
            }
            OperationPhase::Running => Step::Report(preparing(&status.message)),
            OperationPhase::Failed if is_blocked && is_due => request(operation.retries.saturating_add(1), None),
            OperationPhase::Failed => {
                let message = format!(
                    "Host {} cannot prepare {version}: {}\nThe node is not disturbed. Fix the cause, or set the version back",
                    host.name(),
                    status.message
                );
                report(Blocked, target, message)
            }
        }))
    }

    /// Cluster API has written `target` into the machine's objects, and waits for the node to have it.
    fn carry_out(&self, rollout: &Rollout, node: &NodeConfig, target: &NodeConfig) -> Decided<Step> {
        let Self { snapshot, group, member } = *self;
        let attempt = member.operation().filter(|(it, _)| it.r#type == OperationType::UpgradeNode);
        if let Some((_, status)) = attempt.as_ref().filter(|(_, status)| status.phase == OperationPhase::Running) {
            let offline = if member.is_online { "" } else { ". The host is offline, and resumes when it is back" };
            return Ok(report(Upgrading, target, format!("Upgrading the node: {}{offline}", status.message)));
        }
        if let Some(surge) = surge_machine(group) {
            return Ok(report(
                Waiting,
                target,
                format!("Waiting for the surge Machine {} to be deleted", surge.name()),
            ));
        }
        let (work, fixed) = (node.upgrade_to(target), node.fixed_differences(target));
        let attempt = attempt.filter(|(it, _)| it.upgrade_node == work);
        let has_succeeded = attempt.as_ref().is_some_and(|(_, status)| status.phase == OperationPhase::Succeeded);
        if fixed.is_empty() && (work.is_none() || has_succeeded) {
            return Ok(self.finish(
                target,
                Completed,
                target,
                format!("The node has {} and its settings", target.version),
            ));
        }
        let is_partial = attempt.as_ref().is_some_and(|(_, status)| status.partial);
        let can_abandon =
            |it: &NodeConfig| it.revision() != target.revision() && (!is_partial || it.version == target.version);
        if rollout.desired.as_ref().is_ok_and(can_abandon) {
            return Ok(self.finish(node, Abandoned, target, "The change was taken back. The node is as it was".into()));
        }
        let Some(work) = work.filter(|_| fixed.is_empty()) else {
            return Ok(report(
                Blocked,
                target,
                format!("A change of {} cannot be made in place. Undo it", fixed.join(", ")),
            ));
        };
        or_report(checks::versions(snapshot, member, &node.version, &target.version), Blocked, target)?;
        or_report(checks::is_idle(member), Waiting, target)?;
        or_report(checks::host(member, &work), Blocked, target)?;
        self.prepare(&work, target)?;
        if let Some((failed, status)) = &attempt {
            let delay = retry_delay(UPGRADE_RETRY, failed.retries);
            let has_waited =
                self.age_of(&[Failed], target) >= Some(delay) || self.age_of(&[Waiting, Draining], target).is_some();
            // The status may be from before this attempt.
            if !has_waited || snapshot.now.duration_since(failed.requested_at.0) < delay {
                let way_back = if is_partial { "" } else { ", or take the change back" };
                let message = format!("{}\nIt is tried again after {delay:#}. Fix the cause{way_back}", status.message);
                return Ok(report(Failed, target, message));
            }
        }
        or_report(checks::turn(snapshot, group, member, &target.version), Waiting, target)?;
        let retries = attempt.map_or(0, |(failed, _)| failed.retries.saturating_add(1));
        Ok(Step::Disrupt(self.for_the_claim(Operation::upgrade_node(work, snapshot.now), retries), target.clone()))
    }

    /// The Machine loses its shield only when Cluster API too sees it as healthy.
    fn finish(&self, node: &NodeConfig, phase: UpgradePhase, target: &NodeConfig, message: String) -> Step {
        let machine = &self.member.machine;
        if self.member.is_disrupted() && checks::unhealthy(self.group).contains(&machine.name()) {
            return report(Verifying, target, "Waiting for the Machine's conditions to show a healthy node");
        }
        Step::Finish { node: node.clone(), report: Report { phase, message, target: target.clone() } }
    }

    fn for_the_claim(&self, operation: Operation, retries: i32) -> Box<Operation> {
        let claim_id = self.member.byo_machine.spec.pick.as_ref().map(|pick| pick.claim_id.clone()).unwrap_or_default();
        Box::new(Operation { claim_id, retries, ..operation })
    }

    /// For how long the machine has been in one of these phases on its way to `target`, if it is.
    fn age_of(&self, phases: &[UpgradePhase], target: &NodeConfig) -> Option<SignedDuration> {
        let status = self.member.byo_machine.status.upgrade.as_ref()?;
        let is_in_phase = phases.contains(&status.phase) && status.revision == target.revision();
        is_in_phase.then(|| whole_seconds(self.snapshot.now).duration_since(status.since.0))
    }
}

/// As the API server stores times.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
