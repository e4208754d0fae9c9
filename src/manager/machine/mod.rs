//! The ByoMachine reconciler.

mod claim;
mod installer;
pub mod placement;
mod provision;
pub mod release;
mod server;
#[cfg(test)]
mod simulation;
mod status;

use std::{sync::Arc, time::Duration};

pub use claim::new_claim_id;
pub use installer::Installers;
use jiff::Timestamp;
pub use server::Live;

use self::{
    provision::Provisioning,
    release::{Deletion, Parting},
};
use super::{
    context::Context,
    host,
    legacy::{self, Inheritance},
    metrics::Durations,
    pool,
    queue::{Key, Pass},
    workload,
};
use crate::{
    api::{
        Object,
        condition::{self, HOST_READY, Verdict},
        core::Cluster,
        host::Release,
        machine::ByoMachine,
        names,
        reason::Reason,
    },
    client::{Diagnose, describe},
};

pub async fn reconcile(ctx: Arc<Context>, key: Key, durations: Arc<Durations>) -> Pass {
    let byo = ctx.caches.byo_machines.get(&key).filter(|byo| ctx.is_ours(byo) && !byo.is_moving_out());
    let place = pool::Place::of(&ctx, &key);
    if byo.as_ref().is_none_or(|byo| byo.is_deleting() || byo.is_done_with_node()) {
        workload::stop_looking(&ctx, &key);
    }
    let Some(mut byo) = byo else { return Ok(None) };
    let machine = byo.core_owner("Machine").and_then(|name| ctx.caches.machines.get(&key.beside(name)));
    let cluster = machine.as_ref().map(|machine| machine.spec.cluster_name.as_str()).or(byo.label(names::CLUSTER_NAME));
    let cluster = cluster.and_then(|name| ctx.caches.clusters.get(&key.beside(name)));
    // Before the pause, since people pause their clusters for an upgrade, and a host needs its holder all the same.
    let inheritance = legacy::inherit(&ctx, &mut byo, machine.as_ref(), cluster.as_ref()).await;
    if byo.has_paused_annotation() || cluster.as_ref().is_some_and(Cluster::is_paused) {
        return ctx.update_status(&byo, &status::paused(&byo, Timestamp::now())).await.and(inheritance).map(|_| None);
    }

    let (mut host, mut look_again) = (None, None);
    let was_node = byo.provider_id().is_some();
    let had_host = was_node || holds_a_host(&ctx, &byo);
    let progress = match (inheritance, &machine, &cluster) {
        (Err(error), ..) => Err(error),
        (Ok(Inheritance::Awaited(verdict)), ..) => Ok(verdict),
        _ if byo.is_deleting() => delete(&ctx, &mut byo, &mut look_again, &durations).await,
        (_, Some(machine), Some(_)) if machine.is_deleting() && byo.spec.pick.is_none() => Ok(None),
        (_, Some(machine), Some(cluster)) => {
            Provisioning { ctx: &ctx, machine, cluster, byo: &mut byo, host: &mut host, look_again: &mut look_again }
                .run(&place)
                .await
        }
        _ => Ok(Some(Verdict::no(
            Reason::WaitingForOwner,
            "Waiting for a Machine of an existing Cluster to own this object",
        ))),
    };
    // Both follow a write to a spec, which happens once. A status is written again after a move.
    if !had_host && host.is_some() {
        durations.claimed(&byo, Timestamp::now());
    }
    if !was_node && byo.provider_id().is_some() {
        durations.provisioned(&byo, Timestamp::now());
    }
    let verdict = match &progress {
        Ok(verdict) => verdict.clone(),
        Err(error) if error.is_conflict() || error.is_not_found() => None,
        Err(error) => Some(Verdict::no(Reason::RequestFailed, format!("Will retry: {}", describe(error)))),
    };
    if let Some(verdict) = verdict {
        let zone = cluster.as_ref().zip(host.as_ref()).and_then(|(cluster, host)| placement::zone(&ctx, cluster, host));
        ctx.update_status(&byo, &status::updated(&byo, &verdict, host.as_ref(), zone, Timestamp::now())).await?;
        announce(&ctx, &byo, &verdict);
    }
    progress.map(|_| look_again)
}

fn holds_a_host(ctx: &Context, byo: &ByoMachine) -> bool {
    let host =
        byo.spec.pick.as_ref().and_then(|pick| ctx.caches.hosts.get(&Key::new(byo.host_namespace(), &pick.host)));
    host.is_some_and(|host| byo.claim_on(&host).is_some())
}

async fn delete(
    ctx: &Context,
    byo: &mut ByoMachine,
    look_again: &mut Option<Duration>,
    durations: &Durations,
) -> kube::Result<Option<Verdict>> {
    let now = Timestamp::now();
    // An agent cannot answer while the management cluster is down, so the timeout starts over after that.
    let since_outage = ctx.flags.release_timeout.saturating_sub(ctx.liveness.listening_for());
    let time_left = |release: &Release| host::time_left(ctx, release, now).max(since_outage);
    let deletion =
        release::delete(&Live::of_machine(ctx, byo), byo, now, |release| time_left(release).is_zero()).await?;
    if let Deletion::Ended(parting) = &deletion {
        durations.released(byo, parting, Timestamp::now());
    }
    let name = byo.spec.pick.as_ref().map(|pick| pick.host.as_str()).unwrap_or_default();
    match deletion {
        Deletion::Refused(verdict) => return Ok(Some(verdict)),
        Deletion::AwaitingAgent(host) => {
            *look_again = host.spec.claim.as_ref().and_then(|claim| claim.release.as_ref()).map(time_left);
            let ready = host::state(ctx, &host, true, false).ready;
            return Ok(Some(Verdict::no(ready.reason, format!("Releasing host {name}: {}", ready.message))));
        }
        Deletion::OnHold | Deletion::Ended(Parting::NoHost) => {}
        Deletion::Ended(Parting::Clean) => {
            ctx.events.normal(byo, "ByoHostReleaseSucceeded", &format!("Released ByoHost {name}"))
        }
        Deletion::Ended(Parting::Quarantined) => {
            ctx.events.warning(
                byo,
                "ByoHostQuarantined",
                &format!("ByoHost {name} was not clean within --release-timeout"),
            );
        }
        Deletion::Ended(Parting::Orphaned) => {
            ctx.events.warning(
                byo,
                "ByoHostOrphaned",
                &format!("ByoHost {name} was not reset, since its Machine or namespace went first"),
            );
        }
    }
    Ok(None)
}

fn announce(ctx: &Context, before: &ByoMachine, verdict: &Verdict) {
    let was = condition::find(&before.status.conditions, HOST_READY).map(|ready| Reason::reported(&ready.reason));
    match verdict.reason {
        reason if was == Some(reason) => {}
        Reason::BYOHostsUnavailable => ctx.events.warning(before, "ByoHostSelectionFailed", &verdict.message),
        reason if reason.needs_attention() => ctx.events.warning(before, reason.as_str(), &verdict.message),
        _ => {}
    }
}
