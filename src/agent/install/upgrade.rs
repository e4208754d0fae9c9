//! Replaces an installation's Kubernetes binaries. The new ones are staged beside the old ones first, and the old ones
//! are kept until the staging directory is discarded. The record of the host before the claim stays as it is.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use futures::future::try_join_all;

use super::{Error, Installation, binaries, containerd, kubelet, pre_install::PreInstallState, systemd};
use crate::{
    agent::host::{StepFailure, disk, remove_all},
    artifacts::{self, Component, Plan},
};

/// In the directory of the binaries, where they can be run and renamed.
const STAGING: &str = ".byoh-upgrade";
const UPGRADED: [Component; 4] = [Component::Kubeadm, Component::Kubelet, Component::Kubectl, Component::Crictl];

/// Fills the cache with what a claim would install on this host.
pub async fn download(plan: &Plan, cache: &Path) -> Result<(), Error> {
    let wanted = match PreInstallState::observe().await {
        Ok(host) => host.wanted(),
        // The claim will say what is wrong with the host.
        Err(_) => Component::ALL.into(),
    };
    Ok(artifacts::fetch(plan, &wanted, cache).await.map(drop)?)
}

impl Installation<'_> {
    /// Downloads the plan's binaries, stages them, and checks that they run.
    pub async fn stage(&self, plan: &Plan, cache: &Path) -> Result<(), Error> {
        let staging = self.installed()?.bin_dir.join(STAGING);
        let binaries = artifacts::fetch(plan, &UPGRADED, cache).await?;
        self.discard_staged()?;
        for binary in binaries {
            let path = staging.join(&binary.name);
            let copied = File::open(&binary.path)
                .and_then(|content| disk::copy_private(&path, content))
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)));
            copied.map_err(|error| StepFailure::new(format!("writing {}", path.display()), error))?;
            tokio::task::yield_now().await;
        }
        try_join_all(UPGRADED.map(|component| binaries::check_version(plan, component, &staging))).await?;
        Ok(())
    }

    pub fn staged_kubeadm(&self) -> Result<PathBuf, StepFailure> {
        Ok(self.installed()?.bin_dir.join(STAGING).join("kubeadm"))
    }

    /// Puts the staged binaries in place. Safe to repeat.
    pub async fn switch_to_staged(&self, plan: &Plan) -> Result<(), StepFailure> {
        self.for_each_binary("installing the new binaries", |installed, staged, previous| {
            if !staged.exists() {
                return Ok(());
            }
            if !previous.exists() {
                disk::if_present(fs::hard_link(installed, previous))?;
            }
            fs::rename(staged, installed)
        })?;
        self.relabel().await?;
        containerd::follow_kubeadm(self, plan, &self.installed()?).await
    }

    /// Puts back the binaries that [`Self::switch_to_staged`] has replaced. Safe to repeat.
    pub fn switch_back(&self) -> Result<(), StepFailure> {
        self.for_each_binary("restoring the old binaries", |installed, _, previous| {
            disk::if_present(fs::rename(previous, installed)).map(drop)
        })
    }

    pub fn discard_staged(&self) -> Result<(), StepFailure> {
        // A record that cannot be read is reported by whatever needs it.
        let Some(bin_dir) = self.bin_dir() else { return Ok(()) };
        remove_all(&bin_dir.join(STAGING)).map_err(|error| StepFailure::new("removing the staged binaries", error))
    }

    /// It works on a kubelet that anyone has installed.
    pub async fn restart_kubelet(&self) -> Result<(), StepFailure> {
        systemd::restart(self, kubelet::UNIT).await
    }

    /// `change` gets the paths of the installed, the staged and the previous binary.
    fn for_each_binary(
        &self,
        step: &str,
        change: impl Fn(&Path, &Path, &Path) -> io::Result<()>,
    ) -> Result<(), StepFailure> {
        let bin_dir = self.installed()?.bin_dir;
        let changed = UPGRADED.iter().try_for_each(|component| {
            let (installed, staged) =
                (bin_dir.join(component.as_str()), bin_dir.join(STAGING).join(component.as_str()));
            change(&installed, &staged, &staged.with_extension("previous")).map_err(disk::at(&installed))
        });
        changed.and_then(|()| disk::sync_dir(&bin_dir)).map_err(|error| StepFailure::new(step, error))
    }

    fn installed(&self) -> Result<PreInstallState, StepFailure> {
        let cause = "the built-in installer did not set up this node, so it cannot replace its binaries. Set \
                     upgradeStrategy to Replace";
        self.earlier()?.ok_or_else(|| StepFailure::new("finding the installation", cause))
    }
}
