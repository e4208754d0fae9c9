//! `move`, `handover` and `backup`: taking clusters to another management cluster, with no node touched.

pub mod args;
pub mod backup;
mod checks;
mod choice;
mod dependants;
pub mod handover;
mod item;
mod management_cluster;
mod plan;
mod references;
mod transfer;
mod writes;

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail};
use serde_json::json;

use self::{
    args::{MoveArgs, TargetArgs},
    choice::Inventory,
    handover::Route,
    management_cluster::ManagementCluster,
    transfer::Transfer,
};
use super::{
    args::Format,
    failure::Exit,
    output::{self, remark, warn},
    session::Session,
    wait,
};
use crate::{
    api::{
        core,
        moving::{MoveRecord, MoveStage},
    },
    client::Backoff,
};

const GO_ON: &str = "Run the same command again to finish the move, or add --rollback to undo it";

fn open_target(source: &Session, args: &TargetArgs) -> Result<Option<Session>> {
    let Some(kubeconfig) = args.to_kubeconfig.clone() else { return Ok(None) };
    source.beside(kubeconfig, args.to_context.clone()).map(Some).context("--to-kubeconfig")
}

fn same_cluster() -> anyhow::Error {
    Exit::Usage.because("--to-kubeconfig names the source itself; name the management cluster to move to")
}

pub async fn run(session: &Session, args: MoveArgs) -> Result<()> {
    if !args.rollback || session.all_namespaces {
        choice::require(session, &args.choice)?;
    }
    let other = open_target(session, &args.target)?.context("--to-kubeconfig is missing")?;
    let (source, target) =
        futures::join!(ManagementCluster::open(session, "source"), ManagementCluster::open(&other, "target"));
    let source = source?;
    if target.is_err() && args.rollback {
        resume_without_target(&source).await?;
    }
    let mut target = target?;
    target.align_with(&source);
    let target_id = management_cluster::cluster_id(&other, "target").await?;
    if management_cluster::cluster_id(session, "source").await? == target_id {
        return Err(same_cluster());
    }
    let hands_over = !args.no_handover && !args.rollback;
    let route = hands_over.then(|| Route::new(session, &other, &args.target, args.timeout)).transpose()?;
    let mut command = Move { source: &source, target: &target, target_id, route, args: &args, results: Vec::new() };
    let outcome = command.run().await;
    if session.format != Format::Table && !args.dry_run {
        output::print(output::serialize(&json!({"results": command.results}), session.format)?)?;
    }
    outcome
}

/// The loss of the target must not leave the source paused. Its copy there was never unpaused.
async fn resume_without_target(source: &ManagementCluster<'_>) -> Result<()> {
    for (record, version) in source.records().await?.into_iter().filter(|(record, _)| !record.has_left()) {
        let (title, lease) = (record.title(), MoveRecord::lease_name(record.cluster.as_deref()));
        Transfer { source, target: source, record, version }.resume_source().await?;
        remark(format!(
            "{title}: resumed in the source. Run this again when the target answers, to remove the copy there; if it \
             is gone for good, run `kubectl delete lease {lease} -n {}`",
            source.namespace()
        ));
    }
    Ok(())
}

struct Move<'a> {
    source: &'a ManagementCluster<'a>,
    target: &'a ManagementCluster<'a>,
    target_id: String,
    route: Option<Route<'a>>,
    args: &'a MoveArgs,
    results: Vec<serde_json::Value>,
}

impl<'a> Move<'a> {
    async fn run(&mut self) -> Result<()> {
        let (records, choice) = (self.source.records().await?, &self.args.choice);
        let mut clusters = choice::clusters(self.source, choice).await?;
        // A selector finds a cluster that has left, wholly or in part, only in the target.
        let arrived = choice::clusters(self.target, choice).await?;
        let recorded = records.iter().filter_map(|(record, _)| record.cluster.clone());
        clusters.extend(recorded.filter(|name| arrived.contains(name)));
        if let Some(selector) = choice.selector.as_ref().filter(|_| clusters.is_empty() && !self.args.rollback) {
            return Err(choice::none_matches(self.source, selector));
        }

        let present = self.source.select(core::GROUP, "Cluster", "").await?;
        let (mut was_undone, mut has_moved) = (false, BTreeSet::new());
        for (record, version) in records {
            let is_chosen = record.cluster.as_ref().map_or(choice.free_hosts.is_some(), |it| clusters.contains(it));
            if record.stage != MoveStage::Moved {
                self.may_take_up(&record, is_chosen)?;
                let mut transfer = Transfer { source: self.source, target: self.target, record, version };
                match self.take_up(&mut transfer).await? {
                    MoveStage::Undoing => was_undone = true,
                    _ => has_moved.extend(transfer.record.cluster),
                }
            } else if is_chosen
                && record.target_id == self.target_id
                && !present.iter().any(|cluster| Some(cluster.name()) == record.cluster.as_deref())
            {
                self.report(&record, "already moved")?;
                has_moved.extend(record.cluster);
            }
        }
        if self.args.rollback {
            return self.end_rollback(was_undone, &has_moved);
        }
        let clusters: Vec<_> = clusters.difference(&has_moved).map(String::as_str).collect();
        if was_undone {
            self.wait_until_settled(&clusters).await?;
        }
        self.check(&clusters).await?;
        if self.args.dry_run {
            return Ok(());
        }
        for name in &clusters {
            self.begin(Some(name), Inventory::take(self.source, &[name]).await?).await?;
        }
        let plan = choice::free_hosts(self.source, choice).await?;
        if !plan.is_empty() {
            self.begin(None, Inventory { other_namespaces: Vec::new(), inventory: Vec::new(), plan }).await?;
        } else if choice.free_hosts.is_some() {
            remark("No free host is left to move");
        }
        Ok(())
    }

