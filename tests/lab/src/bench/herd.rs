//! Thousands of agents with the real client code: they enroll at once, settle, and lose their API server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{Options, Program, Write, apply, eventually_within, http_get, scratch};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::json;
use tokio::time::sleep;

use super::burst::against_patches;
use super::site::{NAMESPACE, Site};
use super::table::{Row, Table, count, percentile, time};
use super::usage::Process;

/// A third of the default `--host-offline-after`.
const PERIOD: Duration = Duration::from_secs(30);
const TIME_TO_RETURN: Duration = Duration::from_secs(45);
/// The default `--host-offline-after`, and some more.
const TIME_TO_BLAME: Duration = Duration::from_secs(100);
const PROJECTED: u32 = 10_000;

/// `long` is the length of the long outage, and of the time for which settled agents are watched.
pub async fn run(table: &mut Table, agents: u32, long: Duration) -> Result<()> {
    let (few, many) = (agents / 10, agents);
    let cpu = [measure(table, few, None).await?, measure(table, many, Some(long)).await?];
    let projected = cpu[1] + cpu[1].saturating_sub(cpu[0]) * PROJECTED.saturating_sub(many) / (many - few);
    let work = format!("The API server's CPU in the {} after a restart", time(TIME_TO_RETURN));
    let measured =
        [(few, cpu[0]), (many, cpu[1])].map(|(agents, cpu)| format!("{} at {} agents", time(cpu), count(agents)));
    table.add(Row::new(
        work,
        format!("{}; on that line {} at {}", measured.join(", "), time(projected), count(PROJECTED)),
    ));
    Ok(())
}

struct Herd<'a> {
    site: &'a Site,
    agents: u32,
    program: Program,
}

/// What a restart is like for others.
struct Restart {
    started: Timestamp,
    ready: Timestamp,
    /// The 99th percentile of an ordinary user's reads.
    slow_read: Duration,
    server_cpu: Duration,
}

/// Returns the API server's CPU after a restart.
async fn measure(table: &mut Table, agents: u32, long: Option<Duration>) -> Result<Duration> {
    let site = Site::start_with(Options::default()).await?;
    let reader = ordinary_user(&site).await?;
    let alone = restart(&site, &reader, Duration::ZERO).await?;
    site.restart_manager(&[]).await?;

    let (herd, took, writes) = Herd::enroll(&site, agents).await?;
    if let Some(long) = long {
        herd.settled(table, long).await?;
    }
    let cpu = herd.outage(table, &reader, Duration::ZERO, &alone).await?;
    if let Some(long) = long {
        herd.outage(table, &reader, long, &alone).await?;
    }
    drop(herd);
    let work = format!("{} hosts enroll at once with one token", count(agents));
    table.add(against_patches(work, took, writes, site.plain_patches(writes, agents).await?));
    Ok(cpu)
}

/// One who is queued in `global-default`, as an administrator outside `system:masters` is.
async fn ordinary_user(site: &Site) -> Result<Client> {
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "reader"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}, "subjects": [{"kind": "User", "name": "reader"}],
    });
    apply(&site.admin, binding).await?;
    byoh_lab::client(&site.management.kubeconfig_for("reader", None)?).await
}

async fn restart(site: &Site, reader: &Client, away: Duration) -> Result<Restart> {
    let mut started = Timestamp::now();
    let stay_away = async {
        sleep(away).await;
        started = Timestamp::now();
    };
    site.management.restart_api_server(stay_away).await?;
    let (ready, start, server) = (Timestamp::now(), Instant::now(), Process::of("kube-apiserver")?);
    let (cpu, mut times, mut turns) = (server.cpu()?, Vec::new(), tokio::time::interval(Duration::from_millis(50)));
    turns.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while start.elapsed() < TIME_TO_RETURN {
        turns.tick().await;
        let (asked, request) = (Instant::now(), http::Request::get(format!("/api/v1/namespaces/{NAMESPACE}")));
        reader.request_text(request.body(Vec::new())?).await?;
        times.push(asked.elapsed());
    }
    Ok(Restart { started, ready, slow_read: percentile(&times, 99), server_cpu: server.cpu()? - cpu })
}

fn is_heartbeat(request: &Write) -> bool {
    request.resource == "leases" && request.code == 200
}

