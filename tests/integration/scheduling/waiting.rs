//! Machines that wait: their order, and what their waiting costs.

use std::time::Instant;

use anyhow::{Result, ensure};
use byoh_lab::{Management, Options, eventually};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{ZONE, host, label, machine, until_picked};
use crate::support::{CLUSTER, Site, text};

tests![the_order_outlasts_a_restart_and_the_old_core_gets_a_map, a_changing_diagnosis_causes_few_writes];

fn from_pool(pool: &str) -> Value {
    json!({"selector": {"matchLabels": {"pool": pool}}})
}

/// Returns once a machine that is made now would count as younger.
async fn waiting_machine(site: &Site<'_>, name: &str, labels: Value) -> Result<()> {
    machine(site, name, from_pool("none"), json!({"metadata": {"labels": labels}})).await?;
    site.until_reason("ByoMachine", name, "BYOHostsUnavailable", "").await?;
    let created: Timestamp = text(&site.get("ByoMachine", name).await?["metadata"]["creationTimestamp"]).parse()?;
    eventually("the next second has begun", async || {
        ensure!(Timestamp::now().as_second() > created.as_second());
        Ok(())
    })
    .await
}

async fn the_order_outlasts_a_restart_and_the_old_core_gets_a_map() -> Result<()> {
    let management = Management::start(Options { old_core: true, ..Options::default() }).await?;
    let site = Site::on(&management, "order").await?;
    let labels = format!("pool=a,{ZONE}=north");
    let first = host(&site, "host", &labels).await?;
    let map = json!({"north": {"controlPlane": true}});
    site.until("Cluster", CLUSTER, "has the domain", |cluster| cluster["status"]["failureDomains"] == map).await?;

    // Neither names nor ages give the order by themselves.
    let plane = json!({"cluster.x-k8s.io/control-plane": ""});
    for (name, labels) in [("picky", &plane), ("old", &json!({})), ("new", &json!({})), ("plane", &plane)] {
        waiting_machine(&site, name, labels.clone()).await?;
    }
    management.manager().stop().await?;
    for name in ["old", "new", "plane"] {
        site.patch("ByoMachine", name, json!({"spec": from_pool("a")})).await?;
    }
    management.manager().start(&[]).await?;
    let holder = async |host: &str| {
        let host = site.until("ByoHost", host, "is claimed", |host| host["spec"]["claim"].is_object()).await?;
        anyhow::Ok(host["spec"]["claim"]["byoMachine"].clone())
    };
    assert_eq!(holder(&first.name).await?, "plane");

    let second = site.enroll(site.boot("host").await?, &[crate::support::SKIP, "--label=pool=a"]).await?;
    assert_eq!(holder(&second.name).await?, "old");
    // A machine that is paused holds up no other.
    site.patch("ByoMachine", "picky", json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}})).await?;
    site.patch("ByoMachine", "picky", json!({"spec": from_pool("a")})).await?;
    let third = site.enroll(site.boot("host").await?, &[crate::support::SKIP, "--label=pool=a"]).await?;
    assert_eq!(until_picked(&site, "new").await?, third.name);
    Ok(())
}

async fn a_changing_diagnosis_causes_few_writes() -> Result<()> {
    let (site, machines) = (Site::new("tally").await?, ["m1", "m2", "m3"]);
    let small = host(&site, "host", "pool=a").await?;
    let mut wishes = from_pool("a");
    wishes["minResources"] = json!({"memory": "1Ei"});
    let until_told = async |diagnosis: &str| {
        for name in machines {
            site.until_reason("ByoMachine", name, "BYOHostsUnavailable", diagnosis).await?;
        }
        anyhow::Ok(())
    };
    for name in machines {
        machine(&site, name, wishes.clone(), json!({})).await?;
    }
    until_told("0 of 1 hosts fit: 1 has under 1Ei of memory").await?;

    // Each of these makes a tally that was never seen before.
    let (start, before) = (Instant::now(), site.management.writes()?.len());
    for number in 0..40 {
        site.apply("ByoHost", &format!("planned-{number}"), json!({})).await?;
    }
    label(&site, &small.name, json!({"pool": "b"})).await?;
    until_told("0 of 41 hosts fit: 41 not matching the selector").await?;

    let writes = site.management.writes()?.split_off(before);
    let rounds = usize::try_from(start.elapsed().as_secs() / 3)? + 1;
    let ours = || writes.iter().filter(|it| it.namespace == site.namespace && it.user.contains("byoh-controller"));
    for name in machines {
        let count = ours().filter(|it| it.resource == "byomachines" && it.name == name && it.code == 200).count();
        assert!((1..=rounds).contains(&count), "{count} writes to {name} in {rounds} rounds");
    }
    let events =
        site.api("Event").list(&kube::api::ListParams::default().fields("reason=ByoHostSelectionFailed")).await?;
    assert!(events.items.len() <= machines.len(), "{}", json!(events.items));
    Ok(())
}
