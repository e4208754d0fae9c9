//! What keeps a host from becoming a node, as the manager, the agent's `check` and `doctor` tell it.

use std::time::Duration;

use anyhow::{Result, ensure};
use byoh_lab::{Host, StandInHost, eventually, unique};
use serde_json::json;
use tokio::net::TcpStream;

use crate::support::{CLUSTER, JOIN, SKIP, Site, cloud_config, condition, text};

tests![
    a_host_is_passed_over_while_the_kubelets_port_is_taken,
    cgroup_v1_rules_out_only_the_versions_that_refuse_it,
    check_names_each_obstacle,
    check_finds_what_the_installer_and_the_journal_would_fail_on,
    a_firewall_is_reported_as_it_behaves_and_left_alone,
];

/// Leaves the process ID of the listener in `/run/listener-PORT`.
async fn listen(host: &Host, port: u16) -> Result<()> {
    let start = format!(
        "socat TCP-LISTEN:{port},reuseaddr,fork /dev/null &>/dev/null </dev/null & echo $! >/run/listener-{port}"
    );
    host.run(&start).ok().await?;
    let listens = format!("ss -ltnH sport = :{port} | grep -q .");
    eventually("it listens", async || host.run(&listens).ok().await.map(drop)).await
}

/// Whether `check` passes, and its findings.
async fn check(host: &Host, flags: &str) -> Result<(bool, Vec<String>)> {
    let output = host.run(&format!("byoh-hostagent check {flags}")).await?;
    ensure!(matches!(output.status.code(), Some(0 | 1)), "{}", output.stderr);
    Ok((output.status.success(), output.stdout.lines().map(String::from).collect()))
}

async fn a_host_is_passed_over_while_the_kubelets_port_is_taken() -> Result<()> {
    let site = Site::new("port").await?;
    let host = site.host(&[SKIP]).await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await?;
    listen(&host, 10250).await?;
    let said = site.until_reason("ByoHost", &host.name, "PreflightFailed", "port 10250 is in use").await?;
    let (passes, findings) = check(&host, SKIP).await?;
    ensure!(!passes && findings.contains(&said), "{findings:?}");

    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", "1 failing preflight (ports in use)").await?;
    let status_writes = || -> Result<usize> {
        Ok(site.management.writes()?.iter().filter(|it| it.resource == "byohosts" && it.name == host.name).count())
    };
    let before = status_writes()?;
    for _ in 0..2 {
        site.two_heartbeats(&host.name).await?;
    }
    ensure!(status_writes()? == before, "the host was written to while nothing changed");

    host.run("kill $(</run/listener-10250)").ok().await?;
    site.until_running("m").await?;
    // Now it is the node's own.
    listen(&host, 10250).await?;
    ensure!(check(&host, SKIP).await?.0);
    Ok(())
}

