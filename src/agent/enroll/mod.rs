//! `byoh-hostagent enroll`: from a token to a running service that the manager knows.
//!
//! Each step looks before it acts, so a second run changes nothing. The configuration and the service are touched only
//! once the host has credentials that work.

mod arrival;
mod configuration;
mod environment_file;
mod service;
mod token;

use std::{collections::BTreeMap, env, io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use kube::Api;
use tokio::time::{Instant, timeout_at};

use self::{configuration::Configuration, service::Service, token::Token};
use super::{
    credentials::{Credentials, Enrollment, HOW_TO_ENROLL, handover, takeover},
    environment,
    flags::Flags,
    journal::Journal,
    legacy,
};
use crate::{
    api::{
        Object,
        condition::{self, Conditions},
        host::ByoHost,
        text::printable,
    },
    client::{Backoff, Diagnose, describe},
};

const LOOK_AGAIN: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// When to stop waiting.
#[derive(Clone, Copy)]
struct Deadline {
    at: Instant,
    timeout: Duration,
}

impl Deadline {
    fn missed(self, cause: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("gave up after {} (--timeout): {cause}", humantime::format_duration(self.timeout))
    }

    /// Repeats `look` until it succeeds. If it never does, the error has the last cause that it gave.
    async fn wait_for<T>(self, mut look: impl AsyncFnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let (mut backoff, mut cause) = (LOOK_AGAIN, anyhow!("the management cluster does not answer"));
        let looking = async {
            loop {
                match look().await {
                    Ok(value) => return value,
                    Err(error) => cause = error,
                }
                backoff.wait().await;
            }
        };
        let outcome = timeout_at(self.at, looking).await;
        outcome.map_err(|_| self.missed(format!("{cause:#}")))
    }
}

pub async fn run(given: &Flags, timeout: Duration, force: bool) -> anyhow::Result<()> {
    let mut configuration = Configuration::read()?;
    take_on_the_services_environment(configuration.other_variables())?;
    configuration.merge(given)?;
    let flags = Arc::new(configuration.flags()?);
    legacy::refuse_beside_go_agent(&flags.state_dir)?;
    let service = Service::inspect().await?;
    let token = given.bootstrap_kubeconfig().map(|file| Token::read(file)).transpose()?;

    let deadline = Deadline { at: Instant::now() + timeout, timeout };
    let (credentials, enrolled) = get_credentials(&flags, token, force, deadline).await?;
    if enrolled {
        // The service would go back to where that file leads.
        configuration.forget_bootstrap_kubeconfig();
    }
    let configured = configuration.save()?;
    let enabled = service.enable().await?;
    let must_start = enrolled || !service::runs_with(&configuration.variables(), &flags.state_dir).await?;
    let started = must_start.then(Timestamp::now);
    if must_start {
        service::restart().await?;
    }

    let host = arrival::wait(&credentials, &flags, started, deadline).await?;
    let ready = host.condition(condition::READY);
    if let Some(ready) = ready.filter(|ready| !ready.is_true()) {
        tracing::warn!("the host is not Ready ({}): {}", printable(&ready.reason), printable(&ready.message));
    }
    let outcome = if configured || enabled || must_start { "changed" } else { "unchanged" };
    let line = format!("{outcome}: ByoHost {}/{} is {}\n", host.ns(), host.name(), host.phase_name());
    // A closed pipe is not an error.
    let _ = std::io::stdout().write_all(printable(&line).as_bytes());
    Ok(())
}

/// Starts this binary over if the service would have another proxy, or another home: sudo may keep its caller's.
fn take_on_the_services_environment(configured: BTreeMap<String, String>) -> anyhow::Result<()> {
    let mut wanted = BTreeMap::from([("HOME".to_owned(), "/root".into())]);
    wanted.extend(configured.into_iter().map(|(name, value)| (name, value.into())));
    environment::take_on(wanted)
}

/// The directories that the service's configuration puts on its PATH, if it sets one.
pub fn configured_path() -> Vec<PathBuf> {
    let path = Configuration::read().ok().and_then(|configuration| configuration.variables().remove("PATH"));
    path.iter().flat_map(env::split_paths).collect()
}

/// Returns credentials that work, and whether they are new.
async fn get_credentials(
    flags: &Arc<Flags>,
    token: Option<Token>,
    force: bool,
    deadline: Deadline,
) -> anyhow::Result<(Credentials, bool)> {
    let has_claim = Journal::may_have_claim(&flags.state_dir);
    let (enrollment, stored) = Enrollment::open(flags.clone(), has_claim).await?;
    let cause = match stored {
        _ if force => "--force was given".into(),
        Ok(stored) if is_accepted(&stored, deadline).await? => {
            token.inspect(|token| token.warn_if_for_elsewhere(&stored));
            return Ok((stored, false));
        }
        Ok(stored) => {
            if let Some(target) = handover::target(&flags.state_dir) {
                bail!("this host is being handed over to {target}; run this again once it is there, or give --force");
            }
            format!("{} no longer knows this host", stored.server())
        }
        Err(_) if takeover::is_due(&flags.state_dir) => match timeout_at(deadline.at, enrollment.take_over()).await {
            Ok(Ok(Some(credentials))) => return Ok((credentials, true)),
            Ok(Ok(None)) => "this host is not enrolled".into(),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => return Err(deadline.missed(enrollment.delay.cause())),
        },
        Err(unusable) => {
            ensure!(
                !has_claim || !matches!(Credentials::stored(&flags.state_dir), Ok(Some(_))),
                "{unusable}, and a machine holds this host there; release it first with `byohctl host drain`, or \
                 leave --namespace and --hostname as they were"
            );
            unusable
        }
    };
    let token = token.with_context(|| format!("{cause}; {HOW_TO_ENROLL}"))?;
    tracing::info!("enrolling, since {cause}");
    let enrolled = timeout_at(deadline.at, enrollment.enroll_with(&token.content, &token.file)).await;
    let credentials = enrolled.unwrap_or_else(|_| Err(deadline.missed(enrollment.delay.cause())));
    Ok((credentials.with_context(|| format!("cannot enroll with {token}"))?, true))
}

/// Only a denial counts, not a timeout: a cluster that is down must not lose its hosts to another cluster's token.
async fn is_accepted(stored: &Credentials, deadline: Deadline) -> anyhow::Result<bool> {
    let hosts = Api::<ByoHost>::namespaced(stored.client.clone(), &stored.user.namespace);
    let answer = deadline.wait_for(async || match hosts.get(&stored.user.host).await {
        Ok(_) => Ok(true),
        Err(error) if matches!(error.code(), Some(401 | 403 | 404)) => Ok(false),
        Err(error) => Err(anyhow!(describe(&error))),
    });
    answer.await.map_err(|error| {
        anyhow!(
            "this host is enrolled with {}, but {error}. If that cluster was replaced, give --force",
            stored.server()
        )
    })
}
