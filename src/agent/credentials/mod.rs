//! The agent's credentials: getting them with a token, keeping them in `~/.byoh/config`, and renewing them.
//!
//! Old credentials are replaced only once the new ones are seen to work.

mod certificate;
pub mod handover;
mod identity;
mod key;
mod kind;
mod renewal;
mod request;
mod service_account;
pub mod takeover;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use kube::{
    Api, Client,
    config::{AuthInfo, Cluster},
};
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use self::{
    identity::credentials_path,
    key::Key,
    kind::Validity,
    request::{Delay, Request, Unauthorized},
};
use super::{
    flags::Flags,
    host::disk::{remove_file, write_private},
};
use crate::{
    api::{host::ByoHost, host_credentials::HostCredentials, identity::HostUser, names::sha256_hex},
    client::{
        self, Backoff, describe,
        kubeconfig::{self, current_cluster},
    },
};

const POLL_INTERVAL: Duration = Duration::from_secs(3);
const ACCESS_TIMEOUT: Duration = Duration::from_secs(60);
/// Holds the kubeconfig from before the last rotation of a token.
const PREVIOUS: &str = "previous-credentials";
/// Holds a digest of the bootstrap kubeconfig that was last enrolled with.
const ENROLLED_WITH: &str = "enrolled-with";

pub const HOW_TO_ENROLL: &str =
    "run `byoh-hostagent enroll`, and give --bootstrap-kubeconfig a file from `byohctl token create`";

pub struct Credentials {
    pub client: Client,
    pub user: HostUser,
    pub expires: Option<Timestamp>,
    pub renew_at: Timestamp,
    pub token_secret: Option<String>,
    /// To be told when the server answers 401.
    pub rejected: Notify,
    kubeconfig: Vec<u8>,
    lifetime: Duration,
    cluster: Cluster,
    auth: AuthInfo,
}

impl Credentials {
    fn parse(kubeconfig: Vec<u8>) -> anyhow::Result<Self> {
        let parsed = kubeconfig::parse(&kubeconfig)?;
        let (cluster, config) = (current_cluster(&parsed)?, kubeconfig::config(&parsed)?);
        let auth = config.auth_info.clone();
        let inspected = kind::inspect(&auth).and_then(|validity| Some((HostUser::parse(&validity.user)?, validity)));
        let (user, Validity { issued, lifetime, expires, token_secret, .. }) =
            inspected.context("it holds no certificate or token of this agent's")?;
        Ok(Self {
            client: client::obeying_retry_after(client::connect_multiplexed(config)?),
            renew_at: issued.saturating_add(lifetime.mul_f64(0.6 + fastrand::f64() / 5.0))?,
            rejected: Notify::new(),
            user,
            expires,
            token_secret,
            kubeconfig,
            lifetime,
            cluster,
            auth,
        })
    }

    fn noun(&self) -> &'static str {
        HostCredentials::of_user(&self.auth).noun()
    }

    pub fn description(&self) -> String {
        let until = self.expires.map(|expires| format!(" (good until {expires})"));
        format!("this host's {}{}", self.noun(), until.unwrap_or_default())
    }

    pub fn stored(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        let path = credentials_path(state_dir);
        let credentials = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(error.into()),
            Ok(bytes) => Self::parse(bytes),
        };
        credentials.map(Some).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn server(&self) -> &str {
        self.cluster.server.as_deref().unwrap_or_default()
    }
}

/// Forgets the management cluster. The key stays, and so does the digest of the bootstrap kubeconfig that was used.
pub fn forget(state_dir: &Path) -> io::Result<()> {
    handover::forget(state_dir)?;
    remove_file(&state_dir.join(PREVIOUS))?;
    remove_file(&credentials_path(state_dir))
}

/// Removes the host's key as well, so that it would enroll as another host.
pub fn purge(state_dir: &Path) -> io::Result<()> {
    forget(state_dir)?;
    [key::KEY_FILE, ENROLLED_WITH].iter().try_for_each(|name| remove_file(&state_dir.join(name)))
}

