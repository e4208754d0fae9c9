//! From a new Machine to a Ready Node, on real hosts behind a slow link.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{KUBERNETES, Management, Options, RealHost, Workload, api, eventually, link};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::site::{CORE, MANAGER, NAMESPACE, OURS};
use super::table::{Row, Table, time};

pub const BITS_PER_SECOND: f64 = 100e6;
const CLUSTER: &str = "site";
const LONGEST: Duration = Duration::from_secs(1200);

pub async fn run(table: &mut Table) -> Result<()> {
    let management = Management::start(Options::default()).await?;
    let first = available_host(&management, "first").await?;
    let cluster = Workload::create(&management, NAMESPACE, CLUSTER, KUBERNETES, 0).await?;
    cluster.wait_for_nodes(1).await?;
    let site = Site {
        nodes: api(&cluster.client().await?, "v1", "Node", None),
        machines: api(&management.client(), CORE, "Machine", Some(NAMESPACE)),
        management: &management,
    };
    let (by_hand, _other) = site.join_by_hand(&first).await?;
    let mut add = |work: &str, join: Join, allowance: Duration, goal: &str| {
        let measured = format!("{}, {:.0} MB fetched", time(join.took), join.bytes as f64 / 1e6);
        table.add(
            Row::new(work, measured)
                .baseline(format!("{}: `kubeadm join` by hand", time(by_hand)))
                .goal(format!("{}, {goal}", time(by_hand + allowance)), join.took <= by_hand + allowance),
        );
        table.add(Row::new("Where that time goes", join.timeline));
    };

    link::limit(Some(BITS_PER_SECOND));
    let bare = available_host(&management, "bare").await?;
    let join = site.join(&bare, &["scale", "machinedeployments", "--all", "--replicas=1"]).await?;
    let allowance = Duration::from_secs_f64(1.1 * join.bytes as f64 * 8.0 / BITS_PER_SECOND);
    add("A Machine to a Ready Node on a bare host", join, allowance, "the baseline and 1.1 times the transfer");

    let workers = "--selector=cluster.x-k8s.io/deployment-name";
    let join = site.join(&bare, &["delete", "machines", workers, "--wait=false"]).await?;
    add(
        "A deleted Machine to its replacement's Node on the same host",
        join,
        Duration::from_secs(5),
        "the baseline and 5 s",
    );

    let spare = available_host(&management, "spare").await?;
    let warm = json!({"spec": {"prepareSpareHosts": true}}).to_string();
    management.kubectl(&["patch", "byocluster", CLUSTER, "--type=merge", "--patch", &warm]).ok().await?;
    until_host(&management, "spare", |it| {
        it["status"]["agent"]["preparedVersions"].is_array() && it["spec"]["operation"].is_null()
    })
    .await?;
    let join = site.join(&spare, &["scale", "machinedeployments", "--all", "--replicas=2"]).await?;
    add("A Machine to a Ready Node on a prepared spare host", join, Duration::from_secs(2), "the baseline and 2 s");
    link::limit(None);
    Ok(())
}

pub async fn available_host(management: &Management, name: &str) -> Result<RealHost> {
    let host = RealHost::boot_bare(name).await?;
    host.enroll(&management.bootstrap_kubeconfig(NAMESPACE).await?, NAMESPACE, &[]).await?;
    until_host(management, name, |host| host["status"]["phase"] == "Available").await?;
    Ok(host)
}

async fn until_host(management: &Management, name: &str, holds: impl Fn(&serde_json::Value) -> bool) -> Result<()> {
    let hosts = api(&management.client(), OURS, "ByoHost", Some(NAMESPACE));
    eventually(&format!("host {name} is ready"), async || {
        let host = hosts.get(name).await?.data;
        ensure!(holds(&host), "{}", host["status"]);
        Ok(())
    })
    .await
}

pub fn has_condition(object: &DynamicObject, r#type: &str) -> bool {
    let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == r#type && condition["status"] == "True")
}

/// Looks often, so that it can tell when the condition began to hold.
pub async fn when(what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<Timestamp> {
    let (start, mut looks) = (Instant::now(), tokio::time::interval(Duration::from_millis(200)));
    looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while !holds().await? {
        ensure!(start.elapsed() < LONGEST, "waited in vain for: {what}");
        looks.tick().await;
    }
    Ok(Timestamp::now())
}

struct Site<'a> {
    management: &'a Management,
    nodes: Api<DynamicObject>,
    machines: Api<DynamicObject>,
}

