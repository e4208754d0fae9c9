//! The flavor with a ClusterClass.

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::{Management, Options, eventually, new_endpoint};
use serde_json::{Value, json};

use super::{
    CONTROL_PLANE, KUBE_VIP, NAME, WORKER, check_kube_vip, check_timeouts, create, generate, kubeadm_config, only,
    pause, play_workload_cluster, provision,
};
use crate::support::{SKIP, Site, text};

tests![
    a_changed_variable_rotates_the_template_and_the_host,
    the_class_works_without_kube_vip,
    release_check_a_move_copies_the_class,
    release_check_the_class_works_with_the_old_core,
];

/// The class repeats the default flavor's kubeadm configuration, and must not drift from it.
async fn check_against_the_default(site: &Site<'_>, variables: &[(&str, &str)]) -> Result<()> {
    let default: Vec<Value> = serde_saphyr::from_multiple(&generate(site, "", variables).ok().await?)?;
    let default = default.iter().find(|object| object["kind"] == "KubeadmControlPlane").context("no control plane")?;
    let query = ["get", "kubeadmcontrolplanes", "-ojson", "-n", &site.namespace];
    let ours: Value = serde_json::from_str(&site.management.kubectl(&query).ok().await?)?;
    for field in ["files", "preKubeadmCommands", "joinConfiguration/nodeRegistration/ignorePreflightErrors"] {
        let pointer = format!("/spec/kubeadmConfigSpec/{field}");
        assert_eq!(ours["items"][0].pointer(&pointer), Some(default.pointer(&pointer).context(field)?));
    }
    Ok(())
}

async fn a_changed_variable_rotates_the_template_and_the_host() -> Result<()> {
    let (site, endpoint) = (Site::empty(crate::shared().await?, "class").await?, new_endpoint()?.to_string());
    let mut variables = [
        ("WORKER_HOST_SELECTOR", "rack=1"),
        ("HOST_SELECTOR", "site=no,row=1"),
        ("CONTROL_PLANE_ENDPOINT_IP", &endpoint),
        ("INSTALLER_MIRROR", "/srv/files #2"),
        ("IMAGE_REPOSITORY", "registry.invalid/k8s"),
    ];
    create(&site, "topology", &variables).await?;
    let first = provision(&site, CONTROL_PLANE, &[("site", "no"), ("row", "1")]).await?;
    check_kube_vip(&first, &endpoint).await?;
    check_against_the_default(&site, &variables).await?;
    assert_eq!(kubeadm_config(&first, "ClusterConfiguration").await?["imageRepository"], "registry.invalid/k8s");

    play_workload_cluster(&site).await?;
    let old = provision(&site, WORKER, &[("site", "no"), ("row", "1"), ("rack", "1")]).await?;
    check_timeouts(&site, CONTROL_PLANE, "10m0s").await?;
    check_timeouts(&site, WORKER, "10m0s").await?;
    let before = only(&site, "ByoMachine", WORKER).await?;
    let is_ready = |config: &Value| config["status"]["ready"] == true;
    let config = site.until("K8sInstallerConfig", text(&before["metadata"]["name"]), "is ready", is_ready).await?;
    let plan = site.get("Secret", text(&config["status"]["installationSecret"]["name"])).await?;
    let plan = String::from_utf8(BASE64_STANDARD.decode(text(&plan["data"]["plan"]))?)?;
    assert!(plan.contains("/srv/files #2"), "{plan}");

    let new = site.host(&[SKIP, "--label=site=no,row=1,rack=2"]).await?;
    variables[0].1 = "rack=2";
    create(&site, "topology", &variables).await?;
    site.until_phase(&new.name, "Provisioned").await?;
    // The rollout goes on once the new Node is healthy, and no kubelet says that it is.
    let calm = ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|kind| json!({"type": kind, "status": "False"}));
    let patch = json!({"status": {"conditions": calm}}).to_string();
    site.management.kubectl(&["patch", "node", &new.name, "--subresource=status", "--patch", &patch]).ok().await?;
    site.until_phase(&old.name, "Available").await?;
    let after = only(&site, "ByoMachine", WORKER).await?;
    let template = |machine: &Value| machine["metadata"]["annotations"]["cluster.x-k8s.io/cloned-from-name"].clone();
    assert_ne!(template(&after), template(&before));
    assert_eq!([first.ran("reset"), old.ran("reset"), new.ran("join")], [0, 1, 1]);
    pause(&site).await
}

