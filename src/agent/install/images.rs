//! The images that a node needs to become Ready, whatever its cluster runs.

use std::path::{Path, PathBuf};

use super::commands::ask;
use crate::{agent::host::StepFailure, artifacts::Plan};

/// Only kubeadm knows the tag that goes with each Kubernetes version.
async fn listed_by_kubeadm(plan: &Plan, bin_dir: &Path, name: &str) -> Result<Option<String>, StepFailure> {
    let version = format!("--kubernetes-version=v{}", plan.kubernetes_version);
    let repository = plan.containerd.image_repository.as_ref().map(|name| format!("--image-repository={name}"));
    let question: Vec<_> = ["config", "images", "list", &version].into_iter().chain(repository.as_deref()).collect();
    let images = ask(bin_dir.join("kubeadm"), &question).await?;
    Ok(images.lines().find(|image| image.contains(&format!("/{name}:"))).map(str::to_owned))
}

pub async fn sandbox_image(plan: &Plan, bin_dir: &Path) -> Result<String, StepFailure> {
    if let Some(image) = &plan.containerd.sandbox_image {
        return Ok(image.clone());
    }
    listed_by_kubeadm(plan, bin_dir, "pause").await?.ok_or_else(|| {
        StepFailure::new("choosing the sandbox image", "kubeadm lists none; set sandboxImage in the installer's config")
    })
}

/// Pulls the sandbox image and kube-proxy's while the bootstrap runs. The kubelet would begin only once the node has
/// joined, and it still pulls whatever this does not.
pub async fn pull_ahead(plan: Plan, bin_dir: PathBuf, socket: String, sandbox_image: String) {
    let (crictl, endpoint) = (bin_dir.join("crictl"), format!("--runtime-endpoint=unix://{socket}"));
    let pull = async |image: &str| {
        if ask(&crictl, &[&endpoint, "inspecti", "--", image]).await.is_err()
            && let Err(failure) = ask(&crictl, &[&endpoint, "pull", "--", image]).await
        {
            tracing::debug!("leaving an image to the kubelet: {failure}");
        }
    };
    let kube_proxy = async {
        if let Ok(Some(image)) = listed_by_kubeadm(&plan, &bin_dir, "kube-proxy").await {
            pull(&image).await;
        }
    };
    tokio::join!(pull(&sandbox_image), kube_proxy);
}
