//! One namespace is filled with hosts, and measured at a hundredth, a tenth and all of them.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;

use super::site::{self, Site, each};
use super::table::{Row, Table, count, time};
use super::usage::Process;
use super::{ctl, heartbeat, latency};

const MIB_FOR_HOSTS: f64 = 60.0;
const MIB_WITH_MACHINES: f64 = 100.0;
/// Longer than a round of the scheduler, the first of which wakes the ByoCluster.
const SETTLED_AFTER: Duration = Duration::from_secs(5);

pub async fn run(table: &mut Table, hosts: u32) -> Result<()> {
    let site = Site::start().await?;
    site.until_quiet().await?;
    let baseline = format!("{:.1} MiB: no hosts", Process::manager()?.peak_mib()?);
    let memory = |with: String, peak: f64, goal: f64| {
        Row::new(format!("The manager's peak memory, {with}"), format!("{peak:.1} MiB"))
            .baseline(&baseline)
            .goal(format!("{goal} MiB"), peak <= goal)
    };

    site.add_hosts(0..hosts / 100).await?;
    let few = heartbeat::measure(table, &site, hosts / 100).await?;
    let mut many = few;
    for (before, hosts) in [(hosts / 100, hosts / 10), (hosts / 10, hosts)] {
        site.add_hosts(before..hosts).await?;
        let taking_them_up = Process::manager()?.peak_mib()?;
        start(table, &site, hosts).await?;
        let peak = Process::manager()?.peak_mib()?.max(taking_them_up);
        table.add(memory(format!("{} hosts", count(hosts)), peak, MIB_FOR_HOSTS));
        latency::run(table, &site, hosts).await?;
        many = heartbeat::measure(table, &site, hosts).await?;
    }
    heartbeat::advise(table, few, many);
    ctl::read(table, &site, hosts).await?;

    site.add_machines(0..hosts / 2).await?;
    site.until_claimed(hosts / 2).await?;
    let claiming = Process::manager()?.peak_mib()?;
    settled(table, &site, hosts).await?;
    let with = format!("{} hosts with their heartbeats and {} machines", count(hosts), count(hosts / 2));
    table.add(memory(with, Process::manager()?.peak_mib()?.max(claiming), MIB_WITH_MACHINES));
    Ok(())
}

async fn start(table: &mut Table, site: &Site, hosts: u32) -> Result<()> {
    site.management.manager().stop().await?;
    let start = Instant::now();
    site.get("byohosts").await?;
    let (baseline, start) = (start.elapsed(), Instant::now());
    site.management.manager().start(&[]).await?;
    let took = site.until_quiet().await? - start;
    let measured = format!("{}, {} of CPU", time(took), time(Process::manager()?.cpu()?));
    table.add(
        Row::new(format!("The manager starts and looks at each of {} hosts", count(hosts)), measured)
            .baseline(format!("{}: one list of the hosts", time(baseline))),
    );
    Ok(())
}

/// A new manager finds all in order, then every host sends a heartbeat under its own certificate.
async fn settled(table: &mut Table, site: &Site, hosts: u32) -> Result<()> {
    site.management.manager().stop().await?;
    let since = Timestamp::now();
    site.management.manager().start(&[]).await?;
    site.until_quiet_for(SETTLED_AFTER).await?;

    let manager = Process::manager()?;
    let (passes, cpu) = (site.passes().await?, manager.cpu()?);
    each(0..hosts, async |host| site::heartbeat(&site.as_host(host).await?, host).await).await?;
    site.until_quiet_for(SETTLED_AFTER).await?;
    let (passes, cpu) = (site.passes().await? - passes, manager.cpu()? - cpu);
    let writes = site.writes_since(since)?.len();
    let measured = format!("{writes} other writes, {passes} reconciles, {} of the manager's CPU", time(cpu));
    table.add(
        Row::new(format!("A settled fleet sends {} heartbeats", count(hosts)), measured)
            .goal("no write, no reconcile", (writes, passes) == (0, 0)),
    );
    Ok(())
}
