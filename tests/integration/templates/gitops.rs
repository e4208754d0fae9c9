//! What Flux, Argo CD and backup tools do to a cluster's objects.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use byoh_lab::{eventually, new_endpoint};
use serde_json::{Value, json};

use super::{CONTROL_PLANE, NAME, WORKER, create, only, play_workload_cluster, provision};
use crate::support::{Site, text};

tests![owners_and_finalizers_come_back_and_a_foreground_deletion_frees_every_host];

const KINDS: &str = "byoclusters,byomachines,byomachinetemplates,byohosts,k8sinstallerconfigs,bootstrapkubeconfigs,\
                     roles,rolebindings,leases,secrets";

/// The owners and finalizers of each object that is this provider's, by `kind/name`.
async fn metadata(site: &Site<'_>) -> Result<BTreeMap<String, Value>> {
    let all: Value =
        serde_json::from_str(&site.management.kubectl(&["get", KINDS, "-ojson", "-n", &site.namespace]).ok().await?)?;
    let is_ours = |it: &&Value| it["kind"] != "Secret" || text(&it["type"]).starts_with("byoh.");
    let entry = |it: &Value| {
        let metadata = &it["metadata"];
        (
            format!("{}/{}", text(&it["kind"]), text(&metadata["name"])),
            json!([metadata["ownerReferences"], metadata["finalizers"]]),
        )
    };
    Ok(all["items"].as_array().into_iter().flatten().filter(is_ours).map(entry).collect())
}

/// The first half is what Cluster API's own e2e suite asks of a provider.
async fn owners_and_finalizers_come_back_and_a_foreground_deletion_frees_every_host() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "gitops").await?;
    create(&site, "", &[("CONTROL_PLANE_ENDPOINT_IP", &new_endpoint()?.to_string())]).await?;
    let first = provision(&site, CONTROL_PLANE, &[]).await?;
    play_workload_cluster(&site).await?;
    let worker = provision(&site, WORKER, &[]).await?;
    for role in [CONTROL_PLANE, WORKER] {
        site.until_running(text(&only(&site, "Machine", role).await?["metadata"]["name"])).await?;
    }
    let before = metadata(&site).await?;
    ensure!(before.keys().filter(|name| name.starts_with("Secret/")).count() == 2, "{before:#?}");

    site.patch("Cluster", NAME, json!({"spec": {"paused": true}})).await?;
    let strip = r#"--patch={"metadata": {"ownerReferences": null, "finalizers": null}}"#;
    site.management.kubectl(&["patch", "--type=merge", strip, "-n", &site.namespace]).args(before.keys()).ok().await?;
    site.patch("Cluster", NAME, json!({"spec": {"paused": false}})).await?;
    eventually("all are back", async || {
        let now = metadata(&site).await?;
        let lacking = Vec::from_iter(before.iter().filter(|(name, had)| now.get(*name) != Some(had)));
        ensure!(lacking.is_empty(), "{lacking:?}");
        Ok(())
    })
    .await?;

    site.management
        .kubectl(&["delete", "cluster", NAME, "--cascade=foreground", "--wait=false", "-n", &site.namespace])
        .ok()
        .await?;
    site.until_gone("Cluster", NAME).await?;
    for host in [first, worker] {
        site.until_phase(&host.name, "Available").await?;
        assert_eq!((host.ran("reset"), host.is_node().await?), (1, false));
    }
    let left = ["get", "byoclusters,byomachines,k8sinstallerconfigs,secrets", "-oname", "-n", &site.namespace];
    eventually("nothing is left", async || {
        let left = site.management.kubectl(&left).ok().await?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
    .await
}
