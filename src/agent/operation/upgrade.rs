//! The steps of an upgrade in place.
//!
//! The new kubeadm runs from where it is staged, so the node keeps its old binaries unless kubeadm succeeds. If the
//! kubelet then fails, it gets its old binary and settings back. etcd is never restored: a person decides that.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use super::{
    api_server,
    cluster::{self, Expectation, MIN_READY},
    etcd::snapshot,
    journal::UpgradeStep,
    kubeadm, kubelet_flags,
};
use crate::{
    agent::{
        host::{
            Runner, StepFailure, disk, edit_file,
            node::{self, KUBELET_FLAGS, STATIC_PODS},
        },
        install::{
            self, Installation,
            commands::{ask, version_in},
        },
    },
    api::{operation::UpgradeNode, version::check_upgrade},
    artifacts::Plan,
};

/// What kubeadm or we rewrite, and the old kubelet needs.
const KUBELET_FILES: [&str; 2] = [KUBELET_FLAGS, "/var/lib/kubelet/config.yaml"];
const PLAN: &str = "plan.json";

pub struct NodeUpgrade<'a> {
    claim_directory: &'a Path,
    /// Has the plan and copies of the node's files, while an upgrade runs.
    dir: PathBuf,
    runner: &'a Runner,
    installation: Installation<'a>,
    on_step: &'a (dyn Fn(&str) + Sync),
}

pub enum Outcome {
    Continue(UpgradeStep),
    Ended(Result<(), String>),
}

impl<'a> NodeUpgrade<'a> {
    pub fn new(claim_directory: &'a Path, runner: &'a Runner, on_step: &'a (dyn Fn(&str) + Sync)) -> Self {
        let (dir, installation) = (claim_directory.join("upgrade"), Installation::new(claim_directory, runner));
        Self { claim_directory, dir, runner, installation, on_step }
    }

    /// Stages the binaries, pulls the images, and checks that there is room for etcd's copies.
    pub async fn prepare(&self, plan: &Plan, cache: &Path) -> Result<(), install::Error> {
        (self.on_step)("downloading");
        self.installation.stage(plan, cache).await?;
        (self.on_step)("pulling images");
        kubeadm::pull_images(self.runner, &self.installation.staged_kubeadm()?, &plan.kubernetes_version, &self.dir)
            .await?;
        Ok(snapshot::check_room(self.claim_directory)?)
    }

    /// Gets all that the steps need onto the disk, and returns the first of them.
    pub async fn begin(
        &self,
        parameters: &UpgradeNode,
        plan: Option<&Plan>,
        cache: &Path,
    ) -> Result<UpgradeStep, install::Error> {
        let refuse = |cause: String| StepFailure::new("checking the node", cause);
        let flags = fs::read_to_string(KUBELET_FLAGS).map_err(|error| refuse(format!("{KUBELET_FLAGS}: {error}")))?;
        kubelet_flags::edit(&flags, parameters).map_err(refuse)?;
        self.clean_up();
        if let Some(plan) = plan {
            let installed = ask("kubelet", &["--version"]).await?;
            check_upgrade(version_in(&installed).unwrap_or_default(), &plan.kubernetes_version).map_err(refuse)?;
            kubeadm::check_patches(parameters).map_err(refuse)?;
            self.prepare(plan, cache).await?;
        }
        let save = || {
            plan.iter().try_for_each(|plan| disk::write_record(&self.dir.join(PLAN), plan))?;
            let mut files = KUBELET_FILES.map(PathBuf::from).into_iter().chain(kubeadm::manifests());
            files.try_for_each(|path| {
                disk::copy_private(&self.copy_of(&path), fs::File::open(&path).map_err(disk::at(&path))?)
            })
        };
        save().map_err(|error| StepFailure::new("saving the node's files", error))?;
        Ok(if plan.is_some() { UpgradeStep::SnapshotEtcd } else { UpgradeStep::RestartKubelet })
    }

