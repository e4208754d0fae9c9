//! The files of network plugins, and what they tell of the links and routes that those plugins made.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::Value;

use super::PreClaimState;
use crate::agent::host::{disk, mounts, paths};

pub(super) const CONFIG_DIR: &str = "/etc/cni/net.d";
const FLANNEL_SETTINGS: &str = "/run/flannel/subnet.env";

/// The directories themselves stay: containerd stops if the one that it watches goes.
const DIRECTORIES: [&str; 8] = [
    "/var/lib/cni",
    "/var/lib/calico",
    "/var/lib/kube-router",
    "/var/lib/weave",
    "/run/calico",
    "/run/cilium",
    "/run/flannel",
    CONFIG_DIR,
];
/// Deep enough to tell one network's leases from another's, as in `/var/lib/cni/networks/<name>`.
const SNAPSHOT_DEPTH: usize = 2;
/// Other users of CNI, which put their own names in their files' names.
const OTHER_ENGINES: [&str; 2] = ["podman", "nerdctl"];

/// What the cluster's plugins say of themselves.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Plugins {
    pub types: BTreeSet<String>,
    pub bridges: BTreeSet<String>,
    pub pod_networks: Vec<(IpAddr, u8)>,
    /// Whether another container engine on this host uses CNI too.
    pub shared: bool,
}

impl Plugins {
    pub fn read(pre_claim: Option<&PreClaimState>) -> Self {
        let mut plugins = Self::default();
        let directory = paths::resolve(Path::new(CONFIG_DIR)).and_then(|directory| disk::list(&directory));
        for path in directory.unwrap_or_default() {
            if is_another_engines(&path) {
                plugins.shared = true;
            } else if path.is_file() && !pre_claim.is_some_and(|pre_claim| pre_claim.cni_paths.contains(&path)) {
                plugins.learn(&serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default());
            }
        }
        plugins.learn_flannel(&fs::read_to_string(FLANNEL_SETTINGS).unwrap_or_default());
        plugins
    }

    fn learn(&mut self, config: &Value) {
        match config {
            Value::Array(items) => items.iter().for_each(|item| self.learn(item)),
            Value::Object(fields) => {
                let text = |key| fields.get(key).and_then(Value::as_str);
                self.types.extend(text("type").map(str::to_owned));
                self.bridges.extend(text("bridge").map(str::to_owned));
                fields.values().for_each(|value| self.learn(value));
            }
            _ => {}
        }
    }

    fn learn_flannel(&mut self, settings: &str) {
        let settings = settings.lines().filter_map(|line| line.split_once('='));
        let networks = settings.filter(|(name, _)| name.ends_with("_NETWORK")).flat_map(|(_, value)| value.split(','));
        let cidr =
            |text: &str| text.trim().split_once('/').and_then(|(ip, prefix)| ip.parse().ok().zip(prefix.parse().ok()));
        self.pod_networks.extend(networks.filter_map(cidr));
    }
}

/// The paths in the plugins' directories, down to [`SNAPSHOT_DEPTH`].
pub(super) fn snapshot() -> io::Result<BTreeSet<PathBuf>> {
    let mut paths = BTreeSet::new();
    for directory in DIRECTORIES {
        add_paths(&paths::resolve(Path::new(directory))?, SNAPSHOT_DEPTH, &mut paths)?;
    }
    Ok(paths)
}

fn add_paths(directory: &Path, depth: usize, paths: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    if depth > 0 && is_real_directory(directory) {
        for path in
            disk::list(directory).map_err(disk::at(directory))?.into_iter().filter(|path| path.to_str().is_some())
        {
            add_paths(&path, depth - 1, paths)?;
            paths.insert(path);
        }
    }
    Ok(())
}

pub(super) fn remove_files(pre_claim: Option<&PreClaimState>) -> io::Result<()> {
    remove_new_in(&DIRECTORIES, pre_claim)
}

pub(super) fn remove_new_in(directories: &[&str], pre_claim: Option<&PreClaimState>) -> io::Result<()> {
    let mount_points: Vec<_> = mounts::table()?.into_iter().map(|mount| mount.point).collect();
    let nothing = BTreeSet::new();
    let earlier = pre_claim.map_or(&nothing, |pre_claim| &pre_claim.cni_paths);
    for directory in directories {
        let directory = paths::resolve(Path::new(directory))?;
        let newly_mounted =
            mount_points.contains(&directory) && !pre_claim.is_some_and(|b| b.mount_points.contains(&directory));
        if is_real_directory(&directory) && !newly_mounted {
            empty(&directory, 1, earlier, &mount_points)?;
        }
    }
    Ok(())
}

/// Removes what is new in `directory`, whose entries are at `depth`. It follows no link and enters no mount.
fn empty(directory: &Path, depth: usize, earlier: &BTreeSet<PathBuf>, mount_points: &[PathBuf]) -> io::Result<()> {
    for path in disk::list(directory).map_err(disk::at(directory))? {
        let was_there = earlier.contains(&path);
        if mount_points.contains(&path) || is_another_engines(&path) || was_there && depth == SNAPSHOT_DEPTH {
            continue;
        }
        if is_real_directory(&path) {
            empty(&path, depth + 1, earlier, mount_points)?;
            if !was_there && disk::list(&path)?.is_empty() {
                fs::remove_dir(&path).map_err(disk::at(&path))?;
            }
        } else if !was_there {
            disk::remove_file(&path).map_err(disk::at(&path))?;
        }
    }
    Ok(())
}

fn is_real_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

fn is_another_engines(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    OTHER_ENGINES.iter().any(|engine| name.contains(engine))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plugins_name_their_bridges_and_networks() {
        let mut plugins = Plugins::default();
        plugins
            .learn(&serde_json::json!({ "plugins": [{ "type": "bridge", "bridge": "pods0" }, { "type": "portmap" }] }));
        plugins.learn_flannel("FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\nFLANNEL_MTU=1450\n");
        assert_eq!(plugins.types, ["bridge", "portmap"].map(String::from).into());
        assert_eq!(plugins.bridges, ["pods0".to_owned()].into());
        assert_eq!(plugins.pod_networks, [("10.244.0.0".parse().unwrap(), 16)]);
    }

    #[test]
    fn only_what_the_cluster_added_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let (directory, outside) = (dir.path().join("cni"), dir.path().join("outside/file"));
        let write =
            |names: &[&str]| names.iter().for_each(|name| disk::write_private(&directory.join(name), b"").unwrap());
        write(&["old.conf", "networks/old/1"]);
        let mut earlier = BTreeSet::new();
        add_paths(&directory, SNAPSHOT_DEPTH, &mut earlier).unwrap();
        let kept = ["old.conf", "networks/old/2", "87-podman.conflist", "new/mounted/data"];
        let removed = ["new.conf", "networks/new/1", "results/a/b/c", "new/file"];
        write(&[kept, removed].concat());
        disk::write_private(&outside, b"").unwrap();
        std::os::unix::fs::symlink(disk::parent(&outside), directory.join("link")).unwrap();

        empty(&directory, 1, &earlier, &[directory.join("new/mounted")]).unwrap();
        assert_eq!(kept.map(|name| directory.join(name).exists()), [true; 4]);
        assert_eq!(removed.map(|name| directory.join(name).exists()), [false; 4]);
        assert!(outside.exists() && !directory.join("link").exists() && !directory.join("results").exists());
    }
}
