//! Where installations come from: the K8sInstallerConfig reconciler, failing downloads, and `byohctl mirror`.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use byoh::artifacts::{self, Component, Facts, Plan};
use byoh_lab::{KUBERNETES, Mirror, Run, api, apply, eventually, new_endpoint, scratch};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::support::{CLUSTER, JOIN, OURS, SKIP, Site, cloud_config, condition, gate, text};

tests![
    the_plan_follows_its_config_until_the_machine_is_a_node,
    a_config_of_v0_5_0_keeps_its_secret_and_loses_its_finalizer,
    a_failed_download_reaches_the_machine,
    a_full_disk_is_named_and_not_left_full,
    byohctl_makes_a_mirror_that_installs,
    byohctl_mirror_obeys_the_proxy_variables,
];

const CONFIG: &str = "K8sInstallerConfig";
const PLAN: &str = "m-install-plan";

fn architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}

async fn machine_with_installer(site: &Site<'_>, spec: Value, runcmd: &[&str]) -> Result<()> {
    let kind = "K8sInstallerConfigTemplate";
    site.apply(kind, "t", json!({"spec": {"template": {"spec": spec}}})).await?;
    let reference = json!({"installerRef": {"apiVersion": OURS, "kind": kind, "name": "t"}});
    site.machine("m", reference, &cloud_config(runcmd)).await
}

async fn until_plan(site: &Site<'_>, what: &str, holds: impl Fn(&Plan) -> bool) -> Result<Plan> {
    eventually(&format!("the plan {what}"), async || {
        let secret = site.get("Secret", PLAN).await?;
        let plan = Plan::parse(&BASE64_STANDARD.decode(text(&secret["data"]["plan"]))?)?;
        ensure!(holds(&plan), "{plan:?}");
        Ok(plan)
    })
    .await
}

async fn set_status(site: &Site<'_>, status: Value) -> Result<()> {
    site.api(CONFIG).patch_status("m", &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await?;
    Ok(())
}

async fn the_plan_follows_its_config_until_the_machine_is_a_node() -> Result<()> {
    let site = Site::new("plan").await?;
    let host = site.host(&[SKIP]).await?;
    let spec = json!({"mirror": "/srv/first", "secretRef": {"name": "login"}});
    machine_with_installer(&site, spec, &[&gate("join"), JOIN]).await?;
    site.until_reason(CONFIG, "m", "InvalidSpec", "Create Secret \"login\"").await?;

    for password in ["hunter2", "rotated"] {
        site.apply("Secret", "login", json!({"stringData": {"username": "me", "password": password}})).await?;
        let has_it = |plan: &Plan| plan.access.login.as_ref().is_some_and(|login| login.password == password);
        let plan = until_plan(&site, "has the login", has_it).await?;
        assert_eq!((plan.kubernetes_version.as_str(), plan.architecture.as_str()), ("1.34.3", architecture()));
    }
    let is_ready = |config: &Value| config["status"]["ready"] == true;
    let status = &site.until(CONFIG, "m", "is ready", is_ready).await?["status"];
    assert_eq!((text(&status["installationSecret"]["name"]), &status["failureMessage"]), (PLAN, &Value::Null));

    let control_plane = json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1beta1", "kind": "KubeadmControlPlane",
        "metadata": {"name": "cp", "namespace": site.namespace, "annotations": {"cluster.x-k8s.io/paused": ""}},
        "spec": {
            "version": "v1.34.3",
            "machineTemplate": {"infrastructureRef": {"apiVersion": OURS, "kind": "ByoMachineTemplate", "name": "t"}},
            "kubeadmConfigSpec": {"clusterConfiguration": {"imageRepository": "images.example/k8s"}},
        },
    });
    let reference = json!({"apiVersion": control_plane["apiVersion"], "kind": control_plane["kind"], "name": "cp"});
    apply(&site.management.client(), control_plane).await?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": true, "controlPlaneRef": reference}})).await?;
    site.until(CONFIG, "m", "is paused", |config| condition(config, "Paused")["status"] == "True").await?;
    until_plan(&site, "is left alone", |plan| plan.containerd.image_repository.is_none()).await?;
    site.patch("Cluster", CLUSTER, json!({"spec": {"paused": false}})).await?;
    let follows = |plan: &Plan| plan.containerd.image_repository.as_deref() == Some("images.example/k8s");
    let last = until_plan(&site, "has the cluster's imageRepository", follows).await?;

    host.write("/lab/join.go", "").await?;
    site.until("ByoMachine", "m", "is a node", |machine| machine["status"]["ready"] == true).await?;
    site.delete("Secret", "login").await?;
    site.patch(CONFIG, "m", json!({"spec": {"mirror": "/srv/second"}})).await?;
    set_status(&site, Value::Null).await?;
    site.until(CONFIG, "m", "has its status again", is_ready).await?;
    assert_eq!(until_plan(&site, "is there", |_| true).await?, last);

    let uid = &site.get(CONFIG, "m").await?["metadata"]["uid"];
    let secrets = api(&site.management.client(), "v1", "Secret", Some(&site.namespace));
    assert_eq!(&json!(secrets.get(PLAN).await?)["metadata"]["ownerReferences"][0]["uid"], uid);
    ensure!(!site.management.manager().log().contains("hunter2"), "the manager logged a password");
    Ok(())
}

