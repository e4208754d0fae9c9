//! Many machines claim hosts at once.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use byoh_lab::Write;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::site::{CLIENTS, OURS, Site, each, host_name, machine_name, patch, path};
use super::table::{Row, Table, count, percentile, time};
use super::usage::Process;

const PATCHES_PER_CLAIM: u32 = 6;
const GOAL: f64 = 1.5;
/// One for each of the manager's workers for machines, hosts and events.
const MOST_IN_FLIGHT: i32 = 16 + 32 + 4;

pub async fn run(table: &mut Table, claims: u32) -> Result<()> {
    let site = Site::start().await?;
    site.add_hosts(0..claims).await?;
    site.management.manager().stop().await?;
    site.add_machines(0..claims).await?;

    let (start, patches) = (Instant::now(), claims * PATCHES_PER_CLAIM);
    let plain = each(0..patches, async |number| plain_patch(&site, number, claims).await);
    let reads_beside_patches = beside_a_reader(&site, plain).await?;
    let baseline = start.elapsed();

    let start = Timestamp::now();
    site.management.manager().start(&[]).await?;
    let reads_beside_claims = beside_a_reader(&site, async { site.until_quiet().await.map(drop) }).await?;
    site.until_claimed(claims).await?;
    let writes = all_writes(&site, start).await?;
    let end = writes.iter().map(|write| write.answered).max().context("the manager wrote nothing")?;
    let took = Duration::try_from(end.duration_since(start))?;

    table.add(against_patches(format!("{0} machines claim {0} hosts", count(claims)), took, patches, baseline));
    let (each, cpu) = (writes.len() as f64 / f64::from(claims), Process::manager()?.cpu()? / claims);
    table.add(Row::new("The manager's cost of each claim", format!("{each:.2} writes, {} of CPU", time(cpu))));
    let most = most_at_once(&writes);
    table.add(Row::new("Its writes in flight, at most", most).goal(MOST_IN_FLIGHT, most <= MOST_IN_FLIGHT));
    table.add(
        Row::new("Another client's read meanwhile, the median", time(percentile(&reads_beside_claims, 50)))
            .baseline(format!("{}: beside the plain patches", time(percentile(&reads_beside_patches, 50)))),
    );
    Ok(())
}

/// For work that is to take little longer than the API server does for as many plain patches as it has writes.
pub fn against_patches(work: String, took: Duration, patches: u32, baseline: Duration) -> Row {
    let ratio = took.div_duration_f64(baseline);
    Row::new(work, format!("{}, {ratio:.2} times the baseline", time(took)))
        .baseline(format!("{}: {} plain patches from {CLIENTS} clients", time(baseline), count(patches)))
        .goal(format!("{GOAL} times"), ratio <= GOAL)
}

/// Changes one field of a machine or of a host's status, in turn. No webhook is called for either.
async fn plain_patch(site: &Site, number: u32, objects: u32) -> Result<()> {
    let (object, value) = (number / 2 % objects, format!("v0.6.{number}-bench"));
    let (rest, change) = match number % 2 {
        0 => (format!("byomachines/{}", machine_name(object)), json!({"metadata": {"annotations": {"bench": value}}})),
        _ => (format!("byohosts/{}/status", host_name(object)), json!({"status": {"agentVersion": value}})),
    };
    patch(&site.admin, &path(OURS, &rest), change).await
}

/// Times four reads a second for as long as the work lasts, by a host, since an administrator is never queued.
async fn beside_a_reader(site: &Site, work: impl Future<Output = Result<()>>) -> Result<Vec<Duration>> {
    let (client, own) = (site.as_host(0).await?, path(OURS, &format!("byohosts/{}", host_name(0))));
    let (mut times, mut turns) = (Vec::new(), tokio::time::interval(Duration::from_millis(250)));
    let read = async {
        loop {
            turns.tick().await;
            let start = Instant::now();
            client.request_text(http::Request::get(&own).body(Vec::new())?).await?;
            times.push(start.elapsed());
        }
    };
    tokio::select! {
        done = work => done?,
        failed = read => return failed,
    }
    Ok(times)
}

/// Events are sent in the background, and count too.
async fn all_writes(site: &Site, start: Timestamp) -> Result<Vec<Write>> {
    let mut writes = site.writes_since(start)?;
    loop {
        site.until_quiet().await?;
        let before = std::mem::replace(&mut writes, site.writes_since(start)?);
        if before.len() == writes.len() {
            return Ok(writes);
        }
    }
}

fn most_at_once(writes: &[Write]) -> i32 {
    // The webhook's questions store nothing, and each is asked on behalf of a write that is counted.
    let writes = writes.iter().filter(|write| write.resource != "subjectaccessreviews");
    let mut steps: Vec<_> = writes.flat_map(|write| [(write.received, 1), (write.answered, -1)]).collect();
    steps.sort();
    let levels = steps.iter().scan(0, |level, (_, step)| {
        *level += step;
        Some(*level)
    });
    levels.max().unwrap_or_default()
}
