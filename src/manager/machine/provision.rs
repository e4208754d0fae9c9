//! From a new ByoMachine to a linked Node: the gates, the claim, the Secrets and the provider ID.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    claim::{self, Standing},
    installer::{self, Delay},
    placement,
    server::{Live, Server},
};
use crate::{
    api::{
        Object, Reference,
        condition::{self, HOST_READY, READY, Verdict},
        core::{Cluster, Machine},
        host::{ByoHost, Claim, Holder},
        host_state::Phase,
        legacy,
        machine::ByoMachine,
        names,
        reason::Reason,
    },
    client::Diagnose,
    manager::{
        context::Context,
        host,
        legacy::orders,
        moved,
        pool::{self, Place},
        queue::Key,
        schedule::{Answer, Candidate, Turn},
        workload::{self, Change, HostSigns, Sight},
    },
};

const INSTALLER_RETRY: Duration = Duration::from_secs(5);

/// One pass over a machine that is not being deleted.
pub struct Provisioning<'a> {
    pub ctx: &'a Arc<Context>,
    pub machine: &'a Machine,
    pub cluster: &'a Cluster,
    pub byo: &'a mut ByoMachine,
    /// The host, once it is known to be held.
    pub host: &'a mut Option<ByoHost>,
    pub look_again: &'a mut Option<Duration>,
}

/// `None` when there is nothing new to say, and another pass is on its way.
type Progress = kube::Result<Option<Verdict>>;

fn waiting(reason: Reason, message: impl AsRef<str>) -> Progress {
    Ok(Some(Verdict::no(reason, message)))
}

impl<'a> Provisioning<'a> {
    pub async fn run(self, place: &Place<'_>) -> Progress {
        // A conflict is routine, and must not cost the machine its turn. Any other failure lets the next one go first.
        self.step(place).await.inspect_err(|error| {
            if error.is_conflict() {
                place.keep();
            }
        })
    }

    async fn step(mut self, place: &Place<'_>) -> Progress {
        let Some(pick) = self.byo.spec.pick.clone() else { return self.claim_a_host(place).await };
        let (ctx, key) = (self.ctx, Key::new(self.byo.host_namespace(), &pick.host));
        let (demand, terms) = (placement::demand(ctx, self.byo, self.machine, self.cluster), self.terms());
        let fits = |host: &ByoHost| ctx.is_ours(host) && Candidate::of(host, pool::is_online(ctx, &key)).fits(&demand);
        match claim::settle(&self.server(), self.byo, ctx.caches.hosts.get(&key), terms, fits).await? {
            Standing::Held(host) => self.advance(*host).await,
            Standing::Claimed(host) => self.claimed(*host).await,
            Standing::Changed => Ok(None),
            Standing::Lost => waiting(
                Reason::HostMissing,
                format!(
                    "ByoHost {} is gone or no longer has this claim. The node is left alone, and is tied to this \
                     machine again if its agent enrols here. Otherwise delete the Machine",
                    pick.host
                ),
            ),
        }
    }

