//! A clusterctl repository with this release and a likeness of v0.5.0, whose manager never runs.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use byoh_lab::{checkout, scratch};
use serde_json::{Value, json};

use super::go_agent::GROUP;
use crate::support::text;

pub const VERSION: &str = byoh_lab::V1BETA1_VERSION;
const COMPONENTS: &str = "infrastructure-components.yaml";
const RBAC: &str = "rbac.authorization.k8s.io";

/// Where the old release's CRDs come from.
#[derive(Clone, Copy)]
pub enum Crds {
    /// Ours, less the fields that matter here.
    Derived,
    /// Its own files, in `../shared`.
    Original,
}

fn old_crd(mut crd: Value, source: Crds) -> Result<Value> {
    let plural = text(&crd["spec"]["names"]["plural"]).to_owned();
    if let Crds::Original = source {
        let file = crate::shared_files::shared(&format!("v0.5.0-crds/infrastructure.cluster.x-k8s.io_{plural}.yaml"))?;
        crd["spec"] = serde_saphyr::from_str::<Value>(&fs::read_to_string(file)?)?["spec"].take();
    }
    let fields = crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties");
    if let Some(fields) = fields.and_then(Value::as_object_mut) {
        fields.retain(|name, _| !["claim", "identity", "pick"].contains(&name.as_str()));
    }
    crd["metadata"]["labels"] = json!({"cluster.x-k8s.io/v1beta1": "v1beta1"});
    if ["byohosts", "byoclusters", "byoclustertemplates"].contains(&plural.as_str()) {
        let service = json!({"name": "byoh-webhook-service", "namespace": "byoh-system", "path": "/convert"});
        let webhook = json!({"clientConfig": {"service": service}, "conversionReviewVersions": ["v1"]});
        crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
    }
    Ok(crd)
}

/// A ClusterRole, and its binding to all Go agents.
fn grant(role: &str, binding: &str, group: &str, resources: &[&str], verbs: &[&str]) -> [Value; 2] {
    let version = format!("{RBAC}/v1");
    let rule = json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    [
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": role}, "rules": [rule]}),
        json!({
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": {"name": binding},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": GROUP}],
        }),
    ]
}

fn old_components(ours: &str, crds: Crds) -> Result<String> {
    let mut objects = Vec::new();
    for document in ours.split("\n---\n") {
        let mut object: Value = serde_saphyr::from_str(document)?;
        match text(&object["kind"]) {
            "CustomResourceDefinition" if object["spec"]["names"]["kind"] == "ByoMaintenance" => continue,
            "CustomResourceDefinition" => object = old_crd(object, crds)?,
            "ValidatingWebhookConfiguration" => continue,
            "ClusterRole" | "ClusterRoleBinding" if object["metadata"]["name"] == "byoh-system-enrolment" => continue,
            "Namespace" => object["metadata"]["labels"] = json!({}),
            "Deployment" => {
                let pod = &mut object["spec"]["template"]["spec"];
                let mut manager = pod["containers"][0].take();
                (manager["command"], manager["securityContext"]) = (json!(["/manager"]), json!({}));
                pod["containers"] = json!([manager, {"name": "kube-rbac-proxy", "image": "registry.invalid/proxy"}]);
                pod["securityContext"] = json!({});
            }
            _ => {}
        }
        objects.push(object);
    }
    let (hosts, all) =
        (["byohosts", "byohosts/status"], ["create", "delete", "get", "list", "patch", "update", "watch"]);
    let group = "infrastructure.cluster.x-k8s.io";
    objects.extend(grant("byoh-byohost-editor-role", "byoh-byohost-editor-clusterrole-binding", group, &hosts, &all));
    objects.extend(grant(
        "byoh-secret-reader-clusterrole",
        "byoh-secret-reader-clusterrole-binding",
        "",
        &["secrets"],
        &["get"],
    ));
    Ok(objects.iter().map(|object| format!("{object}\n")).collect::<Vec<_>>().join("---\n"))
}

/// Holds v0.5.0 alone until [`Self::publish_ours`], since the lab installs the latest.
pub struct Repository(PathBuf);

impl Repository {
    pub fn new(crds: Crds) -> Result<Self> {
        let repository = Self(scratch("repository")?.join("infrastructure-byoh"));
        repository.publish("v0.5.0", |ours| old_components(&ours, crds))?;
        // clusterctl looks for the newest series that this names.
        let series = [json!({"major": 0, "minor": 5, "contract": "v1beta1"})];
        let metadata =
            json!({"apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3", "kind": "Metadata", "releaseSeries": series});
        fs::write(repository.0.join("v0.5.0/metadata.yaml"), metadata.to_string())?;
        Ok(repository)
    }

    pub fn components(&self) -> PathBuf {
        self.0.join("latest").join(COMPONENTS)
    }

    pub fn publish_ours(&self) -> Result<()> {
        self.publish(VERSION, Ok)
    }

    fn publish(&self, version: &str, edit: impl Fn(String) -> Result<String>) -> Result<()> {
        let (ours, directory) = (checkout("dist/infrastructure-byoh").join(VERSION), self.0.join(version));
        fs::create_dir_all(&directory)?;
        fs::copy(ours.join("metadata.yaml"), directory.join("metadata.yaml"))?;
        Ok(fs::write(directory.join(COMPONENTS), edit(fs::read_to_string(ours.join(COMPONENTS))?)?)?)
    }
}
