//! Stops pods by their cgroups, which works with any container runtime, a dead one too, and needs no crictl.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use tokio::time::{Instant, sleep};

use super::KUBELET_DIR;
use crate::agent::host::{StepFailure, disk, processes};

const POD_LOGS: &str = "/var/log/pods";
/// After each signal. A drain has given pods their own grace period, unless the whole cluster is being deleted.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The UIDs of this kubelet's pods. A cluster nested in containers, such as kind, has others.
pub(super) fn known() -> BTreeSet<String> {
    // The logs, named <namespace>_<pod>_<uid>, outlast a reset that was interrupted.
    let directories = [Path::new(KUBELET_DIR).join("pods"), POD_LOGS.into()];
    let paths = directories.iter().flat_map(|directory| disk::list(directory).unwrap_or_default());
    paths.filter_map(|path| Some(path.file_name()?.to_str()?.rsplit('_').next()?.to_owned())).collect()
}

/// A static pod's UID is a hash, and any other's a UUID.
pub(super) fn is_static(uid: &str) -> bool {
    !uid.contains('-')
}

/// Ends the processes of one static pod, and returns whether it had any. A running kubelet starts it again.
pub async fn stop_static_pod(namespace: &str, name: &str) -> Result<bool, StepFailure> {
    let failed = |cause: String| StepFailure::new(format!("stopping pod {namespace}/{name}"), cause);
    let logs = disk::list(POD_LOGS.as_ref()).map_err(|error| failed(error.to_string()))?;
    let uids: Vec<_> = logs.iter().filter_map(|path| static_uid(path, namespace, name)).collect();
    // What the kubelet starts meanwhile is left alone.
    let before = running(&uids);
    end(|| running(&uids).into_iter().filter(|process| before.contains(process)).collect()).await?;
    Ok(!before.is_empty())
}

/// The UID in the name of a directory of logs, if they are this static pod's.
fn static_uid(logs: &Path, namespace: &str, name: &str) -> Option<String> {
    let uid = logs.file_name()?.to_str()?.strip_prefix(&format!("{namespace}_{name}_"))?;
    is_static(uid).then(|| uid.to_owned())
}

pub(super) async fn stop(uids: &[String]) -> Result<(), StepFailure> {
    end(|| running(uids)).await
}

async fn end(find_running: impl Fn() -> Vec<(Pid, String)>) -> Result<(), StepFailure> {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let deadline = Instant::now() + TIMEOUT;
        let mut signalled = BTreeSet::new();
        while Instant::now() < deadline {
            let running = find_running();
            if running.is_empty() {
                return Ok(());
            }
            for (pid, _) in running.into_iter().filter(|(pid, _)| signalled.insert(*pid)) {
                // It may have ended by itself meanwhile.
                let _ = kill(pid, signal);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
    find_running().first().map_or(Ok(()), |(pid, uid)| {
        let remedy = "it is probably waiting for a volume's server: bring that back, or reboot the host";
        Err(StepFailure::new("stopping pods", format!("process {pid} of pod {uid} does not end; {remedy}")))
    })
}

fn running(uids: &[String]) -> Vec<(Pid, String)> {
    let in_pod = |pid: i32| {
        let uid = pod_of(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?)?;
        (uids.contains(&uid) && processes::is_running(pid)).then_some((Pid::from_raw(pid), uid))
    };
    processes::all().filter(|&pid| pid != getpid().as_raw()).filter_map(in_pod).collect()
}

/// The innermost pod in the text of `/proc/<pid>/cgroup`, under either cgroup driver.
fn pod_of(cgroups: &str) -> Option<String> {
    let path = cgroups.lines().find(|line| line.contains("kubepods"))?;
    path.rsplit('/').find_map(|name| match name.strip_suffix(".slice") {
        Some(slice) => Some(slice.rsplit_once("-pod")?.1.replace('_', "-")),
        None => name.strip_prefix("pod").map(str::to_owned),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_pod_is_taken_for_a_static_pod() {
        for (logs, uid) in [
            ("/logs/kube-system_kube-apiserver-a_1a2b", Some("1a2b")),
            ("/logs/kube-system_kube-apiserver-a_1a-2b", None),
            ("/logs/kube-system_kube-apiserver-ab_1a2b", None),
            ("/logs/tenant_kube-apiserver-a_1a2b", None),
        ] {
            assert_eq!(static_uid(logs.as_ref(), "kube-system", "kube-apiserver-a").as_deref(), uid, "{logs}");
        }
    }

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        for (cgroups, uid) in [
            (
                "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1a_2b.slice/cri-9.scope\n",
                Some("1a-2b"),
            ),
            ("5:rdma:/\n4:memory:/kubepods/besteffort/pod1a-2b/99\n", Some("1a-2b")),
            ("0::/kubepods/podouter/99/kubepods/pod1a2b/99\n", Some("1a2b")),
            ("0::/system.slice/podman.service\n", None),
            ("0::/kubepods.slice\n", None),
        ] {
            assert_eq!(pod_of(cgroups).as_deref(), uid, "{cgroups}");
        }
    }
}
