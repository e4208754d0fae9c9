//! The ByoMachine controller.

mod delete;
mod environment;
pub mod installer;
mod outcome;
pub mod placement;
pub mod provision;
mod status;
mod surge;
mod unassigned;

use std::sync::Arc;

use jiff::Timestamp;

use self::{environment::LiveEnvironment, outcome::Outcome, placement::Owners, provision::Snapshot};
use super::{context::Context, events, live_api_server::LiveApiServer};
use crate::{
    api::{
        Object,
        condition::{ConditionUpdate, Conditions, HOST_READY},
        core::{Cluster, Machine},
        machine::ByoMachine,
        names,
        reason::Reason,
    },
    manager::{
        legacy::PickRecovery,
        runtime::{Action, Event, ObjectKey, Result},
        scheduler::{HostRequest, Priority, QueuePosition},
    },
};

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let position = ctx.scheduler.position(&key);
    let byo_machine = ctx.byo_machines.get(&key).filter(|it| ctx.manages(it) && !it.is_moving_out());
    if byo_machine.as_ref().is_none_or(|it| it.is_deleting() || it.is_done_with_node()) {
        ctx.workload.unsubscribe(&key);
    }
    let Some(mut byo_machine) = byo_machine else { return Ok(Action::AwaitChange) };
    let machine = byo_machine.cluster_api_owner("Machine").and_then(|name| ctx.machines.get(&key.sibling(name)));
    let cluster = machine.as_ref().map(|it| it.spec.cluster_name.as_str()).or(byo_machine.label(names::CLUSTER_NAME));
    let cluster = cluster.and_then(|name| ctx.clusters.get(&key.sibling(name)));

    // Also while paused: people pause their clusters for an upgrade, and a host with no holder would show as Orphaned.
    let recovery = ctx.legacy.recover_pick(&byo_machine, machine.as_ref(), cluster.as_ref()).await;
    if let Ok(PickRecovery::Recovered(recovered)) = &recovery {
        byo_machine = (**recovered).clone();
    }
    if byo_machine.has_paused_annotation() || cluster.as_ref().is_some_and(Cluster::is_paused) {
        ctx.byo_machines.update_status(&byo_machine, &status::paused(&byo_machine, Timestamp::now())).await?;
        return recovery.map(|_| Action::AwaitChange);
    }

    let result = match (recovery, machine, cluster) {
        (Err(error), ..) => Err(error),
        (Ok(PickRecovery::WaitingForHost(condition)), ..) => Ok(condition.into()),
        _ if byo_machine.is_deleting() => delete::run(&ctx, &mut byo_machine).await,
        (_, Some(machine), Some(cluster)) => {
            return provision(&ctx, &position, byo_machine, owners(&ctx, machine, cluster)).await;
        }
        _ => Ok(Outcome::waiting(
            Reason::WaitingForOwner,
            "Waiting for a Machine of an existing Cluster to own this object",
        )),
    };
    report(&ctx, &byo_machine, None, result).await
}

fn owners(ctx: &Context, machine: Machine, cluster: Cluster) -> Owners {
    let cluster_has_nodes = !ctx.indexes.nodes_by_cluster.is_empty_for(&ObjectKey::of(&cluster));
    Owners { byo_cluster: ctx.byo_cluster_of(&cluster), machine, cluster, cluster_has_nodes }
}

async fn provision(
    ctx: &Context,
    position: &QueuePosition<'_>,
    byo_machine: ByoMachine,
    owners: Owners,
) -> Result<Action> {
    let was_node = byo_machine.provider_id().is_some();
    let had_host = was_node || ctx.host_held_by(&byo_machine).is_some();
    let environment = LiveEnvironment {
        ctx,
        api_server: LiveApiServer::for_machine(ctx, &byo_machine),
        position,
        byo_machine: &ObjectKey::of(&byo_machine),
        cluster: ObjectKey::of(&owners.cluster),
    };
    let mut snapshot = Snapshot::new(byo_machine, owners, ctx.settings.watch_filter.clone(), Timestamp::now());
    let result = match unassigned::observe(ctx, &mut snapshot).await {
        Ok(()) => provision::run(&environment, &mut snapshot).await,
        Err(error) => Err(error),
    };

    let (byo_machine, host) = (&snapshot.byo_machine, snapshot.held_host());
    if let Some(host) = host.filter(|_| snapshot.owners.machine.is_deleting()) {
        ctx.scheduler.host_is_leaving(&ObjectKey::of(host));
    }
    // Both durations end with a write to a spec, which happens once. A status is written again after a move.
    if !had_host && host.is_some() {
        ctx.durations.claimed(byo_machine, Timestamp::now());
    }
    if !was_node && byo_machine.provider_id().is_some() {
        ctx.durations.provisioned(byo_machine, Timestamp::now());
    }
    let host = host.map(|host| status::HeldHost { host, failure_domain: snapshot.owners.failure_domain_of(host) });
    report(ctx, byo_machine, host, result).await
}

