//! The running kernel's settings. Keys have slashes, since the name of a VLAN has a dot.

use std::fs;
use std::path::{Path, PathBuf};

use super::StepFailure;

/// `None` if this kernel lacks the key, or its module is not loaded.
pub fn get(key: &str) -> Option<String> {
    Some(fs::read_to_string(file(key)).ok()?.trim().to_owned())
}

/// Writes only a key that exists and has another value, so it succeeds on a read-only /proc/sys that is right already.
pub fn set(key: &str, value: &str) -> Result<(), StepFailure> {
    if get(key).is_none_or(|current| current == value) {
        return Ok(());
    }
    let written = fs::write(file(key), format!("{value}\n"));
    written.map_err(|error| StepFailure::new(format!("setting sysctl {key} to {value}"), error))
}

/// For a key that a host in a container cannot set, and can do without.
pub fn try_to_set(key: &str, value: &str) {
    if let Err(failure) = set(key, value) {
        tracing::warn!("{failure}");
    }
}

/// Another one after each boot.
pub fn boot_id() -> String {
    get("kernel/random/boot_id").unwrap_or_default()
}

fn file(key: &str) -> PathBuf {
    Path::new("/proc/sys").join(key)
}
