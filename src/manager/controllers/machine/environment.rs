//! The manager's caches, scheduler and clients, as the provisioning of one ByoMachine uses them.

use kube::api::ListParams;

use super::{
    installer::{self, NoSecret},
    provision::{Environment, Snapshot},
};
use crate::{
    api::{
        Reference,
        condition::ConditionUpdate,
        host::{self, ByoHost},
        names,
    },
    manager::{
        controllers::{context::Context, events, live_api_server::LiveApiServer, moved},
        runtime::{Event, ObjectKey, Result, WithStep},
        scheduler::{Connectivity, HostRequest, Priority, QueuePosition, ScheduleResult},
        workload::{Node, NodeChange, NodeLookup, NodeMatcher},
    },
};

pub struct LiveEnvironment<'a> {
    pub ctx: &'a Context,
    pub api_server: LiveApiServer<'a>,
    pub position: &'a QueuePosition<'a>,
    pub byo_machine: &'a ObjectKey,
    pub cluster: ObjectKey,
}

impl<'a> Environment for LiveEnvironment<'a> {
    type ApiServer = LiveApiServer<'a>;

    fn api_server(&self) -> &Self::ApiServer {
        &self.api_server
    }

    fn cached_host(&self, key: &ObjectKey) -> Option<ByoHost> {
        self.ctx.hosts.get(key)
    }

    fn connectivity(&self, host: &ObjectKey) -> Connectivity {
        self.ctx.scheduler.liveness.of(host)
    }

    async fn list_claimed_hosts(&self) -> Result<Vec<ByoHost>> {
        let ObjectKey { namespace, name } = self.byo_machine;
        let selector = format!("{}={}", names::BYOMACHINE_NAME, names::label_value(&format!("{namespace}.{name}")));
        let hosts = self.ctx.api::<ByoHost>(namespace).list(&ListParams::default().labels(&selector)).await;
        Ok(hosts.step("list the ByoHosts of ByoMachine", self.byo_machine)?.items)
    }

    fn random_id(&self) -> String {
        host::random_id()
    }

    fn publish(&self, snapshot: &Snapshot, event: Event) {
        self.ctx.events.publish(&snapshot.byo_machine, events::of_machine(&snapshot.byo_machine, event));
    }

    async fn check_for_move(&self) -> Result<Option<ConditionUpdate>> {
        moved::check(self.ctx, &self.cluster).await
    }

    fn schedule(&self, priority: Priority, request: &HostRequest) -> ScheduleResult {
        self.position.schedule(priority, request)
    }

    fn stay_queued(&self) {
        self.position.keep();
    }

    async fn create_installer_config(&self, snapshot: &Snapshot, template: &Reference) -> Result<(), NoSecret> {
        installer::ensure_config(self.ctx, &snapshot.byo_machine, &snapshot.owners.machine, template).await.map(drop)
    }

    async fn installation_secret(&self, snapshot: &Snapshot) -> Result<Reference, NoSecret> {
        installer::secret(self.ctx, &snapshot.byo_machine, &snapshot.owners.machine).await
    }

    fn find_nodes(&self, host: &ByoHost) -> NodeLookup {
        self.ctx.workload.find_nodes(&self.cluster, &self.byo_machine.name, NodeMatcher::of(host))
    }

    fn change_node(&self, node: &Node, change: NodeChange) -> Option<ConditionUpdate> {
        self.ctx.workload.change_node(&self.cluster, &self.byo_machine.name, node.clone(), change)
    }

    fn stop_watching_nodes(&self) {
        self.ctx.workload.unsubscribe(self.byo_machine);
    }
}