async fn a_config_of_v0_5_0_keeps_its_secret_and_loses_its_finalizer() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "stored").await?;
    let metadata = json!({
        "finalizers": ["k8sinstallerconfig.infrastructure.cluster.x-k8s.io"],
        "annotations": {"cluster.x-k8s.io/paused": ""},
    });
    let spec = json!({"bundleRepo": "bundles.example/byoh", "bundleType": "k8s"});
    site.apply(CONFIG, "m", json!({"metadata": metadata, "spec": spec})).await?;
    let paused = site.until(CONFIG, "m", "is paused", |config| condition(config, "Paused")["status"] == "True").await?;
    assert_eq!(paused["metadata"]["finalizers"], metadata["finalizers"]);
    let answer = json!({"ready": true, "installationSecret": {"name": "m"}});
    set_status(&site, json!({"ready": true, "installationSecret": answer["installationSecret"], "conditions": null}))
        .await?;

    site.patch(CONFIG, "m", json!({"metadata": {"annotations": null}})).await?;
    site.until(CONFIG, "m", "has no finalizer", |config| config["metadata"]["finalizers"].is_null()).await?;
    site.apply(CONFIG, "later", json!({"spec": {}})).await?;
    site.until_reason(CONFIG, "later", "WaitingForOwner", "").await?;
    assert_eq!(site.get(CONFIG, "m").await?["status"], answer);
    Ok(())
}

async fn a_failed_download_reaches_the_machine() -> Result<()> {
    let (site, mirror) = (Site::new("download").await?, Mirror::start().await?);
    let host = site.host(&[]).await?;
    machine_with_installer(&site, json!({"mirror": "/srv/nothing"}), &[JOIN]).await?;
    site.until_reason("ByoMachine", "m", "K8sComponentsInstallationFailed", "/srv/nothing").await?;
    site.patch(CONFIG, "m", json!({"spec": {"mirror": "files.example"}})).await?;
    site.until_reason(CONFIG, "m", "InvalidSpec", "Correct the mirror").await?;

    let fails_with = async |spec: Value, parts: [&str; 3]| -> Result<()> {
        site.patch(CONFIG, "m", json!({"spec": spec})).await?;
        let message = site.until_reason("ByoMachine", "m", "K8sComponentsInstallationFailed", parts[0]).await?;
        ensure!(parts.iter().all(|part| message.contains(part)), "{message}");
        Ok(())
    };
    let empty = format!("{}/empty", mirror.url());
    fails_with(json!({"mirror": empty}), ["404 Not Found", &empty, "version exists"]).await?;

    let mut spec = mirror.installer_spec();
    spec["pins"][1]["sha256"] = json!({architecture(): "0".repeat(64)});
    fails_with(spec, ["wrong digest", "/runc.", "Check a pinned digest"]).await?;

    let vacant = format!("http://{}", new_endpoint()?);
    fails_with(json!({"mirror": vacant}), ["No route to host", &vacant, "Check the route"]).await?;
    assert_eq!(host.ran("join"), 0);
    Ok(())
}

fn plan_from(mirror: &Mirror, directory: &Path) -> Result<Plan> {
    let spec = serde_json::from_value(json!({"mirror": directory, "pins": mirror.installer_spec()["pins"]}))?;
    let facts = Facts { kubernetes_version: KUBERNETES, architecture: architecture(), ..Facts::default() };
    artifacts::resolve(&spec, &facts).map_err(anyhow::Error::msg)
}

