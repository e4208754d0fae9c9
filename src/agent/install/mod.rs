//! The built-in installer: carries out a plan on this host, and takes it back.
//!
//! It decides by what the host has, never by its name. The host's earlier state is on disk before the first change,
//! and no retry replaces that record, so an installation that was cut short anywhere can be repeated or undone.

pub(super) mod binaries;
pub(super) mod commands;
pub mod containerd;
mod images;
mod kernel;
mod kubelet;
mod pre_install;
mod swap;
pub(super) mod systemd;

#[cfg(test)]
mod tests;
pub(super) mod upgrade;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::errno::Errno;

use self::pre_install::PreInstallState;
use super::host::{FileLedger, FileWrite, Owner, Runner, StepFailure, disk};
use crate::artifacts::{self, Plan};

const HEADER: &str = "# Written by byoh-hostagent, and removed when this host is released.\n";

/// One claim's installation.
pub struct Installation<'a> {
    dir: PathBuf,
    /// Not the claim's own ledger, which is undone between bootstrap attempts.
    files: FileLedger,
    runner: &'a Runner,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fetch(#[from] artifacts::Error),
    #[error("{0}{remedy}", remedy = remedy(.0))]
    Step(#[from] StepFailure),
}

/// For a cause that any step can meet. The others name their own.
fn remedy(failure: &StepFailure) -> &'static str {
    let is_full = failure.to_string().contains(&io::Error::from(Errno::ENOSPC).to_string());
    if is_full { ". Free some space on that disk" } else { "" }
}

impl<'a> Installation<'a> {
    pub fn new(claim_directory: &Path, runner: &'a Runner) -> Self {
        let dir = claim_directory.join("installation");
        Self { files: FileLedger::new(&dir), dir, runner }
    }

    /// Safe to repeat, and to drop at any point.
    pub async fn install(&self, plan: &Plan, cache: &Path, on_step: &(dyn Fn(&str) + Sync)) -> Result<(), Error> {
        let step = |name: &str| {
            tracing::info!("{name}");
            on_step(name);
        };
        let recorded = self.earlier()?;
        let is_recorded = recorded.is_some();
        let earlier = match recorded {
            Some(earlier) => earlier,
            None => PreInstallState::observe().await?,
        };

        step("downloading");
        let binaries = artifacts::fetch(plan, &earlier.wanted(), cache).await?;
        if !is_recorded {
            containerd::note_data_directory(self.runner.state_dir(), &earlier.containerd);
            let recorded = disk::write_record(&self.record_path(), &earlier).map_err(disk::at(&self.dir));
            recorded.map_err(|error| StepFailure::new("recording the host's state", error))?;
        }
        step("installing binaries");
        binaries::install(self, &earlier, &binaries).await?;
        binaries::verify(plan, &earlier).await?;
        step("setting up the kernel");
        kernel::set_up(self, &earlier.sysctls).await?;
        step("turning off swap");
        swap::turn_off(self, &earlier.swap).await?;
        step("setting up the kubelet");
        kubelet::set_up(self, &earlier.bin_dir)?;
        step("starting containerd");
        Ok(containerd::start(self, plan, &earlier).await?)
    }

    /// Does nothing where nothing was installed. Safe to repeat.
    pub async fn undo(&self, on_step: &(dyn Fn(&str) + Sync)) -> Result<(), StepFailure> {
        let Some(earlier) = self.earlier()? else { return Ok(()) };
        on_step("undoing the installation");
        systemd::stop(self, kubelet::UNIT).await?;
        if !earlier.containerd.was_running {
            systemd::stop(self, containerd::UNIT).await?;
        }
        self.discard_staged()?;
        self.files.undo(self.runner.state_dir())?;
        swap::restore_fstab()?;
        systemd::reload(self).await?;
        kernel::restore(&earlier.sysctls)?;
        swap::turn_on(self, &earlier.swap).await;
        if earlier.containerd.was_running {
            systemd::restart(self, containerd::UNIT).await?;
        }
        if earlier.kubelet_was_running {
            self.try_to("starting the host's own kubelet", "systemctl start --no-block \"$1\"", &[kubelet::UNIT]).await;
        }
        earlier.remove_new_directories();
        // The record goes before the rest of the claim's directory, so no crash leaves half of it.
        disk::discard_dir(&self.dir).map_err(|error| StepFailure::new("forgetting the installation", error))
    }

    /// Leaves the installation in place, and saves the files that it has replaced.
    pub fn abandon(&self) -> Result<(), StepFailure> {
        self.discard_staged()?;
        self.files.abandon(self.runner.state_dir())
    }

    /// Where the binaries were put, if any were.
    pub fn bin_dir(&self) -> Option<PathBuf> {
        Some(self.earlier().ok()??.bin_dir)
    }

    fn earlier(&self) -> Result<Option<PreInstallState>, StepFailure> {
        disk::read_record(&self.record_path())
            .map_err(|error| StepFailure::new("reading the host's earlier state", error))
    }

    fn record_path(&self) -> PathBuf {
        self.dir.join("earlier.json")
    }

    fn write(&self, path: impl AsRef<Path>, mode: u32, text: &str) -> Result<(), StepFailure> {
        let path = path.as_ref();
        let file = FileWrite { path: path.into(), content: text.into(), mode, owner: Owner::default(), append: false };
        self.files.write(&format!("writing {}", path.display()), &file)
    }

    /// Writes a file that is wholly ours, and says so in it.
    fn write_own(&self, path: impl AsRef<Path>, text: &str) -> Result<(), StepFailure> {
        self.write(path, 0o644, &format!("{HEADER}{text}"))
    }

    /// Gives what we wrote the labels that the host's SELinux policy has for those paths.
    async fn relabel(&self) -> Result<(), StepFailure> {
        const STEP: &str = "restoring SELinux labels";
        if commands::on_path("restorecon").is_none() {
            return Ok(());
        }
        let paths = self.files.paths().map_err(|error| StepFailure::new(STEP, error))?;
        self.run(STEP, "restorecon -i -- \"$@\"", &paths).await
    }
}

/// A file's text, which is empty if there is no such file.
fn read(path: impl AsRef<Path>) -> Result<String, StepFailure> {
    let path = path.as_ref();
    let text = disk::if_present(fs::read_to_string(path));
    Ok(text.map_err(|error| StepFailure::new(format!("reading {}", path.display()), error))?.unwrap_or_default())
}
