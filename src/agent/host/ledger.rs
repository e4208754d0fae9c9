//! Writes files on the host, and remembers on disk how to take each write back.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::files::{self, Attributes, Owner};
use super::mounts::{self, Mount};
use super::{StepFailure, disk};

const UNDO_STEP: &str = "restoring files";
const DIRECTORY_MODE: u32 = 0o755;

/// The earlier state of every path that we changed. One writer at a time.
#[derive(Clone, Debug)]
pub struct FileLedger {
    dir: PathBuf,
}

/// A file to write. A symbolic link at `path` is followed, and stays.
#[derive(Clone, PartialEq, Eq)]
pub struct FileWrite {
    pub path: PathBuf,
    pub content: Vec<u8>,
    pub mode: u32,
    pub owner: Owner,
    pub append: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// In the order of their first change, so a directory comes before what is in it.
    changes: Vec<Change>,
    /// For each append, by step and path, the copy of what it appended to.
    appended_to: BTreeMap<String, Option<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    path: PathBuf,
    mount_point: PathBuf,
    earlier: OriginalFile,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum OriginalFile {
    #[serde(rename = "noFolder")]
    NoDirectory,
    NoFile,
    File {
        copy: String,
        attributes: Attributes,
    },
    Link {
        target: PathBuf,
    },
}

impl FileLedger {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.join("files") }
    }

    /// Writes `file` and makes its missing directories. When `step` is tried again, an append replaces its earlier try.
    pub fn write(&self, step: &str, file: &FileWrite) -> Result<(), StepFailure> {
        self.try_write(step, file).map_err(|error| StepFailure::new(step, error))
    }

    /// Streams `content` to a file of our own. A symbolic link at `path` is replaced, and its target left alone.
    pub fn replace(&self, step: &str, path: &Path, mode: u32, content: impl Read) -> Result<(), StepFailure> {
        let wanted = Attributes { mode, uid: geteuid().as_raw(), gid: getegid().as_raw(), extended: BTreeMap::new() };
        let replaced =
            self.prepare(path).and_then(|(path, is_mounted)| files::put(&path, content, &wanted, is_mounted));
        replaced.map_err(|error| StepFailure::new(step, error))
    }

    /// Makes `path` a symbolic link.
    pub fn link(&self, step: &str, path: &Path, target: &Path) -> Result<(), StepFailure> {
        let linked = self.prepare(path).and_then(|(path, _)| files::put_link(&path, target));
        linked.map_err(|error| StepFailure::new(step, error))
    }

    /// Every file and directory that we changed or made.
    pub fn paths(&self) -> io::Result<Vec<PathBuf>> {
        Ok(self.load()?.changes.into_iter().map(|change| change.path).collect())
    }

    /// Puts back what was there before our first write to each path, then forgets it all. Safe to repeat.
    pub fn undo(&self) -> Result<(), StepFailure> {
        let failed = |error| StepFailure::new(UNDO_STEP, error);
        let (record, table) = (self.load().map_err(failed)?, mounts::table().map_err(failed)?);
        // One path that cannot be restored is no reason to leave the others.
        let changes = record.changes.iter().rev();
        let results: Vec<_> =
            changes.map(|change| self.restore(change, &table).map_err(disk::at(&change.path))).collect();
        results.into_iter().collect::<io::Result<()>>().and_then(|()| disk::discard_dir(&self.dir)).map_err(failed)
    }

    fn try_write(&self, step: &str, file: &FileWrite) -> io::Result<()> {
        let (uid, gid) = file.owner.ids()?;
        let path = files::resolve(&file.path)?;
        let current = Attributes::read(&path)?;
        let table = mounts::table()?;
        let mut record = self.note(&path, &table)?;
        let append = format!("{step} {}", path.display());
        if file.append && !record.appended_to.contains_key(&append) {
            let name = format!("appended-to-{}", record.appended_to.len());
            let copy = current.as_ref().map(|_| self.keep_copy(&path, name)).transpose()?;
            record.appended_to.insert(append.clone(), copy);
        }
        self.commit(&record, &path)?;

        let start: Box<dyn Read> = match record.appended_to.get(&append) {
            Some(Some(copy)) if file.append => Box::new(self.open_copy(copy)?),
            _ => Box::new(io::empty()),
        };
        let (kept_uid, kept_gid, mut extended) = match current {
            Some(Attributes { uid, gid, extended, .. }) => (uid, gid, extended),
            None => (geteuid().as_raw(), getegid().as_raw(), BTreeMap::new()),
        };
        // An access list or a capability would grant more than the mode that was asked for.
        extended.retain(|name, _| name == "security.selinux");
        let wanted =
            Attributes { mode: file.mode, uid: uid.unwrap_or(kept_uid), gid: gid.unwrap_or(kept_gid), extended };
        files::put(&path, start.chain(&file.content[..]), &wanted, mounts::holding(&table, &path) == path)
    }

    /// Records `path` itself, even if it is a link. Returns where it really is, and whether it is a mount point.
    fn prepare(&self, path: &Path) -> io::Result<(PathBuf, bool)> {
        let path = files::resolve(disk::parent(path))?.join(path.file_name().unwrap_or_default());
        let table = mounts::table()?;
        self.commit(&self.note(&path, &table)?, &path)?;
        let is_mount_point = mounts::holding(&table, &path) == path;
        Ok((path, is_mount_point))
    }

    /// The record, with the present state of `path` and its missing directories unless it has an earlier one.
    fn note(&self, path: &Path, table: &[Mount]) -> io::Result<Record> {
        let mut record = self.load()?;
        for changed in missing_directories(path).into_iter().chain([path]) {
            if record.changes.iter().any(|change| change.path == changed) {
                continue;
            }
            let earlier = if changed != path {
                OriginalFile::NoDirectory
            } else if let Ok(target) = fs::read_link(path) {
                OriginalFile::Link { target }
            } else if let Some(attributes) = Attributes::read(path)? {
                OriginalFile::File {
                    copy: self.keep_copy(path, format!("earlier-{}", record.changes.len()))?,
                    attributes,
                }
            } else {
                OriginalFile::NoFile
            };
            let mount_point = mounts::holding(table, changed).to_owned();
            record.changes.push(Change { path: changed.to_owned(), mount_point, earlier });
        }
        Ok(record)
    }

    /// Stores the record, and only then makes the missing directories of `path`.
    fn commit(&self, record: &Record, path: &Path) -> io::Result<()> {
        disk::write_record(&self.record_path(), record).map_err(disk::at(&self.dir))?;
        for directory in missing_directories(path) {
            fs::create_dir(directory).map_err(disk::at(directory))?;
            fs::set_permissions(directory, Permissions::from_mode(DIRECTORY_MODE))?;
            disk::sync_dir(disk::parent(directory))?;
        }
        Ok(())
    }

    fn restore(&self, Change { path, mount_point, earlier }: &Change, table: &[Mount]) -> io::Result<()> {
        let directory = disk::parent(path);
        if mounts::holding(table, path) != mount_point || files::resolve(directory)? != directory {
            tracing::warn!(path = %path.display(), "not restored: a mount or a link now leads this path elsewhere");
            return Ok(());
        }
        let removed = match earlier {
            OriginalFile::File { copy, attributes } => {
                fs::create_dir_all(directory)?;
                return files::put(path, self.open_copy(copy)?, attributes, mount_point == path);
            }
            OriginalFile::Link { target } => {
                return fs::create_dir_all(directory).and_then(|()| files::put_link(path, target));
            }
            OriginalFile::NoFile => disk::remove_file(&files::draft_of(path)).and_then(|()| disk::remove_file(path)),
            OriginalFile::NoDirectory => fs::remove_dir(path).and_then(|()| disk::sync_dir(directory)),
        };
        removed.or_else(|error| match error.kind() {
            // Gone already, or what is there now is someone else's.
            ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
                Ok(())
            }
            _ => Err(error),
        })
    }

    fn keep_copy(&self, path: &Path, name: String) -> io::Result<String> {
        disk::copy_private(&self.dir.join(&name), File::open(path)?).map_err(disk::at(&self.dir))?;
        Ok(name)
    }

    fn open_copy(&self, name: &str) -> io::Result<File> {
        let path = self.dir.join(name);
        File::open(&path).map_err(disk::at(&path))
    }

    fn load(&self) -> io::Result<Record> {
        Ok(disk::read_record(&self.record_path())?.unwrap_or_default())
    }

    fn record_path(&self) -> PathBuf {
        self.dir.join("ledger.json")
    }
}

/// Outermost first.
fn missing_directories(path: &Path) -> Vec<&Path> {
    let mut missing: Vec<_> = path.ancestors().skip(1).take_while(|directory| !directory.exists()).collect();
    missing.reverse();
    missing
}

#[cfg(test)]
mod tests;
