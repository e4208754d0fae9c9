//! The kind of credential: a client certificate for the agent's one key, obtained by a CertificateSigningRequest.

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
};
use kube::{
    Api, Client,
    api::{ListParams, PostParams},
    config::AuthInfo,
    core::ObjectMeta,
    runtime::watcher::{self, Event},
};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use rustls::CertificateError;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::{
    agent::host::disk::write_private,
    api::{
        Object,
        identity::{self, AGENT_GROUP, CLIENT_AUTH, HostUser, SIGNER, WAITING_CONDITION, request_condition},
        names,
    },
    client::{self, Backoff, Diagnose, describe},
};

pub(super) const KEY_FILE: &str = "host.key";
const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);

/// The server does not know the token or certificate that asked.
#[derive(Debug, thiserror::Error)]
#[error("the API server does not accept it")]
pub struct Unauthorized;

/// What the request for a certificate last waited for.
#[derive(Default)]
pub struct Delay(parking_lot::Mutex<String>);

impl Delay {
    pub fn note(&self, cause: String) {
        *self.0.lock() = cause;
    }

    fn warn(&self, cause: String) {
        tracing::warn!("{cause}");
        self.note(cause);
    }

    pub fn cause(&self) -> String {
        self.0.lock().clone()
    }
}

pub struct Key(KeyPair);

