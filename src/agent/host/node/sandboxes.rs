//! Removes what is left of pod sandboxes after `kubeadm reset`, which only warns if their network plugin is gone.

use std::fs;
use std::path::Path;

use nix::mount::{MntFlags, umount2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use super::pods::{POLL_INTERVAL, TIMEOUT};
use super::{PreClaimState, cni::Plugins};
use crate::agent::host::{mounts, processes};

/// Each keeps a pod's network namespace alive, and with it the pod's link.
const NETWORK_NAMESPACES: &str = "/run/netns/cni-";
const SHARED_MEMORY: &str = "/run/containerd/io.containerd.grpc.v1.cri/sandboxes/";

/// Call it once the pods have ended. These mounts hold no data, so a failure is only logged.
pub(super) fn unmount(pre_claim: Option<&PreClaimState>, plugins: &Plugins) {
    let was_there =
        |point: &Path| pre_claim.is_some_and(|pre_claim| pre_claim.mount_points.iter().any(|it| it == point));
    for point in mounts::mount_points().unwrap_or_default().iter().filter(|point| !was_there(point)) {
        let starts_with = |prefix| point.to_string_lossy().starts_with(prefix);
        let is_namespace = starts_with(NETWORK_NAMESPACES) && !plugins.shared;
        if !is_namespace && !starts_with(SHARED_MEMORY) {
            continue;
        }
        let unmounted = umount2(point, MntFlags::MNT_DETACH).map_err(std::io::Error::from);
        if let Err(error) = unmounted.and_then(|()| if is_namespace { fs::remove_file(point) } else { Ok(()) }) {
            tracing::warn!(%error, mount = %point.display(), "cannot remove a pod sandbox's mount");
        }
    }
}

/// containerd 2 loses track of a pod's shim if the sandbox and its containers end at the same moment.
pub(super) async fn end_idle_shims() {
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    // A cluster that is nested in containers, such as kind, has shims of its own.
    let is_ours = |pid: &i32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|command| is_pod_shim(&command))
            && namespace(&pid.to_string()) == namespace("self")
    };
    // One may still be running runc. One that stays busy has a container that someone started by hand.
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let shims: Vec<_> = processes::all().filter(is_ours).collect();
        if shims.is_empty() || Instant::now() > deadline {
            return;
        }
        for pid in shims.into_iter().filter(|pid| !processes::has_running_child(*pid)) {
            // It may have ended by itself meanwhile.
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn is_pod_shim(command_line: &[u8]) -> bool {
    let command_line = String::from_utf8_lossy(command_line);
    let words: Vec<_> = command_line.split('\0').collect();
    let program = words.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    // With a last word such as `delete`, containerd itself is waiting for it.
    let is_action = words.iter().any(|word| ["start", "delete"].contains(word));
    program.starts_with("containerd-shim")
        && words.windows(2).any(|pair| pair == ["-namespace", "k8s.io"])
        && !is_action
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_shims_are_not_the_pods() {
        for (command, expected) in [
            ("/usr/bin/containerd-shim-runc-v2 -namespace k8s.io -id 1a", true),
            ("/usr/bin/containerd-shim-runc-v2 -namespace k8s.io -id 1a delete", false),
            ("/usr/bin/containerd-shim-runc-v2 -namespace moby -id 1a", false),
            ("ctr -namespace k8s.io events", false),
        ] {
            assert_eq!(is_pod_shim(command.replace(' ', "\0").as_bytes()), expected, "{command}");
        }
    }
}
