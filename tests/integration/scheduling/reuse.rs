//! Taking the host that a predecessor left.

use anyhow::{Result, ensure};
use byoh_lab::{Hook, eventually};
use kube::api::ListParams;
use serde_json::{Value, json};

use super::{host, machine, until_picked};
use crate::support::{CLUSTER, CORE, JOIN, OURS, Site, cloud_config, gate, text};

tests![a_rollout_without_surge_returns_to_its_host, a_wait_for_a_host_says_why_and_holds_up_no_other];

/// Gives the MachineDeployment a new template, and returns the host that the template's machine takes.
async fn roll_out(site: &Site<'_>, template: &str, wishes: Value) -> Result<String> {
    site.apply("ByoMachineTemplate", template, json!({"spec": {"template": {"spec": wishes}}})).await?;
    let machine = json!({
        "clusterName": CLUSTER, "version": "v1.34.3", "bootstrap": {"dataSecretName": "join"},
        "infrastructureRef": {"apiVersion": OURS, "kind": "ByoMachineTemplate", "name": template},
    });
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    let spec = json!({
        "clusterName": CLUSTER, "replicas": 1, "selector": {}, "strategy": strategy, "template": {"spec": machine},
    });
    let deployment =
        json!({"apiVersion": CORE, "kind": "MachineDeployment", "metadata": {"name": "disks"}, "spec": spec});
    site.management.apply(&site.namespace, &deployment.to_string()).await?;
    let name = eventually(&format!("the only machine is of template {template}"), async || {
        let all = json!(site.api("ByoMachine").list(&ListParams::default()).await?.items);
        let from = &all[0]["metadata"]["annotations"]["cluster.x-k8s.io/cloned-from-name"];
        ensure!(from == template && all[1].is_null(), "{all}");
        Ok(text(&all[0]["metadata"]["name"]).to_owned())
    })
    .await?;
    site.until_running(&name).await?;
    until_picked(site, &name).await
}

async fn a_rollout_without_surge_returns_to_its_host() -> Result<()> {
    let site = Site::new("rollout").await?;
    site.apply("Secret", "join", json!({"stringData": {"value": cloud_config(&[JOIN])}})).await?;
    let own = host(&site, "z", "").await?;
    assert_eq!(roll_out(&site, "first", json!({})).await?, own.name);
    let spare = host(&site, "a", "").await?;
    assert_eq!(roll_out(&site, "second", json!({"hostReuse": "Prefer"})).await?, own.name);
    assert_eq!(roll_out(&site, "third", json!({})).await?, spare.name);
    Ok(())
}

async fn a_wait_for_a_host_says_why_and_holds_up_no_other() -> Result<()> {
    let (site, wait) = (Site::new("reuse").await?, json!({"hostReuse": "Wait"}));
    let until_waiting =
        async |name: &str, why: &str| site.until_reason("ByoMachine", name, "WaitingForReturningHost", why).await;
    let own = host(&site, "z", "").await?;
    let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/test";
    machine(&site, "old", wait.clone(), json!({"metadata": {"annotations": {hook: ""}}})).await?;
    site.until_running("old").await?;
    // As on a host that an earlier release claimed.
    let note = "byoh.infrastructure.cluster.x-k8s.io/machine-group";
    site.patch("ByoHost", &own.name, json!({"metadata": {"annotations": {note: null}}})).await?;
    let (spare, last) = futures::try_join!(host(&site, "a", ""), host(&site, "b", ""))?;
    // Cluster API skips no pre-terminate hook, so the Machine stays.
    site.delete("Machine", "old").await?;

    machine(&site, "impatient", wait.clone(), json!({})).await?;
    until_waiting("impatient", &format!("host {}, which still belongs to a Machine", own.name)).await?;
    site.patch("ByoMachine", "impatient", json!({"spec": {"hostReuseTimeoutSeconds": 5}})).await?;
    assert_eq!(until_picked(&site, "impatient").await?, spare.name);

    own.set_hook(Hook::Before, "reset", &gate("reset"))?;
    machine(&site, "successor", wait.clone(), json!({})).await?;
    site.patch("Machine", "old", json!({"metadata": {"annotations": {hook: null}}})).await?;
    until_waiting("successor", "is being released").await?;
    machine(&site, "extra", wait, json!({})).await?;
    assert_eq!(until_picked(&site, "extra").await?, last.name);
    own.write("/lab/reset.go", "").await?;
    assert_eq!(until_picked(&site, "successor").await?, own.name);
    Ok(())
}
