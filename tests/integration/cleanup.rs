//! A release removes what the cluster left on a host, and nothing of the operator's.

use std::net::Ipv4Addr;

use anyhow::Result;
use byoh_lab::{Hook, Host, KUBERNETES, RealHost, Workload, eventually, new_endpoint, unique};
use serde_json::json;

use crate::shared;
use crate::support::{self, JOIN, Member, SKIP, Site, cloud_config, gate};

tests![
    leftovers_go_and_the_operators_network_stays,
    packet_rules_go_on_a_host_without_iptables,
    the_hosts_own_address_stays_when_it_is_the_endpoint,
    nothing_is_deleted_across_a_mount,
    a_busy_volume_stops_the_reset_and_is_named,
    a_hanging_reset_times_out_and_its_children_end,
    e2e_a_real_node_that_cannot_reach_its_cluster_ends_as_it_began,
];

/// Links, addresses, routes, packet rules and CNI files, without counters and what the kernel adds by itself.
const NETWORK: &str = r#"
ip -brief link | cut -d ' ' -f 1; ip -4 -brief address | cut -c 32-; ip -4 route
iptables-save | grep -E '^(-A|:\S+ -)'; ip6tables-save | grep -E '^(-A|:\S+ -)'; nft list tables inet
grep -r '' /etc/cni/net.d /var/lib/cni | sort"#;

/// Some of it is named as the cluster's would be.
const OPERATOR_BEFORE: &str = r#"
mkdir -p /etc/cni/net.d /var/lib/cni/networks/ours
echo '{}' | tee /etc/cni/net.d/50-ours.conf /var/lib/cni/networks/ours/lease
ip link add flannel.9 type bridge
iptables -N KUBE-OURS
iptables -A KUBE-OURS -j ACCEPT
iptables -A INPUT -p tcp --dport 22 -j KUBE-OURS"#;

const OPERATOR_SINCE: &str = r#"
ip link add docker0 type bridge
ip link add veth1 master docker0 type veth peer name peer1
ip address add 192.0.2.9/32 dev eth0
ip route add 198.51.100.0/24 dev eth0
iptables -A INPUT -p tcp --dport 6443 -m comment --comment 'kubernetes API, not -j KUBE-SERVICES' -j ACCEPT
nft add table inet firewall"#;

const CLUSTER: &str = r#"
mkdir -p /run/flannel /var/lib/cni/networks/pods
echo FLANNEL_NETWORK=203.0.113.0/24 >/run/flannel/subnet.env
echo '{"plugins": [{"type": "bridge", "bridge": "pods0"}]}' >/etc/cni/net.d/10-pods.conflist
echo id >/var/lib/cni/networks/pods/203.0.113.2
mv /etc/cni/net.d/50-ours.conf{,.cilium_bak}
ip link add cni0 type bridge
ip link add pods0 type bridge
ip link add veth2 master cni0 type veth peer name peer2
ip route add 203.0.113.64/26 dev eth0
ip address add "$ENDPOINT/32" dev eth0
for tool in iptables ip6tables; do
  $tool -t nat -N KUBE-SERVICES
  $tool -t nat -N KUBE-SVC-1
  $tool -t nat -A KUBE-SERVICES -j KUBE-SVC-1
  $tool -t nat -A OUTPUT -m comment --comment 'kubernetes "service" portals' -j KUBE-SERVICES
  $tool -N CNI-FORWARD
  $tool -I INPUT -j CNI-FORWARD
  $tool -A FORWARD -m comment --comment cali:1 -j ACCEPT
done
nft add table inet kube-proxy"#;

