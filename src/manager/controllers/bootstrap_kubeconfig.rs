//! The BootstrapKubeconfig controller: one token per object, which is deleted with it.
//!
//! The token's id and its expiry follow from the object, so a lost status neither makes a second token nor renews one,
//! and a restore from a backup does not extend it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::{context::Context, credentials};
use crate::{
    api::{
        Object,
        bootstrap_kubeconfig::BootstrapKubeconfig,
        condition::{ConditionUpdate, Conditions, READY},
        names::{self, TOKEN_FINALIZER},
        reason::Reason,
    },
    client::kubeconfig,
    manager::runtime::{Action, ObjectKey, Result, with_finalizer},
};

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(object) = ctx.bootstrap_kubeconfigs.get(&key).filter(|object| ctx.manages(object)) else {
        return Ok(Action::AwaitChange);
    };
    let (now, expiry) = (Timestamp::now(), object.expiry());
    let remaining = Duration::try_from(expiry.duration_since(now)).ok().filter(|_| !object.is_deleting());

    if remaining.is_none() && object.has_finalizer(TOKEN_FINALIZER) {
        credentials::revoke_enrollment_token(&ctx, &object).await?;
    }
    let mut wanted = with_finalizer(&object, TOKEN_FINALIZER, remaining.is_some());
    if !object.is_deleting() {
        wanted.metadata.annotations.get_or_insert_default().insert(names::EXPIRES_AT.into(), expiry.to_string());
    }
    let object = ctx.bootstrap_kubeconfigs.update(&object, &wanted).await?;
    if object.is_deleting() {
        return Ok(Action::AwaitChange);
    }

    let mut new = object.clone();
    new.status.uses = object.users().len().try_into().unwrap_or(i32::MAX);
    let issued =
        if remaining.is_some() { credentials::issue_enrollment_token(&ctx, &object, expiry).await } else { Ok(None) };
    if remaining.is_some() && matches!(issued, Ok(None)) {
        credentials::revoke_enrollment_token(&ctx, &object).await?;
    }
    let ready = match &issued {
        Ok(Some(user)) => {
            new.status.bootstrap_kubeconfig_data = render(&ctx, &object, user);
            new.status.expires_at = Some(Time(expiry));
            if object.is_used_up() {
                ConditionUpdate::mark_false(
                    Reason::TokenUsedUp,
                    "The token has admitted its spec.maxUses hosts; make another",
                )
            } else {
                ConditionUpdate::mark_true(Reason::TokenIssued)
            }
        }
        Ok(None) => {
            let message = "The token has expired or was revoked; hosts that it enrolled are not affected. Make \
                           another with `byohctl token create`";
            ConditionUpdate::mark_false(Reason::TokenExpired, message)
        }
        Err(error) => ConditionUpdate::mark_false(Reason::RequestFailed, format!("Will retry: {error}")),
    };
    new.set_condition(READY, &ready, now);
    ctx.bootstrap_kubeconfigs.update_status(&object, &new).await?;
    issued.map(|_| remaining.into())
}

fn render(ctx: &Context, object: &BootstrapKubeconfig, user: &Value) -> String {
    let server = &object.spec.apiserver;
    // Clients refuse a kubeconfig that has both.
    let cluster = if object.spec.insecure_skip_tls_verify {
        json!({"server": server, "insecure-skip-tls-verify": true})
    } else {
        json!({"server": server, "certificate-authority-data": object.spec.authority()})
    };
    // Where the token works in one namespace alone, that is the agent's default.
    let namespace = (!ctx.settings.allow_cross_namespace_hosts).then(|| object.ns());
    kubeconfig::render(&cluster, user, namespace)
}
