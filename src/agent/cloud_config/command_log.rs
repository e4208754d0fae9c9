//! How far `shell.sh` got, read from the files that it leaves.
//!
//! Each fact is an empty file named `<command>.<fact>`, so no crash can leave one half written.

use std::io;
use std::path::{Path, PathBuf};

use crate::agent::host::disk;

/// Set by the agent on a command whose success is kubeadm's.
pub(super) const KUBEADM: &str = "kubeadm";
/// Set beside KUBEADM where it is `kubeadm join`.
pub(super) const JOIN: &str = "join";
/// Set by the agent on a command whose success makes the node of another distribution.
pub(super) const STARTS_NODE: &str = "starts-node";
/// Set by the agent on a command whose failure does not stop the bootstrap. The shell then writes its status as IGNORED.
pub(super) const OPTIONAL: &str = "optional";
pub(super) const IGNORED: &str = "ignored";
/// Set by the agent on a command that may reboot the host. The shell sets SAVED once that command's STATE is whole.
pub(super) const REBOOTS: &str = "reboots";
pub(super) const SAVED: &str = "saved";
/// kubeadm had succeeded by the end of this command.
pub(super) const SUCCEEDED: &str = "succeeded";
const BEGUN: &str = "begun";
pub(super) const DONE: &str = "done";
/// Holds the status with which the last command that was begun has stopped the bootstrap.
pub(super) const FAILED: &str = "failed";
/// The two kinds of file that may hold secrets: a command's text, and the shell's variables after it.
pub(super) const SCRIPT: &str = "sh";
pub(super) const STATE: &str = "state";

#[derive(Debug, Default)]
pub(super) struct CommandLog {
    pub last_begun: Option<usize>,
    last_done: Option<usize>,
    /// Whether the last command that was begun exited with an error. One that a signal ended was merely interrupted.
    pub has_failed: bool,
    pub kubeadm_succeeded_in: Option<usize>,
}

pub(super) fn path(directory: &Path, command: usize, fact: &str) -> PathBuf {
    directory.join(format!("{command}.{fact}"))
}

impl CommandLog {
    pub fn read(directory: &Path) -> io::Result<Self> {
        let status = disk::if_present(std::fs::read_to_string(directory.join(FAILED)))?;
        let has_failed = status.is_some_and(|status| !status.trim().parse::<u8>().is_ok_and(|status| status > 128));
        let mut progress = Self { has_failed, ..Self::default() };
        for entry in std::fs::read_dir(directory).map_err(disk::at(directory))? {
            let name = entry?.file_name();
            let Some((command, fact)) = name.to_str().and_then(|name| name.split_once('.')) else { continue };
            let command = command.parse().ok();
            match fact {
                BEGUN => progress.last_begun = progress.last_begun.max(command),
                DONE => progress.last_done = progress.last_done.max(command),
                SUCCEEDED => {
                    progress.kubeadm_succeeded_in = progress.kubeadm_succeeded_in.into_iter().chain(command).min()
                }
                _ => {}
            }
        }
        Ok(progress)
    }

    /// The first command that is still to run. The one in which kubeadm succeeded is over, however it ended.
    pub fn next(&self) -> usize {
        self.last_done.max(self.kubeadm_succeeded_in).map_or(0, |command| command.saturating_add(1))
    }

    /// The command that was running when the shell was ended from outside.
    pub fn interrupted(&self) -> Option<usize> {
        self.last_begun.filter(|command| *command >= self.next() && !self.has_failed)
    }

    /// Makes way for a shell that starts at `next`: it takes a command that was begun for one that it began itself.
    pub fn rewind(&self, directory: &Path) -> io::Result<()> {
        disk::remove_file(&directory.join(FAILED))?;
        let mut interrupted = self.last_begun.into_iter().flat_map(|last| (self.next()..=last).rev());
        interrupted.try_for_each(|command| disk::remove_file(&path(directory, command, BEGUN)))
    }
}
