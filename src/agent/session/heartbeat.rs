//! Renewing the host's Lease.
//!
//! Each renewal has the last one's resourceVersion as a precondition. A conflict shows that the management cluster was
//! restored from a backup, or that another host renews the same Lease.
//!
//! During an outage it is the one request that an agent keeps trying, at random times. So a returning API server meets
//! the agents spread over one heartbeat period, each with a renewal, a list and a watch.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use rustls::CertificateError;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::Shared;
use crate::{
    agent::{channels::HeartbeatResult, credentials::Credentials, metrics},
    api::names,
    client::{Diagnose, describe},
};

/// How long a heartbeat waits for the status. A hung disk can keep that from being written at all.
const TIME_TO_REPORT: Duration = Duration::from_secs(5);

/// When to try again.
struct Pace {
    period: Duration,
    /// Of the heartbeat or the watch, since both last worked for a whole period.
    failures: u32,
}

impl Default for Pace {
    fn default() -> Self {
        Self { period: Duration::from_secs(30), failures: 0 }
    }
}

impl Pace {
    /// Any time within 1, 4, 16 seconds, and then within the period. `chance` is from 0 to 1.
    fn after_failure(&mut self, chance: f64) -> Duration {
        let longest = Duration::from_secs(4u64.saturating_pow(self.failures)).min(self.period);
        self.failures = self.failures.saturating_add(1);
        longest.mul_f64(chance)
    }

    /// In the second half of the period, by when an API server that was starting is ready.
    fn after_start(&self, chance: f64) -> Duration {
        self.period.mul_f64(0.5 + chance / 2.0)
    }
}

/// A starting API server refuses everyone until it has loaded its RBAC objects, ServiceAccounts and webhooks.
fn may_be_starting(code: Option<u16>) -> bool {
    matches!(code, Some(401 | 403 | 500..))
}

pub(super) async fn send(shared: Arc<Shared>) {
    let Credentials { client, user, .. } = &*shared.credentials;
    let (leases, name) = (Api::<Lease>::namespaced(client.clone(), &user.namespace), names::access_name(&user.host));
    let (mut pace, mut last_fault, mut version) = (Pace::default(), None, None::<String>);
    let (mut watch_is_down, mut connection_is_suspect) = (shared.watch_is_down.subscribe(), false);
    // Only the first refusal after an accepted heartbeat can be put down to a starting API server.
    let mut was_refused = true;
    wait_for_report(&shared, 1).await;
    loop {
        let mut patch = json!({"spec": {"holderIdentity": user.host, "renewTime": MicroTime(Timestamp::now())}});
        if let Some(version) = &version {
            patch["metadata"] = json!({"resourceVersion": version});
        }
        match leases.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Ok(lease) => {
                (version, was_refused) = (lease.metadata.resource_version, false);
                shared.set_heartbeat(HeartbeatResult::Accepted);
                metrics::heartbeat(HeartbeatResult::Accepted);
                shared.renewed.notify_one();
                if last_fault.take().is_some() {
                    tracing::info!("the management cluster answers again");
                }
                if std::mem::take(&mut connection_is_suspect) || *watch_is_down.borrow() {
                    shared.list_again();
                }
                let seconds = lease.spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or(90).max(1);
                let offline_after = Duration::from_secs(seconds.unsigned_abs().into());
                shared.duplicates.lock().set_offline_after(offline_after);
                pace.period = offline_after / 3;
                let next = Instant::now() + pace.period.div_f64(1.0 + fastrand::f64() / 6.0);
                if timeout_at(next, watch_is_down.wait_for(|is_down| *is_down)).await.is_ok() {
                    sleep_until(next.min(Instant::now() + pace.after_failure(fastrand::f64()))).await;
                } else {
                    pace.failures = 0;
                }
            }
            Err(error) if error.is_conflict() && version.take().is_some() => {
                shared.duplicates.lock().lease_was_overwritten(Instant::now());
                let lists = shared.watched.borrow().as_ref().map_or(0, |watched| watched.lists);
                connection_is_suspect = false;
                shared.list_again();
                wait_for_report(&shared, lists + 1).await;
            }
            Err(error)
                if (connection_is_suspect || *watch_is_down.borrow())
                    && may_be_starting(error.code())
                    && !std::mem::replace(&mut was_refused, true) =>
            {
                shared.set_heartbeat(HeartbeatResult::Failed);
                metrics::heartbeat(HeartbeatResult::Failed);
                tracing::info!("no heartbeat, and the API server may be starting: {}", describe(&error));
                sleep(pace.after_start(fastrand::f64())).await;
            }
            Err(error) => {
                was_refused |= may_be_starting(error.code());
                let heartbeat =
                    if error.code() == Some(403) { HeartbeatResult::Refused } else { HeartbeatResult::Failed };
                shared.set_heartbeat(heartbeat);
                metrics::heartbeat(heartbeat);
                if error.code() == Some(401) {
                    shared.credentials.rejected.notify_one();
                }
                let fault = explain(&error, &shared.credentials);
                if last_fault.replace(fault.clone()) != Some(fault.clone()) {
                    tracing::warn!("no heartbeat: {fault}");
                }
                match error.code() {
                    // The server is busy, or still starting.
                    Some(429 | 500..) => {}
                    // The ByoHost may say why the Lease is refused.
                    Some(_) if *watch_is_down.borrow() => shared.list_again(),
                    Some(_) => {}
                    // A watch that was cut off may not find out for minutes.
                    None => connection_is_suspect = true,
                }
                sleep(pace.after_failure(fastrand::f64())).await;
            }
        }
    }
}

/// A heartbeat makes the host claimable, so an outdated status is corrected first.
async fn wait_for_report(shared: &Shared, lists: u64) {
    let mut reported = shared.reported.subscribe();
    let _ = timeout(TIME_TO_REPORT, reported.wait_for(|reported| *reported >= lists)).await;
}

/// Why a heartbeat failed, and what to do where a person must act.
fn explain(error: &kube::Error, credentials: &Credentials) -> String {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    const RENEW: &str = "give the agent a new bootstrap kubeconfig from `byohctl token create`";
    match (error.code(), error.certificate_fault()) {
        (Some(403), _) => format!(
            "this host's ByoHost was deleted or moved, or has another key now. The host is left as it is; unless it \
             was handed over, {RENEW}"
        ),
        (Some(401), _) => format!(
            "the management cluster does not accept {}. If it has expired, its ByoHost was deleted, or the cluster's \
             authority was rotated, {RENEW}",
            credentials.description()
        ),
        (_, Some(Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. })) => {
            "the API server's certificate is not valid at this host's time; check this host's clock".into()
        }
        (_, Some(fault)) => {
            format!("the API server's certificate is not trusted ({fault}). If its authority was rotated, {RENEW}")
        }
        _ => describe(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_spread_out_over_one_period() {
        let mut pace = Pace::default();
        let latest: Vec<_> = (0..100).map(|_| pace.after_failure(1.0).as_secs()).collect();
        assert_eq!(latest[..3], [1, 4, 16]);
        assert!(latest[3..].iter().all(|seconds| *seconds == 30));
        assert_eq!(pace.after_failure(0.1), Duration::from_secs(3));
        assert_eq!([0.0, 1.0].map(|chance| pace.after_start(chance).as_secs()), [15, 30]);
    }
}
