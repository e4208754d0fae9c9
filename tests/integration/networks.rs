//! Hosts with several interfaces, no default route, or a subnet that the cluster wants too.

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, RealHost, Workload, api, eventually, unique};
use serde_json::{Value, json};

use crate::support::{CLUSTER, JOIN, SKIP, Site, cloud_config};

tests![
    the_virtual_ip_goes_on_the_endpoints_subnet,
    a_host_needs_no_default_route,
    the_operator_chooses_the_interface,
    a_virtual_ip_with_the_subnets_prefix_is_not_the_hosts,
    pod_links_stay_out_of_the_status_whatever_their_names,
    a_new_cluster_takes_no_host_on_its_own_ranges,
    e2e_kubeadm_and_the_kubelet_take_the_chosen_address,
];

const JOIN_CONFIGURATION: &str = "/run/kubeadm/kubeadm-join-config.yaml";
/// The lab's eth0 is on the endpoint's subnet. `data` is a macvlan, the nearest to a VLAN that every kernel has.
const MORE_LINKS: &str = "set -e
ip link add name uplink type veth peer name uplink-peer
ip link add link uplink name data type macvlan
for link in uplink uplink-peer data; do ip link set $link up; done
ip address add 192.0.2.7/24 dev uplink
ip address add 198.51.100.7/24 dev data
ip address add fd00::7/64 dev data nodad
ip route replace default via 192.0.2.1
";

/// Makes a node. Returns the interface and address that its bootstrap data saw, the kubelet's flags, and the
/// ByoMachine's first address. The host's address on eth0 is written as ETH0.
async fn bootstrap(prefix: &str, change: &str, flags: &[&str]) -> Result<Value> {
    let site = Site::new(prefix).await?;
    let host = site.boot("host").await?;
    host.run(&format!("{MORE_LINKS}{change}")).ok().await?;
    let host = site.enroll(host, &[&[SKIP], flags].concat()).await?;
    let files = json!([
        {"path": "/run/cluster-api/seen", "content": "{{ .DefaultNetworkInterfaceName }} {{ ds.meta_data.local_ipv4 }}"},
        {"path": JOIN_CONFIGURATION, "content": "---\napiVersion: kubeadm.k8s.io/v1beta3\nkind: JoinConfiguration\n"},
    ]);
    let data = format!("## template: jinja\n#cloud-config\nwrite_files: {files}\nruncmd: {}\n", json!([JOIN]));
    site.machine("m", json!({}), &data).await?;
    let machine = site.until_running("m").await?;
    let configuration: Value = serde_saphyr::from_str(&host.read(JOIN_CONFIGURATION).await?)?;
    let found = json!([
        host.read("/run/cluster-api/seen").await?,
        configuration["nodeRegistration"]["kubeletExtraArgs"]["node-ip"],
        machine["status"]["addresses"][1]["address"],
    ]);
    Ok(serde_json::from_str(&found.to_string().replace(&host.address().to_string(), "ETH0"))?)
}

async fn the_virtual_ip_goes_on_the_endpoints_subnet() -> Result<()> {
    let found = bootstrap("subnet", "", &[]).await?;
    ensure!(found == json!(["eth0 192.0.2.7", null, "192.0.2.7"]), "{found}");
    Ok(())
}

async fn a_host_needs_no_default_route() -> Result<()> {
    let found = bootstrap("no-route", "ip route delete default", &[]).await?;
    ensure!(found == json!(["eth0 ETH0", "ETH0", "ETH0"]), "{found}");
    Ok(())
}

async fn the_operator_chooses_the_interface() -> Result<()> {
    let found = bootstrap("chosen", "", &["--node-interface", "data", "--node-ip", "fd00::7,198.51.100.7"]).await?;
    ensure!(found == json!(["data 198.51.100.7", "fd00::7,198.51.100.7", "fd00::7"]), "{found}");
    Ok(())
}