    pub async fn run(&self, step: &UpgradeStep, parameters: &UpgradeNode) -> Outcome {
        let version = Some(parameters.kubernetes_version.as_str()).filter(|version| !version.is_empty());
        let next = match step {
            UpgradeStep::SnapshotEtcd => {
                let saved =
                    snapshot::before_upgrade(self.claim_directory, &parameters.kubernetes_version, self.on_step).await;
                saved.map(|()| Some(UpgradeStep::Kubeadm { has_started: false }))
            }
            UpgradeStep::Kubeadm { has_started } => {
                self.run_kubeadm(parameters, *has_started).await.map(|()| Some(UpgradeStep::RestartKubelet))
            }
            UpgradeStep::RestartKubelet => {
                self.restart_kubelet(parameters).await.map(|restarted_at| Some(UpgradeStep::Verify { restarted_at }))
            }
            UpgradeStep::Verify { restarted_at } => {
                (self.on_step)("waiting for the node to be healthy");
                let expected = Expectation { kubelet_version: version, heartbeat_since: Some(*restarted_at) };
                cluster::wait_until_healthy(&expected, MIN_READY).await.map(|()| None)
            }
            UpgradeStep::RollBack { cause } => {
                return Outcome::Ended(Err(match self.roll_back(version.is_some()).await {
                    Ok(()) => format!("{}\nThe kubelet has its old binary and flags", cause.trim_end()),
                    Err(failure) => format!("{}\nThe rollback is incomplete, since {failure}", cause.trim_end()),
                }));
            }
        };
        match next {
            Ok(Some(step)) => Outcome::Continue(step),
            Ok(None) => Outcome::Ended(Ok(())),
            Err(failure) => Outcome::Continue(UpgradeStep::RollBack { cause: failure.to_string() }),
        }
    }

    /// Removes all but etcd's snapshots. What stays is removed by the next upgrade or by the release.
    pub fn clean_up(&self) {
        let discarded =
            disk::discard_dir(&self.dir).map_err(|error| StepFailure::new("removing the upgrade's files", error));
        if let Err(failure) = discarded.and(self.installation.discard_staged()) {
            tracing::warn!("{failure}");
        }
    }

    async fn run_kubeadm(&self, parameters: &UpgradeNode, was_interrupted: bool) -> Result<(), StepFailure> {
        if was_interrupted {
            (self.on_step)("waiting for the control plane, after an interrupted kubeadm");
            self.restore_manifests(|manifest| !manifest.exists())?;
            if let Err(failure) = cluster::wait_until_healthy(&Expectation::default(), MIN_READY).await {
                // kubeadm would have done this. An older etcd may be unable to read the newer one's data.
                self.restore_manifests(|manifest| !manifest.ends_with("etcd.yaml"))?;
                return Err(failure);
            }
        }
        (self.on_step)("kubeadm upgrade node");
        // Each run copies etcd again. The copies of a failed run stay until the next, for a person to use.
        node::prune_backups(self.claim_directory)?;
        let staged = self.installation.staged_kubeadm()?;
        tokio::select! {
            result = kubeadm::upgrade_node(self.runner, &staged, parameters) => result?,
            never = api_server::restart_with_etcd() => match never {},
        }
        node::prune_backups(self.claim_directory)
    }

    /// Returns when it was restarted.
    async fn restart_kubelet(&self, parameters: &UpgradeNode) -> Result<Timestamp, StepFailure> {
        (self.on_step)("restarting the kubelet");
        let plan =
            disk::read_record(&self.dir.join(PLAN)).map_err(|error| StepFailure::new("reading the plan", error))?;
        if let Some(plan) = plan {
            self.installation.switch_to_staged(&plan).await?;
        }
        let edit = || {
            let flags =
                kubelet_flags::edit(&fs::read_to_string(KUBELET_FLAGS)?, parameters).map_err(io::Error::other)?;
            edit_file(KUBELET_FLAGS.as_ref(), |_| flags.into())
        };
        edit().map_err(|error| StepFailure::new(format!("editing {KUBELET_FLAGS}"), error))?;
        let now = Timestamp::now();
        self.installation.restart_kubelet().await.map(|()| now)
    }

    async fn roll_back(&self, has_staged: bool) -> Result<(), StepFailure> {
        (self.on_step)("rolling back");
        self.restore_manifests(|manifest| !manifest.exists())?;
        if has_staged {
            self.installation.switch_back()?;
        }
        for path in KUBELET_FILES.map(Path::new) {
            let restored = fs::read(self.copy_of(path)).and_then(|old| edit_file(path, |_| old));
            restored.map_err(|error| StepFailure::new(format!("restoring {}", path.display()), error))?;
        }
        self.installation.restart_kubelet().await
    }

    /// kubeadm moves a manifest away before it puts the new one there.
    fn restore_manifests(&self, is_wanted: impl Fn(&Path) -> bool) -> Result<(), StepFailure> {
        let restore = || {
            for copy in disk::list(&self.copy_of(STATIC_PODS.as_ref()))? {
                let manifest = Path::new(STATIC_PODS).join(copy.file_name().unwrap_or_default());
                if is_wanted(&manifest) {
                    disk::copy_private(&manifest, fs::File::open(copy)?)?;
                }
            }
            io::Result::Ok(())
        };
        restore().map_err(|error| StepFailure::new("restoring the static pods' manifests", error))
    }

    fn copy_of(&self, path: &Path) -> PathBuf {
        self.dir.join(path.strip_prefix("/").unwrap_or(path))
    }
}
