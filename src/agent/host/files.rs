//! Puts content, an owner and a mode at a path of the host, without ever exposing more than was asked.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::unistd::{Group, User};
use rustix::fs::XattrFlags;
use serde::{Deserialize, Serialize};

use super::paths::{is_private, pin, resolve};
use super::{disk, mounts};

/// The kernel's own limit.
const MAX_ATTRIBUTE_BYTES: usize = 64 * 1024;

/// Who is to own a file, by name or number. What is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub user: Option<String>,
    pub group: Option<String>,
}

/// All of a file but its content.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Access lists, capabilities and the SELinux label.
    pub extended: BTreeMap<String, Vec<u8>>,
}

impl Owner {
    pub(super) fn ids(&self) -> io::Result<(Option<u32>, Option<u32>)> {
        let id = |kind: &str, name: &str, known: Option<u32>| {
            let missing = format!("this host has no {kind} {name:?}; list it under users, or choose another owner");
            known.or(name.parse().ok()).ok_or(io::Error::other(missing))
        };
        let uid = |name| id("user", name, User::from_name(name)?.map(|user| user.uid.as_raw()));
        let gid = |name| id("group", name, Group::from_name(name)?.map(|group| group.gid.as_raw()));
        Ok((self.user.as_deref().map(uid).transpose()?, self.group.as_deref().map(gid).transpose()?))
    }
}

impl Attributes {
    /// Those of the regular file at `path`, or `None` if nothing is there.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        let Some(pinned) = disk::if_present(pin(path))? else { return Ok(None) };
        let path = &*pinned;
        let Some(metadata) = disk::if_present(fs::symlink_metadata(path))? else { return Ok(None) };
        if !metadata.is_file() {
            return Err(io::Error::other("something other than a regular file is there; move it, or use another path"));
        }
        let mut names = vec![0; MAX_ATTRIBUTE_BYTES];
        // Not every file system has extended attributes.
        let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or(0);
        let mut value = vec![0; MAX_ATTRIBUTE_BYTES];
        let extended = String::from_utf8_lossy(&names[..length])
            .split_terminator('\0')
            .filter_map(|name| {
                let length = rustix::fs::lgetxattr(path, name, &mut value[..]).ok()?;
                Some((name.to_owned(), value[..length].to_vec()))
            })
            .collect();
        Ok(Some(Self { mode: metadata.mode() & 0o7777, uid: metadata.uid(), gid: metadata.gid(), extended }))
    }
}

/// Where [`put`] prepares a file. The name is fixed so that an undo finds what a crash left, and hidden so that the
/// kubelet does not take it for a static pod.
pub(super) fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(".byoh-draft")
}

/// Opens the file at `path` for reading, and not what a symbolic link there leads to.
pub(super) fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(&*pin(path)?)
}

/// Makes a directory with mode 0755, whatever the umask.
pub fn create_directory(path: &Path) -> io::Result<()> {
    let pinned = pin(path)?;
    fs::create_dir(&*pinned)?;
    open(path)?.set_permissions(Permissions::from_mode(0o755))?;
    disk::sync_dir(disk::parent(&pinned))
}

/// Removes a file, a link, or a directory with all in it, if it is there. It follows no link inside.
pub fn remove_all(path: &Path) -> io::Result<()> {
    let remove = |pinned: &Path| match pinned.symlink_metadata()?.is_dir() {
        true => fs::remove_dir_all(pinned),
        false => fs::remove_file(pinned),
    };
    disk::if_present(pin(path).and_then(|pinned| remove(&pinned))).map(drop).map_err(disk::at(path))
}

/// Replaces the file at `path`: atomically, unless it is a mount point, has other names or belongs to the kernel.
pub(super) fn put(path: &Path, content: impl Read, attributes: &Attributes, is_mount_point: bool) -> io::Result<()> {
    let in_place = is_mount_point || path.starts_with("/proc") || path.starts_with("/sys");
    let pinned = pin(path)?;
    let path = &*pinned;
    let existing = disk::if_present(fs::symlink_metadata(path))?;
    // Where others may write, another name could be a hard link that one of them has made to any file.
    let keeps_other_names = is_private(disk::parent(path))?;
    if existing.is_some_and(|file| file.is_file() && (in_place || (file.nlink() > 1 && keeps_other_names))) {
        let file = OpenOptions::new().write(true).truncate(true).custom_flags(O_NOFOLLOW).open(path)?;
        return fill(&file, content, attributes);
    }
    let draft = draft_of(path);
    disk::remove_file(&draft)?;
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600 & attributes.mode).open(&draft)?;
    if let Err(error) = fill(&file, content, attributes).and_then(|()| fs::rename(&draft, path)) {
        // The first error is the one to report, and an undo removes the draft too.
        let _ = fs::remove_file(&draft);
        return Err(error);
    }
    disk::sync_dir(disk::parent(path))
}

/// Atomically replaces what is at `path` with a symbolic link.
pub(super) fn put_link(path: &Path, target: &Path) -> io::Result<()> {
    let pinned = pin(path)?;
    let path = &*pinned;
    let draft = draft_of(path);
    disk::remove_file(&draft)?;
    std::os::unix::fs::symlink(target, &draft)?;
    fs::rename(&draft, path)?;
    disk::sync_dir(disk::parent(path))
}

/// Changes the content of a file, if there is one, and nothing else. No ledger knows of it.
pub fn edit_file(path: &Path, edit: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
    let path = resolve(path)?;
    let Some(attributes) = Attributes::read(&path)? else { return Ok(()) };
    let mut old = Vec::new();
    open(&path)?.read_to_end(&mut old)?;
    match edit(&old) {
        // A crash in an earlier edit may have left its draft.
        new if new == old && !draft_of(&path).exists() => Ok(()),
        new => put(&path, &new[..], &attributes, mounts::holding(&mounts::table()?, &path) == path),
    }
}

/// Narrows access to the empty `file`, writes it, and only then widens access as asked.
fn fill(mut file: &File, mut content: impl Read, wanted: &Attributes) -> io::Result<()> {
    let set_mode = |file: &File, mode| match file.metadata()?.mode() & 0o7777 {
        current if current == mode => Ok(()),
        _ => file.set_permissions(Permissions::from_mode(mode)),
    };
    let current = file.metadata()?;
    set_mode(file, current.mode() & wanted.mode & 0o777)?;
    if (current.uid(), current.gid()) != (wanted.uid, wanted.gid) {
        fchown(file, Some(wanted.uid), Some(wanted.gid))?;
    }
    io::copy(&mut content, &mut file)?;
    set_mode(file, wanted.mode)?;
    for (name, value) in &wanted.extended {
        if let Err(error) = rustix::fs::fsetxattr(file, name, value, XattrFlags::empty()) {
            tracing::warn!(%error, name, "cannot keep a file's extended attribute");
        }
    }
    match file.sync_all() {
        // The kernel's own files have no disk.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        other => other,
    }
}
