//! Tables of snapshots, and the step that each calls for.

use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    api::{condition::Conditions, core::WatchFilter, names, reason::Reason},
    manager::controllers::machine::placement::Owners,
};

type Change = fn(&mut Snapshot);

const PROVIDER_ID: &str = "byoh://h/abcdef";

fn free_host() -> ByoHost {
    let host = json!({
        "metadata": {"name": "h", "namespace": "n"},
        "spec": {"identity": {"keyFingerprint": "f"}},
        "status": {"agent": {"skipInstallation": true}},
    });
    from_value(host).unwrap()
}

/// A worker with no host, in a cluster that is up.
fn new_machine() -> Snapshot {
    let machine = json!({"metadata": {"name": "m"}, "spec": {"bootstrap": {"dataSecretName": "data"}}});
    let status =
        json!({"infrastructureReady": true, "conditions": [{"type": "ControlPlaneInitialized", "status": "True"}]});
    let cluster = json!({"metadata": {"name": "c"}, "status": status});
    let owners =
        Owners { machine: from_value(machine).unwrap(), cluster: from_value(cluster).unwrap(), ..Owners::default() };
    let byo_machine = from_value(json!({"metadata": {"name": "m", "namespace": "n"}})).unwrap();
    Snapshot::new(byo_machine, owners, WatchFilter::default(), Timestamp::UNIX_EPOCH)
}

fn reserved() -> Snapshot {
    let mut snapshot = new_machine();
    is_scheduled(&mut snapshot, ScheduleResult::Reserved("h".into()));
    snapshot.results.reserved_host = Some(free_host());
    snapshot
}

/// The claim is written, with no Secrets yet.
fn claimed() -> Snapshot {
    let mut snapshot = new_machine();
    snapshot.byo_machine.spec.pick = from_value(json!({"host": "h", "claimID": "abcdef"})).unwrap();
    let host = claim::with_claim(&free_host(), Some(new_claim(&snapshot, "abcdef".into())));
    snapshot.results.claim = Some(ClaimState::Held(Box::new(claim::with_group(host, &snapshot.byo_machine))));
    snapshot.results.connectivity = Connectivity::Online;
    snapshot
}

fn bootstrapping() -> Snapshot {
    let mut snapshot = claimed();
    host(&mut snapshot).spec.bootstrap_secret = Some(Reference::secret("n", "data"));
    agent_reports(&mut snapshot, "Bootstrapping", 0);
    snapshot
}

fn bootstrapped() -> Snapshot {
    let mut snapshot = claimed();
    host(&mut snapshot).spec.claim.as_mut().unwrap().bootstrapped = true;
    agent_reports(&mut snapshot, "Provisioned", 0);
    snapshot
}

fn is_scheduled(snapshot: &mut Snapshot, result: ScheduleResult) {
    snapshot.results.scheduled = Some((Box::default(), result));
}

fn host(snapshot: &mut Snapshot) -> &mut ByoHost {
    let Some(ClaimState::Held(host)) = &mut snapshot.results.claim else { panic!("no host is held") };
    host
}

fn agent_reports(snapshot: &mut Snapshot, stage: &str, resets: i32) {
    let status =
        json!({"id": "abcdef", "byoMachine": "m", "machine": "m", "cluster": "c", "stage": stage, "resets": resets});
    host(snapshot).status.report.agent.as_mut().unwrap().carries = from_value(status).unwrap();
}

fn agent_installs(snapshot: &mut Snapshot) {
    host(snapshot).status.report.agent.as_mut().unwrap().skip_installation = false;
}

fn node(provider_id: &str) -> Node {
    let mut node = Node::default();
    (node.name, node.provider_id) = ("h".into(), provider_id.into());
    node
}

fn nodes_are(snapshot: &mut Snapshot, provider_ids: &[&str]) {
    let nodes = provider_ids.iter().map(|id| node(id)).collect();
    snapshot.results.nodes = Some(NodeLookup::Found { nodes, misidentified: None });
}

fn failure(reason: Reason) -> ConditionUpdate {
    ConditionUpdate::mark_false(reason, "")
}

