//! A management cluster's certificate authority.

use std::fs;
use std::path::Path;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

pub(super) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Credentials {
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    /// Writes `tls.crt` and `tls.key`.
    pub fn write(&self, directory: &Path) -> Result<()> {
        fs::create_dir_all(directory)?;
        fs::write(directory.join("tls.key"), &self.key)?;
        Ok(fs::write(directory.join("tls.crt"), &self.certificate)?)
    }
}

/// The API server verifies a client's certificate at every request. With rcgen's default curve, P-384, that would cost
/// it many times what a real cluster's RSA or P-256 authority does.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

impl Authority {
    pub(super) fn new(name: &str) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, new_key()?)?))
    }

    pub(super) fn credentials(&self) -> Credentials {
        Credentials { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    /// A certificate that serves as a client's for `user` in `group`, and as a server's for `names`.
    pub(super) fn issue(&self, user: &str, group: Option<&str>, names: Vec<String>) -> Result<Credentials> {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, user);
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        let key = new_key()?;
        Ok(Credentials { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }

    pub(super) fn kubeconfig_for_user(&self, server: &str, user: &str, group: Option<&str>) -> Result<String> {
        let Credentials { certificate, key } = self.issue(user, group, Vec::new())?;
        let credentials = json!({
            "client-certificate-data": BASE64_STANDARD.encode(certificate),
            "client-key-data": BASE64_STANDARD.encode(key),
        });
        Ok(self.kubeconfig(server, "default", &credentials))
    }

    pub(super) fn kubeconfig(&self, server: &str, namespace: &str, credentials: &Value) -> String {
        let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(self.0.pem())});
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": credentials}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
        });
        format!("{kubeconfig:#}\n")
    }
}
