//! Which entries of etcd's and the kubelet's directories are the node's. Whatever else is in them is someone else's.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{ETCD_DIR, KUBELET_DIR, PKI_DIR, PreClaimState, marker};
use crate::agent::host::{StepFailure, disk, files, paths};

pub(super) const ETCD_POD: &str = "/etc/kubernetes/manifests/etcd.yaml";
const RECORD: &str = "node.json";

const OF_ETCD: &[&str] = &["member"];
const OF_KUBELET: &[&str] = &[
    "actuated_pods_state",
    "allocated_pods_state",
    "checkpoints",
    "config.yaml",
    "cpu_manager_state",
    "device-plugins",
    "dra_manager_state",
    "image_manager",
    "instance-config.yaml",
    "kubeadm-flags.env",
    "memory_manager_state",
    "pki",
    "plugins",
    "plugins_registry",
    "pod-resources",
    "pods",
    "volumeplugins",
    marker::NAME,
];
/// The last only where the node runs etcd. An etcd of the operator's may have its own certificates there.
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
    "etcd",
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

/// A directory that a reset would empty, and the names in it that it may delete.
#[derive(Debug, PartialEq)]
pub(super) struct DataDirectory {
    pub path: PathBuf,
    own: &'static [&'static str],
}

impl DataDirectory {
    pub fn all(etcd_dir: Option<&Path>, pre_claim: Option<&PreClaimState>) -> Vec<Self> {
        let had_member = pre_claim.is_some_and(|pre_claim| pre_claim.had_etcd_data);
        let is_default = |directory: &Path| directory == Path::new(ETCD_DIR);
        let mut all = vec![
            Self { path: KUBELET_DIR.into(), own: OF_KUBELET },
            Self {
                path: ETCD_DIR.into(),
                own: if etcd_dir.is_some_and(is_default) && !had_member { OF_ETCD } else { &[] },
            },
        ];
        all.extend(etcd_dir.filter(|it| !is_default(it)).map(|it| Self { path: it.into(), own: OF_ETCD }));
        // Otherwise the record has a copy of each file that was there.
        if pre_claim.is_none() {
            let own = &CERTIFICATES[..CERTIFICATES.len() - usize::from(etcd_dir.is_none())];
            all.push(Self { path: PKI_DIR.into(), own });
        }
        all
    }

    pub fn foreign_entries(&self) -> io::Result<Vec<PathBuf>> {
        let mut entries = disk::list(&self.path).map_err(disk::at(&self.path))?;
        entries.retain(|entry| !self.own.iter().any(|name| entry.ends_with(name)));
        Ok(entries)
    }

    /// Nothing may be mounted in the directory.
    pub fn remove_own(&self) -> io::Result<()> {
        self.own.iter().try_for_each(|name| files::remove_all(&self.path.join(name)))
    }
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

fn etcd_data_dir(pod: &str) -> Option<&str> {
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
        for (etcd_dir, had_etcd_data, expected) in [
            (None, Some(false), ""),
            (None, None, ""),
            (Some(ETCD_DIR), Some(false), "/var/lib/etcd/member"),
            (Some(ETCD_DIR), Some(true), ""),
            (Some(ETCD_DIR), None, "/var/lib/etcd/member /etc/kubernetes/pki/etcd"),
            (Some("/srv/etcd"), Some(true), "/srv/etcd/member"),
        ] {
            let pre_claim = had_etcd_data.map(|had| {
                let mut pre_claim = PreClaimState::default();
                pre_claim.had_etcd_data = had;
                pre_claim
            });
            let directories = DataDirectory::all(etcd_dir.map(Path::new), pre_claim.as_ref());
            let own =
                directories.iter().flat_map(|it| it.own.iter().map(|name| format!("{}/{name}", it.path.display())));
            let of_etcd: Vec<_> = own.filter(|path| path.ends_with("/member") || path.ends_with("/etcd")).collect();
            assert_eq!(of_etcd.join(" "), expected, "{etcd_dir:?} {had_etcd_data:?}");
        }
    }
}
