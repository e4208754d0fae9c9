//! The built-in installer on real hosts. The bootstrap data runs no kubeadm, which `real_cluster` covers.

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, Mirror, REGISTRY, RealHost, Snapshot, eventually, unique};
use serde_json::{Value, json};

use crate::support::{CLUSTER, OURS, Site, cloud_config, condition, text};

tests![
    a_bare_host_is_set_up_and_comes_back_as_it_was,
    an_installation_that_is_cut_short_anywhere_is_undone,
    a_running_containerd_is_kept,
    a_failure_reaches_the_machine,
    e2e_debian_13_is_set_up_and_comes_back_as_it_was,
];

const FAILED: &str = "K8sComponentsInstallationFailed";
const FSTAB: &str = "# The operator's.\n/swapfile none swap sw,pri=5 0 0\n";
const CONFIG: &str = "/etc/containerd/config.toml";

/// Swap from fstab and from a unit, with stand-ins that keep the host's `/proc/swaps`. Also a kubectl that is a link.
const FURNISH: &str = r#"set -e
cd /usr/local/sbin
printf '#!/bin/sh\nheader=$(head -1 /proc/swaps); echo "$header" >/proc/swaps\n' >swapoff
printf '#!/bin/sh\necho "$2 file 1024 0 ${1#--priority=}" >>/proc/swaps\n' >swapon
printf '#!/bin/sh\necho "$@" >>/var/log/restorecon.log\n' >restorecon
chmod +x swapoff swapon restorecon
./swapon --priority=5 /swapfile
cd /etc/systemd/system
printf '[Swap]\nWhat=/more\n' >more.swap
printf '[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/usr/local/sbin/swapon --priority=100 /dev/zram0\n' >zramswap.service
ln -s ../zramswap.service multi-user.target.wants
systemctl daemon-reload
systemctl start zramswap
echo theirs >/opt/kubectl
ln -s /opt/kubectl /usr/local/bin/kubectl"#;

/// Stands before each program that the agent calls, and kills the agent when `/run/countdown` runs out. Only calls
/// that match the pattern in `/run/counted` count.
const TRIPWIRE: &str = r#"#!/bin/bash
if [[ -e /run/countdown ]] && grep -q byoh-hostagent /proc/self/cgroup && [[ "${0##*/} $1" =~ $(</run/counted) ]]; then
    echo $(($(</run/countdown) - 1)) >/run/countdown
    if (($(</run/countdown) == 0)); then
        /usr/bin/systemctl kill --signal=KILL --kill-who=main byoh-hostagent
        echo "${0##*/} $1" >/run/tripped
        exit 1
    fi
