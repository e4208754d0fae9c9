//! Each flavor without a ClusterClass, as far as its hosts' bootstrap.

use anyhow::Result;
use byoh_lab::new_endpoint;
use serde_json::{Value, json};

use super::{
    CONTROL_PLANE, KUBE_VIP, NAME, WORKER, check_kube_vip, check_timeouts, create, generate, kubeadm_config, only,
    pause, play_workload_cluster, provision,
};
use crate::support::{Site, text};

tests![
    the_default_has_kube_vip_and_keeps_to_its_pools,
    an_external_load_balancer_needs_no_kube_vip,
    a_single_node_takes_pods,
    an_air_gap_names_only_its_own_servers,
    a_malformed_selector_is_refused,
    a_timeout_becomes_seconds_or_is_refused,
    init_and_join_settings_agree_in_every_flavor,
    unset_variables_pass_a_server_side_apply,
];

async fn the_default_has_kube_vip_and_keeps_to_its_pools() -> Result<()> {
    let (site, endpoint) = (Site::empty(crate::shared().await?, "default").await?, new_endpoint()?.to_string());
    let variables = [
        ("CONTROL_PLANE_ENDPOINT_IP", endpoint.as_str()),
        ("HOST_SELECTOR", "example.org/rack=007"),
        ("WORKER_HOST_SELECTOR", "gpu=true,ssd="),
        ("NODE_DRAIN_TIMEOUT", "3m"),
    ];
    create(&site, "", &variables).await?;
    let first = provision(&site, CONTROL_PLANE, &[("example.org/rack", "007")]).await?;
    check_kube_vip(&first, &endpoint).await?;
    assert_eq!(
        kubeadm_config(&first, "ClusterConfiguration").await?["controlPlaneEndpoint"],
        format!("{endpoint}:6443")
    );

    play_workload_cluster(&site).await?;
    let worker = provision(&site, WORKER, &[("example.org/rack", "007"), ("gpu", "true"), ("ssd", "")]).await?;
    let join = kubeadm_config(&worker, "JoinConfiguration").await?;
    assert_eq!(join["discovery"]["bootstrapToken"]["apiServerEndpoint"], format!("{endpoint}:6443"));
    assert_eq!((first.ran("init"), worker.ran("join"), worker.exists(KUBE_VIP).await?), (1, 1, false));
    check_timeouts(&site, CONTROL_PLANE, "3m0s").await?;
    check_timeouts(&site, WORKER, "3m0s").await?;
    pause(&site).await
}

async fn an_external_load_balancer_needs_no_kube_vip() -> Result<()> {
    let (site, endpoint) = (Site::empty(crate::shared().await?, "balanced").await?, new_endpoint()?.to_string());
    let variables = [
        ("CONTROL_PLANE_ENDPOINT_HOST", endpoint.as_str()),
        ("CONTROL_PLANE_ENDPOINT_PORT", "443"),
        ("CONTROL_PLANE_HOST_SELECTOR", "backend=yes"),
    ];
    create(&site, "external-lb", &variables).await?;
    let host = provision(&site, CONTROL_PLANE, &[("backend", "yes")]).await?;
    assert_eq!(kubeadm_config(&host, "ClusterConfiguration").await?["controlPlaneEndpoint"], format!("{endpoint}:443"));
    assert!(!host.exists(KUBE_VIP).await?);
    check_timeouts(&site, CONTROL_PLANE, "10m0s").await?;
    pause(&site).await
}

async fn a_single_node_takes_pods() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "single").await?;
    let endpoint = new_endpoint()?.to_string();
    create(&site, "single-node", &[("CONTROL_PLANE_ENDPOINT_IP", &endpoint), ("ENDPOINT_ON_HOST", "false")]).await?;
    let host = provision(&site, CONTROL_PLANE, &[]).await?;
    assert_eq!(kubeadm_config(&host, "InitConfiguration").await?["nodeRegistration"]["taints"], json!([]));
    assert!(!host.exists(KUBE_VIP).await?);
    assert_eq!(site.management.kubectl(&["get", "machinedeployments", "-n", &site.namespace]).ok().await?, "");
    check_timeouts(&site, CONTROL_PLANE, "10m0s").await?;
    pause(&site).await
}

