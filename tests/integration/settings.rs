//! The cloud-config keys `users`, `ntp` and `mounts`, with the host's real tools.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::support::{JOIN, Member, SKIP, Site, gate};

tests![
    settings_are_made_and_undone_also_after_a_crash,
    a_home_with_a_mount_in_it_is_not_deleted,
    a_setting_that_cannot_be_made_says_why,
];

const OWNERS_HOST: &str = "set -e
useradd --create-home owner && groupadd ops
install -d -o owner -g owner -m 700 /home/owner/.ssh
printf 'restrict ssh-ed25519 AAAAold mine' >/home/owner/.ssh/authorized_keys
chown owner: /home/owner/.ssh/authorized_keys
mkdir -p /disk /srv/old /etc/chrony && echo precious >/disk/data
echo 'tmpfs /srv/old tmpfs defaults 0 0' >>/etc/fstab && mount /srv/old
echo 'root ALL=(ALL) ALL' >/etc/sudoers
printf 'pool old.example.org iburst\nrtcsync\n' >/etc/chrony/chrony.conf
touch /lib/systemd/system/chrony.service";

const SNAPSHOT: &str = "cd /etc; cat passwd group shadow gshadow subuid subgid fstab sudoers chrony/* /home/*/.ssh/*
find /home /srv /disk /var/mail /etc/sudoers* /etc/chrony -printf '%p %m %u:%g\n' | sort; findmnt -rno TARGET";

/// As Cluster API lays these keys out.
const SETTINGS: &str = "
ntp:
  enabled: true
  servers:
    - time.example.org
users:
  - name: ops
    passwd: $6$salt$hash
    groups: docker, adm
    homedir: /srv/new/disk/homes/ops
    lock_passwd: false
    shell: /bin/bash
    primary_group: ops
    sudo: ALL=(ALL) NOPASSWD:ALL
    ssh_authorized_keys:
      - ssh-ed25519 AAAAops ops
  - name: plain
    passwd: $6$salt$hash
  - name: owner
    shell: /bin/false
    sudo: ALL=/bin/true
    ssh_authorized_keys:
      - ssh-ed25519 AAAAold unrestricted
      - ssh-ed25519 AAAAnew new
mounts:
  - - /disk
    - /srv/new/disk
    - none
    - bind
  - - tmpfs
    - /srv/old
  - - LABEL=absent
    - /srv/optional
    - ext4
    - nofail
";

fn data(runcmd: &[&str], settings: &str) -> String {
    let files = json!([
        {"path": "/run/cluster-api/placeholder"},
        {"path": "/srv/new/disk/covered"},
        {"path": "/srv/new/disk/deferred", "defer": true, "owner": "owner"},
    ]);
    format!("#cloud-config\nwrite_files: {files}\nruncmd: {}\n{settings}", json!(runcmd))
}

async fn owners_host(site: &Site<'_>) -> Result<(Member, String)> {
    let host = site.host(&[SKIP]).await?;
    host.run(OWNERS_HOST).ok().await?;
    let before = host.run(SNAPSHOT).ok().await?;
    Ok((host, before))
}

