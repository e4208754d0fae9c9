//! A client certificate for the host's key.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::{SignedDuration, Timestamp};
use kube::config::AuthInfo;
use serde_json::{Value, json};

use super::{kind::Validity, request::Request};
use crate::api::host_credentials::HostCredentials;

pub fn inspect(user: &AuthInfo) -> Option<Validity> {
    let pem = pem::parse(BASE64_STANDARD.decode(user.client_certificate_data.as_ref()?).ok()?).ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(pem.contents()).ok()?;
    let user = certificate.subject().iter_common_name().next()?.as_str().ok()?.to_owned();
    let time = |time: &x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp()).ok();
    let (begins, expires) = (time(&certificate.validity().not_before)?, time(&certificate.validity().not_after)?);
    // Signers date a certificate five minutes back, which would make a short one due at once.
    let issued = begins.saturating_add(SignedDuration::from_mins(5)).ok()?.min(expires);
    let lifetime = expires.duration_since(issued).unsigned_abs();
    Some(Validity { user, issued, lifetime, expires: Some(expires), token_secret: None })
}

pub async fn obtain(request: Request<'_>) -> anyhow::Result<Value> {
    let certificate = request.send(HostCredentials::Certificate, None).await?;
    Ok(json!({
        "client-certificate-data": BASE64_STANDARD.encode(certificate),
        "client-key-data": BASE64_STANDARD.encode(request.key.0.serialize_pem()),
    }))
}
