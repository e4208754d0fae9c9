//! The agent's files in `dist/release`, installed as their users would. `make release-check` runs these.

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, Management, Options, RealHost, Workload, eventually, unique};
use serde_json::json;

use super::{CONFIGURATION, agent_process, enroll, reports};
use crate::support::Site;

tests![
    nothing_done_to_the_deb_disturbs_the_node,
    the_rpm_installs_upgrades_and_goes,
    the_plain_binary_installs_itself,
    both_binaries_enroll_with_no_c_library,
    the_playbook_enrolls_over_ssh,
];

const VERSION: &str = env!("CARGO_PKG_VERSION");
const RELEASE: &str = RealHost::RELEASE;
const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

async fn site_and_host(name: &str) -> Result<(Site<'static>, RealHost)> {
    Ok((Site::empty(crate::shared().await?, name).await?, RealHost::boot_for_release(&unique(name)).await?))
}

/// Waits for an agent other than `old`, which runs from the package's file as it is now.
async fn until_restarted(host: &RealHost, old: u32) -> Result<u32> {
    eventually("the agent has restarted", async || {
        let new = agent_process(host).await?;
        let program = host.run(&format!("readlink /proc/{new}/exe")).ok().await?;
        ensure!(new != old && program == "/usr/bin/byoh-hostagent\n", "process {new} runs {program}");
        Ok(new)
    })
    .await
}

async fn nothing_done_to_the_deb_disturbs_the_node() -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let site = Site::empty(&management, "deb").await?;
    let host = RealHost::boot_for_release("packaged").await?;
    let deb = format!("{RELEASE}/byoh-hostagent_{VERSION}_{ARCH}.deb");
    host.run(&format!("apt-get -qq install {deb}")).ok().await?;
    assert_eq!(agent_process(&host).await?, 0);
    reports(enroll(&host, &site.token, "--label site=north").await?, "changed:")?;
    assert!(!host.exists("/etc/systemd/system/byoh-hostagent.service").await?);

    let cluster = Workload::create(&management, &site.namespace, "packaged", KUBERNETES, 0).await?;
    cluster.wait_for_nodes(1).await?;
    cluster.wait_for_hosts(&["Provisioned"]).await?;
    // Each with its number and the time it started.
    let programs = ["containerd", "kubelet", "etcd", "kube-apiserver", "kube-proxy"];
    let list = format!("ps --no-headers -o pid,lstart,comm -C {},containerd-shim,pause --sort pid", programs.join(","));
    let node = eventually("the node's programs run", async || {
        let running = host.run(&list).ok().await?;
        ensure!(programs.iter().all(|program| running.contains(&format!(" {program}\n"))), "{running}");
        Ok(running)
    })
    .await?;
    let claim = site.get("ByoHost", host.name()).await?["spec"]["claim"].clone();
    let is_undisturbed = async |after: &str| {
        let now = host.run(&list).ok().await?;
        ensure!(node.lines().all(|line| now.contains(line)), "after {after}:\n{now}\nbefore:\n{node}");
        ensure!(site.get("ByoHost", host.name()).await?["spec"]["claim"] == claim, "after {after}");
        Ok(())
    };

    let (mut process, configuration) = (agent_process(&host).await?, host.read(CONFIGURATION).await?);
    let upgrade = format!(
        "dpkg-deb -R {deb} /tmp/next && sed -i 's/^Version: .*/&+next/' /tmp/next/DEBIAN/control &&
         dpkg-deb -Znone -b /tmp/next /tmp/next.deb && apt-get -qq install /tmp/next.deb"
    );
    for step in ["systemctl restart byoh-hostagent", &upgrade] {
        host.run(step).ok().await?;
        process = until_restarted(&host, process).await?;
        eventually("the agent has settled", async || {
            host.run("byoh-hostagent status | grep 'running, process'").ok().await
        })
        .await?;
        reports(enroll(&host, &site.token, "").await?, "unchanged:")?;
        is_undisturbed(step).await?;
    }
    assert_eq!(host.read(CONFIGURATION).await?, configuration);
    reports(enroll(&host, &site.token, "--label site=south").await?, "changed:")?;
    is_undisturbed("a new label").await?;
    let refusal = enroll(&host, &site.token, "--hostname other").await?;
    assert!(!refusal.status.success() && refusal.stderr.contains("a machine holds this host"), "{refusal:?}");

    host.run("apt-get -qq purge byoh-hostagent && ! pgrep -x byoh-hostagent").ok().await?;
    assert!(!host.exists(CONFIGURATION).await?);
    is_undisturbed("purging").await?;
    host.run(&format!("apt-get -qq install {deb}")).ok().await?;
    let back = format!("changed: ByoHost {}/packaged is Provisioned", site.namespace);
    reports(host.run("byoh-hostagent enroll").await?, &back)?;
    is_undisturbed("installing again").await?;

    // The agent that was installed last can still undo what the first did.
    management.kubectl(&["delete", "cluster", "packaged", "-n", &site.namespace, "--timeout=5m"]).ok().await?;
    cluster.wait_for_hosts(&["Available"]).await?;
    assert_eq!(host.run(&format!("{list} || true")).ok().await?, "");
    Ok(())
}

