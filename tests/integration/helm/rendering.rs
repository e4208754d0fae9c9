//! What the chart makes of its values.

use std::collections::BTreeMap;

use anyhow::Result;
use byoh_lab::{Run, checkout, helm};
use serde_json::{Value, json};

use crate::support::text;

tests![
    the_chart_has_current_copies_and_no_links,
    the_chart_installs_what_clusterctl_does,
    each_value_reaches_its_place,
    the_schema_refuses_mistakes
];

const DEPLOYMENT: &str = "Deployment byoh-controller-manager";

fn template(namespace: &str, values: &Value) -> Run {
    helm(&["template", "byoh", "--values=-", "-n", namespace]).args([checkout("charts/byoh")]).stdin(values.to_string())
}

/// The objects that it prints, by kind and name.
async fn objects(run: Run) -> Result<BTreeMap<String, Value>> {
    let all: Vec<Value> = serde_saphyr::from_multiple(&run.ok().await?)?;
    Ok(all.into_iter().map(|it| (format!("{} {}", text(&it["kind"]), text(&it["metadata"]["name"])), it)).collect())
}

/// Takes out how each of the two tools marks its objects, and the defaults that only one of them writes.
fn unmarked(mut object: Value) -> Value {
    let is_crd = object["kind"] == "CustomResourceDefinition";
    object["status"] = Value::Null;
    // clusterctl takes these kinds for namespaced, and the API server drops the field.
    if text(&object["apiVersion"]).starts_with("flowcontrol.") {
        object["metadata"]["namespace"] = Value::Null;
    }
    if object["kind"] == "Deployment" && object["spec"]["strategy"].is_null() {
        object["spec"]["strategy"] = json!({});
    }
    if let Some(metadata) = object["metadata"].as_object_mut() {
        for map in metadata.values_mut().filter_map(Value::as_object_mut) {
            map.retain(|key, _| !key.starts_with("app.kubernetes.io/") && !key.starts_with("helm.sh/"));
            map.retain(|key, _| is_crd || key != "clusterctl.cluster.x-k8s.io");
        }
        metadata.retain(|_, value| !value.is_null() && *value != json!({}));
    }
    if let Some(container) = object.pointer_mut("/spec/template/spec/containers/0").and_then(Value::as_object_mut) {
        container.entry("imagePullPolicy").or_insert("IfNotPresent".into());
    }
    object
}

/// Flux drops symbolic links from a Git checkout.
async fn the_chart_has_current_copies_and_no_links() -> Result<()> {
    let script = "find charts -type l; for directory in crds config/flow-control config/monitoring config/rbac \
                  config/webhook; do diff -r -x kustomization.yaml $directory charts/byoh/manifests/${directory##*/}; done";
    let output = std::process::Command::new("sh").args(["-c", script]).current_dir(checkout("")).output()?;
    assert_eq!(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), "", "run `make chart`");
    Ok(())
}

async fn the_chart_installs_what_clusterctl_does() -> Result<()> {
    let provider = ["generate", "provider", "--infrastructure=byoh", "--target-namespace=elsewhere"];
    let mut components = objects(crate::shared().await?.clusterctl(&provider)).await?;
    components.remove("Namespace elsewhere");
    let chart = objects(template("elsewhere", &json!({}))).await?;
    assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(components.keys()));
    for ((name, ours), theirs) in chart.into_iter().zip(components.into_values()) {
        assert_eq!(unmarked(ours), unmarked(theirs), "{name}");
    }

    let about = helm(&["show", "chart"]).args([checkout("charts/byoh")]).ok().await?;
    let (about, version) = (serde_saphyr::from_str::<Value>(&about)?, env!("CARGO_PKG_VERSION"));
    assert_eq!([&about["version"], &about["appVersion"]], [version, &format!("v{version}")]);
    Ok(())
}

