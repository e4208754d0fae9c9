//! ByoHosts that are kept in Git, and applied again and again.

use anyhow::Result;
use serde_json::json;

use crate::support::{JOIN, OURS, SKIP, Site, cloud_config};

tests![applying_it_again_leaves_claims_and_identities_alone];

async fn applying_it_again_leaves_claims_and_identities_alone() -> Result<()> {
    const SERVER_SIDE: &[&str] = &["--server-side", "--field-manager=git"];
    const FORCED: &[&str] = &["--server-side", "--field-manager=git", "--force-conflicts"];
    let site = Site::new("inventory").await?;
    let host = site.boot("listed").await?;
    let name = host.name().to_owned();
    let apply = async |how: &[&str], rack: &str, spec| {
        let metadata = json!({"name": name, "labels": {"rack": rack}});
        let listed = json!({"apiVersion": OURS, "kind": "ByoHost", "metadata": metadata, "spec": spec});
        let kubectl = site.management.kubectl(&["apply", "--validate=false", "-n", &site.namespace, "-f", "-"]);
        kubectl.args(how).stdin(listed.to_string()).ok().await
    };
    apply(&[], "1", json!({})).await?;
    site.until_phase(&name, "Pending").await?;

    let host = site.enroll(host, &[SKIP, "--label=rack=agent,site=north"]).await?;
    site.machine("m", json!({"selector": {"matchLabels": {"rack": "1"}}}), &cloud_config(&[JOIN])).await?;
    site.until_running("m").await?;
    let settled = |it: &serde_json::Value| it["spec"]["claim"]["bootstrapped"] == true;
    let before = site.until("ByoHost", &name, "is bootstrapped", settled).await?;
    assert!(before["spec"]["identity"]["keyFingerprint"].is_string());

    for (how, rack, cordoned) in [
        (&[][..], "1", false),
        (&[], "2", true),
        (&[], "2", false),
        (SERVER_SIDE, "2", false),
        (FORCED, "3", true),
        (SERVER_SIDE, "4", false),
    ] {
        apply(how, rack, if cordoned { json!({"unschedulable": true}) } else { json!({}) }).await?;
        let after = site.get("ByoHost", &name).await?;
        for field in ["claim", "identity"] {
            assert_eq!(after["spec"][field], before["spec"][field], "{how:?}");
        }
        let mut labels = before["metadata"]["labels"].clone();
        labels["rack"] = json!(rack);
        assert_eq!((&after["metadata"]["labels"], after["spec"]["unschedulable"] == true), (&labels, cordoned));
    }
    assert_eq!(before["metadata"]["labels"]["site"], "north");
    site.release("m", &host).await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 1));
    Ok(())
}
