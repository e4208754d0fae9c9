//! The agent's whole traffic under one set of credentials: a watch on its ByoHost, its status, and its Lease.

use std::{net::IpAddr, sync::Arc, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api,
    api::{Patch, PatchParams},
    runtime::watcher::{self, Event},
};
use rustls::CertificateError;
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{
    channels::{HeartbeatResult, WatchedHost, WorkerStatus},
    credentials::Credentials,
    flags::Flags,
    host::{Facts, NodeNetwork},
    metrics,
    preflight::PreflightCollector,
};
use crate::{
    api::{
        VERSION,
        host::{AgentState, ByoHost, HeldHandover, HostInfo, Interface, Report},
        names,
        preflight::PreflightFacts,
        quantity::{Quantity, Resources},
    },
    client::{self, Backoff, Diagnose, describe},
};

const FIELD_MANAGER: &str = "byoh-hostagent";
const FACTS_PERIOD: Duration = Duration::from_secs(30);
/// While a host waits for a claim, what stands in its way is looked at more often.
const PREFLIGHT_PERIOD: Duration = Duration::from_secs(10);
/// Only a step that takes this long is named in status, so that quick ones cost no write.
const SLOW_STEP: Duration = Duration::from_secs(3);

pub struct Session<'a> {
    pub flags: &'a Flags,
    pub credentials: &'a Credentials,
    pub watched: &'a watch::Sender<Option<WatchedHost>>,
    pub progress: &'a watch::Receiver<Option<WorkerStatus>>,
    pub heartbeat: &'a watch::Sender<HeartbeatResult>,
    pub handover: watch::Receiver<Option<HeldHandover>>,
}