pub struct Enrollment {
    flags: Arc<Flags>,
    key: Key,
    host: String,
    pub delay: Delay,
}

impl Enrollment {
    /// Also returns the stored credentials, or why they will not do.
    pub async fn open(flags: Arc<Flags>, has_claim: bool) -> anyhow::Result<(Self, Result<Credentials, String>)> {
        let stored = Credentials::stored(&flags.state_dir);
        let usable = stored.as_ref().ok().and_then(Option::as_ref);
        let mut key = Key::load(&flags.state_dir, usable.map(|stored| &stored.auth))?;
        let is_same_machine = identity::is_same_machine(&flags.state_dir).await;
        let enrolled_as = match usable {
            // The claim stays with the ByoHost that it was made on. A free host that has another name may be a clone.
            Some(stored) if has_claim || is_same_machine == Some(true) => Some(stored.user.host.clone()),
            _ => takeover::host(&flags.state_dir),
        };
        let host = enrolled_as.filter(|_| flags.hostname.is_none()).map_or_else(|| flags.host_name(), Ok)?;
        // With the original's key, a clone could become that host at any time.
        let is_the_originals = |user: &HostUser| user.host != host && user.fingerprint == key.fingerprint();
        if is_same_machine == Some(false) && usable.is_some_and(|stored| is_the_originals(&stored.user)) {
            key = Key::replace(&flags.state_dir)?;
        }
        let enrollment = Self { flags, key, host, delay: Delay::default() };
        let unusable = match stored {
            Ok(Some(stored)) if enrollment.is_for_us(&stored.user) => {
                enrollment.remember().await;
                return Ok((enrollment, Ok(stored)));
            }
            Ok(Some(Credentials { user, .. })) => {
                format!("{} is for another name or key ({}/{})", enrollment.path().display(), user.namespace, user.host)
            }
            Ok(None) => "this host is not enrolled".into(),
            Err(error) => format!("{error:#}"),
        };
        Ok((enrollment, Err(unusable)))
    }

    /// Returns working credentials: the stored ones, or new ones for which it enrolls.
    pub async fn start(flags: Arc<Flags>, has_claim: bool) -> anyhow::Result<(Self, Credentials)> {
        let (enrollment, unusable) = match Self::open(flags, has_claim).await? {
            (enrollment, Ok(stored)) => return Ok((enrollment, stored)),
            (enrollment, Err(unusable)) => (enrollment, unusable),
        };
        let unusable = match enrollment.take_over().await {
            Ok(Some(credentials)) => return Ok((enrollment, credentials)),
            Ok(None) => unusable,
            Err(error) => format!("{error:#}"),
        };
        let Some(file) = enrollment.flags.bootstrap_kubeconfig() else {
            bail!("{unusable}; {HOW_TO_ENROLL}");
        };
        tracing::info!("enrolling, since {unusable}");
        let credentials = enrollment.enroll(file).await?;
        Ok((enrollment, credentials))
    }

    fn path(&self) -> PathBuf {
        credentials_path(&self.flags.state_dir)
    }

    /// The credentials work without this, so a disk that cannot be written must not stop the agent.
    async fn remember(&self) {
        if let Err(error) = identity::remember(&self.flags.state_dir).await {
            tracing::warn!(%error, "cannot record this host's identity, so keep HOME and the hostname as they are");
        }
    }

    fn is_for_us(&self, user: &HostUser) -> bool {
        user.host == self.host
            && user.fingerprint == self.key.fingerprint()
            && self.flags.namespace.as_ref().is_none_or(|namespace| *namespace == user.namespace)
    }

    /// Enrolls with what the file holds, and starts over if that changes meanwhile.
    async fn enroll(&self, file: &Path) -> anyhow::Result<Credentials> {
        loop {
            let content =
                fs::read(file).with_context(|| format!("cannot read the bootstrap kubeconfig {}", file.display()))?;
            let changed = async {
                while fs::read(file).ok().is_none_or(|now| now == content || now.is_empty()) {
                    sleep(POLL_INTERVAL).await;
                }
            };
            tokio::select! {
                enrolled = self.enroll_with(&content, file) => return enrolled.with_context(|| format!("cannot enroll with {}", file.display())),
                () = changed => {}
            }
        }
    }

