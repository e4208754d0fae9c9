//! Third-party installers, under v0.5.0's contract. Each test plays the installer's controller.

use anyhow::Result;
use byoh_lab::{apply, eventually};
use serde_json::{Value, json};

use crate::legacy::go_agent::GoAgent;
use crate::support::{CLUSTER, JOIN, Member, OURS, SKIP, Site, cloud_config, condition, gate};

tests![
    its_scripts_install_and_uninstall,
    a_half_done_install_is_undone,
    an_install_that_still_runs_is_ended,
    a_failing_uninstall_quarantines_until_it_is_skipped,
    its_faults_are_explained,
    a_go_agent_runs_its_scripts_too,
    a_host_that_skips_installation_waits_for_none,
];

const CONFIG: &str = "AcmeInstaller";

async fn site_with_installer(prefix: &str) -> Result<Site<'static>> {
    let site = Site::new(prefix).await?;
    for kind in [CONFIG.to_owned(), format!("{CONFIG}Template")] {
        let (plural, group) = (format!("{}s", kind.to_lowercase()), "infrastructure.cluster.x-k8s.io");
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = json!({"name": "v1beta1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
        let metadata = json!({"name": format!("{plural}.{group}")});
        let crd = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec});
        apply(&site.management.client(), crd).await?;
    }
    let template =
        json!({"spec": {"template": {"metadata": {"labels": {"from": "template"}}, "spec": {"flavour": "mint"}}}});
    eventually("the kind is served", async || site.apply(&format!("{CONFIG}Template"), "t", template.clone()).await)
        .await?;
    Ok(site)
}

fn using(template: &str) -> Value {
    json!({"installerRef": {"apiVersion": OURS, "kind": format!("{CONFIG}Template"), "name": template}})
}

async fn report(site: &Site<'_>, status: Value) -> Result<()> {
    site.patch_status(CONFIG, "m", status).await
}

/// Makes a host and machine `m`, and answers as an installer does, once the machine asks.
async fn install(site: &Site<'_>, install: &str, uninstall: &str) -> Result<Member> {
    let host = site.host(&["--downloadpath=/var/bundles"]).await?;
    answer(site, install, uninstall).await?;
    Ok(host)
}

async fn answer(site: &Site<'_>, install: &str, uninstall: &str) -> Result<()> {
    site.machine("m", using("t"), &cloud_config(&["test -e /opt/installed", JOIN])).await?;
    let asks = |machine: &Value| condition(machine, "BYOHostReady")["reason"] == "InstallationSecretNotAvailable";
    let machine = site.until("ByoMachine", "m", "asks for the scripts", asks).await?;
    assert_eq!(machine["status"]["hostinfo"]["osname"], "linux", "installers read this along with the reason");

    site.apply("Secret", "scripts", json!({"stringData": {"install": install, "uninstall": uninstall}})).await?;
    report(site, json!({"ready": true, "installationSecret": {"name": "scripts", "namespace": site.namespace}})).await
}

async fn a_go_agent_runs_its_scripts_too() -> Result<()> {
    let site = site_with_installer("go-scripts").await?;
    let agent = GoAgent::adopted(&site, false).await?;
    answer(&site, "install", "uninstall").await?;
    agent.until_running("m").await?;
    agent.release("m").await?;
    assert_eq!(*agent.ran.borrow(), ["install", "join", "reset", "uninstall"]);
    Ok(())
}

async fn its_scripts_install_and_uninstall() -> Result<()> {
    let site = site_with_installer("scripts").await?;
    let host = install(
        &site,
        "echo {{.BundleDownloadPath}} >/opt/installed; mkdir -p /etc/cni/net.d; touch /etc/cni/net.d/10-sample.conflist",
        "mv /opt/installed /lab/{{ .BundleDownloadPath }}-was",
    )
    .await?;
    host.run("mkdir /lab/var").ok().await?;
    site.until_running("m").await?;
    assert_eq!(host.read("/opt/installed").await?, "/var/bundles\n");
    assert!(!host.exists("/etc/cni/net.d/10-sample.conflist").await?);
    assert_eq!(
        condition(&site.get("ByoHost", &host.name).await?, "K8sComponentsInstallationSucceeded")["status"],
        "True"
    );

    let config = site.get(CONFIG, "m").await?;
    let (metadata, owner) = (&config["metadata"], &config["metadata"]["ownerReferences"][0]);
    assert_eq!(config["spec"], json!({"flavour": "mint"}));
    assert_eq!(metadata["labels"], json!({"from": "template", "cluster.x-k8s.io/cluster-name": CLUSTER}));
    assert_eq!(metadata["annotations"]["byoh.infrastructure.cluster.x-k8s.io/k8sversion"], "v1.34.3");
    assert_eq!(metadata["annotations"]["cluster.x-k8s.io/cloned-from-name"], "t");
    assert!(owner["kind"] == "ByoMachine" && owner["controller"] == true, "{owner}");

    // v0.5.0 hung for good on "UninstallationScript not found", and ran `kubeadm reset` again and again.
    for (kind, name) in [("Secret", "scripts"), ("Secret", "m"), (CONFIG, "m"), ("ByoCluster", CLUSTER)] {
        site.delete(kind, name).await?;
    }
    site.release("m", &host).await?;
    assert!(host.exists("/lab/var/bundles-was").await? && !host.exists("/opt/installed").await?);
    assert_eq!(host.ran("reset"), 1);
    site.until_gone("ByoCluster", CLUSTER).await
}

