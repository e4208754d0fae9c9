//! The demo. Its lab runs in the background, tells the foreground of its steps through a pipe, and holds a lock on
//! `.demo/pid` for as long as any of it lives.

pub mod shell;

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use byoh_lab::{KUBERNETES, Management, Options, Signal, Story, checkout, publish};
use indicatif::ProgressBar;
use kube::config::Kubeconfig;
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, BufReader};

const STEP: &str = "step: ";
const READY: &str = "ready";

fn demo_file(name: &str) -> PathBuf {
    checkout(".demo").join(name)
}

fn is_running() -> bool {
    File::open(demo_file("pid")).is_ok_and(|pid| pid.try_lock().is_err())
}

fn supervisor() -> Result<Pid> {
    Ok(Pid::from_raw(fs::read_to_string(demo_file("pid"))?.parse().context("reading .demo/pid")?))
}

pub async fn up() -> Result<()> {
    ensure!(!is_running(), "the demo is running already; remove it first with `make demo-down`");
    down()?;
    fs::create_dir(demo_file(""))?;
    fs::set_permissions(demo_file(""), fs::Permissions::from_mode(0o755))?;
    let mut pid = File::create(demo_file("pid"))?;
    pid.lock()?;
    let mut lab = tokio::process::Command::new("setsid")
        .arg(std::env::current_exe()?)
        .arg("serve-demo")
        // The lock goes with the descriptor.
        .stdin(pid.try_clone()?)
        .stdout(Stdio::piped())
        .stderr(File::create(demo_file("errors"))?)
        .spawn()?;
    write!(pid, "{}", lab.id().context("the lab has ended")?)?;
    drop(pid);

    let progress = lab.stdout.take().context("no standard output")?;
    tokio::select! {
        ready = show(progress) => if !ready? {
            lab.wait().await?;
            bail!("the demo failed; `make demo-down` removes its logs\n{}", fs::read_to_string(demo_file("errors"))?);
        },
        _ = tokio::signal::ctrl_c() => {
            down()?;
            bail!("interrupted; the demo is gone");
        }
    }
    Ok(())
}

/// Shows the background's steps and text, and says whether it got to its end.
async fn show(progress: tokio::process::ChildStdout) -> Result<bool> {
    let start = Instant::now();
    let mut lines = BufReader::new(progress).lines();
    let mut current: Option<ProgressBar> = None;
    while let Some(line) = lines.next_line().await? {
        if let Some(step) = current.take() {
            step.finish_and_clear();
            println!("✓ {:<66} {:>3} s", step.message(), step.elapsed().as_secs());
        }
        if let Some(step) = line.strip_prefix(STEP) {
            current
                .insert(ProgressBar::new_spinner().with_message(step.to_owned()))
                .enable_steady_tick(Duration::from_millis(120));
        } else if line == READY {
            println!("\nReady in {} s.", start.elapsed().as_secs());
            return Ok(true);
        } else {
            println!("{line}");
        }
    }
    if let Some(step) = current {
        step.finish_and_clear();
        println!("✗ {}", step.message());
    }
    Ok(false)
}

pub fn down() -> Result<()> {
    if is_running() {
        nix::sys::signal::kill(supervisor()?, Signal::SIGTERM).context("stopping the demo")?;
        File::open(demo_file("pid"))?.lock()?;
    }
    if let Ok(logs) = fs::read_link(demo_file("logs")) {
        byoh_lab::remove_lab(&logs)?;
    }
    if demo_file("").exists() {
        fs::remove_dir_all(demo_file(""))?;
    }
    Ok(())
}

pub async fn serve() -> Result<()> {
    symlink(byoh_lab::logs(), demo_file("logs"))?;
    let step = |step: &str| println!("{STEP}{step}");
    step("Start a management cluster, and `clusterctl init -i byoh`");
    let management = Management::start(Options::default()).await?;
    let story = Story::run(&management, "default", KUBERNETES, step).await?;

    share("management.kubeconfig", Kubeconfig::read_from(management.kubeconfig())?, management.address())?;
    share("workload.kubeconfig", Kubeconfig::read_from(story.cluster.kubeconfig())?, story.cluster.address())?;
    symlink(checkout(&format!(".tools/kubernetes-{KUBERNETES}/kubectl")), demo_file("kubectl"))?;
    symlink(checkout(".tools/cluster-api/clusterctl"), demo_file("clusterctl"))?;
    symlink(byoh_lab::binary("byohctl")?, demo_file("byohctl"))?;

    let hosts = management.kubectl(&["get", "byohosts"]).ok().await?;
    let machines = management.kubectl(&["get", "machines"]).ok().await?;
    let nodes = story.cluster.kubectl(&["get", "nodes"]).ok().await?;
    let (answer, cluster) = (story.answer.trim(), Story::CLUSTER);
    println!(
        "
Hosts
{hosts}
Machines
{machines}
Nodes
{nodes}
The pod says: {answer}

Use it:
  export PATH=\"$PWD/.demo:$PATH\" KUBECONFIG=\"$PWD/.demo/management.kubeconfig\"
  kubectl get byohosts
  clusterctl describe cluster {cluster}
  kubectl scale machinedeployment {cluster}-md-0 --replicas 2     # claims the spare host
  kubectl --kubeconfig .demo/workload.kubeconfig get nodes,pods -A

The lab's 10.x addresses work only inside it, and so does a kubeconfig from `clusterctl get kubeconfig`. Go there:
  make demo-shell                 # a shell in the lab's network
  make demo-shell HOST=host-1     # a root shell on a host

Remove it:
  make demo-down
{READY}"
    );
    std::future::pending().await
}

/// Writes the kubeconfig as it is into `inside/`, and beside that one that reaches `server` from outside the lab.
fn share(file: &str, mut kubeconfig: Kubeconfig, server: SocketAddr) -> Result<()> {
    fs::create_dir_all(demo_file("inside"))?;
    write_for_owner(demo_file("inside").join(file), &kubeconfig)?;
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.server = Some(format!("https://{}", publish(server)?));
        cluster.tls_server_name = Some("kubernetes".to_owned());
    }
    write_for_owner(demo_file(file), &kubeconfig)
}

/// Only the checkout's owner may read it.
fn write_for_owner(path: PathBuf, kubeconfig: &Kubeconfig) -> Result<()> {
    serde_json::to_writer_pretty(File::options().write(true).create_new(true).mode(0o600).open(&path)?, kubeconfig)?;
    let owner = fs::metadata(checkout(""))?;
    Ok(chown(path, Some(owner.uid()), Some(owner.gid()))?)
}
