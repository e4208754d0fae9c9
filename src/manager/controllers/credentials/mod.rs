//! All that depends on `--host-credentials`. The controllers call these functions, and never ask for the kind.

mod bootstrap_token;
mod enrollment_account;
pub mod host_account;
mod service_account;

use jiff::Timestamp;
use k8s_openapi::api::{certificates::v1::CertificateSigningRequest, rbac::v1::Subject};
use serde_json::{Value, json};

use self::bootstrap_token::TokenSecret;
use super::context::{Context, Settings};
use crate::{
    api::{
        bootstrap_kubeconfig::BootstrapKubeconfig,
        host::ByoHost,
        host_credentials::{self, ENROLLMENT_NAMESPACE, HOSTS_NAMESPACE, HostCredentials, account_in},
        identity::{Application, HostUser, user_subject},
    },
    manager::runtime::{ObjectKey, Result},
};

/// Must succeed before any controller runs.
pub async fn prepare(ctx: &Context) -> Result<()> {
    match ctx.settings.host_credentials {
        HostCredentials::Certificate => Ok(()),
        HostCredentials::ServiceAccount => {
            service_account::ensure_namespace(ctx, HOSTS_NAMESPACE).await?;
            service_account::ensure_namespace(ctx, ENROLLMENT_NAMESPACE).await?;
            enrollment_account::delete_expired(ctx).await
        }
    }
}

/// The `user` of the object's bootstrap kubeconfig, or `None` if someone has deleted its token.
pub async fn issue_enrollment_token(
    ctx: &Context,
    object: &BootstrapKubeconfig,
    expiry: Timestamp,
) -> Result<Option<Value>> {
    Ok(match ctx.settings.host_credentials {
        HostCredentials::Certificate => {
            TokenSecret::of(ctx, object).issue(ctx, object, expiry).await?.map(|token| json!({"token": token}))
        }
        HostCredentials::ServiceAccount => enrollment_account::issue(ctx, object, expiry)
            .await?
            .map(|token| host_credentials::kubeconfig_user(&token, None)),
    })
}

/// Of either kind, since the flag may have changed.
pub async fn revoke_enrollment_token(ctx: &Context, object: &BootstrapKubeconfig) -> Result<()> {
    TokenSecret::of(ctx, object).revoke().await?;
    enrollment_account::revoke(ctx, object).await
}

/// Whether the object's token authenticates as this user.
pub fn is_enrollment_token_of(object: &BootstrapKubeconfig, username: &str) -> bool {
    username.strip_prefix("system:bootstrap:") == Some(&bootstrap_token::id(object))
        || account_in(ENROLLMENT_NAMESPACE, username) == Some(&enrollment_account::name(object))
}

/// Who gets the Role of the host with this user.
pub fn subjects(settings: &Settings, user: String) -> Vec<Subject> {
    HostUser::parse(&user).map_or_else(|| vec![user_subject(user)], |user| user.subjects(settings.host_credentials))
}

/// Why this requester cannot have the kind of credential that it asks for.
pub fn refusal(
    settings: &Settings,
    request: &CertificateSigningRequest,
    asked: HostCredentials,
) -> Option<&'static str> {
    let username = request.spec.username.as_deref().unwrap_or_default();
    let is_account = [ENROLLMENT_NAMESPACE, HOSTS_NAMESPACE].iter().any(|it| account_in(it, username).is_some());
    match (settings.host_credentials, asked, is_account) {
        (HostCredentials::Certificate, HostCredentials::ServiceAccount, _)
        | (HostCredentials::Certificate, _, true) => {
            Some("the manager runs with --host-credentials certificate; enroll again with a new bootstrap kubeconfig")
        }
        (HostCredentials::ServiceAccount, HostCredentials::Certificate, true) => {
            Some("the manager runs with --host-credentials service-account, which takes an agent of v0.7.0 or later")
        }
        _ => None,
    }
}

/// The message of an approved request's token condition. A certificate comes from Kubernetes' own signer instead.
pub async fn answer(
    ctx: &Context,
    request: &CertificateSigningRequest,
    application: &Application,
    host: Option<&ByoHost>,
) -> Result<Option<String>> {
    match application.credentials {
        HostCredentials::Certificate => Ok(None),
        HostCredentials::ServiceAccount => host_account::issue(ctx, request, application, host).await.map(Some),
    }
}

fn owner(object: &BootstrapKubeconfig) -> String {
    format!("{}/{}", ObjectKey::of(object), object.metadata.uid.as_deref().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_account_gets_only_tokens_and_only_where_they_are_in_use() {
        use HostCredentials::{Certificate, ServiceAccount};
        let account = format!("system:serviceaccount:{ENROLLMENT_NAMESPACE}:pool.a");
        for (flag, username, asked, is_refused) in [
            (Certificate, "system:bootstrap:abcdef", Certificate, false),
            (Certificate, "system:bootstrap:abcdef", ServiceAccount, true),
            (Certificate, &account, Certificate, true),
            (Certificate, &account, ServiceAccount, true),
            (ServiceAccount, "byoh:agent:pool:a:b", Certificate, false),
            (ServiceAccount, &account, Certificate, true),
            (ServiceAccount, &account, ServiceAccount, false),
        ] {
            let mut request = CertificateSigningRequest::default();
            request.spec.username = Some(username.into());
            let settings = Settings { host_credentials: flag, ..Settings::default() };
            assert_eq!(refusal(&settings, &request, asked).is_some(), is_refused, "{flag:?} {username} {asked:?}");
        }
    }
}
