//! The built-in installer on a bare host.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use byoh_lab::{KUBERNETES, Management, Options, RealHost, Workload, eventually};

use super::join::agents_steps;
use super::table::{Row, Table, time};

const WARM_ROUNDS: usize = 5;
const WARM_TARGET: Duration = Duration::from_secs(5);

/// Claims one bare host again and again. Its first installation fills the cache.
pub async fn run(table: &mut Table) -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let host = RealHost::boot_bare("host").await?;
    host.enroll(&management.bootstrap_kubeconfig("default").await?, "default", &[]).await?;
    let mut times = Vec::new();
    for round in 0..=WARM_ROUNDS {
        let name = format!("round-{round}");
        let cluster = Workload::create(&management, "default", &name, KUBERNETES, 0).await?;
        let ended = async || installations(&host).await?.get(round).copied().context("it has not ended");
        times.push(eventually("the installation ends", ended).await?);
        management.kubectl(&["delete", "cluster", &name, "--timeout=5m"]).ok().await?;
        cluster.wait_for_hosts(&["Available"]).await?;
    }
    let log = host.agent_log().await?;
    ensure!(!log.contains("K8sComponentsInstallationFailed"), "an installation failed:\n{log}");

    let cold = times.remove(0);
    times.sort();
    let median = times[WARM_ROUNDS / 2];
    table.add(Row::new(format!("Installing Kubernetes {KUBERNETES} from a mirror on this machine"), time(cold)));
    let goal = format!("under {}", time(WARM_TARGET));
    table.add(Row::new("Installing it from the cache, the median", time(median)).goal(goal, median < WARM_TARGET));
    Ok(())
}

/// By the agent's log, the time from each installation's start to the step that follows it.
async fn installations(host: &RealHost) -> Result<Vec<Duration>> {
    let steps = agents_steps(host).await?;
    let installations = steps.windows(2).filter(|pair| pair[0].1 == "Install");
    installations.map(|pair| Ok(pair[1].0.duration_since(pair[0].0).try_into()?)).collect()
}
