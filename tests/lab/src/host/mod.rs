//! What both kinds of host share: a disk, a name, an address, and namespaces while the power is on.

mod guest;
mod real;
mod snapshot;
mod stand_in;

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

pub use self::guest::{Guest, GuestSpec};
pub use self::real::RealHost;
pub use self::snapshot::Snapshot;
pub use self::stand_in::{Agent, AgentExit, Hook, StandInHost};
use crate::network::Port;
use crate::process::{self, Daemon, Run};
use crate::{cgroup, paths, portable};

/// These would reach past the namespaces, to the machine's kernel.
pub const DROPPED_CAPABILITIES: &str = "-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control,-audit_read";
/// Where `enroll` puts the bootstrap kubeconfig.
pub const BOOTSTRAP_KUBECONFIG: &str = "/etc/byoh/bootstrap-kubeconfig";

/// A host of either kind. It is gone when dropped.
pub struct Host {
    name: String,
    /// Its directory among the logs.
    id: String,
    address: Ipv4Addr,
    /// The tool that holds its root.
    image: &'static str,
    disk: PathBuf,
    systemd: bool,
    /// As `boot.sh` takes them.
    mounts: Vec<String>,
    power: Mutex<Option<Arc<Booted>>>,
}

struct Booted {
    launcher: Daemon,
    init: Pid,
    port: Port,
}

impl Booted {
    /// In a PID namespace, the call that reboots ends the first process as SIGHUP would.
    fn has_asked_to_reboot(&self) -> bool {
        const HANGUP: i32 = Signal::SIGHUP as i32;
        self.launcher
            .exited()
            .is_some_and(|status| status.signal() == Some(HANGUP) || status.code() == Some(128 + HANGUP))
    }
}

impl Host {
    /// Turns it on, and on again whenever it reboots itself.
    async fn start(self) -> Result<Arc<Self>> {
        self.power_on().await?;
        let host = Arc::new(self);
        let (watched, runtime) = (Arc::downgrade(&host), tokio::runtime::Handle::current());
        std::thread::spawn(move || {
            while let Some(host) = watched.upgrade() {
                let is_due = host.power().as_ref().is_some_and(|booted| booted.has_asked_to_reboot());
                if is_due && let Err(error) = runtime.block_on(host.reboot()) {
                    eprintln!("warning: {} did not come back from its reboot: {error:#}", host.name);
                }
                drop(host);
                std::thread::sleep(Duration::from_millis(200));
            }
        });
        Ok(host)
    }

    /// The hostname, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// Runs a bash script as root.
    pub fn run(&self, script: &str) -> Run {
        let mut command = self.enter(&["--ipc"]);
        if self.systemd {
            // Entering alone would keep the lab's cgroups and capabilities. systemd expands `$` unless it is doubled.
            command.args(["systemd-run", "--quiet", "--wait", "--pipe", "--collect", "--setenv=HOME=/root"]);
            command.args(["bash", "-c", &script.replace('$', "$$")]);
        } else {
            command.args(["setpriv", "--bounding-set", DROPPED_CAPABILITIES, "bash", "-c", script]);
        }
        Run::new(command)
    }

    pub async fn read(&self, path: &str) -> Result<String> {
        Run::new(self.enter(&[])).args(["cat", "--", path]).ok().await
    }

    /// Replaces a file atomically, making its directory if need be.
    pub async fn write(&self, path: &str, content: &str) -> Result<()> {
        let script = r#"mkdir -p "${1%/*}/" && cat >"$1.new" && mv "$1.new" "$1""#;
        Run::new(self.enter(&[])).args(["sh", "-c", script, "write", path]).stdin(content).ok().await.map(drop)
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        let script = r#"if [ -e "$1" ]; then echo yes; fi"#;
        Ok(!Run::new(self.enter(&[])).args(["sh", "-c", script, "exists", path]).ok().await?.is_empty())
    }