/// Writes the status, and then an Event if the reason has changed.
async fn report(
    ctx: &Context,
    byo_machine: &ByoMachine,
    host: Option<status::HeldHost<'_>>,
    result: Result<Outcome>,
) -> Result<Action> {
    let condition = match &result {
        Ok(outcome) => outcome.condition(),
        Err(error) if error.is_stale() => None,
        Err(error) => Some(ConditionUpdate::mark_false(Reason::RequestFailed, format!("Will retry: {error}"))),
    };
    if let Some(condition) = condition {
        let mut updated = status::updated(byo_machine, &condition, host, Timestamp::now());
        let template =
            byo_machine.template_name().and_then(|name| ctx.templates.get(&ObjectKey::new(byo_machine.ns(), name)));
        status::compare_with_template(&mut updated, template.as_ref(), Timestamp::now());
        ctx.byo_machines.update_status(byo_machine, &updated).await?;
        if let Some(event) = transition_event(byo_machine, &condition) {
            ctx.events.publish(byo_machine, events::of_machine(byo_machine, event));
        }
    }
    result.map(|outcome| outcome.action())
}

fn transition_event(before: &ByoMachine, host_ready: &ConditionUpdate) -> Option<Event> {
    match host_ready.reason {
        reason if before.condition_reason(HOST_READY) == Some(reason) => None,
        Reason::BYOHostsUnavailable => Some(Event::warning("ByoHostSelectionFailed", &host_ready.message)),
        reason => reason.needs_attention().then(|| Event::warning(reason.as_str(), &host_ready.message)),
    }
}

/// Puts the machines that wait for a host back in the scheduling queue, in order of priority. A new leader calls this
/// before its first reconciles, which come in any order.
pub fn restore_scheduling_queue(ctx: &Context) {
    let keys = ctx.byo_machines.cache.keys().into_iter();
    let mut waiting: Vec<_> = keys.filter_map(|key| Some((restore_machine(ctx, &key)?, key))).collect();
    waiting.sort_unstable_by(|((one, _), _), ((other, _), _)| one.cmp(other));
    for ((priority, request), key) in waiting {
        let position = ctx.scheduler.position(&key);
        position.schedule(priority, &request);
        position.keep();
    }
}

/// Returns the request of a machine that waits for a host. Tells the scheduler of a host whose Machine is being deleted.
fn restore_machine(ctx: &Context, key: &ObjectKey) -> Option<(Priority, HostRequest)> {
    let byo_machine = ctx.byo_machines.get(key).filter(|byo_machine| ctx.manages(byo_machine))?;
    let machine = ctx.machines.get(&key.sibling(byo_machine.cluster_api_owner("Machine")?))?;
    if byo_machine.spec.pick.is_some() {
        if machine.is_deleting()
            && let Some(host) = ctx.host_held_by(&byo_machine)
        {
            ctx.scheduler.host_is_leaving(&ObjectKey::of(&host));
        }
        return None;
    }
    let cluster = ctx.clusters.get(&key.sibling(&machine.spec.cluster_name))?;
    if byo_machine.is_deleting() || machine.is_deleting() || byo_machine.has_paused_annotation() || cluster.is_paused()
    {
        return None;
    }
    let owners = owners(ctx, machine, cluster);
    let request = placement::host_request(&byo_machine, &owners, Timestamp::now());
    placement::scheduling_gate(&byo_machine, &owners)
        .is_none()
        .then(|| (Priority::of(&byo_machine, &owners.machine), request))
}
