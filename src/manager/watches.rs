//! Every watch on the management cluster, and which objects each change enqueues.
//!
//! A handler runs with its own kind's cache locked, so it must not read that cache.

use std::{fmt::Debug, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Resource, core::NamespaceScope, runtime::watcher::Config};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep_until};

use super::{
    controllers::{
        Context,
        credentials::host_account,
        machine, upgrade,
        views::{AccessView, LeaseView, PendingCsr},
    },
    runtime::{Cache, Index, ObjectKey},
    scheduler::Connectivity,
};
use crate::api::{
    Object,
    cluster::{ByoCluster, Endpoint},
    core::{Cluster, Machine},
    host::ByoHost,
    host_credentials::{HOSTS_NAMESPACE, HostCredentials},
    identity::HostUser,
    machine::{ByoMachine, ByoMachineTemplate},
    maintenance::ByoMaintenance,
    names,
};

/// How many Leases are read from the API server before a batch of hosts is called offline.
const LEASES_TO_CHECK: usize = 4;
/// A ByoMaintenance's reconcile reads all hosts of its namespace, so their changes are gathered for this long.
const MAINTENANCE_DELAY: Duration = Duration::from_millis(500);
/// The same for the reconcile of a namespace's spare hosts.
const SPARES_DELAY: Duration = Duration::from_secs(2);

/// Gets the old and the new view of an object.
type Handler<V> = fn(&Context, &ObjectKey, Option<&V>, Option<&V>);

/// Returns once every cache has synced: before that, an object's absence means nothing.
pub async fn start(ctx: &Arc<Context>) {
    let (all, host_access) = (Config::default, || Config::default().labels(names::HOST_ACCESS));
    let record_outage = {
        let ctx = ctx.clone();
        move || ctx.scheduler.liveness.record_outage(Instant::now())
    };
    let leases = (api(ctx, &()), host_access());
    let csrs = (Api::all(ctx.client.clone()), all());
    tokio::join!(
        watch(ctx, &ctx.hosts.cache, &(), all(), host_changed),
        watch(ctx, &ctx.byo_machines.cache, &(), all(), byo_machine_changed),
        watch(ctx, &ctx.byo_clusters.cache, &(), all(), byo_cluster_changed),
        watch(ctx, &ctx.templates.cache, &(), all(), template_changed),
        watch(ctx, &ctx.bootstrap_kubeconfigs.cache, &(), all(), |ctx, key, _, _| {
            ctx.queues.bootstrap_kubeconfigs.add(key.clone());
        }),
        watch(ctx, &ctx.installer_configs.cache, &(), all(), |ctx, key, _, _| {
            ctx.queues.installer_configs.add(key.clone());
        }),
        watch(ctx, &ctx.maintenances.cache, &(), all(), maintenance_changed),
        watch(ctx, &ctx.machines, &ctx.core_version, all(), machine_changed),
        watch(ctx, &ctx.clusters, &ctx.core_version, all(), cluster_changed),
        watch(ctx, &ctx.roles.cache, &(), host_access(), access_changed),
        watch(ctx, &ctx.role_bindings.cache, &(), host_access(), access_changed),
        ctx.leases.cache.watch(&ctx.tasks, leases, bind(ctx, lease_changed), record_outage),
        ctx.csrs.watch(&ctx.tasks, csrs, bind(ctx, csr_changed), || {}),
        watch_host_accounts(ctx),
    );
    machine::restore_scheduling_queue(ctx);
    ctx.tasks.spawn_essential("the timers".into(), run_timers(ctx.clone()));
}

async fn watch<K, V>(
    ctx: &Arc<Context>,
    cache: &Arc<Cache<K, V>>,
    kind: &K::DynamicType,
    config: Config,
    handler: Handler<V>,
) where
    K: Resource<Scope: NamespaceScope> + Clone + DeserializeOwned + Debug + Send + 'static,
    V: Serialize + DeserializeOwned + 'static,
{
    cache.watch(&ctx.tasks, (api(ctx, kind), config), bind(ctx, handler), || {}).await;
}

async fn watch_host_accounts(ctx: &Arc<Context>) {
    if ctx.settings.host_credentials == HostCredentials::ServiceAccount {
        let accounts = (Api::namespaced(ctx.client.clone(), HOSTS_NAMESPACE), Config::default());
        let changed = bind(ctx, |ctx, key, _, _| ctx.queues.host_accounts.add(key.clone()));
        ctx.host_accounts.cache.watch(&ctx.tasks, accounts, changed, || {}).await;
    }
}

