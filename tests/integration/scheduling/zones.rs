//! Failure domains.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, api, apply, eventually, new_endpoint};
use futures::future::try_join_all;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};

use super::{ZONE, host, label, machine, until_picked};
use crate::support::{CLUSTER, Site, text};

tests![three_control_planes_land_in_three_racks, a_chosen_label_makes_the_domains_and_a_machine_waits_for_its_own];

/// KubeadmControlPlane adds a machine only while it finds the others healthy. So etcd is external, and the management
/// cluster plays the workload cluster.
async fn create_control_plane(site: &Site<'_>) -> Result<()> {
    let (management, version) = (site.management, format!("--kubernetes-version=v{KUBERNETES}"));
    let credentials = management.issue_certificate(&["etcd.invalid"])?;
    let client = json!({"tls.crt": credentials.certificate, "tls.key": credentials.key});
    for (name, data) in [("etcd", json!({"tls.crt": credentials.certificate})), ("apiserver-etcd-client", client)] {
        let labels = json!({"cluster.x-k8s.io/cluster-name": CLUSTER});
        let secret = json!({"metadata": {"labels": labels}, "stringData": data});
        site.apply("Secret", &format!("{CLUSTER}-{name}"), secret).await?;
    }
    let manifests = management
        .clusterctl(&["generate", "cluster", CLUSTER, "-n", &site.namespace, "--flavor=external-lb", &version])
        .args(["--control-plane-machine-count=3"])
        .env("CONTROL_PLANE_ENDPOINT_HOST", new_endpoint()?.to_string())
        .env("CONTROL_PLANE_HOST_SELECTOR", "role=plane");
    for mut object in serde_saphyr::from_multiple::<Value>(&manifests.ok().await?)? {
        if object["kind"] == "KubeadmControlPlane" {
            object["spec"]["kubeadmConfigSpec"]["clusterConfiguration"]["etcd"]["external"] = json!({
                "endpoints": ["https://etcd.invalid"], "caFile": "/etc/etcd/ca", "certFile": "/etc/etcd/crt",
                "keyFile": "/etc/etcd/key",
            });
        }
        management.apply(&site.namespace, &object.to_string()).await?;
    }
    let metadata = json!({"name": "kubeadm-config", "namespace": "kube-system"});
    apply(&management.client(), json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await?;
    management.workload_kubeconfig(&site.namespace, CLUSTER).await?;
    let kubeconfig = management.kubeconfig_for("workload", Some("system:masters"))?;
    site.patch("Secret", &format!("{CLUSTER}-kubeconfig"), json!({"stringData": {"value": kubeconfig}})).await
}

/// What a kubelet would report of a control plane's static pods.
async fn report_healthy_pods(site: &Site<'_>, node: &str) -> Result<()> {
    let client = site.management.client();
    for component in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
        let name = format!("{component}-{node}");
        let metadata = json!({
            "name": name, "namespace": "kube-system", "labels": {"tier": "control-plane", "component": component},
            "annotations": {"kubernetes.io/config.mirror": "test"},
        });
        let spec = json!({"nodeName": node, "containers": [{"name": component, "image": "none"}]});
        apply(&client, json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
        let status = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        let pods = api(&client, "v1", "Pod", Some("kube-system"));
        pods.patch_status(&name, &PatchParams::default(), &Patch::Merge(status)).await?;
    }
    Ok(())
}

/// Waits for one more control plane. Returns the domain that it was given, and the one that it is in.
async fn next_control_plane(site: &Site<'_>, seen: &mut BTreeSet<String>) -> Result<(String, String)> {
    let name = eventually("there is another control plane", async || {
        let machines = site.api("Machine").list(&ListParams::default()).await?;
        let mut names = machines.into_iter().filter_map(|machine| machine.metadata.name);
        names.find(|name| !seen.contains(name)).ok_or_else(|| anyhow::anyhow!("there are only {seen:?}"))
    })
    .await?;
    seen.insert(name.clone());
    let host = until_picked(site, &name).await?;
    report_healthy_pods(site, &host).await?;
    let zone = site.get("ByoHost", &host).await?["metadata"]["labels"][ZONE].clone();
    assert_eq!(site.until_running(&name).await?["status"]["failureDomain"], zone);
    Ok((text(&site.get("Machine", &name).await?["spec"]["failureDomain"]).into(), text(&zone).into()))
}

async fn until_domains(site: &Site<'_>, domains: Value) -> Result<()> {
    let has_them = |cluster: &Value| cluster["status"]["failureDomains"] == domains;
    site.until("Cluster", CLUSTER, &format!("has the domains {domains}"), has_them).await.map(drop)
}

async fn three_control_planes_land_in_three_racks() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "racks").await?;
    let racks = ["a", "a", "b", "c"];
    let _hosts =
        try_join_all(racks.map(async |rack| host(&site, rack, &format!("role=plane,{ZONE}={rack}")).await)).await?;
    create_control_plane(&site).await?;
    let (mut seen, mut landed) = (BTreeSet::new(), Vec::new());
    for _ in 0..3 {
        landed.push(next_control_plane(&site, &mut seen).await?);
    }
    landed.sort();
    assert_eq!(landed, ["a", "b", "c"].map(|rack| (rack.to_owned(), rack.to_owned())));

    // The next machine is sent to the empty rack, whose only host its selector does not match.
    site.apply("ByoHost", "gpu", json!({"metadata": {"labels": {ZONE: "d"}}})).await?;
    until_domains(&site, ["a", "b", "c", "d"].map(|rack| (rack, json!({"controlPlane": true}))).into_iter().collect())
        .await?;
    let scale = ["scale", "kubeadmcontrolplane", "c-control-plane", "--replicas=4", "-n", &site.namespace];
    site.management.kubectl(&scale).ok().await?;
    assert_eq!(next_control_plane(&site, &mut seen).await?, ("d".into(), "a".into()));
    eventually("a warning says so", async || {
        let events = json!(site.api("Event").list(&ListParams::default()).await?.items).to_string();
        ensure!(events.contains("is outside failure domain d"), "{events}");
        Ok(())
    })
    .await?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await
}

async fn a_chosen_label_makes_the_domains_and_a_machine_waits_for_its_own() -> Result<()> {
    let site = Site::new("domains").await?;
    let (_north, other) = futures::try_join!(host(&site, "a", "example.org/room=north"), host(&site, "b", ""))?;
    let refusal = site.patch("ByoCluster", CLUSTER, json!({"spec": {"failureDomainLabel": "a room"}})).await;
    assert!(refusal.is_err_and(|error| error.to_string().contains("spec.failureDomainLabel")));

    let spec = json!({"failureDomainLabel": "example.org/room", "controlPlaneFailureDomains": ["south"]});
    site.patch("ByoCluster", CLUSTER, json!({"spec": spec})).await?;
    let listed = json!([{"name": "north", "controlPlane": false}, {"name": "south", "controlPlane": true}]);
    site.until("ByoCluster", CLUSTER, "lists its domains", |byo_machine| {
        byo_machine["status"]["failureDomains"] == listed
    })
    .await?;

    machine(&site, "m", json!({}), json!({"spec": {"failureDomain": "south"}})).await?;
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", "2 not labelled example.org/room=south").await?;
    label(&site, &other.name, json!({"example.org/room": "south"})).await?;
    assert_eq!(until_picked(&site, "m").await?, other.name);

    let spec = json!({"failureDomainLabel": null, "controlPlaneFailureDomains": null});
    site.patch("ByoCluster", CLUSTER, json!({"spec": spec})).await?;
    until_domains(&site, Value::Null).await
}