fn cluster_is_unreachable(snapshot: &mut Snapshot) {
    snapshot.results.nodes = Some(NodeLookup::Unreachable(failure(Reason::WorkloadClusterUnreachable)));
}

fn is_control_plane(snapshot: &mut Snapshot) {
    snapshot.owners.machine.metadata.labels = Some([(names::CONTROL_PLANE.into(), String::new())].into());
}

fn is_not_initialized(snapshot: &mut Snapshot) {
    snapshot.owners.cluster.status.conditions.clear();
    snapshot.results.moved = Some(None);
}

fn has_installer(snapshot: &mut Snapshot) {
    snapshot.byo_machine.spec.requirements.installer_ref = Some(Reference::default());
}

fn has_provider_id(snapshot: &mut Snapshot) {
    snapshot.byo_machine.spec.requirements.provider_id = PROVIDER_ID.into();
}

fn copies_a_label(snapshot: &mut Snapshot) {
    snapshot.byo_machine.spec.requirements.node_labels_from_host = vec!["rack".into()];
    host(snapshot).metadata.labels.get_or_insert_default().insert("rack".into(), "1".into());
}

/// The paths at which two objects differ.
fn changed_fields(path: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old.as_object(), new.as_object()) {
        _ if old == new => Vec::new(),
        (Some(before), Some(after)) if path != "annotations" => {
            let keys: std::collections::BTreeSet<_> = before.keys().chain(after.keys()).collect();
            keys.into_iter().flat_map(|key| changed_fields(key, &old[key], &new[key])).collect()
        }
        _ => vec![path.into()],
    }
}

fn summary(step: &Step) -> String {
    let outcome = |outcome: &Outcome| match outcome {
        Outcome::Waiting(condition) => condition.reason.as_str().into(),
        Outcome::RequeueAfter(condition, delay) => format!("{} for {} s", condition.reason.as_str(), delay.as_secs()),
        other => format!("{other:?}"),
    };
    match step {
        Step::Claim { bootstrap_secret: Some(secret), .. } => format!("Claim with {}", secret.name),
        Step::UpdateHost { old, new } => {
            format!("UpdateHost {}", changed_fields("", &json!(old), &json!(new)).join(" "))
        }
        Step::ChangeNode { change: NodeChange::Link { provider_id, labels }, meanwhile, .. } => {
            format!("Link {provider_id} {labels:?}, then {}", outcome(meanwhile))
        }
        Step::StayQueued(result) => format!("StayQueued {}", outcome(result)),
        Step::Report(result) => outcome(result),
        other => format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
    }
}

#[track_caller]
fn check(start: fn() -> Snapshot, cases: &[(&[Change], &str)]) {
    for (row, (changes, expected)) in cases.iter().enumerate() {
        let mut snapshot = start();
        changes.iter().for_each(|change| change(&mut snapshot));
        assert_eq!(summary(&decide(&snapshot)), *expected, "row {row}");
    }
}

#[test]
fn a_machine_is_scheduled_once_nothing_gates_it() {
    let infrastructure_is_not_ready: Change = |it| it.owners.cluster.status.infrastructure_ready = false;
    let was_unschedulable: Change =
        |it| it.byo_machine.set_condition("Ready", &failure(Reason::BYOHostsUnavailable), Timestamp::UNIX_EPOCH);
    check(
        new_machine,
        &[
            (&[], "Schedule"),
            (&[infrastructure_is_not_ready], "CheckForMove"),
            (&[infrastructure_is_not_ready, |it| it.results.moved = Some(None)], "WaitingForClusterInfrastructure"),
            (&[|it| it.results.moved = Some(Some(failure(Reason::ClusterMoved)))], "ClusterMoved for 5 s"),
            (&[|it| it.owners.machine.spec.bootstrap.data_secret_name.clear()], "WaitingForBootstrapDataSecret"),
            (&[has_provider_id], "ProviderIDWithoutHost"),
            (&[has_installer], "CreateInstallerConfig"),
            (&[has_installer, |it| it.results.installer_config = Some(Ok(()))], "Schedule"),
            (&[has_installer, was_unschedulable], "Schedule"),
            (&[has_installer, |it| it.byo_machine.spec.requirements.skip_installation = true], "Schedule"),
            (
                &[
                    |it| {
                        it.results.installer_config = Some(Err(NoSecret::Unusable(failure(Reason::InstallerUnusable))))
                    },
                    |it| is_scheduled(it, ScheduleResult::Unschedulable { diagnosis: "".into() }),
                ],
                "StayQueued InstallerUnusable for 5 s",
            ),
            (&[|it| it.held_back = Some(Outcome::waiting(Reason::EndpointInUse, ""))], "EndpointInUse"),
            (&[|it| it.owners.machine.spec.provider_id = PROVIDER_ID.into()], "ProviderIDWithoutHost"),
            (
                &[|it| is_scheduled(it, ScheduleResult::Unschedulable { diagnosis: "".into() })],
                "StayQueued BYOHostsUnavailable",
            ),
            (
                &[|it| is_scheduled(it, ScheduleResult::AwaitHost { host: "h".into(), why: "" })],
                "StayQueued WaitingForReturningHost for 60 s",
            ),
        ],
    );
}

