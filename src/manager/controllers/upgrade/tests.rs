//! Each row changes one thing of a cluster that is about to go from v1.33.4 to v1.34.3, and gives the decision.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    decide::{Report, Step, SurgeStep, decide, decide_on_surge},
    snapshot::{Group, Member, Rollout, Snapshot},
    with_report,
};
use crate::{
    api::{
        condition::ConditionStatus,
        core::{Machine, MachineSpec},
        names,
        operation::{Operation, OperationPhase, OperationStatus},
        upgrade::UpgradePhase,
    },
    manager::{
        rollout::{NodeConfig, Owner, OwnerRef},
        runtime::ObjectKey,
    },
};

const OLD: &str = "v1.33.4";
const NEW: &str = "v1.34.3";

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn config(version: &str, bootstrap: Value) -> NodeConfig {
    NodeConfig::new(&MachineSpec { version: version.into(), ..MachineSpec::default() }, &bootstrap, &Default::default())
}

fn plain(version: &str) -> NodeConfig {
    config(version, Value::Null)
}

fn with_files(version: &str) -> NodeConfig {
    config(version, json!({"files": [{"path": "/new"}]}))
}

fn with_flag(version: &str) -> NodeConfig {
    config(
        version,
        json!({"joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": [{"name": "v", "value": "4"}]}}}),
    )
}

fn member(name: &str, is_control_plane: bool) -> Member {
    let labels = if is_control_plane { json!({names::CONTROL_PLANE: ""}) } else { json!({}) };
    let conditions = json!([{"type": "NodeReady", "status": "True"}, {"type": "UpToDate", "status": "False"}]);
    let claim = json!({"id": "claim1", "byoMachine": name, "machine": name, "cluster": "c", "kubernetesVersion": OLD});
    Member {
        machine: parse(json!({
            "metadata": {"name": name, "labels": labels}, "spec": {"version": OLD, "providerID": "byoh://h/1"},
            "status": {"conditions": conditions},
        })),
        byo_machine: parse(json!({
            "metadata": {"name": name, "annotations": {names::NODE_CONFIG: json!(plain(OLD)).to_string()}},
            "spec": {"pick": {"host": name, "claimID": "claim1"}},
        })),
        host: parse(json!({
            "metadata": {"name": name}, "spec": {"claim": claim},
            "status": {"agent": {"supportedOperations": ["Prepare", "UpgradeNode"]}},
        })),
        is_online: true,
        own: Some(plain(OLD)),
        is_made_by_init: false,
    }
}

/// The decisions are about the first member of the first group.
struct World(Snapshot);

impl World {
    fn new(members: Vec<Member>) -> Self {
        let kind = if members[0].machine.is_control_plane() { "KubeadmControlPlane" } else { "MachineDeployment" };
        let rollout = json!({"strategy": {"rollingUpdate": {"maxUnavailable": 1}}});
        let object = parse(json!({"metadata": {}, "spec": {"replicas": members.len(), "rollout": rollout}}));
        let owner = Owner { reference: OwnerRef { kind, key: ObjectKey::new("n", "owner") }, object };
        let rollout = Some(Rollout { owner, desired: Ok(plain(NEW)), desired_for_init: None });
        let groups = vec![Group { rollout, size: members.len(), members, hostless: Vec::new() }];
        Self(Snapshot {
            spec: parse(json!({"upgradeStrategy": "InPlace"})),
            has_extension: true,
            groups,
            ..Snapshot::default()
        })
    }

    fn control_plane(size: usize) -> Self {
        Self::new((0..size).map(|index| member(&format!("cp{index}"), true)).collect())
    }

    fn worker() -> Self {
        let mut world = Self::new(vec![member("worker", false)]);
        world.0.groups.push(Group { members: vec![member("cp", true)], ..Group::default() });
        world
    }

    fn group(&mut self) -> &mut Group {
        &mut self.0.groups[0]
    }

    fn first(&mut self) -> &mut Member {
        &mut self.group().members[0]
    }

    fn rollout(&mut self) -> &mut Rollout {
        self.group().rollout.as_mut().unwrap()
    }

    fn wants(&mut self, desired: NodeConfig) -> &mut Self {
        self.rollout().desired = Ok(desired);
        self
    }

    fn steps(&self) -> Vec<Step> {
        decide(&self.0, &self.0.groups[0])
    }

    /// Applies what is decided to the objects, and has the agents answer their new operations like this.
    fn run(&mut self, phase: OperationPhase) -> &mut Self {
        let (steps, now) = (self.steps(), self.0.now);
        for (member, step) in self.group().members.iter_mut().zip(steps) {
            let mut request = |operation: Box<Operation>| {
                let host = member.host.as_mut().unwrap();
                let status =
                    OperationStatus { id: operation.id.clone(), phase, message: "cause".into(), partial: false };
                (host.spec.operation, host.status.report.agent.as_mut().unwrap().operation) =
                    (Some(*operation), Some(status));
            };
            match step {
                Step::Request(operation, _) => request(operation),
                Step::Disrupt(operation, _) => {
                    request(operation);
                    annotate(&mut member.machine, names::DISRUPTED, "");
                }
                Step::Report(report) => member.byo_machine = with_report(&member.byo_machine, Some(report), 1, now),
                _ => {}
            }
        }
        self
    }

