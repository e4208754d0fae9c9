//! Can this cluster enroll hosts? No API tells, so we try.
//!
//! The token is in none of our groups, expires by itself, and is shown only to the API server. The certificate names
//! a random user in no group, and its key is dropped before the request is sent.

use std::{cell::Cell, time::Duration};

use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString,
    api::{
        authentication::v1::TokenReview,
        authorization::v1::{SelfSubjectAccessReview, SubjectAccessReview},
        certificates::v1::CertificateSigningRequest as Csr,
        core::v1::Secret,
    },
};
use kube::{
    Api, Resource,
    api::{DeleteParams, PostParams},
};
use ring::rand::{SystemRandom, generate};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{CheckResult, Finding, Level};
use crate::{
    api::{
        identity::{self, CLIENT_AUTH, SIGNER, TOKEN_GROUP},
        names::sha256_hex,
    },
    client::{Backoff, Diagnose, describe},
    ctl::{approve, output::warn, session::Session, wait},
};

const CERTIFICATES: &str = "certificates.k8s.io";
const REQUESTS: &str = "certificatesigningrequests";
const TOKENS: &str = "kube-system";
/// The shortest life that a certificate can be given.
const LIFETIME_SECONDS: i64 = 600;

pub struct Probes<'a> {
    session: &'a Session,
    wait_args: Duration,
    /// The names of what may exist, noted before it is created.
    secret: Cell<Option<String>>,
    request: Cell<Option<String>>,
}

impl<'a> Probes<'a> {
    pub fn new(session: &'a Session, wait_args: Duration) -> Self {
        Self { session, wait_args, secret: Cell::default(), request: Cell::default() }
    }

    pub async fn check(&self) -> Vec<Finding> {
        let (tokens, rights, signer) = tokio::join!(self.tokens(), self.rights(), self.signer());
        let checks = [("Bootstrap tokens", tokens), ("Token rights", rights), ("Signer", signer)];
        checks.map(|(subject, result)| Finding::of(subject, result)).into()
    }

    pub async fn remove(&self) {
        let report = |what: String, deletion: kube::Result<()>| match deletion {
            Err(error) if !error.is_not_found() => warn(format!("run `kubectl delete {what}`: {}", describe(&error))),
            _ => {}
        };
        if let Some(name) = self.secret.take() {
            let deletion = self.session.api::<Secret>(TOKENS).delete(&name, &DeleteParams::default()).await;
            report(format!("secret {name} -n {TOKENS}"), deletion.map(drop));
        }
        if let Some(name) = self.request.take() {
            report(format!("csr {name}"), self.all::<Csr>().delete(&name, &DeleteParams::default()).await.map(drop));
        }
    }

    fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.session.client.clone())
    }

    /// Whether we may do all this. Nothing is created that could not be used and removed again.
    async fn may(&self, actions: &[Value]) -> kube::Result<bool> {
        for action in actions {
            let review = create(self.all::<SelfSubjectAccessReview>(), json!({"spec": {"resourceAttributes": action}}));
            if !review.await?.status.is_some_and(|status| status.allowed) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn tokens(&self) -> CheckResult {
        let on_secrets = |verb| json!({"verb": verb, "resource": "secrets", "namespace": TOKENS});
        let review = json!({"verb": "create", "group": "authentication.k8s.io", "resource": "tokenreviews"});
        if !self.may(&[on_secrets("create"), on_secrets("delete"), review]).await? {
            return Ok(Level::NotChecked
                .says("this takes the right to create and delete Secrets in kube-system, and to create TokenReviews"));
        }
        let random = random_hex()?;
        let (id, secret) = (&random[..6], &random[6..22]);
        let name = format!("bootstrap-token-{id}");
        let expiry = Timestamp::now() + SignedDuration::from_secs(LIFETIME_SECONDS);
        let token = json!({
            "metadata": {"name": name},
            "type": "bootstrap.kubernetes.io/token",
            "stringData": {
                "description": "A probe of byohctl doctor; safe to delete",
                "token-id": id,
                "token-secret": secret,
                "expiration": format!("{expiry:.0}"),
                "usage-bootstrap-authentication": "true",
            },
        });
        self.secret.set(Some(name));
        // When the server refuses, a Secret of that name is not ours.
        let refused = |error: &kube::Error| drop(error.code().map(|_| self.secret.take()));
        create(self.session.api::<Secret>(TOKENS), token).await.inspect_err(refused)?;

        // The server learns of the Secret through a cache, and there is nothing to watch for that.
        let accepted = async {
            let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
            loop {
                let review = create(self.all::<TokenReview>(), json!({"spec": {"token": format!("{id}.{secret}")}}));
                if review.await?.status.is_some_and(|status| status.authenticated == Some(true)) {
                    return Ok::<_, kube::Error>(());
                }
                backoff.wait().await;
            }
        };
        Ok(match wait::within(self.wait_args, accepted).await.transpose()? {
            Some(()) => Level::Ok.says("the API server accepts them"),
            None => Level::Problem.says(
                "the API server does not accept them, so no host can enroll. Start it with \
                 --enable-bootstrap-token-auth, or use a management cluster where you can",
            ),
        })
    }

    async fn rights(&self) -> CheckResult {
        let action = json!({"verb": "create", "group": CERTIFICATES, "resource": REQUESTS});
        let question = json!({"spec": {"groups": [TOKEN_GROUP], "resourceAttributes": action}});
        Ok(if create(self.all::<SubjectAccessReview>(), question).await?.status.is_some_and(|status| status.allowed) {
            Level::Ok.says("tokens may ask for certificates")
        } else {
            Level::Problem.says(format!(
                "group {TOKEN_GROUP} may not ask for certificates, so no host can enroll. Install the provider again"
            ))
        })
    }

    async fn signer(&self) -> CheckResult {
        let on_requests =
            |verb, part| json!({"verb": verb, "group": CERTIFICATES, "resource": REQUESTS, "subresource": part});
        let signer = json!({"verb": "approve", "group": CERTIFICATES, "resource": "signers", "name": SIGNER});
        let needed = [on_requests("create", ""), on_requests("delete", ""), on_requests("update", "approval"), signer];
        if !self.may(&needed).await? {
            return Ok(
                Level::NotChecked.says("this takes the right to create, approve and delete certificate requests")
            );
        }
        let name = format!("byohctl-doctor-{}", &random_hex()?[..16]);
        let pem = keyless_request(&name).map_err(|error| kube::Error::Service(error.into()))?;
        let spec = json!({
            "request": ByteString(pem.into()),
            "signerName": SIGNER,
            "usages": [CLIENT_AUTH],
            "expirationSeconds": LIFETIME_SECONDS,
        });
        self.request.set(Some(name.clone()));
        let request = create(self.all::<Csr>(), json!({"metadata": {"name": name}, "spec": spec})).await?;
        approve::grant(&self.all(), request, "A probe of byohctl doctor; its key no longer exists").await?;

        let answer = async {
            let mut states = wait::follow(self.all::<Csr>(), &name);
            while let Some(Some(request)) = states.try_next().await? {
                if let Some(failed) = identity::request_condition(&request, "Failed") {
                    return Ok(
                        Level::Problem.says(format!("it fails: {}", failed.message.as_deref().unwrap_or_default()))
                    );
                }
                if request.status.is_some_and(|status| status.certificate.is_some()) {
                    return Ok(Level::Ok.says(format!("{SIGNER} issues certificates")));
                }
            }
            anyhow::bail!("someone deleted the probe's request")
        };
        Ok(match wait::within(self.wait_args, answer).await {
            Some(answer) => answer.unwrap_or_else(|error| Level::NotChecked.says(format!("{error:#}"))),
            None => Level::Problem.says(format!(
                "nothing signs approved requests for {SIGNER}, so no host can enroll. kube-controller-manager needs \
                 --cluster-signing-cert-file and --cluster-signing-key-file; some managed clusters, such as EKS, never sign"
            )),
        })
    }
}

async fn create<K>(api: Api<K>, object: Value) -> kube::Result<K>
where
    K: Clone + Serialize + DeserializeOwned + std::fmt::Debug,
{
    api.create(&PostParams::default(), &serde_json::from_value(object).map_err(kube::Error::SerdeError)?).await
}

/// 64 digits.
fn random_hex() -> kube::Result<String> {
    let bytes = generate::<[u8; 32]>(&SystemRandom::new());
    Ok(sha256_hex(&bytes.map_err(|_| kube::Error::Service("the system gives no random numbers".into()))?.expose()))
}

fn keyless_request(user: &str) -> Result<String, rcgen::Error> {
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.distinguished_name.push(rcgen::DnType::CommonName, user);
    params.serialize_request(&rcgen::KeyPair::generate()?)?.pem()
}
