//! Gathers what the decisions about jobs and locked hosts are made from.

use std::collections::{BTreeMap, btree_map::Entry};

use jiff::Timestamp;

use super::{
    Activities,
    job::{self, Target},
    work::{Node, Work},
};
use crate::{
    api::{
        Object,
        core::Machine,
        host::ByoHost,
        maintenance::{Action, ByoMaintenance, HostState},
        quorum,
    },
    manager::{
        controllers::{
            context::Context,
            disruption::{self, Cause},
        },
        runtime::{ObjectKey, Result},
        scheduler::Connectivity,
    },
};

pub struct Observer<'a> {
    ctx: &'a Context,
    namespace: &'a ObjectKey,
    /// Each cluster's Machines are listed at most once in a pass.
    machines: BTreeMap<ObjectKey, Vec<Machine>>,
}

/// Whether the action takes something out of service. A control plane whose certificates have expired is down already.
fn disrupts(action: Action, host: &ByoHost, now: Timestamp) -> bool {
    let has_expired = host.status.report.node_certificates_expire_at.is_some_and(|expiry| expiry < now);
    action.disrupts() && !(action == Action::RenewCertificates && has_expired)
}

fn cluster_of(host: &ByoHost) -> Option<ObjectKey> {
    Some(ObjectKey::new(host.machine_namespace(), &host.holder()?.cluster))
}

impl<'a> Observer<'a> {
    pub fn new(ctx: &'a Context, namespace: &'a ObjectKey) -> Self {
        Self { ctx, namespace, machines: BTreeMap::new() }
    }

    pub async fn work(&mut self, name: &str) -> Result<Option<Work>> {
        let Some(host) = self.host(name) else { return Ok(None) };
        let Some(lock) = host.maintenance_lock() else { return Ok(None) };
        let (now, job) = (Timestamp::now(), self.ctx.maintenances.get(&self.namespace.sibling(&lock.maintenance)));
        let (mut obstacle, mut node) = (self.obstacle(&host, lock.action), None);
        if lock.action.disrupts() && host.holder().is_some() {
            node = self.node(&host).await?;
            if disrupts(lock.action, &host, now) {
                obstacle = obstacle.or(self.disruption_obstacle(&host).await?);
            } else {
                node.take_if(|node| disruption::cause(&node.machine).is_none());
            }
        }
        let (is_online, is_paused) = (self.is_online(&host), self.is_paused(&host));
        let job = job.filter(|job| job.revision() == lock.revision);
        Ok(Some(Work { now, host, lock, job, is_online, is_paused, obstacle, node }))
    }

    pub async fn targets(
        &mut self,
        job: &ByoMaintenance,
        activities: &Activities,
        now: Timestamp,
    ) -> Result<Vec<Target>> {
        let (mut targets, mut locked_control_planes, spec) = (Vec::new(), BTreeMap::new(), &job.spec);
        let keys = self.ctx.hosts.cache.keys().into_iter().filter(|key| key.namespace == self.namespace.namespace);
        for host in keys.filter_map(|key| self.host(&key.name)) {
            let (lock, machine) = (host.maintenance_lock(), self.ctx.machine_of(&host));
            let control_plane_of = machine.filter(Machine::is_control_plane).map(|it| it.spec.cluster_name);
            let is_disrupted = lock.as_ref().is_some_and(|lock| lock.action.disrupts());
            if let Some(cluster) = control_plane_of.clone().filter(|_| is_disrupted) {
                locked_control_planes.insert(cluster, host.name().to_owned());
            }
            let is_own = lock.is_some_and(|lock| lock.maintenance == job.name());
            if is_own || spec.selects(&host) {
                // After a write that met a conflict, there is nothing new to say.
                let last = job.status.hosts.iter().find(|it| it.name == host.name() && it.state == HostState::Running);
                let activity = activities.get(host.name()).filter(|it| !it.is_empty()).or(last.map(|it| &it.message));
                let busy = host.busy_with().map(|what| format!("It is busy with {what}"));
                targets.push(Target {
                    name: host.name().into(),
                    is_node: host.holder().is_some(),
                    control_plane_of,
                    activity: is_own.then(|| activity.map_or(job::STARTING.into(), String::clone)),
                    skip: spec.skips(&host, now),
                    obstacle: self.obstacle(&host, spec.action).or(busy),
                    is_out_of_service: host.holder().is_some() && (is_disrupted || !self.is_online(&host)),
                });
            }
        }
        let missing = spec.hosts.iter().filter(|name| self.host(name).is_none());
        let skip = Some((HostState::Unable, "There is no such ByoHost".to_owned()));
        targets.extend(missing.map(|name| Target { name: name.clone(), skip: skip.clone(), ..Target::default() }));

        // The rest takes requests, so it is found out only for hosts that could start now.
        let (progress, has_room) = (job.progress(), job::halt(job, now).is_none() && job::room(job, &targets) > 0);
        let is_due = |it: &&mut Target| {
            it.activity.is_none() && it.skip.is_none() && it.obstacle.is_none() && !progress.is_done(&it.name)
        };
        for target in targets.iter_mut().filter(|_| has_room && spec.action.disrupts()).filter(is_due) {
            if let Some(other) = target.control_plane_of.as_ref().and_then(|it| locked_control_planes.get(it)) {
                target.obstacle = Some(format!("Host {other} of its control plane is being worked on"));
            } else if let Some(host) = self.host(&target.name).filter(|host| disrupts(spec.action, host, now)) {
                target.obstacle = self.disruption_obstacle(&host).await?;
            }
        }
        Ok(targets)
    }

