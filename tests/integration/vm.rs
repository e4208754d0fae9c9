//! On Debian's own kernels, with cgroup v2, AppArmor, modules and real swap. `make vm-test` runs these, one at a time.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byoh_lab::{
    Guest, GuestSpec, KUBERNETES, Mirror, NEWEST_KUBERNETES, OLD_KUBERNETES, Snapshot, Workload, binary, checkout,
    eventually_within,
};
use serde_json::json;

use crate::support::{CLUSTER, OURS, Site, cloud_config};

tests![
    demo_runs_for_an_ordinary_user,
    debian_12_comes_back_as_it_was,
    docker_and_ufw_come_back_as_they_were,
    debian_13_with_zram_comes_back_as_it_was,
    arm64_is_set_up_and_comes_back_as_it_was,
];

const SLOW_STEP: Duration = Duration::from_secs(600);
const DEMO: Duration = Duration::from_secs(3600);

/// A swap file beside the guest's partition, and a hardened setting that a change of `ip_forward` overwrites.
const PLAIN: &str = "set -e
dd if=/dev/zero of=/swapfile bs=1M count=32 status=none; chmod 600 /swapfile; mkswap -q /swapfile
echo '/swapfile none swap pri=5 0 0' >>/etc/fstab
systemctl daemon-reload; systemctl start swapfile.swap
echo 'net.ipv4.conf.all.accept_redirects = 0' >/etc/sysctl.d/hardening.conf; sysctl -q --system";

/// The container has the port of the agent's metrics. The cluster's ports are opened as docs/how-to/hosts.md says.
const DOCKER_AND_UFW: &str = "set -e
mkdir -p /tmp/image/bin; cp /bin/busybox /tmp/image/bin; echo from docker >/tmp/image/index.html
tar -C /tmp/image -c . | docker import - site
docker run --detach --restart always --publish 8080:80 site /bin/busybox httpd -f -h /
ufw allow 22,6443,10250/tcp; ufw allow from 10.244.0.0/16; ufw route allow from 10.244.0.0/16
ufw route allow to 10.244.0.0/16; ufw --force enable";

/// On Debian 13, so with a newer glibc than the lab's hosts have, in a login session, and with btrfs under /var/tmp.
async fn demo_runs_for_an_ordinary_user() -> Result<()> {
    let tools = ["host-root", "etcd", "cluster-api", "images", "mirror"].map(String::from).into_iter();
    let tools = tools.chain([KUBERNETES, OLD_KUBERNETES].map(|version| format!("kubernetes-{version}")));
    let directories = ["config", "dist", "hack", "tests/lab/scripts", "Makefile", "Cargo.toml"].map(String::from);
    let mut files: Vec<_> = (tools.map(|tool| format!(".tools/{tool}")).chain(directories))
        .map(|path| (checkout(&path), format!("/home/dev/byoh/{path}")))
        .collect();
    for program in ["byoh-lab", "byohctl", "byoh-hostagent", "byoh-controller-manager"] {
        files.push((binary(program)?, format!("/home/dev/byoh/target/debug/{program}")));
    }
    let guest = Guest::boot("workstation", GuestSpec { root: "workstation", memory_gib: 10, files }).await?;
    let prepare =
        "mkfs.btrfs --quiet /dev/vdb && mount /dev/vdb /var/tmp && chmod 1777 /var/tmp && chown dev: ~dev/byoh";
    guest.run(prepare).ok().await?;
    let as_dev = |script: &str| guest.run_as("dev", &format!("cd byoh; export BYOH_LAB_EMULATED=1; {script}"));

    // The programs come ready built.
    let lacking = as_dev("hack/check-machine.sh").await?.stderr;
    ensure!(lacking.lines().count() == 2 && lacking.contains("cargo is not on PATH"), "{lacking}");
    let machine = "cat /sys/fs/cgroup/cgroup.subtree_control /proc/swaps /proc/sys/{kernel/panic,vm/overcommit_memory}
        ls /var/tmp /sys/fs/cgroup | grep byoh; true";
    let before = as_dev(machine).ok().await?;

    let demo = as_dev("target/debug/byoh-lab demo").within(DEMO).await?;
    if !demo.status.success() {
        let logs = as_dev(
            "sudo tail -n 15 .demo/logs/*.log; for host in .demo/logs/host-*/; do
            sudo journalctl --directory $host/journal --lines 60 --no-pager; done",
        );
        anyhow::bail!("{}{}{}", demo.stdout, demo.stderr, logs.await?.stdout);
    }
    println!("{}", demo.stdout);
    ensure!(demo.stdout.matches(" Ready ").count() == 2 && demo.stdout.contains("The pod says: Hello from a pod"));
    let inside = as_dev("echo 'id -un; kubectl get byohosts -o name' | make -s demo-shell").ok().await?;
    ensure!(inside.starts_with("dev\n") && inside.contains("/host-3"), "{inside}");
    let on_host = as_dev("echo 'hostname; byoh-hostagent check 2>&1' | make -s demo-shell HOST=host-3").ok().await?;
    ensure!(on_host.starts_with("host-3\n") && on_host.contains("can be a worker"), "{on_host}");

    as_dev("make -s demo-down").ok().await?;
    let after = as_dev(machine).ok().await?;
    ensure!(after == before, "the machine was\n{before}\nand is\n{after}");
    Ok(())
}

