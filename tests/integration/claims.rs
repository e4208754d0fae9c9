//! A machine chooses a host, claims it and becomes a Node.

use anyhow::{Result, ensure};
use byoh_lab::{Hook, eventually, unique};
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};

use crate::support::{CLUSTER, JOIN, OURS, SKIP, Site, cloud_config, condition, text};

tests![
    a_host_becomes_a_node_and_comes_back,
    a_waiting_machine_says_why_and_takes_a_host_that_comes_to_fit,
    a_node_may_have_another_name_than_its_host,
    a_claim_takes_six_writes_and_a_settled_fleet_none,
    a_paused_cluster_claims_and_releases_nothing,
    an_externally_managed_cluster_is_not_written_to,
    a_cluster_without_an_endpoint_says_so,
    an_unreachable_cluster_delays_no_other,
    lost_statuses_are_rebuilt,
    names_may_have_any_legal_length,
];

const PREFIX: &str = "byoh.infrastructure.cluster.x-k8s.io";

async fn a_host_becomes_a_node_and_comes_back() -> Result<()> {
    let site = Site::new("life").await?;
    let host = site.enroll(site.boot("Rack-1.Example").await?, &[SKIP, "--label=site=north"]).await?;
    site.machine("m", json!({"selector": {"matchLabels": {"site": "north"}}}), &cloud_config(&[JOIN])).await?;

    let machine = site.until_running("m").await?;
    let provider_id = text(&machine["spec"]["providerID"]);
    assert_eq!(provider_id.strip_prefix(&format!("byoh://{}/", host.name)).map(str::len), Some(6), "{provider_id}");
    assert_eq!(site.get("Node", &host.name).await?["spec"]["providerID"], provider_id);
    let status = &machine["status"];
    assert_eq!((&status["ready"], &status["initialization"]["provisioned"]), (&json!(true), &json!(true)));
    let addresses = json!([{"type": "Hostname", "address": host.name}, {"type": "InternalIP", "address": host.address().to_string()}]);
    assert_eq!(status["addresses"], addresses);
    site.until("ByoMachine", "m", "has observed its spec", |it| {
        condition(it, "Ready")["observedGeneration"] == it["metadata"]["generation"]
    })
    .await?;
    assert_eq!(site.get("ByoCluster", CLUSTER).await?["spec"]["controlPlaneEndpoint"]["port"], 6443);

    let claimed = site.until_phase(&host.name, "Provisioned").await?;
    assert_eq!(claimed["metadata"]["labels"][format!("{PREFIX}/byomachine-name")], format!("{}.m", site.namespace));
    assert_eq!(claimed["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"], CLUSTER);
    assert_eq!(claimed["metadata"]["annotations"][format!("{PREFIX}/k8sversion")], "v1.34.3");
    assert_eq!(claimed["status"]["machineRef"]["uid"], machine["metadata"]["uid"]);
    assert_eq!(claimed["status"]["hostinfo"], status["hostinfo"]);
    assert_eq!(condition(&claimed, "K8sNodeBootstrapSucceeded")["status"], "True");
    assert!(claimed["spec"]["claim"]["bootstrapped"] == true && claimed["spec"]["bootstrapSecret"].is_null());
    assert!(host.name.starts_with(host.read("/etc/from-bootstrap").await?.trim()));

    site.release("m", &host).await?;
    let free = site.get("ByoHost", &host.name).await?;
    assert_eq!(crate::support::given_labels(&free), json!({"site": "north"}));
    assert!(free["spec"]["claim"].is_null() && free["status"]["machineRef"].is_null());
    assert!(!host.is_node().await? && !host.exists("/etc/from-bootstrap").await?);
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 1));
    eventually("the events are there", async || {
        let events = json!(site.api("Event").list(&ListParams::default()).await?.items).to_string();
        let reasons = ["ByoHostAttachSucceeded", "NodeProvisionedSucceeded", "ByoHostReleaseSucceeded"];
        ensure!(reasons.iter().all(|reason| events.contains(reason)), "{events}");
        Ok(())
    })
    .await
}

async fn a_waiting_machine_says_why_and_takes_a_host_that_comes_to_fit() -> Result<()> {
    let (site, elsewhere) = (Site::new("wait").await?, Site::empty(crate::shared().await?, "elsewhere").await?);
    let _foreign = elsewhere.host(&[SKIP, "--label=pool=a"]).await?;
    let _claimed = site.node("first").await?;
    let (cordoned, unlabelled) = (site.host(&[SKIP, "--label=pool=a"]).await?, site.host(&[SKIP]).await?);
    site.patch("ByoHost", &cordoned.name, json!({"spec": {"unschedulable": true}})).await?;

    site.machine("m", json!({"selector": {"matchLabels": {"pool": "a"}}}), &cloud_config(&[JOIN])).await?;
    let diagnosis = "0 of 3 hosts fit: 1 cordoned, 2 not matching the selector";
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", diagnosis).await?;
    assert!(site.management.kubectl(&["get", "byom", "-n", &site.namespace]).ok().await?.contains(diagnosis));

    site.patch("ByoHost", &unlabelled.name, json!({"metadata": {"labels": {"pool": "a"}}})).await?;
    assert_eq!(site.until_running("m").await?["spec"]["pick"]["host"], unlabelled.name);
    Ok(())
}

