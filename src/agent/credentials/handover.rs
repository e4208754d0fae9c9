//! A handover: another management cluster's bootstrap kubeconfig, stored on disk and used once the ByoHost has moved.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use k8s_openapi::api::{
    authorization::v1::{SelfSubjectRulesReview, SelfSubjectRulesReviewSpec},
    core::v1::Secret,
};
use kube::{Api, api::PostParams};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

use super::{Credentials, Enrollment, request};
use crate::{
    agent::{
        channels::{HeartbeatResult, WatchedHost},
        host::disk,
    },
    api::{
        Object,
        host::HeldHandover,
        identity::HostUser,
        moving::{HANDOVER_KEY, HANDOVER_PREFIX},
        names,
        text::printable,
    },
    client::{
        self, Backoff, Diagnose, describe,
        kubeconfig::{self, current_cluster},
    },
};

/// A cluster that does not answer for this long may be gone for good, as the first one of a pivot is.
const SILENCE: Duration = Duration::from_secs(60);
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(120));
/// New RoleBindings and tokens take a moment to work, so this many denials are retried.
const EARLY_REFUSALS: u32 = 4;

#[derive(Clone, Serialize, Deserialize)]
struct Handover {
    /// The name of the handover's Secret.
    name: String,
    kubeconfig: String,
}

impl Handover {
    fn of(secret: Secret) -> Option<Self> {
        let kubeconfig = String::from_utf8(secret.data?.remove(HANDOVER_KEY)?.0).ok()?;
        Some(Self { name: secret.metadata.name?, kubeconfig })
    }

    fn config(&self) -> anyhow::Result<kube::Config> {
        kubeconfig::untrusted_config(self.kubeconfig.as_bytes()).context("its kubeconfig is unusable")
    }
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("handover.json")
}

fn stored(state_dir: &Path) -> Option<Handover> {
    disk::read_record(&path(state_dir)).inspect_err(|error| tracing::warn!("ignoring a handover: {error}")).ok()?
}

pub fn forget(state_dir: &Path) -> io::Result<()> {
    disk::remove_file(&path(state_dir))
}

/// The address that the stored handover leads to.
pub fn target(state_dir: &Path) -> Option<String> {
    current_cluster(&kubeconfig::parse(stored(state_dir)?.kubeconfig.as_bytes()).ok()?).ok()?.server
}

/// The handovers of the management cluster that the agent is enrolled in.
pub struct Handovers<'a> {
    pub enrollment: &'a Enrollment,
    pub credentials: &'a Credentials,
    /// For `status.agent.handover`.
    pub held: &'a watch::Sender<Option<HeldHandover>>,
}

