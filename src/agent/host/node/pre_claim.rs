//! What the host had before its claim, and so must still have after a reset.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{ETCD_DIR, PKI_DIR, cni, data, distribution, kernel, kubeadm, packet_rules, reboot};
use crate::agent::host::files::{self, Attributes};
use crate::agent::host::network::{Network, Route};
use crate::agent::host::{Runner, StepFailure, disk, mounts, paths};

const FILE: &str = "baseline.json";
/// Certificates and CNI configuration are far smaller.
const MAX_KEPT_FILE_BYTES: u64 = 256 * 1024;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreClaimState {
    /// Once for each mount, if several are stacked.
    pub(super) mount_points: Vec<PathBuf>,
    pub(super) links: BTreeSet<String>,
    pub(super) addresses: BTreeSet<IpAddr>,
    pub(super) routes: BTreeSet<RouteKey>,
    /// See [`packet_rules::snapshot`].
    pub(super) packet_rules: BTreeSet<String>,
    /// See [`cni::snapshot`].
    pub(super) cni_paths: BTreeSet<PathBuf>,
    pub(super) had_etcd_data: bool,
    /// See [`kernel::sysctls`]. v0.6.0 recorded none of the fields that have a default.
    #[serde(default)]
    pub(super) sysctls: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) had_apparmor_profile: Option<bool>,
    #[serde(default)]
    pub(super) kernel_objects: Option<reboot::KernelObjects>,
    /// See [`kubeadm::backups`].
    #[serde(default)]
    pub(super) kubeadm_backups: BTreeSet<PathBuf>,
    /// See [`distribution::snapshot`].
    #[serde(default)]
    pub(super) distribution_paths: Option<BTreeSet<PathBuf>>,
    /// Those of the bootstrap data's `dataDir`s that had an etcd member already.
    #[serde(default)]
    pub(super) etcd_data_dirs: BTreeSet<PathBuf>,
    /// The entries of the directories among [`data::kubelet_paths`].
    #[serde(default)]
    pub(super) kubelet_entries: BTreeSet<PathBuf>,
    /// What `kubeadm reset` deletes or a network plugin renames, though it was the operator's.
    files: Vec<KeptFile>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RouteKey {
    destination: Option<IpAddr>,
    prefix: u8,
    pub protocol: u8,
}

#[derive(Serialize, Deserialize)]
struct KeptFile {
    path: PathBuf,
    content: Vec<u8>,
    attributes: Attributes,
}

impl From<&Route> for RouteKey {
    fn from(route: &Route) -> Self {
        Self { destination: route.destination, prefix: route.prefix, protocol: route.message.header.protocol.into() }
    }
}

impl PreClaimState {
    /// Call it before a claim changes anything. Later calls keep the first record.
    pub async fn record(runner: &Runner, dir: &Path) -> Result<(), StepFailure> {
        let path = dir.join(FILE);
        if path.exists() {
            return Ok(());
        }
        kernel::load_conntrack(runner).await;
        let recorded =
            Self::observe().await.and_then(|pre_claim| disk::write_record(&path, &pre_claim).map_err(disk::at(&path)));
        recorded.map_err(|error| StepFailure::new("recording the host's state", error))
    }

    /// Call it before kubeadm runs, since only the bootstrap data says where etcd will keep its data.
    pub fn record_etcd_data_dirs(dir: &Path, data_dirs: Vec<PathBuf>) -> Result<(), StepFailure> {
        let in_use: Vec<_> = data_dirs.into_iter().filter(|it| it.join("member").exists()).collect();
        let Some(mut pre_claim) = Self::load(dir)?.filter(|_| !in_use.is_empty()) else { return Ok(()) };
        pre_claim.etcd_data_dirs.extend(in_use);
        disk::write_record(&dir.join(FILE), &pre_claim)
            .map_err(|error| StepFailure::new("recording the host's state", error))
    }

    pub(super) fn had_etcd_member_in(&self, data_dir: &Path) -> bool {
        self.etcd_data_dirs.contains(data_dir) || (self.had_etcd_data && data_dir == Path::new(ETCD_DIR))
    }

    pub(super) fn load(dir: &Path) -> Result<Option<Self>, StepFailure> {
        disk::read_record(&dir.join(FILE)).map_err(|error| {
            let remedy = "if you delete that file, the reset also removes any CNI files that the host had before";
            StepFailure::new("reading the host's earlier state", format!("{error}; {remedy}"))
        })
    }