async fn an_air_gap_names_only_its_own_servers() -> Result<()> {
    let (site, endpoint) = (Site::empty(crate::shared().await?, "air-gap").await?, new_endpoint()?.to_string());
    let variables = [
        ("CONTROL_PLANE_ENDPOINT_IP", endpoint.as_str()),
        ("INSTALLER_MIRROR", "https://files.invalid/byoh"),
        ("IMAGE_REPOSITORY", "registry.invalid:5000/k8s"),
        ("REGISTRY_SECRET", "007"),
        ("INSTALLER_MIRROR_SECRET", "007"),
        ("HOST_SELECTOR", "zone=closed"),
    ];
    let refusal = generate(&site, "air-gap", &variables[..1]).await?.stderr;
    assert!(refusal.contains("[IMAGE_REPOSITORY, INSTALLER_MIRROR] is not set"), "{refusal}");

    site.apply("Secret", "007", json!({"stringData": {"username": "robot", "password": "secret"}})).await?;
    create(&site, "air-gap", &variables).await?;
    let machine = only(&site, "ByoMachine", CONTROL_PLANE).await?;
    let host = provision(&site, CONTROL_PLANE, &[("zone", "closed")]).await?;
    let pod = check_kube_vip(&host, &endpoint).await?;
    assert_eq!(pod["spec"]["containers"][0]["image"], "registry.invalid:5000/k8s/kube-vip:v1.2.3");
    assert_eq!(kubeadm_config(&host, "ClusterConfiguration").await?["imageRepository"], "registry.invalid:5000/k8s");

    assert_eq!(machine["spec"]["installerRef"]["name"], NAME);
    let is_ready = |config: &Value| config["status"]["ready"] == true;
    let config = site.until("K8sInstallerConfig", text(&machine["metadata"]["name"]), "is ready", is_ready).await?;
    let registry = json!({"name": "_default", "url": "https://registry.invalid:5000", "secretRef": {"name": "007"}});
    assert_eq!(
        config["spec"],
        json!({"mirror": "https://files.invalid/byoh", "secretRef": {"name": "007"}, "registries": [registry]})
    );
    pause(&site).await
}

/// An upgrade in place turns the first node's `initConfiguration` into the `joinConfiguration`.
async fn init_and_join_settings_agree_in_every_flavor() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "agree").await?;
    let variables = ["CONTROL_PLANE_ENDPOINT_IP", "CONTROL_PLANE_ENDPOINT_HOST", "IMAGE_REPOSITORY"]
        .map(|name| (name, "192.0.2.1"));
    for flavor in ["", "external-lb", "single-node", "air-gap", "compact", "topology"] {
        let manifests = generate(&site, flavor, &variables).env("INSTALLER_MIRROR", "/srv").ok().await?;
        let objects: Vec<Value> = serde_saphyr::from_multiple(&manifests)?;
        let mut specs = objects.iter().filter_map(|it| {
            it["spec"].get("kubeadmConfigSpec").or(it.pointer("/spec/template/spec/kubeadmConfigSpec"))
        });
        let spec = specs.next().expect("there is no control plane");
        assert!(
            spec["initConfiguration"].is_object() && spec["initConfiguration"] == spec["joinConfiguration"],
            "{flavor}: {spec}"
        );
        if flavor == "compact" {
            assert_eq!(spec["joinConfiguration"]["nodeRegistration"]["taints"], json!([]));
            site.management.kubectl(&["apply", "--dry-run=server", "-f", "-"]).stdin(manifests).ok().await?;
        }
    }
    Ok(())
}

/// Flux applies this way, and it refuses a null where a variable was unset.
async fn unset_variables_pass_a_server_side_apply() -> Result<()> {
    let (site, endpoint) = (Site::empty(crate::shared().await?, "server-side").await?, new_endpoint()?.to_string());
    let variables = [
        ("CONTROL_PLANE_ENDPOINT_IP", endpoint.as_str()),
        ("INSTALLER_MIRROR", "/srv/files"),
        ("IMAGE_REPOSITORY", "registry.invalid"),
    ];
    let manifests = generate(&site, "air-gap", &variables).ok().await?;
    site.management
        .kubectl(&["apply", "--server-side", "--dry-run=server", "-f", "-"])
        .stdin(manifests)
        .ok()
        .await
        .map(drop)
}

async fn a_timeout_becomes_seconds_or_is_refused() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "timeouts").await?;
    for (timeout, seconds) in [
        ("", Some(600)),
        ("0s", Some(0)),
        ("75s", Some(75)),
        ("47m", Some(2820)),
        ("1h30m", Some(5400)),
        ("1m7s", None),
    ] {
        let variables = [("CONTROL_PLANE_ENDPOINT_IP", "192.0.2.1"), ("NODE_DRAIN_TIMEOUT", timeout)];
        let manifests = generate(&site, "single-node", &variables).ok().await?;
        let field = "-o=jsonpath={..nodeDrainTimeoutSeconds}";
        let applied = site.management.kubectl(&["create", "--dry-run=server", field, "-f=-"]).stdin(manifests).await?;
        assert_eq!(applied.stdout.parse().ok(), seconds, "{timeout}: {applied:?}");
        assert_eq!(applied.stderr.contains("nodeDrainTimeoutSeconds"), seconds.is_none(), "{applied:?}");
        assert!(!applied.stderr.contains("deprecated"), "{applied:?}");
    }
    Ok(())
}

/// It must never be read as no selector, which every host would fit.
async fn a_malformed_selector_is_refused() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "malformed").await?;
    let endpoint = new_endpoint()?.to_string();
    for selector in ["north", "site=north,rack", "site==north"] {
        let variables = [("CONTROL_PLANE_ENDPOINT_IP", endpoint.as_str()), ("HOST_SELECTOR", selector)];
        let output = generate(&site, "single-node", &variables).await?;
        assert!(!output.status.success() && output.stderr.contains("failed to parse yaml"), "{selector}: {output:?}");
    }
    Ok(())
}
