//! What the new kubeadm is asked to do in an upgrade, and the static pods that it changes.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::{Value, json};

use super::cluster;
use crate::{
    agent::host::{
        Runner, Step, StepFailure, disk,
        node::{
            self, API_SERVER_POD,
            control_plane::{COMPONENTS, manifest},
        },
    },
    api::{operation::UpgradeNode, version::KubernetesVersion},
};

/// kubeadm gives each component five minutes, and must have the time to roll back.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The first with the configuration format v1beta4.
const OLDEST_MINOR_TO_PULL: u32 = 31;

/// Those of the control plane's components that this node runs.
pub fn components() -> impl Iterator<Item = &'static str> {
    COMPONENTS.into_iter().filter(|component| manifest(component).exists())
}

pub fn manifests() -> impl Iterator<Item = PathBuf> {
    components().map(manifest)
}

/// Whether any component of the control plane has this version.
pub fn has_upgraded_to(version: &str) -> bool {
    let tag = format!(":v{}", version.trim_start_matches('v'));
    let has_tag = |path| fs::read_to_string(path).is_ok_and(|pod| pod.lines().any(|line| line.ends_with(&tag)));
    !version.is_empty() && manifests().any(has_tag)
}

pub fn check_patches(UpgradeNode { patches_directory: directory, .. }: &UpgradeNode) -> Result<(), String> {
    if directory.is_empty() || Path::new(directory).is_dir() {
        return Ok(());
    }
    Err(format!("kubeadm's patches in {directory} are gone, as files in /run are after a reboot. Put them back"))
}

/// `scratch` is a private directory.
pub async fn pull_images(runner: &Runner, kubeadm: &Path, version: &str, scratch: &Path) -> Result<(), StepFailure> {
    const STEP: &str = "pulling images";
    if version.parse::<KubernetesVersion>().is_ok_and(|version| version.minor < OLDEST_MINOR_TO_PULL) {
        return Ok(());
    }
    let of_cluster = cluster::cluster_configuration().await.map_err(|cause| StepFailure::new(STEP, cause))?;
    let (config, path) =
        (images_config(&of_cluster, version, Path::new(API_SERVER_POD).exists()), scratch.join("images.yaml"));
    disk::write_private(&path, config.to_string().as_bytes()).map_err(|error| StepFailure::new(STEP, error))?;
    let arguments = ["config", "images", "pull", "--config"].map(OsString::from).into_iter().chain([path.into()]);
    run(runner, STEP, kubeadm, arguments.chain(node::cri_socket_flag().map(Into::into))).await
}

/// Only what decides the images, since the new kubeadm may refuse a feature gate that the cluster still has.
fn images_config(of_cluster: &Value, version: &str, is_control_plane: bool) -> Value {
    let image = |of: &Value| json!({"imageRepository": of["imageRepository"], "imageTag": of["imageTag"]});
    let no_etcd = json!({"external": {"endpoints": ["https://etcd.invalid"]}});
    let has_etcd = is_control_plane && of_cluster["etcd"]["external"].is_null();
    json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "kubernetesVersion": format!("v{version}"),
        "imageRepository": of_cluster["imageRepository"],
        "etcd": if has_etcd { json!({"local": image(&of_cluster["etcd"]["local"])}) } else { no_etcd },
        "dns": if is_control_plane { image(&of_cluster["dns"]) } else { json!({"disabled": true}) },
    })
}

/// No node is the first: KubeadmControlPlane has set the version in kubeadm-config, and it upgrades the add-ons.
pub async fn upgrade_node(runner: &Runner, kubeadm: &Path, parameters: &UpgradeNode) -> Result<(), StepFailure> {
    let mut arguments = Vec::from(["upgrade", "node", "--skip-phases=addon"].map(String::from));
    if !parameters.patches_directory.is_empty() {
        arguments.push(format!("--patches={}", parameters.patches_directory));
    }
    arguments
        .extend(parameters.ignore_preflight_errors.iter().map(|check| format!("--ignore-preflight-errors={check}")));
    run(runner, "kubeadm upgrade node", kubeadm, arguments.into_iter().map(Into::into)).await
}

pub async fn run(
    runner: &Runner,
    name: &str,
    kubeadm: &Path,
    arguments: impl Iterator<Item = OsString>,
) -> Result<(), StepFailure> {
    let arguments = [kubeadm.into()].into_iter().chain(arguments).collect();
    runner.run(Step { name, script: r#"exec "$@""#, arguments, timeout: Some(TIMEOUT), ..Step::default() }).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_are_the_clusters_own_at_the_new_version() {
        let of_cluster = json!({
            "kubernetesVersion": "v1.35.1", "imageRepository": "r.example.org", "featureGates": {"Gone": true},
            "etcd": {"local": {"imageTag": "3.6.1-0", "dataDir": "/srv"}},
        });
        let [control_plane, worker] = [true, false].map(|role| images_config(&of_cluster, "1.36.0", role));
        assert_eq!([&worker["kubernetesVersion"], &worker["imageRepository"]], ["v1.36.0", "r.example.org"]);
        assert_eq!(control_plane["etcd"]["local"]["imageTag"], "3.6.1-0");
        assert!(worker["etcd"]["local"].is_null() && control_plane["featureGates"].is_null());
    }
}
