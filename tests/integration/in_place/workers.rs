//! Cluster API's rollout of a MachineDeployment under the upgradeStrategy InPlace, on stand-in hosts.

use anyhow::{Result, ensure};
use byoh_lab::{KUBERNETES, eventually, new_endpoint};
use serde_json::{Value, json};

use crate::support::{SKIP, Site, condition, text};
use crate::templates::{NAME, WORKER, create, only, pause, play_workload_cluster};

tests![a_worker_is_replaced_only_after_that_was_announced, nothing_is_enabled_without_the_feature_gates];

async fn nothing_is_enabled_without_the_feature_gates() -> Result<()> {
    let output = crate::shared().await?.byohctl(&["in-place", "enable"]).await?;
    assert!(
        output.status.code() == Some(3) && output.stderr.contains("RuntimeSDK in capi-controller-manager"),
        "{output:?}"
    );
    Ok(())
}

async fn a_worker_is_replaced_only_after_that_was_announced() -> Result<()> {
    let (site, endpoint) = (Site::empty(crate::second().await?, "in-place").await?, new_endpoint()?.to_string());
    let management = site.management;
    create(&site, "", &[("CONTROL_PLANE_ENDPOINT_IP", &endpoint), ("UPGRADE_STRATEGY", "InPlace")]).await?;
    // Machines are waiting, so these hosts may never be seen Available.
    let first = site.enroll(site.boot("host").await?, &[SKIP]).await?;
    site.until_phase(&first.name, "Provisioned").await?;
    play_workload_cluster(&site).await?;
    let host = site.enroll(site.boot("host").await?, &[SKIP]).await?;
    let machine = text(&only(&site, "Machine", WORKER).await?["metadata"]["name"]).to_owned();
    site.until_running(&machine).await?;
    let roll_out = async |spec: Value| {
        let patch = json!({"spec": {"template": {"spec": spec}}}).to_string();
        management
            .kubectl(&["patch", "md", &format!("{NAME}-md-0"), "-n", &site.namespace, "--type=merge", "-p", &patch])
            .ok()
            .await
    };
    let until = async |phase: &str, part: &str| {
        let says = |it: &Value| {
            text(&it["status"]["upgrade"]["phase"]) == phase && text(&condition(it, "Ready")["message"]).contains(part)
        };
        site.until("ByoMachine", &machine, &format!("is {phase} and says {part:?}"), says).await
    };

    assert!(
        management.byohctl(&["doctor", "-n", &site.namespace]).await?.stdout.contains("Next: byohctl in-place enable")
    );
    management.byohctl(&["in-place", "enable"]).ok().await?;
    roll_out(json!({"version": "v1.35.0"})).await?;
    until("Blocked", "The built-in installer did not set up").await?;
    eventually("the hook has held the rollout", async || {
        ensure!(management.cluster_api()[0].log().contains(&format!("ByoMachine {machine}: The built-in installer")));
        Ok(())
    })
    .await?;
    roll_out(json!({"version": format!("v{KUBERNETES}")})).await?;
    until("", "").await?;

    // Without the extension Cluster API asks no hook, and deletes at once.
    management.byohctl(&["in-place", "disable"]).ok().await?;
    let spec = json!({"template": {"spec": {"postKubeadmCommands": ["true"]}}});
    let template = json!({"apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2", "kind": "KubeadmConfigTemplate", "metadata": {"name": "new"}, "spec": spec});
    management.apply(&site.namespace, &template.to_string()).await?;
    roll_out(json!({"bootstrap": {"configRef": {"name": "new"}}})).await?;
    until("ReplacementAnnounced", "postKubeadmCommands cannot be made in place").await?;
    eventually("Cluster API's deletion is refused", async || {
        ensure!(management.writes()?.iter().any(|it| it.verb == "delete" && it.name == machine && it.code == 403));
        Ok(())
    })
    .await?;
    assert!(site.get("Machine", &machine).await?["metadata"]["deletionTimestamp"].is_null());
    site.patch("ByoCluster", NAME, json!({"spec": {"replacementNoticeSeconds": 1}})).await?;
    site.until_gone("Machine", &machine).await?;
    assert_eq!([first.ran("reset"), host.ran("reset")], [0, 1]);
    pause(&site).await
}
