//! The ByoHost controller. It derives a host's RBAC, labels and status, and removes a claim that has been released.

pub mod access;
mod etcd;
mod operation;
pub mod status;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{claim, context::Context, events, live_api_server::LiveApiServer};
use crate::{
    api::{
        Object,
        condition::{ConditionUpdate, Conditions, ETCD_SNAPSHOT_SUCCEEDED, OPERATION_SUCCEEDED, READY},
        host::{ByoHost, Release},
        reason::Reason,
    },
    manager::{
        legacy,
        runtime::{Action, Event, ObjectKey, Result},
    },
};

/// How long a status write waits for a claim that is about to be written.
const TIME_TO_CLAIM: Duration = Duration::from_secs(1);

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(mut host) = ctx.hosts.get(&key) else {
        return access::revoke(&ctx, &key).await.map(|()| Action::AwaitChange);
    };
    if !ctx.manages(&host) || host.is_moving_out() {
        return Ok(Action::AwaitChange);
    }
    let adoption = ctx.legacy.adopt_host(&host).await;
    if let Ok(Some(adopted)) = &adoption {
        host = adopted.clone();
    }
    let named = host.spec.claim.as_ref().map(|it| ObjectKey::new(host.machine_namespace(), &it.holder.byo_machine));
    let named = named.and_then(|key| ctx.byo_machines.get(&key));
    let is_about_to_pick = named.as_ref().is_some_and(|byo_machine| legacy::is_about_to_pick(byo_machine, &host));
    let holder = named.filter(|byo_machine| byo_machine.claim_on(&host).is_some());
    let held = holder.is_some() || is_about_to_pick;

    let written = match adoption {
        Ok(_) => update_access_and_spec(&ctx, &mut host, held).await,
        Err(error) => Err(error),
    };
    let (now, connectivity) = (Timestamp::now(), ctx.scheduler.liveness.of(&key));
    let release = host.spec.claim.as_ref().and_then(|claim| claim.release.as_ref());
    let time_left = release.map(|release| release_time_left(&ctx, release, now));
    let mut state = status::state(&host, connectivity, held, time_left == Some(Duration::ZERO));
    match &written {
        Err(error) if error.is_stale() => return written.map(|_| Action::AwaitChange),
        Err(error) => state.ready = ConditionUpdate::mark_false(Reason::RequestFailed, format!("Will retry: {error}")),
        Ok(_) => {}
    }

    let mut updated = status::updated(&host, &state, connectivity, holder.as_ref(), now);
    if let Ok(plan_fault) = &written {
        let operation = operation::condition(&host, plan_fault.clone());
        for (r#type, condition) in [(OPERATION_SUCCEEDED, operation), (ETCD_SNAPSHOT_SUCCEEDED, etcd::condition(&host))]
        {
            match condition {
                Some(condition) => updated.set_condition(r#type, &condition, now),
                None => updated.status.conditions.retain(|condition| condition.r#type != r#type),
            }
        }
    }
    if !host.agent_features().journal {
        // The agent keeps its progress in the same list of conditions, which a late write would erase.
        ctx.hosts.update_status(&host, &updated).await?;
    } else if written.is_ok() && updated != host && ctx.scheduler.is_being_claimed(&key) {
        // A write now would make the claim fail with a conflict, and the claim changes the status again anyway.
        return Ok(Action::RequeueAfter(TIME_TO_CLAIM));
    } else {
        ctx.hosts.merge_status(&host, &updated).await?;
    }
    if let Some(event) = transition_event(&host, &state.ready) {
        ctx.events.publish(&host, events::of_host(&host, event));
    }
    written.map(|_| time_left.filter(|left| !left.is_zero()).into())
}

/// Leaves the host's latest version in `host`, also when a later write fails. Returns why its operation can have no
/// plan, if it can have none.
async fn update_access_and_spec(ctx: &Context, host: &mut ByoHost, held: bool) -> Result<Option<String>> {
    access::grant(ctx, host, held).await?;
    if host.has_paused_annotation() {
        return Ok(None);
    }
    if !held && let Some(free) = claim::remove_released_claim(&LiveApiServer::for_host(ctx, host), host).await? {
        let event = Event::normal("ByoHostReleaseSucceeded", "The host is clean and can be claimed again");
        ctx.events.publish(&free, events::of_host(host, event));
        *host = free;
    }
    let mut wanted = host.with_derived_fields();
    wanted.spec.etcd_snapshots = etcd::policy(ctx, host);
    let plan_fault = operation::update(ctx, &mut wanted).await?;
    // The agent reads the plan as soon as the spec names it.
    if operation::readable_secret(&wanted) != operation::readable_secret(host) {
        access::grant(ctx, &wanted, held).await?;
    }
    *host = ctx.update_host(host, &wanted).await?;
    Ok(plan_fault)
}

/// How much of `--release-timeout` remains.
pub fn release_time_left(ctx: &Context, release: &Release, now: Timestamp) -> Duration {
    let waited = Duration::try_from(now.duration_since(release.requested_at.0)).unwrap_or_default();
    ctx.settings.release_timeout.saturating_sub(waited)
}

fn transition_event(before: &ByoHost, ready: &ConditionUpdate) -> Option<Event> {
    match (before.condition_reason(READY), ready.reason) {
        (Some(was), reason) if was == reason => None,
        (Some(Reason::Bootstrapping | Reason::CloudInitExecutionFailed), Reason::Provisioned) => {
            Some(Event::normal("BootstrapK8sNodeSucceeded", "The host is a node"))
        }
        (_, reason) => reason.needs_attention().then(|| Event::warning(reason.as_str(), &ready.message)),
    }
}
