//! What the settings changed on the host. Each change is on disk before it is made, and only what was not there
//! before is recorded. So undoing one is safe whether or not it was ever made.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::agent::host::{
    Actor, AddedLine, FileLedger, Redactor, Runner, Step, StepFailure, create_directory, disk, mount_points, node, pin,
    remove_all,
};

const UNDO_STEP: &str = "undoing mounts, users and ntp";
const TIMEOUT: Duration = Duration::from_secs(120);

/// Exit code 6 says that there is no such user or group, and 8 that it is in use.
const DELETE_USER: &str = r#"
getent passwd "$1" >/dev/null || exit 0
loginctl terminate-user "$1" 2>/dev/null
userdel "$1" || userdel --force "$1" || (($? == 6))"#;
const DELETE_GROUP: &str = r#"groupdel "$1" || (($? == 6 || $? == 8))"#;
const KEEP_GROUP: &str = r#"getent group "$1" >/dev/null || groupadd --non-unique --gid "$2" "$1""#;
/// A daemon that outlasts the node, such as containerd, may hold files there. Detaching loses no data.
const UNMOUNT: &str = r#"umount --no-canonicalize "$1" || umount --no-canonicalize --lazy "$1""#;
/// A disk that has gone must not keep the host from coming back.
const REMOUNT: &str = r#"mountpoint --quiet "$1" || mount --target "$1" || true"#;
/// A service that no longer starts must not keep the host from coming back.
const SYSTEMCTL: &str = r#"systemctl "$@" || echo "systemctl $* failed; see to it by hand""#;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Change {
    /// Removed only if it is empty.
    #[serde(rename = "folder")]
    Directory(PathBuf),
    /// A file that another program may make.
    File(PathBuf),
    /// A new home, with the mounts that it lay on.
    Home {
        path: PathBuf,
        mounts: Vec<PathBuf>,
    },
    Line(AddedLine),
    /// A line in a user's own file, which that user may have put out of reach since.
    #[serde(rename_all = "camelCase")]
    Key {
        line: AddedLine,
        account_goes: bool,
    },
    /// A [`FileLedger`] in this subdirectory.
    Files(String),
    Group(String),
    /// A group from before that is named like a new user, which `userdel` would take along.
    OldGroup {
        name: String,
        gid: u32,
    },
    User(String),
    Mount(PathBuf),
    /// A new mount, and which of [`node::data_names`] it had already. Whatever else of it the node makes there goes.
    Disk {
        point: PathBuf,
        entries: Vec<PathBuf>,
    },
    /// The arguments for systemctl, once the later changes are undone.
    Systemctl(Vec<String>),
}

pub struct Changes<'a> {
    dir: PathBuf,
    runner: &'a Runner,
}

impl<'a> Changes<'a> {
    pub fn new(dir: &Path, runner: &'a Runner) -> Self {
        Self { dir: dir.join("settings"), runner }
    }

    /// Takes back every change, the last first. Safe to repeat.
    pub async fn undo(&self) -> Result<(), StepFailure> {
        let undo = async {
            let mut changes = self.load()?;
            while let Some(change) = changes.pop() {
                self.take_back(change).await?;
                disk::write_record(&self.path(), &changes)?;
            }
            disk::discard_dir(&self.dir)
        };
        undo.await.map_err(|error| StepFailure::new(UNDO_STEP, error))
    }

    /// A ledger for files that may lie on, or depend on, what has been changed so far. It is undone before that.
    pub fn files(&self) -> io::Result<FileLedger> {
        let name = self.load()?.len().to_string();
        let ledger = FileLedger::new(&self.dir.join(&name));
        self.record(Change::Files(name)).map(|()| ledger)
    }

    pub(super) fn record(&self, change: Change) -> io::Result<()> {
        let mut changes = self.load()?;
        changes.push(change);
        disk::write_record(&self.path(), &changes).map_err(disk::at(&self.dir))
    }

    /// Makes `directory` and its missing parents.
    pub(super) fn make_directory(&self, directory: &Path) -> io::Result<()> {
        let missing: Vec<_> = directory.ancestors().take_while(|directory| !directory.exists()).collect();
        missing.into_iter().rev().try_for_each(|directory| {
            self.record(Change::Directory(directory.into()))?;
            create_directory(directory).map_err(disk::at(directory))
        })
    }

