//! Leader election on a Lease. It saves work; no promise depends on there being one leader.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api, Client,
    api::{Patch, PostParams},
    core::ObjectMeta,
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::patch_params;
use crate::client::{Diagnose, describe};

/// The same in every release since v0.5.0, so that the managers of two releases exclude each other.
const LEASE_NAME: &str = "controller-leader-election-caph";
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// A leader that cannot renew stops this soon, well before another may take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

pub struct LeaderElection {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's last version, and when we first saw it. Only our own clock is trusted.
    observed: Option<(Option<String>, Instant)>,
}

impl LeaderElection {
    pub fn new(client: Client, namespace: &str) -> Self {
        let hostname = nix::unistd::gethostname().unwrap_or_default();
        let identity = format!("{}_{:016x}", hostname.to_string_lossy(), fastrand::u64(..));
        Self { leases: Api::namespaced(client, namespace), identity, observed: None }
    }

    pub async fn acquire(&mut self) {
        while !self.try_acquire_or_renew().await {
            sleep(RETRY_PERIOD.mul_f64(1.0 + fastrand::f64() / 5.0)).await;
        }
        tracing::info!(identity = self.identity, "elected leader");
    }

    /// Renews the Lease, and returns when that has failed for too long.
    pub async fn renew(&mut self) {
        let mut renewed = Instant::now();
        loop {
            sleep(RETRY_PERIOD).await;
            let attempt = Instant::now();
            match timeout_at(renewed + RENEW_DEADLINE, self.try_acquire_or_renew()).await {
                Ok(true) => renewed = attempt,
                Ok(false) => {}
                Err(_) => return,
            }
        }
    }

    /// Lets the next leader start at once.
    pub async fn release(&self) {
        let release = async {
            let lease = self.leases.get(LEASE_NAME).await?;
            if holder(&lease) == self.identity {
                let version = lease.metadata.resource_version;
                let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"holderIdentity": null}});
                self.leases.patch(LEASE_NAME, &patch_params(), &Patch::Merge(patch)).await?;
            }
            kube::Result::<()>::Ok(())
        };
        // If this fails the Lease runs out by itself.
        let _ = timeout(RETRY_PERIOD, release).await;
    }

    async fn try_acquire_or_renew(&mut self) -> bool {
        self.take_if_free().await.unwrap_or_else(|error| {
            if !error.is_conflict() {
                tracing::warn!("cannot update the leader election Lease {LEASE_NAME}: {}", describe(&error));
            }
            false
        })
    }

    async fn take_if_free(&mut self) -> kube::Result<bool> {
        let lease = match self.leases.get_opt(LEASE_NAME).await? {
            Some(lease) => lease,
            None => {
                let metadata = ObjectMeta { name: Some(LEASE_NAME.into()), ..ObjectMeta::default() };
                self.leases.create(&PostParams::default(), &Lease { metadata, spec: None }).await?
            }
        };
        let version = &lease.metadata.resource_version;
        self.observed.take_if(|(seen, _)| seen != version);
        let (_, unchanged_since) = self.observed.get_or_insert_with(|| (version.clone(), Instant::now()));
        if !["", &self.identity].contains(&holder(&lease)) && unchanged_since.elapsed() < LEASE_DURATION {
            return Ok(false);
        }
        let spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": LEASE_DURATION.as_secs(),
            "renewTime": MicroTime(Timestamp::now()),
        });
        let patch = json!({"metadata": {"resourceVersion": version}, "spec": spec});
        self.leases.patch(LEASE_NAME, &patch_params(), &Patch::Merge(patch)).await?;
        Ok(true)
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
