//! Following a path of the host as root, without letting another user choose where it leads.
//!
//! The kernel's `fs.protected_symlinks` does not help here: the agent reads each link itself, to record the real path.

use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use nix::unistd::{Uid, setfsuid};
use rustix::fs::{Mode, OFlags};

use super::disk;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// A path through an open directory, so that it stays in that directory whatever is renamed or linked meanwhile.
pub struct Pinned {
    _directory: OwnedFd,
    path: PathBuf,
}

impl Deref for Pinned {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

/// Opens the directory that `path` is in. A link at `path` itself is left for the caller.
pub fn pin(path: &Path) -> io::Result<Pinned> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut directory = rustix::fs::open("/", flags, Mode::empty())?;
    for name in resolve(disk::parent(path))?.iter().skip(1) {
        directory = rustix::fs::openat(&directory, name, flags, Mode::empty())?;
    }
    let name = path.file_name().unwrap_or(".".as_ref());
    let path = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name);
    Ok(Pinned { _directory: directory, path })
}

/// The path that a write to `path` reaches once symbolic links are followed, whether or not it exists. A link that
/// another user controls may lead only to what that user owns.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    follow(PathBuf::from("/"), path, &mut 0)
}

fn follow(mut resolved: PathBuf, path: &Path, links: &mut usize) -> io::Result<PathBuf> {
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(resolved.pop()),
            _ => resolved.push(component),
        }
        let Some(metadata) = resolved.symlink_metadata().ok().filter(fs::Metadata::is_symlink) else { continue };
        *links += 1;
        if *links > MAX_LINKS {
            return Err(nix::Error::ELOOP.into());
        }
        let (link, directory) = (resolved.clone(), disk::parent(&resolved).to_owned());
        let controllers = [metadata.uid(), directory.metadata()?.uid()];
        resolved = follow(directory, &fs::read_link(&link)?, links)?;
        let owner = resolved.ancestors().find_map(|path| path.symlink_metadata().ok()).map(|found| found.uid());
        if let Some(user) = controllers.into_iter().find(|user| !is_trusted(*user) && Some(*user) != owner) {
            let message = format!(
                "user {user} controls the symbolic link {}, which leads out of that user's own files; remove it, or \
                 use another path",
                link.display()
            );
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
    }
    Ok(resolved)
}

/// Root, and the user whose rights this thread has for files: such a user's link leads nowhere that the user cannot go.
pub(super) fn is_trusted(uid: u32) -> bool {
    // An invalid ID changes nothing, and returns the present one.
    uid == 0 || uid == setfsuid(Uid::from_raw(u32::MAX)).as_raw()
}

/// Whether no other user can add, rename or remove anything in this directory.
pub(super) fn is_private(directory: &Path) -> io::Result<bool> {
    directory.metadata().map(|found| is_trusted(found.uid()) && found.mode() & 0o022 == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_path_stays_in_its_directory_when_a_link_takes_its_place() {
        let dir = tempfile::tempdir().unwrap();
        let [ours, moved, elsewhere] = ["ours", "moved", "elsewhere"].map(|name| dir.path().join(name));
        [&ours, &elsewhere].iter().for_each(|directory| fs::create_dir(directory).unwrap());
        let pinned = pin(&ours.join("file")).unwrap();
        fs::rename(&ours, &moved).unwrap();
        std::os::unix::fs::symlink(&elsewhere, &ours).unwrap();
        fs::write(&*pinned, "").unwrap();
        assert_eq!([moved, elsewhere].map(|directory| directory.join("file").exists()), [true, false]);
    }
}