async fn the_rpm_installs_upgrades_and_goes() -> Result<()> {
    let (site, host) = site_and_host("rpm").await?;
    let rpm = format!("{RELEASE}/byoh-hostagent-{VERSION}-1.{}.rpm", std::env::consts::ARCH);
    // On Debian, rpm's database does not know that systemd and the shell are there.
    let needs = host.run(&format!("rpm -qp --requires {rpm} | grep -v ^rpmlib | sort -u")).ok().await?;
    assert_eq!(needs, "/bin/sh\nsystemd\n");
    host.run(&format!("rpm --install --nodeps {rpm} && rpm --verify --nodeps byoh-hostagent")).ok().await?;
    assert_eq!(agent_process(&host).await?, 0);
    reports(enroll(&host, &site.token, "--label site=north").await?, "changed:")?;

    // A later release, whose configuration file differs too. Its scripts are the real ones.
    let spec = format!(
        r#"cd /tmp && mkdir root && cp --parents $(rpm -ql byoh-hostagent | grep -v doc) root &&
        echo '# later' >root{CONFIGURATION} && {{
            printf '%s\n' 'Name: byoh-hostagent' 'Version: {VERSION}' 'Release: 2' 'Summary: -' 'License: -' \
                %description - %install 'cp -a /tmp/root/. %{{buildroot}}' \
                %files /usr/bin/byoh-hostagent '/usr/lib/systemd/system/*' '%config(noreplace) {CONFIGURATION}'
            rpm -q byoh-hostagent --qf '%%post\n%{{POSTIN}}\n%%preun\n%{{PREUN}}\n%%postun\n%{{POSTUN}}\n'
        }} >next.spec && rpmbuild --quiet -bb -D '_rpmdir /tmp/next' -D '__os_install_post %{{nil}}' \
            -D '_binary_payload w0.ufdio' -D '_build_id_links none' next.spec"#
    );
    host.run(&spec).ok().await?;
    let (process, configuration) = (agent_process(&host).await?, host.read(CONFIGURATION).await?);
    host.run("rpm --upgrade --nodeps /tmp/next/*/*.rpm").ok().await?;
    until_restarted(&host, process).await?;
    assert_eq!(host.run("systemctl is-enabled byoh-hostagent").ok().await?, "enabled\n");
    assert_eq!(host.read(CONFIGURATION).await?, configuration);
    let flags = host.run(&format!("rpm -qp --qf '[%{{FILEFLAGS:fflags}} %{{FILENAMES}}\\n]' {rpm}")).ok().await?;
    assert!(flags.contains(&format!("cn {CONFIGURATION}\n")), "{flags}");

    host.run("rpm --erase byoh-hostagent && ! pgrep -x byoh-hostagent").ok().await?;
    assert_eq!(host.run("find /etc/systemd /usr/bin /usr/lib/systemd -name 'byoh*'").ok().await?, "");
    assert!(host.exists("/var/lib/byoh/host.key").await?);
    Ok(())
}