impl<'a> Herd<'a> {
    /// Also returns the time until every host was Available, and how many writes that took.
    async fn enroll(site: &'a Site, agents: u32) -> Result<(Self, Duration, u32)> {
        let directory = scratch("herd")?;
        let token = directory.join("bootstrap.kubeconfig");
        std::fs::write(&token, site.management.bootstrap_kubeconfig(NAMESPACE).await?)?;
        let (start, args) = (Timestamp::now(), [agents.to_string().into(), token.into_os_string(), directory.into()]);
        let program = Program::start("byoh-herd", &args.each_ref().map(|arg| arg.as_os_str()))?;
        let herd = Self { site, agents, program };
        let all = format!(r#"byoh_hosts{{phase="Available",offline="false",cordoned="false"}} {agents}"#);
        let have_arrived = async || {
            let metrics = http_get(site.management.manager().address(8080), "/metrics").await?;
            let hosts: Vec<_> = metrics.lines().filter(|line| line.starts_with("byoh_hosts{")).collect();
            ensure!(hosts.contains(&&*all) || herd.program.ensure_running().is_err(), "{hosts:?}");
            Ok(())
        };
        eventually_within(Duration::from_secs(1800), "all hosts are Available", have_arrived).await?;
        herd.program.ensure_running()?;
        let end = Timestamp::now();
        let writes = site.stored_writes(start, end)?;
        site.until_done(("byohosts", r#""reason":"HeartbeatReceived""#), agents).await?;
        Ok((herd, end.duration_since(start).try_into()?, writes))
    }

    /// Each agent's requests that have reached the API server since then, in order.
    fn requests_since(&self, start: Timestamp) -> Result<Vec<Vec<Write>>> {
        let mut by_agent = HashMap::<_, Vec<_>>::new();
        for request in self.site.management.requests_of_agents()?.into_iter().filter(|it| it.received >= start) {
            by_agent.entry(request.user.clone()).or_default().push(request);
        }
        ensure!(by_agent.len() == usize::try_from(self.agents)?, "only {} agents have been heard", by_agent.len());
        Ok(by_agent.into_values().collect())
    }

    async fn settled(&self, table: &mut Table, length: Duration) -> Result<()> {
        let process = Process::of("byoh-herd")?;
        let (start, before) = (Timestamp::now(), process.traffic()?);
        sleep(length).await;
        let agent_minutes = f64::from(self.agents) * length.as_secs_f64() / 60.0;
        let megabytes = (process.traffic()? - before) as f64 / agent_minutes * 24.0 * 60.0 / 1e6;
        let requests = self.requests_since(start)?.concat().len() as f64 / agent_minutes;
        table.add(
            Row::new("A settled agent", format!("{requests:.2} requests a minute, {megabytes:.1} MB a day"))
                .goal("3 requests, 10 MB", requests <= 3.0 && megabytes <= 10.0),
        );
        Ok(())
    }

    /// Returns the API server's CPU afterwards.
    async fn outage(&self, table: &mut Table, reader: &Client, away: Duration, alone: &Restart) -> Result<Duration> {
        let online_since = self.online_since().await?;
        let Restart { started, ready, slow_read, server_cpu } = restart(self.site, reader, away).await?;
        sleep(TIME_TO_BLAME - TIME_TO_RETURN).await;
        self.program.ensure_running()?;

        let (mut last, mut counts) = (ready, Vec::new());
        for requests in self.requests_since(started)? {
            let first = requests.iter().find(|it| is_heartbeat(it)).context("an agent has not come back")?;
            last = last.max(first.answered);
            // The heartbeats after the first are those of a settled agent.
            counts.push(requests.iter().filter(|it| !is_heartbeat(it)).count() + 1);
        }
        let back = Duration::try_from(last.duration_since(ready))?;
        let most = counts.iter().copied().max().unwrap_or_default();
        let mean = counts.iter().sum::<usize>() as f64 / f64::from(self.agents);
        let blamed = self.online_since().await?.iter().zip(&online_since).filter(|(now, before)| now != before).count();
        let what = if away.is_zero() { "restarts".into() } else { format!("is away for {}", time(away)) };
        let measured = format!(
            "{blamed} hosts called offline; heartbeats back in {}; {mean:.2} requests each, {most} at most",
            time(back)
        );
        table.add(
            Row::new(format!("The API server of {} agents {what}", count(self.agents)), measured)
                .goal(format!("none, {}, 3", time(PERIOD * 3 / 2)), blamed == 0 && back <= PERIOD * 3 / 2 && most <= 3),
        );
        table.add(
            Row::new("An ordinary user's read meanwhile, the 99th percentile", time(slow_read))
                .baseline(format!("{}: no agents", time(alone.slow_read)))
                .goal("2 times", slow_read <= alone.slow_read * 2),
        );
        Ok(server_cpu)
    }

    /// For each host in turn, its condition Online.
    async fn online_since(&self) -> Result<Vec<serde_json::Value>> {
        let hosts: serde_json::Value = serde_json::from_str(&self.site.get("byohosts").await?)?;
        let online = |host: &serde_json::Value| {
            host["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == "Online").cloned()
        };
        hosts["items"]
            .as_array()
            .into_iter()
            .flatten()
            .map(online)
            .collect::<Option<_>>()
            .context("a host lacks Online")
    }
}
