//! From the real v0.6.0, which `hack/first-release.sh` builds, to a Cluster API that no longer serves v1beta1.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use byoh_lab::{Management, Options, checkout, eventually, new_endpoint, scratch};
use serde_json::{Value, json};

use super::{CONTROL_PLANE, NAME, WORKER, create, play_workload_cluster};
use crate::{
    ctl::ends,
    support::{Member, SKIP, Site, condition},
};

tests![release_check_clusterctl_upgrades_and_no_machine_is_replaced];

const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.flatten().try_for_each(|file| Ok(fs::copy(file.path(), to.join(file.file_name())).map(drop)?))
}

async fn old_host(site: &Site<'_>, old: &Path) -> Result<Member> {
    let host = site.boot("old").await?;
    let install = "rm /usr/local/bin/byoh-hostagent && install /dev/stdin /usr/local/bin/byoh-hostagent";
    host.run(install).stdin(fs::read(old.join("byoh-hostagent"))?).ok().await?;
    site.enroll(host, &[SKIP]).await
}

async fn get(site: &Site<'_>, kinds: &str, path: &str) -> Result<String> {
    site.management.kubectl(&["get", kinds, &format!("-o=jsonpath={path}"), "-n", &site.namespace]).ok().await
}

async fn until_class_is_applied(site: &Site<'_>) -> Result<()> {
    eventually("the cluster has its class's latest references", async || {
        let class: Value = serde_json::from_str(&get(site, "clusterclass/byoh", "{@}").await?)?;
        ensure!(class["status"]["observedGeneration"] == class["metadata"]["generation"]);
        ensure!(condition(&class, "RefVersionsUpToDate")["status"] == "True", "{}", class["status"]["conditions"]);
        Ok(())
    })
    .await?;
    // A change that the topology passes on shows that it has been through the class again.
    let label = json!({"spec": {"topology": {"controlPlane": {"metadata": {"labels": {"pass": "2"}}}}}});
    site.patch("Cluster", NAME, label).await?;
    eventually("the topology is reconciled", async || {
        ensure!(get(site, "kubeadmcontrolplanes", "{.items[0].metadata.labels.pass}").await? == "2");
        Ok(())
    })
    .await
}

async fn stop_serving_v1beta1(management: &Management) -> Result<()> {
    let all: Value = serde_json::from_str(&management.kubectl(&["get", "crds", "-ojson"]).ok().await?)?;
    for mut crd in all["items"].as_array().cloned().unwrap_or_default() {
        let versions = crd["spec"]["versions"].as_array_mut();
        if let Some(versions) = versions.filter(|all| all.iter().any(|version| version["name"] == "v1beta2")) {
            versions.iter_mut().for_each(|version| version["served"] = json!(version["name"] == "v1beta2"));
            management.kubectl(&["replace", "-f=-"]).stdin(crd.to_string()).ok().await?;
        }
    }
    eventually("v1beta1 is gone", async || {
        ensure!(!management.kubectl(&["get", "--raw=/apis/cluster.x-k8s.io/v1beta1/machines"]).await?.status.success());
        Ok(())
    })
    .await
}

async fn release_check_clusterctl_upgrades_and_no_machine_is_replaced() -> Result<()> {
    let (old, repository) = (checkout(".tools/v0.6.0"), scratch("repository")?.join("infrastructure-byoh"));
    ensure!(old.exists(), "run hack/first-release.sh first");
    copy_files(&old.join("repository"), &repository.join("v0.6.0"))?;
    let components = Some(repository.join("latest/infrastructure-components.yaml"));
    let management = Management::start(Options { components, manager_stopped: true, ..Options::default() }).await?;
    management.kubectl(&["delete", "endpointslices", "--all", "-n=byoh-system"]).ok().await?;
    let old_manager = management.add_manager_from(old.join("byoh-controller-manager"), &[]).await?;
    let site = Site::empty(&management, "released").await?;
    create(&site, "topology", &[("CONTROL_PLANE_ENDPOINT_IP", &new_endpoint()?.to_string())]).await?;
    let first = old_host(&site, &old).await?;
    site.until_phase(&first.name, "Provisioned").await?;
    play_workload_cluster(&site).await?;
    let worker = old_host(&site, &old).await?;
    assert_eq!(site.until_phase(&worker.name, "Provisioned").await?["status"]["agentVersion"], "v0.6.0");
    for role in [CONTROL_PLANE, WORKER] {
        site.until_running(crate::support::text(&super::only(&site, "Machine", role).await?["metadata"]["name"]))
            .await?;
    }
    let what_would_roll = async || {
        let control_plane =
            get(&site, "kubeadmcontrolplanes", "{.items[0].spec.kubeadmConfigSpec} {..infrastructureRef}");
        anyhow::Ok([
            control_plane.await?,
            get(&site, "machines,machinesets,kubeadmconfigtemplates", "{.items[*].metadata.uid}").await?,
        ])
    };
    let before = what_would_roll().await?;

    copy_files(&checkout("dist/infrastructure-byoh").join(VERSION), &repository.join(VERSION))?;
    management.clusterctl(&["upgrade", "apply", "--contract=v1beta2", "--wait-providers=false"]).ok().await?;
    old_manager.remove().await?;
    let _manager = management.add_manager(&["--host-offline-after=15s"]).await?;
    ensure!(management.kubectl(&["get", "providers", "-n=byoh-system"]).ok().await?.contains(VERSION));

    let byohctl = |args: &[&str]| management.byohctl(args).args(["-n", &site.namespace]);
    ensure!(byohctl(&["doctor"]).await?.stdout.contains("Next: byohctl clusterclass upgrade byoh"));
    assert_eq!(byohctl(&["clusterclass", "upgrade", "byoh", "--dry-run"]).ok().await?, "byoh upgraded (dry run)\n");
    assert_eq!(byohctl(&["clusterclass", "upgrade", "byoh"]).ok().await?, "byoh upgraded\n");
    assert_eq!(byohctl(&["clusterclass", "upgrade", "byoh"]).ok().await?, "byoh unchanged\n");
    until_class_is_applied(&site).await?;
    assert_eq!(what_would_roll().await?, before);

    stop_serving_v1beta1(&management).await?;
    for controller in management.cluster_api() {
        controller.start(&[]).await?;
    }
    let second = Site::empty(&management, "later").await?;
    create(&second, "compact", &[("CONTROL_PLANE_ENDPOINT_IP", &new_endpoint()?.to_string())]).await?;
    let new = second.host(&[SKIP]).await?;
    second.until_phase(&new.name, "Provisioned").await?;

    // v0.6.0's agents, under today's manager: a new one is enrolled and claimed, and an old one is released.
    let spare = old_host(&site, &old).await?;
    site.until_phase(&spare.name, "Available").await?;
    ends(byohctl(&["host", "drain", &worker.name, "--yes"]).await?, 0, "")?;
    site.until_phase(&spare.name, "Provisioned").await?;
    assert_eq!([first.ran("reset"), worker.ran("reset")], [0, 1]);
    management.kubectl(&["delete", "clusters", "--all", "-A"]).ok().await?;
    site.until_phase(&first.name, "Available").await?;
    ends(management.byohctl(&["doctor"]).await?, 0, "No problems found").map(drop)
}
