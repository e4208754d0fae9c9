//! `backup`: files that `clusterctl move --from-directory` restores. It changes nothing in the cluster.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs::{self, DirBuilder, File, Permissions},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use kube::{
    api::{DynamicObject, ListParams},
    core::PartialObjectMeta,
};

use super::{
    args::{BackupArgs, Choice},
    checks, choice,
    item::{Item, MOVE_HIERARCHY, waves},
    management_cluster::ManagementCluster,
    plan::{Graph, Plan},
};
use crate::{
    api::{Object, core, names},
    ctl::{
        args::Format,
        failure::{Exit, Request},
        output::{self, remark},
        session::{self, Session},
    },
};

/// clusterctl reads every file, and stops at this one.
const INCOMPLETE: &str = "INCOMPLETE";
const MAX_FILE_NAME: usize = 255;
const READINGS: usize = 10;

pub async fn run(session: &Session, args: BackupArgs) -> Result<()> {
    if !session.all_namespaces {
        choice::require(session, &args.choice)?;
    }
    let directory = &args.to_directory;
    if fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        let message = format!(
            "{} is not empty, and a restore would mix in what it holds; name a new directory",
            directory.display()
        );
        return Err(Exit::Refused.because(message));
    }
    let Backup { items, left_out } = collect(session, &args.choice).await?;
    if items.is_empty() {
        checks::refuse_if_any("a backup made now could not be restored", left_out.clone())?;
    }
    write(directory, &items).with_context(|| format!("cannot write to {}", directory.display()))?;
    remark(format!(
        "The files hold the clusters' keys, so keep them as you would those. To restore them, run `clusterctl move \
         --from-directory {} --to-kubeconfig FILE`",
        directory.display()
    ));
    let summary =
        serde_json::json!({"directory": directory.to_string_lossy(), "objects": items.len(), "leftOut": left_out});
    output::print(match session.format {
        Format::Table => format!("{} objects written to {}", items.len(), directory.display()),
        format => output::serialize(&summary, format)?,
    })?;
    if left_out.is_empty() {
        return Ok(());
    }
    Err(Exit::NeedsAttention
        .because(format!("the backup can be restored, but lacks these:\n- {}", left_out.join("\n- "))))
}

#[derive(Default)]
struct Backup {
    items: Vec<Item>,
    /// What is not among the items, and why.
    left_out: Vec<String>,
}

async fn collect(session: &Session, choice: &Choice) -> Result<Backup> {
    let source = ManagementCluster::open(session, "source").await?;
    let everything = Choice { clusters: Vec::new(), selector: Some(String::new()), free_hosts: Some(None) };
    let choice = if choice.is_empty() { &everything } else { choice };
    let (mut backup, mut saved, mut found) = (Backup::default(), HashSet::new(), BTreeSet::new());
    for namespace in namespaces(&source).await? {
        let session = session.in_namespace(&namespace);
        let source = ManagementCluster { session: &session, role: source.role, kinds: source.kinds.clone() };
        let present = source.select(core::GROUP, "Cluster", "").await?;
        let mut clusters = choice::clusters(&source, choice).await?;
        clusters.retain(|name| present.iter().any(|cluster| cluster.name() == name));
        let part = steady_snapshot(&source, &Vec::from_iter(clusters.iter().map(String::as_str)), choice).await?;
        // A ClusterClass may serve several namespaces.
        backup.items.extend(part.items.into_iter().filter(|item| saved.insert(item.uid().to_owned())));
        backup.left_out.extend(part.left_out);
        found.extend(clusters);
    }
    if let Some(name) = choice.clusters.iter().find(|name| !found.contains(*name)) {
        bail!("there is no cluster {name} {}; see `kubectl get clusters -A`", session.place());
    }
    match choice.selector.as_deref() {
        Some(selector) if !selector.is_empty() && found.is_empty() => {
            bail!("no cluster {} matches {selector}", session.place())
        }
        _ => Ok(backup),
    }
}