async fn a_virtual_ip_with_the_subnets_prefix_is_not_the_hosts() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "ipv6-vip").await?;
    site.add_cluster_at(CLUSTER, &site.management.kubeconfig_for("workload", Some("system:masters"))?, "fd00::61")
        .await?;
    let host = site.boot("host").await?;
    host.run("for address in fd00::2 fd00::61; do ip address add $address/64 dev eth0 nodad; done").ok().await?;
    let host = site.enroll(host, &[SKIP]).await?;
    site.machine("m", json!({}), &cloud_config(&["echo {{ ds.meta_data.local_ipv6 }} >/lab/seen", JOIN])).await?;
    let addresses = site.until_running("m").await?["status"]["addresses"].to_string();
    ensure!(addresses.contains("fd00::2") && !addresses.contains("fd00::61"), "{addresses}");
    assert_eq!(host.read("/lab/seen").await?, "fd00::2\n");
    Ok(())
}

async fn pod_links_stay_out_of_the_status_whatever_their_names() -> Result<()> {
    let site = Site::new("pod-links").await?;
    let host = site.boot("host").await?;
    let pods = "set -e; ip netns add pod
        for name in coredns--5d2e41 eni1a2b3c4d5e6 gke0123456789a; do ip link add $name up type veth peer $name netns pod; done
        ip address add 203.0.113.1/32 dev gke0123456789a";
    host.run(&format!("{pods}\n{MORE_LINKS}")).ok().await?;
    let host = site.enroll(host, &[SKIP]).await?;
    let status = site.until_phase(&host.name, "Available").await?["status"].take();
    let names: Vec<_> =
        status["network"].as_array().into_iter().flatten().map(|it| &it["networkInterfaceName"]).collect();
    assert_eq!(names, ["data", "eth0", "uplink"]);
    Ok(())
}

async fn a_new_cluster_takes_no_host_on_its_own_ranges() -> Result<()> {
    let site = Site::new("overlap").await?;
    let pods = json!({"spec": {"clusterNetwork": {"pods": {"cidrBlocks": ["10.0.0.0/8"]}}}});
    site.patch("Cluster", CLUSTER, pods).await?;
    let _hosts = [site.host(&[SKIP]).await?, site.host(&[SKIP]).await?];
    let overlap = "subnet 10.77.0.0/16, which overlaps the cluster's pod range 10.0.0.0/8";
    site.machine("first", json!({}), &cloud_config(&[JOIN])).await?;
    let message = site.until_reason("ByoMachine", "first", "BYOHostsUnavailable", overlap).await?;
    ensure!(message.contains("spec.allowNetworkOverlap on the ByoCluster"), "{message}");
    site.patch("ByoCluster", CLUSTER, json!({"spec": {"allowNetworkOverlap": true}})).await?;
    site.until_running("first").await?;

    // A cluster that has a node goes on, and is warned.
    site.patch("ByoCluster", CLUSTER, json!({"spec": {"allowNetworkOverlap": null}})).await?;
    site.machine("second", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_running("second").await?;
    eventually("the machine has a warning", async || {
        let query = ["events", "-n", &site.namespace, "--for=byomachine/second", "--types=Warning"];
        let events = site.management.kubectl(&query).ok().await?;
        ensure!(events.contains("NetworkOverlap") && events.contains(overlap), "{events}");
        Ok(())
    })
    .await
}

async fn e2e_kubeadm_and_the_kubelet_take_the_chosen_address() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "address").await?;
    let host = RealHost::boot(&unique("host"), KUBERNETES).await?;
    let chosen = byoh_lab::new_endpoint()?.to_string();
    host.run(&format!("ip address add {chosen}/16 dev eth0 && ip route delete default")).ok().await?;
    host.enroll(&site.token, &site.namespace, &[SKIP, "--node-ip", &chosen]).await?;
    let cluster = Workload::create(site.management, &site.namespace, "address", KUBERNETES, 0).await?;
    let client = cluster.client().await?;
    eventually("the Node and the API server have that address", async || {
        let node = api(&client, "v1", "Node", None).get(host.name()).await?.data;
        ensure!(node["status"]["addresses"][0] == json!({"type": "InternalIP", "address": chosen}), "{node}");
        let servers = api(&client, "v1", "Endpoints", Some("default")).get("kubernetes").await?.data;
        ensure!(servers["subsets"][0]["addresses"] == json!([{"ip": chosen}]), "{servers}");
        Ok(())
    })
    .await
}
