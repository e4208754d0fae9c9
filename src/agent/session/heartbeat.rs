//! Renewing the host's Lease.
//!
//! Each renewal has the last one's resourceVersion as a precondition. A conflict shows that the management cluster was
//! restored from a backup, or that another host renews the same Lease.
//!
//! During an outage it is the one request that an agent keeps trying, and hardly more often than before. So a returning
//! API server meets the agents spread over one heartbeat period, each with a renewal, a list and a watch.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use rustls::CertificateError;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use crate::{
    agent::{channels::HeartbeatResult, credentials::Credentials, metrics},
    api::names,
    client::{Diagnose, describe},
};

/// How long a heartbeat waits for the status. A hung disk can keep that from being written at all.
const TIME_TO_REPORT: Duration = Duration::from_secs(5);
/// Holds until the Lease has told its duration.
const DEFAULT_PERIOD: Duration = Duration::from_secs(30);

/// When to try again.
#[derive(Default)]
struct Pace {
    /// Known from the first heartbeat that is accepted.
    period: Option<Duration>,
    failures: u32,
}

impl Pace {
    /// In the second half of the period. All agents meet an outage together, so any haste would bring them back at once.
    /// `chance` is from 0 to 1.
    fn in_outage(&self, chance: f64) -> Duration {
        self.period.unwrap_or(DEFAULT_PERIOD).mul_f64(0.5 + chance / 2.0)
    }

    /// Unless it is an outage: any time within 1, 4, 16 seconds, and then within the period. `code` is the HTTP status,
    /// or `None` if no answer came.
    fn after_failure(&mut self, code: Option<u16>, chance: f64) -> Duration {
        if self.period.is_some() && matches!(code, None | Some(429 | 500..)) {
            return self.in_outage(chance);
        }
        let longest =
            Duration::from_secs(4u64.saturating_pow(self.failures)).min(self.period.unwrap_or(DEFAULT_PERIOD));
        self.failures = self.failures.saturating_add(1);
        longest.mul_f64(chance)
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
    let watch_is_down = || shared.watch_is_down.load(Ordering::SeqCst);
    let mut connection_is_suspect = false;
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
                if std::mem::take(&mut connection_is_suspect) || watch_is_down() {
                    shared.list_again();
                }
                let seconds = lease.spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or(90).max(1);
                let offline_after = Duration::from_secs(seconds.unsigned_abs().into());
                shared.duplicates.lock().set_offline_after(offline_after);
                let period = offline_after / 3;
                pace = Pace { period: Some(period), failures: 0 };
                sleep(period.div_f64(1.0 + fastrand::f64() / 6.0)).await;
            }
            Err(error) if error.is_conflict() && version.take().is_some() => {
                shared.duplicates.lock().lease_was_overwritten(Instant::now());
                let lists = shared.watched.borrow().as_ref().map_or(0, |watched| watched.lists);
                connection_is_suspect = false;
                shared.list_again();
                wait_for_report(&shared, lists + 1).await;
            }
            Err(error)
                if (connection_is_suspect || watch_is_down()) && may_be_starting(error.code()) && !was_refused =>
            {
                was_refused = true;
                shared.set_heartbeat(HeartbeatResult::Failed);
                metrics::heartbeat(HeartbeatResult::Failed);
                tracing::info!("no heartbeat, and the API server may be starting: {}", describe(&error));
                sleep(pace.in_outage(fastrand::f64())).await;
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
                    Some(_) if watch_is_down() => shared.list_again(),
                    Some(_) => {}
                    // A watch that was cut off may not find out for minutes.
                    None => connection_is_suspect = true,
                }
                sleep(pace.after_failure(error.code(), fastrand::f64())).await;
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
    fn only_a_fault_that_other_agents_do_not_share_is_retried_soon() {
        let (soon, outage) = ([(0, 1), (0, 4), (0, 16), (0, 30), (0, 30)], [(15, 30); 5]);
        let known = Some(DEFAULT_PERIOD);
        for (what, period, code, expected) in [
            ("a new agent has no network yet", None, None, soon),
            ("the Lease is refused", known, Some(403), soon),
            ("the API server is away", known, None, outage),
            ("it is busy", known, Some(429), outage),
            ("its load balancer has no backend", known, Some(503), outage),
        ] {
            let mut paces = [0.0, 1.0].map(|chance| (Pace { period, failures: 0 }, chance));
            let mut range = || -> (u64, u64) {
                paces.each_mut().map(|(pace, chance)| pace.after_failure(code, *chance).as_secs()).into()
            };
            assert_eq!([(); 5].map(|()| range()), expected, "{what}");
        }
        let mut pace = Pace { period: None, failures: u32::MAX };
        assert_eq!(pace.after_failure(None, 1.0), DEFAULT_PERIOD);
        assert_eq!(pace.after_failure(None, 0.1), Duration::from_secs(3));
    }
}