/// Runs the operator's commands on a new host, then makes it the node of machine `m`, in a cluster at `endpoint`. With
/// none, the endpoint is the host's own address.
pub async fn provision(operator: &str, endpoint: Option<Ipv4Addr>, flags: &[&str]) -> Result<(Site<'static>, Member)> {
    let site = Site::empty(shared().await?, "cleanup").await?;
    let host = site.boot("host").await?;
    run(&host, operator).await?;
    let kubeconfig = site.management.kubeconfig_for("workload", Some("system:masters"))?;
    site.add_cluster_at(support::CLUSTER, &kubeconfig, &endpoint.unwrap_or(host.address()).to_string()).await?;
    let host = site.enroll(host, &[&[SKIP], flags].concat()).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_running("m").await?;
    Ok((site, host))
}

pub async fn run(host: &Host, script: &str) -> Result<String> {
    host.run(&format!("set -e\n{script}")).ok().await
}

async fn leftovers_go_and_the_operators_network_stays() -> Result<()> {
    let endpoint = new_endpoint()?;
    let (site, host) = provision(OPERATOR_BEFORE, Some(endpoint), &[]).await?;
    run(&host, OPERATOR_SINCE).await?;
    let operators = host.run(NETWORK).ok().await?;
    run(&host, &format!("ENDPOINT={endpoint}\n{CLUSTER}")).await?;
    assert_ne!(host.run(NETWORK).ok().await?, operators);

    site.release("m", &host).await?;
    assert_eq!(host.run(NETWORK).ok().await?, operators);
    Ok(())
}

async fn packet_rules_go_on_a_host_without_iptables() -> Result<()> {
    // As a pod would bring it: in a place that the agent does not know.
    let operator = format!(
        "{OPERATOR_BEFORE}
        mkdir /pod; for tool in ip{{,6}}tables{{,-save}}; do ln -s /usr/sbin/xtables-nft-multi /pod/$tool; done
        rm /usr/sbin/ip{{,6}}tables*"
    );
    let in_pod = |script: &str| format!("PATH=/pod:$PATH\n{script}");
    let (site, host) = provision(&operator, None, &[]).await?;
    let rules = in_pod("nft --stateless list ruleset");
    let before = run(&host, &rules).await?;
    run(&host, &in_pod(&format!("ENDPOINT=192.0.2.100\n{CLUSTER}"))).await?;

    site.release("m", &host).await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await?;
    // The operator's table stays, and so does the built-in chain that iptables has added to it.
    let empty_chain = "\n\tchain FORWARD {\n\t\ttype filter hook forward priority filter; policy accept;\n\t}\n";
    assert_eq!(run(&host, &rules).await?.replace(empty_chain, ""), before);
    Ok(())
}

async fn the_hosts_own_address_stays_when_it_is_the_endpoint() -> Result<()> {
    let (site, host) = provision("", None, &[]).await?;
    site.release("m", &host).await?;
    assert!(run(&host, "ip -brief address").await?.contains(&format!("{}/", host.address())));
    Ok(())
}

async fn nothing_is_deleted_across_a_mount() -> Result<()> {
    let operator = "mkdir -p /var/lib/{kubelet,etcd} /srv/data/sub /etc/kubernetes/pki
        mount -t tmpfs disk /var/lib/kubelet
        echo precious | tee /srv/data/file /etc/kubernetes/pki/external.crt";
    let (site, host) = provision(operator, None, &[]).await?;
    let volumes = r#"cd /var/lib
        for directory in 'kubelet/pods/a/my volume' kubelet/plugins/x{,} etcd /etc/kubernetes/pki/more cni/data; do
          mkdir -p "$directory" && mount --bind /srv/data "$directory" && mount --make-private "$directory"
        done
        mount -t tmpfs nested kubelet/plugins/x/sub"#;
    run(&host, volumes).await?;

    site.release("m", &host).await?;
    assert_eq!(run(&host, "cat /srv/data/file /etc/kubernetes/pki/external.crt").await?, "precious\nprecious\n");
    let left = "findmnt -rno TARGET | grep -E '^/(var/lib|etc/kubernetes)/'; ls -A /var/lib/kubelet";
    assert_eq!(run(&host, left).await?, "/var/lib/kubelet\n");
    Ok(())
}

