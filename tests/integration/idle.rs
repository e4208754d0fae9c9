//! What an idle host costs, in counts that do not depend on the machine. `make bench` has the times.

use anyhow::{Result, ensure};
use byoh_lab::{eventually, http_get};

use crate::support::{SKIP, Site};

tests![a_heartbeat_causes_no_reconcile, an_agent_keeps_one_connection];

async fn a_heartbeat_causes_no_reconcile() -> Result<()> {
    crate::exclusively(async |management| {
        let site = Site::empty(management, "idle").await?;
        // The counters are the whole manager's.
        let flags = ["--host-offline-after=15s", &format!("--namespace={}", site.namespace)];
        management.manager().restart_with_empty_log(&flags).await?;
        let host = site.host(&[SKIP]).await?;
        let passes = async || {
            let metrics = http_get(management.manager().address(8080), "/metrics").await?;
            let counters = metrics.lines().filter(|line| line.starts_with("byoh_reconciles_total{"));
            anyhow::Ok(counters.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum::<u64>())
        };
        site.two_heartbeats(&host.name).await?;
        let before = passes().await?;
        assert_ne!(before, 0);
        site.two_heartbeats(&host.name).await?;
        assert_eq!(passes().await?, before);
        Ok(())
    })
    .await
}

async fn an_agent_keeps_one_connection() -> Result<()> {
    let site = Site::new("connection").await?;
    let host = site.host(&[SKIP]).await?;
    let established = async || {
        let sockets = host.run("cat /proc/net/tcp").ok().await?;
        anyhow::Ok(sockets.lines().filter(|line| line.split_whitespace().nth(3) == Some("01")).count())
    };
    site.two_heartbeats(&host.name).await?;
    eventually("the watch and the heartbeats share a connection", async || {
        let connections = established().await?;
        ensure!(connections == 1, "there are {connections}");
        Ok(())
    })
    .await
}
