//! Puts the binaries where bootstrap commands find them, and checks that they run.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use futures::future::try_join_all;
use nix::{
    sys::statvfs::{FsFlags, statvfs},
    unistd::{AccessFlags, access},
};

use super::{
    Installation,
    commands::{ask, on_path, version_in},
    pre_install::PreInstallState,
};
use crate::{
    agent::host::StepFailure,
    artifacts::{Binary, Component, Plan},
};

/// Those that belong to no package manager come first.
const PREFERRED_DIRECTORIES: [&str; 3] = ["/usr/local/bin", "/opt/bin", "/usr/local/sbin"];

pub fn choose_directory(path: &[PathBuf], is_usable: impl Fn(&Path) -> bool) -> Result<PathBuf, StepFailure> {
    // The name goes into unit files as it is.
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    let preferred = PREFERRED_DIRECTORIES.iter().map(PathBuf::from).filter(|directory| path.contains(directory));
    let mut candidates = preferred.chain(path.iter().cloned());
    candidates.find(|directory| directory.to_str().is_some_and(is_plain) && is_usable(directory)).ok_or_else(|| {
        let cause = "no directory on the agent's PATH is writable and is not noexec; add one that does, with PATH= in \
                     /etc/default/byoh-hostagent";
        StepFailure::new("choosing a directory for binaries", cause)
    })
}

pub fn can_hold_programs(directory: &Path) -> bool {
    let mount = directory.ancestors().find_map(|path| statvfs(path).ok());
    is_writable(directory) && mount.is_some_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
}

/// Whether `path` can be written, or made.
pub fn is_writable(path: &Path) -> bool {
    path.ancestors().find(|path| path.exists()).is_some_and(|existing| access(existing, AccessFlags::W_OK).is_ok())
}

pub async fn install(
    installation: &Installation<'_>,
    earlier: &PreInstallState,
    binaries: &[Binary],
) -> Result<(), StepFailure> {
    for binary in binaries {
        let plugins = earlier.cni_dir.as_ref().filter(|_| binary.component == Component::CniPlugins);
        let path = plugins.unwrap_or(&earlier.bin_dir).join(&binary.name);
        let step = format!("installing {}", path.display());
        let content = File::open(&binary.path).map_err(|error| StepFailure::new(&step, error))?;
        installation.files.replace(&step, &path, 0o755, content)?;
        tokio::task::yield_now().await;
    }
    installation.relabel().await
}

/// Checks that the component's binary in `directory` runs, and has the plan's version.
pub async fn check_version(plan: &Plan, component: Component, directory: &Path) -> Result<(), StepFailure> {
    let question: &[&str] = match component {
        Component::Kubeadm => &["version", "--output=short"],
        Component::Kubectl => &["version", "--client", "--output=yaml"],
        Component::Kubelet | Component::Crictl | Component::Containerd | Component::Runc => &["--version"],
        // Debian's and some official builds do not know their version.
        Component::CniPlugins => return Ok(()),
    };
    let path = directory.join(component.as_str());
    let answer = ask(&path, question).await?;
    let version = version_in(&answer).unwrap_or("no version");
    match plan.version(component).filter(|wanted| *wanted != version) {
        Some(wanted) => {
            let cause = format!("it reports {version}, not {wanted}; put the right file in the mirror or bundle");
            Err(StepFailure::new(format!("checking {}", path.display()), cause))
        }
        None => Ok(()),
    }
}

/// Checks that each binary's name leads to the one that we installed, and that it runs at the plan's version.
pub async fn verify(plan: &Plan, earlier: &PreInstallState) -> Result<(), StepFailure> {
    let check = async |component: Component| {
        check_version(plan, component, &earlier.bin_dir).await?;
        let path = earlier.bin_dir.join(component.as_str());
        let failed = |cause| Err(StepFailure::new(format!("checking {}", path.display()), cause));
        match on_path(component.as_str()).filter(|found| found.canonicalize().ok() != path.canonicalize().ok()) {
            // Our units name the others by their whole path.
            Some(found) if matches!(component, Component::Kubeadm | Component::Kubelet) => {
                failed(format!("{} comes before it on the agent's PATH; remove that one", found.display()))
            }
            _ => Ok(()),
        }
    };
    try_join_all(earlier.wanted().into_iter().map(check)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_that_a_unit_file_would_misread_is_passed_over() {
        let path = ["/my programs", "/100%i", "/srv/bin"].map(PathBuf::from);
        assert_eq!(choose_directory(&path, |_| true).unwrap(), Path::new("/srv/bin"));
        assert!(choose_directory(&path, |_| false).unwrap_err().to_string().contains("/etc/default/byoh-hostagent"));
    }
}