fi
PATH=${PATH#*:} exec "${0##*/}" "$@"
"#;

/// One real host, alone in its namespace with an installer's template.
struct Rig {
    site: Site<'static>,
    host: RealHost,
    mirror: Mirror,
}

impl Rig {
    /// `prepare` runs on the host before its agent does.
    async fn new(host: RealHost, prepare: &str) -> Result<Self> {
        let rig = Self { site: Site::new("install").await?, host, mirror: Mirror::start().await? };
        rig.host.write("/etc/fstab", FSTAB).await?;
        rig.host.run(prepare).ok().await?;
        rig.host.enroll(&rig.site.token, &rig.site.namespace, &[]).await?;
        rig.site.until_phase(rig.host.name(), "Available").await?;
        Ok(rig)
    }

    async fn bare(prepare: &str) -> Result<Self> {
        Self::new(RealHost::boot_bare(&unique("bare")).await?, prepare).await
    }

    /// Makes a machine that installs from the mirror, with `more` in the installer's spec. Returns its name.
    async fn claim(&self, version: &str, more: Value) -> Result<String> {
        let (name, mut spec) = (unique("m"), self.mirror.installer_spec());
        more.as_object().into_iter().flatten().for_each(|(key, value)| spec[key] = value.clone());
        let kind = "K8sInstallerConfigTemplate";
        self.site.apply(kind, &name, json!({"spec": {"template": {"spec": spec}}})).await?;
        let spec = json!({"installerRef": {"apiVersion": OURS, "kind": kind, "name": name}});
        self.site.machine_without_data(CLUSTER, &name, spec).await?;
        self.site.patch("Machine", &name, json!({"spec": {"version": format!("v{version}")}})).await?;
        self.site.give_data(&name, &cloud_config(&["kubeadm version"])).await?;
        Ok(name)
    }

    async fn install(&self, more: Value) -> Result<String> {
        let machine = self.claim(KUBERNETES, more).await?;
        self.site.until_phase(self.host.name(), "Provisioned").await?;
        Ok(machine)
    }

    async fn release(&self, machine: &str, before: &Snapshot) -> Result<()> {
        self.site.delete("Machine", machine).await?;
        self.until_released(machine, before).await
    }

    async fn until_released(&self, machine: &str, before: &Snapshot) -> Result<()> {
        self.site.until_gone("Machine", machine).await?;
        self.site.until_phase(self.host.name(), "Available").await?;
        before.is_kept_by(&self.host).await
    }

    async fn says(&self, script: &str) -> Result<String> {
        Ok(self.host.run(script).ok().await?.trim().to_owned())
    }
}

async fn a_bare_host_is_set_up_and_comes_back_as_it_was() -> Result<()> {
    set_up_and_undo(RealHost::boot_bare(&unique("bare")).await?).await
}

async fn e2e_debian_13_is_set_up_and_comes_back_as_it_was() -> Result<()> {
    let host = RealHost::boot_debian_13(&unique("trixie")).await?;
    assert!(host.read("/etc/os-release").await?.contains("VERSION_ID=\"13\""));
    set_up_and_undo(host).await
}

async fn set_up_and_undo(host: RealHost) -> Result<()> {
    let rig = Rig::new(host, FURNISH).await?;
    let before = rig.host.snapshot().await?;
    let machine = rig.install(json!({"imageRepository": REGISTRY})).await?;

    let check = async || {
        assert_eq!(rig.says("kubelet --version").await?, format!("Kubernetes v{KUBERNETES}"));
        assert_eq!(rig.says("systemctl is-enabled kubelet containerd").await?, "enabled\nenabled");
        assert_eq!(rig.says("systemctl is-active containerd; cat /proc/sys/net/ipv4/ip_forward").await?, "active\n1");
        assert_eq!(rig.says("tail -n +2 /proc/swaps; cat /opt/kubectl").await?, "theirs");
        assert_eq!(rig.says("cat /proc/sys/fs/inotify/max_user_instances").await?, "8192");
        anyhow::Ok(())
    };
    check().await?;
    let config = rig.says("containerd config dump").await?;
    for line in [&format!("sandbox = '{REGISTRY}/pause:3.10.1'"), "SystemdCgroup = true"] {
        assert!(config.contains(line), "no {line} in\n{config}");
    }
    // No kubelet has asked for them.
    for image in [format!("{REGISTRY}/pause:3.10.1"), format!("{REGISTRY}/kube-proxy:v{KUBERNETES}")] {
        let is_listed = format!("ctr --namespace k8s.io images list --quiet | grep --line-regexp {image}");
        eventually(&format!("{image} is pulled"), async || rig.says(&is_listed).await).await?;
    }
    assert_eq!(rig.host.read("/etc/fstab").await?, FSTAB.replace("/swapfile", "#byoh-swap-off# /swapfile"));
    assert!(rig.says("systemctl cat more.swap").await?.contains("ConditionPathExists=!/"));
    assert!(rig.says("systemd-analyze cat-config modules-load.d").await?.contains("\nbr_netfilter"));
    let labelled = rig.host.read("/var/log/restorecon.log").await?;
    assert!(["/usr/local/bin/kubelet", "/opt/cni/bin/bridge", CONFIG].iter().all(|path| labelled.contains(path)));

    // The unit would turn zram on again, and a new network namespace does not forward.
    rig.host.reboot().await?;
    check().await?;
    rig.release(&machine, &before).await
}

async fn an_installation_that_is_cut_short_anywhere_is_undone() -> Result<()> {
    let rig = Rig::bare(FURNISH).await?;
    rig.host.write("/opt/tripwire/tripwire", TRIPWIRE).await?;
    rig.says(
        "set -e; cd /opt/tripwire; chmod +x tripwire
        for name in systemctl modprobe swapoff restorecon; do ln -s tripwire $name; done
        echo PATH=/opt/tripwire:$PATH >>/etc/default/byoh-hostagent
        mkdir /etc/systemd/system/byoh-hostagent.service.d
        printf '[Service]\\nRestart=no\\n' >/etc/systemd/system/byoh-hostagent.service.d/once.conf
        systemctl daemon-reload; systemctl restart byoh-hostagent",
    )
    .await?;
    let before = rig.host.snapshot().await?;
    let arm = async |step: &str, call: usize| {
        rig.says(&format!("rm -f /run/tripped; echo '^{step}' >/run/counted; echo {call} >/run/countdown")).await
    };
    let tripped = async || eventually("the agent is killed", async || rig.says("cat /run/tripped").await).await;
    let start_agent = async || rig.says("systemctl restart byoh-hostagent").await;

    let steps = [
        "restorecon -i",
        "modprobe overlay",
        "swapoff --all",
        "restorecon -i",
        "systemctl daemon-reload",
        "systemctl restart",
    ];
    for (index, step) in steps.into_iter().enumerate() {
        arm(step, steps[..=index].iter().filter(|earlier| **earlier == step).count()).await?;
        let machine = rig.claim(KUBERNETES, json!({})).await?;
        assert_eq!(tripped().await?, step);
        rig.site.delete("Machine", &machine).await?;
        let is_asked = |host: &Value| host["spec"]["claim"]["release"].is_object();
        rig.site.until("ByoHost", rig.host.name(), "is asked to release", is_asked).await?;
        start_agent().await?;
        rig.until_released(&machine, &before)
            .await
            .map_err(|error| error.context(format!("after a kill at {step}")))?;
    }

    // A retry that finds nearly all in place must not record that as the host's own. Then the undo is cut short too.
    arm("systemctl restart", 1).await?;
    let machine = rig.claim(KUBERNETES, json!({})).await?;
    tripped().await?;
    start_agent().await?;
    rig.site.until_phase(rig.host.name(), "Provisioned").await?;
    arm("systemctl daemon-reload", 1).await?;
    rig.site.delete("Machine", &machine).await?;
    assert_eq!(tripped().await?, "systemctl daemon-reload");
    start_agent().await?;
    rig.until_released(&machine, &before).await
}

async fn a_running_containerd_is_kept() -> Result<()> {
    let debians_package = "set -e; cd /opt/lab/packages
        cp -a etc/containerd /etc; cp -a usr/bin usr/sbin usr/lib /usr; cp lib/systemd/system/* /lib/systemd/system
        sed -i '1a disabled_plugins = [\"io.containerd.grpc.v1.cri\"] # For Docker alone.' /etc/containerd/config.toml
        systemctl enable --now containerd";
    let rig = Rig::bare(debians_package).await?;
    let (before, config) = (rig.host.snapshot().await?, rig.host.read(CONFIG).await?);
    let cri = "ctr plugins list --detailed id==cri | grep -c -e ^ID: -e ^Error: || true";
    assert_eq!(rig.says(cri).await?, "0");

    let registries = json!([{"name": "images.invalid", "mirrors": [{"url": format!("http://{REGISTRY}")}]}]);
    rig.install(json!({"sandboxImage": "images.invalid/pause:3.10", "registries": registries})).await?;
    assert_eq!(rig.says(cri).await?, "1");
    assert!(rig.host.exists("/opt/cni/bin/loopback").await?);
    assert_eq!(rig.says("ls /usr/local/bin | xargs").await?, "byoh-hostagent crictl kubeadm kubectl kubelet");
    let edited = rig.host.read(CONFIG).await?;
    let mut lines = edited.lines();
    assert!(config.contains("/usr/lib/cni"), "{config}");
    for line in
        config.replace("[\"io.containerd.grpc.v1.cri\"] #", "[] #").replace("/usr/lib/cni", "/opt/cni/bin").lines()
    {
        assert!(lines.any(|kept| kept == line), "{line:?} is not in\n{edited}");
    }
    // Only the mirror has this image, so containerd must have read what we wrote.
    rig.says(&format!(
        "kubeadm config images pull --image-repository images.invalid --kubernetes-version {KUBERNETES} | head -1"
    ))
    .await?;
    assert!(rig.says("ctr --namespace k8s.io images list --quiet").await?.contains("images.invalid/kube-apiserver"));

    // With the management cluster out of the picture. The credentials that this forgets are put back for the snapshot.
    rig.host.set_connected(false)?;
    rig.says(
        "set -e; systemctl stop byoh-hostagent; cp -a /root/.byoh /run/credentials.byoh; byoh-hostagent reset --yes
        cp -aT /run/credentials.byoh /root/.byoh; systemctl start byoh-hostagent",
    )
    .await?;
    assert_eq!(rig.says(cri).await?, "0");
    before.is_kept_by(&rig.host).await
}

async fn a_failure_reaches_the_machine() -> Result<()> {
    let small_disk = "mkdir -p /opt/cni; mount -t tmpfs -o size=1m,mode=755 tmpfs /opt/cni";
    let rig = Rig::bare(small_disk).await?;
    let before = rig.host.snapshot().await?;
    let fails = async |version: &str, more: Value, parts: &[&str]| {
        let machine = rig.claim(version, more).await?;
        let has_failed = |machine: &Value| condition(machine, "Ready")["reason"] == FAILED;
        let failed = rig.site.until("ByoMachine", &machine, "has failed to install", has_failed).await?;
        let message = text(&condition(&failed, "Ready")["message"]);
        ensure!(parts.iter().all(|part| message.contains(part)), "not all of {parts:?} in: {message}");
        anyhow::Ok(machine)
    };

    let machine = fails("1.34.99", json!({}), &[&rig.mirror.url(), "v1.34.99", "404"]).await?;
    rig.release(&machine, &before).await?;

    let machine = fails(KUBERNETES, json!({}), &["installing /opt/cni/bin/", "No space left", "Free"]).await?;
    rig.release(&machine, &before).await?;

    // Once the cause is gone, the same claim goes on by itself.
    let machine = fails(KUBERNETES, json!({}), &["No space left"]).await?;
    rig.says("mount -o remount,size=200m /opt/cni").await?;
    rig.site.until_phase(rig.host.name(), "Provisioned").await?;
    rig.release(&machine, &before).await
}
