//! byohctl among thousands of hosts.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byoh_lab::Output;
use k8s_openapi::jiff::Timestamp;

use super::burst::against_patches;
use super::site::{NAMESPACE, Site};
use super::table::{Row, Table, count, time};
use super::usage::Process;

const MIB: f64 = 64.0;
const LONGEST: Duration = Duration::from_secs(3600);

pub async fn read(table: &mut Table, site: &Site, hosts: u32) -> Result<()> {
    for args in [&["host", "list", "-o", "json"][..], &["doctor"]] {
        let (start, (output, peak)) = (Instant::now(), with_peak_mib(site, args).await?);
        ensure!(args == ["doctor"] || output.status.success(), "{}", output.stderr);
        let lines = count(output.stdout.lines().count().try_into()?);
        table.add(
            Row::new(
                format!("`byohctl {}` among {} hosts", args.join(" "), count(hosts)),
                format!("{peak:.1} MiB, {}, {lines} lines", time(start.elapsed())),
            )
            .goal(format!("{MIB} MiB"), peak <= MIB),
        );
    }
    Ok(())
}

async fn with_peak_mib(site: &Site, args: &[&str]) -> Result<(Output, f64)> {
    let mut run = std::pin::pin!(site.management.byohctl(args).within(LONGEST).into_future());
    let (mut process, mut peak, mut looks) = (None, 0.0, tokio::time::interval(Duration::from_millis(10)));
    loop {
        tokio::select! {
            output = &mut run => {
                ensure!(peak > 0.0, "byohctl was never seen to run");
                return Ok((output?, peak));
            }
            _ = looks.tick() => {
                process = process.or_else(|| Process::of("byohctl").ok());
                peak = process.as_ref().and_then(|process| process.peak_mib().ok()).unwrap_or(peak);
            }
        }
    }
}

pub async fn move_hosts(table: &mut Table, hosts: u32) -> Result<()> {
    let (source, target) = (Site::start().await?, Site::start().await?);
    source.add_hosts(0..hosts).await?;
    let start = Timestamp::now();
    let moving =
        source.management.byohctl(&["move", "-n", NAMESPACE, "--free-hosts", "--no-handover", "--to-kubeconfig"]);
    moving.args([target.management.kubeconfig()]).within(LONGEST).ok().await?;
    let end = Timestamp::now();
    let writes = source.stored_writes(start, end)? + target.stored_writes(start, end)?;
    target.until_done(("byohosts", r#""keyFingerprint""#), hosts).await?;
    drop(source);
    let (work, took) = (format!("`byohctl move` of {} free hosts", count(hosts)), end.duration_since(start));
    table.add(against_patches(work, took.try_into()?, writes, target.plain_patches(writes, hosts).await?));
    Ok(())
}
