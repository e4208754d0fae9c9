//! Under the upgradeStrategy InPlace, the extra Machine of a rollout takes no host.

use crate::{
    api::{Object, condition::ConditionUpdate, machine::ByoMachine, reason::Reason, upgrade::UpgradePhase},
    manager::{
        controllers::context::Context,
        rollout,
        runtime::{ObjectKey, Result, WithStep},
    },
};

/// Why a new machine must not take a host, if it is one more than its owner's replicas in a rollout. Cluster API would
/// delete a node in return for it.
pub async fn hold(ctx: &Context, byo_machine: &ByoMachine, cluster: &ObjectKey) -> Result<Option<ConditionUpdate>> {
    let Some(name) = byo_machine.cluster_api_owner("Machine") else { return Ok(None) };
    if ctx.core_version != rollout::CORE_VERSION || ctx.indexes.outdated_machines_by_cluster.is_empty_for(cluster) {
        return Ok(None);
    }
    let machine =
        rollout::machines(&ctx.client, byo_machine.ns()).get(name).await.step("get Machine", cluster.sibling(name))?;
    let Some(owner) = rollout::Owner::of(&ctx.client, &machine).await? else { return Ok(None) };
    let is_staying = |it: &ByoMachine| {
        let machine = it.cluster_api_owner("Machine").and_then(|name| ctx.machines.get(&cluster.sibling(name)));
        it.spec.pick.is_some()
            && machine.is_some_and(|it| !it.is_deleting())
            && it.upgrade_phase() != Some(UpgradePhase::Replacing)
    };
    let group = byo_machine.group(&cluster.name);
    let staying: Vec<_> =
        ctx.byo_machines_of(cluster).filter(|it| it.group(&cluster.name) == group && is_staying(it)).collect();
    let cause = staying
        .iter()
        .filter(|it| it.status.upgrade.is_some())
        .max_by_key(|it| it.upgrade_phase() == Some(UpgradePhase::Blocked));
    let cause = cause.map(|it| format!(". ByoMachine {}: {}", it.name(), it.upgrade_message())).unwrap_or_default();
    let message = format!("The upgradeStrategy is InPlace, so this surge machine takes no host{cause}");
    Ok((staying.len() >= owner.replicas()).then(|| ConditionUpdate::mark_false(Reason::SurgeMachineHeld, message)))
}
