//! Go agents under our manager: what they may do, and their traps.

use anyhow::{Result, ensure};
use byoh_lab::eventually;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use serde_json::{Value, json};

use super::go_agent::{BOOTSTRAPPED, GoAgent, INSTALLED, PREFIX, mark};
use crate::support::{JOIN, OURS, SKIP, Site, cloud_config, condition, text};

tests![
    one_that_skips_installation_is_claimed_reset_and_claimed_again,
    it_reaches_only_its_own_host_and_its_own_fields,
    a_lost_status_resets_no_node,
    a_release_in_the_middle_of_its_bootstrap_still_resets,
    its_late_cleanup_erases_no_claim,
    the_built_in_installer_asks_for_the_new_agent,
];

pub async fn built_in_installer(site: &Site<'_>) -> Result<Value> {
    site.apply("K8sInstallerConfigTemplate", "t", json!({"spec": {"template": {"spec": {}}}})).await?;
    Ok(json!({"installerRef": {"apiVersion": OURS, "kind": "K8sInstallerConfigTemplate", "name": "t"}}))
}

async fn node<'a>(site: &'a Site<'a>) -> Result<GoAgent<'a>> {
    let agent = GoAgent::adopted(site, true).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    agent.until_running("m").await?;
    Ok(agent)
}

async fn one_that_skips_installation_is_claimed_reset_and_claimed_again() -> Result<()> {
    let site = Site::new("go-claim").await?;
    let agent = node(&site).await?;
    let host = site.get("ByoHost", &agent.name).await?;
    assert_eq!(
        (&host["spec"]["identity"], &condition(&host, "Online")["status"]),
        (&json!({"legacy": true}), &json!("True"))
    );
    agent.release("m").await?;

    // As in v0.5.0's template, which such hosts ignore.
    site.machine("next", built_in_installer(&site).await?, &cloud_config(&[JOIN])).await?;
    agent.until_running("next").await?;
    let drain = site.management.byohctl(&["host", "drain", &agent.name, "--yes", "-n", &site.namespace]);
    futures::try_join!(drain.ok(), agent.until_phase("Available"))?;
    assert_eq!(*agent.ran.borrow(), ["join", "reset", "join", "reset"]);
    Ok(())
}

fn refused<T>(answer: kube::Result<T>) -> bool {
    matches!(answer, Err(kube::Error::Api(status)) if status.code == 403)
}

async fn it_reaches_only_its_own_host_and_its_own_fields() -> Result<()> {
    let site = Site::new("go-confined").await?;
    let agent = node(&site).await?;
    let other = GoAgent::adopted(&site, true).await?;
    agent.start().await?;
    let (hosts, harmless) = (agent.hosts(), Patch::Merge(json!({"status": {"network": []}})));
    assert!(refused(hosts.get(&other.name).await) && refused(hosts.list(&ListParams::default()).await));
    assert!(refused(hosts.patch_status(&other.name, &PatchParams::default(), &harmless).await));
    assert!(refused(hosts.delete(&agent.name, &DeleteParams::default()).await));
    let secrets = site.api_as(&agent.client, "Secret");
    assert!(refused(secrets.get("c-kubeconfig").await));
    eventually("a node's bootstrap data is closed to it", async || {
        ensure!(refused(secrets.get("m").await));
        Ok(())
    })
    .await?;

    let forbidden = [
        (false, json!({"spec": {"bootstrapSecret": {"name": "c-kubeconfig"}}})),
        (false, json!({"spec": {"bootstrapSecret": null}})),
        (false, json!({"spec": {"claim": null}})),
        (false, json!({"spec": {"claim": {"bootstrapped": false}}})),
        (false, json!({"spec": {"identity": {"keyFingerprint": "a".repeat(64)}}})),
        (false, json!({"spec": {"unschedulable": true}})),
        (false, json!({"metadata": {"labels": {"tier": "trusted"}}})),
        (false, json!({"metadata": {"labels": null}})),
        (false, json!({"metadata": {"annotations": {format!("{PREFIX}/unregistering"): ""}}})),
        (false, json!({"metadata": {"finalizers": ["example.org/stay"]}})),
        (true, json!({"status": {"machineRef": null}})),
        (true, json!({"status": {"machineRef": {"name": "other"}}})),
        (true, json!({"status": {"phase": "Available"}})),
        (true, json!({"status": {"conditions": []}})),
        (true, json!({"status": {"agent": {"released": "abcdef"}}})),
    ];
    for (status, patch) in forbidden {
        assert!(refused(agent.patch(status, patch.clone()).await), "{patch}");
    }

    site.delete("ByoHost", &other.name).await?;
    eventually("a deleted host is shut out", async || {
        ensure!(refused(other.hosts().get(&other.name).await));
        Ok(())
    })
    .await
}

