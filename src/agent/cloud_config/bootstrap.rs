//! One attempt to run a cloud-config, with a record that outlives the agent and a reboot.

mod reboots;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::command_log::{self, CommandLog};
use super::scripts::{self, BOOTCMD, RUNCMD, Script};
use super::{Changes, CloudConfig};
use crate::agent::host::{FileLedger, FileWrite, Redactor, Runner, Step, StepFailure, disk, node, sysctl};

const SHELL: &str = include_str!("shell.sh");
const RECORD_STEP: &str = "recording the bootstrap's progress";
/// How soon a step shows after the shell has begun it.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

const PLAN: &str = "plan.json";
const PRIVATE_TEXT: &str = "private-text";
const FINISHED: &str = "finished";
/// What the shell adds to kubeadm's `NO_PROXY`, one entry a line.
const NO_PROXY: &str = "no-proxy";
/// The API server calls each kubelet by its address, and later nodes may be on subnets that this host does not know.
const PRIVATE_RANGES: [&str; 4] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];

/// After a crash, call [`Runner::end_leftovers`] first: the earlier agent's shell may still be making progress.
#[derive(Clone, Debug)]
pub struct Bootstrap {
    dir: PathBuf,
    sentinel: PathBuf,
    boot_id: String,
}

/// The commands of one list, by name. Their text is in files of their own, which go when the bootstrap ends.
#[derive(Serialize, Deserialize)]
struct Plan {
    steps: Vec<String>,
}

impl Bootstrap {
    pub fn new(dir: &Path) -> Self {
        let dir = dir.join("bootstrap");
        Self {
            dir: std::path::absolute(&dir).unwrap_or(dir),
            sentinel: node::SENTINEL.into(),
            boot_id: sysctl::boot_id(),
        }
    }

    /// Forgets any earlier attempt, then runs `bootcmd`, `write_files`, the settings and `runcmd`. An attempt that
    /// [`Self::is_paused`] goes on instead.
    pub async fn start(
        &self,
        config: &CloudConfig,
        runner: &Runner,
        files: &FileLedger,
        on_step: &(dyn Fn(&str) + Sync),
    ) -> Result<(), StepFailure> {
        if let Some(next) = self.unpause().map_err(unrecorded)? {
            let (runcmd, _) = self.read_record().map_err(unrecorded)?;
            self.restore_volatile_files(config, files)?;
            self.run(RUNCMD, &runcmd, next, runner, on_step).await?;
            return self.finish().map_err(unrecorded);
        }
        let [bootcmd, runcmd] = self.prepare(config, runner).await.map_err(unrecorded)?;
        self.run(BOOTCMD, &bootcmd, 0, runner, on_step).await?;
        let (early, deferred) = config.files.split_at(config.early_files);
        write_files(early, files, on_step).await?;
        if config.settings.is_empty() {
            write_files(deferred, files, on_step).await?;
        } else {
            let changes = Changes::new(self.dir.parent().unwrap_or(&self.dir), runner);
            config.settings.apply(&changes, on_step).await?;
            // These may lie on a new mount or in a new home, so they are undone before those.
            write_files(deferred, &changes.files().map_err(unrecorded)?, on_step).await?;
        }
        self.run(RUNCMD, &runcmd, 0, runner, on_step).await?;
        self.finish().map_err(unrecorded)
    }

    /// Whether an attempt was made here. A node that was merely adopted has none.
    pub fn has_record(&self) -> bool {
        self.dir.exists()
    }

    /// Whether one of the attempt's commands is kubeadm.
    pub fn has_kubeadm(&self) -> bool {
        let facts = disk::list(&self.dir.join(RUNCMD)).unwrap_or_default();
        facts.iter().any(|fact| fact.extension().is_some_and(|end| end == command_log::KUBEADM))
    }

    /// Whether a reset would now destroy a node. When the record cannot tell, the answer is yes.
    pub fn kubeadm_succeeded(&self) -> bool {
        if matches!(self.dir.try_exists(), Ok(false)) {
            // Either no attempt was made, or its record is lost. A sentinel with no node behind it is stale.
            return self.sentinel.exists() && node::is_node();
        }
        let Ok((plan, progress)) = self.read_record() else { return true };
        progress.kubeadm_succeeded_in.is_some() || progress.next() >= plan.steps.len().max(1) || self.is_finished()
    }

