//! Finds kubeadm's configuration among the files of the bootstrap data.

use crate::agent::host::FileWrite;

/// Where Cluster API puts the configuration of `kubeadm init` and of `kubeadm join`.
const PATHS: [&str; 2] = ["/run/kubeadm/kubeadm.yaml", "/run/kubeadm/kubeadm-join-config.yaml"];

pub(super) fn is_one(file: &FileWrite) -> bool {
    PATHS.iter().any(|path| file.path == **path)
}

/// Cuts the text into its YAML documents and the lines between them, and loses none of it.
pub(super) fn parts(text: &str) -> Vec<String> {
    let is_marker = |line: &str| line.trim_end() == "---";
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    lines.chunk_by(|a, b| !is_marker(a) && !is_marker(b)).map(<[&str]>::concat).collect()
}