/// For the namespace in `--namespace`, or for all.
fn api<K: Resource<Scope: NamespaceScope>>(ctx: &Context, kind: &K::DynamicType) -> Api<K> {
    let all = Api::all_with(ctx.client.clone(), kind);
    match &ctx.settings.namespace {
        Some(namespace) => all.constrain(namespace),
        None => all,
    }
}

/// The context owns the cache that owns the handler, so the handler's reference back is weak.
fn bind<V>(ctx: &Arc<Context>, handler: Handler<V>) -> impl Fn(&ObjectKey, Option<&V>, Option<&V>) + use<V> {
    let ctx = Arc::downgrade(ctx);
    move |key, old, new| {
        if let Some(ctx) = ctx.upgrade() {
            handler(&ctx, key, old, new);
        }
    }
}

async fn run_timers(ctx: Arc<Context>) {
    let flush_scheduler = ctx.scheduler.run(|namespaces| {
        let in_them = |key: &ObjectKey| namespaces.contains(&key.namespace);
        ctx.byo_clusters.cache.keys().into_iter().filter(in_them).for_each(|key| ctx.queues.clusters.add(key));
        ctx.templates.cache.keys().into_iter().filter(in_them).for_each(|key| ctx.queues.templates.add(key));
    });
    tokio::join!(flush_scheduler, expire_heartbeats(&ctx), ctx.workload.close_idle_watches());
}

async fn expire_heartbeats(ctx: &Context) {
    loop {
        let now = Instant::now();
        if !have_missed_heartbeats(ctx, &ctx.scheduler.liveness.overdue(now, LEASES_TO_CHECK)).await {
            ctx.scheduler.liveness.record_outage(Instant::now());
        }
        let (offline, next) = ctx.scheduler.liveness.expire(now);
        offline.iter().for_each(|host| connectivity_changed(ctx, host));
        sleep_until(next.max(now + Duration::from_millis(500))).await;
    }
}

/// Whether the API server confirms it. A watch whose connection has died in silence looks like a fleet that is down.
async fn have_missed_heartbeats(ctx: &Context, hosts: &[ObjectKey]) -> bool {
    let is_current = async |host: &ObjectKey| {
        let key = host.sibling(&names::access_name(&host.name));
        let cached = ctx.leases.get(&key).and_then(|lease| lease.renewed);
        let live = ctx.api::<Lease>(&key.namespace).get_opt(&key.name).await?;
        kube::Result::<bool>::Ok(live.and_then(|lease| LeaseView::of(lease).renewed) == cached)
    };
    match futures::future::try_join_all(hosts.iter().map(is_current)).await {
        Ok(current) if current.contains(&false) => {
            tracing::warn!("the watch on Leases has missed heartbeats; listing everything again");
            ctx.tasks.list_again.notify_waiters();
            false
        }
        answers => answers.is_ok(),
    }
}

fn connectivity_changed(ctx: &Context, host: &ObjectKey) {
    ctx.scheduler.connectivity_changed(host);
    enqueue_host_and_its_machines(ctx, host);
}

fn enqueue_host_and_its_machines(ctx: &Context, host: &ObjectKey) {
    ctx.queues.hosts.add(host.clone());
    enqueue_maintenances(ctx, host);
    enqueue_spares(ctx, host);
    for byo_machine in ctx.indexes.byo_machines_by_host.names(host) {
        ctx.queues.machines.add(host.sibling(&byo_machine));
    }
}

/// Those in this object's namespace.
fn enqueue_maintenances(ctx: &Context, key: &ObjectKey) {
    let (namespace, indexes) = (key.namespace_key(), &ctx.indexes);
    if [&indexes.maintenances_by_namespace, &indexes.locked_hosts_by_namespace]
        .iter()
        .any(|it| !it.is_empty_for(&namespace))
    {
        ctx.queues.maintenances.add_after(namespace, MAINTENANCE_DELAY);
    }
}

fn enqueue_spares(ctx: &Context, key: &ObjectKey) {
    let (namespace, indexes) = (key.namespace_key(), &ctx.indexes);
    if !indexes.clusters_with_spares_by_namespace.is_empty_for(&namespace)
        || !indexes.preparing_spares_by_namespace.is_empty_for(&namespace)
    {
        ctx.queues.spares.add_after(namespace, SPARES_DELAY);
    }
}

/// With their installer configs and their upgrade.
fn enqueue_machines_of(ctx: &Context, cluster: &ObjectKey) {
    ctx.queues.upgrades.add(cluster.clone());
    for byo_machine in ctx.indexes.byo_machines_by_cluster.names(cluster) {
        ctx.queues.machines.add(cluster.sibling(&byo_machine));
        ctx.queues.installer_configs.add(cluster.sibling(&byo_machine));
    }
}

