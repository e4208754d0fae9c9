//! `backup`: files that `clusterctl move --from-directory` restores. It changes nothing in the cluster.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File, Permissions},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use kube::api::DynamicObject;

use super::{
    args::{BackupArgs, Choice},
    checks,
    choice::{self, Inventory},
    item::Item,
    management_cluster::ManagementCluster,
};
use crate::{
    api::{Object, names},
    ctl::{
        args::Format,
        failure::Exit,
        output::{self, remark},
        session::Session,
    },
};

/// clusterctl restores only what is owned by a Cluster, a ClusterClass, a ClusterResourceSet, or an object with this label.
const ROOT: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";
/// clusterctl reads every file, and stops at this one.
const INCOMPLETE: &str = "INCOMPLETE";
const MAX_FILE_NAME: usize = 255;

pub async fn run(session: &Session, args: BackupArgs) -> Result<()> {
    choice::require(session, &args.choice)?;
    let directory = &args.to_directory;
    if fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        let message = format!(
            "{} is not empty, and a restore would mix in what it holds; name a new directory",
            directory.display()
        );
        return Err(Exit::Refused.because(message));
    }
    let items = steady_snapshot(&ManagementCluster::open(session, "source").await?, &args.choice).await?;
    write(directory, &items).with_context(|| format!("cannot write to {}", directory.display()))?;
    remark(format!(
        "The files hold the clusters' keys, so keep them as you would those. To restore them, run `clusterctl move \
         --from-directory {} --to-kubeconfig FILE`",
        directory.display()
    ));
    let summary = serde_json::json!({"directory": directory.to_string_lossy(), "objects": items.len()});
    output::print(match session.format {
        Format::Table => format!("{} objects written to {}", items.len(), directory.display()),
        format => output::serialize(&summary, format)?,
    })
}

/// Nothing is paused, so the objects are read until two readings agree.
async fn steady_snapshot(management_cluster: &ManagementCluster<'_>, choice: &Choice) -> Result<Vec<Item>> {
    let clusters = choice::clusters(management_cluster, choice).await?;
    if let Some(selector) = choice.selector.as_ref().filter(|_| clusters.is_empty()) {
        return Err(choice::none_matches(management_cluster, selector));
    }
    let clusters: Vec<_> = clusters.iter().map(String::as_str).collect();
    let mut last: Option<Vec<Item>> = None;
    for _ in 0..10 {
        let mut plan = Inventory::take(management_cluster, &clusters).await?.plan;
        plan.extend(choice::free_hosts(management_cluster, choice).await?);
        checks::refuse_if_any("a backup made now could not be restored", checks::unsettled(&plan))?;
        let items: Vec<_> = plan.into_iter().map(|(item, _)| item).collect();
        let agree = |(one, other): (&Item, &Item)| one.uid() == other.uid() && one.agrees_with(other);
        if last.is_some_and(|last| last.len() == items.len() && last.iter().zip(&items).all(agree)) {
            return Ok(items);
        }
        last = Some(items);
    }
    bail!("the clusters keep changing; try again when no rollout or scaling is in progress")
}

fn restorable(item: &Item, saved: &HashSet<&str>) -> DynamicObject {
    let mut object = item.object.clone();
    let metadata = &mut object.metadata;
    // clusterctl leaves an object out, without a word, if it misses one of its owners.
    let owners: Vec<_> = item.owners().iter().filter(|owner| saved.contains(owner.uid.as_str())).cloned().collect();
    if owners.is_empty() && !item.is_cluster() && !item.is_library() && !item.is_host() {
        metadata.labels.get_or_insert_default().insert(ROOT.into(), String::new());
    }
    metadata.owner_references = Some(owners).filter(|owners| !owners.is_empty());
    if let Some(annotations) = &mut metadata.annotations {
        annotations.retain(|key, _| key != names::HANDOVER && key != names::MOVE);
    }
    // clusterctl unpauses it once all is there.
    if let Some(spec) = object.data.get_mut("spec").and_then(|spec| spec.as_object_mut()).filter(|_| item.is_cluster())
    {
        spec.insert("paused".into(), true.into());
    }
    object
}

fn write(directory: &Path, items: &[Item]) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o700))?;
    let put = |name: &str, content: &[u8]| {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(directory.join(name))?;
        file.write_all(content).and_then(|()| file.sync_all())
    };
    put(INCOMPLETE, b"This backup was interrupted, and must not be restored.\n")?;
    let (saved, mut taken) = (items.iter().map(Item::uid).collect(), HashSet::new());
    for item in items {
        let mut name = format!("{}_{}_{}.yaml", item.kind(), item.object.ns(), item.name());
        if name.len() > MAX_FILE_NAME || !taken.insert(name.clone()) {
            name = format!("{}_{}.yaml", item.kind(), names::sha256_hex(item.id().join("/").as_bytes()));
        }
        put(&name, &serde_json::to_vec(&restorable(item, &saved))?)?;
    }
    fs::remove_file(directory.join(INCOMPLETE))?;
    Ok(File::open(directory)?.sync_all()?)
}
