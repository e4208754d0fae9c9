//! `host drain` and `host remove`.
//!
//! Both delete a host's Machine and leave the rest to Cluster API, the manager and the agent. They keep no state, so
//! running one again picks up wherever the cluster is.

mod heartbeats;
pub mod progress;
mod purge;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use heartbeats::Heartbeats;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use progress::DrainProgress;
use serde_json::json;

use super::{
    args::DrainArgs,
    failure::{self, Exit, Request},
    holding::{ClaimHolders, Core, HostHolders, check_adopted},
    hosts::{self, Found},
    output::{indented, remark, warn},
    session::{self, Session},
    wait::{self, StatusLine},
};
use crate::{
    api::{Object, core::Machine, host::ByoHost, host_state::command, machine::ByoMachine, names, quorum},
    client::Diagnose,
};

const ONLY_CORDONED: &str = "the hosts are cordoned, and nothing else was done";
const SKIP_VOLUMES: &str = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Drain,
    Remove,
    /// Purge the host before it is removed.
    Purge,
}

struct Target {
    found: Found,
    holding: Option<ClaimHolders>,
}

impl Target {
    fn machine(&self) -> Option<&Machine> {
        self.holding.as_ref()?.machine.as_ref()
    }
}

pub async fn run(session: &Session, args: &DrainArgs, goal: Goal) -> Result<()> {
    let found = hosts::find(session, &args.hosts).await?;
    let core = Core::discover(session).await?;
    let mut heartbeats = Heartbeats::default();
    let (targets, confirmed) = plan(core, found, args.force, goal, &mut heartbeats).await?;
    if args.dry_run {
        confirmed.iter().for_each(remark);
        let unchanged = targets.into_iter().map(|target| Ok((target.found, "unchanged (dry run)".into())));
        return hosts::report(session, &args.hosts, unchanged.collect());
    }
    session.confirm(&confirmed)?;

    // All are cordoned first, so that no Machine's replacement lands on another of them. No claim follows a cordon,
    // but one may have come while we asked, and etcd's health may have changed.
    let mut cordoned = Vec::new();
    for target in targets {
        cordoned.push(hosts::set_cordon(session, &target.found.host, true, args.why.reason.as_deref()).await?);
    }
    let (targets, mut consequences) =
        plan(core, cordoned, args.force, goal, &mut heartbeats).await.context(ONLY_CORDONED)?;
    consequences.retain(|consequence| !confirmed.contains(consequence));
    session.confirm(&consequences).context(ONLY_CORDONED)?;

    let (mut started, mut outcomes) = (Vec::new(), Vec::new());
    for target in targets {
        match delete_machine(core, &target, args.force).await {
            Ok(()) => started.push((hosts::title(session, &target.found.host), target)),
            Err(error) => outcomes.push(Err(error)),
        }
    }
    let finish = async |target, status_line: &mut StatusLine| {
        let found = follow(core, target, goal, status_line).await?;
        match goal {
            Goal::Drain => drained(found),
            Goal::Remove => remove(session, found).await,
            Goal::Purge => remove(session, purge::run(session, found, status_line).await?).await,
        }
    };
    outcomes.extend(wait::each(started, args.wait_args.timeout, finish).await);
    hosts::report(session, &args.hosts, outcomes)
}

