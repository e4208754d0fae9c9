//! Turns swap off for as long as the claim lasts, whether fstab, a unit or zram turns it on.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Installation, commands::ask, read, systemd};
use crate::agent::host::{StepFailure, edit_file};

const FSTAB: &str = "/etc/fstab";
/// Lines are marked and unmarked, not restored from a copy: a host may need a newer line of this file to boot.
const MARK: &[u8] = b"#byoh-swap-off# ";

/// Every swap unit, generated ones too, and the services that call `swapon` themselves.
const UNITS: [&str; 7] = [
    "*.swap",
    "armbian-zram-config.service",
    "dphys-swapfile.service",
    "nvzramconfig.service",
    "zram-config.service",
    "zram-swap.service",
    "zramswap.service",
];
/// Unlike a mask, this works on a unit file in /etc, and fails no unit that requires this one.
const NEVER_START: &str = "[Unit]\nConditionPathExists=!/\n";
/// While a device is in use, systemd lists a unit for each of its links. Those are not there to be started.
const START_UNIT: &str =
    r#"[[ $(systemctl show --property=LoadState --value -- "$2") == not-found ]] || systemctl "$1" -- "$2""#;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Swap {
    areas: Vec<Area>,
    pub units: Vec<Unit>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Area {
    path: String,
    priority: i32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    pub name: String,
    pub was_running: bool,
}

impl Swap {
    pub async fn observe() -> Result<Self, StepFailure> {
        let list = async |verb| {
            ask("systemctl", &[&[verb, "--all", "--full", "--plain", "--no-legend"], &UNITS[..]].concat()).await
        };
        let loaded = list("list-units").await?;
        // It fails when nothing matches.
        let files = list("list-unit-files").await.unwrap_or_default();
        Ok(Self::from_listings(&read("/proc/swaps")?, &loaded, &files))
    }

    pub fn from_listings(swaps: &str, loaded: &str, files: &str) -> Self {
        let mut units: Vec<Unit> = Vec::new();
        for line in loaded.lines().chain(files.lines()) {
            let fields: Vec<_> = line.split_whitespace().collect();
            if let [name, state, rest @ ..] = &fields[..]
                && *state != "not-found"
                && !units.iter().any(|unit| unit.name == *name)
            {
                let was_running = rest.first().is_some_and(|state| systemd::is_running(state));
                units.push(Unit { name: (*name).into(), was_running });
            }
        }
        Self { areas: areas(swaps), units }
    }
}

fn areas(swaps: &str) -> Vec<Area> {
    let area = |line: &str| {
        let mut fields = line.split_whitespace();
        Some(Area { path: fields.next()?.replace("\\040", " "), priority: fields.last()?.parse().ok()? })
    };
    swaps.lines().filter_map(area).collect()
}

pub async fn turn_off(installation: &Installation<'_>, swap: &Swap) -> Result<(), StepFailure> {
    edit_fstab(without_swap)?;
    for unit in &swap.units {
        installation.write_own(systemd::path(&format!("{}.d/byoh.conf", unit.name)), NEVER_START)?;
    }
    if areas(&read("/proc/swaps")?).is_empty() {
        return Ok(());
    }
    let script = "swapoff \"$1\" || { echo 'free enough memory to hold what is swapped out'; exit 1; }";
    installation.run("turning off swap", script, &["--all"]).await
}

pub fn restore_fstab() -> Result<(), StepFailure> {
    edit_fstab(with_swap)
}

/// An area that has gone meanwhile is logged, and does not hold up the release.
pub async fn turn_on(installation: &Installation<'_>, swap: &Swap) {
    let is_on = |area: &Area| areas(&read("/proc/swaps").unwrap_or_default()).iter().any(|on| on.path == area.path);
    // Units come first, because some make their device. A service may still count as started.
    for unit in swap.units.iter().filter(|unit| unit.was_running) {
        if swap.areas.iter().all(is_on) {
            return;
        }
        let verb = if unit.name.ends_with(".swap") { "start" } else { "restart" };
        installation.try_to("turning on swap", START_UNIT, &[verb, &unit.name]).await;
    }
    for area in swap.areas.iter().filter(|area| !is_on(area)) {
        // The kernel hands out the negative priorities itself.
        let priority = (area.priority >= 0).then(|| format!("--priority={}", area.priority));
        let arguments: Vec<_> = priority.iter().chain([&area.path]).collect();
        installation.try_to("turning on swap", "swapon \"$@\"", &arguments).await;
    }
}

fn edit_fstab(edit: fn(&[u8]) -> Vec<u8>) -> Result<(), StepFailure> {
    edit_file(Path::new(FSTAB), edit).map_err(|error| StepFailure::new(format!("editing {FSTAB}"), error))
}

pub fn without_swap(fstab: &[u8]) -> Vec<u8> {
    let mark = |line: &[u8]| {
        let fields: Vec<_> = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty()).collect();
        let is_swap = matches!(fields[..], [source, _, b"swap", ..] if !source.starts_with(b"#"));
        [if is_swap { MARK } else { b"" }, line].concat()
    };
    fstab.split_inclusive(|&byte| byte == b'\n').flat_map(mark).collect()
}

pub fn with_swap(fstab: &[u8]) -> Vec<u8> {
    let lines = fstab.split_inclusive(|&byte| byte == b'\n');
    lines.flat_map(|line| line.strip_prefix(MARK).unwrap_or(line)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_swap_lines_are_marked_and_later_edits_stay() {
        let fstab = b"# caf\xe9 none swap\n/dev/a /swap ext4 rw\r\n #/old none swap\n\t/dev/b\tnone\tswap";
        let off = without_swap(fstab);
        assert_eq!(
            off,
            b"# caf\xe9 none swap\n/dev/a /swap ext4 rw\r\n #/old none swap\n#byoh-swap-off# \t/dev/b\tnone\tswap"
        );
        assert_eq!(without_swap(&off), off);
        assert_eq!(with_swap(&[&off[..], b"\n/dev/c /c xfs"].concat()), [&fstab[..], b"\n/dev/c /c xfs"].concat());
    }

    #[test]
    fn areas_keep_their_names_and_priorities() {
        let swaps = "Filename\t\tType\t\tSize\t\tUsed\t\tPriority\n/my\\040swap   file\t\t1024\t\t0\t\t-2\n";
        assert_eq!(areas(swaps), [Area { path: "/my swap".into(), priority: -2 }]);
    }
}