    /// One move at a time, since what it shares with the next is settled only at its end.
    fn may_take_up(&self, record: &MoveRecord, is_chosen: bool) -> Result<()> {
        let is_meant = is_chosen || (self.args.rollback && self.args.choice.is_empty());
        if is_meant && record.target_id == self.target_id && !self.args.dry_run {
            return Ok(());
        }
        let flag = record.flag();
        Err(Exit::Refused.because(format!(
            "the move of {} to {} is unfinished. First run `byohctl move {flag} -n {}` with that target's \
             --to-kubeconfig, to finish it, or with --rollback",
            record.title(),
            record.target,
            self.source.namespace()
        )))
    }

    /// Completes an interrupted move, or rolls it back if it is still copying. Returns the last stage.
    async fn take_up(&mut self, transfer: &mut Transfer<'_>) -> Result<MoveStage> {
        let stage = transfer.record.stage;
        if stage == MoveStage::Starting || (stage == MoveStage::Leaving && !self.args.rollback) {
            transfer.finish().await.map_err(unfinished)?;
            self.report(&transfer.record, "moved")?;
        } else {
            transfer.roll_back().await.map_err(unfinished)?;
            if self.args.rollback {
                self.report(&transfer.record, "rolled back")?;
            }
        }
        Ok(transfer.record.stage)
    }

    fn end_rollback(&self, was_undone: bool, has_moved: &BTreeSet<String>) -> Result<()> {
        let advice = "To bring it back, move it with the two kubeconfigs swapped";
        if was_undone {
            has_moved.iter().for_each(|name| warn(format!("cluster {name} had moved already. {advice}")));
        } else if !self.results.is_empty() {
            return Err(Exit::Refused
                .because(format!("the move was past the point of rollback, and has been completed. {advice}")));
        } else {
            remark(format!("There is no unfinished move in namespace {}", self.source.namespace()));
        }
        Ok(())
    }

    /// What a rollback has restored has no status at first.
    async fn wait_until_settled(&self, clusters: &[&str]) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));
        let settling = async {
            while !checks::unsettled(&Inventory::take(self.source, clusters).await?.plan).is_empty() {
                backoff.wait().await;
            }
            Ok(())
        };
        wait::within(self.args.timeout, settling).await.unwrap_or(Ok(()))
    }

    /// Checks all clusters before any is touched.
    async fn check(&self, clusters: &[&str]) -> Result<()> {
        let mut survey = Inventory::take(self.source, clusters).await?;
        survey.plan.extend(choice::free_hosts(self.source, &self.args.choice).await?);
        if self.args.dry_run {
            survey.print(self.source.session)?;
        }
        let mut objections = checks::versions(&survey.plan, self.source, self.target).await?;
        if !self.args.gitops_suspended {
            objections.extend(checks::gitops(&survey.plan));
        }
        objections.extend(checks::conflicts(&survey.plan, &self.target.inventory(&survey.other_namespaces).await?));
        objections.extend(checks::unsettled(&survey.plan));
        objections.extend(checks::hosted_control_planes(&survey.plan));
        objections.extend(dependants::check(self.source, &survey.plan).await?);
        checks::refuse_if_any("nothing was moved", objections)
    }

    async fn begin(&mut self, cluster: Option<&str>, survey: Inventory) -> Result<()> {
        let is_paused = |item: &item::Item| item.is_cluster() && item.object.data["spec"]["paused"] == true;
        let address = self.target.session.config.cluster_url.to_string();
        let record = MoveRecord {
            id: handover::new_id(),
            stage: MoveStage::Copying,
            cluster: cluster.map(Into::into),
            target: self.args.target.server.clone().unwrap_or(address).trim_end_matches('/').into(),
            target_id: self.target_id.clone(),
            was_paused: survey.plan.iter().any(|(item, _)| is_paused(item)),
            other_namespaces: survey.other_namespaces,
        };
        let earlier = self.source.records().await?.into_iter().find(|(it, _)| it.cluster == record.cluster);
        if earlier.as_ref().is_some_and(|(earlier, _)| earlier.stage != MoveStage::Moved) {
            bail!("another byohctl is moving {}", record.title());
        }
        let version = earlier.and_then(|(_, version)| version);
        let mut transfer = Transfer { source: self.source, target: self.target, record, version };
        transfer.enter(MoveStage::Copying).await?;
        if let Err(error) = transfer.copy(&survey.plan, self.route.as_ref(), self.args.timeout).await {
            match transfer.roll_back().await {
                Ok(()) => remark(format!("{} stays in the source, as it was", transfer.record.title())),
                Err(second) => warn(format!("the rollback failed too: {second:#}. {GO_ON}")),
            }
            return Err(error);
        }
        transfer.enter(MoveStage::Leaving).await.map_err(unfinished)?;
        transfer.finish().await.map_err(unfinished)?;
        if transfer.record.was_paused {
            warn(format!("{} was paused, and is paused in the target too", transfer.record.title()));
        }
        self.report(&transfer.record, "moved")
    }

    fn report(&mut self, record: &MoveRecord, result: &str) -> Result<()> {
        self.results.push(json!({"cluster": record.cluster, "result": result}));
        match self.source.session.format {
            Format::Table => output::print(format!("{} {result}", record.title())),
            _ => Ok(()),
        }
    }
}

fn unfinished(error: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("{error:#}\n{GO_ON}")
}