/// Who holds each host and what is about to be destroyed, or a refusal of the whole command.
async fn plan(
    core: Core<'_>,
    found: Vec<Found>,
    force: bool,
    goal: Goal,
    heartbeats: &mut Heartbeats,
) -> Result<(Vec<Target>, Vec<String>)> {
    let (mut targets, mut consequences, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
    for found in found {
        let title = hosts::title(core.session, &found.host);
        let holdings = core.holdings(&found.host).await?;
        match decide(&found.host, &holdings, force, goal) {
            Ok(these) => consequences.extend(these.into_iter().map(|consequence| format!("{title}: {consequence}."))),
            Err(why) => refusals.push(Exit::Refused.because(format!("{title} is not drained: {why}"))),
        }
        targets.push(Target { found, holding: holdings.claim });
    }
    for quorum_risk in hazards(core, &targets, heartbeats).await? {
        if force {
            consequences.push(format!("warning: {quorum_risk}."));
        } else {
            let remedy = "Add or repair control-plane machines first, drain one host at a time, or give --force";
            refusals.push(Exit::Refused.because(format!("{quorum_risk}. {remedy}")));
        }
    }
    failure::all(refusals)?;
    Ok((targets, consequences))
}

/// What will be destroyed on this host, or why it must be left alone.
fn decide(host: &ByoHost, holdings: &HostHolders, force: bool, goal: Goal) -> Result<Vec<String>, String> {
    check_adopted(host)?;
    holdings.check_settled(host)?;
    let mut consequences = Vec::new();
    match holdings.claim.as_ref().map(|holding| (&holding.byo_machine, &holding.machine)) {
        Some((_, Some(machine))) if force || !machine.is_deleting() => {
            let role = if machine.is_control_plane() { "control-plane" } else { "worker" };
            let pods = if force { "without evicting its pods" } else { "after evicting its pods" };
            let (name, cluster) = (machine.name(), &machine.spec.cluster_name);
            consequences
                .push(format!(
                "its node will be wiped, unlike with `kubectl drain`: {role} Machine {name} of cluster {cluster} will be \
                 deleted {pods}, and the host reset"
            ));
        }
        Some((Some(byo_machine), None)) if !byo_machine.is_deleting() => {
            return Err(format!(
                "ByoMachine {0} holds it but has no Machine. Restore that, or run `kubectl delete byomachine {0} -n {1}` \
                 and then {2}",
                byo_machine.name(),
                byo_machine.ns(),
                command("release", host)
            ));
        }
        _ => {}
    }
    let held = holdings.claim.as_ref().is_some_and(|holding| holding.byo_machine.is_some());
    if goal == Goal::Purge {
        purge::check(host, held)?;
        consequences.push(purge::CONSEQUENCE.into());
    }
    if goal != Goal::Drain {
        consequences.push("its ByoHost will be deleted, which revokes its agent's access".into());
        let requested = host.spec.claim.as_ref().is_some_and(|claim| claim.release.is_some());
        if progress::is_unreset(host) && hosts::is_offline(host) {
            consequences.push("its agent is offline, so the host will not be reset".into());
        } else if progress::is_unreset(host) && !held && !requested {
            consequences.push(format!("the host will not be reset; {} does that", command("release", host)));
        }
    }
    Ok(consequences)
}

async fn hazards(core: Core<'_>, targets: &[Target], heartbeats: &mut Heartbeats) -> Result<Vec<String>> {
    let mut leaving: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for machine in targets.iter().filter_map(Target::machine).filter(|it| it.is_control_plane() && !it.is_deleting()) {
        leaving.entry((machine.ns(), &machine.spec.cluster_name)).or_default().push(machine.name());
    }
    let mut hazards = Vec::new();
    for ((namespace, cluster), leaving) in leaving {
        let listed = session::list(&core.machines(namespace), ListParams::default().labels(names::CONTROL_PLANE)).await;
        let mut control_plane = listed.to("list control-plane Machines")?;
        control_plane.retain(|machine| machine.spec.cluster_name == *cluster);
        // The conditions alone may be enough to refuse, which spares the wait.
        let mut risk = quorum::quorum_risk(&control_plane, &leaving, &[]);
        if risk.is_none() {
            risk =
                quorum::quorum_risk(&control_plane, &leaving, &heartbeats.silent(core.session, &control_plane).await);
        }
        hazards.extend(risk.map(|cost| format!("cluster {cluster} {cost}")));
    }
    Ok(hazards)
}

fn exactly(object: &impl Object) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: object.meta().uid.clone(), resource_version: None })
}

async fn delete_machine(core: Core<'_>, target: &Target, force: bool) -> Result<()> {
    let Some(machine) = target.machine() else { return Ok(()) };
    let (api, name) = (core.machines(machine.ns()), machine.name());
    let deletion = async {
        if force {
            let skip = json!({"metadata": {"uid": machine.metadata.uid, "annotations": {names::EXCLUDE_NODE_DRAINING: "", SKIP_VOLUMES: ""}}});
            api.patch(name, &PatchParams::default(), &Patch::Merge(skip)).await?;
        }
        if !machine.is_deleting() {
            api.delete(name, &exactly(machine)).await?;
        }
        Ok::<_, kube::Error>(())
    };
    match deletion.await {
        Err(error) if error.is_not_found() => Ok(()),
        outcome => outcome.to(format!("delete Machine {name} of {}", target.found.host.name())),
    }
}

