//! Removing a node that kubeadm did not make: with its distribution's own commands, or with the machine's.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::distribution::{Distribution, SELF_INSTALLING};
use super::{COMMAND_TIMEOUT, PreClaimState, data::DataDirectory};
use crate::agent::host::{Runner, Step, StepFailure, disk, files};

/// In the claim's directory: the `resetCommands` that have succeeded in this reset.
const COMMANDS_RUN: &str = "reset-commands";
/// In the claim's directory: the operator's files, while an uninstall script may delete them.
const SAVED: &str = "saved";

/// The copy gets its name only when it is whole.
const SAVE: &str = r#"
set -e
saved=$1; shift
rm -rf "$saved.draft"; mkdir -m 700 "$saved.draft"
for path; do [[ ! -e $path && ! -L $path ]] || cp -a --reflink=auto --parents -- "$path" "$saved.draft"; done
sync -f "$saved.draft"; mv "$saved.draft" "$saved""#;
/// `cp -n` has another exit code in each version of coreutils.
const RESTORE: &str = r#"
set -eo pipefail
cd "$1"
find . -mindepth 1 -print0 | while IFS= read -rd '' path; do
    [[ -e /$path || -L /$path ]] || cp -a -- "$path" "/$path"
done"#;

fn earlier_paths(pre_claim: Option<&PreClaimState>) -> Option<&std::collections::BTreeSet<PathBuf>> {
    pre_claim?.distribution_paths.as_ref()
}

/// The distributions that this claim's bootstrap data has set up, wholly or in part.
pub(super) fn of_claim(pre_claim: Option<&PreClaimState>) -> Vec<&'static Distribution> {
    SELF_INSTALLING.into_iter().filter(|it| it.came_with_the_claim(earlier_paths(pre_claim))).collect()
}

/// Runs the distributions' uninstall commands, and brings back what they delete of the operator's.
pub(super) async fn run(
    runner: &Runner,
    dir: &Path,
    distributions: &[&Distribution],
    pre_claim: Option<&PreClaimState>,
    directories: &[DataDirectory],
) -> Result<(), StepFailure> {
    let (saved, earlier) = (dir.join(SAVED), earlier_paths(pre_claim));
    let failed = |error: io::Error| StepFailure::new("uninstalling the node", error);
    let copy = |name, script, paths: Vec<PathBuf>| {
        let arguments = [saved.clone()].into_iter().chain(paths).map(OsString::from).collect();
        runner.run(Step { name, script, arguments, timeout: Some(COMMAND_TIMEOUT), ..Step::default() })
    };
    if !distributions.is_empty() && !saved.exists() {
        let mut paths = Vec::from_iter(earlier.into_iter().flatten().cloned());
        for directory in directories.iter().filter(|it| it.path == Path::new(super::KUBELET_DIR)) {
            paths.extend(directory.foreign_entries().map_err(failed)?);
        }
        copy("saving the host's own files", SAVE, paths).await?;
    }
    for distribution in distributions {
        let name = format!("uninstalling {}", distribution.name);
        runner.run_script(&name, distribution.reset_script, runner.reset_timeout()).await?;
        let is_new = |path: &&Path| earlier.is_some_and(|earlier| !earlier.contains(*path));
        distribution.leftovers.iter().map(Path::new).filter(is_new).try_for_each(files::remove_all).map_err(failed)?;
    }
    if saved.exists() {
        copy("restoring the host's own files", RESTORE, Vec::new()).await?;
        disk::discard_dir(&saved).map_err(failed)?;
    }
    Ok(())
}

/// Runs a machine's `resetCommands`, unless they have succeeded since [`forget_commands`]. An uninstall script often
/// deletes itself.
pub(super) async fn run_commands(runner: &Runner, dir: &Path, commands: &[String]) -> Result<(), StepFailure> {
    let path = dir.join(COMMANDS_RUN);
    let unrecorded = |error| StepFailure::new("recording the reset's progress", error);
    let mut done: Vec<String> = disk::read_record(&path).map_err(unrecorded)?.unwrap_or_default();
    let repeated = commands.iter().zip(&done).take_while(|(command, done)| command == done).count();
    done.truncate(repeated);
    for (index, command) in commands.iter().enumerate().skip(repeated) {
        runner.run_script(&format!("resetCommands[{index}]"), command, runner.reset_timeout()).await?;
        done.push(command.clone());
        disk::write_record(&path, &done).map_err(unrecorded)?;
    }
    Ok(())
}

pub(super) fn forget_commands(dir: &Path) -> io::Result<()> {
    disk::remove_file(&dir.join(COMMANDS_RUN))
}
