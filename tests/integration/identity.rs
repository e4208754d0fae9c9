//! An agent stays the same ByoHost when HOME or the hostname changes, and a clone does not become it.

use anyhow::Result;
use byoh_lab::{BOOTSTRAP_KUBECONFIG, unique};
use serde_json::json;

use crate::support::{JOIN, SKIP, Site, cloud_config};

tests![another_home_and_another_hostname_change_nothing, a_clone_enrolls_under_its_own_name];

async fn another_home_and_another_hostname_change_nothing() -> Result<()> {
    let site = Site::new("identity").await?;
    let host = site.boot("host").await?;
    host.write(BOOTSTRAP_KUBECONFIG, &site.token).await?;
    let first = host
        .start_agent_under(&["env", "HOME=/home/ops"], &[SKIP, "--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG])
        .await?;
    site.until_phase(host.name(), "Available").await?;
    first.stop().await?;

    let renamed = unique("renamed");
    host.run(&format!("rm {BOOTSTRAP_KUBECONFIG}; hostname {renamed}")).ok().await?;
    host.start_agent(&[SKIP]).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    let machine = site.until_running("m").await?;
    assert_eq!(machine["spec"]["pick"]["host"], host.name());
    assert_eq!(site.get("Node", &renamed).await?["spec"]["providerID"], machine["spec"]["providerID"]);
    assert!(host.exists("/home/ops/.byoh/config").await? && !host.exists("/root/.byoh").await?);
    Ok(())
}

async fn a_clone_enrolls_under_its_own_name() -> Result<()> {
    let site = Site::new("clone").await?;
    let original = site.host(&[SKIP]).await?;
    let disk = original.run("tar -c /etc/machine-id /root/.byoh /var/lib/byoh | base64").ok().await?;
    let clone = site.boot("clone").await?;
    clone.run("base64 -d | tar -x -C /").stdin(disk).ok().await?;
    let clone = site.enroll(clone, &[SKIP]).await?;
    site.until_phase(&clone.name, "Available").await.map(drop)
}
