//! The CertificateSigningRequest by which a host asks for its credentials.

use std::time::Duration;

use anyhow::bail;
use futures::StreamExt;
use k8s_openapi::{
    ByteString,
    api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
};
use kube::{
    Api, Client,
    api::{ListParams, PostParams},
    core::ObjectMeta,
    runtime::watcher::{self, Event},
};
use rcgen::{CertificateParams, DistinguishedName, DnType};
use rustls::CertificateError;
use tokio::time::{Instant, timeout_at};

use super::key::Key;
use crate::{
    api::{
        Object,
        host_credentials::HostCredentials,
        identity::{self, AGENT_GROUP, CLIENT_AUTH, HostUser, WAITING_CONDITION, request_condition},
        names,
    },
    client::{self, Backoff, Diagnose, describe},
};

const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);

/// The server does not know the token or certificate that asked.
#[derive(Debug, thiserror::Error)]
#[error("the API server does not accept it")]
pub struct Unauthorized;

/// What the request last waited for.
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

/// Whether the server answers, and would take a request from this client.
pub async fn may_ask(client: &Client) -> kube::Result<()> {
    let requests = Api::<CertificateSigningRequest>::all(client.clone());
    requests.list_metadata(&ListParams::default().fields("metadata.name=byoh-probe")).await.map(drop)
}

pub struct Request<'a> {
    pub client: &'a Client,
    pub key: &'a Key,
    pub user: &'a HostUser,
    /// The lifetime to ask for.
    pub seconds: i32,
    pub delay: &'a Delay,
}

impl Request<'_> {
    /// Files the request, and waits for [`identity::answer`].
    pub async fn send(&self, kind: HostCredentials, one_time_key: Option<String>) -> anyhow::Result<Vec<u8>> {
        let Self { client, key, user, seconds, delay } = *self;
        let mut subject = DistinguishedName::new();
        subject.push(DnType::OrganizationName, AGENT_GROUP);
        subject.push(DnType::CommonName, user.to_string());
        if let Some(one_time_key) = one_time_key {
            subject.push(DnType::OrganizationalUnitName, one_time_key);
        }
        let mut params = CertificateParams::default();
        params.distinguished_name = subject;
        let request = CertificateSigningRequest {
            metadata: ObjectMeta {
                name: Some(format!("byoh-agent-{}-{:08x}", names::label_value(&user.host), fastrand::u32(..))),
                ..ObjectMeta::default()
            },
            spec: CertificateSigningRequestSpec {
                request: ByteString(params.serialize_request(&key.0)?.pem()?.into()),
                signer_name: kind.signer().into(),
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
        answered(requests, request.name(), kind, delay).await
    }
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

async fn answered(
    requests: Api<CertificateSigningRequest>,
    name: &str,
    kind: HostCredentials,
    delay: &Delay,
) -> anyhow::Result<Vec<u8>> {
    delay.note(format!("the manager does not answer certificate request {name}; run `byohctl doctor`"));
    let mut events = client::watch(requests, watcher::Config::default().fields(&format!("metadata.name={name}")));
    let (mut signed_by, mut listed) = (None, false);
    loop {
        let event = match signed_by {
            Some(deadline) => timeout_at(deadline, events.next()).await.ok().flatten(),
            None => events.next().await,
        };
        let request = match event {
            None => match kind {
                HostCredentials::Certificate => bail!(
                    "certificate request {name} was approved but never signed: the management cluster needs a signer \
                     for {}, which is kube-controller-manager with its --cluster-signing flags. Where there is none, \
                     run the manager with --host-credentials service-account",
                    kind.signer()
                ),
                HostCredentials::ServiceAccount => {
                    bail!("certificate request {name} was approved, but the manager issued no token; see its log")
                }
            },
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
            match identity::answer(&request) {
                Some(answer) => return Ok(answer.to_vec()),
                None => signed_by = signed_by.or(Some(Instant::now() + SIGNING_TIMEOUT)),
            }
            delay.note(format!("certificate request {name} is approved, but the management cluster has not signed it"));
        } else if let Some(why) = said(WAITING_CONDITION) {
            delay.warn(format!("waiting for approval: {}", crate::api::text::printable(why)));
        }
    }
}
