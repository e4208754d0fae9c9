//! Renewing the host's Lease.
//!
//! A heartbeat makes the host claimable, and the management cluster may have been restored from a backup. So after any
//! break in the watch, the agent lists its ByoHost and corrects its status before it renews the Lease.
//!
//! Each renewal has the last one's resourceVersion as a precondition. A conflict shows a restore that the watch has
//! missed, or that another host renews the same Lease.
//!
//! During an outage an agent tries once or twice in each heartbeat period. So a returning API server meets the agents
//! spread over one period, each with a list, a watch and a renewal.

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
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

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
    was_refused: bool,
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

    /// A starting API server refuses everyone until it has loaded its RBAC objects and ServiceAccounts. That explains
    /// one refusal at most, and only if the agent had been accepted and then `was_cut_off`.
    fn blames_a_starting_server(&mut self, code: Option<u16>, was_cut_off: bool) -> bool {
        let is_first_refusal = matches!(code, Some(401 | 403)) && !std::mem::replace(&mut self.was_refused, true);
        is_first_refusal && was_cut_off && self.period.is_some()
    }
}

pub(super) async fn send(shared: Arc<Shared>) {
    let (mut pace, mut last_fault, mut version) = (Pace::default(), None, None::<String>);
    loop {
        let lists_first = shared.must_list.load(Ordering::SeqCst);
        let error = match renew(&shared, lists_first, version.as_deref()).await {
            Ok(lease) => {
                version = lease.metadata.resource_version;
                record(&shared, HeartbeatResult::Accepted);
                shared.renewed.notify_one();
                if last_fault.take().is_some() {
                    tracing::info!("the management cluster answers again");
                }
                let seconds = lease.spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or(90).max(1);
                let offline_after = Duration::from_secs(seconds.unsigned_abs().into());
                shared.duplicates.lock().set_offline_after(offline_after);
                let period = offline_after / 3;
                pace = Pace { period: Some(period), ..Pace::default() };
                sleep(period.div_f64(1.0 + fastrand::f64() / 6.0)).await;
                continue;
            }
            Err(error) => error,
        };
        let code = error.code();
        if error.is_conflict() && version.take().is_some() {
            shared.duplicates.lock().lease_was_overwritten(Instant::now());
            // The next attempt lists first, unless this one has just done so.
            shared.must_list.fetch_or(!lists_first, Ordering::SeqCst);
        } else if pace.blames_a_starting_server(code, lists_first) {
            record(&shared, HeartbeatResult::Failed);
            tracing::info!("no heartbeat, and the API server may be starting: {}", describe(&error));
            sleep(pace.in_outage(fastrand::f64())).await;
        } else {
            record(&shared, if code == Some(403) { HeartbeatResult::Refused } else { HeartbeatResult::Failed });
            if code == Some(401) {
                shared.credentials.rejected.notify_one();
            }
            let fault = explain(&error, &shared.credentials);
            if last_fault.replace(fault.clone()) != Some(fault.clone()) {
                tracing::warn!("no heartbeat: {fault}");
            }
            // A watch that was cut off may not find out for minutes.
            shared.must_list.fetch_or(code.is_none(), Ordering::SeqCst);
            sleep(pace.after_failure(code, fastrand::f64())).await;
        }
    }
}

/// A list that fails is a heartbeat that fails.
async fn renew(shared: &Shared, lists_first: bool, version: Option<&str>) -> kube::Result<Lease> {
    if lists_first {
        let (request, answer) = oneshot::channel();
        let _ = shared.list_requests.send(request);
        let lists = answer.await.map_err(|watch_has_ended| kube::Error::Service(watch_has_ended.into()))??;
        let mut reported = shared.reported.subscribe();
        let _ = timeout(TIME_TO_REPORT, reported.wait_for(|reported| *reported >= lists)).await;
    }
    let Credentials { client, user, .. } = &*shared.credentials;
    let mut patch = json!({"spec": {"holderIdentity": user.host, "renewTime": MicroTime(Timestamp::now())}});
    if let Some(version) = version {
        patch["metadata"] = json!({"resourceVersion": version});
    }
    let leases = Api::<Lease>::namespaced(client.clone(), &user.namespace);
    leases.patch(&names::access_name(&user.host), &PatchParams::default(), &Patch::Merge(patch)).await
}

fn record(shared: &Shared, result: HeartbeatResult) {
    shared.set_heartbeat(result);
    metrics::heartbeat(result);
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
            let mut paces = [0.0, 1.0].map(|chance| (Pace { period, ..Pace::default() }, chance));
            let mut range = || -> (u64, u64) {
                paces.each_mut().map(|(pace, chance)| pace.after_failure(code, *chance).as_secs()).into()
            };
            assert_eq!([(); 5].map(|()| range()), expected, "{what}");
        }
        let mut pace = Pace { failures: u32::MAX, ..Pace::default() };
        assert_eq!(pace.after_failure(None, 1.0), DEFAULT_PERIOD);
        assert_eq!(pace.after_failure(None, 0.1), Duration::from_secs(3));
    }

    #[test]
    fn a_starting_api_server_explains_the_first_refusal_of_an_outage() {
        let known = Some(DEFAULT_PERIOD);
        for (what, period, was_cut_off, codes, expected) in [
            ("a restart", known, true, [None, Some(403), Some(403)], [false, true, false]),
            ("behind a load balancer", known, true, [Some(503), Some(503), Some(401)], [false, false, true]),
            ("the watch never broke", known, false, [Some(403); 3], [false; 3]),
            ("a new agent", None, true, [None, Some(403), Some(403)], [false; 3]),
        ] {
            let mut pace = Pace { period, ..Pace::default() };
            assert_eq!(codes.map(|code| pace.blames_a_starting_server(code, was_cut_off)), expected, "{what}");
        }
    }
}
