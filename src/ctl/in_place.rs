//! `in-place enable` and `disable`: the ExtensionConfig by which Cluster API finds the manager's runtime hooks.
//!
//! It is no part of the components, since Cluster API does not start while a registered extension is down. It is owned
//! by the provider's webhook configuration, so that it goes when the provider is removed.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use k8s_openapi::api::{admissionregistration::v1::ValidatingWebhookConfiguration, apps::v1::Deployment};
use kube::{
    Api, Resource,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{
    args::InPlaceCommand,
    failure::{Exit, INSTALL, Request},
    output::{print, warn},
    session::{self, Session},
    wait,
};
use crate::{
    api::{
        Object,
        cluster::ByoCluster,
        core::{CoreVersion, Machine},
        names::EXTENSION_CONFIG,
    },
    client::Diagnose,
};

const WEBHOOKS: &str = "byoh-validating-webhook-configuration";
const HOOKS: [&str; 3] = ["CanUpdateMachine", "CanUpdateMachineSet", "UpdateMachine"];
/// By clusterctl's name of the provider that needs them.
const FEATURE_GATES: [(&str, &[&str]); 2] =
    [("cluster-api", &["InPlaceUpdates", "RuntimeSDK"]), ("control-plane-kubeadm", &["InPlaceUpdates"])];

pub async fn run(session: &Session, command: InPlaceCommand) -> Result<()> {
    match command {
        InPlaceCommand::Enable { namespace_label, timeout } => enable(session, &namespace_label, timeout).await,
        InPlaceCommand::Disable => disable(session).await,
    }
}

fn extensions(session: &Session) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk("runtime.cluster.x-k8s.io", "v1beta2", "ExtensionConfig");
    session.dynamic_api(None, &ApiResource::from_gvk(&kind))
}

/// None if Cluster API is too old to have the kind.
pub async fn list_extensions(session: &Session) -> kube::Result<Vec<DynamicObject>> {
    match session::list(&extensions(session), ListParams::default()).await {
        Err(error) if error.is_not_found() => Ok(Vec::new()),
        listed => listed,
    }
}

