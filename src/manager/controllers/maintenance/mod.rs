//! The ByoMaintenance controller. It reconciles a whole namespace, since its jobs share hosts and control planes.
//!
//! A job starts on a host by writing a lock on the ByoHost (`job`). From then on the lock drives the work (`work`), so
//! a node is put back in service even if its job is deleted.

mod apply;
mod job;
mod observe;
#[cfg(test)]
mod tests;
mod work;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;

use self::{apply::Outcome, observe::Observer, work::Work};
use super::{context::Context, events};
use crate::{
    api::{
        Object,
        condition::{Conditions, READY},
        host::random_id,
        maintenance::{ByoMaintenance, Failure, Lock, LockStage, MaintenancePhase},
        reason::Reason,
    },
    manager::runtime::{Action, Event, ObjectKey, Result},
};

/// No watch shows a drain's progress, or a Machine's health.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const CONCURRENT_HOSTS: usize = 8;

/// For each locked host, what is happening there.
type Activities = BTreeMap<String, String>;

pub async fn reconcile(ctx: Arc<Context>, namespace: ObjectKey) -> Result<Action> {
    let (mut observer, mut works) = (Observer::new(&ctx, &namespace), Vec::new());
    for host in ctx.indexes.locked_hosts_by_namespace.names(&namespace) {
        works.extend(observer.work(&host).await?);
    }
    let steps: Vec<_> = works.iter().map(|work| apply::step(&ctx, work, work.decide())).collect();
    let outcomes: Vec<_> = stream::iter(steps).buffered(CONCURRENT_HOSTS).collect().await;

    let (mut activities, mut results) = (Activities::new(), Vec::new());
    for (work, outcome) in works.iter().zip(outcomes) {
        let activity = match outcome {
            Ok(Outcome::Going(activity)) => Ok(activity),
            Ok(Outcome::Ended(result)) => record(&ctx, work, result).await,
            Err(error) => Err(error),
        };
        let shown = match &activity {
            Ok(activity) => activity.clone(),
            Err(error) if error.is_stale() => String::new(),
            Err(error) => format!("Will retry: {error}"),
        };
        activities.insert(work.host.name().into(), shown);
        results.push(activity.map(|_| Some(POLL_INTERVAL)));
    }
    let mut jobs = ctx.indexes.maintenances_by_namespace.names(&namespace);
    jobs.sort();
    for job in jobs.iter().filter_map(|name| ctx.maintenances.get(&namespace.sibling(name))) {
        if ctx.manages(&job) && !job.is_moving_out() && !has_reported_its_end(&job) {
            results.push(reconcile_job(&ctx, &mut observer, job, &activities).await);
        }
    }
    let requeues: Vec<_> = results.into_iter().collect::<Result<_>>()?;
    Ok(requeues.into_iter().flatten().min().into())
}

fn has_reported_its_end(job: &ByoMaintenance) -> bool {
    let is_current = job.condition(READY).is_some_and(|ready| ready.observed_generation == job.metadata.generation);
    job.progress().completed && is_current && job.status.phase == Some(MaintenancePhase::Succeeded)
}

/// The job learns the result before the lock forgets it.
async fn record(ctx: &Context, work: &Work, result: Result<(), String>) -> Result<String> {
    let (name, key) = (work.host.name(), ObjectKey::new(work.host.ns(), &work.lock.maintenance));
    if let Some(job) = ctx.maintenances.get(&key).filter(|job| job.revision() == work.lock.revision) {
        let mut progress = job.progress();
        let event = match result {
            Ok(()) => {
                if !job.spec.standing {
                    progress.add_done(name);
                }
                Event::normal("HostDone", format!("Host {name} is done"))
            }
            Err(message) => {
                let event = Event::warning(Reason::MaintenanceFailed.as_str(), format!("Host {name}: {message}"));
                progress.failure.get_or_insert(Failure { host: name.into(), message, retry: job.spec.retry });
                event
            }
        };
        ctx.maintenances.update(&job, &job.with_progress(&progress)).await?;
        ctx.events.publish(&job, events::of_host(&work.host, event));
    }
    apply::wind_down(ctx, work).await
}

/// Returns when to look at the job again, even if nothing changes.
async fn reconcile_job(
    ctx: &Context,
    observer: &mut Observer<'_>,
    mut job: ByoMaintenance,
    activities: &Activities,
) -> Result<Option<Duration>> {
    let now = Timestamp::now();
    let plan = job::decide(&job, observer.targets(&job, activities, now).await?, now);
    for host in plan.start.iter().filter_map(|name| ctx.hosts.get(&ObjectKey::new(job.ns(), name))) {
        let lock = Lock {
            maintenance: job.name().into(),
            revision: job.revision(),
            action: job.spec.action,
            operation_id: random_id(),
            stage: LockStage::Draining,
        };
        let mut locked = host.clone();
        locked.set_maintenance_lock(Some(&lock));
        ctx.update_host(&host, &locked).await?;
    }
    if plan.status.phase == Some(MaintenancePhase::Succeeded) {
        let mut progress = job.progress();
        progress.completed = true;
        job = ctx.maintenances.update(&job, &job.with_progress(&progress)).await?;
    }
    let mut updated = ByoMaintenance { status: plan.status, ..job.clone() };
    updated.status.conditions.clone_from(&job.status.conditions);
    updated.set_condition(READY, &plan.ready, now);
    ctx.maintenances.update_status(&job, &updated).await?;
    Ok(plan.requeue_after)
}
