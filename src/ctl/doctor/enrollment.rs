//! Can this cluster enroll hosts? No API tells, so we try.
//!
//! A probe's token belongs to no BootstrapKubeconfig, and is shown only to the API server. The certificate names a random
//! user in no group, and its key is dropped before the request is sent.

use std::{cell::Cell, time::Duration};

use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    ByteString,
    api::{
        authentication::v1::TokenReview,
        authorization::v1::{SelfSubjectAccessReview, SubjectAccessReview},
        certificates::v1::CertificateSigningRequest as Csr,
        core::v1::{Secret, ServiceAccount},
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
        host_credentials::{ENROLLMENT_NAMESPACE, HOSTS_NAMESPACE, HostCredentials, accounts_group},
        identity::{self, CLIENT_AUTH, TOKEN_GROUP},
        names::{self, sha256_hex},
    },
    client::{Backoff, Diagnose, describe},
    ctl::{approve, output::warn, session::Session, wait},
};

const CERTIFICATES: &str = "certificates.k8s.io";
const REQUESTS: &str = "certificatesigningrequests";
const TOKENS: &str = "kube-system";
/// The shortest life that a certificate can be given.
const LIFETIME_SECONDS: i64 = 600;
const USE_ACCOUNTS: &str = "Where you cannot, as on EKS, run the manager with --host-credentials service-account";

pub struct Probes<'a> {
    session: &'a Session,
    wait_args: Duration,
    /// The names of what may exist, noted before it is created.
    secret: Cell<Option<String>>,
    account: Cell<Option<String>>,
    request: Cell<Option<String>>,
}

impl<'a> Probes<'a> {
    pub fn new(session: &'a Session, wait_args: Duration) -> Self {
        Self { session, wait_args, secret: Cell::default(), account: Cell::default(), request: Cell::default() }
    }

