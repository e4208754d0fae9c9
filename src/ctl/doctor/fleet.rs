//! What is stuck among hosts, machines, clusters and certificate requests?

use std::{fmt::Debug, pin::pin};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Resource, api::ListParams};
use serde::de::DeserializeOwned;

use super::{Finding, Level, templates, upgrade};
use crate::{
    api::{
        Object,
        cluster::ByoCluster,
        condition::{
            Condition, Conditions, ETCD_SNAPSHOT_SUCCEEDED, HOST_READY, MATCHES_TEMPLATE, NODE_UP_TO_DATE, PAUSED,
            READY,
        },
        core::{Cluster, Machine},
        host::ByoHost,
        identity,
        machine::ByoMachine,
        maintenance::{ByoMaintenance, RENEWAL_DAYS},
        names,
        reason::Reason,
    },
    client::{self, Diagnose},
    ctl::{
        approve::{self, PendingRequest},
        drain::progress,
        failure::is_unknown_kind,
        hosts,
        output::{age, seconds_since},
        session::{self, Session},
    },
};

/// How long a controller may take to notice something.
const REACTION_SECONDS: i64 = 60;
/// How long a Machine may take to be deleted before that counts as stuck.
const DELETION_SECONDS: i64 = 600;

pub async fn check(session: &Session, kubernetes: Option<&str>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut scope = session.scope().filter(|_| session.namespace_is_chosen);
    if scope.is_none()
        && let Err(error) = session.api_in::<ByoHost>(None).list(&ListParams::default().limit(1)).await
        && error.code() == Some(403)
    {
        scope = Some(&session.namespace);
        findings.push(Finding::of("Other namespaces", Err(error)));
    }
    if let Some(namespace) = scope
        && let Ok(None) = Api::<Namespace>::all(session.client.clone()).get_opt(namespace).await
    {
        let missing = Level::Problem.says("there is no such namespace, so nothing in it was checked");
        return vec![Finding::of(format!("Namespace {namespace}"), Ok(missing.next("kubectl get namespaces")))];
    }
    let now = Timestamp::now();
    findings.extend(survey("ByoHost", session.api_in(scope), |it| host(it, now)).await);
    findings.extend(survey("ByoMachine", session.api_in(scope), |it| byo_machine(it, now)).await);
    findings.extend(survey("ByoCluster", session.api_in(scope), |it| cluster(it, now)).await);
    let jobs = survey("ByoMaintenance", session.api_in(scope), |it: &ByoMaintenance| {
        readiness(it, &it.status.conditions, now)
    });
    findings.extend(jobs.await.into_iter().filter(|finding| finding.level != Level::Ok));
    if let Ok(Some(version)) = client::core_version(&session.client).await {
        let restores = survey("Cluster", session.dynamic_api(scope, &version), restored_cluster).await;
        findings.extend(restores.into_iter().filter(|finding| finding.level == Level::Problem));
        // Only stuck deletions of Machines are reported, so there is no `ok` finding for them.
        let deletions = survey("Machine", session.dynamic_api(scope, &version), |it| machine(it, now)).await;
        findings.extend(deletions.into_iter().filter(|finding| finding.level != Level::Ok));
        findings.extend(templates::check(session, scope, version).await);
    }
    match approve::applicants(session, scope).await {
        Ok(applicants) => findings.extend(applicants.iter().filter_map(|it| request(it, now))),
        Err(error) => findings.push(Finding::of("Certificate requests", Err(error))),
    }
    if let Some(version) = kubernetes {
        findings.extend(upgrade::check(session, scope, version).await);
    }
    findings
}

/// A count of the objects of one kind that are in order, then what there is to say about the others.
async fn survey<K>(kind: &str, api: Api<K>, judge: impl Fn(&K) -> Option<Finding>) -> Vec<Finding>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let about = |object: &K| Some(judge(object)?.about(kind, &format!("{}/{}", object.ns(), object.name())));
    let (mut pages, mut total, mut findings) = (pin!(session::pages(&api, ListParams::default())), 0, Vec::new());
    while let Some(page) = pages.next().await {
        match page {
            Ok(objects) => {
                total += objects.len();
                findings.extend(objects.iter().filter_map(about));
            }
            // The check of the CRDs reports this.
            Err(error) if is_unknown_kind(&error) => return Vec::new(),
            Err(error) => return vec![Finding::of(format!("{kind}s"), Err(error))],
        }
    }
    let stuck = findings.iter().filter(|finding| finding.level == Level::Problem).count();
    let place = api.namespace().map_or("all namespaces".into(), |namespace| format!("namespace {namespace}"));
    let count = if stuck == 0 { Level::Ok } else { Level::Note }.says(format!("{total} in {place}, {stuck} stuck"));
    std::iter::once(Finding::of(format!("{kind}s"), Ok(count))).chain(findings).collect()
}

