//! Purge: removes what released claims have left on a free host, and retires its agent.

use std::{path::Path, time::Duration};

use nix::sys::signal::{Signal, raise};

use super::OnStep;
use crate::{
    agent::{
        credentials,
        flags::Flags,
        host::{Runner, StepFailure, Transcript, disk, mount_points, node, remove_all},
        install::{
            commands::{ask, on_path},
            containerd,
        },
        launcher::Launcher,
    },
    artifacts,
};

const POD_LOGS: [&str; 2] = ["/var/log/containers", "/var/log/pods"];
const UNIT: &str = "byoh-hostagent.service";
const TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Docker's images are in another of containerd's namespaces.
const REMOVE_IMAGES: &str = "set -o pipefail
ctr --namespace k8s.io images list --quiet | xargs --no-run-if-empty ctr --namespace k8s.io images remove --sync";

/// The credentials go last, so that a failure can be reported and the purge be asked for again.
pub async fn purge(flags: &Flags, runner: &Runner, on_step: OnStep<'_>) -> Result<String, StepFailure> {
    if node::is_node() {
        return Err(StepFailure::new("the purge", "this host is a node"));
    }
    on_step("removing images");
    let left = remove_images(runner, &flags.state_dir).await?;
    let remove_files = || {
        for entry in
            POD_LOGS.iter().map(|directory| disk::list(directory.as_ref())).collect::<Result<Vec<_>, _>>()?.concat()
        {
            remove_all(&entry)?;
        }
        remove_all(&artifacts::cache_directory(flags.download_path.as_ref()))?;
        Transcript::new(&flags.state_dir).remove()?;
        Launcher::new(&flags.state_dir).remove()?;
        credentials::purge(&flags.state_dir)
    };
    remove_files().map_err(|error| StepFailure::new("removing files", error))?;
    let disabled = ask("systemctl", &["disable", UNIT]).await.err();
    let left =
        left.into_iter().chain(disabled.map(|failure| format!("The agent's service is not disabled: {failure}")));
    Ok(["the host is purged, and its agent stops".to_owned()].into_iter().chain(left).collect::<Vec<_>>().join(". "))
}

/// Returns why images are left, if some may be.
async fn remove_images(runner: &Runner, state_dir: &Path) -> Result<Option<String>, StepFailure> {
    const STEP: &str = "removing images";
    let data = Path::new(containerd::DATA_DIRECTORY);
    let has_mounts = mount_points().unwrap_or_default().iter().any(|point| point.starts_with(data));
    if on_path("ctr").is_some() && ask("ctr", &["version"]).await.is_ok() {
        runner.run_script(STEP, REMOVE_IMAGES, TIMEOUT).await.map(|()| None)
    } else if containerd::has_made_data_directory(state_dir) && on_path("containerd").is_none() && !has_mounts {
        remove_all(data)
            .and_then(|()| containerd::forget_data_directory(state_dir))
            .map_err(|error| StepFailure::new(STEP, error))?;
        Ok(None)
    } else {
        Ok(data.exists().then(|| format!("{} is left, since it may hold more than Kubernetes' images", data.display())))
    }
}

/// Ends this agent, so that its service does not start it again.
pub async fn stop_agent() {
    if let Err(failure) = ask("systemctl", &["stop", "--no-block", UNIT]).await {
        tracing::warn!("{failure}");
    }
    // It may run outside that service. This cannot fail, as the signal exists.
    let _ = raise(Signal::SIGTERM);
}
