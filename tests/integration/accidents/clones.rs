//! Two live hosts with one name and one key.

use anyhow::Result;
use byoh_lab::StandInHost;
use serde_json::json;

use crate::ctl::ends;
use crate::support::{JOIN, SKIP, Site, cloud_config};

tests![a_cloned_disk_is_named_and_takes_no_claim];

async fn a_cloned_disk_is_named_and_takes_no_claim() -> Result<()> {
    let site = Site::new("twins").await?;
    let original = site.host(&[SKIP]).await?;
    let disk = original.run("tar -c /etc/machine-id /root/.byoh /var/lib/byoh | base64").ok().await?;
    let clone = StandInHost::boot(&original.name).await?;
    clone.set_workload_cluster(site.management.kubeconfig())?;
    clone.run("base64 -d | tar -x -C /").stdin(disk).ok().await?;
    let clone = site.enroll(clone, &[SKIP]).await?;

    let message = site.until_reason("ByoHost", &original.name, "DuplicateHost", "").await?;
    assert!([&original, &clone].iter().all(|host| message.contains(&host.address().to_string())), "{message}");
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "BYOHostsUnavailable", "1 shared by two hosts").await?;
    let report = ends(site.management.byohctl(&["doctor", "-n", &site.namespace, "--timeout=3m"]).await?, 5, "")?;
    assert!(report.contains("DuplicateHost"), "{report}");
    site.two_heartbeats(&original.name).await?;
    let mut writes = site.management.writes()?;
    writes
        .retain(|it| it.namespace == site.namespace && it.subresource == "status" && it.user.contains(&original.name));
    assert!((2..=10).contains(&writes.len()), "the agents wrote {} times", writes.len());

    clone.agent().stop().await?;
    site.until_running("m").await?;
    assert_eq!([original.ran("join"), clone.ran("join")], [1, 0]);
    Ok(())
}
