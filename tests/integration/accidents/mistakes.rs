//! Specs that are wrong, or that do not do what their author expects.

use anyhow::{Result, ensure};
use byoh_lab::eventually;
use serde_json::{Value, json};

use crate::ctl::ends;
use crate::support::{CLUSTER, CORE, JOIN, OURS, Site, cloud_config, condition, text};

tests![
    what_can_never_work_is_refused,
    an_edited_or_deleted_template_is_named,
    a_missing_installer_template_takes_no_host_and_a_corrected_mirror_arrives,
];

/// Patches the spec with kubectl, and returns the warnings that it prints.
pub(super) async fn warnings(site: &Site<'_>, kind: &str, name: &str, spec: Value) -> Result<String> {
    let patch = json!({"spec": spec}).to_string();
    let output =
        site.management.kubectl(&["patch", kind, name, "-n", &site.namespace, "--type=merge", "-p", &patch]).await?;
    ensure!(output.status.success(), "{output:?}");
    Ok(output.stderr)
}

async fn what_can_never_work_is_refused() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "refused").await?;
    let at = |host: &str| json!({"controlPlaneEndpoint": {"host": host, "port": 6443}});
    let template = |spec: Value| json!({"template": {"spec": spec}});
    for (kind, spec, cause) in [
        ("ByoCluster", at("10.0.0.2000"), "neither an IP address nor a host name"),
        ("ByoCluster", at("https://api.example"), "it is a URL"),
        ("ByoClusterTemplate", template(at("api.example:6443")), "it has a port"),
        ("ByoCluster", json!({"installerMirror": "htp:/x"}), "correct installerMirror"),
        ("K8sInstallerConfigTemplate", template(json!({"mirror": "htp:/x"})), "correct the mirror"),
    ] {
        let refusal = site.apply(kind, "x", json!({"spec": spec})).await.map_err(|error| format!("{error:#}"));
        assert!(refusal.as_ref().is_err_and(|refusal| refusal.contains(cause)), "{spec}: {refusal:?}");
    }
    let report = ends(site.management.byohctl(&["doctor", "-n", "misspelt", "--timeout=3m"]).await?, 5, "")?;
    assert!(report.contains("there is no such namespace"), "{report}");
    Ok(())
}

async fn an_edited_or_deleted_template_is_named() -> Result<()> {
    let site = Site::new("edited").await?;
    let in_rack = |rack: &str| json!({"template": {"spec": {"selector": {"matchLabels": {"rack": rack}}}}});
    site.apply("ByoMachineTemplate", "t", json!({"spec": in_rack("nroth")})).await?;
    let infrastructure = json!({"apiVersion": OURS, "kind": "ByoMachineTemplate", "name": "t"});
    let machine =
        json!({"clusterName": CLUSTER, "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": infrastructure});
    let spec = json!({"clusterName": CLUSTER, "replicas": 1, "selector": {}, "template": {"spec": machine}});
    let metadata = json!({"name": "workers", "namespace": site.namespace});
    let deployment = json!({"apiVersion": CORE, "kind": "MachineDeployment", "metadata": metadata, "spec": spec});
    byoh_lab::apply(&site.management.client(), deployment).await?;
    site.apply("ByoHost", "planned", json!({"metadata": {"labels": {"rack": "north"}}})).await?;
    let machine = crate::templates::only(&site, "ByoMachine", "cluster.x-k8s.io/deployment-name").await?;
    let name = text(&machine["metadata"]["name"]);
    site.until_reason("ByoMachine", name, "BYOHostsUnavailable", "not matching the selector rack=nroth").await?;

    let warned = warnings(&site, "ByoMachineTemplate", "t", in_rack("north")).await?;
    assert!(warned.contains("an edit has no effect on them"), "{warned}");
    let gives = |reason: &'static str| move |it: &Value| condition(it, "MatchesTemplate")["reason"] == reason;
    site.until("ByoMachine", name, "notices the edit", gives("TemplateChanged")).await?;
    site.delete("ByoMachineTemplate", "t").await?;
    site.until("ByoMachine", name, "notices the deletion", gives("TemplateMissing")).await?;
    let report = ends(site.management.byohctl(&["doctor", "-n", &site.namespace, "--timeout=3m"]).await?, 5, "")?;
    assert!(report.contains("its ByoMachineTemplate t is missing"), "{report}");
    site.delete("Cluster", CLUSTER).await
}

async fn a_missing_installer_template_takes_no_host_and_a_corrected_mirror_arrives() -> Result<()> {
    let site = Site::new("installer").await?;
    let host = site.host(&[]).await?;
    site.patch("ByoCluster", CLUSTER, json!({"spec": {"installerMirror": "/srv/wrong"}})).await?;
    let installer = json!({"apiVersion": OURS, "kind": "K8sInstallerConfigTemplate", "name": "t"});
    site.machine("m", json!({"installerRef": installer}), &cloud_config(&[JOIN])).await?;
    let says = |part: &'static str| move |it: &Value| text(&condition(it, "Ready")["message"]).contains(part);
    site.until("ByoMachine", "m", "names the template", says("K8sInstallerConfigTemplate")).await?;
    assert!(site.get("ByoHost", &host.name).await?["spec"]["claim"].is_null());

    site.apply("K8sInstallerConfigTemplate", "t", json!({"spec": {"template": {"spec": {}}}})).await?;
    site.until("ByoMachine", "m", "fails on the first mirror", says("/srv/wrong")).await?;
    let correct = async || site.patch("ByoCluster", CLUSTER, json!({"spec": {"installerMirror": "/srv/other"}})).await;
    eventually("the mirror is corrected", correct).await?;
    site.until("ByoMachine", "m", "tries the second", says("/srv/other")).await?;
    site.release("m", &host).await
}
