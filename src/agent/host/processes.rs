//! Finds and ends the processes of one step, also those that a killed agent left behind.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgrp};
use serde::{Deserialize, Serialize};

/// Marks a step's processes. Unlike a process group it survives `setsid`, and unlike a pid it is never reused.
pub(super) const MARK_VARIABLE: &str = "BYOH_STEP_ID";

/// A process in uninterruptible sleep outlives SIGKILL, but runs no more code of its own.
const TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Family {
    pub mark: String,
    /// Finds the step even if it has cleared its environment.
    leader: Option<Identity>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    boot_id: String,
    pid: i32,
    start_ticks: u64,
}

struct Process {
    pid: i32,
    parent: i32,
    group: i32,
    start_ticks: u64,
    zombie: bool,
    /// It has memory, but no code in it yet.
    loading: bool,
}

impl Family {
    pub fn new() -> Self {
        Self { mark: format!("{:032x}", fastrand::u128(..)), leader: None }
    }

    pub fn set_leader(&mut self, pid: u32) {
        self.leader = i32::try_from(pid).ok().and_then(Process::read).map(|process| process.identity());
    }

    /// Kills every member, and blocks for the moment that they take to go.
    pub fn end(&self) {
        let deadline = Instant::now() + TIMEOUT;
        let mut members = Vec::new();
        loop {
            // A dying process shows neither its mark nor its old parent, so those already found are followed.
            members.retain(|member: &Process| {
                Process::read(member.pid).is_some_and(|now| now.start_ticks == member.start_ticks && !now.zombie)
            });
            members = self.members(&members);
            for member in &members {
                // It may have ended by itself meanwhile.
                let _ = kill(Pid::from_raw(member.pid), Signal::SIGKILL);
            }
            if members.is_empty() {
                return;
            }
            if Instant::now() > deadline {
                let pids: Vec<_> = members.iter().map(|member| member.pid).collect();
                tracing::warn!(?pids, "killed processes have not ended; they may be waiting for a disk or a mount");
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// The leader, the marked processes and `known`, with their groups and descendants. Parents come first, so that no
    /// shell sees its child die and goes on to its next command.
    fn members(&self, known: &[Process]) -> Vec<Process> {
        let own_group = getpgrp().as_raw();
        let mut others: Vec<_> =
            all().filter_map(Process::read).filter(|process| process.group != own_group && process.pid > 1).collect();
        let is_known = |process: &Process| known.iter().any(|member| member.pid == process.pid);
        let mut members: Vec<_> =
            others.extract_if(.., |process| is_known(process) || self.includes(process)).collect();
        loop {
            let kin: HashSet<_> = members.iter().flat_map(|member| [member.pid, member.group]).collect();
            let found = members.len();
            members.extend(others.extract_if(.., |other| kin.contains(&other.parent) || kin.contains(&other.group)));
            if members.len() == found {
                members.sort_by_key(|member| (member.start_ticks, member.pid));
                members.retain(|member| !member.zombie);
                return members;
            }
        }
    }

    fn includes(&self, process: &Process) -> bool {
        if self.leader.as_ref().is_some_and(|leader| leader.pid == process.pid && *leader == process.identity()) {
            return true;
        }
        let mark = format!("{MARK_VARIABLE}={}", self.mark);
        environment(process.pid).split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes())
    }
}

/// Waits out an `exec`, in the middle of which a process shows no environment.
fn environment(pid: i32) -> Vec<u8> {
    let read = || fs::read(format!("/proc/{pid}/environ"));
    let deadline = Instant::now() + TIMEOUT;
    match read() {
        Ok(empty) if empty.is_empty() => {
            while Process::read(pid).is_some_and(|process| process.loading) && Instant::now() < deadline {
                std::thread::sleep(POLL_INTERVAL);
            }
            read()
        }
        other => other,
    }
    .unwrap_or_default()
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name before it may hold spaces and brackets.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        Some(Self {
            pid,
            zombie: *fields.first()? == "Z",
            loading: *fields.get(20)? != "0" && *fields.get(24)? == "0",
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            start_ticks: fields.get(19)?.parse().ok()?,
        })
    }

    fn identity(&self) -> Identity {
        Identity { boot_id: super::sysctl::boot_id(), pid: self.pid, start_ticks: self.start_ticks }
    }
}

/// Every process's id.
pub(super) fn all() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub(super) fn has_running_child(parent: i32) -> bool {
    all().filter_map(Process::read).any(|process| process.parent == parent && !process.zombie)
}

pub(super) fn is_running(pid: i32) -> bool {
    Process::read(pid).is_some_and(|process| !process.zombie)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_reused_pid_is_not_ours() {
        let mut child = Command::new("sleep").arg("60").process_group(0).spawn().unwrap();
        let mut family = Family::new();
        family.set_leader(child.id());
        let leader = family.leader.clone().unwrap();
        let members_led_by = |leader| Family { leader: Some(leader), ..Family::new() }.members(&[]);
        assert_eq!(family.members(&[]).iter().map(|member| member.pid).collect::<Vec<_>>(), [leader.pid]);
        assert!(members_led_by(Identity { start_ticks: leader.start_ticks - 1, ..leader.clone() }).is_empty());
        assert!(members_led_by(Identity { boot_id: "an earlier boot".into(), ..leader }).is_empty());
        family.end();
        assert!(!child.wait().unwrap().success());
    }
}