async fn each_value_reaches_its_place() -> Result<()> {
    let in_pod = json!({
        "imagePullSecrets": [{"name": "007"}],
        "nodeSelector": {"rack": "4"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
        "priorityClassName": "true",
    });
    let mut values = json!({
        "image": {"repository": "registry.invalid/byoh", "tag": "1.10"},
        "replicas": 2,
        "resources": {"limits": {"memory": "1Gi"}},
        "podLabels": {"team": "no", "control-plane": "other"},
        "podAnnotations": {"note": "a: {{ b }}\n# c"},
        "manager": {
            "hostCredentials": "service-account", "manualCSRApproval": true, "hostOfflineAfter": "2m", "releaseTimeout": "1h", "namespace": "fleet",
            "watchFilter": "a", "allowCrossNamespaceHosts": true, "verbosity": 4, "loggingFormat": "json",
            "extraArgs": ["--logtostderr"], "extraEnv": [{"name": "NO_PROXY", "value": "*"}],
        },
        "podDisruptionBudget": {"enabled": true, "maxUnavailable": "50%"},
        "serviceMonitor": {"enabled": true, "labels": {"release": "1"}},
        "prometheusRule": {"enabled": true, "labels": {"release": "2"}},
        "grafanaDashboard": {"enabled": true},
        "flowControl": {"enabled": false},
    });
    let in_pod = in_pod.as_object().into_iter().flatten();
    in_pod.clone().for_each(|(field, value)| values[field] = value.clone());
    let all = objects(template("123", &values)).await?;

    let Value::Object(pod) = &all[DEPLOYMENT]["spec"]["template"] else { panic!("there is no pod") };
    in_pod.for_each(|(field, value)| assert_eq!(pod["spec"][field], *value));
    assert_eq!(pod["metadata"]["annotations"], values["podAnnotations"]);
    assert_eq!(
        [&pod["metadata"]["labels"]["team"], &pod["metadata"]["labels"]["control-plane"]],
        ["no", "controller-manager"]
    );
    assert_eq!(all[DEPLOYMENT]["spec"]["replicas"], 2);
    let manager = &pod["spec"]["containers"][0];
    assert_eq!([&manager["image"], &manager["resources"]["limits"]["memory"]], ["registry.invalid/byoh:1.10", "1Gi"]);
    assert_eq!([0, 2, 3].map(|index| &manager["env"][index]["value"]), ["enable", "service-account", "*"]);
    // OpenShift's restricted-v2 refuses a pod that names its own.
    assert!(["runAsUser", "runAsGroup", "fsGroup"].iter().all(|id| !pod["spec"].to_string().contains(id)));
    let flags = "--leader-elect --allow-cross-namespace-hosts=true --host-offline-after=2m --logging-format=json \
                 --namespace=fleet --release-timeout=1h --v=4 --watch-filter=a --logtostderr";
    assert_eq!(manager["args"], json!(Vec::from_iter(flags.split(' '))));

    let monitor = &all["ServiceMonitor byoh-controller-manager"];
    let service = &all["Service byoh-controller-manager-metrics-service"];
    assert_eq!(monitor["metadata"]["labels"]["release"], "1");
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    let selects = |selector: &Value, object: &Value| {
        selector.as_object().is_some_and(|it| it.iter().all(|(key, value)| object["metadata"]["labels"][key] == *value))
    };
    let budget = &all["PodDisruptionBudget byoh-controller-manager"]["spec"];
    assert_eq!(budget["maxUnavailable"], "50%");
    assert!(selects(&monitor["spec"]["selector"]["matchLabels"], service));
    assert!(
        selects(&service["spec"]["selector"], &json!(pod)) && selects(&budget["selector"]["matchLabels"], &json!(pod))
    );
    assert_eq!(all["ClusterRoleBinding byoh-manager-rolebinding"]["subjects"][0]["namespace"], "123");

    assert!(!all.contains_key("FlowSchema byoh-agents"));

    let shipped = |file: &str| std::fs::read_to_string(checkout("config/monitoring").join(file));
    let (rule, dashboard) = (&all["PrometheusRule byoh"], &all["ConfigMap byoh-dashboard"]);
    assert_eq!(rule["spec"], serde_saphyr::from_str::<Value>(&shipped("alerts.yaml")?)?);
    assert_eq!(dashboard["data"]["byoh.json"], shipped("dashboard.json")?);
    assert_eq!(
        [&rule["metadata"]["labels"]["release"], &dashboard["metadata"]["labels"]["grafana_dashboard"]],
        ["2", "1"]
    );

    let digest = format!("sha256:{}", "0".repeat(64));
    let pinned = objects(template("byoh-system", &json!({"image": {"digest": digest}}))).await?;
    let image = &pinned[DEPLOYMENT]["spec"]["template"]["spec"]["containers"][0]["image"];
    assert_eq!(*image, format!("localhost/byoh-controller-manager@{digest}"));
    Ok(())
}

async fn the_schema_refuses_mistakes() -> Result<()> {
    for (values, field) in [
        (json!({"replicaCount": 2}), "replicaCount"),
        (json!({"image": {"tag": 1.10}}), "/image/tag"),
        (json!({"certManager": {"enabled": "false"}}), "/certManager/enabled"),
        (json!({"manager": {"releaseTimeout": "90"}}), "/manager/releaseTimeout"),
        (json!({"manager": {"loggingFormat": "JSON"}}), "/manager/loggingFormat"),
        (json!({"prometheusRule": {"enabled": "no"}}), "/prometheusRule/enabled"),
    ] {
        let output = template("byoh-system", &values).await?;
        assert!(!output.status.success() && output.stderr.contains(field), "{values}: {}", output.stderr);
    }
    Ok(())
}
