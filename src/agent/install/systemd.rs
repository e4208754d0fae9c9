//! What systemd knows of a unit, and starting and stopping one.

use std::path::{Path, PathBuf};

use super::{HEADER, Installation, commands::ask};
use crate::agent::host::StepFailure;

const RESTART: &str = r#"
systemctl reset-failed -- "$1" 2>/dev/null
systemctl restart -- "$1" && exit
journalctl --unit "$1" --lines 6 --output cat --no-pager
exit 1"#;

const STOP: &str = r#"
systemctl stop -- "$1" 2>/dev/null || ! systemctl is-active -- "$1" || exit
systemctl reset-failed -- "$1" 2>/dev/null
exit 0"#;

/// The output of `systemctl show`.
pub struct Unit(pub String);

impl Unit {
    pub async fn show(name: &str) -> Result<Self, StepFailure> {
        let properties =
            "--property=LoadState,ActiveState,UnitFileState,MainPID,ExecStart,Environment,EnvironmentFiles";
        ask("systemctl", &["show", properties, name]).await.map(Self)
    }

    pub fn property(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    }

    pub fn is_masked(&self) -> bool {
        self.property("LoadState") == "masked"
    }

    pub fn is_running(&self) -> bool {
        is_running(self.property("ActiveState"))
    }

    /// The words of its command, with the unit's own variables filled in. There are none if there is no such unit.
    pub fn command(&self) -> Vec<String> {
        let line = self.property("ExecStart").split(" ; ").find_map(|field| field.strip_prefix("argv[]="));
        let variables = self.property("Environment").split(' ').filter_map(|variable| variable.split_once('='));
        let fill = |line: String, (name, value)| line.replace(&format!("${{{name}}}"), value);
        variables.fold(line.unwrap_or_default().to_owned(), fill).split_whitespace().map(str::to_owned).collect()
    }
}

pub fn is_running(active_state: &str) -> bool {
    matches!(active_state, "active" | "activating" | "reloading")
}

/// A path among the administrator's units, which override those of packages and generators.
pub fn path(name: &str) -> PathBuf {
    Path::new("/etc/systemd/system").join(name)
}

/// A line that lets a unit of ours find the binaries in `bin_dir`.
pub fn search_path(bin_dir: &Path) -> String {
    format!("Environment=PATH={}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", bin_dir.display())
}

/// Writes a unit and enables it, both in the ledger. A link of its name, such as a mask, is replaced and not followed.
pub fn add_unit(installation: &Installation, unit: &str, text: &str) -> Result<(), StepFailure> {
    let step = format!("adding {unit}");
    installation.files.replace(&step, &path(unit), 0o644, format!("{HEADER}{text}").as_bytes())?;
    installation.files.link(&step, &path("multi-user.target.wants").join(unit), &path(unit))
}

pub async fn reload(installation: &Installation<'_>) -> Result<(), StepFailure> {
    installation.run("reloading systemd", "systemctl \"$1\"", &["daemon-reload"]).await
}

pub async fn restart(installation: &Installation<'_>, unit: &str) -> Result<(), StepFailure> {
    installation.run(&format!("starting {unit}"), RESTART, &[unit]).await
}

/// A unit that does not exist counts as stopped.
pub async fn stop(installation: &Installation<'_>, unit: &str) -> Result<(), StepFailure> {
    installation.run(&format!("stopping {unit}"), STOP, &[unit]).await
}
