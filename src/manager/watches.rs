//! Every watch on the management cluster: what is kept of each kind, and whom a change wakes.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    certificates::v1::CertificateSigningRequest,
    coordination::v1::Lease,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api,
    core::{NamespaceScope, ObjectMeta},
    runtime::watcher::Config,
};
use tokio::time::{Instant, sleep_until};

use super::{
    approver::{self, OpenRequest},
    cache::{Cache, Cached, follow},
    context::Context,
    host::access::{Grant, Heartbeat},
    legacy::links,
    liveness::Presence,
    machine::placement,
    pool,
    queue::Key,
    workload,
};
use crate::api::{
    Object,
    bootstrap_kubeconfig::BootstrapKubeconfig,
    cluster::ByoCluster,
    core::{Cluster, Machine},
    host::ByoHost,
    installer::K8sInstallerConfig,
    machine::{ByoMachine, ByoMachineTemplate},
    names,
};

/// Returns once every cache is filled: before that, an object's absence means nothing.
pub async fn start(ctx: &Arc<Context>) {
    async fn watch<K: Cached<Scope: NamespaceScope>>(ctx: &Arc<Context>, kind: &K::DynamicType, config: Config) {
        let api = match ctx.flags.namespace() {
            Some(namespace) => Api::all_with(ctx.client.clone(), kind).constrain(namespace),
            None => Api::all_with(ctx.client.clone(), kind),
        };
        follow::<K>(ctx, api, config).await;
    }
    let (all, derived) = (Config::default, || Config::default().labels(names::HOST_ACCESS));
    tokio::join!(
        watch::<ByoHost>(ctx, &(), all()),
        watch::<ByoMachine>(ctx, &(), all()),
        watch::<ByoCluster>(ctx, &(), all()),
        watch::<ByoMachineTemplate>(ctx, &(), all()),
        watch::<BootstrapKubeconfig>(ctx, &(), all()),
        watch::<K8sInstallerConfig>(ctx, &(), all()),
        watch::<Machine>(ctx, &ctx.core, all()),
        watch::<Cluster>(ctx, &ctx.core, all()),
        watch::<Role>(ctx, &(), derived()),
        watch::<RoleBinding>(ctx, &(), derived()),
        watch::<Lease>(ctx, &(), derived()),
        follow::<CertificateSigningRequest>(ctx, Api::all(ctx.client.clone()), all()),
    );
    placement::line_up(ctx);
    ctx.spawn(pool::tend(ctx.clone()));
    ctx.spawn(workload::end_idle_watches(ctx.clone()));
}

pub async fn notice_silent_hosts(ctx: &Context) {
    loop {
        let now = Instant::now();
        let (silent, next) = ctx.liveness.expire(now);
        silent.iter().for_each(|host| presence_changed(ctx, host));
        sleep_until(next.max(now + Duration::from_millis(500))).await;
    }
}

fn presence_changed(ctx: &Context, host: &Key) {
    pool::presence_changed(ctx, host);
    wake_host_and_its_machines(ctx, host);
}

fn wake_host_and_its_machines(ctx: &Context, host: &Key) {
    ctx.queues.hosts.add(host.clone());
    for machine in ctx.caches.byo_machines_by_picked_host.under(host) {
        ctx.queues.machines.add(host.beside(&machine));
    }
}

fn trim(metadata: &mut ObjectMeta) {
    metadata.managed_fields = None;
    if let Some(annotations) = &mut metadata.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
}

/// The part of `Cached` that is the same for our own kinds.
macro_rules! cached_whole_in {
    ($cache:ident) => {
        type View = Self;

        fn cache(ctx: &Context) -> &Cache<Self> {
            &ctx.caches.$cache
        }

        fn view(mut self) -> Self {
            trim(&mut self.metadata);
            self
        }
    };
}

impl Cached for ByoHost {
    cached_whole_in!(hosts);

    fn changed(ctx: &Context, key: &Key, old: Option<&Self>, new: Option<&Self>) {
        ctx.census.host_changed([old, new].map(|host| host.filter(|host| ctx.is_ours(*host))));
        pool::host_changed(ctx, key, new.filter(|host| ctx.is_ours(*host)));
        let [from, to] = [old, new].map(|host| {
            let claim = host?.spec.claim.as_ref().filter(|claim| claim.release.is_some())?;
            Some(key.beside(&claim.holder.machine))
        });
        ctx.caches.hosts_by_released_machine.relocate(&key.name, from.as_ref(), to.as_ref());
        links::host_changed(ctx, key, old, new);
        wake_host_and_its_machines(ctx, key);
        for request in ctx.caches.open_requests_by_host.under(key) {
            ctx.queues.requests.add(Key::new("", &request));
        }
    }
}