    fn prepared(&mut self) -> &mut Self {
        self.run(OperationPhase::Succeeded)
    }

    /// Cluster API begins to update the first member.
    fn begun(&mut self) -> &mut Self {
        let desired = self.rollout().desired.clone().ok();
        let member = self.first();
        annotate(&mut member.machine, "runtime.cluster.x-k8s.io/pending-hooks", "UpdateMachine");
        member.own = desired;
        self
    }

    fn failed(&mut self) -> &mut Self {
        self.prepared().begun().run(OperationPhase::Failed).prepared()
    }

    fn partial(&mut self) -> &mut Self {
        self.first().host.as_mut().unwrap().status.report.agent.as_mut().unwrap().operation.as_mut().unwrap().partial =
            true;
        self
    }

    fn later(&mut self, seconds: i64) -> &mut Self {
        self.0.now += jiff::SignedDuration::from_secs(seconds);
        self
    }

    fn surged(&mut self) -> &mut Self {
        self.group().hostless.push(parse(json!({"metadata": {"name": "surge"}})));
        self.group().size += 1;
        self
    }

    fn edit(&mut self, edit: impl FnOnce(&mut Self)) -> &mut Self {
        edit(self);
        self
    }

    #[track_caller]
    fn decides(&self, expected: &str) {
        let decided = match self.steps().remove(0) {
            Step::Report(Report { phase, message, .. }) => format!("{phase:?}: {message}"),
            Step::Request(operation, _) => format!("Request {}", operation.retries),
            Step::Disrupt(operation, _) => {
                format!("Disrupt {} {:?}", operation.retries, operation.kubernetes_version())
            }
            Step::Finish { node, report } => format!("Finish {:?} {}", report.phase, node.version),
            other => format!("{other:?}"),
        };
        let (start, part) = expected.split_once(" … ").unwrap_or((expected, ""));
        assert!(decided.starts_with(start) && decided.contains(part), "{decided}");
    }

    fn surge_step(&self) -> &'static str {
        match decide_on_surge(&self.0.groups[0], &self.steps()) {
            Some(SurgeStep::StartUpdate(_)) => "start",
            Some(SurgeStep::Delete(_)) => "delete",
            None => "",
        }
    }
}

fn annotate(machine: &mut Machine, key: &str, value: &str) {
    machine.metadata.annotations.get_or_insert_default().insert(key.into(), value.into());
}

fn one() -> World {
    World::control_plane(1)
}

fn make_unhealthy(member: &mut Member) {
    member.machine.status.conditions[0].status = ConditionStatus::False;
}

#[test]
fn all_that_can_fail_comes_before_cluster_api_may_begin() {
    one().edit(|it| it.first().byo_machine.metadata.annotations = None).decides("Record");
    one().decides("Request 0");
    one().run(OperationPhase::Running).decides("Preparing");
    one().prepared().decides("Prepared");
    one().wants(with_flag(OLD)).decides("Prepared");
    one().wants(plain("v1.35.0")).decides("Blocked … one minor");
    one().wants(plain("v1.33.3")).decides("Blocked … downgrade");
    one().edit(|it| it.first().is_online = false).decides("Blocked … offline");
    one().edit(|it| it.first().host = None).decides("Blocked … ByoHost is missing");
    one().edit(|it| it.0.has_extension = false).decides("Blocked … in-place enable");
    one().edit(|it| it.rollout().desired = Err("no template".into())).decides("Blocked … no template");
    let old_agent = |it: &mut World| it.first().host.as_mut().unwrap().status.report.agent = Some(Default::default());
    one().edit(old_agent).decides("Blocked … Upgrade the agent");
    one().run(OperationPhase::Failed).decides("Blocked … cause");
    one().run(OperationPhase::Failed).prepared().later(5).decides("Request 1");
    one().run(OperationPhase::Failed).prepared().later(5).run(OperationPhase::Running).decides("Blocked … cause");
    one().prepared().edit(|it| it.first().machine.status.conditions.truncate(1)).decides("Clear");
    one().prepared().edit(|it| it.0.spec.upgrade_strategy = None).decides("Clear");
    let surges = |it: &mut World| it.rollout().owner.object.data["spec"]["rollout"] = Value::Null;
    World::worker().edit(surges).decides("Blocked … maxUnavailable");
}