    pub async fn check(&self) -> Vec<Finding> {
        let kind = self.session.host_credentials().await.unwrap_or_default();
        let tokens = async {
            match kind {
                HostCredentials::Certificate => ("Bootstrap tokens", self.bootstrap_tokens().await),
                HostCredentials::ServiceAccount => ("ServiceAccount tokens", self.account_tokens().await),
            }
        };
        let (tokens, rights, signer) = tokio::join!(tokens, self.rights(kind), self.signer(kind));
        let checks = [tokens, ("Token rights", rights), ("Signer", signer)];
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
        if let Some(name) = self.account.take() {
            let accounts = self.session.api::<ServiceAccount>(ENROLLMENT_NAMESPACE);
            let deletion = accounts.delete(&name, &DeleteParams::default()).await;
            report(format!("serviceaccount {name} -n {ENROLLMENT_NAMESPACE}"), deletion.map(drop));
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

    /// The server learns of a token through a cache, and there is nothing to watch for that.
    async fn is_accepted(&self, token: impl AsyncFn() -> kube::Result<Option<String>>) -> kube::Result<bool> {
        let accepted = async {
            let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
            loop {
                if let Some(token) = token().await? {
                    let review = create(self.all::<TokenReview>(), json!({"spec": {"token": token}})).await?;
                    if review.status.is_some_and(|status| status.authenticated == Some(true)) {
                        return Ok::<_, kube::Error>(());
                    }
                }
                backoff.wait().await;
            }
        };
        Ok(wait::within(self.wait_args, accepted).await.transpose()?.is_some())
    }

    async fn account_tokens(&self) -> CheckResult {
        let on = |verb, resource| json!({"verb": verb, "resource": resource, "namespace": ENROLLMENT_NAMESPACE});
        let (accounts, secrets) = ("serviceaccounts", "secrets");
        let needed =
            [on("create", accounts), on("delete", accounts), on("create", secrets), on("get", secrets), review()];
        if !self.may(&needed).await? {
            return Ok(Level::NotChecked.says(format!(
                "this takes the right to manage ServiceAccounts and Secrets in {ENROLLMENT_NAMESPACE}, and to create \
                 TokenReviews"
            )));
        }
        let name = format!("byohctl-doctor-{}", &random_hex()?[..16]);
        let expiry = Timestamp::now() + SignedDuration::from_secs(LIFETIME_SECONDS);
        let account = json!({"metadata": {"name": name, "annotations": {names::EXPIRES_AT: expiry}}});
        self.account.set(Some(name.clone()));
        create(self.session.api::<ServiceAccount>(ENROLLMENT_NAMESPACE), account).await?;
        let secrets = self.session.api::<Secret>(ENROLLMENT_NAMESPACE);
        let metadata = json!({"name": name, "annotations": {"kubernetes.io/service-account.name": name}});
        create(secrets.clone(), json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"})).await?;
        let token = async || {
            let token = secrets.get(&name).await?.data.unwrap_or_default().remove("token");
            Ok(token.map(|token| String::from_utf8_lossy(&token.0).into()))
        };
        Ok(match self.is_accepted(token).await? {
            true => Level::Ok.says(format!(
                "the cluster issues and accepts them. Namespace {HOSTS_NAMESPACE} shows that the manager has \
                 --host-credentials service-account"
            )),
            false => Level::Problem.says(
                "a token Secret gets no token that the API server accepts, so no host can enroll. \
                 kube-controller-manager needs --service-account-private-key-file",
            ),
        })
    }

    async fn bootstrap_tokens(&self) -> CheckResult {
        let on_secrets = |verb| json!({"verb": verb, "resource": "secrets", "namespace": TOKENS});
        if !self.may(&[on_secrets("create"), on_secrets("delete"), review()]).await? {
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

        Ok(match self.is_accepted(async || Ok(Some(format!("{id}.{secret}")))).await? {
            true => Level::Ok.says("the API server accepts them"),
            false => Level::Problem.says(format!(
                "the API server does not accept them, so no host can enroll. Start it with \
                 --enable-bootstrap-token-auth. {USE_ACCOUNTS}"
            )),
        })
    }

    async fn rights(&self, kind: HostCredentials) -> CheckResult {
        let group = match kind {
            HostCredentials::Certificate => TOKEN_GROUP.into(),
            HostCredentials::ServiceAccount => accounts_group(ENROLLMENT_NAMESPACE),
        };
        let action = json!({"verb": "create", "group": CERTIFICATES, "resource": REQUESTS});
        let question = json!({"spec": {"groups": [group], "resourceAttributes": action}});
        Ok(if create(self.all::<SubjectAccessReview>(), question).await?.status.is_some_and(|status| status.allowed) {
            Level::Ok.says("tokens may ask for certificates")
        } else {
            Level::Problem.says(format!(
                "group {group} may not ask for certificates, so no host can enroll. Install the provider again"
            ))
        })
    }

    async fn signer(&self, kind: HostCredentials) -> CheckResult {
        let signer = kind.signer();
        let on_requests =
            |verb, part| json!({"verb": verb, "group": CERTIFICATES, "resource": REQUESTS, "subresource": part});
        let approval = json!({"verb": "approve", "group": CERTIFICATES, "resource": "signers", "name": signer});
        let needed =
            [on_requests("create", ""), on_requests("delete", ""), on_requests("update", "approval"), approval];
        if !self.may(&needed).await? {
            return Ok(
                Level::NotChecked.says("this takes the right to create, approve and delete certificate requests")
            );
        }
        let name = format!("byohctl-doctor-{}", &random_hex()?[..16]);
        let pem = keyless_request(&name).map_err(|error| kube::Error::Service(error.into()))?;
        let spec = json!({
            "request": ByteString(pem.into()),
            "signerName": signer,
            "usages": [CLIENT_AUTH],
            "expirationSeconds": LIFETIME_SECONDS,
        });
        self.request.set(Some(name.clone()));
        let request = create(self.all::<Csr>(), json!({"metadata": {"name": name}, "spec": spec})).await?;
        approve::grant(&self.all(), request, "A probe of byohctl doctor; its key no longer exists").await?;
        if kind == HostCredentials::ServiceAccount {
            return Ok(Level::Ok.says(format!("requests for {signer} can be made and approved")));
        }

        let answer = async {
            let mut states = wait::follow(self.all::<Csr>(), &name);
            while let Some(Some(request)) = states.try_next().await? {
                if let Some(failed) = identity::request_condition(&request, "Failed") {
                    return Ok(
                        Level::Problem.says(format!("it fails: {}", failed.message.as_deref().unwrap_or_default()))
                    );
                }
                if request.status.is_some_and(|status| status.certificate.is_some()) {
                    return Ok(Level::Ok.says(format!("{signer} issues certificates")));
                }
            }
            anyhow::bail!("someone deleted the probe's request")
        };
        Ok(match wait::within(self.wait_args, answer).await {
            Some(answer) => answer.unwrap_or_else(|error| Level::NotChecked.says(format!("{error:#}"))),
            None => Level::Problem.says(format!(
                "nothing signs approved requests for {signer}, so no host can enroll. kube-controller-manager needs \
                 --cluster-signing-cert-file and --cluster-signing-key-file. {USE_ACCOUNTS}"
            )),
        })
    }
}

fn review() -> Value {
    json!({"verb": "create", "group": "authentication.k8s.io", "resource": "tokenreviews"})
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