async fn a_node_may_have_another_name_than_its_host() -> Result<()> {
    let site = Site::new("renamed").await?;
    let (_host, node) = (site.host(&[SKIP]).await?, unique("other-name"));
    site.machine("m", json!({}), &cloud_config(&[&format!("kubeadm join --node-name {node}")])).await?;
    let machine = site.until_running("m").await?;
    assert_eq!(site.get("Node", &node).await?["spec"]["providerID"], machine["spec"]["providerID"]);
    Ok(())
}

async fn a_claim_takes_six_writes_and_a_settled_fleet_none() -> Result<()> {
    let site = Site::new("writes").await?;
    let (host, witness) = (site.host(&[SKIP, "--label=for=claim"]).await?, site.host(&[SKIP]).await?);
    site.machine_without_data(CLUSTER, "m", json!({"selector": {"matchLabels": {"for": "claim"}}})).await?;
    site.until_reason("ByoMachine", "m", "WaitingForBootstrapDataSecret", "").await?;
    let our_writes = || -> Result<Vec<_>> {
        let ours = |user: &str| user.ends_with(":byoh-controller-manager") || user.starts_with("byoh:agent:");
        let writes = site.management.writes()?.into_iter();
        let writes =
            writes.filter(|write| write.namespace == site.namespace && ours(&write.user) && write.resource != "leases");
        Ok(writes
            .map(|write| format!("{} {} {}/{}", write.user, write.code, write.resource, write.subresource))
            .collect())
    };
    site.two_heartbeats(&witness.name).await?;
    let before = our_writes()?.len();

    host.set_hook(Hook::Before, "join", &crate::support::gate("join"))?;
    site.give_data("m", &cloud_config(&[JOIN])).await?;
    host.wait_for_file("/lab/join.reached").await?;
    site.until_reason("ByoMachine", "m", "Bootstrapping", "").await?;
    site.until_phase(&host.name, "Provisioning").await?;
    // The pick, the claim, the grant of the Secret, two statuses and an event. A slow step is named after that.
    let writes = our_writes()?.split_off(before);
    let named_step = site.get("ByoHost", &host.name).await?["status"]["agent"]["carries"]["step"].is_string();
    let by_manager = writes.iter().filter(|write| write.contains("controller-manager 20")).count();
    assert!(by_manager <= 6 + 2 * usize::from(named_step), "{writes:#?}");

    host.write("/lab/join.go", "").await?;
    site.until_running("m").await?;
    site.two_heartbeats(&witness.name).await?;
    let settled = our_writes()?.len();
    site.two_heartbeats(&witness.name).await?;
    assert_eq!(our_writes()?[settled..], [] as [String; 0]);
    Ok(())
}

async fn a_paused_cluster_claims_and_releases_nothing() -> Result<()> {
    let site = Site::new("paused").await?;
    let (node, free) = (site.node("old").await?, site.host(&[SKIP]).await?);
    site.machine_without_data(CLUSTER, "new", json!({})).await?;
    site.until_reason("ByoMachine", "new", "WaitingForBootstrapDataSecret", "").await?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await?;
    for (kind, name) in [("ByoCluster", CLUSTER), ("ByoMachine", "old"), ("ByoMachine", "new")] {
        site.until(kind, name, "is Paused", |object| condition(object, "Paused")["status"] == "True").await?;
    }

    site.give_data("new", &cloud_config(&[JOIN])).await?;
    site.delete("Machine", "old").await?;
    site.delete("ByoMachine", "old").await?;
    site.two_heartbeats(&free.name).await?;
    assert_eq!((node.ran("reset"), free.ran("join")), (0, 0));
    assert!(site.get("ByoMachine", "new").await?["spec"]["pick"].is_null());

    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await?;
    assert_eq!(condition(&site.until_running("new").await?, "Paused")["reason"], "NotPaused");
    site.until_phase(&node.name, "Available").await.map(drop)
}

async fn add_cluster(site: &Site<'_>, name: &str, byo_cluster: Value) -> Result<()> {
    site.apply("ByoCluster", name, byo_cluster).await?;
    let reference = json!({"apiVersion": OURS, "kind": "ByoCluster", "name": name});
    site.apply("Cluster", name, json!({"spec": {"infrastructureRef": reference}})).await
}

