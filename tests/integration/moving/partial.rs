//! What a move or a backup cannot carry.

use anyhow::{Result, ensure};
use byoh_lab::{apply, scratch};
use serde_json::json;

use super::{Pair, contents, until_agent};
use crate::ctl::ends;
use crate::support::CORE;

tests![a_move_carries_all_or_nothing_and_a_backup_what_it_can];

async fn a_move_carries_all_or_nothing_and_a_backup_what_it_can() -> Result<()> {
    let pair = Pair::new("whole").await?;
    let Pair { source, target } = &pair;
    let (node, _worker) = (pair.cluster("a").await?, pair.cluster("hosted").await?);
    source.patch("Cluster", "hosted", json!({"spec": {"paused": true}})).await?;
    source
        .patch("Machine", "hosted", json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": null}}}))
        .await?;
    let control_plane =
        json!({"apiVersion": "controlplane.cluster.x-k8s.io/v1beta1", "kind": "KubeadmControlPlane", "name": "hosted"});
    source.patch("Cluster", "hosted", json!({"spec": {"controlPlaneRef": control_plane}})).await?;

    source.machine_without_data("a", "waiting", json!({})).await?;
    let directory = scratch("partial")?.join("backup");
    let backup =
        source.management.byohctl(&["backup", "-n", &source.namespace, "--clusters=a,hosted", "--to-directory"]);
    let output = backup.args([&directory]).await?;
    ensure!(output.stderr.contains("Machine waiting has no Node yet"), "{output:?}");
    ends(output, 5, "has a hosted control plane")?;
    let is_saved = |kind: &str, name: &str| directory.join(format!("{kind}_{}_{name}.yaml", source.namespace)).exists();
    let saved = [("Cluster", "a"), ("ByoHost", &node.name), ("Machine", "waiting"), ("Cluster", "hosted")];
    assert_eq!(saved.map(|(kind, name)| is_saved(kind, name)), [true, true, false, false]);
    source.delete("Machine", "waiting").await?;
    source.until_gone("Machine", "waiting").await?;

    let move_cluster = |name: &str| pair.byohctl(&["move", "--clusters", name]);
    ends(move_cluster("hosted").await?, 3, "has a hosted control plane")?;
    let owner = json!({"apiVersion": CORE, "kind": "Cluster", "name": "a", "uid": source.get("Cluster", "a").await?["metadata"]["uid"]});
    let claim = |owners| {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let metadata = json!({"name": "etcd", "namespace": source.namespace, "ownerReferences": owners});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
    };
    apply(&source.management.client(), claim(json!([owner]))).await?;
    ends(move_cluster("a").await?, 3, "PersistentVolumeClaim etcd belongs to Cluster a")?;
    ensure!(contents(target).await?.is_empty());

    apply(&source.management.client(), claim(json!([]))).await?;
    source
        .apply("Secret", "labelled", json!({"metadata": {"labels": {"clusterctl.cluster.x-k8s.io/move": ""}}}))
        .await?;
    move_cluster("a").ok().await?;
    target.get("Secret", "labelled").await?;
    until_agent(target, &node, "Provisioned").await
}
