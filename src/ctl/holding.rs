//! The ByoMachine and Machine that hold a claim, read from the API server. No destructive command relies on a status.

use anyhow::{Context, Result};
use kube::Api;

use super::{failure::Request, session::Session};
use crate::{
    api::{
        Object,
        core::{Cluster, CoreVersion, Machine},
        host::{ByoHost, Holder},
        legacy,
        machine::ByoMachine,
    },
    client,
};

#[derive(Clone, Debug)]
pub struct ClaimHolders {
    pub holder: Holder,
    /// Only if its `spec.pick` names this claim.
    pub byo_machine: Option<ByoMachine>,
    /// Only if its `infrastructureRef` names that ByoMachine.
    pub machine: Option<Machine>,
    pub cluster: Option<Cluster>,
}

/// Cluster API's kinds, in the version that the server has.
#[derive(Clone, Copy)]
pub struct Core<'a> {
    pub session: &'a Session,
    version: CoreVersion,
}

impl<'a> Core<'a> {
    pub async fn discover(session: &'a Session) -> Result<Self> {
        let version = client::core_version(&session.client).await.to("find Cluster API")?;
        Ok(Self { session, version: version.context("Cluster API is not installed here; run `byohctl doctor`")? })
    }

    pub fn machines(self, namespace: &str) -> Api<Machine> {
        self.session.dynamic_api(Some(namespace), &self.version)
    }

    pub fn clusters(self, namespace: &str) -> Api<Cluster> {
        self.session.dynamic_api(Some(namespace), &self.version)
    }

    pub async fn holding(self, host: &ByoHost, holder: &Holder) -> Result<ClaimHolders> {
        let is_in_spec = host.spec.claim.as_ref().is_some_and(|claim| claim.holder.id == holder.id);
        let namespace = if is_in_spec { host.machine_namespace() } else { host.ns() };
        let byo_machine = self.session.api::<ByoMachine>(namespace).get_opt(&holder.byo_machine).await;
        let byo_machine = byo_machine.to("read the claim's ByoMachine")?.filter(|it| it.picked(host.name(), holder));
        let machine = self.machines(namespace).get_opt(&holder.machine).await.to("read the claim's Machine")?;
        let machine = machine.filter(|machine| {
            let infrastructure = &machine.spec.infrastructure_ref;
            byo_machine.is_some() && infrastructure.kind == "ByoMachine" && infrastructure.name == holder.byo_machine
        });
        let cluster = self.clusters(namespace).get_opt(&holder.cluster).await.to("read the claim's Cluster")?;
        Ok(ClaimHolders { holder: holder.clone(), byo_machine, machine, cluster })
    }

    /// The holders of the claim in `spec.claim`, and of a different one in `status.agent.carries`.
    pub async fn holdings(self, host: &ByoHost) -> Result<HostHolders> {
        let claim = host.spec.claim.as_ref().map(|claim| &claim.holder);
        let claim_status = host.claim_status().map(|claim_status| &claim_status.holder);
        let stray = claim_status.filter(|claim_status| claim.is_none_or(|claim| claim.id != claim_status.id));
        let look_up = async |holder| match holder {
            Some(holder) => self.holding(host, holder).await.map(Some),
            None => Ok(None),
        };
        Ok(HostHolders { claim: look_up(claim).await?, stray: look_up(stray).await? })
    }
}

#[derive(Clone, Debug, Default)]
pub struct HostHolders {
    pub claim: Option<ClaimHolders>,
    pub stray: Option<ClaimHolders>,
}

impl HostHolders {
    /// Refuses during a pause or a move, when a machine that seems to be missing may only be on its way.
    pub fn check_settled(&self, host: &ByoHost) -> Result<(), String> {
        settled("ByoHost", host, false)?;
        for holding in self.claim.iter().chain(&self.stray) {
            holding.cluster.iter().try_for_each(|cluster| settled("Cluster", cluster, cluster.is_paused()))?;
            holding.machine.iter().try_for_each(|machine| settled("Machine", machine, false))?;
            holding.byo_machine.iter().try_for_each(|machine| settled("ByoMachine", machine, false))?;
        }
        match self.stray.as_ref().and_then(|stray| stray.byo_machine.as_ref()) {
            Some(returning) if self.claim.is_none() => Err(format!(
                "ByoMachine {} is restoring its claim. Once it has, the host can be drained",
                returning.name()
            )),
            _ => Ok(()),
        }
    }
}

/// Until a host of v0.5.0 is adopted it has no `spec.claim`, so its holder is unknown.
pub fn check_adopted(host: &ByoHost) -> Result<(), String> {
    match legacy::awaits_adoption(host) {
        true => Err("it is as v0.5.0 left it. Upgrade the manager first; `byohctl doctor` says how".into()),
        false => Ok(()),
    }
}

fn settled(kind: &str, object: &impl Object, paused: bool) -> Result<(), String> {
    let name = object.name();
    if object.is_moving_out() {
        Err(format!("{kind} {name} is being moved to another management cluster. Manage the host from there"))
    } else if paused || object.has_paused_annotation() {
        Err(format!("{kind} {name} is paused, as during a move or a backup. Try again once it is resumed"))
    } else {
        Ok(())
    }
}
