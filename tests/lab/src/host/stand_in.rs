//! Cheap hosts: the real agent, with scripts in place of kubeadm and systemctl.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::{BOOTSTRAP_KUBECONFIG, DROPPED_CAPABILITIES, Host, enrollment_args, mount};
use crate::process::{self, Daemon};
use crate::{eventually, network, paths};

/// A host without systemd. See [`Host`] for its files, commands and power.
pub struct StandInHost {
    host: Arc<Host>,
    /// Mounted at `/lab`. It is no part of the disk, so it outlasts a new image.
    shared: PathBuf,
    /// Agents run until the host goes, whether or not the test holds on to them.
    agents: Mutex<Vec<Agent>>,
}

/// When a hook runs: before the stand-in kubeadm does anything, or after it has succeeded.
#[derive(Clone, Copy)]
pub enum Hook {
    Before,
    After,
}

impl Deref for StandInHost {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl StandInHost {
    pub async fn boot(hostname: &str) -> Result<Self> {
        let shared = paths::scratch(hostname)?;
        fs::create_dir(shared.join("hooks"))?;
        fs::write(shared.join("kubernetes-version"), format!("v{}\n", paths::KUBERNETES))?;
        let host = Host {
            name: hostname.to_owned(),
            id: paths::unique(hostname),
            address: network::new_address()?,
            disk: paths::scratch("disk")?,
            image: "host-root",
            systemd: false,
            mounts: vec![
                mount(&shared, "/lab", "rw"),
                mount(&paths::kubernetes_tool("kubectl"), "/opt/lab/kubectl", "ro"),
                mount(&paths::script("stand-in-kubeadm.sh"), "/usr/bin/kubeadm", "ro"),
                mount(&paths::script("stand-in-systemctl.sh"), "/usr/bin/systemctl", "ro"),
            ],
            power: Mutex::default(),
        };
        Ok(Self { host: host.start().await?, shared, agents: Mutex::default() })
    }

    /// Names the cluster in which kubeadm creates the Node.
    pub fn set_workload_cluster(&self, kubeconfig: &Path) -> Result<()> {
        Ok(fs::copy(kubeconfig, self.shared.join("workload.kubeconfig")).map(drop)?)
    }

    /// Has kubeadm run a bash script around each call of `subcommand`. If the script fails, kubeadm exits with its code.
    pub fn set_hook(&self, when: Hook, subcommand: &str, script: &str) -> Result<()> {
        // A new file, because bash may still be reading the old one.
        let new = self.shared.join("new-hook");
        fs::write(&new, script)?;
        Ok(fs::rename(new, self.hook_path(when, subcommand))?)
    }

    pub fn remove_hook(&self, when: Hook, subcommand: &str) -> Result<()> {
        Ok(fs::remove_file(self.hook_path(when, subcommand))?)
    }

    /// The arguments of each call so far, such as `reset --force`, oldest first.
    pub fn kubeadm_calls(&self) -> Vec<String> {
        self.calls("kubeadm-calls")
    }

    pub fn systemctl_calls(&self) -> Vec<String> {
        self.calls("systemctl-calls")
    }

    /// Writes the bootstrap kubeconfig, and starts the agent with it in `namespace`, and with `more_args`.
    pub async fn enroll(&self, bootstrap_kubeconfig: &str, namespace: &str, more_args: &[&str]) -> Result<Agent> {
        self.write(BOOTSTRAP_KUBECONFIG, bootstrap_kubeconfig).await?;
        self.start_agent(&enrollment_args(namespace, more_args)).await
    }

    /// Starts an agent as root, with just these arguments.
    pub async fn start_agent(&self, args: &[&str]) -> Result<Agent> {
        self.start_agent_under(&[], args).await
    }

    pub async fn start_agent_as_nobody(&self, args: &[&str]) -> Result<Agent> {
        let nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "HOME=/tmp"];
        self.start_agent_under(&nobody, args).await
    }

    /// Starts an agent through another command, such as `env NAME=value`.
    pub async fn start_agent_under(&self, wrapper: &[&str], args: &[&str]) -> Result<Agent> {
        // An IPC namespace of its own marks all that the agent starts, even what leaves its session.
        let enter = self.enter(&[]);
        let mut command = process::command("unshare");
        command.arg("--ipc").arg(enter.get_program()).args(enter.get_args()).env("HOME", "/root");
        command
            .args(["setpriv", "--bounding-set", DROPPED_CAPABILITIES])
            .args(wrapper)
            .arg("byoh-hostagent")
            .args(args);
        let launcher = Daemon::spawn(&format!("{}/{}", self.id, paths::unique("agent")), &mut command)?;
        let started = async || {
            ensure!(launcher.forked().is_some() || launcher.exited().is_some(), "it has not forked");
            Ok(File::open(format!("/proc/{}/ns/ipc", launcher.pid)).ok())
        };
        let mark = eventually("the agent starts", started).await?;
        let agent = Agent { launcher: Arc::new(launcher), mark: mark.map(Arc::new) };
        self.agents.lock().unwrap_or_else(PoisonError::into_inner).push(agent.clone());
        Ok(agent)
    }

    fn hook_path(&self, when: Hook, subcommand: &str) -> PathBuf {
        let when = match when {
            Hook::Before => "before",
            Hook::After => "after",
        };
        self.shared.join(format!("hooks/{when}-{subcommand}"))
    }

    fn calls(&self, file: &str) -> Vec<String> {
        fs::read_to_string(self.shared.join(file)).unwrap_or_default().lines().map(String::from).collect()
    }
}

/// One run of the agent on a stand-in host. Dropping this does not end it.
#[derive(Clone)]
pub struct Agent {
    launcher: Arc<Daemon>,
    /// Its IPC namespace, held open so that no other gets its number.
    mark: Option<Arc<File>>,
}

#[derive(Debug)]
pub struct AgentExit {
    pub status: ExitStatus,
    /// Standard error and standard output.
    pub log: String,
}

impl Agent {
    pub fn log(&self) -> String {
        self.launcher.log()
    }

    pub fn is_running(&self) -> bool {
        self.launcher.exited().is_none()
    }

    /// Waits for it to end.
    pub async fn wait(&self) -> Result<AgentExit> {
        Ok(AgentExit { status: self.launcher.wait().await?, log: self.log() })
    }

    /// Sends SIGTERM and waits for its end.
    pub async fn stop(&self) -> Result<AgentExit> {
        self.end_with(Signal::SIGTERM).await
    }

    /// `kill -9` of the agent alone: what it started runs on.
    pub async fn kill(&self) -> Result<()> {
        self.end_with(Signal::SIGKILL).await.map(drop)
    }

    /// `kill -9` of the agent and then of all that it started.
    pub async fn kill_with_children(&self) -> Result<()> {
        self.kill().await?;
        eventually("the agent's children end", async || {
            let children = self.processes()?;
            children.iter().for_each(|child| process::send(*child, Signal::SIGKILL));
            ensure!(children.is_empty(), "{children:?} run on");
            Ok(())
        })
        .await
    }

    async fn end_with(&self, signal: Signal) -> Result<AgentExit> {
        if let Some(agent) = self.launcher.forked() {
            process::send(agent, signal);
        }
        self.wait().await
    }

    fn processes(&self) -> Result<Vec<nix::unistd::Pid>> {
        let mark = self.mark.as_ref().context("the agent ended as it started")?.metadata()?.ino();
        let marked = |pid: &_| fs::metadata(format!("/proc/{pid}/ns/ipc")).is_ok_and(|found| found.ino() == mark);
        Ok(process::processes().filter(marked).collect())
    }
}