async fn settings_are_made_and_undone_also_after_a_crash() -> Result<()> {
    let site = Site::new("settings").await?;
    let (host, before) = owners_host(&site).await?;
    // The first attempt dies between making an account and hearing of it.
    let useradd = format!("#!/bin/bash\n/usr/sbin/useradd \"$@\" || exit\n{}\n", gate("useradd"));
    host.write("/usr/local/sbin/useradd", &useradd).await?;
    host.run("chmod +x /usr/local/sbin/useradd").ok().await?;
    site.machine("m", json!({}), &data(&[JOIN], SETTINGS)).await?;
    host.wait_for_file("/lab/useradd.reached").await?;
    host.agent().kill_with_children().await?;
    host.write("/lab/useradd.go", "").await?;
    host.start_again().await?;
    site.until_running("m").await?;

    for (script, expected) in [
        ("id -Gn ops; getent passwd ops owner | cut -d: -f7", "ops adm docker\n/bin/bash\n/bin/sh\n"),
        ("getent shadow ops plain | cut -d: -f2", "$6$salt$hash\n!$6$salt$hash\n"),
        ("cd ~ops; stat -c '%a %U' .ssh .ssh/*; cat .ssh/*", "700 ops\n600 ops\nssh-ed25519 AAAAops ops\n"),
        ("cat ~owner/.ssh/*", "restrict ssh-ed25519 AAAAold mine\nssh-ed25519 AAAAnew new\n"),
        ("cat /etc/sudoers.d/*", "ops ALL=(ALL) NOPASSWD:ALL\nowner ALL=/bin/true\n"),
        ("tail -n1 /etc/sudoers", "#includedir /etc/sudoers.d\n"),
        ("ls /srv/new/disk; grep -c /srv/ /etc/fstab", "data\ndeferred\nhomes\n3\n"),
        ("grep -v '^#' /etc/chrony/chrony.conf", "rtcsync\nserver time.example.org iburst\n"),
    ] {
        let found = host.run(script).ok().await?;
        ensure!(found == expected, "{script}: {found}");
    }
    ensure!(!host.agent().log().contains("salt$hash"));

    // What the owner adds meanwhile stays, and neither an open file nor a locked directory holds the release up.
    let later = "echo '# later' >>/etc/fstab; chmod 0 ~ops/.ssh; sleep infinity </srv/new/disk/data &>/dev/null &";
    host.run(later).ok().await?;
    site.release("m", &host).await?;
    host.run("grep -qx '# later' /etc/fstab && sed -i '/^# later/d' /etc/fstab").ok().await?;
    let after = host.run(SNAPSHOT).ok().await?;
    ensure!(after == before, "before:\n{before}\nafter:\n{after}");
    let calls = host.systemctl_calls();
    let chrony: Vec<_> = calls.iter().filter(|call| call.ends_with("chrony") && !call.contains("is-active")).collect();
    ensure!(chrony == ["restart chrony", "stop chrony"], "{calls:?}");
    Ok(())
}

async fn a_home_with_a_mount_in_it_is_not_deleted() -> Result<()> {
    let site = Site::new("home").await?;
    let (host, _) = owners_host(&site).await?;
    let commands = ["mkdir /home/guest/data && mount --bind /disk /home/guest/data", JOIN];
    site.machine("m", json!({}), &data(&commands, "users: [{name: guest, ssh_authorized_keys: [key]}]")).await?;
    site.until_running("m").await?;
    site.release("m", &host).await?;
    host.run("! id guest && [ ! -e /home/guest/.ssh ] && grep -q precious /home/guest/data/data").ok().await.map(drop)
}

async fn a_setting_that_cannot_be_made_says_why() -> Result<()> {
    let site = Site::new("unmade").await?;
    let (host, _) = owners_host(&site).await?;
    // An account's keys are written with its own rights, so a link there leads to no file of root's.
    let prepare = "rm /lib/systemd/system/chrony.service; useradd -m linked; echo mine >/etc/roots
                   install -d -o linked /home/linked/.ssh; ln -s /etc/roots /home/linked/.ssh/authorized_keys";
    host.run(prepare).ok().await?;
    let before = host.run(SNAPSHOT).ok().await?;
    for (machine, settings, cause) in [
        ("a", "mounts: [[LABEL=absent, /srv/a]]", "mounts[0] (/srv/a) failed"),
        ("b", "mounts: [[/disk, /srv/old, none, bind]]", "/etc/fstab has another device there"),
        ("c", "users: [guest]\nntp: {servers: [a]}", "this host has no chrony"),
        ("d", "users: [{name: linked, ssh_authorized_keys: [key]}]", "Permission denied"),
    ] {
        site.machine(machine, json!({}), &data(&[JOIN], settings)).await?;
        site.until_reason("ByoMachine", machine, "CloudInitExecutionFailed", cause).await?;
        site.release(machine, &host).await?;
        let after = host.run(SNAPSHOT).ok().await?;
        ensure!(after == before && host.ran("join") == 0, "{settings}\nbefore:\n{before}\nafter:\n{after}");
    }
    Ok(())
}
