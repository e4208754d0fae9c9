//! A BootstrapKubeconfig's token as a ServiceAccount's. Kubernetes does not expire it, so the manager does.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::ListParams;

use super::{owner, service_account};
use crate::{
    api::{Object, bootstrap_kubeconfig::BootstrapKubeconfig, host_credentials::ENROLLMENT_NAMESPACE, names},
    manager::{
        controllers::context::Context,
        runtime::{ObjectKey, Result, WithStep},
    },
};

/// It starts with the object's namespace, where [`crate::api::identity::token_namespace`] reads it.
pub fn name(object: &BootstrapKubeconfig) -> String {
    format!("{}.{}", object.ns(), &names::sha256_hex(owner(object).as_bytes())[..20])
}

fn key(object: &BootstrapKubeconfig) -> ObjectKey {
    ObjectKey::new(ENROLLMENT_NAMESPACE, &name(object))
}

/// The token, or `None` if someone has deleted its account.
pub async fn issue(ctx: &Context, object: &BootstrapKubeconfig, expiry: Timestamp) -> Result<Option<String>> {
    let key = key(object);
    let stored = ctx.api::<ServiceAccount>(&key.namespace).get_opt(&key.name).await.step("get ServiceAccount", &key)?;
    match stored {
        Some(_) => {}
        None if object.status.expires_at.is_some() => return Ok(None),
        None => {
            let annotations = [(names::TOKEN_OWNER, owner(object)), (names::EXPIRES_AT, expiry.to_string())];
            service_account::create(ctx, &key, annotations).await?;
        }
    }
    service_account::token(ctx, &key, &key.name).await.map(Some)
}

pub async fn revoke(ctx: &Context, object: &BootstrapKubeconfig) -> Result<()> {
    service_account::delete::<ServiceAccount>(ctx, &key(object)).await
}

/// For the accounts of objects whose finalizer someone has removed.
pub async fn delete_expired(ctx: &Context) -> Result<()> {
    let accounts = ctx.api::<ServiceAccount>(ENROLLMENT_NAMESPACE).list_metadata(&ListParams::default()).await;
    for account in accounts.step("list the ServiceAccounts of namespace", ENROLLMENT_NAMESPACE)? {
        let expiry = account.annotation(names::EXPIRES_AT).and_then(|time| time.parse::<Timestamp>().ok());
        if expiry.is_some_and(|expiry| expiry < Timestamp::now()) {
            service_account::delete::<ServiceAccount>(ctx, &ObjectKey::of(&account)).await?;
        }
    }
    Ok(())
}
