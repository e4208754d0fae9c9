//! Taking a node out of service, and back. Whatever disrupts a node goes through here.
//!
//! The Machine is marked before anything else is changed and unmarked last, so either half can be repeated after a crash.

use jiff::Timestamp;
use kube::api::Patch;
use serde_json::json;

use super::context::Context;
use crate::{
    api::{Object, core::Machine, names},
    manager::{
        rollout,
        runtime::{ObjectKey, Result, WithStep, patch_params},
        workload::WorkloadCluster,
    },
};

/// `Err` says what the step still waits for.
pub type Progress = Result<(), String>;

pub fn has_begun(machine: &Machine) -> bool {
    machine.annotation(names::DISRUPTED).is_some()
}

/// Shields the Machine from health checks, then cordons and drains its Node. `peers` are the Nodes of the other members
/// of its control plane, which must be Ready. `draining_since` is when the drain began, if it has.
pub async fn begin(
    ctx: &Context,
    workload: &WorkloadCluster,
    machine: &Machine,
    peers: &[String],
    draining_since: Option<Timestamp>,
) -> Result<Progress> {
    for peer in peers {
        if let Err(waiting) = workload.check_node(peer, None).await {
            return Ok(Err(waiting));
        }
    }
    if !has_begun(machine) {
        let shield = machine.annotation(names::SKIP_REMEDIATION).unwrap_or(names::DISRUPTED);
        annotate(ctx, machine, json!({names::DISRUPTED: "", names::SKIP_REMEDIATION: shield})).await?;
    }
    let (node, timeout) = (&machine.status.node_ref.name, machine.spec.deletion.node_drain_timeout_seconds);
    let is_overdue =
        timeout > 0 && draining_since.is_some_and(|since| Timestamp::now().duration_since(since).as_secs() >= timeout);
    let drain = async {
        // The pods of a cluster's only node have nowhere to go.
        if machine.annotation(names::EXCLUDE_NODE_DRAINING).is_some() || !workload.has_several_nodes().await? {
            return Ok(());
        }
        workload.set_cordon(node, true).await?;
        if is_overdue { Ok(()) } else { workload.drain(node).await }
    };
    Ok(drain.await)
}

/// Once the Node is Ready at this version, undoes [`begin`].
pub async fn end(ctx: &Context, workload: &WorkloadCluster, machine: &Machine, version: &str) -> Result<Progress> {
    let node = &machine.status.node_ref.name;
    let restored = async {
        workload.check_node(node, Some(version)).await?;
        workload.set_cordon(node, false).await
    };
    if let Err(waiting) = restored.await {
        return Ok(Err(waiting));
    }
    let shield = machine.annotation(names::SKIP_REMEDIATION).filter(|value| *value != names::DISRUPTED);
    annotate(ctx, machine, json!({names::DISRUPTED: null, names::SKIP_REMEDIATION: shield})).await.map(Ok)
}

pub async fn annotate(ctx: &Context, machine: &Machine, annotations: serde_json::Value) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"uid": machine.metadata.uid, "annotations": annotations}}));
    let patched = rollout::machines(&ctx.client, machine.ns()).patch(machine.name(), &patch_params(), &patch).await;
    patched.step("patch Machine", ObjectKey::of(machine)).map(drop)
}