#[test]
fn a_machine_that_has_lost_its_pick_gets_its_host_back_and_a_namesake_does_not() {
    let host_has_its_claim: Change = |it| {
        let claim = new_claim(it, it.byo_machine.new_claim_id("random"));
        it.claimed_hosts = vec![claim::with_claim(&free_host(), Some(claim))];
    };
    let is_another_object: Change = |it| it.byo_machine.metadata.uid = Some("another".into());
    let is_released: Change = |it| {
        it.claimed_hosts[0].spec.claim.as_mut().unwrap().release =
            from_value(json!({"requestedAt": "2026-01-01T00:00:00Z"})).unwrap();
    };
    let was_rewritten: Change = |it| it.byo_machine.metadata.generation = Some(3);
    check(
        reserved,
        &[
            (&[host_has_its_claim], "RestorePick"),
            (&[host_has_its_claim, is_released], "FindNodes"),
            (&[host_has_its_claim, is_another_object], "FindNodes"),
            (
                &[host_has_its_claim, is_another_object, |it| it.owners.machine.spec.provider_id = PROVIDER_ID.into()],
                "RestorePick",
            ),
            (&[was_rewritten], "ListClaimedHosts"),
            (&[was_rewritten, |it| it.results.claimed_hosts = Some(Vec::new())], "FindNodes"),
        ],
    );
}

#[test]
fn a_claim_includes_the_bootstrap_data_only_if_no_old_node_can_be_in_the_way() {
    check(
        reserved,
        &[
            (&[], "FindNodes"),
            (&[|it| it.results.nodes = Some(NodeLookup::Connecting)], "StayQueued Unchanged"),
            (&[|it| nodes_are(it, &[])], "Claim with data"),
            (&[|it| nodes_are(it, &[PROVIDER_ID])], "Claim"),
            (&[cluster_is_unreachable], "Claim"),
            (&[is_control_plane], "FindNodes"),
            (&[is_not_initialized, is_control_plane], "Claim with data"),
            (&[is_not_initialized], "FindNodes"),
            (&[is_not_initialized, cluster_is_unreachable], "Claim with data"),
            (&[|it| it.results.reserved_host = None], "StayQueued RequeueNow"),
            (&[|it| it.results.reserved_host.as_mut().unwrap().spec.unschedulable = true], "StayQueued RequeueNow"),
        ],
    );
}

#[test]
fn a_pick_is_verified_before_anything_else() {
    let is_released: Change = |it| {
        host(it).spec.claim.as_mut().unwrap().release =
            from_value(json!({"requestedAt": "2026-01-01T00:00:00Z"})).unwrap();
    };
    check(
        claimed,
        &[
            (&[|it| it.results.claim = None], "VerifyClaim"),
            (&[|it| it.results.claim = Some(ClaimState::Changed)], "Unchanged"),
            (&[|it| it.results.claim = Some(ClaimState::Lost)], "HostMissing"),
            (&[is_released], "HostReleased"),
            (&[|it| host(it).metadata.namespace = Some("other".into())], "ClaimAcrossNamespaces"),
        ],
    );
}

