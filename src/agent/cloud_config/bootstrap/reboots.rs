//! Commands that reboot the host. Each does so once in a claim, and the bootstrap goes on with the next.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{Bootstrap, unrecorded};
use crate::agent::cloud_config::scripts::{BOOTCMD, RUNCMD, Script};
use crate::agent::cloud_config::{CloudConfig, command_log};
use crate::agent::host::{FileLedger, FileWrite, StepFailure, disk};

/// Holds the ID of the boot in which the shell was last started.
const BOOT_ID: &str = "boot-id";
/// A command has rebooted the host before kubeadm succeeded, and the attempt has yet to go on.
const PAUSED: &str = "paused";
/// Has a link to each written file that a reboot removes. The shell puts a copy beside it.
pub(super) const VOLATILE: &str = "volatile";
const VOLATILE_DIRECTORIES: [&str; 4] = ["/run", "/var/run", "/tmp", "/dev/shm"];

/// Outlasts each attempt. A command is known by its list and its place there.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Reboots {
    /// These have rebooted the host, and later attempts leave them out.
    rebooted: BTreeSet<(String, usize)>,
    /// These may have rebooted the host, or else a power cut has. Twice is taken as proof.
    suspected: BTreeSet<(String, usize)>,
}

impl Bootstrap {
    /// Call it when the agent starts. If a command has rebooted the host, this records that command as done.
    pub fn notice_reboot(&self) -> io::Result<()> {
        let last_boot = disk::if_present(fs::read_to_string(self.dir.join(BOOT_ID)))?;
        if last_boot.is_none_or(|id| id == self.boot_id) || self.is_finished() {
            return Ok(());
        }
        self.suspect_delayed_reboot()?;
        if let Some((list, progress)) = self.running_list()?
            && let Some(command) = progress.interrupted()
            && !self.has_fact(list, command, command_log::KUBEADM)
        {
            let fact = |fact| command_log::path(&self.dir.join(list), command, fact);
            let (mut reboots, key) = (self.reboots()?, (list.to_owned(), command));
            let is_its_own = fact(command_log::REBOOTS).exists();
            if is_its_own { &mut reboots.rebooted } else { &mut reboots.suspected }.insert(key);
            disk::write_record(&self.reboots_path(), &reboots)?;
            if is_its_own {
                tracing::info!("a bootstrap command has rebooted the host; going on with the next");
                if !fact(command_log::SAVED).exists() {
                    disk::remove_file(&fact(command_log::STATE))?;
                }
                disk::mark(&self.dir.join(PAUSED))?;
                disk::mark(&fact(command_log::DONE))?;
            } else {
                // The boot is noted first, or a crash here would make one reboot count as two.
                self.note_boot()?;
                disk::mark(&fact(command_log::REBOOTS))?;
            }
        }
        self.note_boot()
    }

    /// A command such as `(sleep 30; reboot) &` has long ended when the host goes down. As the whole attempt is then
    /// made again, it would reboot the host for ever.
    fn suspect_delayed_reboot(&self) -> io::Result<()> {
        let Some(interrupted) = self.progress(RUNCMD)?.interrupted().filter(|_| !self.kubeadm_succeeded()) else {
            return Ok(());
        };
        let calls_reboot = |command: &usize| self.has_fact(RUNCMD, *command, command_log::REBOOTS);
        let Some(command) = (0..=interrupted).rfind(calls_reboot).filter(|command| *command != interrupted) else {
            return Ok(());
        };
        let (mut reboots, key) = (self.reboots()?, (RUNCMD.to_owned(), command));
        if !reboots.suspected.insert(key.clone()) {
            reboots.rebooted.insert(key);
        }
        disk::write_record(&self.reboots_path(), &reboots)
    }

    /// Whether the attempt was cut short by its own reboot, and so goes on with no reset.
    pub fn is_paused(&self) -> bool {
        self.dir.join(PAUSED).exists()
    }

    /// Ends the pause. Returns the command of `runcmd` with which to go on, unless all is to run again.
    pub(super) fn unpause(&self) -> io::Result<Option<usize>> {
        if !self.is_paused() {
            return Ok(None);
        }
        disk::remove_file(&self.dir.join(PAUSED))?;
        Ok(self.running_list()?.filter(|(list, _)| *list == RUNCMD).map(|(_, progress)| progress.next()))
    }

    pub(super) fn note_boot(&self) -> io::Result<()> {
        disk::write_private(&self.dir.join(BOOT_ID), self.boot_id.as_bytes())
    }

    /// Applies what earlier attempts have shown.
    pub(super) fn recall_reboots(&self, [bootcmd, runcmd]: &mut [Vec<Script>; 2]) -> io::Result<()> {
        let reboots = self.reboots()?;
        for (list, scripts) in [(BOOTCMD, bootcmd), (RUNCMD, runcmd)] {
            for (index, script) in scripts.iter_mut().enumerate() {
                let key = (list.to_owned(), index);
                script.reboots |= reboots.suspected.contains(&key);
                if reboots.rebooted.contains(&key) {
                    (script.text, script.reboots) = ("true".into(), false);
                }
            }
        }
        Ok(())
    }

    /// Writes the data's files again that the reboot has removed, as they were just before it.
    pub(super) fn restore_volatile_files(&self, config: &CloudConfig, ledger: &FileLedger) -> Result<(), StepFailure> {
        for (index, file) in config.files.iter().filter(|(_, file)| !file.path.exists()) {
            let copy = fs::read(self.dir.join(VOLATILE).join(index.to_string()));
            if let Some(content) = disk::if_present(copy).map_err(unrecorded)? {
                let step = format!("restoring {}", file.path.display());
                ledger.write(&step, &FileWrite { content, append: false, ..file.clone() })?;
            }
        }
        Ok(())
    }

    fn reboots(&self) -> io::Result<Reboots> {
        Ok(disk::read_record(&self.reboots_path())?.unwrap_or_default())
    }

    fn reboots_path(&self) -> PathBuf {
        self.dir.with_file_name("reboots.json")
    }
}

pub(super) fn link_volatile_files(dir: &Path, config: &CloudConfig) -> io::Result<()> {
    let directory = dir.join(VOLATILE);
    disk::create_private_dir(&directory)?;
    let is_volatile = |path: &Path| VOLATILE_DIRECTORIES.iter().any(|directory| path.starts_with(directory));
    let mut volatile = config.files.iter().filter(|(_, file)| is_volatile(&file.path));
    volatile.try_for_each(|(index, file)| symlink(&file.path, directory.join(format!("{index}.link"))))
}
