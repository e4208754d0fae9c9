//! The BootstrapKubeconfig behind a CertificateSigningRequest: how many hosts it admits, and the labels that it gives them.

use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::ListParams;

use crate::api::{
    Object,
    bootstrap_kubeconfig::BootstrapKubeconfig,
    host::ByoHost,
    identity::{self, HostUser},
    names::{self, TRUSTED_PREFIX},
};
use crate::manager::{
    controllers::{context::Context, credentials},
    runtime::{Result, WithStep},
};

pub enum EnrollmentToken {
    /// The requester is not a BootstrapKubeconfig's token.
    None,
    /// The BootstrapKubeconfig was deleted, so its limits can no longer be checked; or it had expired before the request.
    Revoked,
    Valid(Box<BootstrapKubeconfig>),
}

/// Short enough that every use fits one annotation.
fn digest(user: &HostUser) -> String {
    names::sha256_hex(user.to_string().as_bytes()).chars().take(20).collect()
}

impl EnrollmentToken {
    pub async fn of(ctx: &Context, request: &CertificateSigningRequest) -> Result<Self> {
        let username = request.spec.username.as_deref();
        let Some((username, namespace)) = username.zip(identity::token_namespace(request)) else {
            return Ok(Self::None);
        };
        let is_own = |it: &BootstrapKubeconfig| credentials::is_enrollment_token_of(it, username) && !it.is_deleting();
        // The cache only tells the name. That saves a list, for which a busy API server waits until its own cache is current.
        let cache = &ctx.bootstrap_kubeconfigs.cache;
        let mut keys = cache.keys().into_iter().filter(|key| *key.namespace == *namespace);
        let tokens = match keys.find(|key| cache.get(key).as_ref().is_some_and(is_own)) {
            Some(key) => Vec::from_iter(ctx.bootstrap_kubeconfigs.get_uncached(&key).await?),
            None => {
                let listed = ctx.api(namespace).list(&ListParams::default()).await;
                listed.step("list the BootstrapKubeconfigs of namespace", namespace)?.items
            }
        };
        let own = tokens.into_iter().find(is_own);
        // A ServiceAccount's token outlives its time while the manager is down.
        let asked = request.metadata.creation_timestamp.as_ref().map(|created| created.0);
        Ok(own
            .filter(|token| asked <= Some(token.expiry()))
            .map_or(Self::Revoked, |token| Self::Valid(Box::new(token))))
    }

    /// Whether this manager, of several with a `--watch-filter` each, is the one to enroll a new host for it.
    pub fn is_ours(&self, ctx: &Context, request: &CertificateSigningRequest) -> bool {
        let group = ctx.settings.watch_filter.0.as_deref().map(identity::token_filter_group);
        match self {
            Self::Valid(token) if ctx.manages(&**token) => true,
            // A ServiceAccount has no group that tells, and any manager can deny it.
            Self::Revoked if !identity::is_requested_by_group(request, identity::TOKEN_GROUP) => true,
            Self::Valid(_) | Self::Revoked | Self::None => {
                group.is_none_or(|group| identity::is_requested_by_group(request, &group))
            }
        }
    }

    pub fn token(&self) -> Option<&BootstrapKubeconfig> {
        if let Self::Valid(token) = self { Some(token) } else { None }
    }

    pub fn admits(&self, user: &HostUser) -> bool {
        self.token().is_none_or(|token| !token.is_used_up() || token.users().contains(&digest(user).as_str()))
    }

    /// Counts the host towards `spec.maxUses`. Fails with a conflict if another request has been counted meanwhile.
    pub async fn record_use(&self, ctx: &Context, user: &HostUser) -> Result<()> {
        let Some(token) = self.token().filter(|token| token.spec.max_uses.is_some()) else { return Ok(()) };
        let (mut users, digest) = (token.users(), digest(user));
        if users.contains(&digest.as_str()) || token.is_used_up() {
            return Ok(());
        }
        users.push(&digest);
        let mut used = token.clone();
        used.metadata.annotations.get_or_insert_default().insert(names::USED_BY.into(), users.join(" "));
        ctx.bootstrap_kubeconfigs.update(token, &used).await.map(drop)
    }

    /// A ByoHost from Git may have trusted labels before it has a key. Only a token that gives the same may enroll it.
    pub fn grants_trusted_labels_of(&self, host: &ByoHost) -> bool {
        let mut trusted = host.metadata.labels.iter().flatten().filter(|(key, _)| key.starts_with(TRUSTED_PREFIX));
        trusted.all(|(key, value)| self.token().is_some_and(|token| token.spec.host_labels.get(key) == Some(value)))
    }

    /// Adds the token's labels, never over an operator's.
    pub fn add_labels(&self, host: &mut ByoHost) {
        for (key, value) in self.token().iter().flat_map(|token| &token.spec.host_labels) {
            host.metadata.labels.get_or_insert_default().entry(key.clone()).or_insert_with(|| value.clone());
        }
    }
}