async fn the_class_works_without_kube_vip() -> Result<()> {
    behind_a_load_balancer(crate::shared().await?).await
}

async fn release_check_the_class_works_with_the_old_core() -> Result<()> {
    behind_a_load_balancer(&Management::start(Options { old_core: true, ..Options::default() }).await?).await
}

async fn behind_a_load_balancer(management: &Management) -> Result<()> {
    let (site, endpoint) = (Site::empty(management, "class-balanced").await?, new_endpoint()?.to_string());
    let variables = [
        ("CONTROL_PLANE_ENDPOINT_IP", endpoint.as_str()),
        ("CONTROL_PLANE_ENDPOINT_PORT", "443"),
        ("KUBE_VIP", "false"),
    ];
    create(&site, "topology", &variables).await?;
    let host = provision(&site, CONTROL_PLANE, &[]).await?;
    assert_eq!(kubeadm_config(&host, "ClusterConfiguration").await?["controlPlaneEndpoint"], format!("{endpoint}:443"));
    assert!(!host.exists(KUBE_VIP).await?);
    pause(&site).await
}

async fn release_check_a_move_copies_the_class() -> Result<()> {
    let (source, target) = futures::try_join!(crate::shared(), Management::start(Options::default()))?;
    let site = Site::empty(source, "class-move").await?;
    create(&site, "topology", &[("CONTROL_PLANE_ENDPOINT_IP", &new_endpoint()?.to_string())]).await?;
    let first = provision(&site, CONTROL_PLANE, &[]).await?;
    play_workload_cluster(&site).await?;
    let worker = provision(&site, WORKER, &[]).await?;
    let mut machines = Vec::new();
    for role in [CONTROL_PLANE, WORKER] {
        machines.push(site.until_running(text(&only(&site, "Machine", role).await?["metadata"]["name"])).await?);
    }

    let addon =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "addon", "namespace": site.namespace}});
    let resource =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cni"}, "data": {"a": addon.to_string()}});
    let set = json!({
        "apiVersion": "addons.cluster.x-k8s.io/v1beta1", "kind": "ClusterResourceSet", "metadata": {"name": "cni"},
        "spec": {
            "clusterSelector": {"matchLabels": {"cluster.x-k8s.io/cluster-name": NAME}},
            "resources": [{"kind": "ConfigMap", "name": "cni"}],
        },
    });
    source.apply(&site.namespace, &format!("{resource}\n{set}")).await?;
    let applied = ["get", "clusterresourcesetbinding", NAME, "-o=jsonpath={.spec.bindings}", "-n", &site.namespace];
    let binding = eventually("the resource set is applied", async || {
        let binding = source.kubectl(&applied).ok().await?;
        ensure!(binding.contains(r#""applied":true"#), "{binding}");
        Ok(binding)
    })
    .await?;

    let to = target.kubeconfig().display().to_string();
    source.byohctl(&["move", "-n", &site.namespace, "--clusters", NAME, "--to-kubeconfig", &to, "--yes"]).ok().await?;
    let there = Site { management: &target, namespace: site.namespace.clone(), token: String::new() };
    for machine in &machines {
        let moved = there.until_running(text(&machine["metadata"]["name"])).await?;
        assert_eq!(moved["spec"], machine["spec"]);
    }
    let query = ["get", "cluster", NAME, "-n", &site.namespace];
    let reconciled = "-o=jsonpath={.status.conditions[?(@.type=='TopologyReconciled')].status}";
    eventually("the target reconciles the topology", async || {
        ensure!(target.kubectl(&query).args([reconciled]).ok().await? == "True", "it does not");
        Ok(())
    })
    .await?;
    let names = ["get", "clusterclasses,clusters,byoclustertemplates,byohosts", "-oname", "-n", &site.namespace];
    let left = source.kubectl(&names).ok().await?;
    assert_eq!(left, "clusterclass.cluster.x-k8s.io/byoh\nbyoclustertemplate.infrastructure.cluster.x-k8s.io/byoh\n");
    assert_eq!(there.get("K8sInstallerConfigTemplate", NAME).await?["spec"]["template"]["spec"], json!({}));
    assert_eq!(target.kubectl(&applied).ok().await?, binding);
    for management in [source, &target] {
        management.kubectl(&["get", "clusterresourceset/cni", "configmap/cni", "-n", &site.namespace]).ok().await?;
    }
    assert_eq!(first.ran("reset") + worker.ran("reset"), 0);
    Ok(())
}
