//! The requests that the claim protocol makes, behind a trait so that tests can delay, drop and reorder them.

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use serde_json::json;

use crate::{
    api::{
        Object,
        core::{Cluster, Machine},
        host::ByoHost,
        machine::ByoMachine,
        names,
    },
    client::Diagnose,
    manager::context::Context,
};

/// One namespace of an API server. Reads are live, and updates land only on the version of `old`.
pub trait Server {
    async fn host(&self, name: &str) -> kube::Result<Option<ByoHost>>;
    async fn byo_machine(&self, name: &str) -> kube::Result<Option<ByoMachine>>;
    async fn machine(&self, name: &str) -> kube::Result<Option<Machine>>;
    async fn cluster(&self, name: &str) -> kube::Result<Option<Cluster>>;
    async fn namespace_is_going(&self) -> kube::Result<bool>;
    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> kube::Result<ByoHost>;
    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> kube::Result<ByoMachine>;
    /// Changes the host's version, so that no write in flight can land, and returns the host as it then is.
    async fn fence(&self, host: &str) -> kube::Result<Option<ByoHost>>;
}

pub struct Live<'a> {
    ctx: &'a Context,
    namespace: String,
    /// Differs only for a claim that v0.5.0 made across namespaces.
    host_namespace: String,
}

impl<'a> Live<'a> {
    pub fn new(ctx: &'a Context, namespace: &str) -> Self {
        Self { ctx, namespace: namespace.into(), host_namespace: namespace.into() }
    }

    pub fn of_machine(ctx: &'a Context, byo: &ByoMachine) -> Self {
        Self { host_namespace: byo.host_namespace().into(), ..Self::new(ctx, byo.ns()) }
    }

    pub fn of_host(ctx: &'a Context, host: &ByoHost) -> Self {
        Self { host_namespace: host.ns().into(), ..Self::new(ctx, host.machine_namespace()) }
    }
}

impl Server for Live<'_> {
    async fn host(&self, name: &str) -> kube::Result<Option<ByoHost>> {
        // Anyone can write a pick, so a host of another namespace is seen only while its own claim points back.
        let host: Option<ByoHost> = self.ctx.live(&self.host_namespace, name).await?;
        Ok(host.filter(|host| self.host_namespace == self.namespace || host.machine_namespace() == self.namespace))
    }

    async fn byo_machine(&self, name: &str) -> kube::Result<Option<ByoMachine>> {
        self.ctx.live(&self.namespace, name).await
    }

    async fn machine(&self, name: &str) -> kube::Result<Option<Machine>> {
        self.ctx.core_api(&self.namespace).get_opt(name).await
    }

    async fn cluster(&self, name: &str) -> kube::Result<Option<Cluster>> {
        self.ctx.core_api(&self.namespace).get_opt(name).await
    }

    async fn namespace_is_going(&self) -> kube::Result<bool> {
        Ok(Api::<Namespace>::all(self.ctx.client.clone()).get(&self.namespace).await?.is_deleting())
    }

    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> kube::Result<ByoHost> {
        self.ctx.update(old, new).await
    }

    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> kube::Result<ByoMachine> {
        self.ctx.update(old, new).await
    }

    async fn fence(&self, host: &str) -> kube::Result<Option<ByoHost>> {
        // No claim across namespaces is ever in flight.
        if self.host_namespace != self.namespace {
            return self.host(host).await;
        }
        let patch = json!({"metadata": {"annotations": {names::FENCE: format!("{:016x}", fastrand::u64(..))}}});
        match self.ctx.patch(&self.namespace, host, patch).await {
            Err(error) if error.is_not_found() => Ok(None),
            fenced => fenced.map(Some),
        }
    }
}
