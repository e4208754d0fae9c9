//! Answers `spec.query`, beside whatever the worker does.

use std::{collections::VecDeque, process::Stdio, time::Duration};

use anyhow::{Context, bail, ensure};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{
    channels::WatchedHost,
    flags::Flags,
    host::{Redactor, Transcript},
    journal::Journal,
    operation::Store,
};
use crate::{
    api::{
        Object,
        host::ByoHost,
        names,
        query::{Answer, LogUnit, Logs, MAX_ANSWER_BYTES, MAX_LINES, Question},
    },
    client::{Backoff, describe},
};

/// Not that of the rest of the status, which is applied without the answer.
const FIELD_MANAGER: &str = "byoh-hostagent-query";
/// An answer can be large, and an asker that was killed leaves its query behind.
const ANSWER_LIFETIME: Duration = Duration::from_secs(60);
const JOURNALCTL_TIMEOUT: Duration = Duration::from_secs(25);

/// Never returns.
pub async fn answer_all(flags: &Flags, mut watched: watch::Receiver<Option<WatchedHost>>) {
    let (mut answered, mut expiry, mut backoff) = (String::new(), Instant::now(), Backoff::for_requests());
    loop {
        let seen = watched.borrow_and_update().clone();
        let mut has_answer = false;
        if let Some(seen) = &seen {
            let (query, answer) = (seen.host.spec.query.as_ref(), seen.host.status.answer.as_ref());
            let is_stale =
                |answer: &Answer| query.is_none_or(|query| query.id != answer.id) || expiry <= Instant::now();
            has_answer = answer.is_some_and(|answer| !is_stale(answer));
            let written = match query.filter(|query| query.id != answered) {
                Some(query) => {
                    let result =
                        answer_to(flags, &seen.host, &query.question).await.map_err(|error| format!("{error:#}"));
                    let written = write(seen, Some(query.answer(result))).await;
                    written.map(|()| (answered, expiry) = (query.id.clone(), Instant::now() + ANSWER_LIFETIME))
                }
                None if answer.is_some() && !has_answer => write(seen, None).await,
                None => Ok(()),
            };
            if let Err(error) = written {
                tracing::warn!("cannot answer the query: {}", describe(&error));
                backoff.wait().await;
                continue;
            }
            backoff.reset();
        }
        tokio::select! {
            Ok(()) = watched.changed() => {}
            () = sleep_until(expiry), if has_answer => {}
            else => std::future::pending().await,
        }
    }
}

async fn write(seen: &WatchedHost, answer: Option<Answer>) -> kube::Result<()> {
    let hosts = Api::<ByoHost>::namespaced(seen.client.clone(), seen.host.ns());
    let patch =
        Patch::Merge(json!({"apiVersion": names::API_VERSION, "kind": "ByoHost", "status": {"answer": answer}}));
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
    hosts.patch_status(seen.host.name(), &params, &patch).await.map(drop)
}

async fn answer_to(flags: &Flags, host: &ByoHost, question: &Question) -> anyhow::Result<String> {
    match (&question.logs, &question.etcd_snapshots) {
        (Some(logs), _) => read_logs(flags, logs).await,
        (None, Some(list)) => {
            let journal = Journal::open(&flags.state_dir).map_err(|problem| anyhow::anyhow!(problem.message))?;
            let directory = journal.directory(&journal.entries().claim.as_ref().context("it is no node")?.holder.id);
            Ok(json!(Store::of(host, &list.directory).list(&directory).await?).to_string())
        }
        (None, None) => bail!("its agent does not know that question. Upgrade the agent"),
    }
}

async fn read_logs(flags: &Flags, logs: &Logs) -> anyhow::Result<String> {
    let mut tail = Tail::new(logs.lines);
    let unit = match logs.unit.parse().context("the unit must be agent, kubelet, containerd or bootstrap")? {
        LogUnit::Agent => "byoh-hostagent",
        LogUnit::Kubelet => "kubelet",
        LogUnit::Containerd => "containerd",
        LogUnit::Bootstrap => {
            Transcript::new(&flags.state_dir).read()?.lines().for_each(|line| tail.push(line));
            return Ok(tail.text());
        }
    };
    let mut command = Command::new("journalctl");
    command.args([
        "--unit",
        unit,
        "--lines",
        &tail.max_lines.to_string(),
        "--output=short-iso",
        "--no-pager",
        "--quiet",
    ]);
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let read = async {
        let mut child = command.spawn().context("cannot run journalctl")?;
        let mut lines = BufReader::new(child.stdout.take().context("journalctl has no output")?).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            tail.push(&String::from_utf8_lossy(&line));
        }
        let status = child.wait().await?;
        ensure!(status.success(), "journalctl has ended with {status}");
        Ok(())
    };
    timeout(JOURNALCTL_TIMEOUT, read).await.context("journalctl takes too long. Ask for fewer lines")??;
    Ok(tail.text())
}

/// The last lines of a log that fit into an answer, redacted.
struct Tail {
    max_lines: usize,
    redactor: Redactor,
    lines: VecDeque<String>,
    bytes: usize,
}

impl Tail {
    fn new(max_lines: i32) -> Self {
        let max_lines = max_lines.clamp(1, MAX_LINES).unsigned_abs() as usize;
        Self { max_lines, redactor: Redactor::default(), lines: VecDeque::new(), bytes: 0 }
    }

    fn push(&mut self, line: &str) {
        let line = self.redactor.clean(line);
        if !line.is_empty() {
            self.bytes += line.len() + 1;
            self.lines.push_back(line + "\n");
        }
        while self.lines.len() > self.max_lines || self.bytes > MAX_ANSWER_BYTES {
            self.bytes -= self.lines.pop_front().map_or(0, |line| line.len());
        }
    }

    fn text(self) -> String {
        self.lines.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_redacted_and_loses_its_start() {
        let mut tail = Tail::new(2);
        ["one", "two \x1b[31mred", "--token abcdef.0123456789abcdef"].into_iter().for_each(|line| tail.push(line));
        assert_eq!(tail.text(), "two red\n--token [redacted]\n");

        let mut tail = Tail::new(i32::MAX);
        ["a", "b", "c"].into_iter().for_each(|letter| {
            tail.lines.push_back(letter.repeat(MAX_ANSWER_BYTES / 3));
            tail.bytes += MAX_ANSWER_BYTES / 3;
        });
        tail.push("the end");
        let text = tail.text();
        assert!(text.len() <= MAX_ANSWER_BYTES && text.starts_with('b') && text.ends_with("the end\n"));
    }
}