async fn a_lost_status_resets_no_node() -> Result<()> {
    let site = Site::new("go-status").await?;
    let agent = node(&site).await?;
    let hosts = site.api("ByoHost");
    let own = kube::api::WatchParams::default().fields(&format!("metadata.name={}", agent.name));
    let version =
        site.until("ByoHost", &agent.name, "is settled", |it| condition(it, INSTALLED)["status"] == "True").await?;
    let mut versions = Box::pin(hosts.watch(&own, text(&version["metadata"]["resourceVersion"])).await?);
    hosts.patch_status(&agent.name, &PatchParams::default(), &Patch::Merge(json!({"status": null}))).await?;
    let restored = loop {
        let event = futures::TryStreamExt::try_next(&mut versions).await?;
        let Some(kube::api::WatchEvent::Modified(host)) = event else { anyhow::bail!("{event:?}") };
        if host.data["status"]["machineRef"].is_object() {
            break host.data;
        }
    };
    assert_eq!([BOOTSTRAPPED, INSTALLED].map(|it| text(&condition(&restored, it)["status"])), ["True"; 2]);
    agent.until_running("m").await?;
    assert_eq!(*agent.ran.borrow(), ["join"]);
    Ok(())
}

async fn a_release_in_the_middle_of_its_bootstrap_still_resets() -> Result<()> {
    let site = Site::new("go-overtaken").await?;
    let agent = GoAgent::adopted(&site, true).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    let (before, after) = eventually("it has joined, and not said so", async || {
        let (before, after, outcome) = agent.work().await?;
        ensure!(agent.is_node.get(), "{outcome:?}");
        Ok((before, after))
    })
    .await?;
    site.delete("Machine", "m").await?;
    let mut ordered = site.until_phase(&agent.name, "Releasing").await?;
    agent.write_conditions(&before, &after).await?;

    // Its next pass may read the host before the manager has set the condition that makes it reset. The
    // annotation of a move keeps the manager off for that long.
    mark(&mut ordered, BOOTSTRAPPED, None);
    let mut skipped = ordered.clone();
    mark(&mut skipped, BOOTSTRAPPED, Some("K8sNodeAbsent"));
    let held_off = |value| json!({"metadata": {"annotations": {"clusterctl.cluster.x-k8s.io/delete-for-move": value}}});
    site.patch("ByoHost", &agent.name, held_off(json!(""))).await?;
    site.patch_status("ByoHost", &agent.name, json!({"conditions": ordered["status"]["conditions"]})).await?;
    agent.pass().await.expect_err("the cleanup is refused");
    let host = site.get("ByoHost", &agent.name).await?;
    assert_eq!(
        [&host["metadata"]["labels"], &host["status"]["machineRef"]],
        [&ordered["metadata"]["labels"], &ordered["status"]["machineRef"]]
    );
    let refusal = agent.write_conditions(&ordered, &skipped).await.expect_err("and so is its report");
    assert!(format!("{refusal:#}").contains("skipped `kubeadm reset`"), "{refusal:#}");

    // Nor does it get through once the manager has set the condition behind its back.
    let (before, after, _) = agent.work().await?;
    site.patch("ByoHost", &agent.name, held_off(Value::Null)).await?;
    let is_set = |host: &Value| condition(host, INSTALLED)["status"] == "True";
    site.until("ByoHost", &agent.name, "has the condition that makes it reset", is_set).await?;
    agent.write_conditions(&before, &after).await.expect_err("the report is out of date");
    agent.write_spec(&before, &after).await.expect_err("and so is the cleanup");
    agent.until_phase("Available").await?;
    assert_eq!(*agent.ran.borrow(), ["join", "reset"]);
    Ok(())
}

async fn its_late_cleanup_erases_no_claim() -> Result<()> {
    let site = Site::new("go-late").await?;
    let agent = node(&site).await?;
    site.machine("next", json!({}), &cloud_config(&[JOIN])).await?;
    site.delete("Machine", "m").await?;
    site.until_phase(&agent.name, "Releasing").await?;
    let (before, after, _) = agent.work().await?;
    agent.write_conditions(&before, &after).await?;
    agent.write_spec(&before, &after).await?;
    // With its labels gone, v0.5.0 took the host for free. The machine goes only by the release timeout.
    let host = site.until_phase(&agent.name, "Quarantined").await?;
    assert_eq!(host["spec"]["claim"]["byoMachine"], "m");
    assert!(
        host["metadata"]["annotations"][format!("{PREFIX}/unregistering")].is_null(),
        "a second cleanup is ordered"
    );

    agent.write_machine_ref(&before, &after).await?;
    site.until("ByoHost", &agent.name, "is claimed again", |host| host["status"]["machineRef"]["name"] == "next")
        .await?;
    assert!(
        agent.write_spec(&before, &after).await.is_err() && agent.write_machine_ref(&before, &after).await.is_err()
    );
    agent.until_running("next").await?;
    assert_eq!(*agent.ran.borrow(), ["join", "reset", "join"]);
    Ok(())
}

async fn the_built_in_installer_asks_for_the_new_agent() -> Result<()> {
    let site = Site::new("go-built-in").await?;
    let (agent, spec) = (GoAgent::adopted(&site, false).await?, built_in_installer(&site).await?);
    site.machine("m", spec.clone(), &cloud_config(&[JOIN])).await?;
    let ready = |machine: &Value| condition(machine, "Ready").clone();
    let machine = agent.until("ByoMachine", "m", |machine| ready(machine)["reason"] == "LegacyAgent").await?;
    assert!(text(&ready(&machine)["message"]).contains("upgrade the agent"));
    agent.release("m").await?;
    assert_eq!(*agent.ran.borrow(), [] as [&str; 0]);

    // By now it is known to need an installer.
    site.machine("next", spec, &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "next", "BYOHostsUnavailable", "upgrade the agent").await?;
    let _host = site.enroll(site.boot("host").await?, &[SKIP]).await?;
    site.until_running("next").await.map(drop)
}
