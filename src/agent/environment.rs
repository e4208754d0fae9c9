//! Gives a command that an operator runs the environment of the service. sudo's PATH often lacks /usr/local/bin and /opt/bin.

use std::{collections::BTreeMap, env, ffi::OsString, os::unix::process::CommandExt, path::PathBuf};

use anyhow::Context;

const UNIT: &str = include_str!("../../config/agent/byoh-hostagent.service");

/// The directories on the PATH of the shipped unit.
fn unit_path() -> impl Iterator<Item = PathBuf> {
    env::split_paths(UNIT.lines().find_map(|line| line.strip_prefix("Environment=PATH=")).unwrap_or_default())
}

/// The caller's PATH, followed by what it lacks of `more` and of the unit's.
pub fn search_path(more: impl IntoIterator<Item = PathBuf>) -> anyhow::Result<OsString> {
    extended(&env::var_os("PATH").unwrap_or_default(), more.into_iter().chain(unit_path()))
}

fn extended(path: &OsString, more: impl Iterator<Item = PathBuf>) -> anyhow::Result<OsString> {
    let mut directories: Vec<PathBuf> = Vec::new();
    for directory in env::split_paths(path).chain(more) {
        if !directory.as_os_str().is_empty() && !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    env::join_paths(directories).context("cannot extend PATH")
}

/// Starts this binary over with these variables, unless it has them.
pub fn take_on(wanted: BTreeMap<String, OsString>) -> anyhow::Result<()> {
    if wanted.iter().all(|(name, value)| env::var_os(name).as_ref() == Some(value)) {
        return Ok(());
    }
    let error = std::process::Command::new(env::current_exe()?).args(env::args_os().skip(1)).envs(wanted).exec();
    Err(error).context("cannot start again with the service's environment")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_units_directories_follow_the_callers_once() {
        let path = extended(&"/sbin:/bin:/mine:/usr/bin".into(), unit_path()).unwrap();
        assert_eq!(path, "/sbin:/bin:/mine:/usr/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/opt/bin");
        assert_eq!(extended(&path, unit_path()).unwrap(), path);
    }
}