    /// Pulls its network cable, or plugs it in again.
    pub fn set_connected(&self, connected: bool) -> Result<()> {
        self.power().clone().context("the host is off")?.port.set_connected(connected)
    }

    /// Cuts the power: every process dies, and `/run`, addresses and packet rules are lost. The disk stays.
    pub async fn power_off(&self) -> Result<()> {
        let Some(booted) = self.power().take() else { return Ok(()) };
        booted.port.set_connected(false)?;
        if booted.launcher.exited().is_none() {
            process::send(booted.init, Signal::SIGKILL);
        }
        booted.launcher.wait().await.map(drop)
    }

    pub async fn power_on(&self) -> Result<()> {
        ensure!(self.power().is_none(), "{} is on already", self.name);
        let port = Port::plug(self.address)?;
        let mut command = port.command();
        command.args(["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]);
        if self.systemd {
            // After the fork: on cgroup v2, a launcher that stayed in the host's top cgroup would keep it from passing
            // controllers on.
            let join = r#"while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@""#;
            command.args(["sh", "-ec", join, "join"]).args(cgroup::create()?).args(["--", "unshare", "--cgroup"]);
        }
        command.arg(paths::script("boot.sh")).args(&self.mounts);
        command.args(portable::agent_files()?.iter().map(|(source, target)| mount(source, target, "ro")));
        command.env("BASE", paths::tool(self.image).join("root").canonicalize()?).env("DISK", &self.disk);
        command.env("NAME", &self.name).env("ADDRESS", self.address.to_string());
        command.env("DROPPED_CAPABILITIES", DROPPED_CAPABILITIES);
        command.env("SYSTEMD", if self.systemd { "yes" } else { "" });

        let launcher = Daemon::spawn(&format!("{}/boot", self.id), &mut command)?;
        let what = format!("{} boots", self.name);
        let init = launcher.until(&what, async || launcher.forked().context("it has no first process")).await?;
        let booted = async || Ok(fs::metadata(format!("/proc/{init}/root/run/systemd/private"))?);
        launcher.until(&what, booted).await?;
        *self.power() = Some(Arc::new(Booted { launcher, init, port }));
        if self.systemd {
            Run::new(self.enter(&[])).args(["systemctl", "is-system-running", "--wait"]).await?;
        }
        Ok(())
    }

    pub async fn reboot(&self) -> Result<()> {
        self.power_off().await?;
        self.power_on().await
    }

    /// Boots it from an empty disk, with the same name and address and a new machine ID.
    pub async fn reimage(&self) -> Result<()> {
        self.power_off().await?;
        fs::remove_dir_all(&self.disk)?;
        self.power_on().await
    }

    /// A command that runs its further arguments inside. While the host is off, it fails and says so.
    fn enter(&self, more_namespaces: &[&str]) -> Command {
        let Some(booted) = self.power().clone() else {
            let mut command = process::command("sh");
            command.args(["-c", r#"echo "$0 is off" >&2; exit 255"#, &self.name]);
            return command;
        };
        let mut command = process::command("nsenter");
        command.args(["--target", &booted.init.to_string(), "--mount", "--uts", "--net", "--pid", "--cgroup"]);
        command.args(more_namespaces).env("HOME", "/root");
        if self.systemd {
            // nsenter would stop with its child and never reap it, so a shutdown, which stops every process for a
            // moment, would wait for ever.
            command.args(["--no-fork", "sh", "-c", r#""$@"; exit"#, "enter"]);
        }
        command
    }

    fn power(&self) -> MutexGuard<'_, Option<Arc<Booted>>> {
        self.power.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.power().take();
        // Whatever dying processes still write goes with the lab.
        let _ = fs::remove_dir_all(&self.disk);
    }
}

fn mount(source: &Path, target: &str, mode: &str) -> String {
    format!("{}:{target}:{mode}", source.display())
}

/// The arguments with which an agent enrolls into `namespace`, followed by `more`.
fn enrollment_args<'a>(namespace: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    [&["--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG, "--namespace", namespace], more].concat()
}
