//! Checks against v0.5.0's own CRDs and templates, which are kept beside the checkout in `../shared`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use byoh_lab::{checkout, eventually};
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::support::{SKIP, Site, text};

tests![
    no_field_short_name_or_column_is_lost,
    the_check_notices_a_loss,
    the_template_applies_unchanged,
    the_cluster_class_applies_unchanged
];

pub fn shared(path: &str) -> Result<PathBuf> {
    let path = checkout("../shared").join(path);
    ensure!(path.exists(), "{} is missing", path.display());
    Ok(path)
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// What the old schema allows or gives that the new one does not.
fn lost_in_schema(old: &Value, new: &Value, path: &str) -> Vec<String> {
    if new["x-kubernetes-preserve-unknown-fields"] == true && new["type"].is_null() {
        return Vec::new();
    }
    let changed = ["type", "format", "default", "x-kubernetes-map-type", "enum", "pattern"]
        .into_iter()
        .filter(|key| old[key] != new[key]);
    let mut lost: Vec<_> = changed.map(|key| format!("{path}: {key} was {} and is {}", old[key], new[key])).collect();
    let newly_required = each(&new["required"]).filter(|field| !each(&old["required"]).any(|before| before == *field));
    lost.extend(newly_required.map(|field| format!("{path}: {field} is newly required")));
    for (name, field) in old["properties"].as_object().into_iter().flatten() {
        lost.extend(lost_in_schema(field, &new["properties"][name], &format!("{path}.{name}")));
    }
    for nested in ["items", "additionalProperties"].into_iter().filter(|nested| old[nested].is_object()) {
        lost.extend(lost_in_schema(&old[nested], &new[nested], &format!("{path}[]")));
    }
    lost
}

fn lost_in_crd(old: &Value, new: &Value) -> Vec<String> {
    let (old, new) = (&old["spec"], &new["spec"]);
    let (was, is) = (&old["versions"][0], &new["versions"][0]);
    let mut lost = lost_in_schema(
        &was["schema"]["openAPIV3Schema"],
        &is["schema"]["openAPIV3Schema"],
        text(&old["names"]["kind"]),
    );
    for pointer in [
        "/group",
        "/scope",
        "/names/kind",
        "/names/listKind",
        "/names/singular",
        "/versions/0/name",
        "/versions/0/subresources",
    ] {
        lost.extend((old.pointer(pointer) != new.pointer(pointer)).then(|| pointer.to_owned()));
    }
    for list in ["shortNames", "categories"] {
        let gone = each(&old["names"][list]).filter(|name| !each(&new["names"][list]).any(|kept| kept == *name));
        lost.extend(gone.map(|name| format!("{list} {name}")));
    }
    let same =
        |one: &Value, other: &Value| ["name", "type", "jsonPath", "priority"].iter().all(|key| one[key] == other[key]);
    let gone = each(&was["additionalPrinterColumns"])
        .filter(|column| !each(&is["additionalPrinterColumns"]).any(|kept| same(kept, column)));
    lost.extend(gone.map(|column| format!("column {}", column["name"])));
    lost
}

/// Each of v0.5.0's CRDs with ours.
fn crd_pairs() -> Result<Vec<(Value, Value)>> {
    let read = |path: PathBuf| {
        anyhow::Ok(serde_saphyr::from_str::<Value>(
            &fs::read_to_string(&path).with_context(|| path.display().to_string())?,
        )?)
    };
    let pair = |file: std::io::Result<fs::DirEntry>| {
        let old = read(file?.path())?;
        let new = read(checkout("crds").join(format!("{}.yaml", text(&old["spec"]["names"]["plural"]))))?;
        Ok((old, new))
    };
    fs::read_dir(shared("v0.5.0-crds")?)?.map(pair).collect()
}

async fn no_field_short_name_or_column_is_lost() -> Result<()> {
    let pairs = crd_pairs()?;
    assert_eq!(pairs.len(), 8);
    assert_eq!(pairs.iter().flat_map(|(old, new)| lost_in_crd(old, new)).collect::<Vec<_>>(), [] as [String; 0]);
    Ok(())
}

async fn the_check_notices_a_loss() -> Result<()> {
    let (old, new) =
        crd_pairs()?.into_iter().find(|(old, _)| old["spec"]["names"]["kind"] == "ByoHost").context("no ByoHost")?;
    let address =
        "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/network/items/properties/ipAddrs";
    for pointer in [address, "/spec/names/shortNames", "/spec/versions/0/additionalPrinterColumns"] {
        let mut damaged = new.clone();
        *damaged.pointer_mut(pointer).context(pointer)? = Value::Null;
        assert!(!lost_in_crd(&old, &damaged).is_empty(), "{pointer}");
    }
    Ok(())
}

/// Applies the files, and waits until the first control plane has run Cluster API's real bootstrap data on a host.
async fn provisions(files: &[&str]) -> Result<()> {
    let site = Site::empty(crate::shared().await?, "v050").await?;
    let host = site.host(&[SKIP]).await?;
    for file in files {
        let path = shared(&format!("v0.5.0-templates/{file}"))?;
        let mut generate = site.management.clusterctl(&["generate", "yaml", "--from"]).args([path]);
        let endpoint = byoh_lab::new_endpoint()?.to_string();
        for (name, value) in [
            ("CLUSTER_NAME", "old"),
            ("NAMESPACE", &site.namespace),
            ("KUBERNETES_VERSION", "v1.34.3"),
            ("CONTROL_PLANE_MACHINE_COUNT", "1"),
            ("WORKER_MACHINE_COUNT", "1"),
            ("CONTROL_PLANE_ENDPOINT_IP", &endpoint),
        ] {
            generate = generate.env(name, value);
        }
        site.management.apply(&site.namespace, &generate.ok().await?).await?;
    }
    site.until_phase(&host.name, "Provisioned").await?;
    assert_eq!(host.ran("init"), 1);
    let pod: Value = serde_saphyr::from_str(&host.read("/etc/kubernetes/manifests/kube-vip.yaml").await?)?;
    assert!(
        each(&pod["spec"]["containers"][0]["env"])
            .any(|variable| *variable == json!({"name": "vip_interface", "value": "eth0"}))
    );
    eventually("the worker has its ByoMachine too", async || {
        let machines = site.api("ByoMachine").list(&ListParams::default()).await?.items;
        ensure!(machines.len() == 2, "there are {}", machines.len());
        Ok(())
    })
    .await
}

async fn the_template_applies_unchanged() -> Result<()> {
    provisions(&["cluster-template.yaml"]).await
}

async fn the_cluster_class_applies_unchanged() -> Result<()> {
    provisions(&["clusterclass-quickstart.yaml", "cluster-template-topology.yaml"]).await
}