    /// The `kubeadm join` that was running when the agent or the host went down, if one was. `kubeadm init` does not
    /// count, since no Node shows whether it got as far as its add-ons.
    pub fn interrupted_join(&self) -> Option<usize> {
        let command = self.progress(RUNCMD).ok()?.interrupted()?;
        self.has_fact(RUNCMD, command, command_log::JOIN).then_some(command)
    }

    /// Records what became of [`Self::interrupted_join`].
    pub fn settle_join(&self, command: usize, has_joined: bool) -> io::Result<()> {
        let directory = self.dir.join(RUNCMD);
        match has_joined {
            true => disk::mark(&command_log::path(&directory, command, command_log::SUCCEEDED)),
            false => disk::write_private(&directory.join(command_log::FAILED), b"1"),
        }
    }

    /// Whether the attempt stopped at a command other than kubeadm's, which exited with an error.
    pub fn failed_in_users_command(&self) -> bool {
        let Ok(Some((list, progress))) = self.running_list() else { return false };
        progress.has_failed && progress.last_begun.is_some_and(|it| !self.has_fact(list, it, command_log::KUBEADM))
    }

    fn is_finished(&self) -> bool {
        self.dir.join(FINISHED).exists()
    }

    fn has_fact(&self, list: &str, command: usize, fact: &str) -> bool {
        command_log::path(&self.dir.join(list), command, fact).exists()
    }

    /// The last list of which a command was begun.
    fn running_list(&self) -> io::Result<Option<(&'static str, CommandLog)>> {
        for list in [RUNCMD, BOOTCMD] {
            let progress = self.progress(list)?;
            if progress.last_begun.is_some() {
                return Ok(Some((list, progress)));
            }
        }
        Ok(None)
    }

    /// Runs the commands that remain after kubeadm's, in a shell restored to the last one that ended well.
    pub async fn resume(&self, runner: &Runner, on_step: &(dyn Fn(&str) + Sync)) -> Result<(), StepFailure> {
        let refusal = |cause: &str| {
            let remedy = "the node is left as it is; delete its Machine to start afresh";
            StepFailure::new("resuming the bootstrap", format!("{cause}; {remedy}"))
        };
        if !self.is_finished() {
            let (plan, progress) = self.read_record().map_err(|error| refusal(&error.to_string()))?;
            let (directory, next) = (self.dir.join(RUNCMD), progress.next());
            if !self.kubeadm_succeeded() {
                return Err(refusal("kubeadm has not succeeded"));
            }
            if progress.last_begun == Some(next) && self.has_fact(RUNCMD, next, command_log::KUBEADM) {
                return Err(refusal(&format!("runcmd has kubeadm in a command after {} was made", node::SENTINEL)));
            }
            progress.rewind(&directory).map_err(unrecorded)?;
            self.run(RUNCMD, &plan, next, runner, on_step).await?;
        }
        self.finish().map_err(unrecorded)
    }

    /// Drops the record, and with it the copies of the bootstrap data.
    pub fn forget(&self) -> io::Result<()> {
        disk::discard_dir(&self.draft())?;
        disk::discard_dir(&self.dir)
    }

    fn draft(&self) -> PathBuf {
        self.dir.with_file_name("bootstrap-draft")
    }

    /// Writes the whole record aside and then moves it into place, so that a partial one always means damage.
    async fn prepare(&self, config: &CloudConfig, runner: &Runner) -> io::Result<[Plan; 2]> {
        disk::remove_file(&self.sentinel).map_err(disk::at(&self.sentinel))?;
        self.forget()?;
        let draft = self.draft();
        let instance_id = config.instance_id.replace('\'', r"'\''");
        let preamble = format!("export INSTANCE_ID='{instance_id}'; ");
        let mut lists = scripts::of(config, &self.sentinel).await?;
        self.recall_reboots(&mut lists)?;
        scripts::write(&draft.join(BOOTCMD), &lists[0], &preamble)?;
        scripts::write(&draft.join(RUNCMD), &lists[1], "")?;
        let plan = |scripts: Vec<Script>| Plan { steps: scripts.into_iter().map(|script| script.name).collect() };
        let [bootcmd, runcmd] = lists.map(plan);
        reboots::link_volatile_files(&draft, config)?;
        let no_proxy: String =
            runner.proxy_bypass.entries().chain(PRIVATE_RANGES).map(|it| format!("{it}\n")).collect();
        disk::write_private(&draft.join(NO_PROXY), no_proxy.as_bytes())?;
        disk::write_private(&draft.join(PRIVATE_TEXT), config.private_text().as_bytes())?;
        disk::write_record(&draft.join(PLAN), &runcmd)?;
        fs::rename(&draft, &self.dir)?;
        self.dir.parent().map_or(Ok(()), disk::sync_dir)?;
        Ok([bootcmd, runcmd])
    }