fn level_of(condition: &Condition) -> Level {
    if hosts::is_fault(condition) { Level::Problem } else { Level::Note }
}

fn readiness(object: &impl Object, conditions: &[Condition], now: Timestamp) -> Option<Finding> {
    let find = |r#type| conditions.iter().find(|condition| condition.r#type == r#type);
    if object.has_paused_annotation() || find(PAUSED).is_some_and(Condition::is_true) {
        return Some(Level::Note.says("paused, so nothing happens to it"));
    }
    let Some(ready) = find(READY) else {
        let overlooked = seconds_since(object.meta().creation_timestamp.as_ref(), now) > REACTION_SECONDS;
        let why = "the manager has not reported on it. Is it down, or limited by --namespace or --watch-filter?";
        return overlooked.then(|| Level::Problem.says(why));
    };
    let since = age(Some(&ready.last_transition_time), now);
    let message = format!("not ready for {since} ({}): {}", ready.reason, ready.message);
    (!ready.is_true()).then(|| level_of(ready).says(message).because(&ready.reason))
}

fn host(host: &ByoHost, now: Timestamp) -> Option<Finding> {
    match readiness(host, &host.status.conditions, now) {
        Some(finding) => Some(Finding { next: hosts::next_command(host), ..finding }),
        None => upkeep(host, now).or_else(|| {
            let reason = Some(host.cordon_reason()).filter(|it| !it.is_empty()).map(|it| format!(": {it}"));
            let cordoned = format!("cordoned, so no new machine claims it{}", reason.unwrap_or_default());
            host.spec.unschedulable.then(|| Level::Note.says(cordoned))
        }),
    }
}

/// What will hurt later on a host that is Ready.
fn upkeep(host: &ByoHost, now: Timestamp) -> Option<Finding> {
    let days_left = |expiry: Timestamp| expiry.duration_since(now).as_hours() / 24;
    if let Some(expiry) = host.status.report.node_certificates_expire_at.filter(|it| days_left(*it) < RENEWAL_DAYS / 2)
    {
        let renew = format!("byohctl host renew-certificates {} -n {}", host.name(), host.ns());
        let message = format!("its control plane's certificates are good only until {expiry}");
        return Some(Level::Problem.says(message).next(renew).because("certificates expire"));
    }
    let failing = host.condition(ETCD_SNAPSHOT_SUCCEEDED).filter(|condition| condition.is_false());
    failing.map(|condition| Level::Problem.says(&condition.message).because(&condition.reason))
}

fn restored_cluster(cluster: &Cluster) -> Option<Finding> {
    cluster.annotation(names::RESTORING_ETCD).filter(|_| cluster.is_paused())?;
    Some(Level::Problem.says("it is paused for `byohctl etcd restore`. Unless that is running, run it again"))
}

