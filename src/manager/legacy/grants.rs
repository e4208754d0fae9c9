//! Empties the ClusterRoles by which v0.5.0 let every host change any ByoHost and read any Secret.
//!
//! A Go agent that gets a 403 at its start exits, so each must have its own Role first.

use std::time::Duration;

use k8s_openapi::api::rbac::v1::{ClusterRole, RoleBinding};
use kube::{
    Api, Client,
    api::{ListParams, Patch},
    core::DeserializeGuard,
};
use serde_json::json;

use crate::{
    api::{Object, host::ByoHost, legacy, names},
    client::{Backoff, describe},
    manager::runtime::{ObjectKey, patch_params},
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));

/// Returns once they are empty, or were never there.
pub async fn revoke(client: &Client, is_cached: impl Fn(&ObjectKey) -> bool) {
    let mut backoff = RETRY;
    loop {
        match try_to_revoke(client, &is_cached).await {
            Ok(None) => return,
            Ok(Some(ObjectKey { namespace, name })) => {
                tracing::info!("v0.5.0's cluster-wide grants stay until ByoHost {namespace}/{name} has its own Role");
            }
            Err(error) => tracing::warn!("cannot empty v0.5.0's ClusterRoles: {}", describe(&error)),
        }
        backoff.wait().await;
    }
}

/// Returns a host that still needs them, if there is one.
async fn try_to_revoke(client: &Client, is_cached: &impl Fn(&ObjectKey) -> bool) -> kube::Result<Option<ObjectKey>> {
    let (roles, mut open) = (Api::<ClusterRole>::all(client.clone()), Vec::new());
    for name in legacy::CLUSTER_ROLES {
        open.extend(roles.get_opt(name).await?.filter(|role| role.rules.iter().flatten().next().is_some()));
    }
    if open.is_empty() {
        return Ok(None);
    }
    if let Some(host) = host_without_binding(client, is_cached).await? {
        return Ok(Some(host));
    }
    for role in open {
        roles.patch(role.name(), &patch_params(), &Patch::Merge(json!({"rules": []}))).await?;
        tracing::info!("emptied v0.5.0's ClusterRole {}; each of its agents has a Role of its own", role.name());
    }
    Ok(None)
}

/// Lists from the API server, since other managers may watch other namespaces.
async fn host_without_binding(
    client: &Client,
    is_cached: &impl Fn(&ObjectKey) -> bool,
) -> kube::Result<Option<ObjectKey>> {
    let (hosts, mut page) = (Api::<DeserializeGuard<ByoHost>>::all(client.clone()), ListParams::default().limit(200));
    loop {
        let listed = hosts.list(&page).await?;
        for host in listed.items.iter().filter_map(|host| host.0.as_ref().ok()).filter(|host| legacy::is_legacy(host)) {
            let binding = ObjectKey::new(host.ns(), &names::access_name(host.name()));
            let named = ListParams::default().fields(&format!("metadata.name={}", binding.name));
            if !is_cached(&binding)
                && Api::<RoleBinding>::namespaced(client.clone(), host.ns())
                    .list_metadata(&named)
                    .await?
                    .items
                    .is_empty()
            {
                return Ok(Some(ObjectKey::of(host)));
            }
        }
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(None);
        }
    }
}
