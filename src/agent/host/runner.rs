//! Runs the commands of a step, so that none of them outlives a timeout, a cancellation or a crash of the agent.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use super::output::Output;
use super::processes::{Family, MARK_VARIABLE};
use super::proxy::{NO_PROXY_VARIABLES, ProxyBypass};
use super::{Redactor, StepFailure, Transcript, disk};

const DEFAULT_RESET_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// In an agent that the installed binary has started: that binary's path.
pub const LAUNCHER_VARIABLE: &str = "BYOH_AGENT_LAUNCHER";
/// What systemd and the launcher tell the agent alone.
const AGENT_VARIABLES: [&str; 4] = ["NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", LAUNCHER_VARIABLE];

#[derive(Clone, Debug)]
pub struct Runner {
    dir: PathBuf,
    reset_timeout: Duration,
    /// Added to `NO_PROXY` for every step, if the agent has a proxy.
    pub proxy_bypass: ProxyBypass,
}

/// A bash script to run, in `/` and with the agent's environment.
#[derive(Default)]
pub struct Step<'a> {
    pub name: &'a str,
    pub script: &'a str,
    /// The script's `$1` and onwards, which need no quoting.
    pub arguments: Vec<OsString>,
    pub timeout: Option<Duration>,
    pub redactor: Redactor,
    /// Gets the redacted output too.
    pub transcript: Option<Transcript>,
    /// Gives the script the reading end of its own output as standard input, to hold and never read. If the agent
    /// dies, the script's commands are then not killed by their next write.
    pub holds_output_open: bool,
}

/// Ends the step's processes when dropped, unless the step ended by itself.
struct Running {
    family: Family,
    record: PathBuf,
    script: PathBuf,
    ended: bool,
}

impl Runner {
    pub fn new(dir: &Path) -> Self {
        let dir = dir.join("running");
        let dir = std::path::absolute(&dir).unwrap_or(dir);
        Self { dir, reset_timeout: DEFAULT_RESET_TIMEOUT, proxy_bypass: ProxyBypass::default() }
    }

    /// The directory that `new` was given.
    pub fn state_dir(&self) -> &Path {
        disk::parent(&self.dir)
    }

    /// Sets how long `kubeadm reset`, or what takes its place, may take.
    pub fn with_reset_timeout(self, reset_timeout: Duration) -> Self {
        Self { reset_timeout, ..self }
    }

    pub fn reset_timeout(&self) -> Duration {
        self.reset_timeout
    }

    /// Ends what a killed agent left running. Call it before any step, and before judging how far that agent got.
    pub async fn end_leftovers(&self) {
        let dir = self.dir.clone();
        let ending = tokio::task::spawn_blocking(move || {
            for path in disk::list(&dir)?.iter().filter(|path| path.extension().is_some_and(|end| end == "json")) {
                match disk::read_record::<Family>(path) {
                    Ok(family) => family.iter().for_each(Family::end),
                    Err(error) => tracing::warn!(%error, "cannot tell what an earlier agent was running"),
                }
            }
            disk::discard_dir(&dir)
        });
        if let Err(error) = ending.await.unwrap_or_else(|error| Err(error.into())) {
            tracing::warn!(%error, dir = %self.dir.display(), "cannot clear the record of running steps");
        }
    }

    /// Runs bash text of any size, with nothing on its standard input.
    pub async fn run_script(&self, step: &str, script: &str, timeout: Duration) -> Result<(), StepFailure> {
        self.run(Step { name: step, script, timeout: Some(timeout), ..Step::default() }).await
    }

    /// A timeout, or dropping the future, ends all the step's processes. Those of a step that ends by itself stay.
    pub async fn run(&self, step: Step<'_>) -> Result<(), StepFailure> {
        let failed = |error| StepFailure::new(step.name, error);
        let (running, mut child, pipe) = self.spawn(&step).map_err(failed)?;
        let mut output = Output::new(step.name, pipe, step.redactor, step.transcript);
        // Dropped before the pipe, whose closing could kill the shell and so hide whose its children are.
        let mut running = running;
        let exit = async {
            tokio::select! {
                status = child.wait() => status,
                () = output.follow() => child.wait().await,
            }
        };
        let timeout = step.timeout.unwrap_or(Duration::MAX);
        let Ok(status) = tokio::time::timeout(timeout, exit).await else {
            // A failure to join means that the runtime is going, and the guard has been dropped all the same.
            let _ = tokio::task::spawn_blocking(move || drop(running)).await;
            return Err(StepFailure::timeout(step.name, timeout, output.finish()));
        };
        let status = status.map_err(failed)?;
        // A shell that was killed did not mean to leave its children running.
        running.ended = status.code().is_some();
        drop(running);
        let last_lines = output.finish();
        if status.success() { Ok(()) } else { Err(StepFailure::exited(step.name, status, last_lines)) }
    }

    fn spawn(&self, step: &Step) -> io::Result<(Running, Child, pipe::Receiver)> {
        let family = Family::new();
        let path = |extension| self.dir.join(&family.mark).with_extension(extension);
        let mut running = Running { record: path("json"), script: path("sh"), family, ended: false };
        disk::write_record(&running.record, &running.family).map_err(disk::at(&self.dir))?;
        disk::write_private(&running.script, step.script.as_bytes()).map_err(disk::at(&self.dir))?;

        let (reader, writer) = io::pipe()?;
        let mut command = Command::new("bash");
        command.arg(&running.script).args(&step.arguments).current_dir("/").process_group(0);
        command.env(MARK_VARIABLE, &running.family.mark);
        for variable in AGENT_VARIABLES {
            command.env_remove(variable);
        }
        if let Some(no_proxy) = self.proxy_bypass.no_proxy(|name| std::env::var(name).ok()) {
            command.envs(NO_PROXY_VARIABLES.map(|name| (name, &no_proxy)));
        }
        command.stdin(if step.holds_output_open { reader.try_clone()?.into() } else { Stdio::null() });
        command.stdout(writer.try_clone()?).stderr(writer);
        let child = command.spawn().map_err(|error| io::Error::other(format!("cannot start bash: {error}")))?;

        if let Some(pid) = child.id() {
            running.family.set_leader(pid);
            disk::write_record(&running.record, &running.family).map_err(disk::at(&self.dir))?;
        }
        Ok((running, child, pipe::Receiver::from_owned_fd(reader.into())?))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.ended {
            self.family.end();
        }
        for path in [&self.script, &self.record] {
            if let Err(error) = disk::if_present(fs::remove_file(path)) {
                tracing::warn!(%error, path = %path.display(), "cannot remove a finished step's file");
            }
        }
    }
}

#[cfg(test)]
mod tests;
