//! One claim at a time, on a manager with nothing else to do.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{api, eventually};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, DynamicObject, WatchEvent, WatchParams};
use serde_json::{Value, json};

use super::site::{CORE, NAMESPACE, OURS, Site, host_name, patch, path};
use super::table::{Row, Table, count, percentile, time};

const ROUNDS: usize = 21;
const GOAL: Duration = Duration::from_millis(30);
const TIMEOUT: Duration = Duration::from_secs(60);

struct Claim {
    host: String,
    id: Value,
    seen: Instant,
}

/// Changes to hosts, from now on.
struct Hosts(BoxStream<'static, kube::Result<WatchEvent<DynamicObject>>>);

/// Leaves every host free again.
pub async fn run(table: &mut Table, site: &Site, hosts: u32) -> Result<()> {
    let mut changes = Hosts::watch(site).await?;
    let (mut new, mut freed, mut baseline) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let (first, second) = (format!("first-{hosts}-{round}"), format!("second-{hosts}-{round}"));
        site.add_machine(&first, &json!({})).await?;
        let created = Instant::now();
        let claim = changes.claim_of(&first).await?;
        new.push(claim.seen - created);

        let host: Value = serde_json::from_str(&site.get(&format!("byohosts/{}", claim.host)).await?)?;
        let only_that_host = json!({"selector": {"matchLabels": {"slot": host["metadata"]["labels"]["slot"]}}});
        site.add_machine(&second, &only_that_host).await?;
        until_it_says(site, &format!("byomachines/{second}"), "BYOHostsUnavailable").await?;
        let free = release(site, &mut changes, &first, &claim).await?;
        let claim = changes.claim_of(&second).await?;
        freed.push(claim.seen - free);

        release(site, &mut changes, &second, &claim).await?;
        until_it_says(site, &format!("byohosts/{}", claim.host), r#""phase":"Available""#).await?;
        baseline.push(two_patches(site, round).await?);
    }
    let baseline = format!("{}: two patches in a row", time(percentile(&baseline, 50)));
    let first = format!("The first claim of a new manager among {} hosts, which connects to the cluster", count(hosts));
    table.add(Row::new(first, time(new[0])));
    for (what, times) in [("A new machine", new), ("A freed host", freed)] {
        let (work, median) =
            (format!("{what} to its claim among {} hosts, the median", count(hosts)), percentile(&times, 50));
        table.add(Row::new(work, time(median)).baseline(&baseline).goal(time(GOAL), median <= GOAL));
    }
    Ok(())
}

/// Removes a machine and releases its host, as an operator and the agent would. Returns when the host was seen free.
async fn release(site: &Site, changes: &mut Hosts, machine: &str, claim: &Claim) -> Result<Instant> {
    for (api_version, kind) in [(CORE, "Machine"), (OURS, "ByoMachine")] {
        // The garbage collector may be first to the ByoMachine.
        match api(&site.admin, api_version, kind, Some(NAMESPACE)).delete(machine, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            deleted => drop(deleted?),
        }
    }
    let host = format!("byohosts/{}", claim.host);
    until_it_says(site, &host, r#""phase":"Orphaned""#).await?;
    let request = json!({"spec": {"claim": {"release": {"requestedAt": Timestamp::now().to_string()}}}});
    patch(&site.admin, &path(OURS, &host), request).await?;
    until_it_says(site, &host, r#""phase":"Releasing""#).await?;
    let answer = json!({"status": {"agent": {"released": claim.id}}});
    patch(&site.admin, &path(OURS, &format!("{host}/status")), answer).await?;
    let is_free = |host: &DynamicObject| {
        host.data["spec"]["claim"].is_null() && host.data["status"]["agent"]["released"] == claim.id
    };
    changes.next(is_free).await.context("waiting for the host to be freed")?;
    Ok(Instant::now())
}

async fn until_it_says(site: &Site, object: &str, text: &str) -> Result<()> {
    let says = async || {
        let found = site.get(object).await?;
        ensure!(found.contains(text), "{found}");
        Ok(())
    };
    eventually(&format!("{object} has {text}"), says).await
}

/// A claim takes two writes, of which the second waits for the first.
async fn two_patches(site: &Site, round: usize) -> Result<Duration> {
    let start = Instant::now();
    for host in 0..2 {
        let status = path(OURS, &format!("byohosts/{}/status", host_name(host)));
        patch(&site.admin, &status, json!({"status": {"agentVersion": format!("v0.6.{round}-bench")}})).await?;
    }
    Ok(start.elapsed())
}

impl Hosts {
    async fn watch(site: &Site) -> Result<Self> {
        let now: Value = serde_json::from_str(&site.get("byohosts?limit=1").await?)?;
        let version = now["metadata"]["resourceVersion"].as_str().context("the list has no version")?;
        let hosts = api(&site.admin, OURS, "ByoHost", Some(NAMESPACE));
        Ok(Self(hosts.watch(&WatchParams::default(), version).await?.boxed()))
    }

    async fn next(&mut self, wanted: impl Fn(&DynamicObject) -> bool) -> Result<DynamicObject> {
        loop {
            match tokio::time::timeout(TIMEOUT, self.0.try_next()).await??.context("the watch has ended")? {
                WatchEvent::Modified(host) if wanted(&host) => return Ok(host),
                _ => {}
            }
        }
    }

    async fn claim_of(&mut self, machine: &str) -> Result<Claim> {
        let claimed = self.next(|host| host.data["spec"]["claim"]["byoMachine"] == machine).await;
        let host = claimed.with_context(|| format!("waiting for the claim of {machine}"))?;
        let id = host.data["spec"]["claim"]["id"].clone();
        Ok(Claim { host: host.metadata.name.unwrap_or_default(), id, seen: Instant::now() })
    }
}
