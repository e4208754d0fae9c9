//! Passes a ByoCluster's `etcdSnapshots` on to the hosts of its control plane, and reports how they fare.

use crate::{
    api::{condition::ConditionUpdate, etcd::SnapshotPolicy, host::ByoHost, operation::OperationType, reason::Reason},
    manager::{controllers::context::Context, runtime::ObjectKey},
};

/// The host's `spec.etcdSnapshots`. It stays as it is while its cluster's objects are missing, as during a move.
pub fn policy(ctx: &Context, host: &ByoHost) -> Option<SnapshotPolicy> {
    let claim = host.spec.claim.as_ref().filter(|claim| claim.bootstrapped && claim.release.is_none())?;
    let of_cluster = || {
        if !ctx.machine_of(host)?.is_control_plane() {
            return Some(None);
        }
        let cluster = ctx.clusters.get(&ObjectKey::new(host.machine_namespace(), &claim.holder.cluster))?;
        Some(ctx.byo_cluster_of(&cluster)?.spec.etcd_snapshots)
    };
    of_cluster().unwrap_or_else(|| host.spec.etcd_snapshots.clone())
}

/// The condition EtcdSnapshotSucceeded, while the host has a schedule.
pub fn condition(host: &ByoHost) -> Option<ConditionUpdate> {
    host.spec.etcd_snapshots.as_ref()?.interval()?;
    let status = host.agent().and_then(|agent| agent.etcd_snapshots.clone()).unwrap_or_default();
    Some(match (host.check_operation(OperationType::SnapshotEtcd), status.last_success) {
        (Err(why), _) if host.has_reported() => {
            ConditionUpdate::mark_false(Reason::SnapshotFailed, format!("The host takes no snapshots: {why}"))
        }
        _ if !status.failure.is_empty() => ConditionUpdate::mark_false(Reason::SnapshotFailed, status.failure),
        (_, Some(_)) => ConditionUpdate::mark_true(Reason::SnapshotSaved),
        (_, None) => ConditionUpdate::mark_unknown(Reason::WaitingForSnapshot),
    })
}
