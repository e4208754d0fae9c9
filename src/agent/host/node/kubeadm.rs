//! Running `kubeadm reset` so that it deletes no one else's data, and removing what it leaves.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::data::{DataDirectory, ETCD_POD};
use super::distribution::KUBEADM;
use super::{KUBELET_DIR, PreClaimState};
use crate::agent::host::{Runner, Step, StepFailure, disk, files, mount_points};

const STEP: &str = "kubeadm reset";
/// `kubeadm upgrade` leaves copies of the manifests here, and of etcd with every Secret in it.
const BACKUPS: &str = "/etc/kubernetes/tmp";

pub(super) async fn reset(runner: &Runner, dir: &Path, directories: &[DataDirectory]) -> Result<(), StepFailure> {
    let mut arguments: Vec<OsString> = vec![dir.join("covered").into()];
    for directory in directories {
        if !directory.foreign_entries().map_err(|error| StepFailure::new(STEP, error))?.is_empty() {
            arguments.push(directory.path.clone().into());
        }
    }
    arguments.push("--".into());
    if !Path::new(ETCD_POD).exists() {
        // That phase empties etcd's default directory even on a host where kubeadm never ran etcd.
        arguments.push("--skip-phases=remove-etcd-member".into());
    }
    arguments.extend(cri_socket_flag().map(OsString::from));
    let timeout = Some(runner.reset_timeout());
    runner.run(Step { name: STEP, script: KUBEADM.reset_script, arguments, timeout, ..Step::default() }).await
}

/// kubeadm refuses to guess between two container runtimes.
pub fn cri_socket_flag() -> Option<String> {
    let read = |name| fs::read_to_string(Path::new(KUBELET_DIR).join(name)).unwrap_or_default();
    let settings = ["kubeadm-flags.env", "instance-config.yaml"].map(read).join("\n");
    cri_socket(&settings).map(|socket| format!("--cri-socket={socket}"))
}

/// Removes the copies that `kubeadm upgrade` has made during the claim whose directory is `dir`.
pub fn prune_backups(dir: &Path) -> Result<(), StepFailure> {
    remove_new_backups(PreClaimState::load(dir)?.as_ref())
        .map_err(|error| StepFailure::new("pruning kubeadm's backups", error))
}

pub(super) fn backups() -> io::Result<BTreeSet<PathBuf>> {
    let is_kubeadms =
        |path: &PathBuf| path.file_name().and_then(|it| it.to_str()).is_some_and(|it| it.starts_with("kubeadm-"));
    Ok(disk::list(Path::new(BACKUPS)).map_err(disk::at(Path::new(BACKUPS)))?.into_iter().filter(is_kubeadms).collect())
}

pub(super) fn remove_new_backups(pre_claim: Option<&PreClaimState>) -> io::Result<()> {
    let (mut backups, mount_points) = (backups()?, mount_points()?);
    backups.retain(|path| !pre_claim.is_some_and(|pre_claim| pre_claim.kubeadm_backups.contains(path)));
    backups.retain(|path| !mount_points.iter().any(|point| point.starts_with(path)));
    backups.iter().try_for_each(|path| files::remove_all(path))
}

/// The container runtime's socket, from the kubelet's flags or, since Kubernetes 1.34, its instance configuration.
fn cri_socket(kubelet_settings: &str) -> Option<&str> {
    let keys = ["--container-runtime-endpoint=", "containerRuntimeEndpoint:"];
    let (_, rest) = keys.iter().find_map(|key| kubelet_settings.split_once(key))?;
    rest.trim_start_matches([' ', '"']).split([' ', '"', '\n']).next().filter(|socket| !socket.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_is_the_kubelets() {
        assert_eq!(cri_socket("ARGS=\"--v=2 --container-runtime-endpoint=unix:///a.sock\"\n"), Some("unix:///a.sock"));
        assert_eq!(cri_socket("ARGS=\"\"\ncontainerRuntimeEndpoint: unix:///b.sock\nkind: X"), Some("unix:///b.sock"));
        assert_eq!(cri_socket("containerRuntimeEndpoint: \"\"\n"), None);
    }
}
