//! The BootstrapKubeconfig controller: one bootstrap token per object, which is deleted with it.
//!
//! The token's id and its expiry follow from the object, so a lost status neither makes a second token nor renews one,
//! and a restore from a backup does not extend it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api,
    api::{DeleteParams, PostParams},
    core::ObjectMeta,
};
use ring::rand::SystemRandom;
use serde_json::json;

use super::context::Context;
use crate::{
    api::{
        Object,
        bootstrap_kubeconfig::BootstrapKubeconfig,
        condition::{ConditionUpdate, Conditions, READY},
        identity,
        names::{self, TOKEN_FINALIZER},
        reason::Reason,
    },
    client::kubeconfig,
    manager::runtime::{Action, Error, ObjectKey, Result, WithStep, with_finalizer},
};

/// Where the API server looks for bootstrap tokens.
const NAMESPACE: &str = "kube-system";

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(object) = ctx.bootstrap_kubeconfigs.get(&key).filter(|object| ctx.manages(object)) else {
        return Ok(Action::AwaitChange);
    };
    let (now, expiry) = (Timestamp::now(), object.expiry());
    let remaining = Duration::try_from(expiry.duration_since(now)).ok().filter(|_| !object.is_deleting());
    let token = TokenSecret::of(&ctx, &object);

    if remaining.is_none() && object.has_finalizer(TOKEN_FINALIZER) {
        token.revoke().await?;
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
    let issued = if remaining.is_some() { token.issue(&ctx, &object, expiry).await } else { Ok(None) };
    let ready = match &issued {
        Ok(Some(token)) => {
            new.status.bootstrap_kubeconfig_data = render(&ctx, &object, token);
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

fn render(ctx: &Context, object: &BootstrapKubeconfig, token: &str) -> String {
    let server = &object.spec.apiserver;
    // Clients refuse a kubeconfig that has both.
    let cluster = if object.spec.insecure_skip_tls_verify {
        json!({"server": server, "insecure-skip-tls-verify": true})
    } else {
        json!({"server": server, "certificate-authority-data": object.spec.authority()})
    };
    // Where the token works in one namespace alone, that is the agent's default.
    let namespace = (!ctx.settings.allow_cross_namespace_hosts).then(|| object.ns());
    kubeconfig::render(&cluster, &json!({"token": token}), namespace)
}

/// The Secret in `kube-system` by which the API server knows a token.
struct TokenSecret {
    secrets: Api<Secret>,
    id: String,
    owner: String,
}

fn base36(bytes: impl IntoIterator<Item = u8>) -> impl Iterator<Item = char> {
    // Dropping the last four values keeps all digits equally likely.
    bytes.into_iter().filter(|byte| *byte < 252).filter_map(|byte| char::from_digit(u32::from(byte % 36), 36))
}

fn owner(object: &BootstrapKubeconfig) -> String {
    format!("{}/{}", ObjectKey::of(object), object.metadata.uid.as_deref().unwrap_or_default())
}

/// The public half of the object's token, by which the API server names its user.
pub fn token_id(object: &BootstrapKubeconfig) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, owner(object).as_bytes());
    base36(hash.as_ref().iter().copied()).take(6).collect()
}

impl TokenSecret {
    fn of(ctx: &Context, object: &BootstrapKubeconfig) -> Self {
        Self { secrets: ctx.api(NAMESPACE), id: token_id(object), owner: owner(object) }
    }

    fn key(&self) -> ObjectKey {
        ObjectKey::new(NAMESPACE, &self.secret_name())
    }

    fn secret_name(&self) -> String {
        format!("bootstrap-token-{}", self.id)
    }

    async fn stored(&self) -> Result<Option<Secret>> {
        let secret = self.secrets.get_opt(&self.secret_name()).await.step("get Secret", self.key())?;
        Ok(secret.filter(|secret| secret.annotation(names::TOKEN_OWNER) == Some(&self.owner)))
    }

    async fn revoke(&self) -> Result<()> {
        if self.stored().await?.is_some() {
            self.secrets
                .delete(&self.secret_name(), &DeleteParams::default())
                .await
                .step("delete Secret", self.key())?;
        }
        Ok(())
    }

    /// The token, or `None` if someone has deleted its Secret.
    async fn issue(&self, ctx: &Context, object: &BootstrapKubeconfig, expiry: Timestamp) -> Result<Option<String>> {
        let secret = match self.stored().await? {
            Some(secret) => secret,
            None if object.status.expires_at.is_some() => return Ok(None),
            None => {
                let secret = self.new_secret(ctx, object, expiry)?;
                self.secrets.create(&PostParams::default(), &secret).await.step("create Secret", self.key())?
            }
        };
        let value = secret.data.unwrap_or_default().remove("token-secret");
        Ok(value.map(|value| format!("{}.{}", self.id, String::from_utf8_lossy(&value.0))))
    }

    fn new_secret(&self, ctx: &Context, object: &BootstrapKubeconfig, expiry: Timestamp) -> Result<Secret> {
        let random = ring::rand::generate::<[u8; 64]>(&SystemRandom::new());
        let random = random.map_err(|_| Error::NoRandomNumbers)?;
        let groups = [identity::TOKEN_GROUP.into(), identity::token_namespace_group(object.ns())];
        let limits = [
            ctx.settings.watch_filter.0.as_deref().map(identity::token_filter_group),
            object.spec.known_hosts_only.then(|| identity::KNOWN_HOSTS_GROUP.into()),
        ];
        let groups: Vec<_> = groups.into_iter().chain(limits.into_iter().flatten()).collect();
        let data = [
            ("token-id", self.id.clone()),
            ("token-secret", base36(random.expose()).take(16).collect()),
            ("expiration", expiry.to_string()),
            ("usage-bootstrap-authentication", "true".into()),
            ("auth-extra-groups", groups.join(",")),
            ("description", format!("Enrolls hosts, for BootstrapKubeconfig {}", ObjectKey::of(object))),
        ];
        Ok(Secret {
            metadata: ObjectMeta {
                name: Some(self.secret_name()),
                annotations: Some([(names::TOKEN_OWNER.into(), self.owner.clone())].into()),
                ..ObjectMeta::default()
            },
            type_: Some("bootstrap.kubernetes.io/token".into()),
            string_data: Some(data.into_iter().map(|(key, value)| (key.into(), value)).collect()),
            ..Secret::default()
        })
    }
}