async fn an_externally_managed_cluster_is_not_written_to() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "external").await?;
    let spec = json!({"controlPlaneEndpoint": {"host": "192.0.2.1", "port": 0}, "allowSharedEndpoint": true});
    add_cluster(
        &site,
        "theirs",
        json!({"metadata": {"annotations": {"cluster.x-k8s.io/managed-by": "x"}}, "spec": spec}),
    )
    .await?;
    site.until("ByoCluster", "theirs", "is owned", |byo_cluster| byo_cluster["metadata"]["ownerReferences"].is_array())
        .await?;
    add_cluster(&site, "ours", json!({"spec": spec})).await?;
    site.until_reason("ByoCluster", "ours", "Provisioned", "").await?;

    let theirs = site.get("ByoCluster", "theirs").await?;
    assert!(
        theirs["status"].is_null() && theirs["metadata"]["finalizers"].is_null() && theirs["spec"] == spec,
        "{theirs}"
    );
    Ok(())
}

async fn a_cluster_without_an_endpoint_says_so() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "endpoint").await?;
    add_cluster(&site, CLUSTER, json!({})).await?;
    site.until_reason("ByoCluster", CLUSTER, "EndpointMissing", "spec.controlPlaneEndpoint.host").await?;
    site.patch("ByoCluster", CLUSTER, json!({"spec": {"controlPlaneEndpoint": {"host": "192.0.2.2"}}})).await?;
    site.until("Cluster", CLUSTER, "has the endpoint", |cluster| {
        cluster["spec"]["controlPlaneEndpoint"]["port"] == 6443
    })
    .await?;
    site.delete("Cluster", CLUSTER).await?;
    site.until_gone("ByoCluster", CLUSTER).await
}

async fn an_unreachable_cluster_delays_no_other() -> Result<()> {
    let site = Site::new("unreachable").await?;
    // It takes connections and never answers, which is the slowest way to be unreachable.
    let silent = std::net::TcpListener::bind((byoh_lab::GATEWAY, 0))?;
    let kubeconfig = site.management.kubeconfig_for("workload", None)?;
    site.add_cluster(
        "dark",
        &kubeconfig.replace(site.management.server(), &format!("https://{}", silent.local_addr()?)),
    )
    .await?;
    let dark = site.host(&[SKIP, "--label=for=dark"]).await?;
    // More than the manager has workers.
    for index in 0..20 {
        let name = format!("dark-{index}");
        site.machine_without_data("dark", &name, json!({"selector": {"matchLabels": {"for": "dark"}}})).await?;
        site.give_data(&name, &cloud_config(&[JOIN])).await?;
    }
    let claimed = site.until_phase(&dark.name, "Provisioning").await?;
    let holder = text(&claimed["spec"]["claim"]["byoMachine"]);
    site.until_reason("ByoMachine", holder, "WorkloadClusterUnreachable", "cluster dark").await?;

    let _node = site.node("m").await?;
    assert_eq!(dark.ran("join"), 0, "an old Node may be in the way, so the host waits");
    Ok(())
}

async fn lost_statuses_are_rebuilt() -> Result<()> {
    let site = Site::new("status").await?;
    let host = site.node("m").await?;
    host.agent().stop().await?;
    let erase = Patch::Merge(json!({"status": null}));
    for (kind, name) in [("ByoHost", host.name.as_str()), ("ByoMachine", "m"), ("ByoCluster", CLUSTER)] {
        site.api(kind).patch_status(name, &PatchParams::default(), &erase).await?;
    }
    site.until_running("m").await?;
    site.until_reason("ByoCluster", CLUSTER, "Provisioned", "").await?;
    site.until_reason("ByoHost", &host.name, "WaitingForAgent", "byohctl token create").await?;

    host.start_again().await?;
    site.until_reason("ByoHost", &host.name, "Provisioned", "").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));
    Ok(())
}

async fn names_may_have_any_legal_length() -> Result<()> {
    let management = crate::shared().await?;
    let namespace = format!("{:n<63}", unique("long"));
    management.kubectl(&["create", "namespace", &namespace]).ok().await?;
    let site = Site { token: management.bootstrap_kubeconfig(&namespace).await?, management, namespace };
    site.add_cluster(CLUSTER, &management.kubeconfig_for("workload", Some("system:masters"))?).await?;
    let (machine, name) = (format!("{:m<253}", "long."), format!("{:h<253}", "long."));
    let host = site.enroll(site.boot("long").await?, &[SKIP, "--hostname", &name]).await?;

    site.machine(&machine, json!({}), &cloud_config(&[JOIN])).await?;
    assert_eq!(site.until_running(&machine).await?["spec"]["pick"]["host"], name);
    site.delete("Machine", &machine).await?;
    site.until_gone("Machine", &machine).await?;
    site.until_phase(&name, "Available").await?;
    assert_eq!(host.ran("reset"), 1);
    Ok(())
}
