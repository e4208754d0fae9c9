//! The cgroups that real hosts run in, on cgroup v1 or v2. They outlive processes, so they are recorded and removed.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow};

use crate::{namespaces, paths};

const ROOT: &str = "/sys/fs/cgroup";
/// The file in a lab's state that lists its cgroups.
const RECORD: &str = "cgroups";
/// The one that lists the controllers which it has enabled in the machine's root cgroup, on v2.
const ENABLED: &str = "enabled-controllers";
/// Those that the kubelet uses, if the kernel has them.
const CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "hugetlb", "io", "memory", "pids"];

/// Makes a cgroup in every hierarchy, and returns their directories.
pub(crate) fn create() -> Result<Vec<PathBuf>> {
    static LAB: OnceLock<Result<Vec<PathBuf>>> = OnceLock::new();
    let parents = LAB.get_or_init(create_for_lab).as_ref().map_err(|error| {
        anyhow!(
            "real hosts need to make cgroups ({error:#}); run the lab on the machine itself or in a virtual machine"
        )
    })?;
    let name = paths::unique("host");
    parents.iter().map(|parent| create_child(parent, name.as_ref())).collect()
}

fn create_for_lab() -> Result<Vec<PathBuf>> {
    let name = namespaces::directory().file_name().context("the lab's directory has no name")?;
    let mut record = fs::File::create(namespaces::state().join(RECORD))?;
    if is_v2() {
        fs::write(namespaces::state().join(ENABLED), controllers_to_enable(ROOT.as_ref())?.join(" "))?;
    }
    let mut created = Vec::new();
    for parent in parents()? {
        writeln!(record, "{}", parent.join(name).display())?;
        created.push(create_child(&parent, name.as_ref())?);
    }
    Ok(created)
}

fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn parents() -> Result<Vec<PathBuf>> {
    // On v2 only the root may both hold processes and pass controllers on, so our own cgroup will not do.
    if is_v2() {
        return Ok(vec![ROOT.into()]);
    }
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let hierarchies = own.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount = Path::new(ROOT).join(match controllers {
            "" => "unified",
            named => named.trim_start_matches("name="),
        });
        // A container may see its own cgroup as the mount's root.
        [mount.join(path.trim_start_matches('/')), mount].into_iter().find(|directory| directory.exists())
    });
    Ok(hierarchies.collect())
}

fn controllers_to_enable(cgroup: &Path) -> io::Result<Vec<&'static str>> {
    let [offered, enabled] =
        ["cgroup.controllers", "cgroup.subtree_control"].map(|it| fs::read_to_string(cgroup.join(it)));
    let (offered, enabled) = (offered?, enabled?);
    let has = |list: &str, controller: &str| list.split_whitespace().any(|name| name == controller);
    Ok(CONTROLLERS.into_iter().filter(|it| has(&offered, it) && !has(&enabled, it)).collect())
}

fn create_child(parent: &Path, name: &Path) -> Result<PathBuf> {
    let child = parent.join(name);
    let create = || -> io::Result<()> {
        if is_v2() {
            for controller in controllers_to_enable(parent)? {
                fs::write(parent.join("cgroup.subtree_control"), format!("+{controller}"))?;
            }
            return fs::create_dir(&child);
        }
        fs::create_dir(&child)?;
        // A new cpuset takes no process until it has processors and memory.
        for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|file| child.join(file).exists()) {
            fs::write(child.join(file), fs::read(parent.join(file))?)?;
        }
        Ok(())
    };
    create().with_context(|| format!("making {}", child.display()))?;
    Ok(child)
}

/// Removes the cgroups of the lab whose state is in `state`, waiting for their last processes to end.
pub(crate) fn remove_recorded(state: &Path) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    for cgroup in fs::read_to_string(state.join(RECORD)).unwrap_or_default().lines() {
        loop {
            match remove_tree(Path::new(cgroup)) {
                Err(error) if error.kind() == ErrorKind::NotFound && !Path::new(cgroup).exists() => break,
                Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(20)),
                removed => break removed.with_context(|| format!("removing {cgroup}"))?,
            }
        }
    }
    for controller in fs::read_to_string(state.join(ENABLED)).unwrap_or_default().split_whitespace() {
        // The kernel refuses while another lab, or anything else, passes it on.
        let _ = fs::write(Path::new(ROOT).join("cgroup.subtree_control"), format!("-{controller}"));
    }
    Ok(())
}

fn remove_tree(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}
