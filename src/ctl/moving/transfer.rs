//! The move of one cluster, or of free hosts, stage by stage.
//!
//! A stage is recorded before its work begins, on condition that nobody else has changed the record. So whoever
//! reads the record can go on, forwards or backwards, by doing that stage's work again.

use std::{collections::HashSet, time::Duration};

use anyhow::{Result, bail};
use kube::api::PostParams;
use serde_json::json;
use tokio::time::Instant;

use super::{
    checks,
    handover::{self, Origin, Route, State},
    item::Item,
    management_cluster::ManagementCluster,
    plan::{self, Graph, MoveAction, Plan},
    writes::{OnDifference, annotate, each, is_marked, is_removable, pause_note},
};
use crate::{
    api::{
        Object,
        condition::PAUSED,
        host::ByoHost,
        moving::{HANDOVER_PREFIX, MoveRecord, MoveStage},
        names,
    },
    client::{Backoff, Diagnose},
    ctl::{
        failure::{Exit, Request},
        output::{remark, warn},
    },
};

const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
/// A controller that has not seen the pause by then is not running.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Transfer<'a> {
    pub source: &'a ManagementCluster<'a>,
    pub target: &'a ManagementCluster<'a>,
    pub record: MoveRecord,
    /// The version of the record's Lease, if there is one.
    pub version: Option<String>,
}

