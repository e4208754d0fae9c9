//! The real agent on a host that waits for a claim, which is when it looks around most.

use std::time::Duration;

use anyhow::{Result, ensure};
use byoh_lab::{Management, Options, StandInHost, eventually};

use super::table::{Row, Table, time};
use super::usage::Process;

/// Long enough for everything that the agent does by the clock.
const SECONDS: u32 = 60;
const MIB: f64 = 12.0;
/// A thousandth of a core, the least that `top` shows.
const CPU: Duration = Duration::from_millis(SECONDS as u64);

pub async fn run(table: &mut Table) -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let host = StandInHost::boot("idle").await?;
    let token = management.bootstrap_kubeconfig("default").await?;
    let running = host.enroll(&token, "default", &["--skip-installation"]).await?;
    let is_online = async || {
        let wait = ["wait", "byohost/idle", "--for=condition=Ready", "--timeout=0"];
        management.kubectl(&wait).ok().await
    };
    eventually("the host is Available", is_online).await?;

    let agent = Process::of("byoh-hostagent")?;
    let (before, mut connections, mut looks) = (agent.cpu()?, 0, tokio::time::interval(Duration::from_secs(1)));
    looks.tick().await;
    for _ in 0..SECONDS {
        looks.tick().await;
        connections = connections.max(agent.connections()?);
    }
    let (cpu, peak) = (agent.cpu()? - before, agent.peak_mib()?);
    ensure!(!running.log().contains("no heartbeat"), "the agent was cut off:\n{}", running.log());
    table
        .add(Row::new("An idle agent's peak memory", format!("{peak:.1} MiB")).goal(format!("{MIB} MiB"), peak <= MIB));
    table.add(Row::new("Its connections, at most", connections).goal(1, connections == 1));
    table.add(Row::new(format!("Its CPU in {SECONDS} s"), time(cpu)).goal(format!("under {}", time(CPU)), cpu < CPU));
    Ok(())
}
