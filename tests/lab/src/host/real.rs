//! Hosts that run real systemd, containerd, kubelet and kubeadm.

use std::fs;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use super::{BOOTSTRAP_KUBECONFIG, Host, Snapshot, enrollment_args, mount};
use crate::paths::{self, KUBERNETES, OLD_KUBERNETES};
use crate::registry::{self, REGISTRY};
use crate::{namespaces, network};

/// A Debian host. See [`Host`] for its files, commands and power. Its `/var/log` is among the lab's logs.
pub struct RealHost(Arc<Host>);

impl Deref for RealHost {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}

impl RealHost {
    /// Where a host from [`Self::boot_for_release`] has the files of `dist/release`.
    pub const RELEASE: &str = "/opt/lab/release";

    /// Boots a host with this version of Kubernetes installed.
    pub async fn boot(hostname: &str, kubernetes: &str) -> Result<Self> {
        let host = Self::boot_bare(hostname).await?;
        host.install_kubernetes(kubernetes).await?;
        Ok(host)
    }

    /// Boots a Debian 12 with no Kubernetes software and no container runtime.
    pub async fn boot_bare(hostname: &str) -> Result<Self> {
        Self::boot_image(hostname, "host-root", None).await
    }

    /// [`Self::boot_bare`] with Debian 13.
    pub async fn boot_debian_13(hostname: &str) -> Result<Self> {
        ensure!(paths::tool("debian-13").exists(), "the lab has no Debian 13; run `hack/tools.sh debian-13`");
        Self::boot_image(hostname, "debian-13", None).await
    }

    /// [`Self::boot_bare`] with a release's files in place of the agent, and with rpm, Ansible, SSH and qemu.
    pub async fn boot_for_release(hostname: &str) -> Result<Self> {
        let release = paths::checkout("dist/release");
        ensure!(release.exists() && paths::tool("release-host").exists(), "this test is for `make release-check`");
        let host = Self::boot_image(hostname, "release-host", Some(mount(&release, Self::RELEASE, "ro"))).await?;
        host.run("rm /usr/local/bin/byoh-hostagent").ok().await?;
        Ok(host)
    }

    async fn boot_image(hostname: &str, image: &'static str, more: Option<String>) -> Result<Self> {
        registry::serve().await?;
        let id = paths::unique(hostname);
        let logs = namespaces::logs().join(&id);
        fs::create_dir_all(&logs)?;
        let mut mounts = vec![
            mount(&logs, "/var/log", "rw"),
            mount(&paths::tool(image).join("packages"), "/opt/lab/packages", "ro"),
            mount(&paths::script("install-kubernetes.sh"), "/opt/lab/install-kubernetes", "ro"),
            mount(&paths::script("snapshot.sh"), "/opt/lab/snapshot", "ro"),
        ];
        mounts.extend(more);
        for directory in [KUBERNETES, OLD_KUBERNETES].map(|version| format!("kubernetes-{version}")) {
            mounts.push(mount(&paths::tool(&directory), &format!("/opt/lab/{directory}"), "ro"));
        }
        let host = Host {
            name: hostname.to_owned(),
            disk: namespaces::state().join(&id),
            id,
            address: network::new_node_address()?,
            image,
            systemd: true,
            mounts,
            power: Mutex::default(),
        };
        Ok(Self(host.start().await?))
    }

    /// Installs containerd, kubelet and kubeadm, or swaps the latter two for this version. It restarts no kubelet.
    pub async fn install_kubernetes(&self, version: &str) -> Result<()> {
        self.run(&format!("/opt/lab/install-kubernetes {version} {REGISTRY}")).ok().await.map(drop)
    }

    /// Writes the bootstrap kubeconfig, and enables and restarts the shipped unit with it in `namespace`, and with
    /// `more_args`.
    pub async fn enroll(&self, bootstrap_kubeconfig: &str, namespace: &str, more_args: &[&str]) -> Result<()> {
        let unit = fs::read_to_string(paths::checkout("config/agent/byoh-hostagent.service"))?;
        let args = enrollment_args(namespace, more_args).join(" ");
        self.write(BOOTSTRAP_KUBECONFIG, bootstrap_kubeconfig).await?;
        self.write("/etc/systemd/system/byoh-hostagent.service", &unit).await?;
        self.write("/etc/default/byoh-hostagent", &format!("BYOH_AGENT_ARGS=\"{args}\"\n")).await?;
        let start = "systemctl daemon-reload && systemctl enable byoh-hostagent && systemctl restart byoh-hostagent";
        self.run(start).ok().await.map(drop)
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot::of(&self.run("/opt/lab/snapshot").ok().await?))
    }

    pub async fn agent_log(&self) -> Result<String> {
        self.run("journalctl --unit byoh-hostagent --output cat --no-pager").ok().await
    }
}