async fn cgroup_v1_rules_out_only_the_versions_that_refuse_it() -> Result<()> {
    let site = Site::new("cgroups").await?;
    let host = site.boot("old").await?;
    // Whichever version the machine has.
    let v1 = "mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup &&
              for c in cpu cpuacct cpuset devices freezer memory pids; do mkdir $c && touch $c/tasks; done";
    host.run(v1).ok().await?;
    let host = site.enroll(host, &[SKIP]).await?;
    site.until("ByoHost", &host.name, "passes with a limit", |host| {
        let preflight = condition(host, "PreflightPassed");
        preflight["status"] == "True" && text(&preflight["message"]).contains("blocks Kubernetes 1.35 and later")
    })
    .await?;

    for (version, runs) in [("v1.34.3", true), ("v1.35.0", false)] {
        ensure!(check(&host, &format!("--kubernetes-version {version}")).await?.0 == runs, "{version}");
        let doctor =
            site.management.byohctl(&["doctor", "-n", &site.namespace, "--kubernetes-version", version]).await?;
        let named = doctor.stdout.contains(&format!("{}: cannot run Kubernetes", host.name));
        ensure!(named != runs && (runs || doctor.status.code() == Some(5)), "{}{}", doctor.stdout, doctor.stderr);
    }

    site.machine_without_data(CLUSTER, "m", json!({})).await?;
    site.patch("Machine", "m", json!({"spec": {"version": "v1.35.0"}})).await?;
    site.give_data("m", &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", "cgroups that Kubernetes 1.35 refuses").await?;

    host.agent().stop().await?;
    host.start_agent(&[SKIP, "--namespace", &site.namespace, "--ignore-preflight", "cgroups"]).await?;
    site.until_running("m").await.map(drop)
}

async fn check_names_each_obstacle() -> Result<()> {
    let host = StandInHost::boot(&unique("check")).await?;
    let ipv6_only = "ip -4 address flush eth0 && ip address add fd00::7/64 dev eth0 nodad";
    let small_disk = "mkdir /var/lib/kubelet && mount -t tmpfs -o size=1g tmpfs /var/lib/kubelet";
    listen(&host, 6443).await?;
    for (change, flags, finding, passes) in [
        ("true", "", "ports (blocks control planes)", true),
        ("true", "--control-plane", "ports (blocks control planes)", false),
        ("true", SKIP, "tools (warning): kubelet", true),
        ("rm /usr/sbin/conntrack", "--kubernetes-version 1.32", "conntrack is not", true),
        ("true", "--kubernetes-version 1.31", "conntrack is not", false),
        ("true", "--node-interface eth9", "network (blocks every machine)", false),
        (ipv6_only, "--node-ip fd00::7 --node-interface eth0", "", true),
        ("ip address flush eth0", "", "no interface is up", false),
        (small_disk, "--ignore-preflight network", "free for /var/lib/kubelet", false),
        ("rmdir /run/systemd/system", "--ignore-preflight network,disk", "systemd (blocks every machine)", false),
        ("true", "--ignore-preflight network,disk,systemd", "systemd (warning)", true),
    ] {
        host.run(change).ok().await?;
        let found = check(&host, flags).await?;
        ensure!(found.0 == passes && found.1.concat().contains(finding), "{change}; check {flags}: {found:?}");
    }
    ensure!(!host.exists("/var/lib/byoh").await?, "check wrote to the host");
    Ok(())
}

async fn check_finds_what_the_installer_and_the_journal_would_fail_on() -> Result<()> {
    let host = StandInHost::boot(&unique("check")).await?;
    let read_only = "mkdir /var/lib/byoh && mount -t tmpfs -o ro tmpfs /var/lib/byoh";
    let container = "mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup &&
        echo cpu cpuset memory pids >cgroup.controllers && echo domain >cgroup.type && echo 0 >cgroup.procs";
    for (change, flags, finding, passes) in [
        ("mount -t tmpfs tmpfs /proc/sys/net/bridge", "", "", true),
        (
            "ln -sf /bin/false /usr/sbin/modprobe",
            "",
            "no module br_netfilter. Install its modules (kernel-modules-extra-",
            false,
        ),
        ("true", SKIP, "kernel (warning)", true),
        ("umount /proc/sys/net/bridge", "--state-dir /etc/hostname/byoh", "/etc/hostname/byoh: Not a directory", false),
        (read_only, "", "cannot write to /var/lib/byoh: Read-only file system", false),
        (container, "--ignore-preflight disk", "cannot enable controllers for the kubelet", false),
    ] {
        host.run(change).ok().await?;
        let found = check(&host, flags).await?;
        ensure!(found.0 == passes && found.1.concat().contains(finding), "{change}; check {flags}: {found:?}");
    }
    Ok(())
}

/// In the shape of firewalld's rules.
const ZONES: &str = r#"nft -f - <<'RULES'
table inet zones {
    chain allowed { tcp dport { 22, 2379-2380 } ct state { new, untracked } accept; udp dport 6443 accept; }
    chain public { jump allowed; meta l4proto { icmp, ipv6-icmp } accept; reject with tcp reset; }
    chain trusted { accept; }
    chain zones { iifname "docker0" goto trusted; iifname "eth0" goto public; goto trusted; }
    chain input {
        type filter hook input priority 10; policy accept;
        ct state vmap { established : accept, related : accept, invalid : drop }
        ct status dnat accept
        iif lo accept
        jump zones
    }
}
RULES"#;

async fn a_firewall_is_reported_as_it_behaves_and_left_alone() -> Result<()> {
    const PORTS: [u16; 4] = [10250, 6443, 2379, 2380];
    let host = StandInHost::boot(&unique("firewall")).await?;
    for port in PORTS {
        listen(&host, port).await?;
    }
    for (rules, expected) in [
        ("true", &[][..]),
        (ZONES, &[10250, 6443]),
        ("nft insert rule inet zones allowed ip saddr 10.0.0.0/8 tcp dport 10250 accept", &[6443]),
        ("iptables -A INPUT -p tcp -m multiport ! --dports 6443,10250 -j REJECT", &[6443, 2379, 2380]),
    ] {
        host.run(rules).ok().await?;
        let listing = async || host.run("nft --stateless list ruleset").ok().await;
        let (before, (_, findings)) = (listing().await?, check(&host, "").await?);
        let warning = findings.iter().find_map(|it| it.strip_prefix("firewall (warning): the firewall closes TCP "));
        let reported = warning.and_then(|rest| rest.split('.').next()).into_iter().flat_map(|ports| ports.split(", "));
        let reported = reported.map(str::parse).collect::<Result<Vec<u16>, _>>()?;
        let mut refused = Vec::new();
        for port in PORTS {
            let connected = tokio::time::timeout(Duration::from_secs(60), TcpStream::connect((host.address(), port)));
            refused.extend(connected.await?.is_err().then_some(port));
        }
        ensure!(reported == expected && refused == expected, "{rules}: reported {reported:?}, refused {refused:?}");
        ensure!(listing().await? == before);
    }
    Ok(())
}
