//! Which entries of etcd's and the kubelet's directories are the node's. Whatever else is in them is someone else's.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{ETCD_DIR, KUBELET_DIR, PKI_DIR, PreClaimState, marker};
use crate::agent::host::{StepFailure, disk, files, paths};

pub const ETCD_POD: &str = "/etc/kubernetes/manifests/etcd.yaml";
const RECORD: &str = "node.json";

const OF_ETCD: &[&str] = &["member"];
/// The entries that we know kubeadm and the kubelet, up to 1.37, to make in the kubelet's root directory, and our marker.
const OF_KUBELET: &[&str] = &[
    "actuated_pods_state",
    "allocated_pods_state",
    "checkpoints",
    "config.yaml",
    "cpu_manager_state",
    "device-plugins",
    "dra_health_state",
    "dra_manager_state",
    "graceful_node_shutdown_state",
    "image_manager",
    "instance-config.yaml",
    "kubeadm-flags.env",
    "memory_manager_state",
    "pki",
    "plugins",
    "plugins_registry",
    "pod-resources",
    "pod_status_manager_state",
    "pods",
    "pods-api",
    "volumeplugins",
    marker::NAME,
];
const CERTIFICATES: &[&str] = &[
    "apiserver.crt",
    "apiserver.key",
    "apiserver-etcd-client.crt",
    "apiserver-etcd-client.key",
    "apiserver-kubelet-client.crt",
    "apiserver-kubelet-client.key",
    "ca.crt",
    "ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    "front-proxy-client.crt",
    "front-proxy-client.key",
    "sa.key",
    "sa.pub",
];
/// In `pki/etcd`, where an etcd of the operator's may have its own certificates.
const ETCD_CERTIFICATES: &[&str] = &[
    "ca.crt",
    "ca.key",
    "healthcheck-client.crt",
    "healthcheck-client.key",
    "peer.crt",
    "peer.key",
    "server.crt",
    "server.key",
];

/// What `kubeadm reset` removes the signs of, kept for the steps that follow it and for a reset that is repeated.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NodeRecord {
    pub etcd_dir: Option<PathBuf>,
}

impl NodeRecord {
    /// Records that the host is a node, if it is, and where its etcd has its data. `None` if it never was one.
    pub fn update(dir: &Path) -> Result<Option<Self>, StepFailure> {
        let (path, etcd_pod) = (dir.join(RECORD), fs::read_to_string(ETCD_POD).ok());
        let update = || {
            if etcd_pod.is_some() || (super::is_node() && !path.exists()) {
                let etcd_dir = etcd_pod.as_deref().map(|pod| etcd_data_dir(pod).unwrap_or(ETCD_DIR).into());
                disk::write_record(&path, &Self { etcd_dir })?;
            }
            disk::read_record(&path)
        };
        update().map_err(|error| StepFailure::new("recording the node's directories", error))
    }
}

/// A directory that a reset would empty, and what it may delete there.
#[derive(Debug, PartialEq)]
pub(super) struct DataDirectory {
    pub path: PathBuf,
    own: &'static [&'static str],
    /// What was below those names before the claim.
    earlier: Vec<PathBuf>,
}

impl DataDirectory {
    pub fn all(etcd_dir: Option<&Path>, pre_claim: Option<&PreClaimState>) -> Vec<Self> {
        let directory = |path: &Path, own| {
            let earlier = pre_claim.into_iter().flat_map(|it| &it.kubelet_entries).filter(|it| it.starts_with(path));
            Self { path: path.into(), own, earlier: earlier.cloned().collect() }
        };
        let of_etcd = |path: &Path| {
            let made_member = etcd_dir == Some(path) && !pre_claim.is_some_and(|it| it.had_etcd_member_in(path));
            directory(path, if made_member { OF_ETCD } else { &[] })
        };
        let mut all = vec![directory(KUBELET_DIR.as_ref(), OF_KUBELET), of_etcd(ETCD_DIR.as_ref())];
        all.extend(etcd_dir.filter(|it| *it != Path::new(ETCD_DIR)).map(of_etcd));
        // Otherwise the record has a copy of each file that was there.
        if pre_claim.is_none() {
            all.push(directory(PKI_DIR.as_ref(), CERTIFICATES));
            all.extend(etcd_dir.map(|_| directory(&Path::new(PKI_DIR).join("etcd"), ETCD_CERTIFICATES)));
        }
        all
    }

