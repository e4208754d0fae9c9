//! Runs the host's binaries: those that change it through the runner, and read-only ones directly.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use nix::unistd::{AccessFlags, access};
use tokio::process::Command;

use super::Installation;
use crate::agent::host::{Step, StepFailure};

/// `swapoff` has to read all that was swapped out.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(60);

impl Installation<'_> {
    pub(super) async fn run(
        &self,
        name: &str,
        script: &str,
        arguments: &[impl AsRef<OsStr>],
    ) -> Result<(), StepFailure> {
        let arguments = arguments.iter().map(|argument| argument.as_ref().to_owned()).collect();
        self.runner.run(Step { name, script, arguments, timeout: Some(CHANGE_TIMEOUT), ..Step::default() }).await
    }

    /// For what must not keep a host from being released.
    pub(super) async fn try_to(&self, name: &str, script: &str, arguments: &[impl AsRef<OsStr>]) {
        if let Err(failure) = self.run(name, script, arguments).await {
            tracing::warn!("{failure}");
        }
    }
}

/// The output of a binary that changes nothing which a release would undo.
pub async fn ask(program: impl AsRef<Path>, arguments: &[&str]) -> Result<String, StepFailure> {
    let step = format!("`{} {}`", program.as_ref().display(), arguments.join(" "));
    let mut command = Command::new(program.as_ref());
    command.args(arguments).current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
    let cause = match tokio::time::timeout(QUESTION_TIMEOUT, command.output()).await {
        Ok(Ok(output)) if output.status.success() => return Ok(String::from_utf8_lossy(&output.stdout).into()),
        Ok(Ok(output)) => format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr)),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {} s", QUESTION_TIMEOUT.as_secs()),
    };
    Err(StepFailure::new(step, cause))
}

/// The directories of the agent's `PATH`, which bootstrap commands have too.
pub fn path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(|directory| directory.is_absolute()).collect()
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    let mut candidates = path().into_iter().map(|directory| directory.join(name));
    candidates.find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}

/// The first thing like 1.2.3 or 1.2.3-rc.1 that a binary says of itself, without its packager's suffix.
pub fn version_in(output: &str) -> Option<&str> {
    let words = output.split_whitespace().map(|word| word.trim_start_matches('v'));
    let mut versions = words.filter_map(|word| word.split(['+', '~', ',']).next());
    versions.find(|version| minor(version).is_some())
}

/// The major and minor numbers.
pub fn minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_found_in_what_each_program_prints() {
        for (output, version) in [
            ("Kubernetes v1.34.3\n", Some("1.34.3")),
            ("Client Version: v1.35.0-rc.1\nKustomize Version: v5.7.1\n", Some("1.35.0-rc.1")),
            ("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+deb12u3", Some("1.6.20")),
            ("containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b7", Some("2.1.4")),
            ("runc version 1.1.5+ds1\ncommit: 1.1.5+ds1-1\nspec: 1.0.2-dev", Some("1.1.5")),
            ("crictl version unknown", None),
        ] {
            assert_eq!(version_in(output), version, "{output}");
        }
    }
}
