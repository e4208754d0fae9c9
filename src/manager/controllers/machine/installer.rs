//! The installer contract: the manager clones a config from `installerRef`, and that config's controller writes a Secret.

use kube::{
    Api, Resource,
    api::PostParams,
    core::{DynamicObject, GroupVersion},
};
use serde_json::json;

use crate::{
    api::{
        Object, Reference, condition::ConditionUpdate, core::Machine, installer::InstallerStatus, machine::ByoMachine,
        names, reason::Reason,
    },
    manager::{
        controllers::context::Context,
        runtime::{Error, ObjectKey, WithStep},
    },
};

/// Why there is no installation Secret yet.
#[derive(Clone, Debug, PartialEq)]
pub enum NoSecret {
    /// The installer's controller has yet to update the config, which is watched.
    Waiting(ConditionUpdate),
    /// Something must be created or granted first, which no watch shows.
    Unusable(ConditionUpdate),
}

impl From<Error> for NoSecret {
    fn from(error: Error) -> Self {
        let remedy = match error.code() {
            Some(403) => "Grant it to the manager's ServiceAccount",
            _ => "Check spec.installerRef, and that the installer is deployed",
        };
        unusable(format!("The manager {error}. {remedy}"))
    }
}

fn unusable(message: String) -> NoSecret {
    NoSecret::Unusable(ConditionUpdate::mark_false(Reason::InstallerUnusable, message))
}

/// The machine's config, made from the template if there is none yet.
pub async fn ensure_config(
    ctx: &Context,
    byo_machine: &ByoMachine,
    machine: &Machine,
    template: &Reference,
) -> Result<DynamicObject, NoSecret> {
    let is_named = !template.name.is_empty() && !template.api_version.is_empty();
    let Some(kind) = template.kind.strip_suffix("Template").filter(|_| is_named) else {
        return Err(unusable("spec.installerRef needs an apiVersion, a name, and a kind that ends in Template".into()));
    };
    let version: GroupVersion =
        template.api_version.parse().map_err(|_| unusable("spec.installerRef has no apiVersion".into()))?;
    let key = ObjectKey::of(byo_machine);
    let configs = ctx.discovery.resource(version.clone().with_kind(kind), Some(&ctx.queues.machines)).await?;
    let api = Api::<DynamicObject>::namespaced_with(ctx.client.clone(), &key.namespace, &configs);
    if let Some(config) = api.get_opt(&key.name).await.step("get", format_args!("{kind} {key}"))? {
        return Ok(config);
    }

    let templates = ctx.discovery.resource(version.with_kind(&template.kind), None).await?;
    let namespace = template.namespace_or(&key.namespace);
    let source = Api::<DynamicObject>::namespaced_with(ctx.client.clone(), namespace, &templates);
    let source = source.get(&template.name).await;
    let source = source.step("get", format_args!("{} {namespace}/{}", template.kind, template.name))?;
    let source = &source.data["spec"]["template"];
    let mut config = DynamicObject::new(byo_machine.name(), &configs)
        .data(json!({"spec": source["spec"].as_object().cloned().unwrap_or_default()}));
    let inherited = |map: &str| serde_json::from_value(source["metadata"][map].clone()).unwrap_or_default();
    config.metadata.owner_references = Some(byo_machine.controller_owner_ref(&()).into_iter().collect());
    let labels = config.metadata.labels.insert(inherited("labels"));
    labels.insert(names::CLUSTER_NAME.into(), machine.spec.cluster_name.clone());
    labels.extend(ctx.settings.watch_filter.label());
    config.metadata.annotations.insert(inherited("annotations")).extend([
        (names::KUBERNETES_VERSION.into(), machine.kubernetes_version().into()),
        (names::CLONED_FROM_NAME.into(), template.name.clone()),
        (names::CLONED_FROM_GROUP_KIND.into(), format!("{}.{}", templates.kind, templates.group)),
    ]);
    Ok(api.create(&PostParams::default(), &config).await.step("create", format_args!("{kind} {key}"))?)
}

/// The Secret with the installer's scripts, once it has made one.
pub async fn secret(ctx: &Context, byo_machine: &ByoMachine, machine: &Machine) -> Result<Reference, NoSecret> {
    let Some(template) = &byo_machine.spec.requirements.installer_ref else {
        return Err(unusable("Set spec.installerRef, or run the host's agent with --skip-installation".into()));
    };
    let config = ensure_config(ctx, byo_machine, machine, template).await?;
    let kind = template.kind.trim_end_matches("Template");
    // Installers act only while the machine gives exactly this reason.
    let waiting = |message: String| {
        NoSecret::Waiting(ConditionUpdate::mark_false(Reason::InstallationSecretNotAvailable, message))
    };
    let mut owners = config.metadata.owner_references.iter().flatten();
    if owners.any(|owner| owner.kind == "ByoMachine" && Some(&owner.uid) != byo_machine.metadata.uid.as_ref()) {
        return Err(waiting(format!("Waiting for the {kind} of an earlier machine of this name to be deleted")));
    }
    let status: InstallerStatus = serde_json::from_value(config.data["status"].clone()).unwrap_or_default();
    match status.installation_secret.filter(|secret| status.ready && !secret.name.is_empty()) {
        None if !status.failure_message.is_empty() => {
            Err(waiting(format!("The installer failed: {}", status.failure_message)))
        }
        None => Err(waiting(format!(
            "Waiting for {kind} {} to be ready. Check that a controller for it runs, or install Kubernetes on the \
             host yourself and run its agent with --skip-installation",
            byo_machine.name()
        ))),
        Some(secret) if secret.namespace_or(byo_machine.ns()) != byo_machine.ns() => Err(unusable(format!(
            "The installer's Secret must be in namespace {}, where the host may read it",
            byo_machine.ns()
        ))),
        Some(secret) if secret.name == machine.spec.bootstrap.data_secret_name => Err(unusable(format!(
            "The installer wrote its scripts to Secret {}, which holds the bootstrap data. Make it use another name, \
             then delete the Machine",
            secret.name
        ))),
        Some(secret) => Ok(Reference::secret(byo_machine.ns(), &secret.name)),
    }
}