    /// `mode` is for a file that does not exist yet.
    pub(super) fn add_line(&self, path: &str, line: &str, mode: u32) -> io::Result<()> {
        let line = AddedLine::plan(path.as_ref(), line, Actor::agent())?;
        self.record(Change::Line(line.clone()))?;
        line.add(mode)
    }

    /// A failure carries its [`StepFailure`].
    pub(super) async fn run(&self, name: &str, script: &str, arguments: &[impl AsRef<OsStr>]) -> io::Result<()> {
        self.run_hiding(name, script, arguments, "").await
    }

    pub(super) async fn run_hiding(
        &self,
        name: &str,
        script: &str,
        arguments: &[impl AsRef<OsStr>],
        secret: &str,
    ) -> io::Result<()> {
        let arguments = arguments.iter().map(|argument| argument.as_ref().to_owned()).collect();
        let (timeout, redactor) = (Some(TIMEOUT), Redactor::hiding(secret));
        self.runner
            .run(Step { name, script, arguments, timeout, redactor, ..Step::default() })
            .await
            .map_err(io::Error::other)
    }

    async fn take_back(&self, change: Change) -> io::Result<()> {
        match change {
            Change::Directory(path) => {
                // It is gone, or in use by someone else.
                let _ = pin(&path).and_then(|path| fs::remove_dir(&*path));
                Ok(())
            }
            Change::File(path) => disk::remove_file(&path).map_err(disk::at(&path)),
            Change::Home { path, mounts } if mounts_around(&path)? != mounts => {
                tracing::warn!(home = %path.display(), "not removed: something is mounted in it, or over it");
                Ok(())
            }
            Change::Home { path, .. } => remove_all(&path),
            Change::Line(line) => line.remove(),
            Change::Key { line, account_goes } => match line.remove() {
                // Neither leaves a way to log in.
                Err(_) if account_goes => Ok(()),
                Err(error) if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotADirectory) => {
                    Ok(())
                }
                other => other,
            },
            Change::Files(name) => {
                FileLedger::new(&self.dir.join(name)).undo(self.runner.state_dir()).map_err(io::Error::other)
            }
            Change::Group(name) => self.run("groupdel", DELETE_GROUP, &[name]).await,
            Change::OldGroup { name, gid } => self.run("groupadd", KEEP_GROUP, &[name, gid.to_string()]).await,
            Change::User(name) => self.run("userdel", DELETE_USER, &[name]).await,
            Change::Mount(point) if mount_points()?.contains(&point) => self.run("umount", UNMOUNT, &[point]).await,
            Change::Mount(_) => Ok(()),
            Change::Disk { point, entries } => self.remove_node_data(&point, &entries).await,
            Change::Systemctl(arguments) => self.run("systemctl", SYSTEMCTL, &arguments).await,
        }
    }

    /// Otherwise the next cluster's etcd would start as this one's member, and its kubelet with this one's certificate.
    async fn remove_node_data(&self, point: &Path, earlier: &[PathBuf]) -> io::Result<()> {
        let names = node::data_in(self.dir.parent().unwrap_or(&self.dir), point)?;
        let ours: Vec<_> = names.iter().map(|name| point.join(name)).filter(|path| !earlier.contains(path)).collect();
        if ours.is_empty() {
            return Ok(());
        }
        // The reset has unmounted it, but its line is still in fstab.
        self.run("mount", REMOUNT, &[point]).await?;
        let points = mount_points()?;
        if !points.iter().any(|mounted| mounted == point) {
            tracing::warn!(mount = %point.display(), "the node's data stays on this disk, which cannot be mounted");
            return Ok(());
        }
        ours.iter().filter(|path| !points.iter().any(|it| it.starts_with(path))).try_for_each(|path| remove_all(path))
    }

    fn load(&self) -> io::Result<Vec<Change>> {
        Ok(disk::read_record(&self.path())?.unwrap_or_default())
    }

    fn path(&self) -> PathBuf {
        self.dir.join("changes.json")
    }
}

/// The mount points above, at and under `path`, which has no links in it.
pub(super) fn mounts_around(path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut points = mount_points()?;
    points.retain(|point| point.starts_with(path) || path.starts_with(point));
    points.sort();
    points.dedup();
    Ok(points)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_directory_is_stored_as_v0_6_0_stored_it() {
        assert_eq!(serde_json::json!(Change::Directory("/data".into())), serde_json::json!({"folder": "/data"}));
    }
}
