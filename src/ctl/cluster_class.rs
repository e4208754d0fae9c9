//! `clusterclass upgrade`: moves a stored ClusterClass to the v1beta2 references of kubeadm's templates.
//!
//! A patch applies only if its selector has the reference's apiVersion, and is otherwise skipped with no error. So the
//! references, the selectors and the patched fields change in one write, and every cluster's objects stay the same.

use anyhow::{Result, bail};
use clap::Subcommand;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::{Value, json};

use super::{
    args::Format,
    failure::{Exit, Request},
    output,
    session::Session,
};
use crate::{
    api::core::{self, CoreVersion},
    client,
};

const KINDS: [&str; 2] = ["KubeadmControlPlaneTemplate", "KubeadmConfigTemplate"];
/// The fields of a KubeadmConfigSpec that are the same in both versions.
const UNCHANGED: [&str; 17] = [
    "files",
    "users",
    "ntp",
    "mounts",
    "preKubeadmCommands",
    "postKubeadmCommands",
    "clusterConfiguration/imageRepository",
    "clusterConfiguration/controlPlaneEndpoint",
    "clusterConfiguration/apiServer/certSANs",
    "initConfiguration/nodeRegistration/name",
    "initConfiguration/nodeRegistration/criSocket",
    "initConfiguration/nodeRegistration/taints",
    "initConfiguration/nodeRegistration/ignorePreflightErrors",
    "joinConfiguration/nodeRegistration/name",
    "joinConfiguration/nodeRegistration/criSocket",
    "joinConfiguration/nodeRegistration/taints",
    "joinConfiguration/nodeRegistration/ignorePreflightErrors",
];

#[derive(Debug, Subcommand)]
pub enum ClusterClassCommand {
    /// Change a class's references to kubeadm's templates from v1beta1 to v1beta2, with no machine replaced
    ///
    /// Cluster API v1.16 is to drop v1beta1. A class with a patch that cannot be converted is left as it is.
    #[command(after_help = "\
Examples:
  byohctl clusterclass upgrade byoh -n fleet
  byohctl clusterclass upgrade byoh --dry-run -o yaml")]
    Upgrade {
        /// The ClusterClass
        name: String,
        /// Have the API server check the new class, and store nothing
        #[arg(long)]
        dry_run: bool,
    },
}

pub fn api(session: &Session, scope: Option<&str>) -> Api<DynamicObject> {
    session.dynamic_api(scope, &ApiResource::from_gvk(&GroupVersionKind::gvk(core::GROUP, "v1beta2", "ClusterClass")))
}

pub async fn run(session: &Session, ClusterClassCommand::Upgrade { name, dry_run }: ClusterClassCommand) -> Result<()> {
    session.require_one_namespace("a ClusterClass")?;
    if client::core_version(&session.client).await.to("find Cluster API's version")? != Some(CoreVersion::V1beta2) {
        bail!("this cluster does not serve Cluster API's v1beta2; upgrade Cluster API to v1.11 or later first");
    }
    let classes = api(session, Some(&session.namespace));
    let mut class = classes.get(&name).await.to(format!("get ClusterClass {name}"))?;
    let spec = upgraded(&class.data["spec"]).map_err(|patch| {
        Exit::Refused.because(format!(
            "{patch}. Change that patch, its selector and the class's references to v1beta2 by hand, in one edit"
        ))
    })?;
    let outcome = if spec == class.data["spec"] {
        "unchanged"
    } else {
        class.data["spec"] = spec;
        let params = PostParams { dry_run, ..PostParams::default() };
        class = classes.replace(&name, &params, &class).await.to(format!("update ClusterClass {name}"))?;
        if dry_run { "upgraded (dry run)" } else { "upgraded" }
    };
    match session.format {
        Format::Table => output::print(format!("{name} {outcome}")),
        _ => session.print_objects(&[class], true),
    }
}

fn is_old(reference: &Value) -> bool {
    KINDS.iter().any(|kind| reference["kind"] == *kind)
        && reference["apiVersion"].as_str().is_some_and(|version| version.ends_with("/v1beta1"))
}