    pub fn foreign_entries(&self) -> io::Result<Vec<PathBuf>> {
        let mut entries = disk::list(&self.path).map_err(disk::at(&self.path))?;
        entries.retain(|entry| !self.own.iter().any(|name| entry.ends_with(name)));
        entries.extend(self.earlier.iter().cloned());
        Ok(entries)
    }

    /// Nothing may be mounted in the directory.
    pub fn remove_own(&self) -> io::Result<()> {
        for own in self.own.iter().map(|name| self.path.join(name)) {
            let is_shared = self.earlier.iter().any(|it| it.starts_with(&own));
            let mut entries = if is_shared { disk::list(&own).map_err(disk::at(&own))? } else { vec![own] };
            entries.retain(|entry| !self.earlier.contains(entry));
            entries.iter().try_for_each(|entry| files::remove_all(entry))?;
        }
        if self.own == ETCD_CERTIFICATES {
            // It stays if anything else is in it.
            let _ = fs::remove_dir(&self.path);
        }
        Ok(())
    }
}

/// The paths that the kubelet will use, whether or not they exist.
pub(super) fn kubelet_paths() -> impl Iterator<Item = PathBuf> {
    OF_KUBELET.iter().filter(|name| **name != marker::NAME).map(|name| Path::new(KUBELET_DIR).join(name))
}

/// Every name that [`data_in`] can return.
pub fn data_names() -> impl Iterator<Item = &'static str> {
    OF_ETCD.iter().chain(OF_KUBELET).copied()
}

/// The names under which this claim's node has kept data in a mount at `point`. A reset unmounts it first, since all
/// else on it is someone else's.
pub fn data_in(dir: &Path, point: &Path) -> io::Result<&'static [&'static str]> {
    let Some(record) = disk::read_record::<NodeRecord>(&dir.join(RECORD))? else { return Ok(&[]) };
    let is_at = |directory: &Path| paths::resolve(directory).is_ok_and(|directory| directory == point);
    Ok(match record.etcd_dir {
        Some(etcd_dir) if is_at(&etcd_dir) => OF_ETCD,
        _ if is_at(Path::new(KUBELET_DIR)) => OF_KUBELET,
        _ => &[],
    })
}

pub fn etcd_data_dir(pod: &str) -> Option<&str> {
    let rest = pod.split_once("--data-dir=")?.1.lines().next()?;
    Some(rest.trim_end_matches([' ', '"', '\''])).filter(|directory| directory.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etcds_directory_may_be_another() {
        assert_eq!(etcd_data_dir("    - --name=a\n    - --data-dir=/srv/my etcd\n    - --x\n"), Some("/srv/my etcd"));
    }

    #[test]
    fn only_the_member_that_the_node_has_made_is_deleted() {
        for (etcd_dir, had_member_in, expected) in [
            (None, Some(""), ""),
            (None, None, ""),
            (Some(ETCD_DIR), Some(""), "/var/lib/etcd/member"),
            (Some(ETCD_DIR), Some(ETCD_DIR), ""),
            (Some(ETCD_DIR), None, "/var/lib/etcd/member /etc/kubernetes/pki/etcd/peer.key"),
            (Some("/srv/etcd"), Some(ETCD_DIR), "/srv/etcd/member"),
            (Some("/srv/etcd"), Some("/srv/etcd"), ""),
        ] {
            let pre_claim = had_member_in.map(|directory| {
                let mut pre_claim = PreClaimState::default();
                pre_claim.etcd_data_dirs.insert(directory.into());
                pre_claim
            });
            let directories = DataDirectory::all(etcd_dir.map(Path::new), pre_claim.as_ref());
            let own =
                directories.iter().flat_map(|it| it.own.iter().map(|name| format!("{}/{name}", it.path.display())));
            let of_etcd: Vec<_> = own.filter(|path| path.ends_with("/member") || path.ends_with("/peer.key")).collect();
            assert_eq!(of_etcd.join(" "), expected, "{etcd_dir:?} {had_member_in:?}");
        }
    }
}
