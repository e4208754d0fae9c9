//! An ExtensionConfig that outlived the manager would keep Cluster API from starting.

use anyhow::{Result, ensure};
use byoh_lab::{Management, Options, checkout, eventually, package_chart};

tests![e2e_the_extension_goes_with_clusterctl_delete, e2e_the_extension_comes_and_goes_with_helm];

async fn cluster_api_starts_without_it(management: &Management) -> Result<()> {
    eventually("the ExtensionConfig is gone", async || {
        ensure!(management.kubectl(&["get", "extensionconfigs", "-oname"]).ok().await?.is_empty());
        Ok(())
    })
    .await?;
    management.manager().stop().await?;
    management.cluster_api()[0].start(&[]).await
}

async fn e2e_the_extension_goes_with_clusterctl_delete() -> Result<()> {
    let management = super::site::management().await?;
    assert!(management.byohctl(&["doctor"]).await?.stdout.contains("Cluster API has discovered the hooks"));
    management.clusterctl(&["delete", "--infrastructure=byoh"]).ok().await?;
    cluster_api_starts_without_it(&management).await
}

async fn e2e_the_extension_comes_and_goes_with_helm() -> Result<()> {
    let chart = package_chart(&checkout("charts/byoh")).await?.display().to_string();
    let values = "--set=certManager.enabled=false";
    let helm_install = ["byoh", &chart, "--namespace=elsewhere", "--create-namespace", values].map(String::from).into();
    let management = Management::start(Options { helm_install, in_place_gates: true, ..Options::default() }).await?;
    management
        .helm(&["upgrade", "byoh", &chart, "--namespace=elsewhere", values, "--set=inPlaceUpgrades.enabled=true"])
        .ok()
        .await?;
    management.kubectl(&["wait", "extensionconfig/byoh", "--for=condition=Discovered", "--timeout=2m"]).ok().await?;
    let refusal = management.byohctl(&["in-place", "disable"]).await?.stderr;
    assert!(refusal.contains("inPlaceUpgrades.enabled"), "{refusal}");
    management.helm(&["uninstall", "byoh", "--namespace=elsewhere"]).ok().await?;
    cluster_api_starts_without_it(&management).await
}
