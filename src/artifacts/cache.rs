//! Unpacked binaries, kept for the next claim. An entry is a directory that appears whole, and is checked at each use.

use std::{
    collections::HashSet,
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use parking_lot::Mutex;

use super::{
    Binary, Component, blocking,
    download::has_digest,
    error::{Error, Fault, writing},
    unpack::{Target, Unpacked},
};
use crate::api::names::sha256_hex;

/// Room for two versions of everything.
pub const BOUND: u64 = 1 << 30;
/// Its name carries the format: an entry of another is fetched anew.
const INDEX: &str = "programs.v1.json";
/// Followed by a Kubernetes version, it names a file that lists the entries of that version.
pub const VERSION_PREFIX: &str = "version-";

pub struct Cache {
    directory: PathBuf,
    bound: u64,
    in_use: Mutex<HashSet<PathBuf>>,
}

pub struct Entry(PathBuf);

impl Cache {
    /// Keeps to a directory of its own, since `parent` may hold other things.
    pub fn open(parent: &Path, bound: u64) -> Result<Self, Error> {
        let directory = super::cache_directory(parent);
        let prepare = || {
            fs::create_dir_all(&directory)?;
            let metadata = fs::symlink_metadata(&directory)?;
            // What is in it will run as root, and what is old in it is deleted.
            if !metadata.is_dir() || metadata.uid() != nix::unistd::geteuid().as_raw() {
                return Err(io::Error::other("it is a link, or belongs to another user"));
            }
            fs::set_permissions(&directory, Permissions::from_mode(0o700))
        };
        prepare().map_err(writing(&directory))?;
        Ok(Self { directory, bound, in_use: Mutex::default() })
    }

    pub fn entry(&self, label: &str, identity: &str) -> Entry {
        let path = self.directory.join(format!("{label}-{}", &sha256_hex(identity.as_bytes())[..32]));
        self.in_use.lock().insert(path.clone());
        Entry(path)
    }

    /// Records that the entries of this fetch are those of `version`. It serves only as a hint to the scheduler.
    pub fn note_version(&self, version: &str) {
        if !is_plain(version) {
            return;
        }
        let (path, mut in_use) = (self.directory.join(format!("{VERSION_PREFIX}{version}")), self.in_use.lock());
        let entries: Vec<_> =
            in_use.iter().filter(|it| it.is_dir()).filter_map(|it| it.file_name()?.to_str()).collect();
        if let Err(error) = fs::write(&path, entries.join("\n")) {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
        in_use.insert(path);
    }

    pub async fn keep_within_bound(&self) {
        self.shrink_to(self.bound).await;
    }

    /// Drops all but the finished entries of this fetch, so as not to leave the host's disk full.
    pub async fn make_room(&self) {
        self.shrink_to(0).await;
    }

    async fn shrink_to(&self, bound: u64) {
        let (directory, in_use) = (self.directory.clone(), self.in_use.lock().clone());
        let shrink = move || {
            let mut entries = Vec::new();
            for entry in fs::read_dir(directory)?.flatten() {
                let used = entry.metadata().and_then(|metadata| metadata.modified()).ok();
                entries.push((used, size(&entry.path()), entry.path()));
            }
            entries.sort();
            let mut total: u64 = entries.iter().map(|(_, size, _)| size).sum();
            for (_, size, path) in entries {
                if total > bound && !in_use.contains(&path) {
                    match remove(&path) {
                        Ok(()) => total -= size,
                        Err(error) => tracing::warn!("cannot delete {}: {error}", path.display()),
                    }
                }
            }
            Ok(())
        };
        if let Err(error) = blocking(shrink).await {
            tracing::warn!("cannot shrink the cache {}: {error}", self.directory.display());
        }
    }
}

/// Those that [`Cache::note_version`] has recorded, and of which no entry has been dropped.
pub fn versions(directory: &Path) -> Vec<String> {
    let whole = |file: fs::DirEntry| {
        let version = file.file_name().to_str()?.strip_prefix(VERSION_PREFIX).filter(|it| is_plain(it))?.to_owned();
        let entries = fs::read_to_string(file.path()).ok().filter(|entries| !entries.is_empty())?;
        entries.lines().all(|entry| directory.join(entry).is_dir()).then_some(version)
    };
    let mut versions: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().filter_map(whole).collect();
    versions.sort();
    versions
}

fn is_plain(version: &str) -> bool {
    version.len() <= 64 && version.chars().all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c))
}

fn size(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => {
            fs::read_dir(path).into_iter().flatten().flatten().map(|entry| size(&entry.path())).sum()
        }
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

impl Entry {
    /// Where a file that this entry is made from is downloaded to.
    pub fn download(&self, index: usize) -> PathBuf {
        self.0.with_extension(format!("{index}.partial"))
    }

    /// `None` unless the entry is there and intact.
    pub async fn binaries(&self) -> Option<Vec<Binary>> {
        let index: Vec<Unpacked> = serde_json::from_slice(&tokio::fs::read(self.0.join(INDEX)).await.ok()?).ok()?;
        for binary in &index {
            has_digest(&binary.path(&self.0), &binary.sha256).await.then_some(())?;
        }
        File::open(&self.0).and_then(|directory| directory.set_modified(SystemTime::now())).ok();
        Some(self.list(index))
    }

    fn list(&self, index: Vec<Unpacked>) -> Vec<Binary> {
        let binary = |one: Unpacked| Binary { path: one.path(&self.0), component: one.component, name: one.name };
        index.into_iter().map(binary).collect()
    }

    /// Makes the entry from verified downloads, which it uses up. They must hold each of `components`.
    pub async fn fill(
        &self,
        address: &str,
        downloads: Vec<PathBuf>,
        unpack: impl Fn(File, &mut Target) -> io::Result<()> + Send + 'static,
        components: Vec<Component>,
    ) -> Result<Vec<Binary>, Error> {
        let entry = self.0.clone();
        let fill = move || {
            let directory = tempfile::tempdir_in(entry.parent().unwrap_or(&entry))?;
            let mut target = Target::new(directory.path());
            for download in downloads {
                let file = File::open(&download)?;
                fs::remove_file(download)?;
                unpack(file, &mut target)?;
            }
            let index = target.finish(&components)?;
            fs::write(directory.path().join(INDEX), serde_json::to_vec(&index)?)?;
            remove(&entry)?;
            fs::rename(directory.path(), entry)?;
            Ok(index)
        };
        blocking(fill).await.map(|index| self.list(index)).map_err(|error| {
            let is_ours = error.raw_os_error().is_some() || error.kind() == ErrorKind::StorageFull;
            let fault = if is_ours { error.into() } else { Fault::Unexpected(error.to_string()) };
            fault.during(format!("unpack {address} into {}", self.0.display()))
        })
    }
}
