//! What the controllers share. It lives for one term as the leader.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    certificates::v1::CertificateSigningRequest,
    coordination::v1::Lease,
    core::v1::ServiceAccount,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, Client, Resource,
    core::{ApiResource, DynamicObject, GroupVersionKind, NamespaceResourceScope},
};

use super::{
    fleet_metrics::FleetMetrics,
    metrics::Durations,
    views::{AccessView, AccountView, LeaseView, PendingCsr, trimmed, trimmed_host},
};
use crate::{
    api::{
        Object,
        bootstrap_kubeconfig::BootstrapKubeconfig,
        cluster::ByoCluster,
        core::{Cluster, CoreVersion, Machine, WatchFilter},
        history,
        host::ByoHost,
        host_credentials::HostCredentials,
        installer::K8sInstallerConfig,
        machine::{ByoMachine, ByoMachineTemplate},
        maintenance::ByoMaintenance,
    },
    manager::{
        legacy::Legacy,
        runtime::{Cache, CachedApi, Discovery, Events, Index, ObjectKey, Queue, Result, Tasks, WithStep},
        scheduler::Scheduler,
        workload::ClusterCache,
    },
};

/// The flags of the same names.
#[derive(Debug, Default)]
pub struct Settings {
    pub namespace: Option<String>,
    pub watch_filter: WatchFilter,
    pub host_offline_after: Duration,
    pub release_timeout: Duration,
    pub host_credentials: HostCredentials,
    pub allow_cross_namespace_hosts: bool,
    pub enroll_legacy_agents: bool,
    pub manual_csr_approval: bool,
}

pub struct Context {
    pub client: Client,
    pub settings: Settings,
    pub core_version: CoreVersion,

    pub hosts: CachedApi<ByoHost>,
    pub byo_machines: CachedApi<ByoMachine>,
    pub byo_clusters: CachedApi<ByoCluster>,
    pub templates: CachedApi<ByoMachineTemplate>,
    pub bootstrap_kubeconfigs: CachedApi<BootstrapKubeconfig>,
    pub installer_configs: CachedApi<K8sInstallerConfig>,
    pub maintenances: CachedApi<ByoMaintenance>,
    pub roles: CachedApi<Role, AccessView>,
    pub role_bindings: CachedApi<RoleBinding, AccessView>,
    pub leases: CachedApi<Lease, LeaseView>,
    /// Watched only with `--host-credentials service-account`.
    pub host_accounts: CachedApi<ServiceAccount, AccountView>,
    pub machines: Arc<Cache<Machine>>,
    pub clusters: Arc<Cache<Cluster>>,
    pub csrs: Arc<Cache<CertificateSigningRequest, Option<PendingCsr>>>,
    pub indexes: Indexes,
    pub queues: Queues,

    pub scheduler: Scheduler,
    pub workload: Arc<ClusterCache>,
    pub legacy: Legacy,
    /// The kinds that `installerRef`s name.
    pub discovery: Discovery,
    pub events: Events,
    pub fleet_metrics: Arc<FleetMetrics>,
    pub durations: Arc<Durations>,
    pub tasks: Tasks,
}

/// The watch handlers keep these up to date.
#[derive(Default)]
pub struct Indexes {
    pub byo_machines_by_cluster: Index,
    /// The ByoMachines that have a providerID.
    pub nodes_by_cluster: Index,
    /// By the host in `spec.pick`.
    pub byo_machines_by_host: Index,
    pub byo_machines_by_template: Index,
    /// By the ByoMachine that each of their live claims names.
    pub hosts_by_claimant: Index,
    /// `namespace/name` of Clusters, by the normalized endpoint in their own spec, and by that in their ByoCluster's.
    pub clusters_by_endpoint: [Index; 2],
    /// The hosts that have `spec.claim.release`, by the Machine in the claim.
    pub releasing_hosts_by_machine: Index,
    pub pending_csrs_by_host: Index,
    /// The Machines that are outdated or are being updated in place.
    pub outdated_machines_by_cluster: Index,
    /// The ByoMachines that have `status.upgrade`, or its annotation.
    pub upgrades_by_cluster: Index,
    pub maintenances_by_namespace: Index,
    /// The hosts that a ByoMaintenance has locked.
    pub locked_hosts_by_namespace: Index,
    /// The ByoClusters that have `spec.prepareSpareHosts`.
    pub clusters_with_spares_by_namespace: Index,
    /// The hosts whose `spec.operation` comes from that.
    pub preparing_spares_by_namespace: Index,
}

pub struct Queues {
    pub hosts: Arc<Queue>,
    pub machines: Arc<Queue>,
    pub clusters: Arc<Queue>,
    pub templates: Arc<Queue>,
    pub bootstrap_kubeconfigs: Arc<Queue>,
    pub installer_configs: Arc<Queue>,
    pub csrs: Arc<Queue>,
    pub host_accounts: Arc<Queue>,
    /// By Cluster.
    pub upgrades: Arc<Queue>,
    /// By namespace.
    pub maintenances: Arc<Queue>,
    /// By namespace.
    pub spares: Arc<Queue>,
}