    fn read_record(&self) -> io::Result<(Plan, CommandLog)> {
        let path = self.dir.join(PLAN);
        let plan =
            disk::read_record(&path)?.ok_or_else(|| io::Error::other(format!("{} is missing", path.display())))?;
        Ok((plan, self.progress(RUNCMD)?))
    }

    /// Also records on disk that the sentinel file exists, since a reboot empties `/run`.
    fn progress(&self, list: &str) -> io::Result<CommandLog> {
        let directory = self.dir.join(list);
        let mut progress = CommandLog::read(&directory)?;
        if progress.kubeadm_succeeded_in.is_none() && self.sentinel.exists() {
            // Read again: the sentinel may be the work of a command that began a moment ago.
            progress = CommandLog::read(&directory)?;
            if let (None, Some(command)) = (progress.kubeadm_succeeded_in, progress.last_begun) {
                disk::mark(&command_log::path(&directory, command, command_log::SUCCEEDED))?;
                progress.kubeadm_succeeded_in = Some(command);
            }
        }
        Ok(progress)
    }

    async fn run(
        &self,
        list: &str,
        plan: &Plan,
        first: usize,
        runner: &Runner,
        on_step: &(dyn Fn(&str) + Sync),
    ) -> Result<(), StepFailure> {
        let count = plan.steps.len();
        let Some(mut current) = plan.steps.get(first) else { return Ok(()) };
        self.note_boot().map_err(unrecorded)?;
        let private_text = self.dir.join(PRIVATE_TEXT);
        let redactor =
            Redactor::hiding(&fs::read_to_string(&private_text).map_err(disk::at(&private_text)).map_err(unrecorded)?);
        let arguments = vec![
            "supervise".into(),
            self.dir.join(list).into(),
            first.to_string().into(),
            count.to_string().into(),
            self.sentinel.clone().into(),
        ];
        let transcript = Some(crate::agent::host::Transcript::new(runner.state_dir()));
        let step =
            Step { name: list, script: SHELL, arguments, timeout: None, redactor, transcript, holds_output_open: true };
        let mut shell = std::pin::pin!(runner.run(step));
        on_step(current);
        let mut announced = first + 1;
        loop {
            let ended = tokio::time::timeout(POLL_INTERVAL, &mut shell).await;
            // The shell fails by itself if it cannot write here.
            let progress = self.progress(list).unwrap_or_default();
            for step in
                plan.steps.iter().take(progress.last_begun.map_or(0, |last| last.saturating_add(1))).skip(announced)
            {
                on_step(step);
                (current, announced) = (step, announced + 1);
            }
            if let Ok(result) = ended {
                self.log_ignored_failures(list, plan, first);
                return result.map_err(|failure| failure.in_step(current));
            }
        }
    }

    fn log_ignored_failures(&self, list: &str, plan: &Plan, first: usize) {
        for (command, step) in plan.steps.iter().enumerate().skip(first) {
            if let Ok(status) =
                fs::read_to_string(command_log::path(&self.dir.join(list), command, command_log::IGNORED))
            {
                tracing::warn!("{step} failed with exit code {}, and commandFailurePolicy is Continue", status.trim());
            }
        }
    }

    fn finish(&self) -> io::Result<()> {
        disk::mark(&self.dir.join(FINISHED))?;
        let is_secret = |path: &PathBuf| {
            path.extension().is_some_and(|end| end == command_log::SCRIPT || end == command_log::STATE)
        };
        let mut secrets = disk::list(&self.dir.join(RUNCMD))?;
        secrets.retain(is_secret);
        secrets.push(self.dir.join(PRIVATE_TEXT));
        secrets.iter().try_for_each(|path| disk::remove_file(path))?;
        disk::discard_dir(&self.dir.join(reboots::VOLATILE))?;
        disk::discard_dir(&self.dir.join(BOOTCMD))
    }
}

async fn write_files(
    files: &[(usize, FileWrite)],
    ledger: &FileLedger,
    on_step: &(dyn Fn(&str) + Sync),
) -> Result<(), StepFailure> {
    for (index, file) in files {
        let step = format!("write_files[{index}] ({})", file.path.display());
        on_step(&step);
        ledger.write(&step, file)?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

fn unrecorded(error: io::Error) -> StepFailure {
    StepFailure::new(RECORD_STEP, error)
}

#[cfg(test)]
mod tests;