impl Transfer<'_> {
    fn say(&self, step: impl AsRef<str>) {
        remark(format!("{}: {}", self.record.title(), step.as_ref()));
    }

    async fn inventory(&self, management_cluster: &ManagementCluster<'_>) -> Result<Vec<Item>> {
        management_cluster.inventory(&self.record.other_namespaces).await
    }

    fn cluster_in<'i>(&self, items: &'i [Item]) -> Option<&'i Item> {
        let is_ours = |item: &&Item| Some(item.name()) == self.record.cluster.as_deref();
        items.iter().filter(|item| item.is_cluster() && item.object.ns() == self.source.namespace()).find(is_ours)
    }

    pub async fn enter(&mut self, stage: MoveStage) -> Result<()> {
        let record = MoveRecord { stage, ..self.record.clone() };
        let (lease, leases) = (record.lease(self.version.clone()), self.source.leases());
        let written = match self.version {
            Some(_) => leases.replace(lease.name(), &PostParams::default(), &lease).await,
            None => leases.create(&PostParams::default(), &lease).await,
        };
        if written.as_ref().is_err_and(|error| error.is_conflict() || error.is_not_found()) {
            bail!("another byohctl has taken this move over");
        }
        (self.version, self.record) = (written.to("record the move in the source")?.metadata.resource_version, record);
        Ok(())
    }

    async fn drop_record(&self, management_cluster: &ManagementCluster<'_>) -> Result<()> {
        let name = MoveRecord::lease_name(self.record.cluster.as_deref());
        handover::delete(
            &management_cluster.leases(),
            &name,
            &format!("the record of a move in the {}", management_cluster.role),
        )
        .await
    }

    /// The work of `Copying`. `first` is the plan from before the pause.
    pub async fn copy(&self, first: &Plan, route: Option<&Route<'_>>, timeout: Duration) -> Result<()> {
        let first: Vec<_> = first.iter().map(|(item, _)| item.clone()).collect();
        if let Some(route) = route {
            self.hand_over(route, &first).await?;
        }
        self.say("pausing it in the source");
        let plan = match self.cluster_in(&first) {
            Some(cluster) => self.pause_cluster(cluster, timeout).await?,
            None => self.pause_free_hosts(&first).await?,
        };
        let mut objections = checks::unsettled(&plan);
        let known: HashSet<_> = first.iter().map(Item::uid).collect();
        let late = plan.iter().filter(|(item, _)| item.is_host() && !known.contains(item.uid()));
        objections.extend(late.map(|(host, _)| format!("{host} was claimed just now. Run the command again")));
        checks::refuse_if_any("it changed before the pause", objections)?;

        self.say(format!("copying {} objects to the target, paused", plan.len()));
        let items: Vec<_> = plan.iter().map(|(item, _)| item.clone()).collect();
        self.target.place(&items, &self.record.id, OnDifference::Stop).await?;
        let mark = async |(item, _): &(Item, MoveAction)| match self
            .source
            .patch(item, annotate(names::MOVE, Some(&self.record.id)))
            .await?
        {
            Some(now) if now.agrees_with(item) && !now.object.is_deleting() => Ok(()),
            _ => bail!("{item} changed in the source while it was copied; run the command again"),
        };
        each(plan.iter().filter(|(_, action)| *action == MoveAction::Move), mark).await.map(drop)
    }

    async fn hand_over(&self, route: &Route<'_>, items: &[Item]) -> Result<()> {
        let hosts: Vec<ByoHost> = items.iter().filter(|item| item.is_host()).filter_map(Item::parse).collect();
        self.say(format!("sending the bootstrap kubeconfig of {} to {} hosts", route.token.apiserver, hosts.len()));
        let mut objections = Vec::new();
        for handover_status in route.give(&self.record.id, Origin::Move, &hosts).await?.iter().filter(|it| it.lacks()) {
            match handover_status.state {
                State::Offline => {
                    warn(format!("host {} is offline; {}", handover_status.name, handover_status.message))
                }
                _ => objections.push(format!("{}: {}", handover_status.name, handover_status.message)),
            }
        }
        checks::refuse_if_any("these agents would be left behind (--no-handover moves all the same)", objections)
    }

    /// Returns the plan as it is once the controllers have stopped.
    async fn pause_cluster(&self, cluster: &Item, timeout: Duration) -> Result<Plan> {
        if self.source.patch(cluster, json!({"spec": {"paused": true}})).await?.is_none() {
            bail!("{cluster} was deleted");
        }
        let (began, mut backoff) = (Instant::now(), Backoff::new(Duration::from_millis(100), Duration::from_secs(2)));
        let mut was_quiet = false;
        loop {
            let plan = Graph::new(&self.inventory(self.source).await?).plan(self.source.namespace(), &[cluster.name()]);
            // The lists are not of one moment, so a controller's last write may be missing from those that show it paused.
            if was_quiet {
                return Ok(plan);
            }
            let mut moving = plan.iter().filter(|(_, action)| *action == MoveAction::Move).map(|(item, _)| item);
            let blocking = moving.clone().find(|item| item.object.annotation(BLOCK_MOVE).is_some());
            match (blocking, moving.find(|item| item.condition(PAUSED) == Some(false))) {
                (Some(item), _) if !timeout.is_zero() && began.elapsed() > timeout => {
                    let message = format!("{item} still has the annotation {BLOCK_MOVE}; see its provider's log");
                    return Err(Exit::TimedOut.because(message));
                }
                (None, None) => was_quiet = true,
                (None, Some(item)) if began.elapsed() > PAUSE_TIMEOUT => {
                    warn(format!("the controller of {item} has not confirmed the pause; taking it to be down"));
                    was_quiet = true;
                }
                _ => backoff.wait().await,
            }
        }
    }

    /// A host that is claimed first stays.
    async fn pause_free_hosts(&self, hosts: &[Item]) -> Result<Plan> {
        let note = pause_note(&self.record.id);
        let pause = |host: &Item| plan::is_free(&host.parse()?).then(|| annotate(names::PAUSED, Some(&note)));
        let hosts = each(hosts, async |host| self.source.rewrite(host, pause).await).await?;
        let paused = hosts.into_iter().flatten().filter(|host| host.object.annotation(names::PAUSED) == Some(&note));
        Ok(paused.map(|host| (host, MoveAction::Move)).collect())
    }

    /// Unpauses the objects in one management cluster.
    async fn resume(&self, management_cluster: &ManagementCluster<'_>) -> Result<()> {
        let items = self.inventory(management_cluster).await?;
        if let Some(cluster) = self.cluster_in(&items).filter(|_| !self.record.was_paused) {
            management_cluster.patch(cluster, json!({"spec": {"paused": null}})).await?;
        }
        management_cluster.unmark(&items, &self.record.id).await
    }

    /// Takes a move from `Leaving` or `Starting` to its end.
    pub async fn finish(&mut self) -> Result<()> {
        let id = self.record.id.clone();
        if self.record.stage == MoveStage::Leaving {
            let (ours, theirs) = futures::try_join!(self.inventory(self.source), self.inventory(self.target))?;
            let copied: HashSet<_> = theirs.iter().filter(|it| is_marked(it, &id)).map(Item::id).collect();
            if let Some(lost) = ours.iter().find(|item| is_removable(item, &id) && !copied.contains(&item.id())) {
                bail!("the target's copy of {lost} is gone, so the source keeps its own; roll the move back");
            }
            self.say("removing it from the source");
            self.source.remove(ours, |item| is_removable(item, &id)).await?;
            self.enter(MoveStage::Starting).await?;
        }
        self.say("starting it in the target");
        // The cluster may once have left the target.
        self.drop_record(self.target).await?;
        self.resume(self.target).await?;
        match self.record.cluster {
            Some(_) => self.enter(MoveStage::Moved).await,
            None => self.drop_record(self.source).await,
        }
    }

    /// The part of `Undoing` that needs no target.
    pub async fn resume_source(&mut self) -> Result<()> {
        self.enter(MoveStage::Undoing).await?;
        self.say("rolling back, and resuming it in the source");
        self.resume(self.source).await?;
        let handover = format!("{HANDOVER_PREFIX}{}", self.record.id);
        handover::withdraw(self.source.session, self.source.namespace(), &handover).await.map(drop)
    }

    /// Undoes a move that has not reached `Starting`.
    pub async fn roll_back(&mut self) -> Result<()> {
        let id = self.record.id.clone();
        if self.record.has_left() {
            self.enter(MoveStage::Returning).await?;
            self.say("restoring it in the source");
            let half_removed = |item: &Item| is_removable(item, &id) && item.object.is_moving_out();
            self.source.remove(self.inventory(self.source).await?, half_removed).await?;
            let mut copies = self.inventory(self.target).await?;
            copies.retain(|item| is_marked(item, &id));
            self.source.place(&copies, &id, OnDifference::Keep).await?;
        }
        self.resume_source().await?;
        self.say("removing the target's copy");
        handover::revoke(self.target.session, self.source.namespace(), &format!("{HANDOVER_PREFIX}{id}")).await?;
        self.target.remove(self.inventory(self.target).await?, |item| is_removable(item, &id)).await?;
        self.target.unmark(&self.inventory(self.target).await?, &id).await?;
        self.drop_record(self.source).await
    }
}