fn enqueue_legacy_hosts_of(ctx: &Context, byo_machine: &ObjectKey) {
    ctx.legacy.hosts_of(byo_machine).into_iter().for_each(|host| ctx.queues.hosts.add(host));
}

fn host_changed(ctx: &Context, key: &ObjectKey, old: Option<&ByoHost>, new: Option<&ByoHost>) {
    // A backup from between two heartbeats has the Lease as it is now, so only the ByoHost shows the restore.
    if old.zip(new).is_some_and(|(old, new)| new.revision() < old.revision() && old.live_claims().next().is_some()) {
        ctx.scheduler.liveness.set(key, Some(Connectivity::Unconfirmed), Instant::now());
    }
    ctx.fleet_metrics.host_changed([old, new].map(|host| host.filter(|host| ctx.manages(*host))));
    ctx.scheduler.host_changed(key, new.filter(|host| ctx.manages(*host)));
    let [from, to] = [old, new].map(|host| {
        let claim = host?.spec.claim.as_ref().filter(|claim| claim.release.is_some())?;
        Some(key.sibling(&claim.holder.machine))
    });
    ctx.indexes.releasing_hosts_by_machine.update(&key.name, from.as_ref(), to.as_ref());
    let [from, to] = [old, new].map(|host| {
        Vec::from_iter(host.into_iter().flat_map(ByoHost::live_claims).map(|holder| key.sibling(&holder.byo_machine)))
    });
    if from != to {
        from.iter().for_each(|claimant| ctx.indexes.hosts_by_claimant.update(&key.name, Some(claimant), None));
        for claimant in to {
            ctx.indexes.hosts_by_claimant.update(&key.name, None, Some(&claimant));
            ctx.queues.machines.add(claimant);
        }
    }
    let [from, to] = [old, new].map(|host| host?.annotation(names::MAINTENANCE).map(|_| key.namespace_key()));
    ctx.indexes.locked_hosts_by_namespace.update(&key.name, from.as_ref(), to.as_ref());
    let [from, to] = [old, new].map(|host| host?.spec.operation.as_ref()?.is_for_spare().then(|| key.namespace_key()));
    ctx.indexes.preparing_spares_by_namespace.update(&key.name, from.as_ref(), to.as_ref());
    ctx.legacy.host_changed(key, old, new).into_iter().for_each(|byo_machine| ctx.queues.machines.add(byo_machine));
    enqueue_host_and_its_machines(ctx, key);
    let with_operation = new.filter(|host| host.spec.operation.is_some());
    if let Some(claim) = with_operation.and_then(|host| host.spec.claim.as_ref()) {
        ctx.queues.upgrades.add(key.sibling(&claim.holder.cluster));
    }
    for csr in ctx.indexes.pending_csrs_by_host.names(key) {
        ctx.queues.csrs.add(ObjectKey::new("", &csr));
    }
    let [from, to] = [old, new].map(|host| Some((host?.key_fingerprint()?, host?.agent().map(|it| &it.token_secret))));
    if let Some(user) = old.filter(|_| from != to).and_then(HostUser::of) {
        let delay = if new.is_some() { Duration::ZERO } else { host_account::GRACE_PERIOD };
        ctx.queues.host_accounts.add_after(host_account::key(&user), delay);
    }
}

