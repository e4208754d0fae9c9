//! All that depends on the kind of credential. A kubeconfig's user says which kind it is, or enrolls hosts for.

use std::time::Duration;

use jiff::Timestamp;
use kube::config::AuthInfo;
use serde_json::Value;

use super::{certificate, request::Request, service_account};
use crate::api::host_credentials::HostCredentials;

/// Whose a stored credential is, and for how long.
pub struct Validity {
    pub user: String,
    pub issued: Timestamp,
    /// It is renewed after 60 to 80 % of this.
    pub lifetime: Duration,
    pub expires: Option<Timestamp>,
    /// For `status.agent.tokenSecret`.
    pub token_secret: Option<String>,
}

pub fn inspect(user: &AuthInfo) -> Option<Validity> {
    match HostCredentials::of_user(user) {
        HostCredentials::Certificate => certificate::inspect(user),
        HostCredentials::ServiceAccount => service_account::inspect(user),
    }
}

/// Returns a kubeconfig's `user`. `requester` is the one that the request's client has.
pub async fn obtain(requester: &AuthInfo, request: Request<'_>) -> anyhow::Result<Value> {
    match HostCredentials::of_user(requester) {
        HostCredentials::Certificate => certificate::obtain(request).await,
        HostCredentials::ServiceAccount => service_account::obtain(request).await,
    }
}
