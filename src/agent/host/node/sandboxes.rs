//! Removes the mounts of pod sandboxes that `kubeadm reset` could not remove, as when their network plugin is gone.

use std::fs;
use std::path::Path;

use nix::mount::{MntFlags, umount2};

use super::{Baseline, cni::Plugins};
use crate::agent::host::mounts;

/// Each keeps a pod's network namespace alive, and with it the pod's link.
const NETWORK_NAMESPACES: &str = "/run/netns/cni-";
const SHARED_MEMORY: &str = "/run/containerd/io.containerd.grpc.v1.cri/sandboxes/";

/// Call it once the pods have ended. These mounts hold no data, so a failure is only logged.
pub(super) fn unmount(baseline: Option<&Baseline>, plugins: &Plugins) {
    let was_there = |point: &Path| baseline.is_some_and(|baseline| baseline.mount_points.iter().any(|it| it == point));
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