fn byo_machine_changed(ctx: &Context, key: &ObjectKey, old: Option<&ByoMachine>, new: Option<&ByoMachine>) {
    ctx.fleet_metrics.machine_changed([old, new].map(|machine| machine.filter(|machine| ctx.manages(*machine))));
    let cluster_of = |byo_machine: &ByoMachine| Some(key.sibling(byo_machine.label(names::CLUSTER_NAME)?));

    let [from, to] = [old, new].map(|byo_machine| cluster_of(byo_machine?));
    if from != to {
        ctx.indexes.byo_machines_by_cluster.update(&key.name, from.as_ref(), to.as_ref());
        // A ByoCluster that is being deleted waits for its last ByoMachine.
        if let Some(cluster) = from.and_then(|cluster| ctx.clusters.get(&cluster)) {
            ctx.queues.clusters.add(key.sibling(&cluster.spec.infrastructure_ref.name));
        }
    }

    let [from, to] = [old, new].map(|byo_machine| cluster_of(byo_machine.filter(|it| it.provider_id().is_some())?));
    if from != to {
        let first_node_of = to.as_ref().filter(|cluster| ctx.indexes.nodes_by_cluster.is_empty_for(cluster));
        ctx.indexes.nodes_by_cluster.update(&key.name, from.as_ref(), to.as_ref());
        // From now on the cluster's machines may claim hosts whose subnets overlap its pod and Service ranges.
        first_node_of.into_iter().for_each(|cluster| enqueue_machines_of(ctx, cluster));
    }

    let [from, to] = [old, new].map(|byo_machine| cluster_of(byo_machine.filter(|it| upgrade::is_upgrading(it))?));
    if from != to {
        ctx.indexes.upgrades_by_cluster.update(&key.name, from.as_ref(), to.as_ref());
        to.into_iter().for_each(|cluster| ctx.queues.upgrades.add(cluster));
    }
    let picks = [old, new].map(|byo_machine| byo_machine?.spec.pick.as_ref());
    if picks[0] != picks[1] {
        let [from, to] = picks.map(|pick| Some(key.sibling(&pick?.host)));
        ctx.indexes.byo_machines_by_host.update(&key.name, from.as_ref(), to.as_ref());
        from.into_iter().chain(to).for_each(|host| ctx.queues.hosts.add(host));
    }

    let [from, to] = [old, new].map(|byo_machine| Some(key.sibling(byo_machine?.template_name()?)));
    if from != to {
        ctx.indexes.byo_machines_by_template.update(&key.name, from.as_ref(), to.as_ref());
    }

    ctx.legacy.machine_changed(key, old, new);
    enqueue_legacy_hosts_of(ctx, key);
    ctx.queues.machines.add(key.clone());
    ctx.queues.installer_configs.add(key.clone());
    enqueue_spares(ctx, key);
}

fn maintenance_changed(ctx: &Context, key: &ObjectKey, old: Option<&ByoMaintenance>, new: Option<&ByoMaintenance>) {
    ctx.fleet_metrics.maintenance_changed([old, new].map(|job| job.filter(|job| ctx.manages(*job))));
    let [from, to] = [old, new].map(|job| job.map(|_| key.namespace_key()));
    ctx.indexes.maintenances_by_namespace.update(&key.name, from.as_ref(), to.as_ref());
    enqueue_maintenances(ctx, key);
}

fn template_changed(
    ctx: &Context,
    key: &ObjectKey,
    old: Option<&ByoMachineTemplate>,
    new: Option<&ByoMachineTemplate>,
) {
    ctx.queues.templates.add(key.clone());
    enqueue_spares(ctx, key);
    if old.map(|old| &old.spec) != new.map(|new| &new.spec) {
        for byo_machine in ctx.indexes.byo_machines_by_template.names(key) {
            ctx.queues.machines.add(key.sibling(&byo_machine));
        }
    }
}

fn index_endpoint(index: &Index, endpoints: [Option<(ObjectKey, &Endpoint)>; 2]) {
    let [from, to] = endpoints.map(|it| {
        let (cluster, endpoint) = it?;
        Some((cluster.to_string(), ObjectKey::new("", &endpoint.normalized()?)))
    });
    if from != to {
        from.inspect(|(cluster, endpoint)| index.update(cluster, Some(endpoint), None));
        to.inspect(|(cluster, endpoint)| index.update(cluster, None, Some(endpoint)));
    }
}

fn byo_cluster_changed(ctx: &Context, key: &ObjectKey, old: Option<&ByoCluster>, new: Option<&ByoCluster>) {
    ctx.queues.clusters.add(key.clone());
    let endpoints = [old, new]
        .map(|it| Some((key.sibling(it?.cluster_api_owner("Cluster")?), it?.spec.control_plane_endpoint.as_ref()?)));
    index_endpoint(&ctx.indexes.clusters_by_endpoint[1], endpoints);
    let [from, to] = [old, new].map(|it| it?.spec.prepare_spare_hosts.then(|| key.namespace_key()));
    ctx.indexes.clusters_with_spares_by_namespace.update(&key.name, from.as_ref(), to.as_ref());
    enqueue_spares(ctx, key);
    // The scheduler reads most of the spec, and installation plans have installerMirror.
    let with_new_spec = new.filter(|new| old.is_none_or(|old| old.spec != new.spec));
    if let Some(cluster) = with_new_spec.and_then(|byo_cluster| byo_cluster.cluster_api_owner("Cluster")) {
        enqueue_machines_of(ctx, &key.sibling(cluster));
        // Their hosts have a copy of etcdSnapshots.
        for byo_machine in ctx.byo_machines_of(&key.sibling(cluster)) {
            let host =
                byo_machine.spec.pick.as_ref().map(|pick| ObjectKey::new(byo_machine.host_namespace(), &pick.host));
            host.into_iter().for_each(|host| ctx.queues.hosts.add(host));
        }
    }
}

