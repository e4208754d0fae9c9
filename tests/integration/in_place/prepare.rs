//! `byohctl host prepare`, and with it the life of any operation.

use anyhow::Result;
use byoh_lab::{KUBERNETES, Mirror, client};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::support::{CLUSTER, JOIN, OURS, SKIP, Site, cloud_config, condition, text};

tests![a_free_host_prepares_a_version_once, spare_hosts_prepare_and_are_preferred];

async fn a_free_host_prepares_a_version_once() -> Result<()> {
    let (site, mirror) = (Site::empty(crate::shared().await?, "prepare").await?, Mirror::start().await?);
    site.apply("K8sInstallerConfigTemplate", "t", json!({"spec": {"template": {"spec": mirror.installer_spec()}}}))
        .await?;
    let (host, own_installation) = (site.host(&[]).await?, site.host(&[SKIP]).await?);
    let byohctl = |args: &[&str], version: &str| {
        site.management.byohctl(args).args(["-n", &site.namespace, "--kubernetes-version", version])
    };

    for (name, version, cause) in
        [(&host.name, "1.34.99", "404"), (&own_installation.name, KUBERNETES, "skips the installation")]
    {
        let output = byohctl(&["host", "prepare", name], version).await?;
        assert!(output.status.code() == Some(1) && output.stderr.contains(cause), "{output:?}");
    }
    let findings = byohctl(&["doctor"], "v1.34.99").await?.stdout;
    assert!(
        findings.lines().any(|line| line.starts_with("PROBLEM") && line.contains("v1.34.99") && line.contains("404")),
        "{findings}"
    );
    assert!(byohctl(&["doctor"], KUBERNETES).await?.stdout.contains("its source has"));

    byohctl(&["host", "prepare", &host.name], KUBERNETES).ok().await?;
    assert!(host.run("find /var/lib/byoh -name kubelet").ok().await?.contains("releases/kubelet-"));
    assert!(!host.exists("/usr/local/bin/kubelet").await?);
    site.until_gone("Secret", &format!("byoh-host-{}-operation-plan", host.name)).await?;
    let role = format!("byoh-host-{}", host.name);
    site.until("Role", &role, "grants no Secret", |role| !role["rules"].to_string().contains("secrets")).await?;

    // A move or a restore loses the status, and the agent must not take the operation for a new one.
    host.agent().stop().await?;
    site.patch_status("ByoHost", &host.name, json!({"agent": {"operation": null}})).await?;
    site.until("ByoHost", &host.name, "has a plan again", |it| it["spec"]["operation"]["planSecret"].is_string())
        .await?;
    host.start_again().await?;
    let done = site
        .until("ByoHost", &host.name, "is done", |it| condition(it, "OperationSucceeded")["status"] == "True")
        .await?;
    assert!(!host.agent().log().contains("downloading"), "{}", host.agent().log());

    // The right to edit ByoHosts is not enough to ask for one.
    let rules =
        json!([{"apiGroups": ["infrastructure.cluster.x-k8s.io"], "resources": ["byohosts"], "verbs": ["patch"]}]);
    site.apply("Role", "editor", json!({"rules": rules})).await?;
    let binding =
        json!({"roleRef": {"kind": "Role", "name": "editor"}, "subjects": [{"kind": "User", "name": "editor"}]});
    site.apply("RoleBinding", "editor", binding).await?;
    let editor = site.api_as(&client(&site.management.kubeconfig_for("editor", None)?).await?, "ByoHost");
    let again =
        Patch::Merge(json!({"spec": {"operation": {"id": format!("{}2", text(&done["spec"]["operation"]["id"]))}}}));
    byoh_lab::eventually("admission refuses the editor", async || {
        let refusal = editor.patch(&host.name, &PatchParams::default(), &again).await.expect_err("it was admitted");
        anyhow::ensure!(refusal.to_string().contains("right to get Secrets"), "{refusal}");
        Ok(())
    })
    .await
}

async fn spare_hosts_prepare_and_are_preferred() -> Result<()> {
    let (site, mirror) = (Site::new("spares").await?, Mirror::start().await?);
    site.apply("K8sInstallerConfigTemplate", "t", json!({"spec": {"template": {"spec": mirror.installer_spec()}}}))
        .await?;
    // The first by name is the one that would otherwise be chosen.
    let other = site.enroll(site.boot("a").await?, &[]).await?;
    let spare = site.enroll(site.boot("b").await?, &["--label=pool=workers"]).await?;
    let installer = json!({"apiVersion": OURS, "kind": "K8sInstallerConfigTemplate", "name": "t"});
    let of_pool = json!({"installerRef": installer, "selector": {"matchLabels": {"pool": "workers"}}});
    site.machine_without_data(CLUSTER, "gated", of_pool).await?;
    site.patch("ByoCluster", CLUSTER, json!({"spec": {"prepareSpareHosts": true}})).await?;

    let is_prepared = |it: &Value| it["status"]["agent"]["preparedVersions"] == json!([KUBERNETES]);
    site.until("ByoHost", &spare.name, "is prepared", |it| is_prepared(it) && it["spec"]["operation"].is_null())
        .await?;
    site.until_gone("Secret", &format!("byoh-host-{}-operation-plan", spare.name)).await?;
    assert!(!is_prepared(&site.until_phase(&other.name, "Available").await?));

    site.machine("any", json!({"installerRef": installer}), &cloud_config(&[JOIN])).await?;
    let picked = site.until("ByoMachine", "any", "has a host", |it| it["spec"]["pick"].is_object()).await?;
    assert_eq!(picked["spec"]["pick"]["host"], spare.name);
    site.delete("Machine", "any").await
}