    async fn observe() -> io::Result<Self> {
        let network = Network::read().await?;
        let mut files = Vec::new();
        for directory in [cni::CONFIG_DIR, PKI_DIR] {
            keep_files(&paths::resolve(Path::new(directory))?, &mut files)?;
        }
        let mut kubelet_entries = BTreeSet::new();
        for path in data::kubelet_paths() {
            if path.is_dir() {
                kubelet_entries.extend(disk::list(&path)?.into_iter().filter(|entry| entry.to_str().is_some()));
            } else if path.is_file() {
                keep_file(path, &mut files)?;
            }
        }
        // JSON has no room for other names, and no directory that a reset empties has one.
        let points = mounts::table()?.into_iter().map(|mount| mount.point).filter(|point| point.to_str().is_some());
        Ok(Self {
            mount_points: points.collect(),
            links: network.links.into_iter().map(|link| link.name).collect(),
            addresses: network.addresses.iter().map(|address| address.ip).collect(),
            routes: network.routes.iter().map(RouteKey::from).collect(),
            packet_rules: packet_rules::snapshot().await,
            cni_paths: cni::snapshot()?,
            had_etcd_data: Path::new(ETCD_DIR).join("member").exists(),
            sysctls: kernel::sysctls(),
            had_apparmor_profile: Some(kernel::has_apparmor_profile()),
            kernel_objects: Some(reboot::KernelObjects::observe()),
            kubeadm_backups: kubeadm::backups()?,
            distribution_paths: Some(distribution::snapshot()),
            etcd_data_dirs: BTreeSet::new(),
            kubelet_entries,
            files,
        })
    }

    /// Puts back the kept files that are missing.
    pub(super) fn restore_files(&self) -> Result<(), StepFailure> {
        for KeptFile { path, content, attributes } in
            self.files.iter().filter(|file| file.path.symlink_metadata().is_err())
        {
            fs::create_dir_all(disk::parent(path))
                .and_then(|()| files::put(path, &content[..], attributes, false))
                .map_err(|error| StepFailure::new(format!("restoring {}", path.display()), error))?;
        }
        Ok(())
    }
}

fn keep_files(directory: &Path, kept: &mut Vec<KeptFile>) -> io::Result<()> {
    for path in disk::list(directory).map_err(disk::at(directory))?.into_iter().filter(|path| path.to_str().is_some()) {
        if path.symlink_metadata()?.is_dir() { keep_files(&path, kept)? } else { keep_file(path, kept)? }
    }
    Ok(())
}

fn keep_file(path: PathBuf, kept: &mut Vec<KeptFile>) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_file()
        && metadata.len() <= MAX_KEPT_FILE_BYTES
        && let Some(attributes) = Attributes::read(&path)?
    {
        kept.push(KeptFile { content: fs::read(&path).map_err(disk::at(&path))?, path, attributes });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_missing_files_come_back() {
        let dir = tempfile::tempdir().unwrap();
        let (gone, edited) = (dir.path().join("etcd/ca.crt"), dir.path().join("10-ours.conf"));
        [&gone, &edited].iter().for_each(|path| disk::write_private(path, b"before").unwrap());
        let mut pre_claim = PreClaimState::default();
        keep_files(dir.path(), &mut pre_claim.files).unwrap();
        fs::remove_dir_all(disk::parent(&gone)).unwrap();
        fs::write(&edited, "edited").unwrap();
        pre_claim.restore_files().unwrap();
        assert_eq!([gone, edited].map(|path| fs::read_to_string(path).unwrap()), ["before", "edited"]);
    }

    /// As v0.6.0 wrote it. Every later release must open it.
    const FORMAT_1: &str = r#"{"version":1,"record":{"mountPoints":["/"],"links":["eth0"],"addresses":["192.0.2.7"],
      "routes":[{"destination":null,"prefix":0,"protocol":3}],"packetRules":["table ip filter"],"cniPaths":[],
      "hadEtcdData":true,"files":[]}}"#;

    #[test]
    fn format_1_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE), FORMAT_1).unwrap();
        let opened = serde_json::json!(PreClaimState::load(dir.path()).unwrap());
        let stored: serde_json::Value = serde_json::from_str(FORMAT_1).unwrap();
        for (field, value) in stored["record"].as_object().unwrap() {
            assert_eq!(&opened[field], value, "{field}");
        }
    }

    #[tokio::test]
    async fn the_first_record_stays() {
        let dir = tempfile::tempdir().unwrap();
        let first = PreClaimState { links: ["first0".to_owned()].into(), ..PreClaimState::default() };
        disk::write_record(&dir.path().join(FILE), &first).unwrap();
        PreClaimState::record(&Runner::new(dir.path()), dir.path()).await.unwrap();
        assert_eq!(PreClaimState::load(dir.path()).unwrap().unwrap().links, first.links);
    }
}
