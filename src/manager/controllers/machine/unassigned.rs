//! What must be known of other objects before a machine without `spec.pick` may take a host.

use std::time::Duration;

use super::{outcome::Outcome, placement::Owners, provision::Snapshot, surge};
use crate::{
    api::{
        Object,
        condition::{Condition, ConditionUpdate, Conditions, ONLINE},
        host::ByoHost,
        reason::Reason,
    },
    manager::{
        controllers::{context::Context, endpoint},
        runtime::{ObjectKey, Result},
    },
};

const HEARTBEAT_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Fills in `claimed_hosts` and `held_back`.
pub async fn observe(ctx: &Context, snapshot: &mut Snapshot) -> Result<()> {
    if snapshot.byo_machine.spec.pick.is_some() {
        return Ok(());
    }
    let key = ObjectKey::of(&snapshot.byo_machine);
    let names = ctx.indexes.hosts_by_claimant.names(&key);
    snapshot.claimed_hosts = names.iter().filter_map(|name| ctx.hosts.get(&key.sibling(name))).collect();

    let Owners { machine, cluster, byo_cluster, .. } = &snapshot.owners;
    let mut held = endpoint::in_use(ctx, cluster, byo_cluster.as_ref());
    if held.is_none() && byo_cluster.as_ref().is_some_and(|it| it.spec.upgrades_in_place()) {
        held = surge::hold(ctx, &snapshot.byo_machine, &ObjectKey::of(cluster)).await?;
    }
    if held.is_none() && machine.is_control_plane() {
        held = endpoint::would_be_lost(ctx, cluster, byo_cluster.as_ref()).await?;
    }
    snapshot.held_back = match held {
        Some(condition) => Some(Outcome::RequeueAfter(condition, endpoint::POLL_INTERVAL)),
        None => unconfirmed_host(ctx, snapshot).map(|it| Outcome::RequeueAfter(it, HEARTBEAT_POLL_INTERVAL)),
    };
    Ok(())
}

/// After an outage etcd may be from a backup. A host that looks free, and has not been heard since, may then be this
/// machine's node already.
fn unconfirmed_host(ctx: &Context, Snapshot { byo_machine, now, .. }: &Snapshot) -> Option<ConditionUpdate> {
    let (liveness, created) = (&ctx.scheduler.liveness, byo_machine.metadata.creation_timestamp.as_ref()?);
    let listening_for = liveness.listening_for();
    if listening_for > ctx.settings.host_offline_after || now.duration_since(created.0).unsigned_abs() < listening_for {
        return None;
    }
    let looks_free =
        |host: &ByoHost| host.spec.claim.is_none() && host.condition(ONLINE).is_some_and(Condition::is_true);
    let mut unconfirmed = liveness.unconfirmed_in(byo_machine.ns()).into_iter();
    unconfirmed.find(|key| ctx.hosts.get(key).as_ref().is_some_and(looks_free))?;
    let message = "The management cluster has had an outage. Waiting until each free host has sent a heartbeat or is \
                   offline, since after a restore one of them may have this machine's claim";
    Some(ConditionUpdate::mark_false(Reason::WaitingForHeartbeat, message))
}