async fn a_half_done_install_is_undone() -> Result<()> {
    let site = site_with_installer("half").await?;
    let host = install(&site, "touch /opt/half; echo no such package >&2; exit 100", "rm /opt/half").await?;
    let message = site.until_reason("ByoMachine", "m", "K8sComponentsInstallationFailed", "no such package").await?;
    assert!(message.contains("install script") && message.contains("code 100"), "{message}");
    site.release("m", &host).await?;
    assert!(!host.exists("/opt/half").await?);
    assert_eq!(host.kubeadm_calls(), [] as [String; 0]);
    Ok(())
}

async fn an_install_that_still_runs_is_ended() -> Result<()> {
    let site = site_with_installer("running").await?;
    let host = install(&site, &format!("echo $$ >/lab/pid; {}", gate("install")), "").await?;
    host.wait_for_file("/lab/install.reached").await?;
    site.release("m", &host).await?;
    assert!(!host.run("grep -qs '^State:.[RSD]' /proc/$(cat /lab/pid)/status").await?.status.success());
    Ok(())
}

async fn a_failing_uninstall_quarantines_until_it_is_skipped() -> Result<()> {
    let site = site_with_installer("uninstall").await?;
    let host = install(&site, "touch /opt/installed", "echo x >>/lab/tries; echo dpkg is locked; exit 2").await?;
    site.until_running("m").await?;
    site.delete("Machine", "m").await?;
    site.until_gone("Machine", "m").await?;
    site.until_phase(&host.name, "Quarantined").await?;
    site.until_reason("ByoHost", &host.name, "UninstallFailed", "dpkg is locked").await?;
    assert!(host.read("/lab/tries").await?.lines().count() > 1);

    site.management
        .byohctl(&["host", "release", &host.name, "-n", &site.namespace, "--skip-uninstall", "--yes"])
        .ok()
        .await?;
    site.until_phase(&host.name, "Available").await?;
    assert_eq!(host.ran("reset"), 1, "a release resets once, however often the rest is retried");
    Ok(())
}

async fn its_faults_are_explained() -> Result<()> {
    let site = site_with_installer("faults").await?;
    let host = site.host(&[]).await?;
    site.machine("none", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "none", "BYOHostsUnavailable", "1 needing spec.installerRef").await?;

    site.machine("m", using("late"), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "InstallerUnusable", "\"late\" not found").await?;
    site.apply(&format!("{CONFIG}Template"), "late", json!({"spec": {"template": {"spec": {}}}})).await?;
    site.until_reason("ByoMachine", "m", "InstallationSecretNotAvailable", "Waiting for AcmeInstaller m").await?;
    report(&site, json!({"failureMessage": "unknown OS"})).await?;
    site.until_reason("ByoMachine", "m", "InstallationSecretNotAvailable", "unknown OS").await?;
    report(&site, json!({"ready": true, "installationSecret": {"name": "m"}})).await?;
    site.until_reason("ByoMachine", "m", "InstallerUnusable", "holds the bootstrap data").await?;
    assert_eq!(host.ran("join"), 0);
    Ok(())
}

async fn a_host_that_skips_installation_waits_for_none() -> Result<()> {
    let site = site_with_installer("skips").await?;
    let host = site.host(&[SKIP]).await?;
    site.machine("m", using("t"), &cloud_config(&[JOIN])).await?;
    site.until_running("m").await?;
    site.release("m", &host).await?;
    assert_eq!(host.ran("reset"), 1, "v0.5.0 skipped the reset along with the installation");
    Ok(())
}
