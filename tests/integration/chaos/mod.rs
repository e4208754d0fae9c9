//! Clusters that scale up and down under a seeded series of faults. `make chaos` runs it at length.
//!
//! The seed fixes the faults and their order. How they interleave with the controllers is up to the machine.

mod fleet;
pub mod watcher;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{Hook, Management, Options};
use futures::future::try_join_all;
use serde_json::json;

use self::fleet::{CLUSTERS, Fleet};
use self::watcher::Watcher;
use crate::accidents::data::{LIST_DATA, OPERATORS_DATA};
use crate::accidents::restores::BACK_UP_STATE;
use crate::cleanup::run;
use crate::proxy::Proxy;
use crate::support::{JOIN, SKIP, Site, cloud_config};

tests![the_promises_hold_under_faults];

/// Notes whose node the host has become, once kubeadm has succeeded.
const NOTE_NODE: &str =
    "grep '\"machine\"' /var/lib/byoh/journal.json | cut -d'\"' -f4 | tee /lab/node-of >>/lab/nodes";
const NOTE_WIPE: &str = "[ ! -e /lab/node-of ] || { cat /lab/node-of >>/lab/wipes; rm /lab/node-of; }";
/// No node controller notices that the Node of an interrupted join is dead, which lets the real kubeadm join again.
const DROP_DEAD_NODE: &str = r#"node() { /opt/lab/kubectl --kubeconfig /lab/workload.kubeconfig "$1" --raw "/api/v1/nodes/$HOSTNAME"; }
    if found=$(node get 2>/dev/null) && [[ $found != *providerID* ]]; then node delete >/dev/null; fi"#;

/// Each bootstrap writes over it.
const REPLACED_FILE: &str = "/etc/from-bootstrap";

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} must be a number")))
}

async fn the_promises_hold_under_faults() -> Result<()> {
    let (faults, seed) = (setting("BYOH_CHAOS_FAULTS", 30)?, setting("BYOH_CHAOS_SEED", 1)?);
    let hosts = usize::try_from(setting("BYOH_CHAOS_HOSTS", 5)?)?;
    // Both managers lead, which no promise may mind.
    let manager_args =
        ["--leader-elect=false", "--host-offline-after=15s", "--release-timeout=20s"].map(Into::into).into();
    // The Nodes are in another cluster, which a restore leaves as it is.
    let (management, workload) =
        futures::try_join!(Management::start(Options { manager_args, ..Options::default() }), crate::shared())?;
    let proxy = Proxy::start(management.address()).await?;
    let manager_flag = format!("--kubeconfig={}", proxy.kubeconfig_for(management.manager())?.display());
    management.manager().start(&[&manager_flag]).await?;
    let rival = management.add_manager(&[&manager_flag]).await?;
    let mut site = Site::empty(&management, "chaos").await?;
    site.token = proxy.reroute(&site.token)?;
    site.apply("Secret", "data", json!({"stringData": {"value": cloud_config(&[JOIN, NOTE_NODE])}})).await?;
    let hosts = try_join_all((0..hosts).map(|_| site.host(&[SKIP]))).await?;
    for host in &hosts {
        host.set_workload_cluster(workload.kubeconfig())?;
        host.set_hook(Hook::Before, "reset", &format!("{NOTE_WIPE}\n{BACK_UP_STATE}"))?;
        host.set_hook(Hook::Before, "join", DROP_DEAD_NODE)?;
        run(host, &format!("touch /lab/nodes /lab/wipes {OPERATORS_DATA}\n{LIST_DATA} >/lab/data")).await?;
        host.write(REPLACED_FILE, "the operator's").await?;
    }

    let watcher = Watcher::start(&site, workload);
    let (managers, random) = ([management.manager(), &rival], fastrand::Rng::with_seed(seed));
    let mut fleet = Fleet {
        site,
        workload,
        hosts,
        managers,
        manager_flag,
        proxy,
        watcher,
        random,
        cut_off: Vec::new(),
        sizes: [0; 2],
    };
    try_join_all(CLUSTERS.map(|name| fleet.add_cluster(name))).await?;
    let (began, mut counts) = (Instant::now(), BTreeMap::<_, u64>::new());
    let most = fleet.hosts.len() / 2;
    for count in 0..faults {
        if count % 8 == 0 {
            let size = if count < 16 { most } else { fleet.random.usize(..=most) };
            fleet.scale((count / 8 % 2).try_into()?, size).await?;
        }
        // A backup follows a scaling, and is restored before the next.
        let kind = match count % 200 {
            8 => management.back_up_etcd().await.map(|()| "etcd backups"),
            15 => fleet.restore_etcd().await.map(|()| "etcd restores"),
            20 | 120 => management.restart_api_server(async {}).await.map(|()| "API server restarts"),
            _ => fleet.fault().await,
        };
        let kind = kind.with_context(|| format!("fault {count} of seed {seed}"))?;
        *counts.entry(kind).or_default() += 1;
        fleet.watcher.check()?;
        if count % 10 == 0 {
            fleet.watcher.check_disks(&fleet.hosts).await?;
        }
        // The pace of the faults; nothing is awaited.
        tokio::time::sleep(Duration::from_millis(fleet.random.u64(..600))).await;
    }
    fleet.hosts.iter().try_for_each(|host| host.set_connected(true))?;
    fleet.proxy.set_round_trip(Duration::ZERO);
    fleet.settle().await?;
    fleet.watcher.check_disks(&fleet.hosts).await?;
    for cluster in 0..CLUSTERS.len() {
        fleet.scale(cluster, 0).await?;
    }
    fleet.settle().await?;
    for host in &fleet.hosts {
        assert_eq!(run(host, LIST_DATA).await?, host.read("/lab/data").await?, "on {}", host.name);
        // A state directory that is rolled back takes the copy of that file with it.
        let is_restored = host.read(REPLACED_FILE).await? == "the operator's";
        ensure!(is_restored || host.exists("/lab/rolled-back").await?, "{} has lost {REPLACED_FILE}", host.name);
    }
    let nodes = fleet.watcher.check_disks(&fleet.hosts).await?;
    let claims = fleet.watcher.check()?;
    eprintln!(
        "seed {seed}: {counts:?} in {} s; {claims} claims, {nodes} nodes made and reset",
        began.elapsed().as_secs()
    );
    ensure!(nodes > 0, "no machine got as far as a node");
    Ok(())
}
