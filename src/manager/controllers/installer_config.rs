//! The K8sInstallerConfig controller: it resolves a plan, offline, and stores it in a Secret for the machine's host.
//!
//! Until the machine is a node the plan follows the config, so a mistake can be corrected in place.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;

use super::{
    context::Context,
    plan::{self, SECRET_TYPE},
};
use crate::{
    api::{
        Object, Reference,
        condition::{ConditionUpdate, Conditions, PAUSED, READY},
        core::Cluster,
        installer::K8sInstallerConfig,
        machine::ByoMachine,
        names,
        reason::Reason,
    },
    manager::runtime::{Action, ObjectKey, Result, WithStep, with_finalizer},
};

/// Secrets are not watched, so those that a config names are read again while its machine is being provisioned.
const SECRET_POLL_INTERVAL: Duration = Duration::from_secs(5);

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(config) = ctx.installer_configs.get(&key) else { return Ok(Action::AwaitChange) };
    let owner = config.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "ByoMachine");
    let byo_machine = match owner {
        Some(owner) => ctx.byo_machines.get(&key.sibling(&owner.name)),
        None => ctx.byo_machines.get(&key).filter(|namesake| is_config_of(&config, namesake)),
    };
    let adopter = byo_machine.as_ref().filter(|it| owner.is_none() && !it.is_deleting() && !config.is_deleting());
    // v0.5.0 did not pass the filter's label on to its configs.
    if config.is_moving_out()
        || !(ctx.manages(&config) || byo_machine.as_ref().is_some_and(|byo_machine| ctx.manages(byo_machine)))
    {
        return Ok(Action::AwaitChange);
    }
    let cluster = config.label(names::CLUSTER_NAME).and_then(|name| ctx.clusters.get(&key.sibling(name)));
    let paused = config.has_paused_annotation() || cluster.as_ref().is_some_and(Cluster::is_paused);
    let config = if paused {
        config
    } else {
        let mut wanted = with_finalizer(&config, names::OLD_INSTALLER_FINALIZER, false);
        // Some tools restore a backup without ownerReferences.
        if let Some(adopter) = adopter {
            adopt_plan(&ctx, &config).await?;
            wanted.metadata.owner_references.get_or_insert_default().extend(adopter.controller_owner_ref(&()));
        }
        ctx.installer_configs.update(&config, &wanted).await?
    };
    let secret = Reference::secret(config.ns(), &names::plan_secret(config.name()));
    let published = config.status.installation_secret.as_ref().filter(|_| config.status.ready);
    if config.is_deleting() || published.is_some_and(|published| published.name != secret.name) {
        return Ok(Action::AwaitChange);
    }

    let is_node = byo_machine.as_ref().is_some_and(|byo_machine| byo_machine.provider_id().is_some());
    let outcome = match byo_machine.as_ref().filter(|byo_machine| !byo_machine.status.hostinfo.architecture.is_empty())
    {
        _ if paused || (is_node && published.is_some()) => None,
        Some(byo_machine) => Some(write_plan(&ctx, &config, byo_machine, cluster.as_ref()).await),
        None => Some(Ok(ConditionUpdate::mark_false(
            Reason::WaitingForOwner,
            "Waiting for the ByoMachine that owns it to get a host",
        ))),
    };
    let (mut new, now, mut requeue_after) = (config.clone(), Timestamp::now(), None);
    if let Some(outcome) = &outcome {
        let ready = outcome.as_ref().cloned().unwrap_or_else(|error| {
            ConditionUpdate::mark_false(Reason::RequestFailed, format!("Cannot make the installation plan: {error}"))
        });
        let has_failed = ready.reason.needs_attention();
        new.status.ready = ready.is_true();
        new.status.installation_secret = ready.is_true().then_some(secret);
        new.status.failure_message = if has_failed { ready.message.clone() } else { String::new() };
        new.set_condition(READY, &ready, now);
        let reads_secrets = has_failed || (ready.is_true() && config.spec.secrets().next().is_some());
        requeue_after = (reads_secrets && !is_node).then_some(SECRET_POLL_INTERVAL);
    }
    new.set_condition(PAUSED, &ConditionUpdate::paused(paused), now);
    ctx.installer_configs.update_status(&config, &new).await?;
    outcome.transpose().map(|_| requeue_after.into())
}

/// Whether the manager has made the config for a machine of this name, from the template that this one names.
fn is_config_of(config: &K8sInstallerConfig, byo_machine: &ByoMachine) -> bool {
    let template = byo_machine.spec.requirements.installer_ref.as_ref();
    template.is_some_and(|template| config.annotation(names::CLONED_FROM_NAME) == Some(&template.name))
}

async fn adopt_plan(ctx: &Context, config: &K8sInstallerConfig) -> Result<()> {
    let key = ObjectKey::new(config.ns(), &names::plan_secret(config.name()));
    let stored = ctx.api::<Secret>(config.ns()).get_opt(&key.name).await.step("get Secret", &key)?;
    let Some(stored) = stored.filter(|stored| stored.type_.as_deref() == Some(SECRET_TYPE)) else { return Ok(()) };
    store_plan(ctx, config, stored.data.clone(), Some(stored)).await
}

async fn write_plan(
    ctx: &Context,
    config: &K8sInstallerConfig,
    byo_machine: &ByoMachine,
    cluster: Option<&Cluster>,
) -> Result<ConditionUpdate> {
    let (secrets, name) = (ctx.api::<Secret>(config.ns()), names::plan_secret(config.name()));
    let key = ObjectKey::new(config.ns(), &name);
    let stored = secrets.get_opt(&name).await.step("get Secret", &key)?;
    match &stored {
        Some(stored) if stored.type_.as_deref() != Some(SECRET_TYPE) => {
            let message = format!("Secret {name} is not the installer's, and is in its way. Rename or delete it");
            return Ok(ConditionUpdate::mark_false(Reason::InstallerUnusable, message));
        }
        Some(_) if byo_machine.provider_id().is_some() => return Ok(ConditionUpdate::mark_true(Reason::Available)),
        _ => {}
    }

    let request = plan::Request {
        spec: &config.spec,
        kubernetes_version: config.annotation(names::KUBERNETES_VERSION).unwrap_or_default(),
        architecture: &byo_machine.status.hostinfo.architecture,
        cluster,
        mirror: "",
    };
    match plan::resolve(ctx, &key, request).await? {
        Ok(data) => {
            store_plan(ctx, config, Some(data), stored).await.map(|()| ConditionUpdate::mark_true(Reason::Available))
        }
        Err(fault) => Ok(ConditionUpdate::mark_false(Reason::InvalidSpec, fault)),
    }
}

async fn store_plan(
    ctx: &Context,
    config: &K8sInstallerConfig,
    data: Option<plan::Data>,
    stored: Option<Secret>,
) -> Result<()> {
    plan::store(ctx, &names::plan_secret(config.name()), config, data, stored).await
}
