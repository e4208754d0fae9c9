//! Objects of kinds that a move does not carry, and that the garbage collector would delete with their owners.

use std::collections::HashSet;

use anyhow::Result;
use kube::{
    api::{ApiResource, DynamicObject, ListParams},
    core::PartialObjectMeta,
    discovery::{self, Scope, verbs},
};

use super::{
    management_cluster::ManagementCluster,
    plan::{MoveAction, Plan},
    writes::each,
};
use crate::{
    api::{Object, names},
    client::Diagnose,
    ctl::{failure::Request, output::warn, session},
};

/// One objection for each such object.
pub async fn check(source: &ManagementCluster<'_>, plan: &Plan) -> Result<Vec<String>> {
    let moving: HashSet<_> =
        plan.iter().filter(|(_, action)| *action == MoveAction::Move).map(|(item, _)| item.uid()).collect();
    let objections_to = async |kind: ApiResource| {
        let api = source.session.dynamic_api::<PartialObjectMeta<DynamicObject>>(Some(source.namespace()), &kind);
        let objects = match session::list(&api, ListParams::default()).await {
            Err(error) if matches!(error.code(), Some(403..=405)) => return Ok(Err(kind.plural)),
            listed => listed.to(format!("list {} in the source", kind.plural))?,
        };
        // The target's manager derives each host's Role, RoleBinding and Lease again.
        let is_derived = |object: &&PartialObjectMeta<DynamicObject>| object.label(names::HOST_ACCESS).is_some();
        let objection = |object: &PartialObjectMeta<DynamicObject>| {
            let owners = object.metadata.owner_references.as_ref()?;
            let owner = owners.first().filter(|_| owners.iter().all(|owner| moving.contains(owner.uid.as_str())))?;
            Some(format!(
                "{} {} belongs to {} {} and would be deleted with it, but its kind is not one that moves. Remove that \
                 ownerReference, and take the object over yourself",
                kind.kind,
                object.name(),
                owner.kind,
                owner.name
            ))
        };
        Ok(Ok(objects.iter().filter(|object| !is_derived(object)).filter_map(objection).collect::<Vec<_>>()))
    };
    let results = each(other_kinds(source).await?, objections_to).await?;
    let unread: Vec<_> = results.iter().filter_map(|result| result.as_ref().err().map(String::as_str)).collect();
    if !unread.is_empty() {
        warn(format!(
            "cannot tell whether the cluster owns any of these, which would be deleted: {}",
            unread.join(", ")
        ));
    }
    Ok(results.into_iter().flatten().flatten().collect())
}

/// The namespaced kinds that the source serves, and that a move leaves out.
async fn other_kinds(source: &ManagementCluster<'_>) -> Result<Vec<ApiResource>> {
    let client = &source.session.client;
    let names = client.list_api_groups().await.to("list the source's API groups")?.groups.into_iter().map(|it| it.name);
    let of_group = async |name: String| {
        // An aggregated API server that is down stores nothing that the garbage collector could delete now.
        let group = discovery::group(client, &name).await.ok();
        Ok(group.map(|group| group.resources_by_stability()).unwrap_or_default())
    };
    let all = each(names.chain([String::new()]), of_group).await?.into_iter().flatten();
    let is_left_out = |kind: &ApiResource| source.kind(&kind.group, &kind.kind).is_none() && kind.kind != "Event";
    let stored = all.filter(|(_, can)| {
        can.scope == Scope::Namespaced && [verbs::LIST, verbs::DELETE].iter().all(|it| can.supports_operation(it))
    });
    Ok(stored.map(|(kind, _)| kind).filter(is_left_out).collect())
}