    fn server(&self) -> Live<'a> {
        Live::of_machine(self.ctx, self.byo)
    }

    fn terms(&self) -> Claim {
        let byo_cluster =
            self.ctx.caches.byo_clusters.get(&Key::new(self.byo.ns(), &self.cluster.spec.infrastructure_ref.name));
        let network = &self.cluster.spec.cluster_network;
        Claim {
            holder: Holder {
                id: claim::new_claim_id(),
                byo_machine: self.byo.name().into(),
                machine: self.machine.name().into(),
                cluster: self.cluster.name().into(),
            },
            machine_namespace: String::new(),
            kubernetes_version: self.machine.kubernetes_version().into(),
            endpoint: self.cluster.spec.control_plane_endpoint.host.clone(),
            cluster_cidrs: network.ranges().iter().map(|range| range.cidr.to_string()).collect(),
            service_domain: network.service_domain.clone(),
            command_failure_policy: self.byo.spec.wishes.command_failure_policy.unwrap_or_default(),
            bundle_registry: byo_cluster.map(|byo| byo.spec.bundle_lookup_base_registry).unwrap_or_default(),
            observed_resets: Some(0),
            bootstrapped: false,
            release: None,
        }
    }

    fn bootstrap_secret(&self) -> Option<Reference> {
        let name = &self.machine.spec.bootstrap.data_secret_name;
        (!name.is_empty()).then(|| Reference::secret(self.byo.ns(), name))
    }

    /// The Nodes of the workload cluster that are, or were, this host.
    fn nodes(&self, host: &ByoHost) -> Sight {
        workload::look(self.ctx, &Key::of(self.cluster), self.byo.name(), HostSigns::of(host))
    }

    /// Before its control plane is up, a cluster has no Node that could be in the way. The Cluster's status may have
    /// been lost, though, so a worker looks all the same.
    fn old_nodes(&self, host: &ByoHost) -> Sight {
        let is_up = self.cluster.control_plane_initialized();
        match (is_up || !self.machine.is_control_plane()).then(|| self.nodes(host)) {
            Some(Sight::Unreachable(_)) if !is_up => Sight::Nodes(Vec::new()),
            sight => sight.unwrap_or(Sight::Nodes(Vec::new())),
        }
    }

    async fn claim_a_host(mut self, place: &Place<'_>) -> Progress {
        let ctx = self.ctx;
        let told = condition::find(&self.byo.status.conditions, READY).map(|ready| Reason::reported(&ready.reason));
        let told_no_host = matches!(told, Some(Reason::BYOHostsUnavailable | Reason::WaitingForReturningHost));
        // A cluster that was applied again starts from nothing, so one that is up is spared the request.
        if !self.cluster.is_up()
            && let Some(refusal) = moved::refusal(ctx, &Key::of(self.cluster)).await?
        {
            *self.look_again = Some(moved::LOOK_AGAIN);
            return Ok(Some(refusal));
        }
        if let Some(gate) = placement::closed_gate(self.byo, self.machine, self.cluster) {
            return Ok(Some(gate));
        }
        if let Some(template) = self.byo.spec.wishes.installer_ref.as_ref().filter(|_| !told_no_host) {
            // Installers expect their config before the claim. A fault matters only if the host needs one.
            let _ = installer::config(ctx, self.byo, self.machine, template).await;
        }
        let demand = placement::demand(ctx, self.byo, self.machine, self.cluster);
        let name = match place.ask(Turn::of(self.byo, self.machine), &demand) {
            Answer::Take(host) => host,
            Answer::Await { host, why } => {
                place.keep();
                let deadline = placement::end_of_patience(self.byo);
                *self.look_again = Some(Timestamp::now().duration_until(deadline).try_into().unwrap_or_default());
                let message = format!(
                    "Waiting for host {host}, which {why}. At {deadline} any host will do; to go on now, run `byohctl \
                     host cordon {host} -n {}`",
                    self.byo.ns()
                );
                return waiting(Reason::WaitingForReturningHost, message);
            }
            Answer::Nothing { tally } => {
                place.keep();
                let remedy =
                    format!("Enrol or free a host in this namespace; see `byohctl host list -n {}`", self.byo.ns());
                return waiting(Reason::BYOHostsUnavailable, format!("{tally}. {remedy}"));
            }
        };
        // The claim is conditional on this version, so it is this version that must fit.
        let host = ctx.caches.hosts.get(&Key::new(self.byo.ns(), &name));
        let Some(host) = host.filter(|host| Candidate::of(host, true).fits(&demand)) else {
            place.keep();
            *self.look_again = Some(Duration::ZERO);
            return Ok(None);
        };
        let bootstrap_secret = match self.old_nodes(&host) {
            Sight::Connecting => {
                place.keep();
                return Ok(None);
            }
            Sight::Nodes(nodes) if nodes.is_empty() => self.bootstrap_secret(),
            Sight::Nodes(_) | Sight::Unreachable(_) => None,
        };
        let terms = self.terms();
        let host = claim::take(&Live::new(ctx, host.ns()), self.byo, &host, terms, bootstrap_secret).await?;
        self.claimed(host).await
    }

    async fn claimed(&mut self, host: ByoHost) -> Progress {
        self.ctx.events.normal(self.byo, "ByoHostAttachSucceeded", &format!("Claimed ByoHost {}", host.name()));
        let asked = &self.machine.spec.failure_domain;
        if !asked.is_empty() && placement::zone(self.ctx, self.cluster, &host) != Some(asked) {
            let message = format!(
                "ByoHost {} is outside failure domain {asked}. To make a control plane wait for its domain, set \
                 spec.controlPlaneFailureDomains on the ByoCluster",
                host.name()
            );
            self.ctx.events.warning(self.byo, "OutsideFailureDomain", &message);
        }
        if let Some(message) = placement::overlap_warning(self.ctx, self.cluster, &host) {
            self.ctx.events.warning(self.byo, "NetworkOverlap", &message);
        }
        self.advance(host).await
    }

    async fn advance(&mut self, host: ByoHost) -> Progress {
        *self.host = Some(host.clone());
        let Some(mut claim) = host.spec.claim.clone() else { return Ok(None) };
        if claim.release.is_some() {
            return waiting(
                Reason::HostReleased,
                format!("Host {} was released under this machine. Delete the Machine", host.name()),
            );
        }
        if self.machine.is_deleting() {
            pool::host_is_leaving(self.ctx, &Key::of(&host));
        }
        // The claim may be older than the note.
        let host = if host.has_paused_annotation() || host.is_moving_out() {
            host
        } else {
            self.server().update_host(&host, &claim::with_group(host.clone(), self.byo)).await?
        };
        let is_node = self.byo.provider_id().is_some();
        let succeeded = host.kubeadm_succeeded(&claim.holder.id);
        let (host, delay) = if claim.bootstrapped {
            (host, None)
        } else if succeeded || is_node {
            claim.bootstrapped = true;
            (self.server().update_host(&host, &claim::with_claim(&host, Some(claim.clone()))).await?, None)
        } else if host.ns() != self.byo.ns() {
            let message = format!(
                "v0.5.0 gave this machine host {}/{}, which may no longer read the Secrets of this namespace. Delete \
                 the Machine, and enrol hosts here",
                host.ns(),
                host.name()
            );
            return waiting(Reason::ClaimAcrossNamespaces, message);
        } else {
            self.hand_over_secrets(host).await?
        };

        let state = host::state(self.ctx, &host, true, false);
        match state.phase {
            _ if delay.is_some() => Ok(delay),
            Phase::Provisioned if is_node && self.node_has_labels_of(&host) => {
                workload::stop_looking(self.ctx, &Key::of(self.byo));
                Ok(Some(Verdict::yes(Reason::Provisioned)))
            }
            Phase::Provisioned => self.link_node(&host, &claim).await,
            _ => waiting(state.ready.reason, format!("Host {}: {}", host.name(), state.ready.message)),
        }
    }

    /// Answered from the status, so that a settled machine needs no connection to its cluster.
    fn node_has_labels_of(&self, host: &ByoHost) -> bool {
        let status = &self.byo.status;
        // A copy that has begun may have landed, even if the host's labels have been changed back since.
        let is_settled = condition::find(&status.conditions, HOST_READY).is_some_and(|ready| ready.is_true());
        self.byo.is_done_with_node() || (is_settled && status.node_labels == self.byo.node_labels(host))
    }

    /// Tells the agent of each Secret once it may use it. Also returns what one of them still waits for.
    async fn hand_over_secrets(&mut self, host: ByoHost) -> kube::Result<(ByoHost, Option<Verdict>)> {
        let (mut wanted, mut delay) = (host.clone(), None);
        if host.spec.bootstrap_secret.is_none() {
            match self.old_nodes(&host) {
                Sight::Nodes(nodes) if nodes.is_empty() => wanted.spec.bootstrap_secret = self.bootstrap_secret(),
                Sight::Nodes(nodes) => delay = self.remove_old_nodes(&host, &nodes).await?,
                Sight::Unreachable(verdict) => delay = Some(verdict),
                Sight::Connecting => {}
            }
        }
        if let Some(resets) = host.awaited_reset() {
            match self.old_nodes(&host) {
                Sight::Nodes(nodes) if !nodes.is_empty() => delay = self.remove_old_nodes(&host, &nodes).await?,
                // The cluster may be unreachable until this very host is its control plane.
                Sight::Nodes(_) | Sight::Unreachable(_) => {
                    wanted.spec.claim.iter_mut().for_each(|claim| claim.observed_resets = Some(resets));
                }
                Sight::Connecting => {}
            }
        }
        let needs_installer = host.is_legacy() || host.agent().is_some_and(|agent| !agent.skip_installation);
        if host.is_legacy() && !legacy::can_install_for(&self.byo.spec.wishes) {
            delay = delay.or(orders::missing_installer(&host, &self.byo.spec.wishes));
        } else if host.spec.installation_secret.is_none() && needs_installer {
            match installer::secret(self.ctx, self.byo, self.machine).await {
                Ok(secret) => wanted.spec.installation_secret = Some(secret),
                Err(Delay::Waiting(verdict)) => delay = Some(verdict),
                Err(Delay::Unusable(verdict)) => (delay, *self.look_again) = (Some(verdict), Some(INSTALLER_RETRY)),
            }
        }
        Ok((self.server().update_host(&host, &wanted).await?, delay))
    }

    async fn remove_old_nodes(&self, host: &ByoHost, nodes: &[workload::Node]) -> Progress {
        // The agent waits for a change to this spec before it runs kubeadm, so a Node that was seen earlier is not live.
        let live = self.server().host(host.name()).await?;
        let Some(node) = nodes.first().filter(|_| live.is_some_and(|live| live.spec == host.spec)) else {
            return Ok(None);
        };
        let failure = workload::change(self.ctx, &Key::of(self.cluster), self.byo.name(), node, Change::Delete);
        let origin = if host.awaited_reset().is_some() { "a failed bootstrap" } else { "the host's earlier claim" };
        let removing =
            || Verdict::no(Reason::RemovingOldNode, format!("Removing Node {}, left from {origin}", node.name));
        Ok(Some(failure.unwrap_or_else(removing)))
    }

    async fn link_node(&mut self, host: &ByoHost, claim: &Claim) -> Progress {
        let nodes = match self.nodes(host) {
            Sight::Nodes(nodes) => nodes,
            Sight::Unreachable(verdict) => return Ok(Some(verdict)),
            Sight::Connecting => return Ok(None),
        };
        let labels = self.byo.node_labels(host);
        let link = |node: &workload::Node, provider_id| {
            let change = Change::Link { provider_id, labels: labels.clone() };
            workload::change(self.ctx, &Key::of(self.cluster), self.byo.name(), node, change)
        };
        // A kubelet may have been given an ID of our form, which then stands.
        if let Some(node) = nodes.iter().find(|node| names::host_of_provider_id(&node.provider_id) == Some(host.name()))
        {
            if node.host_labels != labels {
                let copying = || Verdict::no(Reason::WaitingForNode, format!("Copying labels to Node {}", node.name));
                return Ok(Some(link(node, node.provider_id.clone()).unwrap_or_else(copying)));
            }
            if self.byo.provider_id().is_none() {
                let mut linked = self.byo.clone();
                linked.spec.wishes.provider_id = node.provider_id.clone();
                *self.byo = self.ctx.update(self.byo, &linked).await?;
                let message = format!("The host is Node {}", node.name);
                self.ctx.events.normal(self.byo, "NodeProvisionedSucceeded", &message);
            }
            return Ok(Some(Verdict::yes(Reason::Provisioned)));
        }
        let misidentified = || workload::node_with_another_hosts_id(self.ctx, &Key::of(self.cluster), self.byo.name());
        match &nodes.iter().min_by_key(|node| !node.provider_id.is_empty()).cloned().or_else(misidentified) {
            Some(node) if node.provider_id.is_empty() => {
                let new = || names::provider_id(host.name(), &claim.holder.id);
                Ok(link(node, self.byo.provider_id().map_or_else(new, str::to_owned)))
            }
            Some(node) => waiting(
                Reason::NodeHasOtherProviderID,
                format!(
                    "Node {} has providerID {}, which cannot be changed. Remove provider-id from the kubelet's \
                     flags in the bootstrap template, then delete the Machine",
                    node.name, node.provider_id
                ),
            ),
            None => waiting(
                Reason::WaitingForNode,
                format!(
                    "Host {} is bootstrapped, and its Node has not appeared. See `journalctl -u kubelet` there",
                    host.name()
                ),
            ),
        }
    }
}