/// Whether a v1beta2 class's spec names a kubeadm template by v1beta1.
pub fn is_outdated(spec: &Value) -> bool {
    upgraded(spec).as_ref() != Ok(spec)
}

fn upgrade_references(value: &mut Value) {
    if is_old(value) {
        value["apiVersion"] = value["apiVersion"].as_str().map(|old| old.replace("/v1beta1", "/v1beta2")).into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(upgrade_references),
        Value::Object(fields) => fields.values_mut().for_each(upgrade_references),
        _ => {}
    }
}

/// The new spec, or which patch stands in the way.
fn upgraded(spec: &Value) -> Result<Value, String> {
    fn items<'a>(parent: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
        parent.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
    }
    let (mut new, mut external) = (spec.clone(), None);
    for patch in items(&mut new, "patches") {
        let name = patch["name"].to_string();
        external = external.or(patch.get("external").map(|_| name.clone()));
        for definition in items(patch, "definitions").filter(|definition| is_old(&definition["selector"])) {
            for change in items(definition, "jsonPatches") {
                upgrade_change(change)
                    .ok_or(format!("patch {name} sets {}, which may differ in v1beta2", change["path"]))?;
            }
        }
    }
    upgrade_references(&mut new);
    match external.filter(|_| new != *spec) {
        Some(name) => Err(format!("patch {name} is an extension's, which may not know v1beta2")),
        None => Ok(new),
    }
}

/// v1beta2 has `extraArgs` as a list.
fn upgrade_change(change: &mut Value) -> Option<()> {
    let path = change["path"].as_str()?.strip_prefix("/spec/template/spec/")?;
    let path = path.strip_prefix("kubeadmConfigSpec/").unwrap_or(path);
    let is_below = |field: &&str| path.strip_prefix(field).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    if UNCHANGED.iter().any(is_below) {
        return Some(());
    }
    let component = path.strip_prefix("clusterConfiguration/")?;
    let is_component = ["apiServer", "controllerManager", "scheduler"].contains(&component);
    let value = change.get_mut("value")?.as_object_mut().filter(|value| is_component && value.len() == 1)?;
    let arguments = value.get("extraArgs")?.as_object()?;
    value["extraArgs"] = arguments.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_v1beta1_class_gets_the_patches_of_the_v1beta2_one() {
        let spec = |yaml: &str| serde_saphyr::from_multiple::<Value>(yaml).unwrap()[0]["spec"].take();
        let old = spec(include_str!("../../config/templates/v1beta1/clusterclass-byoh.yaml"));
        let new = spec(include_str!("../../config/templates/clusterclass-byoh.yaml"));
        assert_eq!(upgraded(&old).unwrap()["patches"], new["patches"]);
        assert!(is_outdated(&old) && !is_outdated(&new));
    }

    #[test]
    fn a_patch_that_might_change_its_meaning_is_refused() {
        let selector = json!({"apiVersion": "bootstrap.cluster.x-k8s.io/v1beta1", "kind": "KubeadmConfigTemplate"});
        let setting = |path: &str| {
            let change = json!({"op": "add", "path": format!("/spec/template/spec/{path}"), "value": {"a": "b"}});
            json!({"name": "mine", "definitions": [{"selector": selector, "jsonPatches": [change]}]})
        };
        let extension = json!({"name": "theirs", "external": {}});
        for (patches, refused) in [
            (json!([setting("files/-")]), None),
            (json!([setting("filesystems")]), Some("mine")),
            (json!([setting("joinConfiguration/nodeRegistration/kubeletExtraArgs")]), Some("mine")),
            (json!([setting("files"), extension]), Some("theirs")),
            (json!([extension]), None),
        ] {
            let error = upgraded(&json!({"patches": patches})).err();
            assert_eq!(error.as_deref().and_then(|error| error.split('"').nth(1)), refused, "{patches}");
        }
    }
}
