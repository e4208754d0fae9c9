//! What a cluster can leave in the running kernel that is not safe to remove, and the record that keeps the host out of
//! the pool until it has rebooted.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::agent::host::{StepFailure, disk, sysctl};

/// Where Cilium and Calico pin their eBPF objects. Programs also hang on links and cgroups, with no pin to show it.
const BPF_DIRECTORIES: [&str; 2] = ["/sys/fs/bpf", "/sys/fs/bpf/tc/globals"];
const BPF_PREFIXES: [&str; 3] = ["cilium", "calico", "cali_"];

/// Counted and not named, since the kernel numbers them anew at each boot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct KernelObjects {
    bpf_pins: usize,
    rbd_devices: usize,
    iscsi_sessions: usize,
    nvme_connections: usize,
}

impl KernelObjects {
    pub fn observe() -> Self {
        let count = |directory: &str, prefixes: &[&str]| {
            let is_counted = |path: &&PathBuf| {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                prefixes.iter().any(|prefix| name.starts_with(prefix))
            };
            disk::list(Path::new(directory)).unwrap_or_default().iter().filter(is_counted).count()
        };
        Self {
            bpf_pins: BPF_DIRECTORIES.iter().map(|directory| count(directory, &BPF_PREFIXES)).sum(),
            rbd_devices: count("/sys/bus/rbd/devices", &[""]),
            iscsi_sessions: count("/sys/class/iscsi_session", &["session"]),
            nvme_connections: count("/sys/class/nvme-fabrics/ctl", &["nvme"]),
        }
    }

    /// The kinds of which there are more now. With no record of the past, only eBPF objects are surely a cluster's.
    pub fn added_since(&self, earlier: Option<&Self>) -> Vec<&'static str> {
        let unrecorded = Self { bpf_pins: 0, ..self.clone() };
        let earlier = earlier.unwrap_or(&unrecorded);
        let kinds = [
            (self.bpf_pins > earlier.bpf_pins, "the eBPF programs of its network plugin"),
            (self.rbd_devices > earlier.rbd_devices, "mapped Ceph RBD devices"),
            (self.iscsi_sessions > earlier.iscsi_sessions, "open iSCSI sessions"),
            (self.nvme_connections > earlier.nvme_connections, "open NVMe-oF connections"),
        ];
        kinds.into_iter().filter_map(|(is_added, kind)| is_added.then_some(kind)).collect()
    }
}

/// Why the host must reboot before another cluster may have it. It outlasts the claim, and lapses with the boot ID.
pub struct RebootRequired {
    path: PathBuf,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot_id: String,
    leftovers: BTreeSet<String>,
}

impl RebootRequired {
    pub fn new(state_dir: &Path) -> Self {
        Self { path: state_dir.join("reboot-required.json") }
    }

    /// Each reads well after "has left". Empty if no reboot is required.
    pub fn leftovers(&self) -> BTreeSet<String> {
        match disk::read_record::<Record>(&self.path) {
            Ok(record) => {
                record.filter(|it| it.boot_id == sysctl::boot_id()).map(|it| it.leftovers).unwrap_or_default()
            }
            // A reboot would not mend the file, so it must not keep the host out of the pool.
            Err(error) => {
                tracing::debug!(%error, "cannot tell whether a reboot is required");
                BTreeSet::new()
            }
        }
    }

    pub(super) fn add(&self, leftover: &str) -> Result<(), StepFailure> {
        let mut leftovers = self.leftovers();
        if leftovers.insert(leftover.to_owned()) {
            tracing::warn!("the cluster has left {leftover}, so this host needs a reboot before its next claim");
        }
        let written = disk::write_record(&self.path, &Record { boot_id: sysctl::boot_id(), leftovers });
        written.map_err(|error| StepFailure::new(format!("writing {}", self.path.display()), error))
    }

    /// Removes a record of an earlier boot.
    pub fn tidy(&self) {
        if self.leftovers().is_empty() {
            // It says nothing any more, whether or not it can be removed.
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_cluster_added_calls_for_a_reboot() {
        let objects = |bpf_pins, iscsi_sessions| KernelObjects { bpf_pins, iscsi_sessions, ..KernelObjects::default() };
        for (now, earlier, expected) in [
            (objects(1, 1), Some(objects(1, 1)), ""),
            (objects(0, 0), Some(objects(1, 1)), ""),
            (objects(1, 2), Some(objects(1, 1)), "open iSCSI sessions"),
            (objects(1, 2), None, "the eBPF programs of its network plugin"),
        ] {
            assert_eq!(now.added_since(earlier.as_ref()).concat(), expected, "{now:?} {earlier:?}");
        }
    }

    #[test]
    fn the_record_lapses_with_the_boot() {
        let dir = tempfile::tempdir().unwrap();
        let required = RebootRequired::new(dir.path());
        ["b", "a", "b"].iter().for_each(|leftover| required.add(leftover).unwrap());
        required.tidy();
        assert_eq!(Vec::from_iter(required.leftovers()), ["a", "b"]);

        disk::write_record(&required.path, &Record { boot_id: "earlier".into(), leftovers: required.leftovers() })
            .unwrap();
        assert!(required.leftovers().is_empty());
        required.tidy();
        assert!(!required.path.exists());
    }
}
