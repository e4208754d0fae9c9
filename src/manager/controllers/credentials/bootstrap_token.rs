//! A BootstrapKubeconfig's token as one of Kubernetes' bootstrap tokens.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    api::{DeleteParams, PostParams},
    core::ObjectMeta,
};
use ring::rand::SystemRandom;

use super::owner;
use crate::{
    api::{Object, bootstrap_kubeconfig::BootstrapKubeconfig, identity, names},
    manager::{
        controllers::context::Context,
        runtime::{Error, ObjectKey, Result, WithStep},
    },
};

/// Where the API server looks for bootstrap tokens.
const NAMESPACE: &str = "kube-system";

/// The Secret in `kube-system` by which the API server knows a token.
pub struct TokenSecret {
    secrets: Api<Secret>,
    id: String,
    owner: String,
}

fn base36(bytes: impl IntoIterator<Item = u8>) -> impl Iterator<Item = char> {
    // Dropping the last four values keeps all digits equally likely.
    bytes.into_iter().filter(|byte| *byte < 252).filter_map(|byte| char::from_digit(u32::from(byte % 36), 36))
}

/// The public half of the object's token, by which the API server names its user.
pub fn id(object: &BootstrapKubeconfig) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, owner(object).as_bytes());
    base36(hash.as_ref().iter().copied()).take(6).collect()
}

impl TokenSecret {
    pub fn of(ctx: &Context, object: &BootstrapKubeconfig) -> Self {
        Self { secrets: ctx.api(NAMESPACE), id: id(object), owner: owner(object) }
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

    pub async fn revoke(&self) -> Result<()> {
        if self.stored().await?.is_some() {
            self.secrets
                .delete(&self.secret_name(), &DeleteParams::default())
                .await
                .step("delete Secret", self.key())?;
        }
        Ok(())
    }

    /// The token, or `None` if someone has deleted its Secret.
    pub async fn issue(
        &self,
        ctx: &Context,
        object: &BootstrapKubeconfig,
        expiry: Timestamp,
    ) -> Result<Option<String>> {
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
