//! Detects a Cluster that `byohctl move` took away, and that was then applied here again, as a GitOps tool would do.
//! Provisioning it would run `kubeadm init` on the real cluster's endpoint.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::DeleteParams;

use super::context::Context;
use crate::api::{
    condition::ConditionUpdate,
    moving::{MoveRecord, MoveStage},
    reason::Reason,
};
use crate::manager::runtime::{ObjectKey, Result, WithStep};

/// Move records are not watched, since few clusters ever have one.
pub const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Why nothing may be provisioned for this Cluster, if it has moved away.
pub async fn check(ctx: &Context, cluster: &ObjectKey) -> Result<Option<ConditionUpdate>> {
    let (leases, name) = (ctx.api::<Lease>(&cluster.namespace), MoveRecord::lease_name(Some(&cluster.name)));
    let record =
        leases.get_opt(&name).await.step("get Lease", cluster.sibling(&name))?.as_ref().and_then(MoveRecord::read);
    let Some(record) = record.filter(MoveRecord::has_left) else { return Ok(None) };
    if record.stage == MoveStage::Moved && holds_a_host(ctx, cluster) {
        // It was brought back by other means than `byohctl move`.
        leases.delete(&name, &DeleteParams::default()).await.step("delete Lease", cluster.sibling(&name))?;
        return Ok(None);
    }
    let message = format!(
        "Cluster {} was moved to {}, so this second one gets no hosts. Remove it from what applies it here, such as \
         Flux or Argo CD, and delete it. If it is a new cluster with an address of its own, run `kubectl delete lease \
         {name} -n {}`",
        cluster.name, record.target, cluster.namespace
    );
    Ok(Some(ConditionUpdate::mark_false(Reason::ClusterMoved, message)))
}

fn holds_a_host(ctx: &Context, cluster: &ObjectKey) -> bool {
    let names = ctx.indexes.byo_machines_by_cluster.names(cluster);
    let mut byo_machines = names.iter().filter_map(|name| ctx.byo_machines.get(&cluster.sibling(name)));
    byo_machines.any(|byo_machine| ctx.host_held_by(&byo_machine).is_some())
}
