//! Finds kubeadm's configuration among the files of the bootstrap data.

use std::path::PathBuf;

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

/// The value of `etcd.local.dataDir`, if the file has one.
pub(super) fn etcd_data_dir(file: &FileWrite) -> Option<PathBuf> {
    let documents = parts(&String::from_utf8_lossy(&file.content));
    let mut values = documents.iter().filter_map(|text| serde_saphyr::from_str::<serde_json::Value>(text).ok());
    values.find_map(|value| value["etcd"]["local"]["dataDir"].as_str().map(PathBuf::from))
}