#[test]
fn a_node_waits_for_its_turn() {
    let three = || World::control_plane(3);
    three().prepared().decides("Prepared");
    three().prepared().edit(|it| it.group().members[2].is_online = false).decides("Waiting … cp2");
    three().prepared().edit(|it| make_unhealthy(&mut it.group().members[1])).decides("Waiting … cp1");
    three().prepared().edit(|it| make_unhealthy(it.first())).decides("Waiting … cp0");
    three().prepared().begun().edit(|it| make_unhealthy(&mut it.group().members[1])).decides("Waiting … cp1");
    three()
        .prepared()
        .begun()
        .edit(|it| it.group().members.swap(0, 1))
        .decides("Waiting … upgrade of control-plane Machine cp0");
    World::worker().prepared().decides("Waiting … control plane");
    World::worker().prepared().begun().decides("Waiting … control plane");
    let upgraded = |it: &mut World| {
        it.0.groups[1].members[0].host.as_mut().unwrap().spec.claim.as_mut().unwrap().kubernetes_version = NEW.into()
    };
    World::worker().prepared().begun().edit(upgraded).decides("Disrupt");
    let downloads = World::new((0..12).map(|index| member(&format!("w{index}"), false)).collect()).steps();
    assert_eq!(downloads.iter().filter(|step| matches!(step, Step::Request(..))).count(), 10);
}

#[test]
fn a_replacement_is_announced_and_never_costs_the_cluster() {
    let announced = || {
        let mut world = one();
        world.wants(with_files(NEW)).prepared();
        world
    };
    announced()
        .later(599)
        .decides("ReplacementAnnounced … files cannot be made in place. From 1970-01-01T00:10:00Z on");
    announced().later(600).decides("Replacing");
    announced().later(600).wants(with_files(OLD)).decides("ReplacementAnnounced");
    announced().later(600).edit(|it| it.0.spec.endpoint_on_host = true).decides("Blocked … lose the cluster");
    let restarted =
        |it: &mut World| it.rollout().owner.object.data["spec"]["rollout"]["after"] = json!("1970-01-01T00:00:00Z");
    one().wants(plain(OLD)).edit(restarted).decides("ReplacementAnnounced … rollout.after");
    assert_eq!(announced().later(600).surged().surge_step(), "");
}

#[test]
fn the_first_nodes_init_and_join_settings_must_agree() {
    let with_init = |init: NodeConfig| {
        let mut world = one();
        world.first().is_made_by_init = true;
        world.rollout().desired_for_init = Some(init);
        world
    };
    with_init(plain(NEW)).decides("Request");
    with_init(with_flag(NEW)).decides("Blocked … kubeletExtraArgs v");
    with_init(config(NEW, json!({"joinConfiguration": {"nodeRegistration": {"taints": []}}}))).decides("CopyTaints");
}

#[test]
fn the_surge_machine_goes_after_the_update_has_begun_and_before_the_node_is_touched() {
    assert_eq!(one().surged().surge_step(), "");
    assert_eq!(one().prepared().surge_step(), "");
    assert_eq!(one().prepared().surged().surge_step(), "start");
    assert_eq!(
        one()
            .prepared()
            .surged()
            .edit(|it| annotate(&mut it.first().machine, names::UPDATE_IN_PROGRESS, ""))
            .surge_step(),
        ""
    );
    assert_eq!(one().prepared().surged().begun().surge_step(), "delete");
    assert_eq!(one().prepared().surged().begun().edit(|it| it.group().size = 1).surge_step(), "");
    one().prepared().surged().begun().decides("Waiting … surge");
}

#[test]
fn an_update_ends_only_when_the_node_has_it_or_it_is_taken_back() {
    one().begun().decides("Request");
    one().prepared().begun().decides("Disrupt 0 Some");
    one().wants(with_flag(OLD)).begun().decides("Disrupt 0 None");
    one().wants(plain(OLD)).begun().decides("Finish Completed v1.33.4");
    one().wants(with_files(NEW)).begun().decides("Blocked … files");
    one().prepared().begun().run(OperationPhase::Running).wants(plain(OLD)).decides("Upgrading");
    one().prepared().begun().prepared().decides("Finish Completed v1.34.3");
    one().prepared().begun().prepared().wants(plain(OLD)).decides("Finish Completed v1.34.3");
    one().prepared().begun().prepared().edit(|it| make_unhealthy(it.first())).decides("Verifying");
    one().prepared().begun().wants(plain(OLD)).decides("Finish Abandoned v1.33.4");
    one().failed().later(29).decides("Failed … cause");
    one().failed().later(30).decides("Disrupt 1");
    one().failed().later(30).run(OperationPhase::Failed).later(30).decides("Failed … after 1m");
    one().failed().wants(plain(OLD)).decides("Finish Abandoned v1.33.4");
    one().failed().partial().wants(plain(OLD)).decides("Failed");
    one().failed().partial().wants(with_flag(NEW)).decides("Finish Abandoned");
    // Cluster API has been told that it ended, and the change is wanted again.
    one().prepared().edit(|it| it.first().own = Some(plain(NEW))).decides("Disrupt");
    assert_eq!(one().failed().first().byo_machine.upgrade_phase(), Some(UpgradePhase::Failed));
}
