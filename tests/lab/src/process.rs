//! Running programs: to their end with [`Run`], or in the background with [`Daemon`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::BoxFuture;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::AsyncWriteExt;

use crate::wait::{TIMEOUT, eventually, stretched};
use crate::{namespaces, paths};

/// A command that inherits nothing from the developer's environment.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    // To search a PATH that is not its own, std forks, and copying this large process takes milliseconds each time.
    let mut candidates = std::env::split_paths(paths::SYSTEM_PATH).map(|directory| directory.join(program.as_ref()));
    let mut command = Command::new(candidates.find(|path| path.is_file()).unwrap_or_else(|| program.as_ref().into()));
    command.env_clear().env("PATH", paths::SYSTEM_PATH).stdin(Stdio::null());
    command
}

/// What a program left when it ended.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// A program about to run. Await it for its [`Output`] whatever its status, or await [`Run::ok`].
#[must_use = "nothing runs until this is awaited"]
pub struct Run {
    command: Command,
    stdin: Vec<u8>,
    limit: Duration,
}

impl Run {
    pub(crate) fn new(command: Command) -> Self {
        Self { command, stdin: Vec::new(), limit: stretched(2 * TIMEOUT) }
    }

    /// For a program that may take longer than six minutes.
    pub fn within(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.stdin = input.into();
        self
    }

    /// Its standard output. Any status but 0 is an error that shows what it printed.
    pub async fn ok(self) -> Result<String> {
        let line = self.line();
        let Output { status, stdout, stderr } = self.await?;
        ensure!(status.success(), "`{line}` failed ({status}):\n{stdout}{stderr}");
        Ok(stdout)
    }

    /// The command as a line of bash.
    pub fn quoted(&self) -> String {
        let words = std::iter::once(self.command.get_program()).chain(self.command.get_args());
        words.map(|word| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))).collect::<Vec<_>>().join(" ")
    }

    fn line(&self) -> String {
        let words = std::iter::once(self.command.get_program()).chain(self.command.get_args());
        words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
    }
}

impl IntoFuture for Run {
    type Output = Result<Output>;
    type IntoFuture = BoxFuture<'static, Result<Output>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let line = self.line();
            let mut command = tokio::process::Command::from(self.command);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
            let mut child = command.spawn().with_context(|| format!("starting `{line}`"))?;
            let mut stdin = child.stdin.take().context("no standard input")?;
            // A program may end without reading its input.
            tokio::spawn(async move { stdin.write_all(&self.stdin).await });
            let ended = tokio::time::timeout(self.limit, child.wait_with_output()).await;
            let output = ended.with_context(|| format!("`{line}` did not end"))??;
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            Ok(Output { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) })
        })
    }
}

/// A background process that logs to a file, and is killed when dropped.
pub(crate) struct Daemon {
    child: Mutex<Child>,
    pub(crate) pid: Pid,
    log: PathBuf,
}

impl Daemon {
    /// Appends to the log called `name`.
    pub(crate) fn spawn(name: &str, command: &mut Command) -> Result<Self> {
        let log = log_path(name);
        fs::create_dir_all(log.parent().context("the log has no directory")?)?;
        let file = File::options().create(true).append(true).open(&log)?;
        // Most are written in Go, and the lab is short of CPU, not of memory.
        command.env("GOGC", "400");
        command.envs(std::env::var_os("GOMAXPROCS").map(|threads| ("GOMAXPROCS", threads)));
        let child =
            command.stdout(file.try_clone()?).stderr(file).spawn().with_context(|| format!("starting {name}"))?;
        Ok(Self { pid: Pid::from_raw(child.id().try_into()?), child: Mutex::new(child), log })
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub(crate) fn exited(&self) -> Option<ExitStatus> {
        self.child.lock().ok()?.try_wait().ok()?
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if self.exited().is_none() {
            send(self.pid, signal);
        }
    }

    pub(crate) async fn wait(&self) -> Result<ExitStatus> {
        let what = format!("the process that writes {} ends", self.log.display());
        eventually(&what, async || self.exited().with_context(|| format!("it runs on:\n{}", self.tail()))).await
    }

    /// Like [`eventually`], but fails at once if this process ends.
    pub(crate) async fn until<T>(&self, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let outcome = eventually(what, async || match self.exited() {
            Some(status) => Ok(Err(status)),
            None => check().await.map(Ok),
        });
        match outcome.await.with_context(|| format!("see {}", self.log.display()))? {
            Ok(value) => Ok(value),
            Err(status) => {
                bail!("waited for: {what}\nbut it ended ({status}); {}:\n{}", self.log.display(), self.tail())
            }
        }
    }

    /// The process that this one forked, as `unshare` and `nsenter` do to cross into a PID namespace.
    pub(crate) fn forked(&self) -> Option<Pid> {
        let parent = format!("\nPPid:\t{}\n", self.pid);
        let is_child =
            |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&parent));
        self.exited().is_none().then(|| processes().find(is_child))?
    }

    fn tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut()
            && child.kill().is_ok()
        {
            let _ = child.wait();
        }
    }
}

pub(crate) fn log_path(name: &str) -> PathBuf {
    namespaces::logs().join(format!("{name}.log"))
}

/// The lab's processes. It can see no others.
pub(crate) fn processes() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

pub(crate) fn send(pid: Pid, signal: Signal) {
    // It may have ended by itself just now.
    let _ = kill(pid, signal);
}
