//! The host before its installation, and the choices that follow. A retry must not take our work for the host's own.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{binaries, commands, containerd, kernel, kubelet, swap, systemd::Unit};
use crate::{
    agent::host::{StepFailure, disk},
    artifacts::Component,
};

/// What containerd, kubeadm, the kubelet and kube-proxy make for themselves.
const NODE_DIRECTORIES: [&str; 11] = [
    "/etc/cni/net.d",
    "/etc/containerd",
    "/etc/kubernetes",
    "/etc/ssl/certs",
    "/lib/modules",
    "/opt/cni",
    "/opt/containerd",
    "/usr/libexec/kubernetes",
    "/var/lib/cni",
    "/var/lib/etcd",
    "/var/lib/kubelet",
];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreInstallState {
    pub bin_dir: PathBuf,
    pub containerd: containerd::Found,
    pub has_runc: bool,
    /// Where to put the CNI plugins, unless containerd's config points at a package's.
    pub cni_dir: Option<PathBuf>,
    pub kubelet_was_running: bool,
    pub sysctls: Vec<kernel::Sysctl>,
    pub swap: swap::Swap,
    #[serde(rename = "missingFolders")]
    missing_directories: Vec<PathBuf>,
}

impl PreInstallState {
    pub async fn observe() -> Result<Self, StepFailure> {
        let containerd = containerd::Found::observe().await?;
        let first_missing = |directory: &&str| {
            Path::new(directory)
                .ancestors()
                .take_while(|path| path.symlink_metadata().is_err())
                .last()
                .map(Path::to_owned)
        };
        Ok(Self {
            bin_dir: binaries::choose_directory(&commands::path(), binaries::can_hold_programs)?,
            has_runc: containerd.program.is_some() && commands::on_path("runc").is_some(),
            cni_dir: containerd.directory_for_plugins()?,
            containerd,
            kubelet_was_running: Unit::show(kubelet::UNIT).await?.is_running(),
            sysctls: kernel::observe().await,
            swap: swap::Swap::observe().await?,
            missing_directories: NODE_DIRECTORIES.iter().filter_map(first_missing).collect(),
        })
    }

    pub fn wanted(&self) -> Vec<Component> {
        let is_wanted = |component: &Component| match component {
            Component::Kubeadm | Component::Kubelet | Component::Kubectl | Component::Crictl => true,
            Component::Containerd => self.containerd.program.is_none(),
            Component::Runc => !self.has_runc,
            Component::CniPlugins => self.cni_dir.is_some(),
        };
        Component::ALL.into_iter().filter(is_wanted).collect()
    }

    /// Removes the node's directories that are new, as far as they are empty. A file in one is someone else's.
    pub fn remove_new_directories(&self) {
        self.missing_directories.iter().for_each(|directory| prune(directory));
    }
}

fn prune(directory: &Path) {
    // A mount point and a link fail in other ways, so neither is entered.
    if fs::remove_dir(directory).is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty) {
        disk::list(directory).unwrap_or_default().iter().for_each(|path| prune(path));
        let _ = fs::remove_dir(directory);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As v0.6.0 wrote it. Every later release must be able to undo that installation.
    const FORMAT_1: &str = r#"{
      "binDir": "/usr/local/bin",
      "containerd": {"program": "/usr/bin/containerd", "hasUnit": true, "wasRunning": true, "config": "/etc/c.toml",
        "commandForCopy": null, "socket": null},
      "hasRunc": true, "cniDir": null, "kubeletWasRunning": false,
      "sysctls": [{"key": "net/ipv4/ip_forward", "wanted": "1", "earlier": "0"}],
      "swap": {"areas": [{"path": "/swap.img", "priority": -2}], "units": [{"name": "swap.img.swap", "wasRunning": true}]},
      "missingFolders": ["/etc/kubernetes"]
    }"#;

    #[test]
    fn format_1_opens_whole() {
        let earlier: PreInstallState = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(earlier.wanted(), [Component::Kubeadm, Component::Kubelet, Component::Kubectl, Component::Crictl]);
        assert_eq!(serde_json::json!(earlier), serde_json::from_str::<serde_json::Value>(FORMAT_1).unwrap());
    }

    #[test]
    fn only_empty_directories_are_pruned() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        ["new/a/b", "new/kept", "outside/empty"].iter().for_each(|name| fs::create_dir_all(path(name)).unwrap());
        fs::write(path("new/kept/file"), "").unwrap();
        std::os::unix::fs::symlink(path("outside"), path("new/link")).unwrap();
        prune(&path("new"));
        assert_eq!(["new/a", "new/kept/file", "outside/empty"].map(|name| path(name).exists()), [false, true, true]);
    }
}