async fn deployments_of(session: &Session, provider: &str) -> kube::Result<Vec<Value>> {
    let labelled = ListParams::default().labels(&format!("cluster.x-k8s.io/provider={provider}"));
    Ok(Api::<Deployment>::all(session.client.clone()).list(&labelled).await?.iter().map(|it| json!(it)).collect())
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// What to do about Cluster API's feature gates, if any is off.
pub async fn check_feature_gates(session: &Session) -> kube::Result<Option<String>> {
    let mut off = Vec::new();
    for (provider, gates) in FEATURE_GATES {
        for deployment in deployments_of(session, provider).await? {
            let name = deployment["metadata"]["name"].as_str().unwrap_or_default();
            off.extend(
                gates.iter().filter(|gate| !has_gate(&deployment, gate)).map(|gate| format!("{gate} in {name}")),
            );
        }
    }
    Ok((!off.is_empty()).then(|| {
        format!(
            "these feature gates of Cluster API are off: {}. Install or upgrade Cluster API v1.12 or later with \
             EXP_IN_PLACE_UPDATES=true and EXP_RUNTIME_SDK=true, or edit --feature-gates in those Deployments",
            off.join(", ")
        )
    }))
}

fn has_gate(deployment: &Value, gate: &str) -> bool {
    let args =
        each(&deployment["spec"]["template"]["spec"]["containers"]).flat_map(|container| each(&container["args"]));
    let settings = args.filter_map(Value::as_str).flat_map(|arg| arg.trim_start_matches("--feature-gates=").split(','));
    let last = settings.filter_map(|setting| setting.trim().strip_prefix(gate)?.strip_prefix('=')).last();
    last.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// The other extensions that serve one of our hooks, and whether each is sure to be asked about the same namespaces.
pub fn rivals<'a>(all: &'a [DynamicObject], our_selector: &Value) -> Vec<(&'a str, bool)> {
    let selects_all = |selector: &Value| selector.as_object().is_none_or(serde_json::Map::is_empty);
    let serves_a_hook = |it: &&DynamicObject| {
        each(&it.data["status"]["handlers"]).any(|it| HOOKS.iter().any(|hook| it["requestHook"]["hook"] == *hook))
    };
    let overlaps = |theirs: &Value| selects_all(theirs) || selects_all(our_selector) || theirs == our_selector;
    let others = all.iter().filter(|it| it.name() != EXTENSION_CONFIG).filter(serves_a_hook);
    others.map(|it| (it.name(), overlaps(&it.data["spec"]["namespaceSelector"]))).collect()
}

/// Why Cluster API has not discovered the extension's present spec, if it has not.
pub fn check_discovery(extension: &DynamicObject) -> Result<(), String> {
    let discovered = each(&extension.data["status"]["conditions"]).find(|it| it["type"] == "Discovered");
    match discovered.filter(|it| it["observedGeneration"] == json!(extension.metadata.generation)) {
        Some(condition) if condition["status"] == "True" => Ok(()),
        Some(condition) => Err(condition["message"].as_str().unwrap_or_default().into()),
        None => Err("Cluster API has not asked for its hooks".into()),
    }
}

async fn enable(session: &Session, namespace_labels: &[(String, String)], timeout: Duration) -> Result<()> {
    if let Some(remedy) = check_feature_gates(session).await.to("read Cluster API's Deployments")? {
        return Err(Exit::Refused.because(remedy));
    }
    let labels: Value = namespace_labels.iter().cloned().collect();
    let selector = if namespace_labels.is_empty() { json!({}) } else { json!({"matchLabels": labels}) };
    let before = list_extensions(session).await.to("list ExtensionConfigs")?;
    if let Some((rival, _)) = rivals(&before, &selector).into_iter().find(|(_, overlaps)| *overlaps) {
        return Err(Exit::Refused.because(format!(
            "ExtensionConfig {rival} serves the same hooks, and Cluster API stops rollouts in a namespace that has two. \
             Give it a namespaceSelector, and this command --namespace-label"
        )));
    }
    let existing = before.iter().find(|it| it.name() == EXTENSION_CONFIG);
    refuse_if_helms(existing)?;
    let (api, wanted) = (extensions(session), Patch::Apply(extension_config(session, selector).await?));
    api.patch(EXTENSION_CONFIG, &PatchParams::apply("byohctl").force(), &wanted)
        .await
        .to("apply the ExtensionConfig")?;

    let (mut states, mut cause) = (wait::follow(api.clone(), EXTENSION_CONFIG), String::new());
    let discovered = async {
        while let Some(extension) = states.try_next().await?.flatten() {
            match check_discovery(&extension) {
                Ok(()) => return Ok(()),
                Err(why) => cause = why,
            }
        }
        bail!("someone has deleted the ExtensionConfig")
    };
    match wait::within(timeout, discovered).await {
        Some(result) => result?,
        None if existing.is_some() => {
            return Err(Exit::TimedOut.because(format!("the hooks are not discovered: {cause}")));
        }
        None => {
            // Left like this, it would keep Cluster API from starting.
            api.delete(EXTENSION_CONFIG, &DeleteParams::default())
                .await
                .to("delete the undiscovered ExtensionConfig")?;
            return Err(
                Exit::TimedOut.because(format!("the hooks were not discovered, so nothing is enabled: {cause}"))
            );
        }
    }
    print("In-place upgrades are enabled. Set spec.upgradeStrategy to InPlace on each ByoCluster that is to use them.")
}

async fn extension_config(session: &Session, namespace_selector: Value) -> Result<Value> {
    let webhooks = Api::<ValidatingWebhookConfiguration>::all(session.client.clone()).get_opt(WEBHOOKS).await;
    let webhooks = webhooks
        .to("read the provider's webhooks")?
        .with_context(|| format!("the provider is not installed; {INSTALL}"))?;
    let service = webhooks.webhooks.iter().flatten().find_map(|webhook| webhook.client_config.service.as_ref());
    let service = service.context("the provider's webhooks name no Service")?;
    let deployments = deployments_of(session, "infrastructure-byoh").await.to("read the manager's Deployment")?;
    let mut volumes = deployments.iter().flat_map(|it| each(&it["spec"]["template"]["spec"]["volumes"]));
    let secret = volumes.find_map(|volume| volume["secret"]["secretName"].as_str());
    let secret = secret.context("no Deployment of the manager mounts a Secret with its certificate")?;
    Ok(json!({
        "apiVersion": "runtime.cluster.x-k8s.io/v1beta2",
        "kind": "ExtensionConfig",
        "metadata": {
            "name": EXTENSION_CONFIG,
            "annotations": {"runtime.cluster.x-k8s.io/inject-ca-from-secret": format!("{}/{secret}", service.namespace)},
            "ownerReferences": [webhooks.owner_ref(&())],
        },
        "spec": {
            "clientConfig": {"service": {"namespace": service.namespace, "name": service.name, "port": 443}},
            "namespaceSelector": namespace_selector,
        },
    }))
}

fn refuse_if_helms(extension: Option<&DynamicObject>) -> Result<()> {
    match extension.and_then(|it| it.annotation("meta.helm.sh/release-name")) {
        Some(release) => Err(Exit::Refused
            .because(format!("the Helm release {release} manages this; set its value inPlaceUpgrades.enabled"))),
        None => Ok(()),
    }
}

async fn disable(session: &Session) -> Result<()> {
    let all = list_extensions(session).await.to("list ExtensionConfigs")?;
    let Some(extension) = all.iter().find(|it| it.name() == EXTENSION_CONFIG) else {
        return print("In-place upgrades are disabled already.");
    };
    refuse_if_helms(Some(extension))?;
    let machines = session.dynamic_api::<Machine>(None, &CoreVersion::V1beta2);
    let machines = session::list(&machines, ListParams::default()).await.to("list Machines")?;
    if let Some(machine) =
        machines.iter().find(|it| it.is_updating() && it.spec.infrastructure_ref.kind == "ByoMachine")
    {
        let name = format!("{}/{}", machine.ns(), machine.name());
        return Err(
            Exit::Refused.because(format!("Machine {name} is being updated, which would then never end. Wait for it"))
        );
    }
    let clusters =
        session::list(&session.api_in::<ByoCluster>(None), ListParams::default()).await.to("list ByoClusters")?;
    extensions(session).delete(EXTENSION_CONFIG, &DeleteParams::default()).await.to("delete the ExtensionConfig")?;
    for cluster in clusters.iter().filter(|it| it.spec.upgrades_in_place()) {
        warn(format!(
            "ByoCluster {}/{} has the upgradeStrategy InPlace, so its upgrades will wait",
            cluster.ns(),
            cluster.name()
        ));
    }
    print("In-place upgrades are disabled.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_setting_of_a_gate_counts() {
        for (args, is_on) in [
            (json!(["--feature-gates=A=false,RuntimeSDK=true"]), true),
            (json!(["--feature-gates", "RuntimeSDK=True"]), true),
            (json!(["--feature-gates=RuntimeSDK=true", "--feature-gates=RuntimeSDK=false"]), false),
            (json!(["--feature-gates=RuntimeSDKTwo=true"]), false),
            (Value::Null, false),
        ] {
            let deployment = json!({"spec": {"template": {"spec": {"containers": [{"args": args}]}}}});
            assert_eq!(has_gate(&deployment, "RuntimeSDK"), is_on, "{args}");
        }
    }

    #[test]
    fn a_rival_serves_one_of_our_hooks() {
        let (all, theirs, ours) = (json!({}), json!({"matchLabels": {"a": "1"}}), json!({"matchLabels": {"a": "2"}}));
        for (name, hook, selector, our_selector, expected) in [
            ("other", "UpdateMachine", &all, &ours, Some(true)),
            ("other", "UpdateMachine", &theirs, &all, Some(true)),
            ("other", "UpdateMachine", &theirs, &ours, Some(false)),
            ("other", "GeneratePatches", &all, &all, None),
            (EXTENSION_CONFIG, "UpdateMachine", &all, &all, None),
        ] {
            let status = json!({"handlers": [{"requestHook": {"hook": hook}}]});
            let extension =
                json!({"metadata": {"name": name}, "spec": {"namespaceSelector": selector}, "status": status});
            let extensions = [serde_json::from_value(extension).unwrap()];
            assert_eq!(rivals(&extensions, our_selector).pop().map(|it| it.1), expected, "{name} {hook} {selector}");
        }
    }
}