/// With `--all-namespaces`, those that have a Cluster or a ByoHost.
async fn namespaces(source: &ManagementCluster<'_>) -> Result<BTreeSet<String>> {
    if !source.session.all_namespaces {
        return Ok([source.namespace().to_owned()].into());
    }
    let mut namespaces = BTreeSet::new();
    for kind in source.kind(core::GROUP, "Cluster").into_iter().chain(source.kind(names::GROUP, "ByoHost")) {
        let api = source.session.dynamic_api::<PartialObjectMeta<DynamicObject>>(None, &kind.resource);
        let objects = session::list(&api, ListParams::default()).await.to(format!("list {}", kind.resource.plural))?;
        namespaces.extend(objects.iter().map(|object| object.ns().to_owned()));
    }
    Ok(namespaces)
}

/// Nothing is paused, so the objects are read until two readings of a cluster agree.
async fn steady_snapshot(source: &ManagementCluster<'_>, clusters: &[&str], choice: &Choice) -> Result<Backup> {
    let (mut backup, namespace) = (Backup::default(), source.namespace());
    let other_namespaces = source.class_namespaces(clusters).await?;
    let mut changing: BTreeMap<_, Option<Backup>> = clusters.iter().map(|name| (*name, None)).collect();
    for _ in 0..READINGS {
        if changing.is_empty() {
            break;
        }
        let inventory = source.inventory(&other_namespaces).await?;
        let graph = Graph::new(&inventory);
        changing.retain(|name, last| {
            let now = restorable_part(graph.plan(namespace, &[name]));
            let agree = |(one, other): (&Item, &Item)| one.uid() == other.uid() && one.agrees_with(other);
            let is_steady = last.as_ref().is_some_and(|last| {
                last.items.len() == now.items.len() && last.items.iter().zip(&now.items).all(agree)
            });
            if is_steady {
                backup.items.extend(now.items);
                backup
                    .left_out
                    .extend(now.left_out.iter().map(|what| format!("of cluster {namespace}/{name}: {what}")));
            } else {
                *last = Some(now);
            }
            !is_steady
        });
    }
    let advice = "try again when no rollout or scaling is in progress";
    backup.left_out.extend(changing.keys().map(|name| format!("cluster {namespace}/{name} keeps changing; {advice}")));
    backup.items.extend(choice::free_hosts(source, choice).await?.into_iter().map(|(host, _)| host));
    Ok(backup)
}

/// One cluster without what is unsettled, and without what that owns. Its controllers make a missing Machine again.
fn restorable_part(plan: Plan) -> Backup {
    let is_essential = |item: &Item| item.is_cluster() || (item.kind() == "ByoMachine" && !item.object.is_deleting());
    let essential =
        plan.iter().filter(|(item, _)| is_essential(item)).filter_map(|(item, _)| checks::why_unsettled(item));
    if let Some(why) = essential.chain(checks::hosted_control_planes(&plan)).next() {
        return Backup { items: Vec::new(), left_out: vec![format!("all of it, since {why}")] };
    }
    let items: Vec<_> = plan.into_iter().map(|(item, _)| item).collect();
    let (mut backup, mut dropped) = (Backup::default(), HashSet::new());
    for item in waves(&items).into_iter().flatten() {
        let is_orphaned =
            !item.owners().is_empty() && item.owners().iter().all(|owner| dropped.contains(owner.uid.as_str()));
        match checks::why_unsettled(item) {
            _ if is_orphaned => {}
            Some(why) => backup.left_out.push(why),
            None => {
                backup.items.push(item.clone());
                continue;
            }
        }
        dropped.insert(item.uid());
    }
    backup
}

fn restorable(item: &Item, saved: &HashSet<&str>) -> DynamicObject {
    let mut object = item.object.clone();
    let metadata = &mut object.metadata;
    // clusterctl leaves an object out, without a word, if it misses one of its owners.
    let owners: Vec<_> = item.owners().iter().filter(|owner| saved.contains(owner.uid.as_str())).cloned().collect();
    if owners.is_empty() && !item.is_cluster() && !item.is_library() && !item.is_host() {
        // It restores only what is owned by a Cluster, a ClusterClass, a ClusterResourceSet, or an object with this label.
        metadata.labels.get_or_insert_default().insert(MOVE_HIERARCHY.into(), String::new());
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
