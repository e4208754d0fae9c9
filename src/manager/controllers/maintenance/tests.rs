use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::{
    job::{self, Target},
    work::{Node, Work},
};
use crate::api::{
    maintenance::{Action, ByoMaintenance, Failure, HostState, Lock, LockStage},
    names,
};

fn noon() -> Timestamp {
    "2026-01-01T12:00:00Z".parse().unwrap()
}

fn job(fields: Value) -> ByoMaintenance {
    let mut spec = json!({"action": "Reboot", "selector": {}});
    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    from_value(json!({"metadata": {"name": "job"}, "spec": spec})).unwrap()
}

fn night() -> Value {
    json!({"window": {"start": "22:00", "end": "04:00"}})
}

/// A letter for each host: free, worker, control plane of cluster a or b, running, offline node, or skipped.
fn targets(letters: &str) -> Vec<Target> {
    let target = |(number, letter): (usize, char)| Target {
        name: format!("{letter}{number}"),
        is_node: letter != 'f',
        control_plane_of: "ab".contains(letter).then(|| letter.into()),
        activity: (letter == 'r').then(String::new),
        skip: (letter == 's').then(|| (HostState::NotRequired, String::new())),
        obstacle: (letter == 'o').then(String::new),
        is_out_of_service: letter == 'o',
    };
    letters.chars().enumerate().map(target).collect()
}

fn plan(job: &ByoMaintenance, letters: &str) -> String {
    let plan = job::decide(job, targets(letters), noon());
    format!("{:?} {}", plan.status.phase.unwrap(), plan.start.join(" ")).trim().into()
}

#[test]
fn a_job_starts_within_its_budget_and_on_one_member_of_a_control_plane() {
    let agent = json!({"url": "/agent", "sha256": {"amd64": "a".repeat(64)}});
    for (spec, hosts, expected) in [
        (json!({}), "awf", "Running f2"),
        (json!({}), "aw", "Running w1"),
        (json!({}), "rw", "Running"),
        (json!({}), "ow", "Waiting"),
        (json!({"maxUnavailable": 2}), "oww", "Running w1"),
        (json!({"maxUnavailable": "50%"}), "wwwww", "Running w0 w1"),
        (json!({"maxUnavailable": 9}), "aabbw", "Running w4 a0 b2"),
        (json!({"maxUnavailable": 2, "action": "UpgradeAgent", "agent": agent}), "oaa", "Running a1 a2"),
        (json!({"paused": true}), "w", "Paused"),
        (json!({"maxUnavailable": 0}), "w", "Failed"),
        (night(), "w", "Waiting"),
        (json!({}), "", "Waiting"),
        (json!({}), "s", "Succeeded"),
        (json!({"standing": true}), "s", "Idle"),
    ] {
        assert_eq!(plan(&job(spec.clone()), hosts), expected, "{spec} on {hosts}");
    }
}

#[test]
fn a_job_stops_at_a_failure_and_does_no_host_twice() {
    let (fresh, mut progress) = (job(json!({})), job(json!({})).progress());
    progress.add_done("w0");
    assert_eq!(["w", "ww"].map(|it| plan(&fresh.with_progress(&progress), it)), ["Succeeded", "Running w1"]);

    progress.failure = Some(Failure { host: "w1".into(), message: "no".into(), retry: 0 });
    let mut failed = fresh.with_progress(&progress);
    assert_eq!(plan(&failed, "www"), "Failed");
    failed.spec.retry = 1;
    assert_eq!(plan(&failed, "www"), "Running w1");
    failed.spec.action = Action::RenewCertificates;
    assert_eq!(plan(&failed, "www"), "Running w0");

    (progress.failure, progress.completed) = (None, true);
    assert_eq!(plan(&fresh.with_progress(&progress), "ww"), "Succeeded");
}

/// A healthy node whose Machine is marked, with the agent's answer to the lock's operation.
fn work(stage: LockStage, answer: Option<&str>) -> Work {
    let is_asked = matches!(stage, LockStage::Operating { .. });
    let operation = is_asked.then(|| json!({"id": "op", "type": "Reboot", "requestedAt": noon()}));
    let answer = answer.map(|phase| json!({"id": "op", "phase": phase}));
    let agent = json!({"supportedOperations": ["Reboot"], "operation": answer});
    let machine = from_value(json!({"metadata": {"annotations": {names::DISRUPTED: "job"}}})).unwrap();
    let (maintenance, revision, operation_id) = ("job".into(), String::new(), "op".into());
    Work {
        now: noon(),
        host: from_value(json!({"spec": {"operation": operation}, "status": {"agent": agent}})).unwrap(),
        lock: Lock { maintenance, revision, action: Action::Reboot, operation_id, stage },
        job: Some(job(json!({}))),
        is_online: true,
        is_paused: false,
        obstacle: None,
        node: Some(Node { machine, is_healthy: true, ..Node::default() }),
    }
}

#[test]
fn a_locked_host_goes_on_or_is_put_back_in_service() {
    use LockStage::{Draining, Returning};
    let operating = |deadline| LockStage::Operating { deadline, etcd_container: None };
    let (in_time, overdue) = (|| operating(Timestamp::MAX), || operating(Timestamp::UNIX_EPOCH));
    type Change = fn(&mut Work);
    let (unchanged, paused): (Change, Change) = (|_| {}, |it| it.is_paused = true);
    let unhealthy: Change = |it| it.node.as_mut().unwrap().is_healthy = false;
    let cases: [(_, _, Change, _); 23] = [
        (Draining, None, |it| it.node = Some(Node::default()), "Mark"),
        (Draining, None, unchanged, "Request"),
        (Draining, None, unhealthy, "Request"),
        (Draining, None, |it| it.node = None, "Request"),
        (Draining, None, paused, "Wait"),
        (Draining, None, |it| it.job = None, "WindDown"),
        (Draining, None, |it| it.job = Some(job(json!({"paused": true}))), "WindDown"),
        (Draining, None, |it| it.job = Some(job(night())), "WindDown"),
        (Draining, None, |it| it.job = Some(job(json!({"selector": null, "hosts": ["other"]}))), "WindDown"),
        (Draining, None, |it| it.obstacle = Some("no quorum".into()), "WindDown"),
        (in_time(), None, unchanged, "Wait"),
        (in_time(), Some("Running"), |it| it.job = None, "Wait"),
        (in_time(), Some("Running"), |it| it.host.spec.operation = None, "WindDown"),
        (in_time(), Some("Failed"), unchanged, "Fail"),
        (in_time(), Some("Succeeded"), unhealthy, "Wait"),
        (in_time(), Some("Succeeded"), unchanged, "Verify"),
        (overdue(), Some("Running"), unchanged, "Fail"),
        (overdue(), Some("Running"), paused, "Wait"),
        (overdue(), Some("Succeeded"), unchanged, "Verify"),
        (Returning, Some("Running"), unchanged, "Wait"),
        (Returning, Some("Failed"), unhealthy, "Wait"),
        (Returning, Some("Failed"), |it| it.job = None, "Unlock"),
        (Returning, None, |it| it.node = None, "Unlock"),
    ];
    for (row, (stage, answer, change, expected)) in cases.into_iter().enumerate() {
        let mut work = work(stage, answer);
        change(&mut work);
        let step = format!("{:?}", work.decide());
        assert!(step.starts_with(expected), "row {row}: {step}");
    }
}
