//! The kernel's cgroups and modules.

use std::{fs, path::Path};

use crate::{agent::install::commands::ask, api::preflight::MODULES};

const V1_CONTROLLERS: [&str; 7] = ["cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids"];
const V2_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

/// The version, and the controllers that are missing. A hybrid host counts as v1, as it does for the kubelet.
pub fn cgroups(directory: &Path) -> (&'static str, Vec<&'static str>) {
    if let Ok(present) = fs::read_to_string(directory.join("cgroup.controllers")) {
        let is_missing = |wanted: &&str| !present.split_whitespace().any(|controller| controller == *wanted);
        return ("v2", V2_CONTROLLERS.into_iter().filter(is_missing).collect());
    }
    let missing: Vec<_> = V1_CONTROLLERS.into_iter().filter(|it| !directory.join(it).join("tasks").exists()).collect();
    if missing.len() == V1_CONTROLLERS.len() { ("", Vec::new()) } else { ("v1", missing) }
}

/// Only the true root of cgroup v2, which has no `cgroup.type`, may both hold processes and enable controllers.
pub fn cannot_delegate(directory: &Path) -> bool {
    directory.join("cgroup.type").exists() && fs::read(directory.join("cgroup.procs")).is_ok_and(|ids| !ids.is_empty())
}

pub async fn missing_modules() -> Vec<String> {
    let mut missing = Vec::new();
    for module in MODULES.into_iter().filter(|module| !is_in_kernel(module)) {
        if ask("modprobe", &["--dry-run", module]).await.is_err() {
            missing.push(module.to_owned());
        }
    }
    missing
}

/// A kernel that has a module built in may come with no list of modules, so modprobe would not know.
fn is_in_kernel(module: &str) -> bool {
    match module {
        "br_netfilter" => Path::new("/proc/sys/net/bridge/bridge-nf-call-iptables").exists(),
        _ => fs::read_to_string("/proc/filesystems").is_ok_and(|list| list.split_whitespace().any(|it| it == module)),
    }
}
