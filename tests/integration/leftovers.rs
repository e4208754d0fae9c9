//! What a cluster leaves in the kernel and on other disks is removed, or keeps the host from the next cluster.

use anyhow::Result;
use byoh_lab::Hook;
use serde_json::json;

use crate::cleanup::{provision, run};
use crate::support::{JOIN, Member, SKIP, Site, cloud_config};

tests![
    route_localnet_goes_before_the_rule_that_guards_it,
    our_etcd_data_goes_from_a_disk_in_mounts_and_no_other_does,
    ebpf_programs_keep_the_host_out_of_the_pool_until_it_reboots,
    so_do_packet_rules_that_the_host_has_no_tool_for,
    a_volume_whose_storage_is_gone_calls_for_a_reboot,
    reset_finds_kubeadm_whatever_the_callers_path,
];

async fn route_localnet_goes_before_the_rule_that_guards_it() -> Result<()> {
    let watch = r#"printf '#!/bin/sh\nsysctl -n net.ipv4.conf.all.route_localnet >>/lab/seen\nexec /usr/sbin/${0##*/} "$@"\n' \
        | install /dev/stdin /usr/local/sbin/iptables-nft-restore
        sysctl -q net.netfilter.nf_conntrack_tcp_timeout_close_wait=61"#;
    let (site, host) = provision(watch, None, &[]).await?;
    let sysctls =
        "sysctl net.ipv4.conf.all.route_localnet net.netfilter.nf_conntrack_tcp_timeout_{established,close_wait}";
    let before = run(&host, sysctls).await?;
    let kube_proxy = "iptables -N KUBE-FIREWALL; iptables -A INPUT -j KUBE-FIREWALL
        sysctl net.ipv4.conf.all.route_localnet=1 net.netfilter.nf_conntrack_tcp_timeout_{established,close_wait}=3600";
    run(&host, kube_proxy).await?;

    site.release("m", &host).await?;
    assert_eq!(run(&host, sysctls).await?, before);
    assert_eq!(host.read("/lab/seen").await?, "0\n");
    Ok(())
}

async fn our_etcd_data_goes_from_a_disk_in_mounts_and_no_other_does() -> Result<()> {
    let site = Site::new("etcd-disk").await?;
    let host = site.host(&[SKIP]).await?;
    run(&host, "mkdir -p /srv/{etcd,kubelet}/lost+found /srv/earlier/member; echo controlPlane: >/etc/join.yaml")
        .await?;
    let join = JOIN.replace("join", "join --config /etc/join.yaml");
    let data = |etcd_disk: &str| {
        let mounts =
            json!([[etcd_disk, "/var/lib/etcd", "none", "bind"], ["/srv/kubelet", "/var/lib/kubelet", "none", "bind"]]);
        format!("{}mounts: {mounts}\n", cloud_config(&[&join, "touch /var/lib/etcd/snapshot.db"]))
    };
    for (machine, disk, left) in [
        ("a", "/srv/etcd", "lost+found snapshot.db lost+found\n"),
        ("b", "/srv/earlier", "member snapshot.db lost+found\n"),
    ] {
        site.machine(machine, json!({}), &data(disk)).await?;
        site.until_running(machine).await?;
        run(&host, &format!("test -d {disk}/member; test -f /srv/kubelet/config.yaml")).await?;
        site.release(machine, &host).await?;
        assert_eq!(run(&host, &format!("echo $(ls {disk}) $(ls /srv/kubelet)")).await?, left);
        run(&host, "! findmnt /var/lib/etcd && ! findmnt /var/lib/kubelet").await?;
    }
    Ok(())
}

/// The machine goes, but the host says why it takes no other until it has rebooted.
async fn needs_a_reboot(site: &Site<'_>, host: &Member, leftover: &str) -> Result<()> {
    site.until_gone("Machine", "m").await?;
    let message = site.until_reason("ByoHost", &host.name, "PreflightFailed", leftover).await?;
    assert!(message.contains("Reboot the host"), "{message}");
    site.machine("next", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "next", "BYOHostsUnavailable", "a reboot is required").await?;

    host.reboot().await?;
    host.start_again().await?;
    site.until_running("next").await.map(drop)
}

async fn ebpf_programs_keep_the_host_out_of_the_pool_until_it_reboots() -> Result<()> {
    let (site, host) = provision("mount -t tmpfs bpf /sys/fs/bpf; mkdir /sys/fs/bpf/operators", None, &[]).await?;
    run(&host, "mkdir -p /sys/fs/bpf/tc/globals; touch /sys/fs/bpf/tc/globals/cilium_lb4_services_v2").await?;
    site.delete("Machine", "m").await?;
    needs_a_reboot(&site, &host, "the eBPF programs of its network plugin").await
}

async fn so_do_packet_rules_that_the_host_has_no_tool_for() -> Result<()> {
    let (site, host) = provision("rm /usr/sbin/{nft,ip{,6}tables*}", None, &[]).await?;
    site.delete("Machine", "m").await?;
    needs_a_reboot(&site, &host, "packet rules").await
}

async fn a_volume_whose_storage_is_gone_calls_for_a_reboot() -> Result<()> {
    let (site, host) = provision("", None, &[]).await?;
    // As the kernel does with a dead block device: the mount leaves the table, and the call never returns.
    let volume = r#"mkdir -p /var/lib/kubelet/pods/a/data; mount -t tmpfs dead /var/lib/kubelet/pods/a/data
        printf '#!/bin/sh\n/usr/bin/umount "$@" && sleep infinity\n' | install /dev/stdin /usr/local/sbin/umount"#;
    run(&host, volume).await?;
    site.delete("Machine", "m").await?;
    host.wait_for_log("does not answer; bring it back, or reboot the host").await?;
    run(&host, "rm /usr/local/sbin/umount").await?;
    needs_a_reboot(&site, &host, "a volume whose storage does not answer").await
}

async fn reset_finds_kubeadm_whatever_the_callers_path() -> Result<()> {
    let (_site, host) = provision("", None, &[]).await?;
    host.agent().stop().await?;
    host.set_hook(Hook::Before, "reset", "touch /lab/found")?;
    let as_on_flatcar = "mkdir /opt/bin; cp /usr/bin/kubeadm /opt/bin; umount /usr/bin/kubeadm; rm /usr/bin/kubeadm";
    run(&host, &format!("{as_on_flatcar}; PATH=/sbin:/bin /usr/local/bin/byoh-hostagent reset --yes")).await?;
    assert!(host.exists("/lab/found").await? && !host.is_node().await?);
    Ok(())
}