impl Handovers<'_> {
    /// Returns credentials for the target, once the ByoHost has left for it.
    pub async fn follow(
        &self,
        watched: watch::Receiver<Option<WatchedHost>>,
        heartbeat: watch::Receiver<HeartbeatResult>,
    ) -> Credentials {
        tokio::select! {
            credentials = self.leave_when_gone(heartbeat) => credentials,
            never = self.keep_what_is_offered(watched) => match never {},
        }
    }

    fn state_dir(&self) -> &Path {
        &self.enrollment.flags.state_dir
    }

    async fn keep_what_is_offered(
        &self,
        mut watched: watch::Receiver<Option<WatchedHost>>,
    ) -> std::convert::Infallible {
        // A move's last write drops all annotations, and is no cancellation.
        let offer = |watched: &Option<WatchedHost>| {
            let host: &Arc<_> = watched.as_ref().map(|it| &it.host).filter(|host| !host.is_moving_out())?;
            Some(host.annotation(names::HANDOVER).map(str::to_owned))
        };
        let mut known = None;
        loop {
            let keep = async {
                if let Some(name) = known.clone() {
                    self.keep(name).await;
                }
                std::future::pending::<()>().await;
            };
            let changed = async {
                match watched.wait_for(|now| offer(now).is_some() && offer(now) != known).await.map(|it| offer(&it)) {
                    Ok(offer) => offer,
                    Err(_) => std::future::pending().await,
                }
            };
            known = tokio::select! {
                () = keep => continue,
                offer = changed => offer,
            };
        }
    }

    /// Makes the stored handover the one of this name, and reports whether it would work.
    async fn keep(&self, name: Option<String>) {
        let mut way = stored(self.state_dir()).filter(|way| Some(&way.name) == name.as_ref());
        if way.is_none() {
            self.held.send_replace(None);
            if let Err(error) = forget(self.state_dir()) {
                tracing::warn!("cannot drop an old handover: {error}");
            }
        }
        let Some(name) = name else { return };
        let mut backoff = RETRY;
        for attempt in 1.. {
            let outcome = match self.fetch_and_store(&name, &mut way).await {
                // The annotation has come along with the ByoHost from the cluster that made the handover.
                Ok(None) if attempt > EARLY_REFUSALS => return,
                Ok(None) => Err(anyhow::anyhow!("it cannot be read")),
                Ok(Some(way)) => probe(way).await,
                Err(error) => Err(error),
            };
            let failure = outcome.as_ref().err().map(|error| printable(&format!("{error:#}"))).unwrap_or_default();
            if outcome.is_ok() || attempt > EARLY_REFUSALS {
                self.held.send_replace(Some(HeldHandover { name: name.clone(), failure }));
            }
            if outcome.is_ok() {
                return tracing::info!(target = target(self.state_dir()), "holding {name} until the ByoHost leaves");
            }
            backoff.wait().await;
        }
    }

    async fn fetch_and_store<'w>(
        &self,
        name: &str,
        way: &'w mut Option<Handover>,
    ) -> anyhow::Result<Option<&'w Handover>> {
        if way.is_none()
            && let Some(fetched) = self.secret(name).await?.and_then(Handover::of)
        {
            disk::write_record(&path(self.state_dir()), &fetched).context("cannot store it")?;
            *way = Some(fetched);
        }
        Ok(way.as_ref())
    }

    async fn secret(&self, name: &str) -> anyhow::Result<Option<Secret>> {
        if !name.starts_with(HANDOVER_PREFIX) || !names::is_object_name(name) {
            return Ok(None);
        }
        match Api::namespaced(self.credentials.client.clone(), &self.credentials.user.namespace).get(name).await {
            Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(None),
            answer => answer.map(Some).map_err(|error| anyhow::anyhow!("cannot read it: {}", describe(&error))),
        }
    }

    /// The newest handover that names this host. With the ByoHost gone, only the host's rights still tell of it.
    async fn discover(&self) -> anyhow::Result<Option<Handover>> {
        let spec = SelfSubjectRulesReviewSpec { namespace: Some(self.credentials.user.namespace.clone()) };
        let review = SelfSubjectRulesReview { spec, ..SelfSubjectRulesReview::default() };
        let review = Api::all(self.credentials.client.clone()).create(&PostParams::default(), &review).await;
        let review = review.map_err(|error| anyhow::anyhow!("cannot look for a handover: {}", describe(&error)))?;
        let rules = review.status.into_iter().flat_map(|status| status.resource_rules);
        let mut offered = Vec::new();
        for name in rules.flat_map(|rule| rule.resource_names.unwrap_or_default()) {
            offered.extend(self.secret(&name).await?);
        }
        let newest =
            offered.into_iter().max_by_key(|it| (it.metadata.creation_timestamp.clone(), it.name().to_owned()));
        Ok(newest.and_then(Handover::of))
    }

    async fn leave_when_gone(&self, mut heartbeat: watch::Receiver<HeartbeatResult>) -> Credentials {
        loop {
            let now = *heartbeat.borrow_and_update();
            tokio::select! {
                Some(credentials) = self.leave(now) => return credentials,
                Ok(()) = heartbeat.changed() => {}
                else => std::future::pending().await,
            }
        }
    }

    /// The target admits only a host whose ByoHost has arrived there, so one that was merely deleted stays put.
    async fn leave(&self, heartbeat: HeartbeatResult) -> Option<Credentials> {
        match heartbeat {
            HeartbeatResult::Accepted => return None,
            HeartbeatResult::Failed => sleep(SILENCE).await,
            HeartbeatResult::Refused => {}
        }
        let (mut backoff, mut last_fault) = (RETRY, String::new());
        loop {
            let found = if heartbeat == HeartbeatResult::Refused { self.discover().await } else { Ok(None) };
            let fault = match (found.as_ref().ok().cloned().flatten().or_else(|| stored(self.state_dir())), found) {
                (None, Ok(_)) => return None,
                (None, Err(error)) => error,
                (Some(way), _) => match self.take(&way).await {
                    Ok(credentials) => return Some(credentials),
                    Err(error) if error.is::<request::Unauthorized>() => {
                        tracing::error!("{} has ended; give the agent a new bootstrap kubeconfig", way.name);
                        return forget(self.state_dir()).ok().and(None);
                    }
                    Err(error) => error.context(format!("cannot follow {} yet", way.name)),
                },
            };
            // Each attempt has a request with another name, which must not count as a new message.
            if std::mem::replace(&mut last_fault, fault.to_string()) != last_fault {
                tracing::warn!("{fault:#}");
            }
            backoff.wait().await;
        }
    }

    async fn take(&self, way: &Handover) -> anyhow::Result<Credentials> {
        let cluster = current_cluster(&kubeconfig::parse(way.kubeconfig.as_bytes())?)?;
        let user: &HostUser = &self.credentials.user;
        let credentials = self.enrollment.obtain_with(way.config()?, &cluster, user).await?;
        tracing::info!(
            server = credentials.server(),
            "followed ByoHost {}/{} to its new cluster",
            user.namespace,
            user.host
        );
        if let Err(error) = forget(self.state_dir()) {
            tracing::warn!("cannot drop the used handover: {error}");
        }
        Ok(credentials)
    }
}

/// Finds out now, while the old cluster can still be told, whether the target would answer.
async fn probe(way: &Handover) -> anyhow::Result<()> {
    let config = way.config()?;
    let server = config.cluster_url.clone();
    let answer = request::may_ask(&client::connect(config)?).await;
    answer.map_err(|error| anyhow::anyhow!("cannot reach {server}: {}", describe(&error)))
}
