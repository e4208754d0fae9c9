//! The agent as hosts run it. It was linked against the machine's C library, which may be newer than theirs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{namespaces, paths};

const HOSTS_GLIBC: (u32, u32) = (2, 36);
pub(crate) const AGENT: &str = "/opt/lab/byoh-hostagent";
const LIBRARIES: &str = "/opt/lab/lib";

/// The files that a host needs for it, each with its place there.
pub(crate) fn agent_files() -> Result<&'static [(PathBuf, &'static str)]> {
    static FILES: OnceLock<Result<Vec<(PathBuf, &str)>>> = OnceLock::new();
    FILES.get_or_init(prepare).as_deref().map_err(|error| anyhow!("preparing the agent for the hosts: {error:#}"))
}

fn prepare() -> Result<Vec<(PathBuf, &'static str)>> {
    let built = paths::binary("byoh-hostagent")?;
    let version = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let mut numbers = version.split([' ', '.', '\n']).filter_map(|word| word.parse().ok());
    if numbers.next().zip(numbers.next()).context("getconf gives no version of glibc")? <= HOSTS_GLIBC {
        return Ok(vec![(built, AGENT)]);
    }
    // A copy that names the machine's libraries. Behind a wrapper script it could not start itself again.
    let (agent, libraries) = (namespaces::state().join("byoh-hostagent"), namespaces::state().join("lib"));
    fs::create_dir(&libraries)?;
    for library in output(Command::new("ldd").arg(&built))?.split_whitespace().filter(|word| word.starts_with('/')) {
        fs::copy(library, libraries.join(Path::new(library).file_name().unwrap_or_default()))?;
    }
    let loader = output(Command::new("patchelf").arg("--print-interpreter").arg(&built))?;
    let loader = Path::new(LIBRARIES).join(Path::new(loader.trim()).file_name().unwrap_or_default());
    let mut patch = Command::new("patchelf");
    patch.arg("--set-interpreter").arg(loader).args(["--force-rpath", "--set-rpath", LIBRARIES]);
    output(patch.arg("--output").arg(&agent).arg(built))?;
    Ok(vec![(agent, AGENT), (libraries, LIBRARIES)])
}

fn output(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("running {command:?}; `make tools` installs what it needs"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