    fn host(&self, name: &str) -> Option<ByoHost> {
        self.ctx.hosts.get(&self.namespace.sibling(name)).filter(|host| self.ctx.manages(host))
    }

    fn is_online(&self, host: &ByoHost) -> bool {
        self.ctx.scheduler.liveness.of(&ObjectKey::of(host)) == Connectivity::Online
    }

    fn is_paused(&self, host: &ByoHost) -> bool {
        let cluster = cluster_of(host).and_then(|key| self.ctx.clusters.get(&key));
        host.is_paused_or_moving()
            || cluster.is_some_and(|cluster| cluster.is_paused())
            || self.ctx.machine_of(host).is_some_and(|machine| machine.is_paused_or_moving())
    }

    /// By the caches.
    fn obstacle(&self, host: &ByoHost, action: Action) -> Option<String> {
        let why = match self.ctx.machine_of(host) {
            _ if self.is_paused(host) => "It or its cluster is paused",
            _ if let Some(why) = host.maintenance_obstacle(action) => why,
            _ if !self.is_online(host) => "It is offline",
            None if host.holder().is_some() && action.disrupts() => {
                "Its Machine is missing, so its node cannot be drained"
            }
            Some(machine) if machine.is_deleting() => "Its Machine is being deleted",
            Some(machine) if machine.is_updating() => "It is busy with an upgrade in place",
            Some(_) | None => return None,
        };
        Some(why.into())
    }

    async fn list_machines(&mut self, host: &ByoHost) -> Result<()> {
        if let Some(Entry::Vacant(entry)) = cluster_of(host).map(|cluster| self.machines.entry(cluster)) {
            let listed = disruption::machines_of(self.ctx, entry.key()).await?;
            entry.insert(listed);
        }
        Ok(())
    }

    /// The host's listed Machine, and its whole control plane, or for a worker itself alone.
    fn group(&self, host: &ByoHost) -> Option<(&Machine, Vec<&Machine>)> {
        let (machines, name) = (self.machines.get(&cluster_of(host)?)?, &host.holder()?.machine);
        let own = machines.iter().find(|machine| machine.name() == name)?;
        let is_member = |it: &&Machine| it.name() == name || (own.is_control_plane() && it.is_control_plane());
        Some((own, machines.iter().filter(is_member).collect()))
    }

    /// Those whose hosts send no heartbeat.
    fn silent<'m>(&self, machines: &[&'m Machine]) -> Vec<&'m str> {
        let is_silent = |machine: &&&Machine| {
            let byo_machine =
                self.ctx.byo_machines.get(&ObjectKey::new(machine.ns(), &machine.spec.infrastructure_ref.name));
            let host = byo_machine.and_then(|byo_machine| self.ctx.host_held_by(&byo_machine));
            host.is_some_and(|host| host.agent_features().heartbeats && !self.is_online(&host))
        };
        machines.iter().filter(is_silent).map(|machine| machine.name()).collect()
    }

    async fn node(&mut self, host: &ByoHost) -> Result<Option<Node>> {
        self.list_machines(host).await?;
        Ok(self.group(host).map(|(own, group)| {
            let peers = group.iter().filter(|it| it.name() != own.name()).map(|it| it.status.node_ref.name.clone());
            Node {
                machine: own.clone(),
                peers: peers.filter(|node| !node.is_empty()).collect(),
                is_healthy: !quorum::unhealthy_members(&group, &self.silent(&group)).contains(&own.name()),
            }
        }))
    }

    /// Why the host's node, if it is one, cannot be taken out of service now.
    async fn disruption_obstacle(&mut self, host: &ByoHost) -> Result<Option<String>> {
        self.list_machines(host).await?;
        Ok(match self.group(host) {
            None => host.holder().map(|_| "Its Machine is missing".into()),
            Some((own, _)) if own.status.node_ref.name.is_empty() => Some("Its Machine has no Node yet".into()),
            Some((own, _)) if own.is_updating() || disruption::cause(own) == Some(Cause::Upgrade) => {
                Some("It is busy with an upgrade in place".into())
            }
            Some((own, group)) => quorum::outage_risk(&group, own.name(), &self.silent(&group)),
        })
    }
}
