//! Which agent runs: the installed binary, or one that an UpgradeAgent operation has brought.
//!
//! The installed binary is never replaced, so a package stays as its manager has it, and there is always an agent to go
//! back to. It starts first, tries a new agent if there is one, and then becomes the agent that is chosen. A change of
//! the installed binary ends the choice.

use std::{
    env, fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::host::{LAUNCHER_VARIABLE, Runner, Step, StepFailure, disk};
use crate::artifacts::file_digest;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    /// The SHA-256 of the installed binary that has made the choice.
    installed: String,
    /// The SHA-256 of the agent that runs in its place.
    chosen: Option<String>,
    trial: Option<Trial>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    #[serde(rename = "operationID")]
    pub operation_id: String,
    pub sha256: String,
    pub timeout: Duration,
    /// `None` until it has ended.
    pub result: Option<Result<(), StepFailure>>,
}

pub struct Launcher {
    directory: PathBuf,
}

/// The path by which the service starts the agent, with no link followed.
fn installed_path() -> io::Result<PathBuf> {
    let started_as = env::var_os(LAUNCHER_VARIABLE).or(env::args_os().next()).map(PathBuf::from);
    started_as.filter(|path| path.is_absolute()).map_or_else(env::current_exe, Ok)
}

impl Launcher {
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.join("agents") }
    }

    pub fn binary(&self, sha256: &str) -> PathBuf {
        self.directory.join(sha256)
    }

    /// The last trial's result, if it was for this operation and has ended.
    pub fn result_of(&self, operation_id: &str) -> Option<Result<(), StepFailure>> {
        self.read().trial.filter(|trial| trial.operation_id == operation_id)?.result
    }

    /// Starts the installed binary over, to try this agent. Returns only if that fails.
    pub fn restart_for(&self, trial: Trial) -> io::Error {
        let before = self.read();
        let restart = || {
            self.write(&Record { trial: Some(trial), ..before.clone() })?;
            Err(Command::new(installed_path()?).args(env::args_os().skip(1)).env_remove(LAUNCHER_VARIABLE).exec())
        };
        let Err::<std::convert::Infallible, _>(error) = restart();
        // The operation fails, so the trial must not take place at the next start.
        self.write(&before).err().unwrap_or(error)
    }

    /// Called by the agent on trial, once it has reached the management cluster.
    pub fn confirm(&self) -> io::Result<()> {
        disk::mark(&self.confirmation())
    }

    /// Only the installed binary has any.
    pub fn due_trial(&self) -> Option<Trial> {
        self.read().trial.filter(|trial| trial.result.is_none() && env::var_os(LAUNCHER_VARIABLE).is_none())
    }

    /// Dropping the future ends the agent on trial, and leaves the trial due.
    pub async fn run_trial(&self, trial: Trial) {
        let result = self.attempt(&trial).await;
        let ended = Trial { result: Some(result.clone().map(drop)), ..trial.clone() };
        let mut record = Record { trial: Some(ended), ..self.read() };
        match result {
            Ok(installed) => (record.installed, record.chosen) = (installed, Some(trial.sha256)),
            Err(failure) => tracing::error!("going back to the old agent: {failure}"),
        }
        if let Err(error) = self.write(&record).and_then(|()| self.remove_unchosen(&record)) {
            tracing::error!(%error, "cannot record the new agent's trial");
        }
    }

    /// Returns the installed binary's digest.
    async fn attempt(&self, trial: &Trial) -> Result<String, StepFailure> {
        const STEP: &str = "the new agent";
        let (runner, failed) = (Runner::new(&self.directory), |error| StepFailure::new(STEP, error));
        runner.end_leftovers().await;
        disk::remove_file(&self.confirmation()).map_err(failed)?;
        let installed = installed_path().map_err(failed)?;
        let start = [installed.clone().into(), self.binary(&trial.sha256).into(), "--trial".into()];
        let arguments = start.into_iter().chain(env::args_os().skip(1)).collect();
        let script = &format!(r#"export {LAUNCHER_VARIABLE}="$1"; exec "${{@:2}}""#);
        runner.run(Step { name: STEP, script, arguments, timeout: Some(trial.timeout), ..Step::default() }).await?;
        if !self.confirmation().exists() {
            return Err(StepFailure::new(STEP, "it has ended without reaching the management cluster"));
        }
        file_digest(&installed).map_err(failed)
    }

    /// In the installed binary: becomes the chosen agent, if there is one and it can run.
    pub fn hand_over(&self) {
        let Some(chosen) = self.read().chosen.filter(|_| env::var_os(LAUNCHER_VARIABLE).is_none()) else { return };
        let start = || {
            let (installed, binary) = (installed_path()?, self.binary(&chosen));
            if !self.was_chosen_by(&installed) {
                self.write(&Record { chosen: None, ..self.read() })?;
                return self.remove_unchosen(&Record::default());
            }
            if file_digest(&binary)? != chosen {
                return Err(io::Error::other("it is damaged"));
            }
            Err(Command::new(binary)
                .arg0(&installed)
                .args(env::args_os().skip(1))
                .env(LAUNCHER_VARIABLE, &installed)
                .exec())
        };
        match start() {
            Ok(()) => tracing::info!("the installed agent has changed, and runs in place of the upgraded one"),
            Err(error) => {
                tracing::warn!("running the installed agent, not {}: {error}", self.binary(&chosen).display())
            }
        }
    }

    /// Whether the binary that is now at this path has chosen an agent.
    pub fn was_chosen_by(&self, installed: &Path) -> bool {
        let record = self.read();
        record.chosen.is_some() && file_digest(installed).is_ok_and(|digest| digest == record.installed)
    }

    pub fn remove(&self) -> io::Result<()> {
        disk::discard_dir(&self.directory)
    }

    /// Downloads that were cut short go too.
    pub fn remove_unchosen_binaries(&self) -> io::Result<()> {
        self.remove_unchosen(&self.read())
    }

    fn remove_unchosen(&self, record: &Record) -> io::Result<()> {
        let kept = [Some(self.record_path()), record.chosen.as_ref().map(|chosen| self.binary(chosen))];
        let files = disk::list(&self.directory)?.into_iter().filter(|path| path.is_file());
        files.filter(|path| !kept.contains(&Some(path.clone()))).try_for_each(fs::remove_file)
    }

    fn confirmation(&self) -> PathBuf {
        self.directory.join("confirmed")
    }

    fn record_path(&self) -> PathBuf {
        self.directory.join("choice.json")
    }

    /// A damaged record chooses nothing.
    fn read(&self) -> Record {
        disk::read_record(&self.record_path()).ok().flatten().unwrap_or_default()
    }

    fn write(&self, record: &Record) -> io::Result<()> {
        disk::write_record(&self.record_path(), record)
    }
}