impl Cached for ByoMachine {
    cached_whole_in!(byo_machines);

    fn changed(ctx: &Context, key: &Key, old: Option<&Self>, new: Option<&Self>) {
        ctx.census.machine_changed([old, new].map(|machine| machine.filter(|machine| ctx.is_ours(*machine))));
        let [from, to] = [old, new].map(|machine| Some(key.beside(machine?.label(names::CLUSTER_NAME)?)));
        if from != to {
            ctx.caches.byo_machines_by_cluster.relocate(&key.name, from.as_ref(), to.as_ref());
            // A ByoCluster that is being deleted counts its machines.
            if let Some(cluster) = from.and_then(|cluster| ctx.caches.clusters.get(&cluster)) {
                ctx.queues.clusters.add(key.beside(&cluster.spec.infrastructure_ref.name));
            }
        }
        node_changed(ctx, key, old, new);
        let picks = [old, new].map(|machine| machine?.spec.pick.as_ref());
        if picks[0] != picks[1] {
            let [from, to] = picks.map(|pick| Some(key.beside(&pick?.host)));
            ctx.caches.byo_machines_by_picked_host.relocate(&key.name, from.as_ref(), to.as_ref());
            from.into_iter().chain(to).for_each(|host| ctx.queues.hosts.add(host));
        }
        links::machine_changed(ctx, key, old, new);
        ctx.queues.machines.add(key.clone());
        ctx.queues.installer_configs.add(key.clone());
    }
}

/// A cluster's first node lets its other machines take hosts whose subnets overlap the cluster's ranges.
fn node_changed(ctx: &Context, key: &Key, old: Option<&ByoMachine>, new: Option<&ByoMachine>) {
    let [from, to] = [old, new].map(|machine| {
        let node = machine.filter(|machine| machine.provider_id().is_some())?;
        Some(key.beside(node.label(names::CLUSTER_NAME)?))
    });
    let first_of = to.as_ref().filter(|cluster| ctx.caches.nodes_by_cluster.is_empty_under(cluster));
    if from != to {
        ctx.caches.nodes_by_cluster.relocate(&key.name, from.as_ref(), to.as_ref());
    }
    first_of.into_iter().for_each(|cluster| wake_machines_of(ctx, cluster));
}

fn wake_machines_of(ctx: &Context, cluster: &Key) {
    for machine in ctx.caches.byo_machines_by_cluster.under(cluster) {
        ctx.queues.machines.add(cluster.beside(&machine));
    }
}

impl Cached for ByoCluster {
    cached_whole_in!(byo_clusters);

    fn changed(ctx: &Context, key: &Key, old: Option<&Self>, new: Option<&Self>) {
        ctx.queues.clusters.add(key.clone());
        // Its spec says what a machine's failure domain means, and whether its host's subnets matter.
        let respecified = new.filter(|new| old.is_none_or(|old| old.spec != new.spec));
        if let Some(cluster) = respecified.and_then(|byo| byo.core_owner("Cluster")) {
            wake_machines_of(ctx, &key.beside(cluster));
        }
    }
}

impl Cached for ByoMachineTemplate {
    cached_whole_in!(templates);

    fn changed(ctx: &Context, key: &Key, _: Option<&Self>, _: Option<&Self>) {
        ctx.queues.templates.add(key.clone());
    }
}

impl Cached for BootstrapKubeconfig {
    cached_whole_in!(tokens);

    fn changed(ctx: &Context, key: &Key, _: Option<&Self>, _: Option<&Self>) {
        ctx.queues.tokens.add(key.clone());
    }
}

impl Cached for K8sInstallerConfig {
    cached_whole_in!(installer_configs);

    fn changed(ctx: &Context, key: &Key, _: Option<&Self>, _: Option<&Self>) {
        ctx.queues.installer_configs.add(key.clone());
    }
}

impl Cached for Machine {
    type View = Self;

    fn cache(ctx: &Context) -> &Cache<Self> {
        &ctx.caches.machines
    }

    fn view(mut self) -> Self {
        self.trim();
        self
    }

    fn changed(ctx: &Context, key: &Key, old: Option<&Self>, new: Option<&Self>) {
        if let Some(machine) = new.or(old) {
            ctx.queues.machines.add(key.beside(&machine.spec.infrastructure_ref.name));
            links::wake_hosts_of(ctx, &key.beside(&machine.spec.infrastructure_ref.name));
        }
        for host in ctx.caches.hosts_by_released_machine.under(key) {
            ctx.queues.hosts.add(key.beside(&host));
        }
    }
}

impl Cached for Cluster {
    type View = Self;

