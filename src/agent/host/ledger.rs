//! Writes files on the host, and remembers on disk how to take each write back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::files::{self, Attributes, Owner};
use super::mounts::{self, Mount};
use super::{StepFailure, disk, paths};

const UNDO_STEP: &str = "restoring files";
/// In the state directory: the earlier content of files that could not be put back, each under its path and a time.
pub const UNRESTORED: &str = "unrestored";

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

    /// Puts back what was there before our first write to each path, then forgets it all. Safe to repeat. A file whose
    /// path now leads elsewhere is saved in `state_dir` instead.
    pub fn undo(&self, state_dir: &Path) -> Result<(), StepFailure> {
        let table = mounts::table().map_err(|error| StepFailure::new(UNDO_STEP, error))?;
        self.settle(|change| match change.leads_elsewhere(&table)? {
            true => self.save_original(change, state_dir),
            false => self.restore(change),
        })
    }

    /// Leaves our files in place and forgets them. What they replaced is saved in `state_dir`.
    pub fn abandon(&self, state_dir: &Path) -> Result<(), StepFailure> {
        self.settle(|change| self.save_original(change, state_dir))
    }

    fn settle(&self, settle_one: impl Fn(&Change) -> io::Result<()>) -> Result<(), StepFailure> {
        let failed = |error| StepFailure::new(UNDO_STEP, error);
        let changes = self.load().map_err(failed)?.changes;
        // One path that cannot be restored is no reason to leave the others.
        let results: Vec<_> = changes.iter().rev().map(|it| settle_one(it).map_err(disk::at(&it.path))).collect();
        results.into_iter().collect::<io::Result<()>>().and_then(|()| disk::discard_dir(&self.dir)).map_err(failed)
    }

    fn save_original(&self, Change { path, earlier, .. }: &Change, state_dir: &Path) -> io::Result<()> {
        match earlier {
            OriginalFile::File { copy, .. } => {
                let copy = self.open_copy(copy)?;
                let saved = state_dir.join(UNRESTORED).join(path.strip_prefix("/").unwrap_or(path));
                let saved = saved.with_added_extension(copy.metadata()?.mtime().to_string());
                tracing::warn!("{} is not restored; its earlier content is in {}", path.display(), saved.display());
                return disk::copy_private(&saved, copy);
            }
            OriginalFile::Link { target } => {
                tracing::warn!("{} is not restored; it was a link to {}", path.display(), target.display());
            }
            OriginalFile::NoFile | OriginalFile::NoDirectory => tracing::warn!("{} is not removed", path.display()),
        }
        Ok(())
    }

    fn try_write(&self, step: &str, file: &FileWrite) -> io::Result<()> {
        let (uid, gid) = file.owner.ids()?;
        let path = paths::resolve(&file.path)?;
        let current = Attributes::read(&path)?;
        if let Some(current) = current.as_ref().filter(|_| file.append) {
            refuse_planted_file(&path, current.uid, uid)?;
        }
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
        let path = paths::resolve(disk::parent(path))?.join(path.file_name().unwrap_or_default());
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
        missing_directories(path).into_iter().try_for_each(|it| files::create_directory(it).map_err(disk::at(it)))
    }

    fn restore(&self, Change { path, mount_point, earlier }: &Change) -> io::Result<()> {
        let create_directories = || missing_directories(path).into_iter().try_for_each(files::create_directory);
        let removed = match earlier {
            OriginalFile::File { copy, attributes } => {
                create_directories()?;
                return files::put(path, self.open_copy(copy)?, attributes, mount_point == path);
            }
            OriginalFile::Link { target } => return create_directories().and_then(|()| files::put_link(path, target)),
            OriginalFile::NoFile => paths::pin(path)
                .and_then(|path| disk::remove_file(&files::draft_of(&path)).and_then(|()| disk::remove_file(&path))),
            OriginalFile::NoDirectory => paths::pin(path)
                .and_then(|path| fs::remove_dir(&*path).and_then(|()| disk::sync_dir(disk::parent(&path)))),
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
        disk::copy_private(&self.dir.join(&name), files::open(path)?).map_err(disk::at(&self.dir))?;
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

impl Change {
    /// Whether a mount or a link has come or gone, so that the path no longer means the file that we changed.
    fn leads_elsewhere(&self, table: &[Mount]) -> io::Result<bool> {
        let directory = disk::parent(&self.path);
        match paths::resolve(directory) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(true),
            resolved => Ok(resolved? != directory || mounts::holding(table, &self.path) != self.mount_point),
        }
    }
}

/// As `fs.protected_regular` does. Anyone can put a file in /tmp, and its lines would become part of ours.
fn refuse_planted_file(path: &Path, owner: u32, wanted_owner: Option<u32>) -> io::Result<()> {
    let is_shared = disk::parent(path).metadata()?.mode() & 0o002 != 0;
    if is_shared && !paths::is_trusted(owner) && Some(owner) != wanted_owner {
        return Err(io::Error::other(format!("user {owner} has put a file there; remove it, or use another path")));
    }
    Ok(())
}

/// Outermost first.
fn missing_directories(path: &Path) -> Vec<&Path> {
    let mut missing: Vec<_> = path.ancestors().skip(1).take_while(|directory| !directory.exists()).collect();
    missing.reverse();
    missing
}

#[cfg(test)]
mod tests;
