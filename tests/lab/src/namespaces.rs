//! Getting into the lab, and leaving nothing behind.
//!
//! The process that calls [`enter`] stays outside as a supervisor. It runs itself again in private namespaces, where the
//! kernel ends every process and undoes every mount and link when that copy exits, and then removes files and cgroups.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, exit};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use tokio::signal::unix::{SignalKind, signal};

use crate::{cgroup, network, paths};

/// Set inside the lab, to the directory that holds its `logs` and its `state`.
const DIRECTORY_VARIABLE: &str = "BYOH_LAB_DIRECTORY";
const DIRECTORY_PREFIX: &str = "byoh-lab-";
/// Unlike `/tmp`, this is on a disk, and a real host takes a gigabyte.
const PARENT: &str = "/var/tmp";
pub const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

/// Moves the program into a lab of its own. Call it first in `main`, before any thread starts.
///
/// It returns only inside the lab. Where no lab can run, it says why and exits.
pub fn enter() {
    let entered = match env::var_os(DIRECTORY_VARIABLE) {
        Some(directory) => furnish(directory.into()),
        None => supervise().map(|code| exit(code)),
    };
    if let Err(error) = entered {
        eprintln!("error: {error:#}");
        exit(1);
    }
}

/// Runs the program again through `sudo`, unless it is root already.
pub fn become_root() -> Result<()> {
    if nix::unistd::geteuid().is_root() {
        return Ok(());
    }
    let kept = env::vars().filter(|(name, _)| {
        ["CI", "TERM"].contains(&name.as_str()) || name.starts_with("RUST_") || name.starts_with("BYOH_")
    });
    let error = Command::new("sudo")
        .args(["--prompt", "The lab needs root for its namespaces. Password for %p: ", "env"])
        .args(kept.map(|(name, value)| format!("{name}={value}")))
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("the lab needs root; run this as root, or install sudo")
}

/// Where every process of this lab logs. It is kept when the program fails.
pub fn logs() -> PathBuf {
    directory().join("logs")
}

/// A directory on disk that goes with the lab.
pub(crate) fn state() -> PathBuf {
    directory().join("state")
}

pub(crate) fn directory() -> &'static Path {
    DIRECTORY.get().expect("call byoh_lab::enter() first")
}

fn supervise() -> Result<i32> {
    paths::check_tools()?;
    become_root()?;
    load_modules()?;
    remove_abandoned_labs();

    let directory = tempfile::Builder::new().prefix(DIRECTORY_PREFIX).tempdir_in(PARENT)?.keep();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755))?;
    let in_use = File::open(&directory)?;
    in_use.lock()?;
    fs::create_dir(directory.join("logs"))?;
    fs::create_dir(directory.join("state"))?;
    fs::set_permissions(directory.join("state"), fs::Permissions::from_mode(0o700))?;

    let code = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run_inside(&directory))?;
    remove_state(&directory)?;
    if code == 0 {
        fs::remove_dir_all(&directory)?;
    } else {
        eprintln!("The lab's logs are kept in {}", directory.join("logs").display());
    }
    Ok(code)
}

async fn run_inside(directory: &Path) -> Result<i32> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut command = tokio::process::Command::new("setpriv");
    command
        .args(["--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        // A shell stays the first process, because that one must reap orphans.
        .args(["sh", "-c", r#""$@"; exit $?"#, "lab"])
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(DIRECTORY_VARIABLE, directory)
        .env("PATH", paths::SYSTEM_PATH);
    for variable in PROXY_VARIABLES {
        command.env_remove(variable);
    }
    let mut lab = command.spawn()?;
    tokio::select! {
        status = lab.wait() => return Ok(status?.code().unwrap_or(1)),
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
    }
    lab.kill().await?;
    Ok(130)
}

/// Hosts cannot load modules, and these are not loaded on demand. `hack/check-machine.sh` has seen that they exist.
fn load_modules() -> Result<()> {
    let bridge_filter = Path::new("/proc/sys/net/bridge");
    if bridge_filter.exists() || !Path::new("/proc/modules").exists() {
        return Ok(());
    }
    let mut modprobe = Command::new("modprobe");
    let loaded =
        modprobe.args(["--all", "br_netfilter", "nf_conntrack", "overlay"]).env("PATH", paths::SYSTEM_PATH).status();
    ensure!(loaded.is_ok_and(|status| status.success()), "cannot load br_netfilter; run hack/check-machine.sh");
    // The module starts filtering on the machine's own bridges too, which could cut its virtual machines off.
    for family in ["arptables", "iptables", "ip6tables"] {
        fs::write(bridge_filter.join(format!("bridge-nf-call-{family}")), "0")?;
    }
    Ok(())
}

/// Clears up after supervisors that were killed outright.
fn remove_abandoned_labs() {
    for entry in fs::read_dir(PARENT).into_iter().flatten().flatten() {
        if is_lab(&entry.path())
            && entry.path().join("state").exists()
            && let Ok(directory) = File::open(entry.path())
            && directory.try_lock().is_ok()
            && let Err(error) = remove_state(&entry.path())
        {
            eprintln!("warning: {error:#}");
        }
    }
}

/// Removes what is left of the lab that had these logs, and has ended.
pub fn remove_lab(logs: &Path) -> Result<()> {
    let directory = logs.parent().filter(|directory| is_lab(directory));
    let Some(directory) = directory else { return Ok(()) };
    if directory.join("state").exists() {
        remove_state(directory)?;
    }
    Ok(fs::remove_dir_all(directory)?)
}

/// Anyone can make directories beside the labs, so the name alone is not enough.
fn is_lab(directory: &Path) -> bool {
    directory.parent() == Some(Path::new(PARENT))
        && directory.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DIRECTORY_PREFIX))
        && directory.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == 0)
}

fn remove_state(directory: &Path) -> Result<()> {
    let state = directory.join("state");
    cgroup::remove_recorded(&state)?;
    fs::remove_dir_all(&state).with_context(|| format!("removing {}", state.display()))
}

fn furnish(directory: PathBuf) -> Result<()> {
    // Mounting over /run would harm the machine if the variable had merely leaked into another environment.
    ensure!(std::process::id() < 10, "{DIRECTORY_VARIABLE} is set outside a lab; unset it");
    DIRECTORY.set(directory).ok().context("the lab was entered twice")?;
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), Some("mode=755"))
        .context("mounting a private /run")?;
    network::create()
}
