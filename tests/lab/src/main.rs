//! `make demo`, `make demo-down` and `make bench`.
//!
//! The demo's lab runs in the background. It tells the foreground of its steps through a pipe, and holds a lock on
//! `.demo/pid` for as long as any of it lives.

mod bench;

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use byoh_lab::{KUBERNETES, Management, Options, Signal, Story, checkout, publish};
use clap::Parser;
use indicatif::ProgressBar;
use kube::config::Kubeconfig;
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, BufReader};

const STEP: &str = "step: ";
const READY: &str = "ready";

/// A real cluster from plain hosts, in private namespaces on this machine.
#[derive(Parser)]
enum Command {
    /// Build the cluster and leave it running
    Demo,
    /// Remove all that the demo made
    DemoDown,
    /// Measure the programs beside this one, and fail if they miss a goal
    Bench(bench::Settings),
    #[command(hide = true)]
    ServeDemo,
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    byoh_lab::become_root()?;
    match command {
        Command::Demo => tokio::runtime::Runtime::new()?.block_on(up()),
        Command::DemoDown => down().map(|()| println!("The demo is gone.")),
        Command::Bench(settings) => {
            byoh_lab::enter();
            tokio::runtime::Runtime::new()?.block_on(bench::run(settings))
        }
        Command::ServeDemo => {
            byoh_lab::enter();
            tokio::runtime::Runtime::new()?.block_on(serve())
        }
    }
}

fn demo_file(name: &str) -> PathBuf {
    checkout(".demo").join(name)
}

fn is_running() -> bool {
    File::open(demo_file("pid")).is_ok_and(|pid| pid.try_lock().is_err())
}

async fn up() -> Result<()> {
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

fn down() -> Result<()> {
    if is_running() {
        let pid = fs::read_to_string(demo_file("pid"))?.parse().context("reading .demo/pid")?;
        nix::sys::signal::kill(Pid::from_raw(pid), Signal::SIGTERM).context("stopping the demo")?;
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

async fn serve() -> Result<()> {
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

Remove it:
  make demo-down
{READY}"
    );
    std::future::pending().await
}

/// Writes a kubeconfig that reaches `server` from outside the lab, for the checkout's owner alone.
fn share(file: &str, mut kubeconfig: Kubeconfig, server: SocketAddr) -> Result<()> {
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.server = Some(format!("https://{}", publish(server)?));
        cluster.tls_server_name = Some("kubernetes".to_owned());
    }
    let path = demo_file(file);
    serde_json::to_writer_pretty(File::options().write(true).create_new(true).mode(0o600).open(&path)?, &kubeconfig)?;
    let owner = fs::metadata(checkout(""))?;
    Ok(chown(path, Some(owner.uid()), Some(owner.gid()))?)
}
