//! `make demo-shell`: enters the namespaces of the running demo, or those of one of its hosts.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use byoh_lab::{DROPPED_CAPABILITIES, PROXY_VARIABLES, SYSTEM_PATH, checkout};
use nix::unistd::{Uid, User};

use super::{demo_file, is_running, supervisor};

pub fn start(host: Option<&str>) -> Result<()> {
    ensure!(is_running(), "no demo is running; start one with `make demo`");
    let processes = descendants(supervisor()?.as_raw());
    let mut command = match host {
        Some(host) => on_host(&processes, host)?,
        None => in_network(&processes)?,
    };
    Err(command.exec()).context("starting nsenter")
}

/// As the checkout's owner, with the demo's programs and the management cluster's kubeconfig.
fn in_network(processes: &[i32]) -> Result<Command> {
    let network = |pid: &dyn ToString| fs::read_link(format!("/proc/{}/ns/net", pid.to_string())).ok();
    let lab = processes.iter().find(|pid| network(pid) != network(&"self")).context("the demo is still starting")?;
    let owner =
        User::from_uid(Uid::from_raw(fs::metadata(checkout(""))?.uid()))?.context("the checkout has no owner")?;
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/proc/{lab}/ns/net"));
    command.args([
        "setpriv",
        "--init-groups",
        &format!("--reuid={}", owner.uid),
        &format!("--regid={}", owner.gid),
        "bash",
    ]);
    command.env("HOME", owner.dir).env("PATH", format!("{}:{SYSTEM_PATH}", demo_file("").display()));
    command.env("KUBECONFIG", demo_file("inside/management.kubeconfig"));
    for variable in PROXY_VARIABLES {
        command.env_remove(variable);
    }
    Ok(command)
}

fn on_host(processes: &[i32], host: &str) -> Result<Command> {
    let read = |pid, file| Some(fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?.trim().to_owned());
    let first_processes = processes.iter().filter(|pid| read(**pid, "comm").as_deref() == Some("systemd"));
    let hosts: BTreeMap<_, _> =
        first_processes.rev().filter_map(|pid| Some((read(*pid, "root/etc/hostname")?, pid))).collect();
    let names = || hosts.keys().cloned().collect::<Vec<_>>().join(", ");
    let init =
        hosts.get(host).with_context(|| format!("the demo has no host {host:?} that is on; it has {}", names()))?;
    let mut command = Command::new("nsenter");
    command.args(["--target", &init.to_string(), "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]);
    command.args(["setpriv", "--bounding-set", DROPPED_CAPABILITIES, "bash", "--login"]);
    command
        .env_clear()
        .env("HOME", "/root")
        .env("PATH", SYSTEM_PATH)
        .envs(env::vars().filter(|(name, _)| name == "TERM"));
    Ok(command)
}

/// Parents before their children.
fn descendants(ancestor: i32) -> Vec<i32> {
    let with_parent = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse::<i32>().ok())?;
        Some((entry.file_name().to_str()?.parse::<i32>().ok()?, parent))
    };
    let all: Vec<_> = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent).collect();
    let (mut found, mut next) = (vec![ancestor], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(all.iter().filter(|process| process.1 == parent).map(|process| process.0));
        next += 1;
    }
    found
}
