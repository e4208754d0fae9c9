//! A control-plane endpoint that is taken, wrong, or about to be lost.

use anyhow::Result;
use byoh_lab::{eventually, new_endpoint};
use serde_json::{Value, json};

use super::mistakes::warnings;
use crate::support::{JOIN, OURS, SKIP, Site, cloud_config};
use crate::templates::{CONTROL_PLANE, NAME, create, only, pause, play_workload_cluster};

tests![
    a_second_cluster_on_one_endpoint_waits_and_an_edit_is_named,
    a_single_node_takes_only_its_own_host_and_is_not_replaced,
];

async fn a_second_cluster_on_one_endpoint_waits_and_an_edit_is_named() -> Result<()> {
    let (first, endpoint) = (Site::empty(crate::shared().await?, "first").await?, new_endpoint()?.to_string());
    first.add_cluster_at("running", &first.management.kubeconfig_for("workload", None)?, &endpoint).await?;
    let second = Site::empty(first.management, "second").await?;
    let at = |host: &str| json!({"controlPlaneEndpoint": {"host": host, "port": 6443}});
    second.apply("ByoCluster", "c", json!({"spec": at(&endpoint)})).await?;
    let reference = json!({"apiVersion": OURS, "kind": "ByoCluster", "name": "c"});
    second.apply("Cluster", "c", json!({"spec": {"infrastructureRef": reference}})).await?;
    second.machine("m", json!({}), &cloud_config(&[JOIN])).await?;

    let other = format!("Cluster {}/running has the endpoint {endpoint}:6443", first.namespace);
    second.until_reason("ByoCluster", "c", "EndpointInUse", &other).await?;
    second.until_reason("ByoMachine", "m", "EndpointInUse", &other).await?;
    assert_ne!(second.get("ByoCluster", "c").await?["status"]["ready"], true);
    first.until_reason("ByoCluster", "running", "Provisioned", "").await?;
    second.patch("ByoCluster", "c", json!({"spec": {"allowSharedEndpoint": true}})).await?;
    second
        .until("Cluster", "c", "has the endpoint", |it| it["spec"]["controlPlaneEndpoint"]["host"] == endpoint)
        .await?;

    let warned = warnings(&second, "ByoCluster", "c", at("other.example")).await?;
    assert!(warned.contains("has no effect"), "{warned}");
    second.until_reason("ByoCluster", "c", "EndpointChanged", &endpoint).await.map(drop)
}

async fn a_single_node_takes_only_its_own_host_and_is_not_replaced() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "lone").await?;
    let (spare, host) = (site.host(&[SKIP]).await?, site.boot("host").await?);
    create(&site, "single-node", &[("CONTROL_PLANE_ENDPOINT_IP", &host.address().to_string())]).await?;
    let first = only(&site, "ByoMachine", CONTROL_PLANE).await?["metadata"]["name"].take();
    let first = crate::support::text(&first);
    site.until_reason("ByoMachine", first, "BYOHostsUnavailable", "1 without the endpoint's address").await?;
    let host = site.enroll(host, &[SKIP]).await?;
    site.until_phase(&host.name, "Provisioned").await?;
    play_workload_cluster(&site).await?;

    // KubeadmControlPlane surges only from a healthy etcd, which a stand-in lacks. So this is its new Machine.
    let labels = json!({CONTROL_PLANE: "", "cluster.x-k8s.io/cluster-name": NAME});
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": site.namespace, "controller": true,
        "uid": site.get("Namespace", &site.namespace).await?["metadata"]["uid"]});
    site.apply("ByoMachine", "surge", json!({"metadata": {"labels": labels}})).await?;
    let infrastructure = json!({"apiVersion": OURS, "kind": "ByoMachine", "name": "surge"});
    let spec =
        json!({"clusterName": NAME, "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": infrastructure});
    site.apply("Machine", "surge", json!({"metadata": {"labels": labels, "ownerReferences": [owner]}, "spec": spec}))
        .await?;
    let message = site.until_reason("ByoMachine", "surge", "WouldReplaceEndpointHost", &host.name).await?;
    assert!(!message.contains("Enroll") && site.get("ByoHost", &spare.name).await?["spec"]["claim"].is_null());

    let allow = async || site.patch("ByoCluster", NAME, json!({"spec": {"allowEndpointHostReplacement": true}})).await;
    eventually("the replacement is allowed", allow).await?;
    site.until("ByoHost", &spare.name, "is claimed", |it: &Value| it["spec"]["claim"]["byoMachine"] == "surge").await?;
    pause(&site).await
}