fn machine_changed(ctx: &Context, key: &ObjectKey, old: Option<&Machine>, new: Option<&Machine>) {
    if let Some(machine) = new.or(old) {
        let byo_machine = key.sibling(&machine.spec.infrastructure_ref.name);
        enqueue_legacy_hosts_of(ctx, &byo_machine);
        ctx.queues.machines.add(byo_machine);
    }
    let [from, to] = [old, new].map(|machine| {
        Some(key.sibling(&machine.filter(|it| it.is_outdated() || it.is_updating())?.spec.cluster_name))
    });
    ctx.indexes.outdated_machines_by_cluster.update(&key.name, from.as_ref(), to.as_ref());
    from.into_iter().chain(to).for_each(|cluster| ctx.queues.upgrades.add(cluster));
    enqueue_spares(ctx, key);
    for host in ctx.indexes.releasing_hosts_by_machine.names(key) {
        ctx.queues.hosts.add(key.sibling(&host));
    }
}

fn cluster_changed(ctx: &Context, key: &ObjectKey, old: Option<&Cluster>, new: Option<&Cluster>) {
    if let Some(cluster) = new.or(old) {
        ctx.queues.clusters.add(key.sibling(&cluster.spec.infrastructure_ref.name));
    }
    if new.is_none() {
        ctx.workload.remove(key);
    }
    if old.is_some_and(Cluster::is_paused) && !new.is_some_and(Cluster::is_paused) {
        let templates = ctx.templates.cache.keys().into_iter();
        templates.filter(|it| it.namespace == key.namespace).for_each(|it| ctx.queues.templates.add(it));
    }
    let endpoints = [old, new].map(|cluster| Some((key.clone(), &cluster?.spec.control_plane_endpoint)));
    index_endpoint(&ctx.indexes.clusters_by_endpoint[0], endpoints);
    enqueue_machines_of(ctx, key);
    enqueue_maintenances(ctx, key);
    enqueue_spares(ctx, key);
}

fn access_changed(ctx: &Context, key: &ObjectKey, old: Option<&AccessView>, new: Option<&AccessView>) {
    if let Some(access) = old.or(new).filter(|access| !access.host.is_empty()) {
        ctx.queues.hosts.add(key.sibling(&access.host));
    }
}

fn lease_changed(ctx: &Context, key: &ObjectKey, old: Option<&LeaseView>, new: Option<&LeaseView>) {
    let [old_access, new_access] = [old, new].map(|lease| Some(&lease?.access));
    if old_access != new_access {
        access_changed(ctx, key, old_access, new_access);
    }
    // An agent can change its Lease's ownerReferences, but not its name.
    let is_owners_lease = |lease: &&LeaseView| *names::access_name(&lease.access.host) == *key.name;
    let Some(lease) = new.into_iter().chain(old).find(is_owners_lease) else { return };
    let is_recent = |renewed: i64| {
        renewed.abs_diff(Timestamp::now().as_millisecond()) / 1000 < ctx.settings.host_offline_after.as_secs()
    };
    let connectivity = match (old, new) {
        (Some(old), Some(new)) if old.renewed == new.renewed => return,
        // etcd was restored from a backup, so the host's status may be as old as this.
        (Some(old), Some(new)) if new.renewed < old.renewed => Some(Connectivity::Unconfirmed),
        (Some(_), Some(_)) => Some(Connectivity::Online),
        // In the first list there is only renewTime, by the host's clock. It may show a host online, never offline.
        (None, Some(new)) if new.renewed.is_some_and(is_recent) => Some(Connectivity::Online),
        (None, Some(_)) => Some(Connectivity::Unconfirmed),
        (_, None) => None,
    };
    let host = key.sibling(&lease.access.host);
    if ctx.scheduler.liveness.set(&host, connectivity, Instant::now()) {
        connectivity_changed(ctx, &host);
    }
}

fn csr_changed(ctx: &Context, key: &ObjectKey, old: Option<&Option<PendingCsr>>, new: Option<&Option<PendingCsr>>) {
    let [old, new] = [old, new].map(|csr| csr?.as_ref());
    let [from, to] = [old, new].map(|csr| csr?.host.as_ref().map(|(namespace, name)| ObjectKey::new(namespace, name)));
    ctx.indexes.pending_csrs_by_host.update(&key.name, from.as_ref(), to.as_ref());
    if new.is_some() {
        ctx.queues.csrs.add(key.clone());
    }
}