impl Key {
    /// The key in the state directory. If that is lost, the one in the credentials; failing that, a new one.
    pub fn load(state_dir: &Path, stored: Option<&AuthInfo>) -> anyhow::Result<Self> {
        let path = state_dir.join(KEY_FILE);
        match fs::read_to_string(&path) {
            Ok(pem) => KeyPair::from_pem(&pem).map(Self).map_err(|_| {
                anyhow!("{} is damaged; remove it, and approve the new key with `byohctl host approve`", path.display())
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let pem =
                    stored.and_then(|user| BASE64_STANDARD.decode(user.client_key_data.as_ref()?.expose_secret()).ok());
                let key = pem
                    .and_then(|pem| KeyPair::from_pem(str::from_utf8(&pem).ok()?).ok())
                    .map_or_else(KeyPair::generate, Ok)?;
                Self(key).store(&path)
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// A new key in place of the one in the state directory.
    pub fn replace(state_dir: &Path) -> anyhow::Result<Self> {
        Self(KeyPair::generate()?).store(&state_dir.join(KEY_FILE))
    }

    fn store(self, path: &Path) -> anyhow::Result<Self> {
        write_private(path, self.0.serialize_pem().as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(self)
    }

    pub fn fingerprint(&self) -> String {
        identity::fingerprint(&self.0.subject_public_key_info())
    }
}

/// The user name in a stored certificate, and when it begins and ends.
pub fn inspect(user: &AuthInfo) -> Option<(String, Timestamp, Timestamp)> {
    let pem = pem::parse(BASE64_STANDARD.decode(user.client_certificate_data.as_ref()?).ok()?).ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(pem.contents()).ok()?;
    let user = certificate.subject().iter_common_name().next()?.as_str().ok()?.to_owned();
    let validity = certificate.validity();
    let time = |time: &x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp()).ok();
    Some((user, time(&validity.not_before)?, time(&validity.not_after)?))
}

/// Whether the server answers, and would take a request from this client.
pub async fn may_ask(client: &Client) -> kube::Result<()> {
    let requests = Api::<CertificateSigningRequest>::all(client.clone());
    requests.list_metadata(&ListParams::default().fields("metadata.name=byoh-probe")).await.map(drop)
}

/// Asks for a certificate and waits for it. Returns a kubeconfig's `user`.
pub async fn obtain(client: &Client, key: &Key, user: &HostUser, seconds: i32, delay: &Delay) -> anyhow::Result<Value> {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationName, AGENT_GROUP);
    subject.push(DnType::CommonName, user.to_string());
    let mut params = CertificateParams::default();
    params.distinguished_name = subject;
    let request = CertificateSigningRequest {
        metadata: ObjectMeta {
            name: Some(format!("byoh-agent-{}-{:08x}", names::label_value(&user.host), fastrand::u32(..))),
            ..ObjectMeta::default()
        },
        spec: CertificateSigningRequestSpec {
            request: ByteString(params.serialize_request(&key.0)?.pem()?.into()),
            signer_name: SIGNER.into(),
            usages: Some(vec![CLIENT_AUTH.into()]),
            expiration_seconds: Some(seconds),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    };
    let requests = Api::all(client.clone());
    let mut backoff = Backoff::for_requests();
    delay.note("the management cluster does not answer; check its address, and firewalls on the way".into());
    // A conflict means that an earlier try arrived after all.
    while let Some(error) =
        requests.create(&PostParams::default(), &request).await.err().filter(|error| !error.is_conflict())
    {
        retry_or_give_up(&error, delay)?;
        backoff.wait().await;
    }
    tracing::info!(
        request = request.name(),
        fingerprint = user.fingerprint,
        "waiting for the manager to approve this host"
    );
    let certificate = signed(requests, request.name(), delay).await?;
    Ok(json!({
        "client-certificate-data": BASE64_STANDARD.encode(certificate),
        "client-key-data": BASE64_STANDARD.encode(key.0.serialize_pem()),
    }))
}

fn retry_or_give_up(error: &kube::Error, delay: &Delay) -> anyhow::Result<()> {
    use CertificateError::*;
    match (error.certificate_fault(), error.code()) {
        (Some(fault @ (NotValidForName | NotValidForNameContext { .. })), _) => {
            bail!(
                "the API server's certificate is not for this address ({fault}); give `byohctl token create --server` one that it has"
            )
        }
        (Some(fault @ (Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. })), _) => {
            bail!("the API server's certificate is not valid now ({fault}); check this host's clock")
        }
        (Some(_), _) => bail!(
            "the API server's certificate is not signed by the certificate authority (CA) in the kubeconfig; check \
             the address, and make a new kubeconfig with `byohctl token create`"
        ),
        (_, Some(401)) => bail!(Unauthorized),
        (_, Some(400 | 403 | 404 | 422)) => {
            bail!(
                "the certificate request was refused: {}; run `byohctl doctor` on the management cluster",
                describe(error)
            )
        }
        _ => delay.warn(format!("cannot reach the management cluster, and will try again: {}", describe(error))),
    }
    Ok(())
}

async fn signed(requests: Api<CertificateSigningRequest>, name: &str, delay: &Delay) -> anyhow::Result<Vec<u8>> {
    delay.note(format!("the manager does not answer certificate request {name}; run `byohctl doctor`"));
    let mut events = client::watch(requests, watcher::Config::default().fields(&format!("metadata.name={name}")));
    let (mut signed_by, mut listed) = (None, false);
    loop {
        let event = match signed_by {
            Some(deadline) => timeout_at(deadline, events.next()).await.ok().flatten(),
            None => events.next().await,
        };
        let request = match event {
            None => bail!(
                "certificate request {name} was approved but never signed: the management cluster needs a signer for \
                 {SIGNER}, which is kube-controller-manager with its --cluster-signing flags"
            ),
            Some(Ok(Event::Apply(request) | Event::InitApply(request))) => request,
            Some(Ok(Event::Init)) => {
                listed = false;
                continue;
            }
            Some(Ok(Event::InitDone)) if listed => continue,
            Some(Ok(Event::InitDone | Event::Delete(_))) => {
                bail!("certificate request {name} was deleted; start the agent again")
            }
            Some(Err(error)) => {
                retry_or_give_up(&error, delay)?;
                continue;
            }
        };
        listed = true;
        let said = |r#type| {
            request_condition(&request, r#type).map(|said| said.message.as_deref().unwrap_or("no reason was given"))
        };
        if let Some(why) = said("Denied") {
            bail!("certificate request {name} was denied: {why}");
        } else if let Some(why) = said("Failed") {
            bail!("certificate request {name} could not be signed: {why}");
        } else if said("Approved").is_some() {
            match request.status.and_then(|status| status.certificate) {
                Some(certificate) => return Ok(certificate.0),
                None => signed_by = signed_by.or(Some(Instant::now() + SIGNING_TIMEOUT)),
            }
            delay.note(format!("certificate request {name} is approved, but the management cluster has not signed it"));
        } else if let Some(why) = said(WAITING_CONDITION) {
            delay.warn(format!("waiting for approval: {}", crate::api::text::printable(why)));
        }
    }
}
