//! Renewing the credentials in good time.

use std::{fs, sync::Arc, time::Duration};

use anyhow::anyhow;
use jiff::Timestamp;
use kube::Api;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{Credentials, Enrollment, HOW_TO_ENROLL, PREVIOUS, Unauthorized, handover};
use crate::{agent::host::disk::write_private, api::host::ByoHost, client::Backoff};

const RETRY: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(3600));

impl Enrollment {
    /// Returns only when the credentials are due, are no longer accepted, and there is no way to new ones.
    pub async fn renew(&self, current: &watch::Sender<Arc<Credentials>>) -> anyhow::Error {
        let (mut changes, mut backoff) = (current.subscribe(), RETRY);
        let mut not_before = Instant::now();
        loop {
            let credentials = changes.borrow_and_update().clone();
            let renewal = async {
                sleep_until(not_before).await;
                // The clock may be set, or the host suspended, while we wait.
                while let Ok(left) = Duration::try_from(credentials.renew_at.duration_since(Timestamp::now())) {
                    sleep(left.min(Duration::from_secs(3600))).await;
                }
                let Credentials { client, auth, cluster, user, .. } = &*credentials;
                self.obtain((client, auth), cluster, user).await
            };
            let renewed = tokio::select! {
                renewed = renewal => renewed,
                () = credentials.rejected.notified() => {
                    self.fall_back(current).await;
                    continue;
                }
                _ = changes.changed() => {
                    not_before = Instant::now();
                    continue;
                }
            };
            let (noun, lapsed) = (credentials.noun(), format!("{} is no longer accepted", credentials.description()));
            match (renewed, self.flags.bootstrap_kubeconfig()) {
                (Ok(renewed), _) => {
                    tracing::info!(expires = renewed.expires.map(|it| it.to_string()), "renewed this host's {noun}");
                    self.keep_as_previous(&credentials);
                    backoff.reset();
                    not_before =
                        Instant::now() + pause_after_renewal(renewed.renew_at, renewed.lifetime, Timestamp::now());
                    current.send_replace(Arc::new(renewed));
                }
                (Err(error), _) if error.is::<Unauthorized>() && self.fall_back(current).await => {}
                (Err(error), _) if handover::target(&self.flags.state_dir).is_some() => {
                    tracing::warn!("cannot renew this host's {noun}, and may follow its handover: {error:#}");
                }
                (Err(error), Some(file)) if error.is::<Unauthorized>() => match self.enroll(file).await {
                    Ok(enrolled) => drop(current.send_replace(Arc::new(enrolled))),
                    Err(error) => return error.context(lapsed),
                },
                (Err(error), None) if error.is::<Unauthorized>() => return anyhow!("{lapsed}; {HOW_TO_ENROLL}"),
                (Err(error), _) => tracing::warn!("cannot renew this host's {noun}: {error:#}"),
            }
            backoff.wait().await;
        }
    }

    /// A management cluster that is restored from a backup knows only the tokens that it had then.
    fn keep_as_previous(&self, old: &Credentials) {
        if old.token_secret.is_some()
            && let Err(error) = write_private(&self.flags.state_dir.join(PREVIOUS), &old.kubeconfig)
        {
            tracing::warn!(%error, "cannot keep this host's previous token");
        }
    }

    /// Goes back to the previous token if the server accepts that.
    async fn fall_back(&self, current: &watch::Sender<Arc<Credentials>>) -> bool {
        let stored = fs::read(self.flags.state_dir.join(PREVIOUS)).ok();
        let previous = stored.and_then(|kubeconfig| Credentials::parse(kubeconfig).ok());
        let is_an_alternative = |previous: &Credentials| {
            let now = current.borrow();
            previous.user == now.user && previous.server() == now.server() && previous.token_secret != now.token_secret
        };
        let Some(previous) = previous.filter(is_an_alternative) else { return false };
        let hosts = Api::<ByoHost>::namespaced(previous.client.clone(), &previous.user.namespace);
        let is_accepted = hosts.get_metadata(&previous.user.host).await.is_ok();
        if is_accepted {
            tracing::warn!("the management cluster knows only this host's previous token, as after a restore");
            if let Err(error) = write_private(&self.path(), &previous.kubeconfig) {
                tracing::warn!(%error, "cannot store it");
            }
            current.send_replace(Arc::new(previous));
        }
        is_accepted
    }
}

/// By a clock that is far ahead, each new certificate is due at once. Its age is then counted from its arrival.
fn pause_after_renewal(renew_at: Timestamp, lifetime: Duration, now: Timestamp) -> Duration {
    let left = Duration::try_from(renew_at.duration_since(now)).unwrap_or_default();
    if left < lifetime / 4 { lifetime / 2 } else { Duration::ZERO }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_is_far_ahead_does_not_renew_again_and_again() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let pause = |now| pause_after_renewal(at(700), Duration::from_secs(1000), at(now)).as_secs();
        assert_eq!([0, 400, 500, 5000].map(pause), [0, 0, 500, 500]);
    }
}