async fn debian_12_comes_back_as_it_was() -> Result<()> {
    live_a_whole_life("debian-12", KUBERNETES, PLAIN, "grep -q /swapfile /etc/fstab").await
}

async fn docker_and_ufw_come_back_as_they_were() -> Result<()> {
    let both_work = "curl -fsS 127.0.0.1:8080 | grep -q 'from docker' && ufw status | grep -q 'Status: active'";
    live_a_whole_life("docker", KUBERNETES, DOCKER_AND_UFW, both_work).await
}

async fn debian_13_with_zram_comes_back_as_it_was() -> Result<()> {
    live_a_whole_life("zram", NEWEST_KUBERNETES, "grep -q zram0 /proc/swaps", "test -e /etc/debian_version").await
}

async fn arm64_is_set_up_and_comes_back_as_it_was() -> Result<()> {
    let guest = Guest::boot("arm64", GuestSpec { root: "arm64", memory_gib: 2, files: Vec::new() }).await?;
    let (site, mirror) = (Site::new("arm64").await?, Mirror::start().await?);
    let before = enroll(&guest, &site).await?;

    let kind = "K8sInstallerConfigTemplate";
    let installer = json!({"mirror": mirror.url(), "pins": Mirror::newest_pins()?});
    site.apply(kind, "m", json!({"spec": {"template": {"spec": installer}}})).await?;
    let spec = json!({"architecture": "arm64", "installerRef": {"apiVersion": OURS, "kind": kind, "name": "m"}});
    site.machine_without_data(CLUSTER, "m", spec).await?;
    site.patch("Machine", "m", json!({"spec": {"version": format!("v{NEWEST_KUBERNETES}")}})).await?;
    site.give_data("m", &cloud_config(&["kubeadm version | grep linux/arm64", "ctr version"])).await?;
    eventually_within(SLOW_STEP, "it is set up", async || site.until_phase(guest.name(), "Provisioned").await).await?;

    site.delete("Machine", "m").await?;
    site.until_gone("Machine", "m").await?;
    is_as_it_was(&guest, &site, &before).await
}

/// Install, a cluster of one node, a reboot and a release. The script `holds` must succeed all the while.
async fn live_a_whole_life(root: &'static str, kubernetes: &str, prepare: &str, holds: &str) -> Result<()> {
    let guest = Guest::boot(root, GuestSpec { root, memory_gib: 4, files: Vec::new() }).await?;
    guest.run(prepare).within(SLOW_STEP).ok().await?;
    // ufw applies its own sysctls differently at a boot, which must not pass for a change of ours.
    if root == "docker" {
        guest.reboot().await?;
    }
    let lived = live(&guest, kubernetes, holds).await;
    if lived.is_err() {
        guest.save_journal().await?;
    }
    lived
}

async fn live(guest: &Guest, kubernetes: &str, holds: &str) -> Result<()> {
    let start = Instant::now();
    let reached = async |step: &str| {
        println!("{}: {step} at {} s", guest.name(), start.elapsed().as_secs());
        eventually_within(SLOW_STEP, holds, async || guest.run(holds).ok().await).await
    };
    let site = Site::empty(crate::shared().await?, "guest").await?;
    let before = enroll(guest, &site).await?;
    reached("enrolled").await?;

    let cluster = Workload::create_on(guest, site.management, &site.namespace, kubernetes).await?;
    cluster.wait_for_nodes(1).await?;
    cluster.ask_a_service_by_name().await?;
    reached("a pod answers").await?;

    let reboot = ["host", "reboot", guest.name(), "--yes", "-n", &site.namespace];
    site.management.byohctl(&reboot).within(2 * SLOW_STEP).ok().await?;
    cluster.ask_a_pod().await?;
    cluster.wait_for_hosts(&["Provisioned"]).await?;
    let as_a_node = "tail -n +2 /proc/swaps; sysctl -n kernel.panic net.ipv4.conf.all.route_localnet";
    let found = guest.run(as_a_node).ok().await?;
    ensure!(found == "10\n1\n", "{as_a_node}: {found}");
    reached("it answers after a reboot").await?;

    site.delete("Cluster", guest.name()).await?;
    cluster.wait_for_hosts(&["Available"]).await?;
    reached("released").await?;
    is_as_it_was(guest, &site, &before).await
}

async fn enroll(guest: &Guest, site: &Site<'_>) -> Result<Snapshot> {
    guest.run("byoh-hostagent enroll --bootstrap-kubeconfig - --timeout 5m").stdin(site.token.clone()).ok().await?;
    guest.snapshot().await
}

/// Nor may the agent have warned of anything since the last boot, except that its metrics' port is taken.
async fn is_as_it_was(guest: &Guest, site: &Site<'_>, before: &Snapshot) -> Result<()> {
    site.until_reason("ByoHost", guest.name(), "Available", "").await?;
    let changes = before.changes(&guest.snapshot().await?);
    let warnings = guest.run("journalctl --boot --unit byoh-hostagent --output cat | grep -E 'WARN|ERROR' | grep -v 'serving no metrics' || true");
    let warnings = warnings.ok().await?;
    ensure!(changes.is_empty() && warnings.is_empty(), "{} has changed, or warns:\n{changes}{warnings}", guest.name());
    Ok(())
}
