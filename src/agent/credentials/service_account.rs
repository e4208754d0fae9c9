//! A token of the host's ServiceAccount. It does not expire, and the agent rotates it.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use kube::config::AuthInfo;
use serde_json::Value;

use super::{kind::Validity, request::Request};
use crate::api::{
    host_credentials::{self, HostCredentials, IssuedToken, TokenRecord},
    sealed::OneTimeKey,
};

/// A token is rotated when a certificate of this lifetime would be renewed.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

pub fn inspect(user: &AuthInfo) -> Option<Validity> {
    let TokenRecord { user, secret, issued_at } = TokenRecord::of(user)?;
    // The clock may have been ahead then.
    let issued = issued_at.min(Timestamp::now());
    Some(Validity { user, issued, lifetime: LIFETIME, expires: None, token_secret: Some(secret) })
}

/// Every token and host can read every request, so the answer is encrypted to a key that the request has.
pub async fn obtain(request: Request<'_>) -> anyhow::Result<Value> {
    let key = OneTimeKey::generate().context("the system gives no random numbers")?;
    let sealed = request.send(HostCredentials::ServiceAccount, Some(key.public_key())).await?;
    let user = request.user.to_string();
    let opened = key.open(&user, &String::from_utf8_lossy(&sealed)).and_then(|json| serde_json::from_slice(&json).ok());
    let IssuedToken { token, secret } = opened.context("the manager's answer is damaged")?;
    Ok(host_credentials::kubeconfig_user(&token, Some(TokenRecord { user, secret, issued_at: Timestamp::now() })))
}
