//! From the clusters and hosts that a command names to its plan, and printing that.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{
    args::Choice,
    item::Item,
    management_cluster::ManagementCluster,
    plan::{self, Graph, MoveAction, Plan},
};
use crate::{
    api::{Object, core, names},
    ctl::{
        args::Format,
        failure::Exit,
        output::{self, Columns},
        session::Session,
    },
};

pub fn require(session: &Session, choice: &Choice) -> Result<()> {
    if session.all_namespaces {
        return Err(Exit::Usage.because("this works on one namespace; name it with -n in place of -A"));
    }
    if choice.is_empty() {
        return Err(Exit::Usage.because("say what to take, with --clusters, --selector or --free-hosts"));
    }
    Ok(())
}

/// The Clusters that `--clusters` and `--selector` choose here. A name that was given is included even if it is missing.
pub async fn clusters(management_cluster: &ManagementCluster<'_>, choice: &Choice) -> Result<BTreeSet<String>> {
    let Some(selector) = &choice.selector else { return Ok(choice.clusters.iter().cloned().collect()) };
    Ok(management_cluster
        .select(core::GROUP, "Cluster", selector)
        .await?
        .iter()
        .map(|it| it.name().to_owned())
        .collect())
}

pub fn none_matches(management_cluster: &ManagementCluster, selector: &str) -> anyhow::Error {
    anyhow::anyhow!("no cluster in namespace {} matches {selector}", management_cluster.namespace())
}

pub async fn free_hosts(management_cluster: &ManagementCluster<'_>, choice: &Choice) -> Result<Plan> {
    let Some(selector) = &choice.free_hosts else { return Ok(Plan::new()) };
    let hosts = management_cluster.select(names::GROUP, "ByoHost", selector.as_deref().unwrap_or_default()).await?;
    let free = hosts.into_iter().filter(|host| host.parse().is_some_and(|host| plan::is_free(&host)));
    Ok(free.map(|host| (host, MoveAction::Move)).collect())
}

/// A namespace as it is now, and what becomes of it when some clusters leave.
pub struct Inventory {
    pub other_namespaces: Vec<String>,
    pub inventory: Vec<Item>,
    pub plan: Plan,
}

impl Inventory {
    pub async fn take(management_cluster: &ManagementCluster<'_>, clusters: &[&str]) -> Result<Self> {
        let other_namespaces = management_cluster.class_namespaces(clusters).await?;
        let inventory = management_cluster.inventory(&other_namespaces).await?;
        let (namespace, plan) =
            (management_cluster.namespace(), Graph::new(&inventory).plan(management_cluster.namespace(), clusters));
        if let Some(name) =
            clusters.iter().find(|name| !plan.iter().any(|it| it.0.is_cluster() && it.0.name() == **name))
        {
            bail!("there is no cluster {name} in namespace {namespace}; see `kubectl get clusters -A`");
        }
        Ok(Self { other_namespaces, inventory, plan })
    }

    /// Of what stays, only Clusters, ByoHosts and templates are listed, not the objects that they own.
    pub fn print(&self, session: &Session) -> Result<()> {
        let planned: HashSet<_> = self.plan.iter().map(|(item, _)| item.uid()).collect();
        let stays = |item: &&Item| {
            let is_of_note = item.is_cluster() || (item.owners().is_empty() && !item.is_built_in());
            is_of_note && item.object.ns() == session.namespace && !planned.contains(item.uid())
        };
        let with = |wanted| self.plan.iter().filter(|(_, action)| *action == wanted).map(|(item, _)| item).collect();
        let mut groups: [(_, Vec<_>); 3] = [
            ("move", with(MoveAction::Move)),
            ("copy", with(MoveAction::Copy)),
            ("stay", self.inventory.iter().filter(stays).collect()),
        ];
        for (_, items) in &mut groups {
            items.sort_by_key(|item| (!item.is_cluster(), item.to_string()));
        }
        if session.format != Format::Table {
            let entry = |item: &&Item| {
                let version = &item.kind.resource.api_version;
                json!({"apiVersion": version, "kind": item.kind(), "namespace": item.object.ns(), "name": item.name()})
            };
            let lists: Value =
                groups.iter().map(|(action, items)| (*action, items.iter().map(entry).collect::<Value>())).collect();
            return output::print(output::serialize(&lists, session.format)?);
        }
        let rows = groups
            .iter()
            .flat_map(|(action, items)| items.iter().map(|item| [*action, item.kind(), item.object.ns(), item.name()]));
        let rows = [["ACTION", "KIND", "NAMESPACE", "NAME"]].into_iter().chain(rows);
        output::print(Columns::default().render(rows.map(|row| row.map(String::from).to_vec())))
    }
}