struct Join {
    took: Duration,
    bytes: u64,
    timeline: String,
}

impl Site<'_> {
    /// The time until the Node is Ready, on a host that has the binaries and the images.
    async fn join_by_hand(&self, control_plane: &RealHost) -> Result<(Duration, RealHost)> {
        let host = RealHost::boot("by-hand", KUBERNETES).await?;
        let images = "ctr -n k8s.io images list -q | grep -E '/(pause|kube-proxy|busybox):'";
        let pull = host.run("xargs -n 1 ctr -n k8s.io images pull --plain-http");
        pull.stdin(control_plane.run(images).ok().await?).ok().await?;
        let join = control_plane.run("kubeadm token create --print-join-command").ok().await?;
        let start = Timestamp::now();
        host.run(&join).ok().await?;
        let ready = when("the Node is Ready", async || self.is_ready(&host, None).await).await?;
        Ok((ready.duration_since(start).try_into()?, host))
    }

    async fn is_ready(&self, host: &RealHost, old_uid: Option<&String>) -> Result<bool> {
        let node = self.nodes.get_opt(host.name()).await?;
        Ok(node.is_some_and(|node| node.metadata.uid.as_ref() != old_uid && has_condition(&node, "Ready")))
    }

    /// Runs kubectl, and times the host's new Node from the first Machine that is made or deleted.
    async fn join(&self, host: &RealHost, kubectl: &[&str]) -> Result<Join> {
        let old_uid = self.nodes.get_opt(host.name()).await?.and_then(|node| node.uid());
        let (asked, sent) = (Timestamp::now(), link::sent());
        self.management.kubectl(kubectl).ok().await?;
        let ready = when("the Node is Ready", async || self.is_ready(host, old_uid.as_ref()).await).await?;
        let is_linked = |machine: &DynamicObject| {
            machine.metadata.deletion_timestamp.is_none() && machine.data["status"]["nodeRef"]["name"] == host.name()
        };
        let has_machine = async || Ok(self.machines.list(&ListParams::default()).await?.iter().any(is_linked));
        let linked = when("a Machine has the Node", has_machine).await?;

        let mut events = vec![(ready, "Node Ready".to_owned()), (linked, "linked".into())];
        for write in self.management.writes()?.into_iter().filter(|it| it.received >= asked && it.code < 300) {
            match (&*write.verb, &*write.resource) {
                ("delete", "machines") if write.user == "admin" => events.push((write.received, "deleted".into())),
                ("create" | "patch", "machines") if write.code == 201 => {
                    events.push((write.received, "Machine".into()))
                }
                ("create", "secrets") if write.user.contains("kubeadm-bootstrap") => {
                    events.push((write.received, "bootstrap data".into()))
                }
                ("create", "k8sinstallerconfigs") if write.user == MANAGER => {
                    events.push((write.received, "claimed".into()))
                }
                _ => {}
            }
        }
        events.extend(agents_steps(host).await?.into_iter().filter(|(at, _)| (asked..linked).contains(at)));
        events.sort();
        let start = events.first().context("nothing has happened")?.0;
        let shown = events.iter().map(|(at, what)| format!("{:.1} {what}", at.duration_since(start).as_secs_f64()));
        let timeline = format!("In seconds: {}", Vec::from_iter(shown).join(", "));
        Ok(Join { took: linked.duration_since(start).try_into()?, bytes: link::sent() - sent, timeline })
    }
}

/// When each of the agent's steps began, by its log.
pub async fn agents_steps(host: &RealHost) -> Result<Vec<(Timestamp, String)>> {
    let log = host.run("journalctl --unit byoh-hostagent --output short-unix --no-pager").ok().await?;
    let step = |line: &str| {
        let name = line.split_once(" step: ")?.1.split(|c: char| !c.is_ascii_alphabetic()).next()?;
        let since_1970 = Duration::try_from_secs_f64(line.split(' ').next()?.parse().ok()?).ok()?;
        Some((Timestamp::UNIX_EPOCH + since_1970, name.to_owned()))
    };
    Ok(log.lines().filter_map(step).collect())
}
