//! BootstrapKubeconfig: a short-lived token with which hosts enroll.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Object,
    condition::{Condition, impl_conditions},
    host::MAX_AGENT_LABELS,
    kind::kind,
    names, unset,
};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(30 * 60);
/// The used-by annotation has an entry for each use, and annotations are limited to 256 KiB.
pub const MAX_USES: i32 = 10_000;

kind! {
    /// A kubeconfig with a short-lived token that enrolls hosts in this namespace. Deleting it revokes
    /// the token.
    BootstrapKubeconfig, "bootstrapkubeconfigs", TokenSpec, TokenStatus
}
impl_conditions!(BootstrapKubeconfig);

/// How hosts reach the management cluster, and which hosts the token admits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct TokenSpec {
    /// The API server, as `https://host:port`.
    pub apiserver: String,
    /// The API server's CA certificates: PEM, encoded in base64.
    pub certificate_authority_data: String,
    /// Makes hosts trust any server at that address. Whoever answers there gets root on them.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(extend("default" = false))]
    pub insecure_skip_tls_verify: bool,
    /// How long the token lasts, from the creation of this object. The default is 1800.
    #[serde(default, rename = "ttlSeconds", skip_serializing_if = "unset")]
    #[schemars(range(min = 1))]
    pub ttl_seconds: Option<i32>,
    /// Admits only a host whose ByoHost has its key already, as after a move. Such a token adds no host.
    #[serde(default, rename = "knownHostsOnly", skip_serializing_if = "unset")]
    pub known_hosts_only: bool,
    /// How many hosts the token admits. By default, any number. A host whose key is known already is not counted.
    #[serde(default, rename = "maxUses", skip_serializing_if = "unset")]
    #[schemars(range(min = 1, max = MAX_USES))]
    pub max_uses: Option<i32>,
    /// Labels for each host that the token admits. Hosts cannot give themselves one under
    /// trusted.byoh.infrastructure.cluster.x-k8s.io/, so a selector can rely on those.
    #[serde(default, rename = "hostLabels", skip_serializing_if = "unset")]
    #[schemars(extend("maxProperties" = MAX_AGENT_LABELS))]
    pub host_labels: BTreeMap<String, String>,
}

/// The observed state of the BootstrapKubeconfig.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenStatus {
    /// The kubeconfig for the agent's --bootstrap-kubeconfig. It holds the token, and is a secret.
    #[serde(skip_serializing_if = "unset")]
    pub bootstrap_kubeconfig_data: String,
    /// When the token stops working.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub expires_at: Option<Time>,
    /// How many hosts a token with maxUses has admitted.
    #[serde(skip_serializing_if = "unset")]
    pub uses: i32,
    /// Ready is True while the token works.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
}

impl BootstrapKubeconfig {
    /// The digests of the hosts that it has admitted. They are in an annotation, so a lost status does not reset the count.
    pub fn users(&self) -> Vec<&str> {
        self.annotation(names::USED_BY).unwrap_or_default().split_whitespace().collect()
    }

    /// When the token ends. The annotation can only bring that forward.
    pub fn expiry(&self) -> Timestamp {
        let created = self.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |created| created.0);
        let latest = created.saturating_add(self.spec.lifetime()).unwrap_or(created);
        self.annotation(names::EXPIRES_AT).and_then(|time| time.parse().ok()).map_or(latest, |time| latest.min(time))
    }

    pub fn is_used_up(&self) -> bool {
        self.spec.max_uses.is_some_and(|most| self.users().len() >= most.unsigned_abs() as usize)
    }
}

impl TokenSpec {
    pub fn lifetime(&self) -> Duration {
        self.ttl_seconds.map_or(DEFAULT_LIFETIME, |seconds| Duration::from_secs(seconds.unsigned_abs().into()))
    }

    /// `certificate-authority-data` without the line breaks that `base64` puts in.
    pub fn authority(&self) -> String {
        self.certificate_authority_data.split_whitespace().collect()
    }

    pub fn check(&self) -> Result<(), String> {
        let server = self.apiserver.parse::<http::Uri>().ok();
        let usable = |uri: &http::Uri| {
            uri.scheme_str() == Some("https")
                && uri.host().is_some_and(|host| !host.is_empty())
                && !self.apiserver.contains('@')
        };
        if !server.is_some_and(|uri| usable(&uri)) {
            return Err("spec.apiserver must be of the form https://host:port".into());
        }
        for (key, value) in &self.host_labels {
            names::check_token_label(key, value).map_err(|fault| format!("spec.hostLabels has {key}, but {fault}"))?;
        }
        let blocks = BASE64_STANDARD.decode(self.authority()).ok().and_then(|pem| pem::parse_many(pem).ok());
        let is_certificate = |block: &pem::Pem| x509_parser::parse_x509_certificate(block.contents()).is_ok();
        if !blocks.is_some_and(|blocks| !blocks.is_empty() && blocks.iter().all(is_certificate)) {
            return Err("spec.certificate-authority-data must be PEM certificates encoded in base64, as in a \
                        kubeconfig; `byohctl token create` fills it in"
                .into());
        }
        Ok(())
    }
}
