//! The manager's part in a host's `spec.operation`: the plan's Secret, for as long as it is needed, and the condition.

use k8s_openapi::api::core::v1::Secret;

use crate::{
    api::{
        Object,
        agent_protocol::InstallMode,
        condition::{ConditionUpdate, Conditions, OPERATION_SUCCEEDED},
        host::ByoHost,
        installer::{InstallerSpec, K8sInstallerConfigTemplate},
        names,
        operation::{Operation, OperationPhase, OperationType},
        reason::Reason,
    },
    manager::{
        controllers::{context::Context, plan},
        runtime::{ObjectKey, Result, WithStep},
    },
};

/// The operation, if the agent has yet to finish it and needs a plan for it.
fn awaiting_plan(host: &ByoHost) -> Option<&Operation> {
    let is_running = host.operation_answer().is_none_or(|answer| answer.phase == OperationPhase::Running);
    let is_asked = |it: &&Operation| it.kubernetes_version().is_some() && host.check_operation(it.r#type).is_ok();
    host.spec.operation.as_ref().filter(|it| is_running && is_asked(it) && !is_obsolete(host, it))
}

/// It was for a claim that has ended, or for a spare host that has been claimed.
fn is_obsolete(host: &ByoHost, operation: &Operation) -> bool {
    match host.holder() {
        Some(_) if operation.is_for_spare() => true,
        holder => !operation.claim_id.is_empty() && holder.is_none_or(|holder| holder.id != operation.claim_id),
    }
}

/// The plan's Secret, once the manager has made it and for as long as the host may read it.
pub fn readable_secret(host: &ByoHost) -> Option<String> {
    let name = names::operation_secret(host.name());
    awaiting_plan(host).filter(|operation| operation.plan_secret == name).map(|_| name)
}

/// Brings the Secret and `host.spec.operation` up to date. Returns why there can be no plan, if there can be none.
pub async fn update(ctx: &Context, host: &mut ByoHost) -> Result<Option<String>> {
    let is_needed = awaiting_plan(host).is_some();
    // The condition outlasts an operation that someone has removed.
    let may_exist = match &host.spec.operation {
        Some(operation) => !operation.plan_secret.is_empty(),
        None => host.condition(OPERATION_SUCCEEDED).is_some(),
    };
    let key = ObjectKey::new(host.ns(), &names::operation_secret(host.name()));
    if is_needed != may_exist {
        let stored = ctx.api::<Secret>(host.ns()).get_opt(&key.name).await.step("get Secret", &key)?;
        let is_foreign = stored.as_ref().is_some_and(|it| it.type_.as_deref() != Some(plan::SECRET_TYPE));
        match (awaiting_plan(host), stored) {
            (Some(_), _) if is_foreign => {
                return Ok(Some(format!("Secret {} is in the way of the plan. Rename it", key.name)));
            }
            (Some(operation), stored) => match resolve(ctx, &key, host, operation).await? {
                Ok(data) => plan::store(ctx, &key.name, host, Some(data), stored).await?,
                Err(fault) => return Ok(Some(fault)),
            },
            (None, Some(stored)) if !is_foreign => plan::delete(ctx, stored).await?,
            (None, _) => {}
        }
    }
    let operation = host.spec.operation.clone().filter(|it| !is_obsolete(host, it));
    let plan_secret = if is_needed { key.name.into() } else { String::new() };
    host.spec.operation = operation.map(|operation| Operation { plan_secret, ..operation });
    Ok(None)
}

async fn resolve(
    ctx: &Context,
    key: &ObjectKey,
    host: &ByoHost,
    operation: &Operation,
) -> Result<Result<plan::Data, String>> {
    let prepare = operation.prepare.clone().unwrap_or_default();
    let spec = match installer_spec(ctx, host, &prepare.installer_template).await? {
        Ok(spec) => spec,
        Err(fault) => return Ok(Err(fault)),
    };
    let cluster = host.spec.claim.as_ref().and_then(|claim| ctx.clusters.get(&key.sibling(&claim.holder.cluster)));
    let request = plan::Request {
        spec: &spec,
        kubernetes_version: operation.kubernetes_version().unwrap_or_default(),
        architecture: &host.status.report.hostinfo.architecture,
        cluster: cluster.as_ref(),
        mirror: &prepare.mirror,
    };
    plan::resolve(ctx, key, request).await
}

/// A machine's template comes before its own copy, since that is where people add the pins of a new version.
async fn installer_spec(ctx: &Context, host: &ByoHost, named: &str) -> Result<Result<InstallerSpec, String>> {
    if host.agent_features().installation == InstallMode::Skip {
        return Ok(Err("The host skips the installation, so it has nothing to download".into()));
    }
    let holder = host.spec.claim.as_ref().map(|claim| ObjectKey::new(host.ns(), &claim.holder.byo_machine));
    let byo_machine = holder.as_ref().and_then(|key| ctx.byo_machines.get(key));
    let template = match byo_machine.as_ref().map(|it| &it.spec.requirements) {
        _ if !named.is_empty() => ObjectKey::new(host.ns(), named),
        None => return Ok(Ok(InstallerSpec::default())),
        Some(requirements) => match requirements.installer().filter(|_| !requirements.has_script_installer()) {
            Some(reference) => ObjectKey::new(reference.namespace_or(host.ns()), &reference.name),
            None => return Ok(Err("The host's machine does not use the built-in installer".into())),
        },
    };
    let found = match names::is_object_name(&template.name) {
        true => ctx.api::<K8sInstallerConfigTemplate>(&template.namespace).get_opt(&template.name).await,
        false => Ok(None),
    };
    let of_template = found.step("get K8sInstallerConfigTemplate", &template)?.map(|it| it.spec.template.spec);
    let of_machine = || Some(ctx.installer_configs.get(&holder.filter(|_| named.is_empty())?)?.spec);
    Ok(of_template.or_else(of_machine).ok_or_else(|| format!("There is no K8sInstallerConfigTemplate {template}")))
}

/// The condition OperationSucceeded, while there is an operation.
pub fn condition(host: &ByoHost, plan_fault: Option<String>) -> Option<ConditionUpdate> {
    let operation = host.spec.operation.as_ref()?;
    let name = <&str>::from(operation.r#type);
    let running = match operation.r#type {
        OperationType::UpgradeNode => Reason::UpgradingNode,
        OperationType::Prepare => Reason::PreparingVersion,
        _ => Reason::OperationRunning,
    };
    let answer = host.operation_answer().map(|answer| (answer.phase, answer.message.as_str()));
    Some(match (answer, host.check_operation(operation.r#type), plan_fault) {
        (Some((OperationPhase::Succeeded, _)), ..) => ConditionUpdate::mark_true(Reason::OperationSucceeded),
        (Some((OperationPhase::Failed, cause)), ..) => {
            ConditionUpdate::mark_false(Reason::OperationFailed, format!("{name}: {cause}"))
        }
        (Some((OperationPhase::Running, step)), ..) => ConditionUpdate::mark_false(running, format!("{name}: {step}")),
        (None, Err(why), _) => {
            ConditionUpdate::mark_false(Reason::OperationUnsupported, format!("The host is not asked: {why}"))
        }
        (None, _, Some(fault)) => ConditionUpdate::mark_false(Reason::InvalidSpec, fault),
        (None, Ok(()), None) => ConditionUpdate::mark_false(running, format!("{name}: waiting for the agent")),
    })
}
