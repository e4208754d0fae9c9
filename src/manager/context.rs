//! What the reconcilers share.

use std::sync::Arc;

use k8s_openapi::api::{
    certificates::v1::CertificateSigningRequest,
    coordination::v1::Lease,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, Client, Resource,
    core::{DynamicResourceScope, NamespaceResourceScope},
};
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::{
    cache::{Cache, Index},
    census::Census,
    events::Events,
    flags::Flags,
    legacy::links::Links,
    liveness::Liveness,
    machine::Installers,
    pool::Pool,
    queue::Queue,
    workload::Workloads,
};
use crate::api::{
    Object,
    bootstrap_kubeconfig::BootstrapKubeconfig,
    cluster::ByoCluster,
    core::{Cluster, CoreVersion, Machine},
    host::ByoHost,
    installer::K8sInstallerConfig,
    machine::{ByoMachine, ByoMachineTemplate},
    names,
};

pub struct Context {
    pub client: Client,
    pub flags: Arc<Flags>,
    pub core: CoreVersion,
    pub caches: Caches,
    pub queues: Queues,
    pub pool: Pool,
    pub liveness: Liveness,
    pub workloads: Workloads,
    pub installers: Installers,
    pub events: Events,
    pub legacy: Links,
    pub census: Arc<Census>,
    /// Cancelled when this manager stops leading.
    pub term: CancellationToken,
}

#[derive(Default)]
pub struct Caches {
    pub hosts: Cache<ByoHost>,
    pub byo_machines: Cache<ByoMachine>,
    pub byo_clusters: Cache<ByoCluster>,
    pub templates: Cache<ByoMachineTemplate>,
    pub tokens: Cache<BootstrapKubeconfig>,
    pub installer_configs: Cache<K8sInstallerConfig>,
    pub machines: Cache<Machine>,
    pub clusters: Cache<Cluster>,
    pub roles: Cache<Role>,
    pub bindings: Cache<RoleBinding>,
    pub leases: Cache<Lease>,
    pub requests: Cache<CertificateSigningRequest>,
    pub byo_machines_by_cluster: Index,
    /// The ByoMachines that have a providerID.
    pub nodes_by_cluster: Index,
    pub byo_machines_by_picked_host: Index,
    pub hosts_by_released_machine: Index,
    pub open_requests_by_host: Index,
}

pub struct Queues {
    pub hosts: Queue,
    pub machines: Queue,
    pub clusters: Queue,
    pub templates: Queue,
    pub tokens: Queue,
    pub installer_configs: Queue,
    pub requests: Queue,
}

impl Context {
    pub fn new(client: Client, flags: Arc<Flags>, core: CoreVersion) -> Self {
        Self {
            caches: Caches::default(),
            queues: Queues {
                hosts: Queue::new("ByoHost"),
                machines: Queue::new("ByoMachine"),
                clusters: Queue::new("ByoCluster"),
                templates: Queue::new("ByoMachineTemplate"),
                tokens: Queue::new("BootstrapKubeconfig"),
                installer_configs: Queue::new("K8sInstallerConfig"),
                requests: Queue::new("CertificateSigningRequest"),
            },
            pool: Pool::default(),
            liveness: Liveness::new(flags.host_offline_after),
            workloads: Workloads::default(),
            installers: Installers::default(),
            events: Events::start(client.clone()),
            legacy: Links::default(),
            census: Arc::default(),
            term: CancellationToken::new(),
            client,
            flags,
            core,
        }
    }

    /// Runs a task in the background, for no longer than this manager leads.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        tokio::spawn(self.term.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub fn core_api<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = CoreVersion, Scope = DynamicResourceScope>,
    {
        Api::namespaced_with(self.client.clone(), namespace, &self.core)
    }

    /// Whether `--watch-filter` leaves this object to us. The others are cached all the same: a machine that lacks
    /// the label still holds its host, and a host that lacks it is not gone.
    pub fn is_ours(&self, object: &impl Object) -> bool {
        self.flags.watch_filter().is_none_or(|value| object.label(names::WATCH_FILTER) == Some(value))
    }
}