impl Session<'_> {
    /// Never returns.
    pub async fn run(&self) {
        metrics::certificate(self.credentials.renew_at, self.credentials.expires);
        let reconnected = Notify::new();
        tokio::join!(self.watch_host(&reconnected), self.report(), self.send_heartbeats(&reconnected));
    }

    fn hosts(&self) -> Api<ByoHost> {
        Api::namespaced(self.credentials.client.clone(), &self.credentials.user.namespace)
    }

    fn set_heartbeat(&self, heartbeat: HeartbeatResult) {
        self.heartbeat.send_if_modified(|known| std::mem::replace(known, heartbeat) != heartbeat);
    }

    async fn watch_host(&self, reconnected: &Notify) {
        let config = watcher::Config::default().fields(&format!("metadata.name={}", self.credentials.user.host));
        let publish = |host: Option<ByoHost>| {
            let client = self.credentials.client.clone();
            self.watched.send_replace(host.map(|host| WatchedHost { host: Arc::new(host), client }));
        };
        let (mut events, mut listed) = (client::watch(self.hosts(), config.clone()), None);
        loop {
            tokio::select! {
                Some(event) = events.next() => match event {
                    Ok(Event::Init) => listed = None,
                    Ok(Event::InitApply(host)) => listed = Some(host),
                    Ok(Event::InitDone) => publish(listed.take()),
                    Ok(Event::Apply(host)) => publish(Some(host)),
                    Ok(Event::Delete(_)) => {
                        publish(None);
                        self.set_heartbeat(HeartbeatResult::Refused);
                    }
                    Err(error) => tracing::debug!("cannot watch the ByoHost: {}", describe(&error)),
                },
                // A watch that was cut off may not find out for minutes.
                () = reconnected.notified() => events = client::watch(self.hosts(), config.clone()),
            }
        }
    }

    async fn send_heartbeats(&self, reconnected: &Notify) {
        let Credentials { client, user, .. } = self.credentials;
        let leases = Api::<Lease>::namespaced(client.clone(), &user.namespace);
        let (mut backoff, mut last_fault) = (Backoff::for_requests(), None);
        loop {
            let patch = json!({"spec": {"holderIdentity": user.host, "renewTime": MicroTime(Timestamp::now())}});
            match leases.patch(&names::access_name(&user.host), &PatchParams::default(), &Patch::Merge(patch)).await {
                Ok(lease) => {
                    backoff.reset();
                    self.set_heartbeat(HeartbeatResult::Accepted);
                    metrics::heartbeat(HeartbeatResult::Accepted);
                    if last_fault.take().is_some() {
                        tracing::info!("the management cluster answers again");
                        reconnected.notify_one();
                    }
                    let offline_after = lease.spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or(90).max(1);
                    sleep(Duration::from_secs_f64(f64::from(offline_after) / (3.0 + fastrand::f64() / 2.0))).await;
                }
                Err(error) => {
                    let heartbeat =
                        if error.code() == Some(403) { HeartbeatResult::Refused } else { HeartbeatResult::Failed };
                    self.set_heartbeat(heartbeat);
                    metrics::heartbeat(heartbeat);
                    let fault = self.explain(&error);
                    if last_fault.replace(fault.clone()) != Some(fault.clone()) {
                        tracing::warn!("no heartbeat: {fault}");
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    /// Why a heartbeat failed, and what to do where a person must act.
    fn explain(&self, error: &kube::Error) -> String {
        use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
        const RENEW: &str = "give the agent a new bootstrap kubeconfig from `byohctl token create`";
        match (error.code(), error.certificate_fault()) {
            (Some(403), _) => format!(
                "this host's ByoHost was deleted or moved, or has another key now. The host is left as it is; unless it \
                 was handed over, {RENEW}"
            ),
            (Some(401), _) => format!(
                "the management cluster does not accept this host's certificate, which is good until {}. If that has \
                 passed, or the cluster's authority was rotated, {RENEW}",
                self.credentials.expires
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

    /// Keeps the agent's part of the status right, also after it was lost.
    async fn report(&self) {
        let (mut watched, mut progress) = (self.watched.subscribe(), self.progress.clone());
        let (mut backoff, mut step) = (Backoff::for_requests(), (String::new(), Instant::now()));
        // Our own last write, until the watch catches up with it.
        let mut written: Option<Arc<ByoHost>> = None;
        let (mut collector, mut handover) = (PreflightCollector::default(), self.handover.clone());
        loop {
            let seen = watched.borrow_and_update().as_ref().map(|watched| watched.host.clone());
            let mut status = progress.borrow_and_update().clone();
            let held = handover.borrow_and_update().clone();
            let claimed = status.as_ref().is_some_and(|status| status.carries.is_some());
            let mut next_check = Instant::now() + if claimed { FACTS_PERIOD } else { PREFLIGHT_PERIOD };
            if let Some(claim_status) = status.as_mut().and_then(|status| status.carries.as_mut()) {
                if claim_status.step != step.0 {
                    step = (claim_status.step.clone(), Instant::now() + SLOW_STEP);
                }
                if step.1 > Instant::now() {
                    next_check = step.1;
                    claim_status.step.clear();
                }
            }
            if let Some((seen, status)) = seen.zip(status) {
                let known = written.clone().filter(|written| is_newer(written, &seen)).unwrap_or(seen);
                let facts = Facts::gather().await;
                let preflight_facts = collector.preflight_facts(self.flags, &facts, claimed).await;
                // No DNS lookup here: a transient failure would flap the status.
                let endpoint = known.spec.claim.as_ref().and_then(|claim| claim.endpoint.parse().ok());
                let report = report(self.flags, facts, preflight_facts, endpoint, status, held);
                if known.status.report != report {
                    match self.write(&report).await {
                        Ok(host) => (written, backoff) = (Some(Arc::new(host)), Backoff::for_requests()),
                        Err(error) => {
                            tracing::warn!("cannot write this host's status: {}", describe(&error));
                            next_check = Instant::now() + backoff.next_delay();
                        }
                    }
                }
            }
            tokio::select! {
                Ok(()) = watched.changed() => {}
                Ok(()) = progress.changed() => {}
                Ok(()) = handover.changed() => {}
                () = sleep_until(next_check) => written = None,
            }
        }
    }

    async fn write(&self, report: &Report) -> kube::Result<ByoHost> {
        let object = json!({"apiVersion": names::API_VERSION, "kind": "ByoHost", "status": report});
        self.hosts()
            .patch_status(
                &self.credentials.user.host,
                &PatchParams::apply(FIELD_MANAGER).force(),
                &Patch::Apply(object),
            )
            .await
    }
}

fn is_newer(host: &ByoHost, than: &ByoHost) -> bool {
    let version = |host: &ByoHost| host.metadata.resource_version.as_ref()?.parse::<u64>().ok();
    host.metadata.uid == than.metadata.uid && version(host) > version(than)
}

pub fn report(
    flags: &Flags,
    facts: Facts,
    preflight_facts: PreflightFacts,
    endpoint: Option<IpAddr>,
    progress: WorkerStatus,
    handover: Option<HeldHandover>,
) -> Report {
    let endpoint = endpoint.map_or(progress.endpoint, |address| vec![address]);
    let network = NodeNetwork::choose(&facts, &flags.network(), &endpoint);
    let facts = facts.without_virtual_ip(&flags.network(), &endpoint);
    let interface = |link: super::host::Interface| Interface {
        network_interface_name: link.name,
        mac_addr: link.mac,
        ip_addrs: link.addresses,
        connected: link.up,
        is_default: link.is_default,
    };
    Report {
        hostinfo: HostInfo { osname: "linux".into(), osimage: facts.os_image, architecture: facts.architecture },
        network: facts.interfaces.into_iter().map(interface).collect(),
        capacity: Resources {
            cpu: Some(Quantity::Text(facts.cpus.to_string())),
            memory: Some(Quantity::bytes(facts.memory_bytes)),
            ephemeral_storage: Some(Quantity::bytes(facts.ephemeral_storage_bytes)),
        },
        agent_version: VERSION.into(),
        agent: Some(AgentState {
            carries: progress.carries,
            released: progress.released,
            obstacle: progress.obstacle,
            labels: flags.labels(),
            skip_installation: flags.skip_installation,
            machine_id: facts.machine_id.unwrap_or_default(),
            preflight: Some(preflight_facts),
            node_ips: network.pinned.iter().map(IpAddr::to_string).collect(),
            handover,
        }),
    }
}
