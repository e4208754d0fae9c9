//! `host release`, and what the other commands make of an orphan.

use anyhow::Result;
use serde_json::json;

use super::{doctor::findings, ends, host_command};
use crate::support::{CLUSTER, Site};

tests![an_orphan_is_reset_only_by_a_release, a_claim_that_the_spec_lacks_replaces_an_unheld_one];

/// Takes the machine away as a botched restore would, with no release.
async fn lose_machine(site: &Site<'_>, name: &str) -> Result<()> {
    for kind in ["Machine", "ByoMachine"] {
        let paused = json!({"annotations": {"cluster.x-k8s.io/paused": ""}});
        site.patch(kind, name, json!({"metadata": paused})).await?;
    }
    for kind in ["ByoMachine", "Machine"] {
        site.delete(kind, name).await?;
        site.patch(kind, name, json!({"metadata": {"finalizers": null}})).await?;
    }
    Ok(())
}

async fn an_orphan_is_reset_only_by_a_release() -> Result<()> {
    let site = Site::new("orphan").await?;
    let host = site.node("m").await?;
    let release = |args: &[&str]| host_command(&site, &["release", &host.name]).args(args);
    ends(release(&["--yes"]).await?, 3, "byohctl host drain")?;
    ends(release(&["--yes", "--skip-uninstall"]).await?, 3, "byohctl host drain")?;

    lose_machine(&site, "m").await?;
    site.until_phase(&host.name, "Orphaned").await?;
    let next = format!("kubectl get clusters,machines -n {}", site.namespace);
    for args in [&["list"][..], &["describe", &host.name]] {
        let shown = host_command(&site, args).ok().await?;
        let parts = [&next, "MachineMissing", "Debian", &host.address().to_string()];
        assert!(parts.iter().all(|part| shown.contains(part)), "{shown}");
    }
    let problems = findings(site.management, &["-n", &site.namespace, "--timeout=3m"], "problem").await?;
    assert_eq!(problems, [format!("ByoHost {}/{}", site.namespace, host.name)]);
    ends(
        host_command(&site, &["drain", &host.name]).await?,
        5,
        "Only if not, wipe the node with `byohctl host release",
    )?;
    ends(host_command(&site, &["remove", &host.name]).await?, 3, "will not be reset")?;

    ends(release(&[]).await?, 3, "give --yes")?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true}})).await?;
    ends(release(&["--yes"]).await?, 3, "Cluster c is paused")?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await?;
    assert!(site.get("ByoHost", &host.name).await?["spec"]["claim"]["release"].is_null());

    assert_eq!(release(&["--yes"]).ok().await?, format!("{} released\n", host.name));
    assert!(!host.is_node().await?);
    assert_eq!(release(&[]).ok().await?, format!("{} has no claim to release\n", host.name));
    Ok(())
}

async fn a_claim_that_the_spec_lacks_replaces_an_unheld_one() -> Result<()> {
    let site = Site::new("stray").await?;
    let host = site.node("m").await?;
    lose_machine(&site, "m").await?;
    let from_backup = json!({"id": "older1", "byoMachine": "older", "machine": "older"});
    site.patch("ByoHost", &host.name, json!({"spec": {"claim": from_backup}})).await?;
    site.until_reason("ByoHost", &host.name, "ClaimMissing", "ByoMachine m").await?;

    ends(host_command(&site, &["release", &host.name, "--yes"]).await?, 0, "(Machine m)")?;
    assert!(!host.is_node().await?);
    site.until_phase(&host.name, "Available").await.map(drop)
}