#[test]
fn an_old_node_is_deleted_before_the_agent_gets_the_bootstrap_data() {
    let has_old_node: Change = |it| {
        nodes_are(it, &["byoh://h/before"]);
        agent_reports(it, "Accepted", 0);
    };
    let deletion_fails: Change =
        |it| it.results.old_node = Some(NodeDeletion::Failed(failure(Reason::WorkloadClusterUnreachable)));
    check(
        claimed,
        &[
            (&[], "FindNodes"),
            (&[|it| nodes_are(it, &[])], "UpdateHost bootstrapSecret"),
            (&[|it| it.results.nodes = Some(NodeLookup::Connecting)], "BootstrapDataSecretUnavailable"),
            (&[cluster_is_unreachable], "WorkloadClusterUnreachable"),
            (&[has_old_node], "DeleteOldNode"),
            (&[has_old_node, |it| it.results.old_node = Some(NodeDeletion::Started)], "RemovingOldNode"),
            (&[has_old_node, |it| it.results.old_node = Some(NodeDeletion::Skipped)], "BootstrapDataSecretUnavailable"),
            (&[has_old_node, deletion_fails], "WorkloadClusterUnreachable"),
            // An API server that drops the field, as with outdated CRDs, must not cause a loop.
            (&[|it| nodes_are(it, &[]), |it| it.results.host_updated = true], "BootstrapDataSecretUnavailable"),
        ],
    );
}

#[test]
fn a_node_is_deleted_only_when_the_host_has_confirmed_that_very_version_as_old() {
    let has_node: Change = |it| nodes_are(it, &[""]);
    let has_accepted: Change = |it| agent_reports(it, "Accepted", 0);
    let can_confirm: Change =
        |it| host(it).status.report.agent.as_mut().unwrap().declared_features = crate::api::host::Feature::all();
    let was_asked: Change = |it| host(it).spec.claim.as_mut().unwrap().old_node = node("").version();
    let has_confirmed: Change =
        |it| host(it).status.report.agent.as_mut().unwrap().carries.as_mut().unwrap().old_node = node("").version();
    let node_has_changed: Change = |it| {
        let Some(NodeLookup::Found { nodes, .. }) = &mut it.results.nodes else { panic!("no Node") };
        nodes[0].resource_version = Some("2".into());
    };
    check(
        claimed,
        &[
            // The status is from before the claim, so perhaps from a backup.
            (&[has_node], "BootstrapDataSecretUnavailable"),
            (&[has_accepted, |it| nodes_are(it, &[PROVIDER_ID])], "BootstrapDataSecretUnavailable"),
            (&[has_node, can_confirm, has_accepted], "UpdateHost oldNode"),
            (&[has_node, can_confirm, has_accepted, was_asked], "RemovingOldNode"),
            (&[has_node, can_confirm, has_accepted, was_asked, has_confirmed], "DeleteOldNode"),
            (&[has_node, can_confirm, has_accepted, was_asked, has_confirmed, node_has_changed], "UpdateHost oldNode"),
            (&[can_confirm, has_accepted, was_asked, |it| nodes_are(it, &[])], "UpdateHost bootstrapSecret oldNode"),
        ],
    );
}

#[test]
fn a_failed_bootstrap_is_tried_again_once_its_node_is_gone() {
    let was_reset: Change = |it| agent_reports(it, "Installed", 1);
    check(
        bootstrapping,
        &[
            // The Node of a bootstrap in progress is never deleted.
            (&[|it| nodes_are(it, &[""])], "Bootstrapping"),
            (&[|it| it.results.connectivity = Connectivity::Offline], "AgentOffline"),
            (&[was_reset], "FindNodes"),
            (&[was_reset, |it| nodes_are(it, &[""])], "DeleteOldNode"),
            (&[was_reset, |it| nodes_are(it, &[])], "UpdateHost observedResets"),
            (&[was_reset, cluster_is_unreachable], "UpdateHost observedResets"),
            (&[|it| agent_reports(it, "Finishing", 0)], "UpdateHost bootstrapSecret bootstrapped"),
            (&[has_provider_id], "UpdateHost bootstrapSecret bootstrapped"),
        ],
    );
}

