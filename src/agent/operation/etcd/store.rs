//! The directories with a cluster's snapshots: the agent's own, and one that the user has chosen.

use std::{
    fs,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{member::Manifest, snapshot};
use crate::{
    agent::host::{detached, disk, node::ETCD_POD, pin},
    api::{
        Object,
        etcd::{SnapshotFile, SnapshotNames},
        host::ByoHost,
    },
};

/// In the claim's directory, so that the release removes it.
const OWN_DIRECTORY: &str = "snapshots";
const LIST_TIMEOUT: Duration = Duration::from_secs(20);
/// The newest of each directory.
const MAX_LISTED: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Store {
    namespace: String,
    cluster: String,
    host: String,
    /// Empty for the agent's own.
    directory: String,
}

impl Store {
    pub fn of(host: &ByoHost, directory: &str) -> Self {
        let cluster = host.holder().map(|holder| holder.cluster.clone()).unwrap_or_default();
        Self {
            namespace: host.machine_namespace().into(),
            cluster,
            host: host.name().into(),
            directory: directory.into(),
        }
    }

    fn names(&self) -> SnapshotNames {
        SnapshotNames::new(&self.namespace, &self.cluster, &self.host)
    }

    /// A snapshot with a `retention` is a scheduled one. Returns its path.
    pub async fn save(&self, claim_directory: &Path, retention: Option<usize>) -> anyhow::Result<PathBuf> {
        let (names, own) = (self.names(), claim_directory.join(OWN_DIRECTORY));
        let directory = if self.directory.is_empty() { own.clone() } else { PathBuf::from(&self.directory) };
        let context = format!("cannot save a snapshot of etcd in {}", directory.display());
        let save = async move || {
            let manifest = Manifest::read(ETCD_POD.as_ref())?;
            disk::create_private_dir(&own)?;
            // Made by the agent, it could hide that a share is not mounted.
            ensure!(
                directory.is_absolute() && directory.is_dir(),
                "there is no such directory. Create it, or mount it"
            );
            let (name, draft) =
                (names.name(Timestamp::now(), retention.is_some()), pin(&directory.join(names.draft()))?);
            disk::remove_file(&draft)?;
            snapshot::check_room_for_one(&manifest, &directory)?;
            let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&*draft)?;
            let saved = async {
                snapshot::download(&manifest, &mut file).await?;
                file.sync_all()?;
                anyhow::Ok(fs::rename(&*draft, draft.with_file_name(&name))?)
            };
            saved.await.inspect_err(|_| drop(fs::remove_file(&*draft)))?;
            disk::sync_dir(&directory)?;
            for expired in names.expired(&file_names(&directory)?, &name, retention.unwrap_or(usize::MAX)) {
                disk::remove_file(&draft.with_file_name(expired))?;
            }
            Ok(directory.join(name))
        };
        detached(snapshot::TIMEOUT, save).await.context(context)
    }

    /// Those in the agent's own directories, and this cluster's in the chosen one.
    pub async fn list(&self, claim_directory: &Path) -> anyhow::Result<Vec<SnapshotFile>> {
        let (names, chosen) = (self.names(), Some(PathBuf::from(&self.directory)).filter(|it| it.is_absolute()));
        let own = [OWN_DIRECTORY, snapshot::OF_UPGRADES].map(|name| claim_directory.join(name));
        let list = async move || {
            let mut all = Vec::new();
            for directory in own.iter().chain(&chosen) {
                let describe = |name: String| {
                    let (path, is_of_upgrade) = (directory.join(&name), *directory == own[1] && name.ends_with(".db"));
                    let file = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
                    let time =
                        if is_of_upgrade { file.modified().ok()?.try_into().ok()? } else { names.time_of(&name)? };
                    Some(SnapshotFile { name, path: path.to_str()?.into(), time, size_bytes: file.len() })
                };
                let mut files: Vec<_> = file_names(directory)?.into_iter().filter_map(describe).collect();
                files.sort_by_key(|file| std::cmp::Reverse(file.time));
                all.extend(files.into_iter().take(MAX_LISTED));
            }
            Ok(all)
        };
        detached(LIST_TIMEOUT, list).await.context("cannot list the snapshots")
    }
}

fn file_names(directory: &Path) -> std::io::Result<Vec<String>> {
    let paths = disk::list(directory).map_err(disk::at(directory))?;
    Ok(paths.iter().filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect())
}
