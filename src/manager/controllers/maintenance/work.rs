//! The next step on a host that a ByoMaintenance has locked, as a pure function.

use jiff::Timestamp;

use super::job;
use crate::{
    api::{
        Object,
        core::Machine,
        host::ByoHost,
        maintenance::{Action, ByoMaintenance, Lock, LockStage},
        operation::{Operation, OperationPhase, Reboot},
    },
    manager::controllers::disruption::{self, Cause},
};

#[derive(Clone, Debug)]
pub struct Work {
    pub now: Timestamp,
    pub host: ByoHost,
    pub lock: Lock,
    /// `None` once it is deleted, or asks for other work.
    pub job: Option<ByoMaintenance>,
    pub is_online: bool,
    /// The host, its machine or its cluster is paused, or is being moved.
    pub is_paused: bool,
    /// Why the job could not start on this host now, the lock aside.
    pub obstacle: Option<String>,
    /// If the action takes a node out of service.
    pub node: Option<Node>,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub machine: Machine,
    /// The Nodes of the other members of its control plane.
    pub peers: Vec<String>,
    /// By the Machine's conditions.
    pub is_healthy: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(String),
    /// Mark the Machine. The next pass lists the Machines again, so of two that mark at once neither goes on.
    Mark,
    /// Drain the node, if it is one and is to be rebooted, and then request the operation.
    Request {
        operation: Box<Operation>,
        deadline: Timestamp,
    },
    /// The operation has succeeded. The host is done if its Node shows that too.
    Verify {
        etcd_container: Option<String>,
        is_overdue: bool,
    },
    Fail(String),
    /// Take the operation back, if there is one, and go on to `Unlock`.
    WindDown,
    /// Put the node back in service, and remove the lock.
    Unlock,
}

impl Work {
    /// The node, if a ByoMaintenance has marked its Machine.
    pub fn marked_node(&self) -> Option<&Node> {
        self.node.as_ref().filter(|node| matches!(disruption::cause(&node.machine), Some(Cause::Maintenance(_))))
    }

    pub fn decide(&self) -> Step {
        if self.is_paused {
            return Step::Wait("It is held, since it or its cluster is paused".into());
        }
        match &self.lock.stage {
            LockStage::Draining => self.before_the_operation(),
            LockStage::Operating { deadline, etcd_container } => {
                self.during_the_operation(self.now > *deadline, etcd_container)
            }
            LockStage::Returning => {
                let reported = self.host.agent().and_then(|agent| agent.operation.as_ref());
                let is_running =
                    reported.is_some_and(|it| it.id == self.lock.operation_id && it.phase == OperationPhase::Running);
                match self.marked_node() {
                    Some(_) if is_running => Step::Wait("Waiting for the agent to end the operation".into()),
                    Some(node) if !node.is_healthy && !node.machine.is_deleting() => Step::Wait(format!(
                        "Machine {} stays shielded from health checks until it is healthy, or is deleted",
                        node.machine.name()
                    )),
                    Some(_) | None => Step::Unlock,
                }
            }
        }
    }

    fn before_the_operation(&self) -> Step {
        let goes_on = |job: &&ByoMaintenance| {
            job::halt(job, self.now).is_none()
                && job.spec.selects(&self.host)
                && job.spec.skips(&self.host, self.now).is_none()
        };
        let Some(job) = self.job.as_ref().filter(goes_on).filter(|_| self.obstacle.is_none()) else {
            return Step::WindDown;
        };
        if self.node.is_some() && self.marked_node().is_none() {
            return Step::Mark;
        }
        let spec = &job.spec;
        let reboot = || Reboot {
            hook_timeout_seconds: spec.timeout().as_secs().try_into().unwrap_or(i32::MAX),
            // A standing job would otherwise reboot such a host for ever.
            clears_requirement: spec.standing,
        };
        let operation = Operation {
            id: self.lock.operation_id.clone(),
            requested_by: format!("ByoMaintenance {}", job.name()),
            claim_id: self.host.holder().map(|holder| holder.id.clone()).unwrap_or_default(),
            reboot: (spec.action == Action::Reboot).then(reboot),
            upgrade_agent: spec.agent.clone(),
            ..Operation::new(spec.action.operation_type(), self.now)
        };
        let deadline = self.now.saturating_add(spec.timeout()).unwrap_or(Timestamp::MAX);
        Step::Request { operation: Box::new(operation), deadline }
    }

    fn during_the_operation(&self, is_overdue: bool, etcd_container: &Option<String>) -> Step {
        let is_released = self.host.spec.claim.as_ref().is_some_and(|claim| claim.release.is_some());
        let Some(status) = self.host.operation_status().filter(|it| it.id == self.lock.operation_id && !is_released)
        else {
            return Step::WindDown;
        };
        let waiting = match status.phase {
            OperationPhase::Failed => return Step::Fail(status.message),
            OperationPhase::Succeeded if self.marked_node().is_none_or(|node| node.is_healthy) => {
                return Step::Verify { etcd_container: etcd_container.clone(), is_overdue };
            }
            OperationPhase::Succeeded => "Waiting for the Machine's conditions to show a healthy node".into(),
            OperationPhase::Running => {
                let offline = if self.is_online { "" } else { ". The host is offline" };
                format!("{}: {}{offline}", <&str>::from(self.lock.action.operation_type()), status.message)
            }
        };
        if is_overdue { Step::Fail(timed_out(&waiting)) } else { Step::Wait(waiting) }
    }
}

pub fn timed_out(waiting: &str) -> String {
    format!("spec.timeoutSeconds has passed. {waiting}")
}
