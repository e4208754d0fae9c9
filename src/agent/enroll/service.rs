//! The agent's own systemd service: a package's, an administrator's, or one that is installed here.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    fs,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};

use super::configuration::{self, FLAGS_VARIABLE};
use crate::agent::{
    install::{
        binaries::can_hold_programs,
        commands::ask,
        systemd::{self, Unit},
    },
    launcher::Launcher,
    lock::HostLock,
};

const NAME: &str = "byoh-hostagent.service";
const UNIT: &str = include_str!("../../../config/agent/byoh-hostagent.service");
/// The first is the one that [`UNIT`] names. The second is for systems whose /usr is read-only.
const PROGRAMS: [&str; 2] = ["/usr/local/bin/byoh-hostagent", "/opt/bin/byoh-hostagent"];

pub struct Service(Unit);

impl Service {
    /// Fails if the service could not be made to run with the configuration file.
    pub async fn inspect() -> anyhow::Result<Self> {
        ensure!(Path::new("/run/systemd/system").is_dir(), "systemd is not running here, and a host needs it");
        // A unit that was just written or removed counts.
        ask("systemctl", &["daemon-reload"]).await?;
        let service = Self(Unit::show(NAME).await?);
        let unit = &service.0;
        ensure!(!unit.is_masked(), "{NAME} is masked; run `systemctl unmask {NAME}` first");
        // There is a line for each file, whose name differs among versions of systemd.
        let reads_file = unit.0.contains(&format!("={} (", configuration::PATH));
        ensure!(
            service.is_missing() || (reads_file && unit.property("ExecStart").contains(FLAGS_VARIABLE)),
            "{NAME} does not take its flags from {FLAGS_VARIABLE} in {}; remove the files that `systemctl cat {NAME}` \
             shows under /etc, and give their flags to this command",
            configuration::PATH
        );
        if let Some(stray) = HostLock::holder().filter(|_| unit.property("MainPID") == "0") {
            bail!("an agent is running outside {NAME} (process {stray}); stop it first");
        }
        Ok(service)
    }

    fn is_missing(&self) -> bool {
        self.0.property("LoadState") == "not-found"
    }

    /// Installs the service if there is none, and has it start at boot. Returns whether that changed anything.
    pub async fn enable(self) -> anyhow::Result<bool> {
        if self.is_missing() {
            let unit = UNIT.replace(PROGRAMS[0], install_program().await?);
            let path = systemd::path(NAME);
            put(&path, 0o644, unit.as_bytes()).with_context(|| format!("cannot write {}", path.display()))?;
        } else if self.0.property("UnitFileState") == "enabled" {
            return Ok(false);
        }
        ask("systemctl", &["enable", NAME]).await?;
        Ok(true)
    }
}

/// Copies this binary to where it will stay, unless this version is there. Returns the place.
async fn install_program() -> anyhow::Result<&'static str> {
    let is_usable = |program: &&str| Path::new(program).parent().is_some_and(can_hold_programs);
    let program = PROGRAMS.into_iter().find(is_usable).with_context(|| {
        format!("neither {} can be written and run; install the package instead", PROGRAMS.join(" nor "))
    })?;
    let ours = concat!("byoh-hostagent ", env!("CARGO_PKG_VERSION"));
    if !ask(program, &["--version"]).await.is_ok_and(|version| version.trim() == ours) {
        let copied = env::current_exe().and_then(fs::read).and_then(|bytes| put(Path::new(program), 0o755, &bytes));
        copied.with_context(|| format!("cannot copy this binary to {program}"))?;
    }
    Ok(program)
}

/// Replaces a file atomically, making its directory if need be.
pub fn put(path: &Path, mode: u32, content: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("/"));
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(content)?;
    draft.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

/// The directory in /proc of the service's agent, once that has come as far as taking the lock.
pub async fn agent_process() -> anyhow::Result<Option<PathBuf>> {
    let is_active = Unit::show(NAME).await?.property("ActiveState") == "active";
    Ok(HostLock::holder().filter(|_| is_active).map(|pid| format!("/proc/{pid}").into()))
}

/// Whether the agent runs with these variables, from a binary that has not been replaced since.
pub async fn runs_with(variables: &BTreeMap<String, String>, state_dir: &Path) -> anyhow::Result<bool> {
    let Some(process) = agent_process().await? else { return Ok(false) };
    let environment = fs::read(process.join("environ")).unwrap_or_default();
    let has = |(name, value)| {
        let variable = format!("{name}={value}");
        environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes())
    };
    Ok(variables.iter().all(has) && runs_the_installed_binary(&process, state_dir))
}

/// The path by which it was started may be a link that now leads to another file.
fn runs_the_installed_binary(process: &Path, state_dir: &Path) -> bool {
    let command = fs::read(process.join("cmdline")).unwrap_or_default();
    let started_as = Path::new(OsStr::from_bytes(command.split(|byte| *byte == 0).next().unwrap_or_default()));
    // The kernel adds " (deleted)" to the name of a binary that was replaced.
    let Some(running) = fs::read_link(process.join("exe")).ok().filter(|program| program.exists()) else {
        return false;
    };
    !started_as.is_absolute()
        || started_as.canonicalize().is_ok_and(|installed| installed == running)
        || Launcher::new(state_dir).was_chosen_by(started_as)
}

pub async fn restart() -> anyhow::Result<()> {
    ask("systemctl", &["restart", NAME]).await?;
    Ok(())
}

/// The end of the service's log.
pub async fn last_words() -> String {
    let log = ask("journalctl", &["--unit", NAME, "--lines", "6", "--output", "cat", "--no-pager"]).await;
    format!("From `journalctl -u byoh-hostagent`:\n{}", log.unwrap_or_else(|failure| failure.to_string()).trim_end())
}
