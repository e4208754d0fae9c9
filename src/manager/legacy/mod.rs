//! Support for the hosts and machines of v0.5.0, the Go provider.
//!
//! The public items of this file are the whole interface: each is one call in a controller, a watch handler or a
//! webhook, and does nothing where no object of v0.5.0 is involved. To drop the support, delete this directory,
//! `api/legacy`, and those calls.

mod admission;
mod adopt;
mod csr;
mod grants;
mod index;
mod status;

use kube::Client;

use self::index::LegacyIndex;
pub use self::{
    admission::{changes_claim_to_adopt, validate_host, validate_host_status},
    adopt::{PickRecovery, is_about_to_pick},
    csr::{approval, is_finished_request, is_from_go_agent, name_conflict, record_identity},
    status::{missing_installer, update_status},
};
use super::runtime::{CachedApi, Events, ObjectKey, Result};
use crate::api::{
    core::{Cluster, Machine, WatchFilter},
    host::ByoHost,
    identity::{HostUser, Subject},
    machine::ByoMachine,
};

pub struct Legacy {
    client: Client,
    hosts: CachedApi<ByoHost>,
    byo_machines: CachedApi<ByoMachine>,
    events: Events,
    watch_filter: WatchFilter,
    /// `--enroll-legacy-agents`.
    enrolls_go_agents: bool,
    index: LegacyIndex,
}

impl Legacy {
    pub fn new(
        client: Client,
        hosts: CachedApi<ByoHost>,
        byo_machines: CachedApi<ByoMachine>,
        events: Events,
        watch_filter: WatchFilter,
        enrolls_go_agents: bool,
    ) -> Self {
        Self { client, hosts, byo_machines, events, watch_filter, enrolls_go_agents, index: LegacyIndex::default() }
    }

    /// Writes `spec.identity` and `spec.claim` to a ByoHost as v0.5.0 left it. Returns it if it did.
    pub async fn adopt_host(&self, host: &ByoHost) -> Result<Option<ByoHost>> {
        adopt::adopt_host(self, host).await
    }

    /// Writes `spec.pick` to a ByoMachine that has a host from v0.5.0.
    pub async fn recover_pick(
        &self,
        byo_machine: &ByoMachine,
        machine: Option<&Machine>,
        cluster: Option<&Cluster>,
    ) -> Result<PickRecovery> {
        adopt::recover_pick(self, byo_machine, machine, cluster).await
    }

    /// Why a request for a Go agent's certificate must be denied, even if an operator has approved it.
    pub async fn denial(&self, user: &HostUser, subject: Subject, host: Option<&ByoHost>) -> Result<Option<String>> {
        match subject {
            Subject::Agent => Ok(None),
            Subject::GoAgent => csr::denial(self, user, host).await,
        }
    }

    /// Empties v0.5.0's ClusterRoles once no host needs them. `is_cached` says whether a RoleBinding is in the cache.
    pub async fn revoke_cluster_roles(&self, is_cached: impl Fn(&ObjectKey) -> bool) {
        grants::revoke(&self.client, is_cached).await;
    }

    /// For the watch on ByoHosts. Returns the ByoMachines to enqueue.
    pub fn host_changed(&self, key: &ObjectKey, old: Option<&ByoHost>, new: Option<&ByoHost>) -> Vec<ObjectKey> {
        self.index.host_changed(key, old, new)
    }

    /// For the watch on ByoMachines.
    pub fn machine_changed(&self, key: &ObjectKey, old: Option<&ByoMachine>, new: Option<&ByoMachine>) {
        self.index.machine_changed(key, old, new);
    }

    /// The ByoHosts that name this ByoMachine, although its `spec.pick` may not name them.
    pub fn hosts_of(&self, byo_machine: &ObjectKey) -> Vec<ObjectKey> {
        self.index.hosts_of(byo_machine)
    }
}
