//! Carries out one step on a locked host.

use jiff::Timestamp;

use super::{
    job::STARTING,
    work::{self, Node, Step, Work},
};
use crate::{
    api::{
        Object,
        host::ByoHost,
        maintenance::{Action, Lock, LockStage},
        operation::Operation,
    },
    manager::{
        controllers::{
            context::Context,
            disruption::{self, Cause, Progress},
        },
        runtime::{ObjectKey, Result},
        workload::WorkloadCluster,
    },
};

const RETURNING: &str = "Putting it back in service";

pub enum Outcome {
    /// What is happening, or what is waited for.
    Going(String),
    Ended(Result<(), String>),
}

pub async fn step(ctx: &Context, work: &Work, step: Step) -> Result<Outcome> {
    if let Some(node) = work.marked_node().filter(|_| !work.is_paused && matches!(step, Step::Wait(_))) {
        disruption::request_inspection_if_due(ctx, &node.machine).await?;
    }
    Ok(match step {
        Step::Wait(waiting) => Outcome::Going(waiting),
        Step::Mark => {
            if let Some(node) = &work.node {
                disruption::begin(ctx, &node.machine, Cause::Maintenance(&work.lock.maintenance)).await?;
            }
            Outcome::Going(STARTING.into())
        }
        Step::Request { operation, deadline } => Outcome::Going(request(ctx, work, *operation, deadline).await?),
        Step::Verify { etcd_container, is_overdue } => match verify(ctx, work, etcd_container).await? {
            Ok(()) => Outcome::Ended(Ok(())),
            Err(waiting) if is_overdue => Outcome::Ended(Err(work::timed_out(&waiting))),
            Err(waiting) => Outcome::Going(waiting),
        },
        Step::Fail(cause) => Outcome::Ended(Err(cause)),
        Step::WindDown => Outcome::Going(wind_down(ctx, work).await?),
        Step::Unlock => Outcome::Going(unlock(ctx, work).await?),
    })
}

async fn workload(ctx: &Context, Node { machine, .. }: &Node) -> Result<WorkloadCluster, String> {
    disruption::connect(ctx, &ObjectKey::new(machine.ns(), &machine.spec.cluster_name)).await
}

async fn request(ctx: &Context, work: &Work, operation: Operation, deadline: Timestamp) -> Result<String> {
    let drained = async {
        let Some(node) = &work.node else { return Ok(None) };
        let workload = workload(ctx, node).await?;
        disruption::check_peers(&workload, &node.peers).await?;
        if work.lock.action != Action::Reboot {
            return Ok(None);
        }
        disruption::drain(&workload, &node.machine, None).await?;
        workload.etcd_container(&node.machine.status.node_ref.name).await
    };
    let etcd_container = match drained.await {
        Ok(container) => container,
        Err(waiting) => return Ok(waiting),
    };
    let mut asked = at_stage(work, LockStage::Operating { deadline, etcd_container });
    asked.spec.operation = Some(operation);
    ctx.update_host(&work.host, &asked).await.map(|_| "Waiting for the agent".into())
}

/// A Node and its pods keep the status from before a reboot for a while, so these must show that they are new.
async fn verify(ctx: &Context, work: &Work, old_etcd: Option<String>) -> Result<Progress> {
    if let Some(node) = work.node.as_ref().filter(|_| work.lock.action == Action::RenewCertificates) {
        disruption::forget_certificates_expiry(ctx, &node.machine).await?;
    }
    let Some(node) = work.marked_node() else { return Ok(Ok(())) };
    let name = &node.machine.status.node_ref.name;
    let checked = async {
        let workload = workload(ctx, node).await?;
        workload.check_boot_id(name, &work.host.status.report.boot.id).await?;
        if old_etcd.is_some() && workload.etcd_container(name).await? == old_etcd {
            return Err(format!("Waiting for etcd on Node {name} to start again"));
        }
        workload.check_node(name, None).await
    };
    Ok(checked.await)
}

/// An operation that stayed in the spec would be carried out by a host that comes back later, with no drain.
pub async fn wind_down(ctx: &Context, work: &Work) -> Result<String> {
    let mut returning = at_stage(work, LockStage::Returning);
    returning.spec.operation.take_if(|operation| operation.id == work.lock.operation_id);
    ctx.update_host(&work.host, &returning).await.map(|_| RETURNING.into())
}

async fn unlock(ctx: &Context, work: &Work) -> Result<String> {
    if let Some(node) = work.marked_node().filter(|node| !node.machine.is_deleting())
        && let Err(waiting) = disruption::end(ctx, &node.machine, None).await?
    {
        return Ok(waiting);
    }
    let mut unlocked = work.host.clone();
    unlocked.set_maintenance_lock(None);
    ctx.update_host(&work.host, &unlocked).await.map(|_| RETURNING.into())
}

fn at_stage(work: &Work, stage: LockStage) -> ByoHost {
    let mut host = work.host.clone();
    host.set_maintenance_lock(Some(&Lock { stage, ..work.lock.clone() }));
    host
}