    /// `file` is where the content came from, and what its relative paths start at.
    pub async fn enroll_with(&self, content: &[u8], file: &Path) -> anyhow::Result<Credentials> {
        let kubeconfig = kubeconfig::resolve_paths(kubeconfig::parse(content)?, file);
        let cluster = current_cluster(&kubeconfig)?;
        let config = kubeconfig::config(&kubeconfig)?;
        let namespace = self.flags.namespace.clone().unwrap_or(config.default_namespace.clone());
        let user = HostUser { namespace, host: self.host.clone(), fingerprint: self.key.fingerprint() };
        let credentials = self.obtain_with(config, &cluster, &user).await.map_err(|error| match error.downcast() {
            Ok(Unauthorized) => anyhow!(
                "its token has expired or was revoked; make a new one with `byohctl token create`. If a new one fails \
                 too, run `byohctl doctor`"
            ),
            Err(other) => other,
        })?;
        write_private(&self.flags.state_dir.join(ENROLLED_WITH), sha256_hex(content).as_bytes())?;
        handover::forget(&self.flags.state_dir)?;
        tracing::info!(server = credentials.server(), "enrolled as ByoHost {}/{}", user.namespace, user.host);
        Ok(credentials)
    }

    async fn obtain_with(
        &self,
        config: kube::Config,
        cluster: &Cluster,
        user: &HostUser,
    ) -> anyhow::Result<Credentials> {
        let client = client::obeying_retry_after(client::connect(config.clone())?);
        self.obtain((&client, &config.auth_info), cluster, user).await
    }

    async fn obtain(
        &self,
        (client, requester): (&Client, &AuthInfo),
        cluster: &Cluster,
        user: &HostUser,
    ) -> anyhow::Result<Credentials> {
        let request =
            Request { client, key: &self.key, user, seconds: self.flags.certificate_seconds, delay: &self.delay };
        let text = kubeconfig::render(&json!(cluster), &kind::obtain(requester, request).await?, Some(&user.namespace));
        let credentials = Credentials::parse(text.into()).context("the new credentials are unusable")?;

        let hosts = Api::<ByoHost>::namespaced(credentials.client.clone(), &user.namespace);
        let (give_up, mut backoff) =
            (Instant::now() + ACCESS_TIMEOUT, Backoff::new(Duration::from_millis(50), POLL_INTERVAL));
        while let Err(error) = hosts.get(&user.host).await {
            let fault = format!("the new {} gives no access to the ByoHost: {}", credentials.noun(), describe(&error));
            ensure!(Instant::now() <= give_up, "{fault}; run `byohctl doctor`");
            self.delay.note(fault);
            backoff.wait().await;
        }
        let path = self.path();
        write_private(&path, &credentials.kubeconfig).with_context(|| format!("cannot write {}", path.display()))?;
        self.remember().await;
        Ok(credentials)
    }

    /// Enrolls again whenever there is cause. A failure leaves the credentials in use as they are.
    pub async fn follow_bootstrap_kubeconfig(&self, current: &watch::Sender<Arc<Credentials>>) {
        let Some(file) = self.flags.bootstrap_kubeconfig() else { return std::future::pending().await };
        let mut tried = None;
        loop {
            let digest = fs::read(file).ok().filter(|content| !content.is_empty()).map(|content| sha256_hex(&content));
            let enrolled_with = fs::read_to_string(self.flags.state_dir.join(ENROLLED_WITH)).ok();
            if digest.is_some() && digest != tried && (digest != enrolled_with || !self.path().exists()) {
                match self.enroll(file).await {
                    Ok(credentials) => drop(current.send_replace(Arc::new(credentials))),
                    Err(error) => {
                        tracing::error!("keeping the present credentials: {error:#}");
                        tried = digest;
                    }
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