#[test]
fn an_agent_that_installs_gets_the_installers_secret() {
    let has_go_agent: Change = |it| {
        host(it).spec.identity = from_value(json!({"legacy": true, "legacyInstalls": true})).unwrap();
    };
    let has_built_in_installer: Change = |it| {
        it.byo_machine.spec.requirements.installer_ref =
            from_value(json!({"kind": "K8sInstallerConfigTemplate"})).unwrap();
    };
    let is_ready: Change = |it| it.results.installation_secret = Some(Ok(Reference::secret("n", "plan")));
    let is_pending: Change = |it| {
        it.results.installation_secret = Some(Err(NoSecret::Waiting(failure(Reason::InstallationSecretNotAvailable))))
    };
    let is_unusable: Change =
        |it| it.results.installation_secret = Some(Err(NoSecret::Unusable(failure(Reason::InstallerUnusable))));
    check(
        bootstrapping,
        &[
            (&[agent_installs], "GetInstallationSecret"),
            (&[agent_installs, is_ready], "UpdateHost installationSecret"),
            (&[agent_installs, is_pending], "InstallationSecretNotAvailable"),
            (&[agent_installs, is_unusable], "InstallerUnusable for 5 s"),
            (&[agent_installs, |it| host(it).spec.installation_secret = Some(Reference::default())], "Bootstrapping"),
            (&[has_go_agent, has_installer], "GetInstallationSecret"),
            (&[has_go_agent, has_built_in_installer], "LegacyAgent"),
            (&[has_go_agent], "InstallerUnusable"),
        ],
    );
}

#[test]
fn the_node_gets_its_provider_id_and_labels_before_the_machine_is_provisioned() {
    let is_linked: Change = |it| nodes_are(it, &[PROVIDER_ID]);
    let is_misidentified: Change = |it| {
        it.results.nodes =
            Some(NodeLookup::Found { nodes: Vec::new(), misidentified: Some(node("byoh://other/abcdef")) });
    };
    let lacks_group: Change = |it| drop(host(it).metadata.annotations.as_mut().unwrap().remove(names::MACHINE_GROUP));
    let is_paused: Change =
        |it| drop(host(it).metadata.annotations.as_mut().unwrap().insert(names::PAUSED.into(), String::new()));
    check(
        bootstrapped,
        &[
            (&[], "FindNodes"),
            (&[|it| it.results.nodes = Some(NodeLookup::Connecting)], "Unchanged"),
            (&[cluster_is_unreachable], "WorkloadClusterUnreachable"),
            (&[|it| nodes_are(it, &[])], "WaitingForNode"),
            (&[|it| nodes_are(it, &["aws:///i-1", ""])], "Link byoh://h/abcdef {}, then Unchanged"),
            (&[|it| nodes_are(it, &["aws:///i-1"])], "NodeHasOtherProviderID"),
            (&[is_misidentified], "NodeHasOtherProviderID"),
            (&[is_linked], "SetProviderId"),
            (&[is_linked, copies_a_label], r#"Link byoh://h/abcdef {"rack": "1"}, then WaitingForNode"#),
            (&[has_provider_id], "StopWatchingNodes"),
            (&[has_provider_id, copies_a_label], "FindNodes"),
            (&[has_provider_id, lacks_group], "UpdateHost annotations"),
            (&[has_provider_id, lacks_group, is_paused], "StopWatchingNodes"),
        ],
    );
}

#[test]
fn a_message_names_the_value_that_is_wrong() {
    let mut wrong_selector = new_machine();
    let selector = json!({"matchExpressions": [{"key": "pool", "operator": "Is"}]});
    wrong_selector.byo_machine.spec.requirements.selector = from_value(selector).unwrap();
    let mut foreign_node = bootstrapped();
    nodes_are(&mut foreign_node, &["metal://7"]);
    for (snapshot, reason, value) in
        [(wrong_selector, Reason::InvalidSpec, "\"Is\""), (foreign_node, Reason::NodeHasOtherProviderID, "metal://7")]
    {
        let Step::Report(Outcome::Waiting(condition)) = decide(&snapshot) else { panic!("{snapshot:?}") };
        assert!(condition.reason == reason && condition.message.contains(value), "{condition:?}");
    }
}
