//! The life of a Helm installation, from the packaged chart.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use byoh_lab::{Controller, Management, Options, checkout, helm, package_chart, scratch};
use serde_json::json;

use crate::clusterctl::{HOSTS_CRD, NEW_COLUMN, OLD_COLUMN, check_manager_works};
use crate::support::{CLUSTER, Member, Site, condition};

tests![install_upgrade_move_and_uninstall];

const RELEASE: [&str; 2] = ["byoh", "--namespace=providers"];
const NO_CERT_MANAGER: &str = "--set=certManager.enabled=false";

/// Today's chart with another ByoHost CRD.
async fn earlier_chart(chart: &str) -> Result<PathBuf> {
    let directory = scratch("earlier-chart")?;
    tar::Archive::new(flate2::read::GzDecoder::new(fs::File::open(chart)?)).unpack(&directory)?;
    let crd = directory.join("byoh/manifests/crds/byohosts.yaml");
    fs::write(&crd, fs::read_to_string(&crd)?.replace(NEW_COLUMN, OLD_COLUMN))?;
    package_chart(&directory.join("byoh")).await
}

async fn install_upgrade_move_and_uninstall() -> Result<()> {
    let chart = package_chart(&checkout("charts/byoh")).await?.display().to_string();
    helm(&["lint", "--strict", &chart]).ok().await?;
    let earlier = earlier_chart(&chart).await?.display().to_string();
    let helm_install = RELEASE.into_iter().chain([&earlier, "--create-namespace", NO_CERT_MANAGER]).map(String::from);
    let options = Options { helm_install: helm_install.collect(), ..Options::default() };
    let (management, other) = futures::try_join!(Management::start(options), crate::shared())?;
    let site = Site::on(&management, "helm").await?;
    let node = site.node("first").await?;
    // From such a Machine, Cluster API learns after each move that the control plane is up.
    site.patch("Machine", "first", json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}})).await?;

    // As for someone whose clusterctl does not know where this provider comes from.
    let plan = management.clusterctl_without_our_entry(&["upgrade", "plan"])?.ok().await?;
    assert!(plan.contains("bootstrap-kubeadm") && !plan.contains("byoh"), "{plan}");

    let manager = an_upgrade_changes_the_crds_and_keeps_the_certificate(&site, &chart).await?;
    moves_go_both_ways(&site, other, &node).await?;

    let before = site.get("ByoHost", &node.name).await?;
    management.helm(&["uninstall"]).args(RELEASE).ok().await?;
    manager.remove().await?;
    let kinds = "deployments,services,secrets,clusterroles,validatingwebhookconfigurations,providers,crds";
    let left = management.kubectl(&["get", kinds, "-A", "-oname", "-l=app.kubernetes.io/name=byoh"]).ok().await?;
    assert_eq!(
        Vec::from_iter(left.lines().map(|line| line.starts_with("customresourcedefinition"))),
        [true; 9],
        "{left}"
    );
    assert_eq!(site.get("ByoHost", &node.name).await?["spec"], before["spec"]);

    management.helm(&["install"]).args(RELEASE).args([&chart]).ok().await?;
    let manager = management.add_manager(&[]).await?;
    assert_eq!(site.get("ByoHost", &node.name).await?["metadata"]["uid"], before["metadata"]["uid"]);
    check_manager_works(&site, &node).await?;

    // Away from cert-manager again. A new host passes the webhook only if the new certificate is trusted.
    management.helm(&["upgrade"]).args(RELEASE).args([&chart, NO_CERT_MANAGER]).ok().await?;
    manager.remove().await?;
    let _manager = management.add_manager(&[]).await?;
    site.host(&[]).await.map(drop)
}

async fn an_upgrade_changes_the_crds_and_keeps_the_certificate(site: &Site<'_>, chart: &str) -> Result<Controller> {
    let management = site.management;
    let certificate = ["get", "secret", "byoh-webhook-generated-cert", "-n=providers", "-o=jsonpath={.data}"];
    let before = management.kubectl(&certificate).ok().await?;
    assert!(management.kubectl(HOSTS_CRD).ok().await?.contains(OLD_COLUMN));

    let values = json!({
        "clusterctl": {"inventory": true},
        "podDisruptionBudget": {"enabled": true},
        "manager": {"hostOfflineAfter": "15s", "releaseTimeout": "1m", "verbosity": 4, "allowCrossNamespaceHosts": true},
    });
    let upgrade = management.helm(&["upgrade"]).args(RELEASE).args([chart, NO_CERT_MANAGER, "--values=-"]);
    upgrade.stdin(values.to_string()).ok().await?;
    assert!(!management.kubectl(HOSTS_CRD).ok().await?.contains(OLD_COLUMN));
    assert_eq!(management.kubectl(&certificate).ok().await?, before);
    management.kubectl(&["get", "pdb", "byoh-controller-manager", "-n=providers"]).ok().await?;
    let manager = management.add_manager(&[]).await?;
    management.manager().remove().await?;
    Ok(manager)
}

/// Each tool takes the cluster from Helm's installation to clusterctl's, and back.
async fn moves_go_both_ways(site: &Site<'_>, other: &Management, node: &Member) -> Result<()> {
    let away = Site { management: other, namespace: site.namespace.clone(), token: String::new() };
    let claim = site.get("ByoHost", &node.name).await?["spec"]["claim"].clone();
    for with_clusterctl in [true, false] {
        for (from, to) in [(site, &away), (&away, site)] {
            let target = to.management.kubeconfig().display().to_string();
            let flags = ["-n", &site.namespace, "--to-kubeconfig", &target];
            if with_clusterctl {
                from.management.byohctl(&["handover", "--yes"]).args(flags).ok().await?;
                from.management.clusterctl(&["move"]).args(flags).ok().await?;
            } else {
                from.management.byohctl(&["move", "--yes", "--clusters", CLUSTER]).args(flags).ok().await?;
            }
            ensure!(from.api("ByoHost").get_opt(&node.name).await?.is_none(), "the host has stayed");
            to.until_running("first").await?;
            let reported = |host: &_| condition(host, "Online")["status"] == "True";
            to.until("ByoHost", &node.name, "is online", reported).await?;
            assert_eq!(to.until_phase(&node.name, "Provisioned").await?["spec"]["claim"], claim);
            let initialized = |cluster: &_| condition(cluster, "ControlPlaneInitialized")["status"] == "True";
            to.until("Cluster", CLUSTER, "can move on", initialized).await?;
        }
    }
    Ok(())
}
