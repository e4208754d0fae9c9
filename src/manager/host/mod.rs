//! The ByoHost reconciler. It derives a host's access, metadata and status, and ends a claim that is released.

pub mod access;
pub mod metadata;
mod status;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    context::Context,
    legacy,
    machine::{Live, release},
    pool,
    queue::{Key, Pass},
};
use crate::{
    api::{
        Object,
        condition::{self, READY, Verdict},
        host::{ByoHost, Release},
        host_state::{self, HostState, Surroundings},
        legacy::adoption,
        reason::Reason,
    },
    client::{Diagnose, describe},
};

const TIME_TO_CLAIM: Duration = Duration::from_secs(1);

pub async fn reconcile(ctx: Arc<Context>, key: Key) -> Pass {
    let Some(mut host) = ctx.caches.hosts.get(&key) else { return access::revoke(&ctx, &key).await.map(|()| None) };
    if !ctx.is_ours(&host) || host.is_moving_out() {
        return Ok(None);
    }
    let adopted = legacy::adopt(&ctx, &mut host).await;
    let named = host.spec.claim.as_ref().map(|claim| Key::new(host.machine_namespace(), &claim.holder.byo_machine));
    let named = named.and_then(|machine| ctx.caches.byo_machines.get(&machine));
    let is_about_to_pick = host.is_legacy() && named.as_ref().is_some_and(|byo| adoption::is_heir(byo, &host));
    let holder = named.filter(|machine| machine.claim_on(&host).is_some());
    let held = holder.is_some() || is_about_to_pick;

    let written = match adopted {
        Ok(()) => write_derived(&ctx, &mut host, held).await,
        failed => failed,
    };
    let now = Timestamp::now();
    let release = host.spec.claim.as_ref().and_then(|claim| claim.release.as_ref());
    let time_left = release.map(|release| time_left(&ctx, release, now));
    let mut state = state(&ctx, &host, held, time_left == Some(Duration::ZERO));
    match &written {
        Err(error) if error.is_conflict() || error.is_not_found() => return written.map(|()| None),
        Err(error) => state.ready = Verdict::no(Reason::RequestFailed, format!("Will retry: {}", describe(error))),
        Ok(()) => {}
    }

    let online = status::online(&host, ctx.liveness.of(&key));
    let updated = status::updated(&host, &state, &online, holder.as_ref(), now);
    // A Go agent keeps its memory in the same list of conditions, which a late write would erase.
    if host.is_legacy() {
        ctx.update_status(&host, &updated).await?
    } else if written.is_ok() && updated != host && pool::is_being_taken(&ctx, &key) {
        // The claim is conditional on this version of the host, and brings a status of its own.
        return Ok(Some(TIME_TO_CLAIM));
    } else {
        ctx.merge_status(&host, &updated).await?
    }
    announce(&ctx, &host, &state.ready);
    written.map(|()| time_left.filter(|left| !left.is_zero()))
}

async fn write_derived(ctx: &Context, host: &mut ByoHost, held: bool) -> kube::Result<()> {
    access::grant(ctx, host, held).await?;
    if host.has_paused_annotation() {
        return Ok(());
    }
    if !held && let Some(freed) = release::end_claim(&Live::of_host(ctx, host), host).await? {
        *host = freed;
        ctx.events.normal(host, "ByoHostReleaseSucceeded", "The host is clean and can be claimed again");
    }
    *host = ctx.update(host, &metadata::derived(host)).await?;
    Ok(())
}

pub fn state(ctx: &Context, host: &ByoHost, held: bool, release_overdue: bool) -> HostState {
    let offline = status::online(host, ctx.liveness.of(&Key::of(host))).holds == Some(false);
    host_state::of(host, Surroundings { held, offline, release_overdue })
}

/// How much of `--release-timeout` remains.
pub fn time_left(ctx: &Context, release: &Release, now: Timestamp) -> Duration {
    let waited = Duration::try_from(now.duration_since(release.requested_at.0)).unwrap_or_default();
    ctx.flags.release_timeout.saturating_sub(waited)
}

fn announce(ctx: &Context, before: &ByoHost, ready: &Verdict) {
    let was = condition::find(&before.status.conditions, READY).map(|ready| Reason::reported(&ready.reason));
    match (was, ready.reason) {
        (Some(was), reason) if was == reason => {}
        (Some(Reason::Bootstrapping | Reason::CloudInitExecutionFailed), Reason::Provisioned) => {
            ctx.events.normal(before, "BootstrapK8sNodeSucceeded", "The host is a node");
        }
        (_, reason) if reason.needs_attention() => ctx.events.warning(before, reason.as_str(), &ready.message),
        _ => {}
    }
}