async fn a_busy_volume_stops_the_reset_and_is_named() -> Result<()> {
    const VOLUME: &str = "/var/lib/kubelet/pods/a/volumes/data";
    let (site, host) = provision("", None, &[]).await?;
    let hold = format!(
        "mkdir -p /srv/data {VOLUME}; echo precious >/srv/data/file; mount --bind /srv/data {VOLUME}; cd {VOLUME}
        setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!"
    );
    let holder = run(&host, &hold).await?;

    site.delete("Machine", "m").await?;
    site.until_reason("ByoHost", &host.name, "ResetFailed", &format!("{VOLUME}: target is busy")).await?;
    assert!(!host.kubeadm_calls().iter().any(|call| call.starts_with("reset")));

    run(&host, &format!("kill {holder}")).await?;
    site.until_phase(&host.name, "Available").await?;
    assert_eq!(host.read("/srv/data/file").await?, "precious\n");
    Ok(())
}

async fn a_hanging_reset_times_out_and_its_children_end() -> Result<()> {
    let (site, host) = provision("", None, &["--reset-timeout=5s"]).await?;
    host.set_hook(Hook::Before, "reset", "setsid sleep 600 & echo $! >>/lab/children; wait")?;

    site.delete("Machine", "m").await?;
    site.until_reason("ByoHost", &host.name, "ResetFailed", "kubeadm reset timed out after 5s").await?;
    let state = run(&host, r#"child=$(head -n 1 /lab/children); test "$child"; ps -o state= "$child" || true"#).await?;
    assert!(["", "Z"].contains(&state.trim()), "the child is in state {state}");

    host.set_hook(Hook::Before, "reset", &gate("reset"))?;
    host.wait_for_file("/lab/reset.reached").await?;
    site.two_heartbeats(&host.name).await?;

    host.write("/lab/reset.go", "").await?;
    site.until_phase(&host.name, "Available").await.map(drop)
}

async fn e2e_a_real_node_that_cannot_reach_its_cluster_ends_as_it_began() -> Result<()> {
    let state = format!(
        "{NETWORK}
        find /etc/kubernetes /var/lib/kubelet /var/lib/etcd /srv -type f; findmnt -rno TARGET | grep -E 'kubelet|netns/'
        ctr --namespace k8s.io containers list --quiet; pgrep -l 'kube|etcd|pause' || true"
    );
    let management = shared().await?;
    let namespace = management.namespace("cleanup").await?;
    let host = RealHost::boot(&unique("real"), KUBERNETES).await?;
    run(&host, "mkdir -p /var/lib/kubelet; echo precious | tee /srv/file /var/lib/kubelet/config.json; iptables -N CUT; iptables -A INPUT -j CUT").await?;
    let before = host.run(&state).ok().await?;

    host.enroll(&management.bootstrap_kubeconfig(&namespace).await?, &namespace, &["--skip-installation"]).await?;
    let cluster = Workload::create(management, &namespace, "one", KUBERNETES, 0).await?;
    cluster.wait_for_nodes(1).await?;
    eventually("kube-proxy has made its rules", async || run(&host, "iptables -t nat -S KUBE-SERVICES").await).await?;
    let endpoint = cluster.address().ip();
    let volume = "pods=(/var/lib/kubelet/pods/*-*); mkdir $pods/data; mount --bind /srv $pods/data";
    run(&host, &format!("{volume}; iptables -A CUT -p tcp -d {endpoint} --dport 6443 -j DROP")).await?;

    management.kubectl(&["delete", "cluster", "one", "--wait=false", "-n", &namespace]).ok().await?;
    cluster.wait_for_hosts(&["Available"]).await?;
    run(&host, "iptables -D CUT 1").await?;
    assert_eq!(host.run(&state).ok().await?, before);
    Ok(())
}
