//! The claim protocol's requests, sent to the management cluster.

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use serde_json::json;

use super::{claim::ApiServer, context::Context};
use crate::{
    api::{
        Object,
        core::{Cluster, Machine},
        host::ByoHost,
        machine::ByoMachine,
        names,
    },
    manager::runtime::{ObjectKey, Result, WithStep},
};

pub struct LiveApiServer<'a> {
    ctx: &'a Context,
    namespace: String,
    /// Differs only for a claim that v0.5.0 made across namespaces.
    host_namespace: String,
}

impl<'a> LiveApiServer<'a> {
    pub fn for_machine(ctx: &'a Context, byo_machine: &ByoMachine) -> Self {
        Self { ctx, namespace: byo_machine.ns().into(), host_namespace: byo_machine.host_namespace().into() }
    }

    pub fn for_host(ctx: &'a Context, host: &ByoHost) -> Self {
        Self { ctx, namespace: host.machine_namespace().into(), host_namespace: host.ns().into() }
    }

    fn key(&self, name: &str) -> ObjectKey {
        ObjectKey::new(&self.namespace, name)
    }
}

impl ApiServer for LiveApiServer<'_> {
    async fn host(&self, name: &str) -> Result<Option<ByoHost>> {
        // Anyone can write `spec.pick`, so a host in another namespace counts only while its own claim points back.
        let host = self.ctx.hosts.get_uncached(&ObjectKey::new(&self.host_namespace, name)).await?;
        Ok(host.filter(|host| self.host_namespace == self.namespace || host.machine_namespace() == self.namespace))
    }

    async fn byo_machine(&self, name: &str) -> Result<Option<ByoMachine>> {
        self.ctx.byo_machines.get_uncached(&self.key(name)).await
    }

    async fn machine(&self, name: &str) -> Result<Option<Machine>> {
        let machines = Api::namespaced_with(self.ctx.client.clone(), &self.namespace, &self.ctx.core_version);
        machines.get_opt(name).await.step("get Machine", self.key(name))
    }

    async fn cluster(&self, name: &str) -> Result<Option<Cluster>> {
        let clusters = Api::namespaced_with(self.ctx.client.clone(), &self.namespace, &self.ctx.core_version);
        clusters.get_opt(name).await.step("get Cluster", self.key(name))
    }

    async fn namespace_is_terminating(&self) -> Result<bool> {
        let namespace = Api::<Namespace>::all(self.ctx.client.clone()).get(&self.namespace).await;
        Ok(namespace.step("get Namespace", &self.namespace)?.is_deleting())
    }

    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> Result<ByoHost> {
        self.ctx.update_host(old, new).await
    }

    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> Result<ByoMachine> {
        self.ctx.byo_machines.update(old, new).await
    }

    async fn fence(&self, host: &str) -> Result<Option<ByoHost>> {
        // No claim across namespaces is ever in flight.
        if self.host_namespace != self.namespace {
            return self.host(host).await;
        }
        let patch = json!({"metadata": {"annotations": {names::FENCE: format!("{:016x}", fastrand::u64(..))}}});
        match self.ctx.hosts.patch(&self.key(host), patch).await {
            Err(error) if error.is_not_found() => Ok(None),
            fenced => fenced.map(Some),
        }
    }
}