    fn cache(ctx: &Context) -> &Cache<Self> {
        &ctx.caches.clusters
    }

    fn view(mut self) -> Self {
        self.trim();
        self
    }

    fn changed(ctx: &Context, key: &Key, old: Option<&Self>, new: Option<&Self>) {
        if let Some(cluster) = new.or(old) {
            ctx.queues.clusters.add(key.beside(&cluster.spec.infrastructure_ref.name));
        }
        if new.is_none() {
            workload::cluster_is_gone(ctx, key);
        }
        if old.is_some_and(Cluster::is_paused) && !new.is_some_and(Cluster::is_paused) {
            let templates = ctx.caches.templates.keys().into_iter();
            templates.filter(|it| it.namespace == key.namespace).for_each(|it| ctx.queues.templates.add(it));
        }
        for machine in ctx.caches.byo_machines_by_cluster.under(key) {
            ctx.queues.machines.add(key.beside(&machine));
            ctx.queues.installer_configs.add(key.beside(&machine));
        }
    }
}

fn grant_changed(ctx: &Context, key: &Key, grant: Option<&Grant>) {
    if let Some(grant) = grant.filter(|grant| !grant.host.is_empty()) {
        ctx.queues.hosts.add(key.beside(&grant.host));
    }
}

impl Cached for Role {
    type View = Grant;

    fn cache(ctx: &Context) -> &Cache<Self> {
        &ctx.caches.roles
    }

    fn view(self) -> Grant {
        Grant::of(&self.metadata, &self.rules)
    }

    fn changed(ctx: &Context, key: &Key, old: Option<&Grant>, new: Option<&Grant>) {
        grant_changed(ctx, key, old.or(new));
    }
}

impl Cached for RoleBinding {
    type View = Grant;

    fn cache(ctx: &Context) -> &Cache<Self> {
        &ctx.caches.bindings
    }

    fn view(self) -> Grant {
        Grant::of(&self.metadata, &self.subjects)
    }

    fn changed(ctx: &Context, key: &Key, old: Option<&Grant>, new: Option<&Grant>) {
        grant_changed(ctx, key, old.or(new));
    }
}

impl Cached for Lease {
    type View = Heartbeat;

    fn cache(ctx: &Context) -> &Cache<Self> {
        &ctx.caches.leases
    }

    fn view(self) -> Heartbeat {
        Heartbeat::of(&self)
    }

    fn changed(ctx: &Context, key: &Key, old: Option<&Heartbeat>, new: Option<&Heartbeat>) {
        if old.map(|beat| &beat.grant) != new.map(|beat| &beat.grant) {
            grant_changed(ctx, key, old.or(new).map(|beat| &beat.grant));
        }
        // An agent can edit its Lease's owner, but not its name.
        let names_its_lease = |beat: &&Heartbeat| *names::access_name(&beat.grant.host) == *key.name;
        let Some(host) = new.into_iter().chain(old).find(names_its_lease).map(|beat| key.beside(&beat.grant.host))
        else {
            return;
        };
        let is_recent = |renewed: i64| {
            renewed.abs_diff(Timestamp::now().as_millisecond()) / 1000 < ctx.flags.host_offline_after.as_secs()
        };
        let presence = match (old, new) {
            (Some(old), Some(new)) if old.renewed == new.renewed => return,
            (Some(_), Some(_)) => Some(Presence::Online),
            // At first sight the host's own clock is all there is. It can only vouch for the host, and not for long.
            (None, Some(new)) if new.renewed.is_some_and(is_recent) => Some(Presence::Online),
            (None, Some(_)) => Some(Presence::Unconfirmed),
            (_, None) => None,
        };
        if ctx.liveness.note(&host, presence, Instant::now()) {
            presence_changed(ctx, &host);
        }
    }

    fn watch_failed(ctx: &Context) {
        ctx.liveness.note_outage(Instant::now());
    }
}

impl Cached for CertificateSigningRequest {
    type View = Option<OpenRequest>;

    fn cache(ctx: &Context) -> &Cache<Self> {
        &ctx.caches.requests
    }

    fn view(self) -> Self::View {
        approver::open_request(&self)
    }

    fn changed(ctx: &Context, key: &Key, old: Option<&Self::View>, new: Option<&Self::View>) {
        let [old, new] = [old, new].map(|request| request?.as_ref());
        let [from, to] =
            [old, new].map(|request| request?.host.as_ref().map(|(namespace, name)| Key::new(namespace, name)));
        ctx.caches.open_requests_by_host.relocate(&key.name, from.as_ref(), to.as_ref());
        if new.is_some() {
            ctx.queues.requests.add(key.clone());
        }
    }
}
