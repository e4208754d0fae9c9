//! Generates `crds/` from the types, and fails when the two differ. `make crds` rewrites the files.

use k8s_openapi::Resource;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use crate::api::{
    bootstrap_kubeconfig::BootstrapKubeconfig,
    cluster::{ByoCluster, ByoClusterTemplate},
    host::ByoHost,
    installer::{K8sInstallerConfig, K8sInstallerConfigTemplate},
    machine::{ByoMachine, ByoMachineTemplate},
    maintenance::ByoMaintenance,
};
use crate::tests::reference;

const READY: &str = r#".status.conditions[?(@.type=="Ready")]"#;

fn column(name: &str, path: &str) -> Value {
    json!({"name": name, "type": "string", "jsonPath": path})
}

fn wide(name: &str, path: &str) -> Value {
    json!({"name": name, "type": "string", "jsonPath": path, "priority": 1})
}

fn ready(name: &str) -> Value {
    let field = if name == "Ready" { "status".into() } else { name.to_lowercase() };
    column(name, &format!("{READY}.{field}"))
}

/// Turns schemars' output into a structural schema in which an absent field and a null one are the same.
fn make_structural(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(Value::Array(choices)) = schema.remove("anyOf") {
        let present = choices.into_iter().find(|choice| choice["type"] != "null");
        for (key, value) in present.as_ref().and_then(Value::as_object).into_iter().flatten() {
            schema.entry(key).or_insert(value.clone());
        }
    }
    if let Some(Value::Array(types)) = schema.get("type").cloned() {
        schema.insert("type".into(), types[0].clone());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    schema.retain(|key, value| !(key == "title" || key == "$schema" || (key == "default" && value.is_object())));
    schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
        .for_each(|(_, field)| make_structural(field));
    for nested in ["items", "additionalProperties"] {
        schema.get_mut(nested).into_iter().for_each(make_structural);
    }
}

fn crd<K: Resource + JsonSchema>(short_name: Option<&str>, mut columns: Vec<Value>) -> Value {
    let generator = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
    let mut schema = generator.into_root_schema_for::<K>().to_value();
    make_structural(&mut schema);
    let fields = &mut schema["properties"];
    fields["apiVersion"] = json!({"type": "string", "description": "The API group and version of this object."});
    fields["kind"] = json!({"type": "string", "description": "The kind of this object."});
    fields["metadata"] = json!({"type": "object"});
    let subresources = if fields.get("status").is_some() { json!({"status": {}}) } else { json!({}) };
    let age = columns.len() - usize::from(columns.last().is_some_and(|column| column["name"] == "Message"));
    columns.insert(age, json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}));

    let mut labels = json!({"cluster.x-k8s.io/v1beta1": "v1beta1", "cluster.x-k8s.io/v1beta2": "v1beta1"});
    // Nothing owns these, so `clusterctl move` would leave them behind.
    if [ByoHost::KIND, ByoMaintenance::KIND, K8sInstallerConfigTemplate::KIND].contains(&K::KIND) {
        labels["clusterctl.cluster.x-k8s.io/move"] = json!("");
    }
    let mut names = json!({
        "kind": K::KIND,
        "listKind": format!("{}List", K::KIND),
        "plural": K::URL_PATH_SEGMENT,
        "singular": K::KIND.to_lowercase(),
        "categories": ["cluster-api"],
    });
    if let Some(short_name) = short_name {
        names["shortNames"] = json!([short_name]);
    }
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{}", K::URL_PATH_SEGMENT, K::GROUP), "labels": labels},
        "spec": {
            "group": K::GROUP,
            "names": names,
            "scope": "Namespaced",
            "versions": [{
                "name": K::VERSION,
                "served": true,
                "storage": true,
                "subresources": subresources,
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn all() -> [Value; 9] {
    let cluster = || column("Cluster", r".metadata.labels.cluster\.x-k8s\.io/cluster-name");
    let paused = || column("Paused", r#".status.conditions[?(@.type=="Paused")].status"#);
    let host_columns = vec![
        column("Phase", ".status.phase"),
        column("Online", r#".status.conditions[?(@.type=="Online")].status"#),
        column("Cordoned", r#".status.conditions[?(@.type=="Cordoned")].status"#),
        column("Cluster", ".spec.claim.cluster"),
        column("Machine", ".spec.claim.machine"),
        ready("Reason"),
        column("OSName", ".status.hostinfo.osname"),
        column("OSImage", ".status.hostinfo.osimage"),
        column("Arch", ".status.hostinfo.architecture"),
        wide("CPU", ".status.capacity.cpu"),
        wide("Memory", ".status.capacity.memory"),
        wide("Agent", ".status.agentVersion"),
        wide("Kernel", ".status.boot.kernelVersion"),
        wide("Message", &format!("{READY}.message")),
    ];
    let machine_columns = vec![
        cluster(),
        column("Host", ".spec.pick.host"),
        paused(),
        ready("Ready"),
        ready("Reason"),
        column("Upgrade", ".status.upgrade.phase"),
        wide("ProviderID", ".spec.providerID"),
        ready("Message"),
    ];
    let endpoint = column("Endpoint", ".spec.controlPlaneEndpoint.host");
    let token_columns = vec![
        column("Server", ".spec.apiserver"),
        ready("Ready"),
        ready("Reason"),
        column("Expires", ".status.expiresAt"),
    ];
    let count =
        |name: &str| json!({"name": name, "type": "integer", "jsonPath": format!(".status.{}", name.to_lowercase())});
    let mut maintenance_columns = vec![column("Action", ".spec.action"), column("Phase", ".status.phase")];
    maintenance_columns
        .extend(["Done", "Running", "Waiting", "Skipped"].map(count).into_iter().chain([ready("Message")]));
    [
        crd::<BootstrapKubeconfig>(None, token_columns),
        crd::<ByoCluster>(
            Some("byoc"),
            vec![cluster(), endpoint, paused(), ready("Ready"), ready("Reason"), ready("Message")],
        ),
        crd::<ByoClusterTemplate>(Some("byoct"), vec![]),
        crd::<ByoHost>(Some("byoh"), host_columns),
        crd::<ByoMachine>(Some("byom"), machine_columns),
        crd::<ByoMachineTemplate>(None, vec![]),
        crd::<ByoMaintenance>(None, maintenance_columns),
        crd::<K8sInstallerConfig>(None, vec![cluster(), column("Ready", ".status.ready"), ready("Reason")]),
        crd::<K8sInstallerConfigTemplate>(None, vec![]),
    ]
}

#[test]
fn crds_match_the_types() {
    for crd in all() {
        let path = format!("crds/{}.yaml", crd["spec"]["names"]["plural"].as_str().unwrap());
        let yaml = format!("# Generated from src/api by `make crds`.\n{}", serde_saphyr::to_string(&crd).unwrap());
        reference::check_file(&path, &yaml, "crds");
    }
}

#[test]
fn the_reference_is_current() {
    reference::check_api(&all());
}

#[test]
fn every_field_is_explained() {
    fn undescribed(schema: &Value, path: &str) -> Vec<String> {
        let fields = schema["items"]["properties"].as_object().or(schema["properties"].as_object());
        let check = |(name, field): (&String, &Value)| {
            let path = format!("{path}.{name}");
            let own = (field["description"].is_null() && name != "metadata").then(|| path.clone());
            own.into_iter().chain(undescribed(field, &path))
        };
        fields.into_iter().flatten().flat_map(check).collect()
    }
    for crd in all() {
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        assert_eq!(undescribed(schema, ""), Vec::<String>::new(), "in {}", crd["metadata"]["name"]);
    }
}