/// Waits until no ByoMachine holds the host, and returns the host as it then is.
async fn follow(core: Core<'_>, target: Target, goal: Goal, status_line: &mut StatusLine) -> Result<Found> {
    let Target { mut found, holding: Some(mut holding) } = target else { return Ok(target.found) };
    let (name, namespace, holder) = (found.host.name().to_owned(), found.host.ns(), holding.holder.clone());
    let uid = holding.machine.as_ref().map(|machine| machine.metadata.uid.clone());
    let mut host_states = hosts::follow(core.session, &found.host);
    let mut byo_machines = wait::follow(core.session.api::<ByoMachine>(namespace), &holder.byo_machine);
    let mut machines = wait::follow(core.machines(namespace), &holder.machine);
    while let DrainProgress::Waiting(state) = progress::of(&found.host, &holding, goal) {
        status_line.say(state);
        tokio::select! {
            host = host_states.try_next() => {
                found = host?.flatten().with_context(|| format!("someone else deleted the ByoHost {name}"))?;
            }
            byo_machine = byo_machines.try_next() => {
                holding.byo_machine = byo_machine?.flatten().filter(|it| it.picked(&name, &holder));
            }
            machine = machines.try_next() => {
                holding.machine = machine?.flatten().filter(|it| Some(&it.metadata.uid) == uid.as_ref());
            }
        }
    }
    Ok(found)
}

fn drained(found: Found) -> Result<(Found, String)> {
    let host = &found.host;
    if !host.spec.unschedulable {
        bail!("{} was uncordoned meanwhile, and may be claimed again", host.name());
    }
    if progress::is_unreset(host) {
        let state = indented(&hosts::state(host), 2);
        return Err(Exit::NeedsAttention.because(format!("{} has no machine, but was not reset. {state}", host.name())));
    }
    let result = format!("drained; {} offers it again", command("uncordon", host));
    Ok((found, result))
}

async fn remove(session: &Session, found: Found) -> Result<(Found, String)> {
    let (host, name) = (&found.host, found.host.name());
    match hosts::api(session, Some(host.ns())).delete(name, &exactly(host)).await {
        Err(error) if error.is_not_found() => {}
        deletion => drop(deletion.to(format!("delete host {name}"))?),
    }
    if progress::is_unreset(host) {
        warn(format!("{name} was not reset, and may still run as a node. Run `byoh-hostagent reset` on it"));
    }
    Ok((found, "removed".into()))
}

#[cfg(test)]
mod tests {
    use super::{super::test_fixtures::*, *};

    fn decision(holding: ClaimHolders, force: bool, goal: Goal) -> Result<String, String> {
        let host = host(json!({"spec": {"claim": claim("a")}, "status": agent_with_claim("a")}));
        decide(&host, &HostHolders { claim: Some(holding), stray: None }, force, goal).map(|lines| lines.join("\n"))
    }

    #[test]
    fn only_new_destruction_is_asked_about() {
        let resumed = || ClaimHolders { machine: Some(machine("a", json!({"metadata": deleted()}))), ..held("a") };
        assert!(decision(held("a"), false, Goal::Drain).unwrap().contains("after evicting"));
        assert_eq!(decision(resumed(), false, Goal::Drain).unwrap(), "");
        assert!(decision(resumed(), true, Goal::Drain).unwrap().contains("without evicting"));
        assert_eq!(decision(unheld("a"), true, Goal::Drain).unwrap(), "");
        assert!(decision(unheld("a"), false, Goal::Remove).unwrap().contains("will not be reset"));
        assert!(!decision(held("a"), false, Goal::Remove).unwrap().contains("will not be reset"));
    }

    #[test]
    fn force_overrides_neither_a_pause_nor_a_missing_machine() {
        let paused = machine("a", json!({"metadata": {"annotations": {names::PAUSED: ""}}}));
        for (machine, why) in [(Some(paused), "is paused"), (None, "has no Machine")] {
            assert!(decision(ClaimHolders { machine, ..held("a") }, true, Goal::Remove).unwrap_err().contains(why));
        }
    }
}
