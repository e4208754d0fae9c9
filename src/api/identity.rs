//! The users and groups of agents and tokens, and the CertificateSigningRequests by which an agent gets its user.

use std::fmt;

use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};
use x509_parser::{certification_request::X509CertificationRequest, prelude::FromDer};

use super::{
    legacy,
    names::{is_dns_label, is_object_name, sha256_hex},
};

/// The group of enrolled agents. It is not v0.5.0's `byoh:hosts`, so it inherits none of the old roles.
pub const AGENT_GROUP: &str = "byoh:agents";
/// The group of every token of ours. It may create and read certificate requests.
pub const TOKEN_GROUP: &str = "system:bootstrappers:byoh";
/// The further group of a token that admits only keys which a ByoHost has already.
pub const KNOWN_HOSTS_GROUP: &str = "system:bootstrappers:byoh:known-hosts";
pub const SIGNER: &str = "kubernetes.io/kube-apiserver-client";
pub const CLIENT_AUTH: &str = "client auth";
/// The condition by which the manager says why a request waits for manual approval.
pub const WAITING_CONDITION: &str = "ByohWaiting";

const USER_PREFIX: &str = "byoh:agent:";

/// The group that ties a token to one namespace.
pub fn token_namespace_group(namespace: &str) -> String {
    format!("{TOKEN_GROUP}:namespace:{namespace}")
}

/// The group that ties a token to the manager with this `--watch-filter`.
pub fn token_filter_group(watch_filter: &str) -> String {
    format!("{TOKEN_GROUP}:filter:{}", &sha256_hex(watch_filter.as_bytes())[..16])
}

pub fn is_requested_by_group(request: &CertificateSigningRequest, group: &str) -> bool {
    request.spec.groups.iter().flatten().any(|member| member == group)
}

/// The namespace of the token that made this request.
pub fn token_namespace(request: &CertificateSigningRequest) -> Option<&str> {
    let prefix = token_namespace_group("");
    request.spec.groups.iter().flatten().find_map(|group| group.strip_prefix(&prefix))
}

/// An agent's user name: `byoh:agent:<namespace>:<host>:<key fingerprint>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostUser {
    pub namespace: String,
    pub host: String,
    pub fingerprint: String,
}

impl HostUser {
    pub fn parse(user: &str) -> Option<Self> {
        let parts: Vec<_> = user.strip_prefix(USER_PREFIX)?.splitn(4, ':').collect();
        let [namespace, host, fingerprint] = parts[..] else { return None };
        let is_digest = fingerprint.len() == 64 && fingerprint.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        (is_dns_label(namespace) && is_object_name(host) && is_digest).then(|| Self {
            namespace: namespace.into(),
            host: host.into(),
            fingerprint: fingerprint.into(),
        })
    }
}

impl fmt::Display for HostUser {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{USER_PREFIX}{}:{}:{}", self.namespace, self.host, self.fingerprint)
    }
}

/// The fingerprint of a DER SubjectPublicKeyInfo.
pub fn fingerprint(public_key: &[u8]) -> String {
    sha256_hex(public_key)
}

/// The host that a request asks to be, if it asks for exactly what an agent needs and nothing more.
pub fn requested_user(request: &CertificateSigningRequest) -> Result<HostUser, String> {
    requested(request).map(|(user, _)| user)
}

/// Which agent a certificate is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Agent,
    /// Its request names no namespace, so its token's namespace is used.
    GoAgent,
}

pub fn requested(request: &CertificateSigningRequest) -> Result<(HostUser, Subject), String> {
    let spec = &request.spec;
    if spec.signer_name != SIGNER {
        return Err(format!("the signer must be {SIGNER}"));
    }
    let usages = spec.usages.as_deref().unwrap_or_default();
    if !usages.iter().any(|usage| usage == CLIENT_AUTH)
        || usages.iter().any(|usage| usage != CLIENT_AUTH && usage != "digital signature")
    {
        return Err(format!("the usages must be {CLIENT_AUTH:?}, and at most \"digital signature\" beside it"));
    }
    let unreadable = || "spec.request is not a PKCS#10 request signed by its own key".to_owned();
    // The signer reads the first block. With one block alone, it and we read the same.
    let blocks = pem::parse_many(&spec.request.0).map_err(|_| unreadable())?;
    let [block] = &blocks[..] else { return Err(unreadable()) };
    let (_, parsed) = X509CertificationRequest::from_der(block.contents()).map_err(|_| unreadable())?;
    parsed.verify_signature().map_err(|_| unreadable())?;

    let info = &parsed.certification_request_info;
    let common_name = info.subject.iter_common_name().next().and_then(|name| name.as_str().ok()).unwrap_or_default();
    let group = info.subject.iter_organization().next().and_then(|name| name.as_str().ok());
    let is_only_in = |wanted| group == Some(wanted) && info.subject.iter_attributes().count() == 2;
    if !info.attributes().is_empty() {
        return Err("the request must ask for no extension, such as an alternative name".into());
    }
    let key = fingerprint(info.subject_pki.raw);
    if let Some(host) = legacy::host_of_user(common_name).filter(|_| is_only_in(legacy::GROUP)) {
        let namespace = token_namespace(request)
            .ok_or("v0.5.0's agent needs a token of this manager's; make one with `byohctl token create`")?;
        return Ok((HostUser { namespace: namespace.into(), host: host.into(), fingerprint: key }, Subject::GoAgent));
    }
    let user = HostUser::parse(common_name)
        .filter(|_| is_only_in(AGENT_GROUP))
        .ok_or(format!("the subject must be exactly CN={USER_PREFIX}<namespace>:<host>:<key>, O={AGENT_GROUP}"))?;
    if user.fingerprint != key {
        return Err("the fingerprint in the subject is not that of the request's key".into());
    }
    Ok((user, Subject::Agent))
}

/// What the manager does with a CertificateSigningRequest.
#[derive(Debug, PartialEq)]
pub enum Approval {
    Approve,
    /// Writes the key to the ByoHost's `spec.identity` first.
    RecordAndApprove,
    /// Leaves it for `byohctl host approve`, for this reason.
    WaitForOperator(String),
    /// The ByoHost is about to change: it awaits adoption, or is the copy of a move that may yet be rolled back.
    WaitForHost,
    Deny(String),
}

pub fn request_condition<'a>(
    request: &'a CertificateSigningRequest,
    r#type: &str,
) -> Option<&'a CertificateSigningRequestCondition> {
    let mut conditions = request.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == r#type && condition.status == "True")
}

pub fn is_undecided(request: &CertificateSigningRequest) -> bool {
    ["Approved", "Denied", "Failed"].iter().all(|decision| request_condition(request, decision).is_none())
}
