//! `byohctl`, against real management clusters.

mod approve;
pub mod doctor;
mod drain;
mod list;
mod release;
mod token;
mod usage;

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use byoh_lab::{Management, Output, Run, apply, binary, eventually};
use libtest_mimic::Trial;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader, Lines},
    process::{Child, ChildStderr, ChildStdout, Command},
    time::{Duration, timeout},
};

use crate::support::{OURS, Site};

const TIMEOUT: Duration = Duration::from_secs(180);

pub fn tests() -> Vec<Trial> {
    [approve::tests, doctor::tests, drain::tests, list::tests, release::tests, token::tests, usage::tests]
        .iter()
        .flat_map(|module| module())
        .collect()
}

/// The standard output of a run that has this exit code, and this on its standard error.
pub fn ends(output: Output, code: i32, remark: &str) -> Result<String> {
    let Output { status, stdout, stderr } = output;
    let fits = status.code() == Some(code) && stderr.contains(remark);
    ensure!(fits, "expected exit code {code} and {remark:?}, but got {status}:\n{stdout}{stderr}");
    Ok(stdout)
}

/// `byohctl host` in the site's namespace.
fn host_command(site: &Site, args: &[&str]) -> Run {
    site.management.byohctl(&["host", "-n", &site.namespace]).args(args)
}

/// A program that finds `byohctl` and an administrator's kubeconfig.
fn command(management: &Management, program: &str) -> Result<Command> {
    let directory = binary("byohctl")?.parent().context("byohctl has no directory")?.display().to_string();
    let mut command = Command::new(program);
    command.env_clear().env("PATH", format!("{directory}:/usr/bin:/bin")).env("KUBECONFIG", management.kubeconfig());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    Ok(command)
}

async fn bash(management: &Management, script: &str) -> Result<Output> {
    let run = command(management, "bash")?.args(["-o", "pipefail", "-c", script]).output();
    let std::process::Output { status, stdout, stderr } = timeout(TIMEOUT, run).await.context(script.to_owned())??;
    Ok(Output { status, stdout: String::from_utf8(stdout)?, stderr: String::from_utf8(stderr)? })
}

/// A `byohctl` that is read while it runs, and killed when dropped.
struct Background {
    child: Child,
    stdout: Reader<ChildStdout>,
    stderr: Reader<ChildStderr>,
}

struct Reader<R>(Lines<BufReader<R>>);

impl<R: AsyncRead + Unpin> Reader<R> {
    /// The next line that contains `part`.
    async fn until(&mut self, part: &str) -> Result<String> {
        let mut seen = String::new();
        while let Ok(Ok(Some(line))) = timeout(TIMEOUT, self.0.next_line()).await {
            if line.contains(part) {
                return Ok(line);
            }
            seen += &format!("\n{line}");
        }
        anyhow::bail!("byohctl did not print {part:?}, but:{seen}")
    }
}

impl Background {
    fn start(management: &Management, args: &[&str]) -> Result<Self> {
        let mut child = command(management, "byohctl")?.args(args).spawn()?;
        let stdout = Reader(BufReader::new(child.stdout.take().context("no stdout")?).lines());
        let stderr = Reader(BufReader::new(child.stderr.take().context("no stderr")?).lines());
        Ok(Self { child, stdout, stderr })
    }

    async fn exit_code(&mut self) -> Result<Option<i32>> {
        Ok(timeout(TIMEOUT, self.child.wait()).await??.code())
    }
}

/// A new namespace with ByoHosts that have no agent, each labelled with its `name`.
async fn namespace_with_hosts(management: &Management, names: &[&str]) -> Result<String> {
    let namespace = management.namespace("ctl").await?;
    for name in names {
        let metadata = json!({"name": name, "namespace": namespace, "labels": {"name": name}});
        apply(&management.client(), json!({"apiVersion": OURS, "kind": "ByoHost", "metadata": metadata})).await?;
    }
    eventually("the hosts are Pending", async || {
        let table = management.byohctl(&["host", "list", "-n", &namespace]).ok().await?;
        ensure!(table.matches("Pending").count() == names.len(), "{table}");
        Ok(())
    })
    .await?;
    Ok(namespace)
}
