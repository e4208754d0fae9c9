//! The users and groups of agents and tokens, and the CertificateSigningRequests by which an agent gets its user.

use std::fmt;

use k8s_openapi::api::{
    certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition},
    rbac,
};
use x509_parser::{certification_request::X509CertificationRequest, prelude::FromDer};

use super::{
    Object,
    host::ByoHost,
    host_credentials::{
        ENROLLMENT_NAMESPACE, HOSTS_NAMESPACE, HostCredentials, TOKEN_CONDITION, account_in, accounts_group,
    },
    legacy,
    names::{is_dns_label, is_object_name, sha256_hex},
    sealed,
};

/// The group of enrolled agents. It is not v0.5.0's `byoh:hosts`, so it inherits none of the old roles.
pub const AGENT_GROUP: &str = "byoh:agents";
/// The group of every token of ours. It may create and read certificate requests.
pub const TOKEN_GROUP: &str = "system:bootstrappers:byoh";
/// The further group of a token that admits only keys which a ByoHost has already.
pub const KNOWN_HOSTS_GROUP: &str = "system:bootstrappers:byoh:known-hosts";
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

/// Whether a user with these groups is an enrolled agent, with either kind of credential.
pub fn is_agent(groups: &[String]) -> bool {
    groups.iter().any(|group| group == AGENT_GROUP || *group == accounts_group(HOSTS_NAMESPACE))
}

/// Whether a BootstrapKubeconfig's token, of either kind, made this request.
pub fn is_from_token(request: &CertificateSigningRequest) -> bool {
    is_requested_by_group(request, TOKEN_GROUP) || is_requested_by_group(request, &accounts_group(ENROLLMENT_NAMESPACE))
}

/// The namespace of the token that made this request.
pub fn token_namespace(request: &CertificateSigningRequest) -> Option<&str> {
    let prefix = token_namespace_group("");
    match request.spec.username.as_deref().and_then(|user| account_in(ENROLLMENT_NAMESPACE, user)) {
        Some(account) => account.split('.').next(),
        None => request.spec.groups.iter().flatten().find_map(|group| group.strip_prefix(&prefix)),
    }
}

/// A host with one key. It is the user name in a certificate: `byoh:agent:<namespace>:<host>:<key fingerprint>`.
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

    /// `None` before the host has enrolled.
    pub fn of(host: &ByoHost) -> Option<Self> {
        Some(Self {
            namespace: host.ns().into(),
            host: host.name().into(),
            fingerprint: host.key_fingerprint()?.into(),
        })
    }

    /// Another key, or a namesake in another namespace, has another ServiceAccount.
    pub fn account_name(&self) -> String {
        format!("host-{}", &sha256_hex(self.to_string().as_bytes())[..40])
    }

    pub fn account_subject(&self) -> rbac::v1::Subject {
        let (kind, namespace) = ("ServiceAccount".into(), Some(HOSTS_NAMESPACE.into()));
        rbac::v1::Subject { api_group: None, kind, name: self.account_name(), namespace }
    }

    /// Who must be given the host's rights. Its certificate stays good when a cluster changes to service-account.
    pub fn subjects(&self, credentials: HostCredentials) -> Vec<rbac::v1::Subject> {
        let account = (credentials == HostCredentials::ServiceAccount).then(|| self.account_subject());
        [user_subject(self.to_string())].into_iter().chain(account).collect()
    }

    /// Whether the API server knows this host by that name, with either kind of credential.
    pub fn is(&self, username: &str) -> bool {
        username == self.to_string() || account_in(HOSTS_NAMESPACE, username) == Some(&self.account_name())
    }
}

impl fmt::Display for HostUser {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{USER_PREFIX}{}:{}:{}", self.namespace, self.host, self.fingerprint)
    }
}

pub fn user_subject(name: String) -> rbac::v1::Subject {
    rbac::v1::Subject {
        api_group: Some("rbac.authorization.k8s.io".into()),
        kind: "User".into(),
        name,
        namespace: None,
    }
}

/// The fingerprint of a DER SubjectPublicKeyInfo.
pub fn fingerprint(public_key: &[u8]) -> String {
    sha256_hex(public_key)
}

/// The host that a request asks to be, if it asks for exactly what an agent needs and nothing more.
pub fn requested_user(request: &CertificateSigningRequest) -> Result<HostUser, String> {
    requested(request).map(|application| application.user)
}

/// Which agent a certificate is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Agent,
    /// Its request names no namespace, so its token's namespace is used.
    GoAgent,
}

/// What a well-formed request asks for.
pub struct Application {
    pub user: HostUser,
    pub subject: Subject,
    pub credentials: HostCredentials,
    /// The key that a token is to be encrypted to. It is the subject's OU, so the host's key has signed it.
    pub one_time_key: String,
}

pub fn requested(request: &CertificateSigningRequest) -> Result<Application, String> {
    let spec = &request.spec;
    let credentials = HostCredentials::of_signer(&spec.signer_name).ok_or_else(|| {
        format!("the signer must be {}", HostCredentials::ALL.map(HostCredentials::signer).join(" or "))
    })?;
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
    let unit = info.subject.iter_organizational_unit().next().and_then(|name| name.as_str().ok()).unwrap_or_default();
    let attributes = match credentials {
        HostCredentials::Certificate => 2,
        HostCredentials::ServiceAccount if sealed::seal(unit, "", Vec::new()).is_some() => 3,
        HostCredentials::ServiceAccount => return Err("the subject's OU must be an X25519 key in base64".into()),
    };
    let is_only_in = |wanted| group == Some(wanted) && info.subject.iter_attributes().count() == attributes;
    let application = |user, subject| Application { user, subject, credentials, one_time_key: unit.into() };
    if !info.attributes().is_empty() {
        return Err("the request must ask for no extension, such as an alternative name".into());
    }
    let key = fingerprint(info.subject_pki.raw);
    if let Some(host) = legacy::host_of_user(common_name).filter(|_| is_only_in(legacy::GROUP) && unit.is_empty()) {
        let namespace = token_namespace(request)
            .ok_or("v0.5.0's agent needs a token of this manager's; make one with `byohctl token create`")?;
        let user = HostUser { namespace: namespace.into(), host: host.into(), fingerprint: key };
        return Ok(application(user, Subject::GoAgent));
    }
    let user = HostUser::parse(common_name)
        .filter(|_| is_only_in(AGENT_GROUP))
        .ok_or(format!("the subject must be exactly CN={USER_PREFIX}<namespace>:<host>:<key>, O={AGENT_GROUP}"))?;
    if user.fingerprint != key {
        return Err("the fingerprint in the subject is not that of the request's key".into());
    }
    Ok(application(user, Subject::Agent))
}

/// What a request has been issued: a certificate, or an encrypted token.
pub fn answer(request: &CertificateSigningRequest) -> Option<&[u8]> {
    let token = || Some(request_condition(request, TOKEN_CONDITION)?.message.as_ref()?.as_bytes());
    request.status.as_ref()?.certificate.as_ref().map(|certificate| certificate.0.as_slice()).or_else(token)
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
