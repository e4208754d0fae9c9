//! The flavor for a hosted control plane. The test plays Kamaji's provider, with the rights that we ship for it.

use anyhow::{Context, Result, ensure};
use byoh_lab::{HostedControlPlane, Mirror, RealHost, api, apply, checkout, client, eventually, unique};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{NAME, WORKER, create, kubeadm_config, only, pause, provision};
use crate::support::{Site, condition, text};

tests![workers_wait_for_an_endpoint_that_comes_late, e2e_a_real_worker_joins_and_is_released];

const GROUP: &str = "controlplane.cluster.x-k8s.io";

/// Applies the flavor, and shows that it waits for Kamaji.
async fn create_cluster(prefix: &str, variables: &[(&str, &str)]) -> Result<Site<'static>> {
    let site = Site::empty(crate::shared().await?, prefix).await?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("kamajicontrolplanes.{GROUP}"), "labels": {"cluster.x-k8s.io/v1beta2": "v1alpha2"}},
        "spec": {
            "group": GROUP, "scope": "Namespaced", "names": {"kind": "KamajiControlPlane", "plural": "kamajicontrolplanes"},
            "versions": [{"name": "v1alpha2", "served": true, "storage": true, "schema": schema}],
        },
    });
    apply(&site.management.client(), definition).await?;
    site.management.apply("default", &std::fs::read_to_string(checkout("config/kamaji/rbac.yaml"))?).await?;
    eventually("the flavor is applied", async || create(&site, "kamaji", variables).await).await?;
    site.until_reason("ByoCluster", NAME, "EndpointMissing", "Kamaji").await?;
    site.until("Cluster", NAME, "has its infrastructure", |it| it["status"]["infrastructureReady"] == true).await?;
    Ok(site)
}

/// In the order of Kamaji's provider, which waits for the Cluster's endpoint before it reports the control plane.
async fn publish(site: &Site<'_>, hosted: &HostedControlPlane) -> Result<()> {
    let endpoint = json!({"host": hosted.address().ip(), "port": hosted.address().port()});
    let kamaji =
        site.management.kubeconfig_for("system:serviceaccount:kamaji-system:capi-kamaji-controller-manager", None)?;
    let byo_clusters = site.api_as(&client(&kamaji).await?, "ByoCluster");
    byo_clusters.get(NAME).await?;
    byo_clusters
        .patch(NAME, &PatchParams::default(), &Patch::Merge(json!({"spec": {"controlPlaneEndpoint": endpoint}})))
        .await?;
    site.until("Cluster", NAME, "has the endpoint", |it| it["spec"]["controlPlaneEndpoint"] == endpoint).await?;

    let authority = hosted.authority();
    for (name, data) in [
        ("ca", json!({"tls.crt": authority.certificate, "tls.key": authority.key})),
        ("kubeconfig", json!({"value": hosted.kubeconfig()?})),
    ] {
        let metadata = json!({"labels": {"cluster.x-k8s.io/cluster-name": NAME}});
        let secret = json!({"metadata": metadata, "type": "cluster.x-k8s.io/secret", "stringData": data});
        site.apply("Secret", &format!("{NAME}-{name}"), secret).await?;
    }
    let status = json!({
        "initialization": {"controlPlaneInitialized": true}, "ready": true, "externalManagedControlPlane": true,
        "version": format!("v{}", byoh_lab::KUBERNETES),
    });
    api(&site.management.client(), &format!("{GROUP}/v1alpha2"), "KamajiControlPlane", Some(&site.namespace))
        .patch(&format!("{NAME}-control-plane"), &PatchParams::default(), &Patch::Merge(json!({"status": status})))
        .await?;
    site.until_reason("ByoCluster", NAME, "Provisioned", "").await.map(drop)
}

async fn workers_wait_for_an_endpoint_that_comes_late() -> Result<()> {
    let (site, hosted) = futures::try_join!(create_cluster("hosted", &[]), HostedControlPlane::start())?;
    publish(&site, &hosted).await?;
    let worker = provision(&site, WORKER, &[]).await?;
    let join = kubeadm_config(&worker, "JoinConfiguration").await?;
    assert_eq!(join["discovery"]["bootstrapToken"]["apiServerEndpoint"], hosted.address().to_string());
    pause(&site).await
}

async fn e2e_a_real_worker_joins_and_is_released() -> Result<()> {
    let (mirror, name) = (Mirror::start().await?, unique("worker"));
    let (site, host) = futures::try_join!(
        async { create_cluster("kamaji", &[("INSTALLER_MIRROR", &mirror.url()), ("POD_CIDR", "10.244.0.0/16")]).await },
        RealHost::boot_bare(&name)
    )?;
    host.enroll(&site.token, &site.namespace, &[]).await?;
    site.until_phase(&name, "Available").await?;
    let before = host.snapshot().await?;

    let hosted = HostedControlPlane::start().await?;
    publish(&site, &hosted).await?;
    let machine = only(&site, "Machine", WORKER).await?;
    let provider_id = site.until_running(text(&machine["metadata"]["name"])).await?["spec"]["providerID"].take();
    // In place of a CNI provider, whose pod nothing here would schedule.
    let network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge"}]});
    host.write("/etc/cni/net.d/10-lab.conflist", &network.to_string()).await?;
    let nodes = api(&hosted.client(), "v1", "Node", None);
    eventually("the Node is Ready", async || {
        let node: Value = json!(nodes.get(&name).await?);
        ensure!(condition(&node, "Ready")["status"] == "True" && node["spec"]["providerID"] == provider_id, "{node}");
        Ok(())
    })
    .await?;

    let scale = ["scale", "machinedeployment", "--all", "--replicas=0", "-n", &site.namespace];
    site.management.kubectl(&scale).ok().await?;
    site.until_phase(&name, "Available").await?;
    site.until_gone("Machine", text(&machine["metadata"]["name"])).await?;
    ensure!(nodes.get_opt(&name).await?.is_none());
    before.is_kept_by(&host).await.context("after the release")
}