async fn the_plain_binary_installs_itself() -> Result<()> {
    let (site, host) = site_and_host("plain").await?;
    host.write("/root/bootstrap.conf", &site.token).await?;
    let binary = format!("{RELEASE}/byoh-hostagent_v{VERSION}_linux_{ARCH}");
    reports(host.run(&format!("{binary} enroll --bootstrap-kubeconfig /root/bootstrap.conf")).await?, "changed:")?;
    host.run(&format!("cmp {binary} /usr/local/bin/byoh-hostagent")).ok().await?;

    let process = agent_process(&host).await?;
    reports(
        host.run(&format!("install {binary} /usr/local/bin/byoh-hostagent && byoh-hostagent enroll")).await?,
        "changed:",
    )?;
    assert_ne!(agent_process(&host).await?, process);

    host.reboot().await?;
    eventually("the agent runs after a reboot", async || {
        host.run("byoh-hostagent status | grep 'running, process'").ok().await
    })
    .await?;
    reports(host.run("byoh-hostagent enroll").await?, "unchanged:")?;

    let (site, host) = site_and_host("read-only").await?;
    host.write("/root/bootstrap.conf", &site.token).await?;
    host.run("mount --bind -o ro /usr /usr").ok().await?;
    reports(host.run(&format!("{binary} enroll --bootstrap-kubeconfig /root/bootstrap.conf")).await?, "changed:")?;
    host.run(&format!("cmp {binary} /opt/bin/byoh-hostagent")).ok().await.map(drop)
}

/// A program that needs no C library runs whichever a host has. The other processor's runs under qemu.
async fn both_binaries_enroll_with_no_c_library() -> Result<()> {
    for (arch, machine) in [("amd64", "x86_64"), ("arm64", "aarch64")] {
        let (site, host) = site_and_host(arch).await?;
        host.write("/root/bootstrap.conf", &site.token).await?;
        let binary = format!("{RELEASE}/byoh-hostagent_v{VERSION}_linux_{arch}");
        let emulator = if arch == ARCH { String::new() } else { format!("qemu-{machine}") };
        if arch == ARCH {
            let alone = format!("install -D {binary} /empty/agent && chroot /empty /agent --version");
            assert_eq!(host.run(&alone).ok().await?, format!("byoh-hostagent {VERSION}\n"));
        }
        let agent = format!("{emulator} {binary} --bootstrap-kubeconfig /root/bootstrap.conf");
        host.run(&format!("systemd-run --setenv=HOME=/root {agent}")).ok().await?;
        let reported = site.until_phase(host.name(), "Available").await?;
        assert_eq!(reported["status"]["hostinfo"]["architecture"], arch);
    }
    Ok(())
}

async fn the_playbook_enrolls_over_ssh() -> Result<()> {
    let (site, host) = site_and_host("managed").await?;
    let laptop = RealHost::boot_for_release(&unique("laptop")).await?;
    let key =
        laptop.run("ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519 && cat /root/.ssh/*.pub").ok().await?;
    host.write("/root/.ssh/authorized_keys", &key).await?;
    host.run("systemctl start ssh").ok().await?;
    laptop.write("/root/bootstrap.conf", &site.token).await?;

    let play = async |labels: &str| {
        let address = host.address();
        let inventory = format!("byoh_hosts:\n  hosts:\n    {address}:\n      byoh_labels: {labels}\n");
        laptop.write("/root/inventory.yaml", &inventory).await?;
        let script = format!(
            "cd /root && LC_ALL=C.UTF-8 ANSIBLE_HOST_KEY_CHECKING=false ANSIBLE_PIPELINING=true ansible-playbook -vvv \
             -i inventory.yaml {RELEASE}/enroll-hosts.yaml -e byoh_bootstrap_kubeconfig=$PWD/bootstrap.conf 2>&1 | cat
             exit ${{PIPESTATUS[0]}}"
        );
        let log = laptop.run(&script).ok().await?;
        let secret = site.token.lines().find_map(|line| line.split_once("token")?.1.split('.').nth(1)?.get(..16));
        ensure!(secret.is_some_and(|secret| !log.contains(secret)), "the token is in Ansible's output, or has none");
        let recap = log.rsplit("PLAY RECAP").next().unwrap_or_default().to_owned();
        Ok((recap, crate::support::given_labels(&site.get("ByoHost", host.name()).await?)))
    };
    for (labels, changed, expected) in [
        ("{site: north, rack: 4}", "changed=3", json!({"site": "north", "rack": "4"})),
        ("{site: north, rack: 4}", "changed=0", json!({"site": "north", "rack": "4"})),
        ("{site: south}", "changed=1", json!({"site": "south"})),
    ] {
        let (recap, labels) = play(labels).await?;
        assert!(recap.contains(changed), "{recap}");
        assert_eq!(labels, expected);
    }
    Ok(())
}
