//! Adds one line to a file that is someone else's, and takes just that line out again.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Uid, getegid, geteuid, setfsgid, setfsuid};
use serde::{Deserialize, Serialize};

use super::files::{self, Attributes};
use super::{disk, paths};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Whose rights a file is handled with. In a directory that a user controls, root would follow that user's links to
/// anywhere, and on NFS it may have no rights at all.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Actor {
    pub uid: u32,
    pub gid: u32,
}

/// A line, and what undoing it needs to know. Store it before calling [`AddedLine::add`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddedLine {
    path: PathBuf,
    line: String,
    actor: Actor,
    file_existed: bool,
    /// The file's last line had no end.
    ends_last_line: bool,
}

impl Actor {
    pub fn agent() -> Self {
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw() }
    }

    /// The identity for files belongs to a thread, so the work gets one of its own.
    pub fn does<T: Send>(self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let as_actor = || {
            let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
            let _ = (setfsgid(gid), setfsuid(uid));
            // These calls report no failure, only the identity that they found.
            if (setfsgid(gid), setfsuid(uid)) != (gid, uid) {
                return Err(io::Error::other(format!("cannot act as user {uid}")));
            }
            work()
        };
        let outcome =
            std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, as_actor).map(|it| it.join()));
        outcome?.unwrap_or_else(|_| Err(io::Error::other("internal error")))
    }

    /// A missing file is an empty one.
    pub fn reads(self, path: &Path) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.does(|| read(path)).map_err(disk::at(path))?.unwrap_or_default()).into())
    }
}

impl AddedLine {
    pub fn plan(path: &Path, line: &str, actor: Actor) -> io::Result<Self> {
        let content = actor.does(|| read(path)).map_err(disk::at(path))?;
        let ends_last_line = content.as_ref().and_then(|content| content.last()).is_some_and(|last| *last != b'\n');
        Ok(Self { path: path.into(), line: line.into(), actor, file_existed: content.is_some(), ends_last_line })
    }

    /// `mode` is for a new file.
    pub fn add(&self, mode: u32) -> io::Result<()> {
        self.edit(|path, content| {
            self.put(path, &[&content.unwrap_or_default(), self.text().as_bytes()].concat(), mode)
        })
    }

    /// Safe to repeat, and whether or not the line was ever added.
    pub fn remove(&self) -> io::Result<()> {
        self.edit(|path, content| {
            let mut lines: Vec<_> = content.iter().flat_map(|it| it.split_inclusive(|byte| *byte == b'\n')).collect();
            let Some(ours) = lines.iter().rposition(|line| line.trim_ascii() == self.line.as_bytes()) else {
                return disk::remove_file(&files::draft_of(path)).or(Ok(()));
            };
            lines.remove(ours);
            let mut rest = lines.concat();
            if self.ends_last_line && ours == lines.len() {
                rest.pop();
            }
            if rest.is_empty() && !self.file_existed { disk::remove_file(path) } else { self.put(path, &rest, 0o600) }
        })
    }

    fn text(&self) -> String {
        format!("{}{}\n", if self.ends_last_line { "\n" } else { "" }, self.line)
    }

    fn edit(&self, change: impl FnOnce(&Path, Option<Vec<u8>>) -> io::Result<()> + Send) -> io::Result<()> {
        let edit = || change(&paths::resolve(&self.path)?, read(&self.path)?);
        self.actor.does(edit).map_err(disk::at(&self.path))
    }

    fn put(&self, path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
        let Actor { uid, gid } = self.actor;
        let attributes = Attributes::read(path)?.unwrap_or(Attributes { mode, uid, gid, extended: Default::default() });
        files::put(path, content, &attributes, super::mount_points()?.iter().any(|point| point == path))
    }
}

fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    // Opening a pipe would wait for ever.
    let opened = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
    let Some(file) = disk::if_present(opened)? else { return Ok(None) };
    if !file.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_FILE_BYTES) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is no regular file of under 16 MiB; move it away"));
    }
    let mut content = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut content)?;
    Ok(Some(content))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_our_line_goes() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        for (before, added_later, after) in [
            (None, "", None),
            (None, "theirs\n", Some("theirs\n")),
            (Some(""), "", Some("")),
            (Some("old\r\n"), "theirs", Some("old\r\ntheirs")),
            (Some("no end"), "", Some("no end")),
            (Some("no end"), "theirs\n", Some("no end\ntheirs\n")),
        ] {
            disk::remove_file(&path).unwrap();
            before.inspect(|text| fs::write(&path, text).unwrap());
            let line = AddedLine::plan(&path, "ours", Actor::agent()).unwrap();
            line.remove().unwrap();
            assert_eq!(fs::read_to_string(&path).ok().as_deref(), before);

            line.add(0o644).unwrap();
            let with_ours = fs::read_to_string(&path).unwrap();
            assert_eq!(with_ours.lines().last(), Some("ours"));
            fs::write(&path, with_ours + added_later).unwrap();
            for _ in 0..2 {
                line.remove().unwrap();
                assert_eq!(fs::read_to_string(&path).ok().as_deref(), after);
            }
        }
    }
}