fn byo_machine(machine: &ByoMachine, now: Timestamp) -> Option<Finding> {
    let next = match &machine.spec.pick {
        Some(pick) => format!("byohctl host describe {} -n {}", pick.host, machine.ns()),
        None => format!("kubectl describe byomachine {} -n {}", machine.name(), machine.ns()),
    };
    // Ready stays True for as long as the node runs.
    let mut others =
        [HOST_READY, NODE_UP_TO_DATE, MATCHES_TEMPLATE].into_iter().filter_map(|r#type| machine.condition(r#type));
    let other =
        others.find(|it| it.is_false() && (it.r#type != HOST_READY || it.reason == Reason::HostMissing.as_str()));
    let about = |it: &Condition| level_of(it).says(format!("{}: {}", it.reason, it.message)).because(&it.reason);
    let finding = match (readiness(machine, &machine.status.conditions, now), other.map(about)) {
        (Some(ready), Some(other)) if other.level == Level::Problem => {
            Finding { message: format!("{}\n{}", ready.message, other.message), ..other }
        }
        (ready, other) => ready.or(other)?,
    };
    Some(if finding.level == Level::Problem { finding.next(next) } else { finding })
}

fn cluster(cluster: &ByoCluster, now: Timestamp) -> Option<Finding> {
    readiness(cluster, &cluster.status.conditions, now).filter(|_| cluster.annotation(names::MANAGED_BY).is_none())
}

fn machine(machine: &Machine, now: Timestamp) -> Option<Finding> {
    let since = machine.metadata.deletion_timestamp.as_ref();
    let level = if seconds_since(since, now) > DELETION_SECONDS { Level::Problem } else { Level::Note };
    (since.is_some() && machine.spec.infrastructure_ref.kind == "ByoMachine")
        .then(|| progress::deletion(machine))
        .map(|step| level.says(format!("deleting for {}. {step}", age(since, now))).because(&step))
}

fn request(applicant: &PendingRequest, now: Timestamp) -> Option<Finding> {
    let PendingRequest { user, request } = applicant;
    let approval = identity::request_condition(request, "Approved");
    let since = approval.and_then(|it| it.last_update_time.as_ref()).or(request.metadata.creation_timestamp.as_ref());
    let overdue = seconds_since(since, now) > REACTION_SECONDS;
    let refusal = ["Denied", "Failed"].into_iter().find_map(|end| identity::request_condition(request, end));
    let finding = match (applicant.waits_because(), refusal) {
        (Some(why), _) => Level::Problem
            .says(format!("key {} waits: {why}", user.fingerprint))
            .next(applicant.command())
            .because("waits"),
        (_, Some(end)) => Level::Note.says(format!("{}: {}", end.type_, end.message.as_deref().unwrap_or_default())),
        _ if !overdue => return None,
        _ if approval.is_some() => {
            Level::Problem.says("it is approved, but no signer has issued its certificate or token")
        }
        _ => Level::Problem.says("the manager has not decided on it. Is it down, or limited by --namespace?"),
    };
    Some(finding.about("Request of", &format!("{}/{}", user.namespace, user.host)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{api::identity::HostUser, ctl::test_fixtures};

    /// The level of a finding about something from the start of time: soon after, and an hour later.
    fn levels(judge: impl Fn(Timestamp) -> Option<Finding>) -> [Option<Level>; 2] {
        [5, 3600].map(|second| judge(Timestamp::from_second(second).unwrap()).map(|finding| finding.level))
    }

    fn old(conditions: Value) -> Value {
        json!({"metadata": {"creationTimestamp": "1970-01-01T00:00:00Z"}, "status": {"conditions": conditions}})
    }

    const NOTE: Option<Level> = Some(Level::Note);
    const PROBLEM: Option<Level> = Some(Level::Problem);

    #[test]
    fn faults_are_problems_and_waits_are_notes() {
        let ready = |status, reason| test_fixtures::condition("Ready", status, reason);
        let cases = [
            (json!([ready("True", "Available")]), [None, None]),
            (json!([ready("False", "Bootstrapping")]), [NOTE, NOTE]),
            (json!([ready("False", "AgentOffline")]), [PROBLEM, PROBLEM]),
            (
                json!([ready("False", "AgentOffline"), test_fixtures::condition("Paused", "True", "Paused")]),
                [NOTE, NOTE],
            ),
            (json!([]), [None, PROBLEM]),
        ];
        for (conditions, expected) in cases {
            let object = old(conditions);
            assert_eq!(levels(|now| host(&from_value(object.clone()).unwrap(), now)), expected, "{object}");
            assert_eq!(levels(|now| byo_machine(&from_value(object.clone()).unwrap(), now)), expected, "{object}");
            assert_eq!(levels(|now| cluster(&from_value(object.clone()).unwrap(), now)), expected, "{object}");
        }
    }

    #[test]
    fn certificates_are_a_problem_in_their_last_30_days() {
        let mut node = old(json!([test_fixtures::condition("Ready", "True", "Provisioned")]));
        node["status"]["nodeCertificatesExpireAt"] = json!("1970-01-31T00:30:00Z");
        assert_eq!(levels(|now| host(&from_value(node.clone()).unwrap(), now)), [None, PROBLEM]);
    }

    #[test]
    fn what_is_not_ours_is_not_judged() {
        let mut external = old(json!([]));
        external["metadata"]["annotations"] = json!({names::MANAGED_BY: "terraform"});
        assert_eq!(levels(|now| cluster(&from_value(external.clone()).unwrap(), now)), [None, None]);
        for (kind, expected) in [("ByoMachine", [NOTE, PROBLEM]), ("AWSMachine", [None, None])] {
            let going = json!({"metadata": test_fixtures::deleted(), "spec": {"infrastructureRef": {"kind": kind}}});
            assert_eq!(levels(|now| machine(&test_fixtures::machine("a", going.clone()), now)), expected);
        }
    }

    #[test]
    fn requests_that_go_nowhere_are_problems() {
        let cases = [
            (&[][..], [None, PROBLEM]),
            (&[identity::WAITING_CONDITION], [PROBLEM, PROBLEM]),
            (&[identity::WAITING_CONDITION, "Approved"], [None, PROBLEM]),
            (&[identity::WAITING_CONDITION, "Denied"], [NOTE, NOTE]),
        ];
        for (types, expected) in cases {
            let conditions = types.iter().map(|r#type| test_fixtures::condition(r#type, "True", "")).collect();
            let user = HostUser { namespace: "pool".into(), host: "node".into(), fingerprint: "11".into() };
            let applicant = PendingRequest { user, request: from_value(old(conditions)).unwrap() };
            assert_eq!(levels(|now| request(&applicant, now)), expected, "{types:?}");
        }
    }
}
