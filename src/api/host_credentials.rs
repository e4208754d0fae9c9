//! The two kinds of credential that a host can have, and the names and formats of the second.
//!
//! With either kind a host's identity is its key, and it asks by a CertificateSigningRequest. Only the answer differs:
//! a client certificate, or a token of the host's own ServiceAccount.

use jiff::Timestamp;
use kube::config::AuthInfo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The namespace of the hosts' ServiceAccounts. No tenant can read their tokens there, or run a pod as one.
pub const HOSTS_NAMESPACE: &str = "byoh-system-hosts";
/// The namespace of the BootstrapKubeconfigs' ServiceAccounts.
pub const ENROLLMENT_NAMESPACE: &str = "byoh-system-enrollment";
/// The label by which the manager knows these two namespaces as its own.
pub const NAMESPACE_LABEL: &str = "byoh.infrastructure.cluster.x-k8s.io/service-accounts";
/// The condition of a CertificateSigningRequest whose message is the encrypted [`IssuedToken`].
pub const TOKEN_CONDITION: &str = "ByohToken";
/// The extension of a kubeconfig's user whose token is a ServiceAccount's.
const EXTENSION: &str = "byoh.infrastructure.cluster.x-k8s.io/service-account";

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum HostCredentials {
    #[default]
    Certificate,
    ServiceAccount,
}

impl HostCredentials {
    pub const ALL: [Self; 2] = [Self::Certificate, Self::ServiceAccount];

    /// The `spec.signerName` of a request for this kind.
    pub const fn signer(self) -> &'static str {
        match self {
            Self::Certificate => "kubernetes.io/kube-apiserver-client",
            Self::ServiceAccount => "infrastructure.cluster.x-k8s.io/byoh-host-token",
        }
    }

    pub fn of_signer(signer: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.signer() == signer)
    }

    /// The kind that a kubeconfig's user has, or that it enrolls hosts for.
    pub fn of_user(user: &AuthInfo) -> Self {
        if extension(user).is_some() { Self::ServiceAccount } else { Self::Certificate }
    }

    /// What messages call it.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Certificate => "certificate",
            Self::ServiceAccount => "token",
        }
    }
}

/// The manager's answer to a request for a token.
#[derive(Serialize, Deserialize)]
pub struct IssuedToken {
    pub token: String,
    /// The name of the token's Secret.
    pub secret: String,
}

/// What a host stores beside its token.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenRecord {
    /// The [`super::identity::HostUser`].
    pub user: String,
    pub secret: String,
    /// By the host's clock.
    pub issued_at: Timestamp,
}

impl TokenRecord {
    pub fn of(user: &AuthInfo) -> Option<Self> {
        Self::deserialize(extension(user)?).ok()
    }
}

/// A kubeconfig's `user` with a ServiceAccount's token. A bootstrap kubeconfig has no `record`.
pub fn kubeconfig_user(token: &str, record: Option<TokenRecord>) -> Value {
    let extension = record.map_or(json!({}), |record| json!(record));
    json!({"token": token, "extensions": [{"name": EXTENSION, "extension": extension}]})
}

fn extension(user: &AuthInfo) -> Option<&Value> {
    user.extensions.iter().flatten().find(|it| it.name == EXTENSION).map(|it| &it.extension)
}

/// The name of the ServiceAccount that this user is, if that is in this namespace.
pub fn account_in<'a>(namespace: &str, username: &'a str) -> Option<&'a str> {
    username.strip_prefix("system:serviceaccount:")?.strip_prefix(namespace)?.strip_prefix(':')
}

/// The group of a namespace's ServiceAccounts.
pub fn accounts_group(namespace: &str) -> String {
    format!("system:serviceaccounts:{namespace}")
}
