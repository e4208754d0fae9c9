//! The preflight checks of a move. Each returns the problems that it finds, with their remedies.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use kube::{
    api::{ApiResource, DynamicObject, ListParams},
    core::GroupVersionKind,
};

use super::{
    item::Item,
    management_cluster::ManagementCluster,
    plan::{MoveAction, Plan},
};
use crate::{
    api::{
        Object,
        core::{self, Cluster},
        host::ByoHost,
        names,
    },
    client::Diagnose,
    ctl::{
        failure::{Exit, Request},
        session,
    },
};

const SHOWN: usize = 20;

pub fn refuse_if_any(what: &str, mut objections: Vec<String>) -> Result<()> {
    if objections.is_empty() {
        return Ok(());
    }
    let hidden = objections.split_off(objections.len().min(SHOWN)).len();
    objections.extend((hidden > 0).then(|| format!("and {hidden} more")));
    Err(Exit::Refused.because(format!("{what}:\n- {}", objections.join("\n- "))))
}

/// A copy has no status and no deletionTimestamp, so a provisioning or a deletion in progress could not be resumed.
pub fn why_unsettled(item: &Item) -> Option<String> {
    if item.object.is_deleting() {
        Some(format!("{item} is being deleted. Wait until it is gone; `byohctl doctor` says what it waits for"))
    } else if item.is_cluster() && !item.parse().as_ref().is_some_and(Cluster::is_up) {
        Some(format!("{item} has no control plane yet. Wait for it; `byohctl doctor` says what it waits for"))
    } else if item.is(core::GROUP, "Machine") && item.text("/status/nodeRef/name").is_none() {
        Some(format!("{item} has no Node yet. Wait for it, or scale down if no host is free"))
    } else if let Some(lock) = item.is_host().then(|| item.parse::<ByoHost>()?.maintenance_lock()).flatten() {
        let (job, namespace) = (lock.maintenance, item.object.ns());
        Some(format!(
            "{item} is under maintenance. Run `byohctl maintenance pause {job} -n {namespace}`, and wait for the host"
        ))
    } else if item.is_cluster() && item.object.annotation(names::RESTORING_ETCD).is_some() {
        Some(format!("the etcd of {item} is being restored. Finish `byohctl etcd restore` first"))
    } else if item.is(core::GROUP, "Machine")
        && [names::UPDATE_IN_PROGRESS, names::DISRUPTED].iter().any(|it| item.object.annotation(it).is_some())
    {
        Some(format!(
            "{item} is being updated in place, or maintained. Wait for that; `kubectl get byomachines,byomaintenances` shows how far it is"
        ))
    } else if item.kind() == "ByoMachine" && item.text("/spec/pick/hostNamespace").is_some() {
        Some(format!("v0.5.0 gave {item} a host of another namespace, which cannot follow. Replace its Machine"))
    } else {
        None
    }
}

pub fn unsettled(plan: &Plan) -> Vec<String> {
    plan.iter().filter_map(|(item, _)| why_unsettled(item)).collect()
}

/// A control plane that runs in the management cluster has its data there, in no object that a move could copy.
pub fn hosted_control_planes(plan: &Plan) -> Vec<String> {
    let items = || plan.iter().map(|(item, _)| item);
    let objection = |cluster: &Item| {
        let (kind, name) =
            cluster.text("/spec/controlPlaneRef/kind").zip(cluster.text("/spec/controlPlaneRef/name"))?;
        let has_machine = items().any(|item| {
            item.is(core::GROUP, "Machine")
                && item.object.label(names::CONTROL_PLANE).is_some()
                && item.text("/spec/clusterName").is_none_or(|of| of == cluster.name())
        });
        let is_external = items().any(|item| {
            (item.kind(), item.name()) == (kind, name)
                && item.object.data["status"]["externalManagedControlPlane"] == true
        });
        (is_external || !has_machine).then(|| {
            format!(
                "{cluster} has a hosted control plane, {kind} {name}, whose data cannot be copied and would be deleted \
                 with it. Use that provider's own procedure"
            )
        })
    };
    items().filter(|item| item.is_cluster()).filter_map(objection).collect()
}

