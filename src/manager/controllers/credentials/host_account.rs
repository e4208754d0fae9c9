//! A host's ServiceAccount and its tokens, and the controller that deletes both when they are no longer needed.
//!
//! An account has two token Secrets at most: the one that its agent has reported, and a newer one. Its annotation lists
//! them before they exist, since the manager may not list Secrets.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    certificates::v1::CertificateSigningRequest,
    coordination::v1::Lease,
    core::v1::{Secret, ServiceAccount},
    rbac::v1::RoleBinding,
};
use kube::api::ListParams;
use serde_json::json;

use super::service_account;
use crate::{
    api::{
        host::ByoHost,
        host_credentials::{HOSTS_NAMESPACE, IssuedToken},
        identity::{Application, HostUser},
        moving::{self, MoveRecord, MoveStage},
        names, sealed,
    },
    manager::{
        controllers::{context::Context, views::AccountView},
        runtime::{Action, Error, ObjectKey, Result, WithStep},
    },
};

/// How long an account outlives its ByoHost, so that `kubectl replace --force` locks no host out. Its RoleBinding goes at
/// once.
pub const GRACE_PERIOD: Duration = Duration::from_secs(30);
const MOVE_POLL_INTERVAL: Duration = Duration::from_secs(3600);

pub fn key(user: &HostUser) -> ObjectKey {
    ObjectKey::new(HOSTS_NAMESPACE, &user.account_name())
}

/// The Secrets that an account keeps, oldest first. The agent's report of the newer one ends the older.
fn retained(secrets: &[String], reported: &str, new: Option<&str>) -> Vec<String> {
    let in_use = &secrets[secrets.iter().position(|secret| secret == reported).unwrap_or(0)..];
    match new.filter(|new| in_use.iter().all(|secret| secret != new)) {
        Some(new) => in_use.iter().take(1).cloned().chain([new.into()]).collect(),
        None => in_use.to_vec(),
    }
}

fn reported(host: Option<&ByoHost>) -> &str {
    host.and_then(ByoHost::agent).map_or("", |agent| &agent.token_secret)
}

/// Makes a token for an approved request, and encrypts it to the request's one-time key.
pub async fn issue(
    ctx: &Context,
    request: &CertificateSigningRequest,
    application: &Application,
    host: Option<&ByoHost>,
) -> Result<String> {
    let (user, key) = (&application.user, key(&application.user));
    // A token follows from its Secret's name, so one that was rotated out would come back if a name did.
    let uid = request.metadata.uid.as_deref().unwrap_or_default();
    let secret = format!("{}-{}", key.name, &names::sha256_hex(uid.as_bytes())[..10]);
    match ctx.host_accounts.get_uncached(&key).await? {
        Some(account) => update_secrets(ctx, account, reported(host), Some(&secret)).await?,
        None => {
            let annotations = [(names::HOST_USER, user.to_string()), (names::TOKEN_SECRETS, secret.clone())];
            service_account::create(ctx, &key, annotations).await?;
        }
    }
    let issued = IssuedToken { token: service_account::token(ctx, &key, &secret).await?, secret };
    sealed::seal(&application.one_time_key, &user.to_string(), json!(issued).to_string().into())
        .ok_or(Error::NoRandomNumbers)
}

async fn update_secrets(ctx: &Context, account: ServiceAccount, reported: &str, new: Option<&str>) -> Result<()> {
    let before = AccountView::of(account.clone()).secrets;
    let after = retained(&before, reported, new);
    for secret in before.iter().filter(|secret| !after.contains(secret)) {
        service_account::delete::<Secret>(ctx, &ObjectKey::new(HOSTS_NAMESPACE, secret)).await?;
    }
    let mut wanted = account.clone();
    wanted.metadata.annotations.get_or_insert_default().insert(names::TOKEN_SECRETS.into(), after.join(" "));
    ctx.host_accounts.update(&account, &wanted).await.map(drop)
}

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(AccountView { user, secrets }) = ctx.host_accounts.get(&key) else { return Ok(Action::AwaitChange) };
    let is_watched = |user: &HostUser| ctx.settings.namespace.as_ref().is_none_or(|it| *it == user.namespace);
    let Some(user) = HostUser::parse(&user).filter(is_watched) else { return Ok(Action::AwaitChange) };
    let host_key = ObjectKey::new(&user.namespace, &user.host);
    let has_key = |host: &ByoHost| host.key_fingerprint() == Some(&user.fingerprint);
    let is_settled = |host: &ByoHost| has_key(host) && retained(&secrets, reported(Some(host)), None) == secrets;
    if ctx.hosts.get(&host_key).is_some_and(|host| is_settled(&host)) {
        return Ok(Action::AwaitChange);
    }
    // A deleted token does not come back, so no cache decides on it.
    match ctx.hosts.get_uncached(&host_key).await? {
        Some(host) if has_key(&host) => {
            if let Some(account) = ctx.host_accounts.get_uncached(&key).await? {
                update_secrets(&ctx, account, reported(Some(&host)), None).await?;
            }
        }
        None if is_needed_for_a_move(&ctx, &user).await? => return Ok(Action::RequeueAfter(MOVE_POLL_INTERVAL)),
        Some(_) | None => service_account::delete::<ServiceAccount>(&ctx, &key).await?,
    }
    Ok(Action::AwaitChange)
}

/// A rollback may yet bring the ByoHost back, and an agent that was offline has yet to read its handover.
async fn is_needed_for_a_move(ctx: &Context, user: &HostUser) -> Result<bool> {
    let (namespace, labelled) = (&user.namespace, |label| ListParams::default().labels(label));
    let records = ctx.api::<Lease>(namespace).list(&labelled(names::MOVE_RECORD)).await;
    let records = records.step("list the Leases of namespace", namespace)?;
    if records.iter().filter_map(MoveRecord::read).any(|record| record.stage != MoveStage::Moved) {
        return Ok(true);
    }
    let bindings = ctx.api::<RoleBinding>(namespace).list(&labelled(names::HANDOVER)).await;
    let (bindings, subject) = (bindings.step("list the RoleBindings of namespace", namespace)?, user.account_subject());
    for binding in bindings.iter().filter(|binding| binding.subjects.iter().flatten().any(|it| *it == subject)) {
        let key = ObjectKey::new(namespace, &binding.role_ref.name);
        let handover = ctx.api::<Secret>(namespace).get_metadata_opt(&key.name).await.step("get Secret", &key)?;
        if handover.is_some_and(|handover| !moving::handover_has_expired(&handover, Timestamp::now())) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_in_use_is_kept_beside_one_newer() {
        for (secrets, reported, new, expected) in [
            ("", "", Some("a"), "a"),
            ("a", "a", Some("b"), "a b"),
            ("a b", "a", Some("b"), "a b"),
            ("a b", "a", Some("c"), "a c"),
            ("a b", "b", Some("c"), "b c"),
            ("a b", "", Some("c"), "a c"),
            ("a b", "a", None, "a b"),
            ("a b", "b", None, "b"),
            ("a b", "another host's", None, "a b"),
        ] {
            let secrets = Vec::from_iter(secrets.split_whitespace().map(String::from));
            assert_eq!(retained(&secrets, reported, new).join(" "), expected, "{secrets:?} {reported} {new:?}");
        }
    }
}
