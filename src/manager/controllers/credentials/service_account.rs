//! ServiceAccounts with token Secrets, in the manager's two namespaces.
//!
//! A TokenRequest's token would end after a day on most managed clusters, and lock out a host that was off for longer.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use kube::{
    Api, Resource,
    api::{DeleteParams, PostParams},
    core::{NamespaceResourceScope, ObjectMeta},
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{
    api::{Object, host_credentials::NAMESPACE_LABEL},
    client::{Backoff, Diagnose},
    manager::{
        controllers::context::Context,
        runtime::{Error, ObjectKey, Result, WithStep},
    },
};

const TIME_TO_FILL: Duration = Duration::from_secs(15);

/// Someone else's namespace of that name is refused, since they could read every token in it.
pub async fn ensure_namespace(ctx: &Context, name: &str) -> Result<()> {
    let namespaces = Api::<Namespace>::all(ctx.client.clone());
    match namespaces.get_opt(name).await.step("get Namespace", name)? {
        Some(found) if found.label(NAMESPACE_LABEL).is_some() => Ok(()),
        Some(_) => Err(Error::Unusable(format!(
            "namespace {name} is not the manager's. Delete it; or, if only administrators have access to it, give it \
             the label {NAMESPACE_LABEL}="
        ))),
        None => {
            let labels = Some([(NAMESPACE_LABEL.into(), String::new())].into());
            let metadata = ObjectMeta { name: Some(name.into()), labels, ..ObjectMeta::default() };
            let namespace = Namespace { metadata, ..Namespace::default() };
            namespaces.create(&PostParams::default(), &namespace).await.map(drop).step("create Namespace", name)
        }
    }
}

pub async fn create<const N: usize>(
    ctx: &Context,
    key: &ObjectKey,
    annotations: [(&str, String); N],
) -> Result<ServiceAccount> {
    ensure_namespace(ctx, &key.namespace).await?;
    let account = ServiceAccount {
        metadata: metadata(key, annotations),
        automount_service_account_token: Some(false),
        ..ServiceAccount::default()
    };
    ctx.api(&key.namespace).create(&PostParams::default(), &account).await.step("create ServiceAccount", key)
}

fn metadata<const N: usize>(key: &ObjectKey, annotations: [(&str, String); N]) -> ObjectMeta {
    let annotations = Some(annotations.into_iter().map(|(name, value)| (name.into(), value)).collect());
    ObjectMeta { name: Some(key.name.to_string()), annotations, ..ObjectMeta::default() }
}

/// The token in the account's Secret of this name, which is made if need be.
///
/// The account's `secrets` must not list it, or Kubernetes would invalidate it after a year without use.
pub async fn token(ctx: &Context, account: &ObjectKey, secret: &str) -> Result<String> {
    let (secrets, key) = (ctx.api::<Secret>(&account.namespace), account.sibling(secret));
    let wanted = Secret {
        metadata: metadata(&key, [("kubernetes.io/service-account.name", account.name.to_string())]),
        type_: Some("kubernetes.io/service-account-token".into()),
        ..Secret::default()
    };
    let give_up = Instant::now() + TIME_TO_FILL;
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
    while Instant::now() < give_up {
        match secrets.get_opt(secret).await.step("get Secret", &key)? {
            None => drop(secrets.create(&PostParams::default(), &wanted).await.step("create Secret", &key)?),
            Some(stored) => {
                if let Some(token) = stored.data.unwrap_or_default().remove("token") {
                    return Ok(String::from_utf8_lossy(&token.0).into());
                }
            }
        }
        backoff.wait().await;
    }
    Err(Error::Unusable(format!(
        "Secret {key} has no token yet; kube-controller-manager must run its serviceaccount-token controller"
    )))
}

/// Deletes a Secret or an account, if it is there. Kubernetes deletes an account's token Secrets with it.
pub async fn delete<K>(ctx: &Context, key: &ObjectKey) -> Result<()>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + std::fmt::Debug,
{
    match ctx.api::<K>(&key.namespace).delete(&key.name, &DeleteParams::default()).await {
        Err(error) if !error.is_not_found() => Err(error).step("delete", format_args!("{} {key}", K::kind(&()))),
        _ => Ok(()),
    }
}
