//! Has free hosts download the Kubernetes versions of the clusters that set `spec.prepareSpareHosts`, a few at a time.
//! It reconciles a whole namespace, since its clusters share the free hosts.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::context::Context;
use crate::{
    api::{
        Object,
        agent_protocol::InstallMode,
        cluster::ByoCluster,
        core::Machine,
        host::ByoHost,
        machine::HostRequirements,
        operation::{Operation, OperationPhase, OperationType, Prepare, SPARE_HOSTS_REQUESTER},
    },
    manager::{
        runtime::{Action, ObjectKey, Result},
        scheduler::{Candidate, HostRequest},
    },
};

const HOSTS_AT_A_TIME: usize = 3;
/// As many as a host's cache has room for.
const VERSIONS_PER_HOST: usize = 2;
/// For this long a host that has failed keeps its turn, so that a broken mirror is not tried by all hosts at once.
const FIRST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// What some Machines require of a host, and what it would download for them.
#[derive(PartialEq)]
struct Want {
    request: HostRequest,
    prepare: Prepare,
}

#[derive(Default)]
struct Plan {
    /// Each host's new `spec.operation`.
    writes: Vec<(ByoHost, Option<Operation>)>,
    requeue_after: Option<Duration>,
}

pub async fn reconcile(ctx: Arc<Context>, namespace: ObjectKey) -> Result<Action> {
    let mut clusters = ctx.indexes.clusters_with_spares_by_namespace.names(&namespace);
    clusters.sort();
    let clusters = clusters.iter().filter_map(|name| ctx.byo_clusters.get(&namespace.sibling(name)));
    let wants: Vec<_> = clusters.flat_map(|byo_cluster| wants_of(&ctx, &byo_cluster).unwrap_or_default()).collect();
    let mut lacking: BTreeMap<Box<str>, &Prepare> = ctx.scheduler.with_hosts(&namespace.namespace, |hosts| {
        hosts.iter().filter_map(|host| Some((host.name().into(), lacked_by(host, &wants)?))).collect()
    });

    let host = |name: &str| {
        let host = ctx.hosts.get(&namespace.sibling(name));
        host.filter(|host| ctx.manages(host) && !host.is_moving_out() && !host.has_paused_annotation())
    };
    let asked = ctx.indexes.preparing_spares_by_namespace.names(&namespace);
    let asked = asked.iter().filter_map(|name| Some((host(name)?, lacking.remove(name)))).collect();
    let others = lacking.iter().filter_map(|(name, prepare)| Some((host(name)?, *prepare)));
    let plan = decide(asked, others, Timestamp::now());
    for (host, operation) in plan.writes {
        let mut updated = host.clone();
        updated.spec.operation = operation;
        ctx.update_host(&host, &updated).await?;
    }
    Ok(plan.requeue_after.into())
}

/// Those of the cluster's Machines, then those of its templates that have no Machine, at the control plane's version.
fn wants_of(ctx: &Context, byo_cluster: &ByoCluster) -> Option<Vec<Want>> {
    let key = ObjectKey::new(byo_cluster.ns(), byo_cluster.cluster_api_owner("Cluster")?);
    let cluster = ctx.clusters.get(&key)?;
    if cluster.is_paused() || cluster.is_deleting() || !ctx.manages(byo_cluster) {
        return None;
    }
    let (mut wants, mut like_control_plane) = (Vec::new(), Machine::default());
    let mut add = |requirements: &HostRequirements, machine: &Machine| {
        wants.extend(want(byo_cluster, requirements, machine).filter(|want| !wants.contains(want)));
    };
    for byo_machine in ctx.byo_machines_of(&key) {
        let machine = byo_machine.cluster_api_owner("Machine").and_then(|name| ctx.machines.get(&key.sibling(name)));
        let Some(machine) = machine.filter(|machine| !machine.is_deleting()) else { continue };
        add(&byo_machine.spec.requirements, &machine);
        if machine.is_control_plane() {
            like_control_plane.spec.version = machine.spec.version;
        }
    }
    let is_unused =
        |it: &ObjectKey| it.namespace == key.namespace && ctx.indexes.byo_machines_by_template.is_empty_for(it);
    for template in ctx.templates.cache.keys().into_iter().filter(is_unused).filter_map(|it| ctx.templates.get(&it)) {
        if template.cluster_api_owner("Cluster") == Some(cluster.name()) {
            add(&template.spec.template.spec, &like_control_plane);
        }
    }
    Some(wants)
}

/// Only the built-in installer has anything to prepare.
fn want(byo_cluster: &ByoCluster, requirements: &HostRequirements, machine: &Machine) -> Option<Want> {
    let installer = requirements.installer().filter(|it| it.namespace_or(byo_cluster.ns()) == byo_cluster.ns())?;
    let prepare = Prepare {
        kubernetes_version: Some(machine.kubernetes_version()).filter(|version| !version.is_empty())?.into(),
        installer_template: installer.name.clone(),
        mirror: byo_cluster.spec.installer_mirror.clone(),
    };
    let is_built_in = !requirements.has_script_installer() && !requirements.skip_installation;
    is_built_in.then(|| Want { request: HostRequest::new(requirements, machine), prepare })
}