/// The target must have no Cluster of these names, and no other object of these names that differs.
pub fn conflicts(plan: &Plan, target: &[Item]) -> Vec<String> {
    let present: HashMap<_, _> = target.iter().map(|item| (item.id(), item)).collect();
    let objection = |item: &Item| match present.get(&item.id())? {
        _ if item.is_cluster() => {
            Some(format!("the target has a {item} already. If a GitOps tool made it, suspend that and delete it there"))
        }
        theirs if theirs.object.is_deleting() => Some(format!("{item} is being deleted in the target. Wait for that")),
        theirs if theirs.agrees_with(item) => None,
        _ => Some(format!(
            "{item} exists in the target with other content. Make the two the same, or remove the target's if nothing \
             there uses it"
        )),
    };
    plan.iter().filter_map(|(item, _)| objection(item)).collect()
}

/// The tool that would apply this object again, and how to suspend it.
fn gitops_owner(item: &Item) -> Option<String> {
    let object = &item.object;
    for (group, kind) in [("kustomize", "kustomization"), ("helm", "helmrelease")] {
        let label = |field: &str| object.label(&format!("{group}.toolkit.fluxcd.io/{field}"));
        if let Some(name) = label("name") {
            let namespace = label("namespace").unwrap_or("flux-system");
            return Some(format!("Flux; run `flux suspend {kind} {name} -n {namespace}`"));
        }
    }
    let mut authors = object.metadata.managed_fields.iter().flatten().filter_map(|author| author.manager.as_deref());
    let tracked = object.annotation("argocd.argoproj.io/tracking-id").and_then(|id| id.split(':').next());
    let application = tracked.or(object.label("argocd.argoproj.io/instance")).or_else(|| {
        // Helm charts set this label too.
        let named = object.label("app.kubernetes.io/instance").unwrap_or("APPLICATION");
        authors.any(|author| author.starts_with("argocd")).then_some(named)
    })?;
    Some(format!("Argo CD; run `argocd app set {application} --sync-policy none`"))
}

pub fn gitops(plan: &Plan) -> Vec<String> {
    let mut first = BTreeMap::new();
    for (item, _) in plan.iter().filter(|(_, action)| *action == MoveAction::Move) {
        if let Some(owner) = gitops_owner(item) {
            first.entry(owner).or_insert(item);
        }
    }
    let mut objections: Vec<_> = first.iter().map(|(owner, item)| format!("{item} is managed by {owner}")).collect();
    if !objections.is_empty() {
        objections.push(
            "It would create the cluster here again. Suspend it, and whatever manages it in turn; move with \
             --gitops-suspended; then take the manifests out of the source's repository before you resume it"
                .into(),
        );
    }
    objections
}

/// The target must serve every kind as the source stores it, from providers that are no older.
pub async fn versions(
    plan: &Plan,
    source: &ManagementCluster<'_>,
    target: &ManagementCluster<'_>,
) -> Result<Vec<String>> {
    let mut objections = BTreeSet::new();
    for (item, _) in plan {
        let ApiResource { group, version, kind, .. } = &item.kind.resource;
        let provider = item.kind.provider.as_ref().map_or("its provider".into(), |name| format!("provider {name}"));
        objections.extend(match target.kind(group, kind) {
            None => Some(format!("the target does not know the kind {kind}. Install {provider} there")),
            Some(theirs) if !theirs.served.contains(version) => {
                Some(format!("the target has no {group}/{version}. Bring {provider} to the same release on both sides"))
            }
            Some(_) => None,
        });
    }
    let (ours, theirs) = futures::try_join!(providers(source), providers(target))?;
    for name in plan.iter().filter_map(|(item, _)| item.kind.provider.as_ref()) {
        if let Some((ours, theirs)) = ours.get(name).zip(theirs.get(name)).filter(|it| number(it.1) < number(it.0)) {
            objections.insert(format!(
                "provider {name} is {theirs} in the target, older than the source's {ours}. Run `clusterctl upgrade` there"
            ));
        }
    }
    Ok(objections.into_iter().collect())
}

/// The versions of the providers that clusterctl installed. Of others there is no record.
async fn providers(management_cluster: &ManagementCluster<'_>) -> Result<HashMap<String, String>> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("clusterctl.cluster.x-k8s.io", "v1alpha3", "Provider"));
    let all = match session::list(
        &management_cluster.session.dynamic_api::<DynamicObject>(None, &kind),
        ListParams::default(),
    )
    .await
    {
        Err(error) if error.is_not_found() => Vec::new(),
        listed => listed.to(format!("list the {}'s providers", management_cluster.role))?,
    };
    Ok(all.iter().filter_map(|it| Some((it.name().to_owned(), it.data["version"].as_str()?.to_owned()))).collect())
}

fn number(version: &str) -> Vec<u64> {
    version.trim_start_matches('v').split(['.', '-', '+']).take(3).filter_map(|part| part.parse().ok()).collect()
}
