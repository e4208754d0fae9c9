//! The agent's own files: private, replaced atomically, and on disk before the call returns.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The format of every record that goes through [`write_record`].
const RECORD_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

/// Replaces `path` with a file of mode 0600, making missing directories with mode 0700.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    copy_private(path, bytes)
}

/// [`write_private`] for content that need not fit in memory.
pub fn copy_private(path: &Path, mut content: impl Read) -> io::Result<()> {
    let directory = parent(path);
    create_private_dir(directory)?;
    let mut draft = tempfile::Builder::new().prefix(".draft").tempfile_in(directory)?;
    io::copy(&mut content, draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    sync_dir(directory)
}

/// Makes `directory` and its missing parents with mode 0700.
pub fn create_private_dir(directory: &Path) -> io::Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    if directory.file_name().is_some() {
        create_private_dir(parent(directory))?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    sync_dir(parent(directory))
}

/// Makes an empty file, whose presence is the whole record.
pub fn mark(path: &Path) -> io::Result<()> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    sync_dir(parent(path))
}

/// Removes a file or a link, if it is there.
pub fn remove_file(path: &Path) -> io::Result<()> {
    match if_present(fs::remove_file(path))? {
        Some(()) => sync_dir(parent(path)),
        None => Ok(()),
    }
}

/// Removes one of the agent's own directories, so that a crash leaves all of it in place or none.
pub fn discard_dir(directory: &Path) -> io::Result<()> {
    let discarded = directory.with_extension("discarded");
    if_present(fs::remove_dir_all(&discarded))?;
    if if_present(fs::rename(directory, &discarded))?.is_some() {
        sync_dir(parent(directory))?;
        fs::remove_dir_all(&discarded)?;
    }
    Ok(())
}

/// Stores `record` as JSON, with the version of its format.
pub fn write_record(path: &Path, record: &impl Serialize) -> io::Result<()> {
    write_private(path, &serde_json::to_vec(&Versioned { version: RECORD_VERSION, record })?)
}

/// Reads what [`write_record`] stored. An error names the file and never quotes it.
pub fn read_record<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = if_present(fs::read(path)).map_err(at(path))? else { return Ok(None) };
    let invalid = |problem| io::Error::new(ErrorKind::InvalidData, format!("{} {problem}", path.display()));
    let stored: Versioned<serde_json::Value> = serde_json::from_slice(&bytes).map_err(|_| invalid("is damaged"))?;
    if stored.version != RECORD_VERSION {
        return Err(invalid("was written by a newer agent; run that version again"));
    }
    serde_json::from_value(stored.record).map(Some).map_err(|_| invalid("is damaged"))
}

/// The entries of `directory`, sorted; none if it is missing.
pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = if_present(fs::read_dir(directory))?.into_iter().flatten();
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// The room on the file system that has `path`, or would have it.
pub fn free_bytes(path: impl AsRef<Path>) -> Option<u64> {
    let size = path.as_ref().ancestors().find_map(|path| rustix::fs::statvfs(path).ok())?;
    Some(size.f_bavail.saturating_mul(size.f_frsize))
}

/// The size of a file, or of all the files below a directory.
pub fn used_bytes(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => list(path).unwrap_or_default().iter().map(|it| used_bytes(it)).sum(),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    }
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Adds `path` to an error's message.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

pub fn sync_dir(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn private_files_and_their_new_directories_are_private() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/b/key");
        write_private(&path, b"a longer first version").unwrap();
        write_private(&path, b"second").unwrap();
        let mode = |name| fs::metadata(dir.path().join(name)).unwrap().mode() & 0o777;
        assert_eq!([mode("a"), mode("a/b"), mode("a/b/key")], [0o700, 0o700, 0o600]);
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert_eq!(list(parent(&path)).unwrap(), [path]);
    }

    #[test]
    fn damaged_and_newer_records_are_told_from_missing_ones() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("record");
        assert_eq!(read_record::<u8>(&path).unwrap(), None);
        write_record(&path, &7).unwrap();
        assert_eq!(read_record::<u8>(&path).unwrap(), Some(7));
        for (stored, problem) in [("", "damaged"), (r#"{"version":2,"record":"x"}"#, "newer agent")] {
            fs::write(&path, stored).unwrap();
            assert!(read_record::<u8>(&path).unwrap_err().to_string().contains(problem));
        }
    }
}