async fn a_full_disk_is_named_and_not_left_full() -> Result<()> {
    let (mirror, disk) = (Mirror::start().await?, scratch("small-disk")?);
    ensure!(Command::new("mount").args(["-t", "tmpfs", "-o", "size=12m", "tmpfs"]).arg(&disk).status()?.success());
    let plan = plan_from(&mirror, &mirror.directory())?;
    // The first does not fit, and the second does not fit once unpacked.
    for (component, step) in [(Component::Kubeadm, "cannot write"), (Component::CniPlugins, "cannot unpack")] {
        let message = artifacts::fetch(&plan, &[component], &disk).await.unwrap_err().to_string();
        let parts = [step, &disk.display().to_string(), "the disk is full", "--downloadpath"];
        ensure!(parts.iter().all(|part| message.contains(part)), "{message}");
        assert_eq!(fs::read_dir(disk.join("releases"))?.count(), 0);
    }
    ensure!(Command::new("umount").arg(&disk).status()?.success());
    Ok(())
}

async fn byohctl_mirror(from: &Mirror, directory: &Path, version: &str) -> Result<Run> {
    let spec = from.installer_spec();
    let pins = spec["pins"].as_array().into_iter().flatten();
    let pins = pins.map(|pin| format!("--pin={}={}", text(&pin["component"]), text(&pin["version"])));
    let flags = ["mirror", "--kubernetes-version", version, "--arch", architecture(), "--from", &from.url()];
    Ok(crate::shared().await?.byohctl(&flags).args(pins).args([directory]))
}

async fn byohctl_makes_a_mirror_that_installs() -> Result<()> {
    let (origin, directory, cache) = (Mirror::start().await?, scratch("mirror")?, scratch("cache")?);
    let images = byohctl_mirror(&origin, &directory, KUBERNETES).await?.ok().await?;
    assert_eq!((images.lines().count(), origin.requests().len()), (7, 14), "{images}");
    ensure!(images.lines().any(|image| image == "registry.k8s.io/pause:3.10.1"), "{images}");

    let runc = format!("github.com/opencontainers/runc/releases/download/v1.5.4/runc.{}", architecture());
    fs::write(directory.join(&runc), "damaged")?;
    let again = byohctl_mirror(&origin, &directory, KUBERNETES).await?;
    let report: Value =
        serde_json::from_str(&again.args(["--image-repository=own.example/k8s", "-ojson"]).ok().await?)?;
    let files: Vec<_> = origin.requests().split_off(14).into_iter().filter(|path| !path.contains(".sha256")).collect();
    assert_eq!(files, [format!("/{runc}")]);
    assert_eq!(report["files"].as_array().map(Vec::len), Some(7));
    // What kubeadm itself would pull from that repository.
    let kubeadm = directory.join(text(&report["files"][0]["path"]));
    let question =
        ["config", "images", "list", "--image-repository=own.example/k8s", "--kubernetes-version", KUBERNETES];
    let pulled = String::from_utf8(Command::new(kubeadm).args(question).output()?.stdout)?;
    let targets: Vec<_> =
        report["images"].as_array().into_iter().flatten().map(|image| text(&image["target"])).collect();
    assert_eq!(targets, pulled.lines().collect::<Vec<_>>());

    let programs = artifacts::fetch(&plan_from(&origin, &directory)?, &Component::ALL, &cache).await?;
    assert!(Component::ALL.iter().all(|component| programs.iter().any(|program| program.component == *component)));
    assert_eq!(origin.requests().len(), 14 + 8);
    Ok([directory, cache].iter().try_for_each(fs::remove_dir_all)?)
}

async fn byohctl_mirror_obeys_the_proxy_variables() -> Result<()> {
    // A web server that goes by a request's path alone also serves as a plain proxy.
    let (origin, proxy, directory) = (Mirror::start().await?, Mirror::start().await?, scratch("proxied")?);
    for (no_proxy, requests) in [("other.example", (0, 10)), ("other.example,10.77.0.0/16", (7, 10)), ("*", (14, 10))] {
        let run = byohctl_mirror(&origin, &directory, "1.99.0").await?;
        let output = run.env("HTTP_PROXY", proxy.url()).env("NO_PROXY", no_proxy).await?;
        assert_eq!(output.status.code(), Some(1));
        ensure!(output.stderr.contains("v1.99.0/bin/linux") && output.stderr.contains("404"), "{}", output.stderr);
        assert_eq!((origin.requests().len(), proxy.requests().len()), requests);
    }
    Ok(fs::remove_dir_all(directory)?)
}