fn lacked_by<'a>(host: &Candidate, wants: &'a [Want]) -> Option<&'a Prepare> {
    let mut versions = BTreeMap::new();
    for want in wants.iter().filter(|want| host.fits(&want.request)) {
        versions.entry(&want.prepare.kubernetes_version).or_insert(want);
    }
    let lacked = versions.into_values().take(VERSIONS_PER_HOST).find(|want| !host.is_prepared_for(&want.request));
    lacked.map(|want| &want.prepare)
}

/// `asked` are the hosts that have our operation, each with what it lacks now. `others` lack something too.
fn decide<'a>(
    asked: Vec<(ByoHost, Option<&'a Prepare>)>,
    others: impl Iterator<Item = (ByoHost, &'a Prepare)>,
    now: Timestamp,
) -> Plan {
    let (mut plan, mut free_turns, mut due) = (Plan::default(), HOSTS_AT_A_TIME, Vec::new());
    for (host, lacked) in asked {
        let Some(operation) = host.spec.operation.as_ref().filter(|it| it.is_for_spare()) else { continue };
        let version = operation.kubernetes_version();
        let Some(lacked) = lacked.filter(|it| Some(it.kubernetes_version.as_str()) == version && can_prepare(&host))
        else {
            plan.writes.push((host, None));
            continue;
        };
        if host.operation_status().is_none_or(|status| status.phase == OperationPhase::Running) {
            free_turns = free_turns.saturating_sub(1);
            continue;
        }
        let age = Duration::try_from(now.duration_since(operation.requested_at.0)).unwrap_or_default();
        let retry_after = FIRST_RETRY.saturating_mul(1 << operation.retries.clamp(0, 16)).min(LONGEST_RETRY);
        if age < FIRST_RETRY {
            free_turns = free_turns.saturating_sub(1);
        }
        match [FIRST_RETRY, retry_after].into_iter().find(|time| age < *time) {
            Some(time) => plan.requeue_after = plan.requeue_after.into_iter().chain([time - age]).min(),
            None => due.push((operation.retries.saturating_add(1), host, lacked)),
        }
    }
    let is_idle = |host: &ByoHost| can_prepare(host) && host.busy_with().is_none();
    let fresh = others.filter(|(host, _)| is_idle(host)).map(|(host, lacked)| (0, host, lacked));
    due.sort_by_key(|(retries, ..)| *retries);
    for (retries, host, lacked) in fresh.chain(due).take(free_turns) {
        let operation = Operation {
            requested_by: SPARE_HOSTS_REQUESTER.into(),
            retries,
            ..Operation::prepare(lacked.clone(), now)
        };
        plan.writes.push((host, Some(operation)));
    }
    plan
}

fn can_prepare(host: &ByoHost) -> bool {
    host.check_operation(OperationType::Prepare).is_ok() && host.agent_features().installation != InstallMode::Skip
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// `asked` is the phase of our operation, its age in seconds, and its retries.
    fn host(name: &str, asked: Option<(&str, i64, i32)>) -> ByoHost {
        let agent = json!({"supportedOperations": ["Prepare"]});
        let mut host = json!({"metadata": {"name": name}, "status": {"agentVersion": "v0.7.0", "agent": agent}});
        if let Some((phase, age, retries)) = asked {
            host["spec"] = json!({"operation": {
                "id": "abcdef", "type": "Prepare", "requestedBy": SPARE_HOSTS_REQUESTER, "retries": retries,
                "requestedAt": Timestamp::from_second(-age).unwrap(), "prepare": {"kubernetesVersion": "v1.34.1"},
            }});
            host["status"]["agent"]["operation"] = json!({"id": "abcdef", "phase": phase});
        }
        from_value(host).unwrap()
    }

    #[test]
    fn a_few_hosts_prepare_at_a_time_and_failures_wait_longer_each_time() {
        let prepare = Prepare { kubernetes_version: "v1.34.1".into(), ..Prepare::default() };
        // The state of host `a`, whether it still lacks the version, how many others do; then the plan.
        for (state, lacks, others, writes, requeue) in [
            (("Running", 900, 0), true, 4, "0:0 1:0", None),
            (("Running", 5, 0), false, 4, "a:removed 0:0 1:0 2:0", None),
            (("Succeeded", 5, 0), false, 0, "a:removed", None),
            (("Succeeded", 5, 0), true, 0, "", Some(55)),
            (("Failed", 5, 3), true, 4, "0:0 1:0", Some(55)),
            (("Failed", 80, 3), true, 4, "0:0 1:0 2:0", Some(400)),
            (("Failed", 480, 3), true, 1, "0:0 a:4", None),
            (("Failed", 480, 3), true, 4, "0:0 1:0 2:0", None),
            (("Failed", 600, i32::MAX), true, 0, "", Some(3000)),
        ] {
            let others = (0..others).map(|number| (host(&number.to_string(), None), &prepare));
            let plan = decide(vec![(host("a", Some(state)), lacks.then_some(&prepare))], others, Timestamp::UNIX_EPOCH);
            let shown = plan.writes.iter().map(|(host, operation)| {
                format!("{}:{}", host.name(), operation.as_ref().map_or("removed".into(), |it| it.retries.to_string()))
            });
            assert_eq!(Vec::from_iter(shown).join(" "), writes, "{state:?}");
            assert_eq!(plan.requeue_after, requeue.map(Duration::from_secs), "{state:?}");
        }
    }
}