impl Context {
    pub fn new(client: Client, settings: Settings, core_version: CoreVersion, durations: Arc<Durations>) -> Self {
        let queues = Queues {
            hosts: Queue::new("ByoHost"),
            machines: Queue::new("ByoMachine"),
            clusters: Queue::new("ByoCluster"),
            templates: Queue::new("ByoMachineTemplate"),
            bootstrap_kubeconfigs: Queue::new("BootstrapKubeconfig"),
            installer_configs: Queue::new("K8sInstallerConfig"),
            csrs: Queue::new("CertificateSigningRequest"),
            host_accounts: Queue::new("ServiceAccount"),
            upgrades: Queue::new("Upgrade"),
            maintenances: Queue::new("ByoMaintenance"),
            spares: Queue::new("SpareHosts"),
        };
        let (hosts, byo_machines) = (CachedApi::new(&client, trimmed_host), CachedApi::new(&client, trimmed));
        let (events, tasks) = (Events::start(client.clone()), Tasks::default());
        Self {
            scheduler: Scheduler::new(settings.host_offline_after, queues.machines.clone()),
            workload: ClusterCache::new(client.clone(), queues.machines.clone(), tasks.clone()),
            legacy: Legacy::new(
                client.clone(),
                hosts.clone(),
                byo_machines.clone(),
                events.clone(),
                settings.watch_filter.clone(),
                settings.enroll_legacy_agents,
            ),
            discovery: Discovery::new(client.clone(), settings.namespace.clone(), tasks.clone()),
            hosts,
            byo_machines,
            byo_clusters: CachedApi::new(&client, trimmed),
            templates: CachedApi::new(&client, trimmed),
            bootstrap_kubeconfigs: CachedApi::new(&client, trimmed),
            installer_configs: CachedApi::new(&client, trimmed),
            maintenances: CachedApi::new(&client, trimmed),
            roles: CachedApi::new(&client, AccessView::of_role),
            role_bindings: CachedApi::new(&client, AccessView::of_binding),
            leases: CachedApi::new(&client, LeaseView::of),
            host_accounts: CachedApi::new(&client, AccountView::of),
            machines: Cache::new(Machine::trimmed),
            clusters: Cache::new(Cluster::trimmed),
            csrs: Cache::new(|request| PendingCsr::of(&request)),
            indexes: Indexes::default(),
            fleet_metrics: Arc::default(),
            queues,
            events,
            durations,
            tasks,
            client,
            settings,
            core_version,
        }
    }

    /// For requests that bypass the caches.
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Whether the object matches `--watch-filter`. The others are cached all the same: a ByoMachine that lacks the
    /// label still holds its host, and a ByoHost that lacks it is not gone.
    pub fn manages(&self, object: &impl Object) -> bool {
        self.settings.watch_filter.matches(object)
    }

    /// The cached host in the machine's `spec.pick`, if it has the machine's claim.
    pub fn host_held_by(&self, byo_machine: &ByoMachine) -> Option<ByoHost> {
        let key = ObjectKey::new(byo_machine.host_namespace(), &byo_machine.spec.pick.as_ref()?.host);
        self.hosts.get(&key).filter(|host| byo_machine.claim_on(host).is_some())
    }

    /// The cached Machine in the host's `spec.claim`.
    pub fn machine_of(&self, host: &ByoHost) -> Option<Machine> {
        self.machines.get(&ObjectKey::new(host.machine_namespace(), &host.holder()?.machine))
    }

    /// Updates a host's metadata and spec, and in the same write its history.
    pub async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> Result<ByoHost> {
        self.hosts.update(old, &history::recorded(old, new, jiff::Timestamp::now())).await
    }

    /// The cluster's KubeadmControlPlane, from the API server. Null if it has none.
    pub async fn kubeadm_control_plane(&self, cluster: &Cluster) -> Result<serde_json::Value> {
        const KIND: &str = "KubeadmControlPlane";
        if cluster.spec.control_plane_ref.kind != KIND {
            return Ok(serde_json::Value::Null);
        }
        let kind = GroupVersionKind::gvk("controlplane.cluster.x-k8s.io", self.core_version.as_str(), KIND);
        let api =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), cluster.ns(), &ApiResource::from_gvk(&kind));
        let key = ObjectKey::new(cluster.ns(), &cluster.spec.control_plane_ref.name);
        let found = api.get_opt(&key.name).await.step("get KubeadmControlPlane", &key)?;
        Ok(found.map(|found| found.data).unwrap_or_default())
    }

    /// The cached ByoMachines that have this Cluster's label.
    pub fn byo_machines_of(&self, cluster: &ObjectKey) -> impl Iterator<Item = ByoMachine> {
        let names = self.indexes.byo_machines_by_cluster.names(cluster).into_iter();
        names.filter_map(move |name| self.byo_machines.get(&cluster.sibling(&name)))
    }

    pub fn byo_cluster_of(&self, cluster: &Cluster) -> Option<ByoCluster> {
        self.byo_clusters.get(&ObjectKey::new(cluster.ns(), &cluster.spec.infrastructure_ref.name))
    }
}
