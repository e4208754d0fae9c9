mod properties;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::{
    diagnosis,
    filter::{ARCHITECTURE, Candidate, FilterReason, GROUP, label},
    index::HostIndex,
    queue::{DIAGNOSES_PER_FLUSH, KEPT_FOR, Priority, ScheduleResult, SchedulingQueue},
    request::{FailureDomain, HostRequest},
    score::choose,
};
use crate::api::{agent_protocol::InstallMode, cluster_network::ClusterNetwork, names};

fn host(memory: &str, change: impl Fn(&mut Value)) -> Candidate {
    let mut host = json!({
        "spec": {"identity": {"keyFingerprint": "f"}},
        "status": {"agent": {"skipInstallation": true}, "capacity": {"cpu": 4, "memory": memory}},
    });
    change(&mut host);
    Candidate::of(&from_value(host).unwrap(), true)
}

/// A free host of the usual size.
fn labelled(name: &str, labels: &[(&str, &str)]) -> Candidate {
    let labels = labels.iter().map(|(key, value)| label(key, value)).collect();
    Candidate { name: name.into(), labels, capacity: [4, 8, 8], online: true, ..Candidate::default() }
}

fn in_state(excluded: FilterReason, host: &Candidate) -> Candidate {
    Candidate { excluded: Some(excluded), ..host.clone() }
}

fn request(requirements: Value, machine: Value) -> HostRequest {
    let machine: crate::api::core::Machine = from_value(machine).unwrap();
    let mut request = HostRequest::new(&from_value(requirements).unwrap(), &machine);
    request.failure_domain =
        FailureDomain { label: names::ZONE.into(), name: machine.spec.failure_domain, advisory: false };
    (request.group, request.may_wait) = ("g".into(), true);
    request
}

fn priority(machine: &str, worker: bool, created: i64) -> Priority {
    Priority { worker, created: Timestamp::from_second(created).ok(), machine: machine.into() }
}

fn queue(hosts: impl IntoIterator<Item = Candidate>) -> SchedulingQueue {
    let mut queue = SchedulingQueue::default();
    hosts.into_iter().for_each(|host| put(&mut queue, host));
    queue
}

fn put(queue: &mut SchedulingQueue, host: Candidate) {
    let claimant = matches!(host.excluded, Some(FilterReason::Claimed | FilterReason::Releasing)).then_some("old");
    queue.host_changed(&host.name.clone(), Some(host), claimant, Instant::now());
}

fn schedule(queue: &mut SchedulingQueue, machine: &str, request: &HostRequest) -> String {
    match queue.schedule(priority(machine, true, 0), request) {
        ScheduleResult::Reserved(host) => format!("take {host}"),
        ScheduleResult::AwaitHost { host, .. } => format!("await {host}"),
        ScheduleResult::Unschedulable { diagnosis } => diagnosis.to_string(),
    }
}

fn choice(hosts: Vec<Candidate>, requirements: Value, failure_domain: &str) -> Result<String, String> {
    choice_for(hosts, requirements, json!({"spec": {"failureDomain": failure_domain}}))
}

fn choice_for(candidates: Vec<Candidate>, requirements: Value, machine: Value) -> Result<String, String> {
    let (mut hosts, request) = (HostIndex::default(), request(requirements, machine));
    for (host, name) in candidates.into_iter().zip('a'..) {
        hosts.put(Candidate { name: name.to_string().into(), ..host });
    }
    choose(&hosts, &request).map(|host| host.name.to_string()).ok_or_else(|| diagnosis::diagnosis(&hosts, &request))
}

#[test]
fn the_smallest_host_that_fits_wins_and_then_the_first_by_name() {
    let hosts = ["64Gi", "8Gi", "16Gi", "16Gi"].map(|memory| host(memory, |_| {})).to_vec();
    assert_eq!(choice(hosts, json!({"minResources": {"memory": "12Gi"}}), ""), Ok("c".into()));
}

#[test]
fn among_equal_hosts_a_prepared_one_wins() {
    let with =
        |memory, versions: &[&str]| host(memory, |host| host["status"]["agent"]["preparedVersions"] = json!(versions));
    for (second, expected) in [
        (with("16Gi", &["1.33.1", "1.34.3"]), "b"),
        (with("16400Mi", &["v1.34.3"]), "b"),
        (with("16Gi", &["1.34.2"]), "a"),
        (with("32Gi", &["1.34.3"]), "a"),
        (in_state(FilterReason::Claimed, &with("16Gi", &["1.34.3"])), "a"),
    ] {
        let machine = json!({"spec": {"version": "v1.34.3+build"}});
        assert_eq!(choice_for(vec![with("16Gi", &[]), second], json!({}), machine), Ok(expected.into()));
    }
}

#[test]
fn a_host_on_the_clusters_own_ranges_is_refused_by_a_new_cluster_and_taken_last_by_any() {
    let on = |memory: &str, cidr: &str| {
        let interface = json!({"macAddr": "", "connected": true, "ipAddrs": ["fe80::1/64", cidr]});
        host(memory, |host| host["status"]["network"] = json!([interface]))
    };
    let network: ClusterNetwork = from_value(json!({"pods": {"cidrBlocks": ["192.168.0.0/16", "fe80::/10"]}})).unwrap();
    let (lan, other_lan, apart) = (on("8Gi", "192.168.1.7/24"), on("8Gi", "192.168.2.7/24"), on("9Gi", "10.0.0.7/24"));
    let overlap = "subnet 192.168.1.0/24, which overlaps the cluster's pod range 192.168.0.0/16 (create the Cluster with \
                   other ranges in spec.clusterNetwork, or set spec.allowNetworkOverlap on the ByoCluster)";
    for (hosts, refuses_overlap, expected) in [
        (vec![&lan], true, format!("0 of 1 hosts fit: 1 on {overlap}")),
        (vec![&other_lan, &lan], true, format!("0 of 2 hosts fit: 2 on networks such as {overlap}")),
        (vec![&lan, &apart], true, "take b".into()),
        (vec![&lan, &apart], false, "take b".into()),
        (vec![&lan], false, "take a".into()),
    ] {
        let named = |(host, name): (&Candidate, &str)| Candidate { name: name.into(), ..host.clone() };
        let mut request = request(json!({}), json!({}));
        (request.cluster_ranges, request.refuses_overlap) = (network.ranges(), refuses_overlap);
        assert_eq!(schedule(&mut queue(hosts.into_iter().zip(["a", "b"]).map(named)), "m", &request), expected);
    }
}

#[test]
fn a_machines_zone_and_architecture_are_obeyed() {
    let placed = |failure_domain: &str, architecture: &str| {
        host("8Gi", |host| {
            host["metadata"]["labels"] = json!({names::ZONE: failure_domain});
            host["status"]["hostinfo"]["architecture"] = json!(architecture);
        })
    };
    let hosts = vec![placed("one", "arm64"), placed("two", "amd64"), placed("two", "arm64")];
    assert_eq!(choice(hosts, json!({"architecture": "arm64"}), "two"), Ok("c".into()));
}

#[test]
fn preflight_is_judged_by_the_machines_version_and_role() {
    let found = |cgroups: &str, ports: &[i32]| {
        let survey = json!({"systemd": true, "cgroups": cgroups, "portsInUse": ports});
        host("8Gi", |host| host["status"]["agent"]["preflight"] = survey.clone())
    };
    let choice = |version: &str, labels: Value| {
        let machine = json!({"metadata": {"labels": labels}, "spec": {"version": version}});
        choice_for(vec![found("v1", &[]), found("v2", &[6443])], json!({}), machine)
    };
    assert_eq!(choice("v1.34.3", json!({names::CONTROL_PLANE: ""})), Ok("a".into()));
    assert_eq!(choice("v1.35.0", json!({})), Ok("b".into()));
    let diagnosis = "0 of 2 hosts fit: 1 failing preflight (cgroups that Kubernetes 1.35 refuses), 1 failing preflight \
                 (ports in use)";
    assert_eq!(choice("v1.35.0", json!({names::CONTROL_PLANE: ""})), Err(diagnosis.into()));
}

#[test]
fn the_diagnosis_says_why_no_host_fits() {
    let holder = json!({"id": "a", "byoMachine": "m", "machine": "m", "cluster": "c", "stage": "Provisioned"});
    let hosts = vec![
        host("64Gi", |host| host["spec"]["claim"] = holder.clone()),
        Candidate { reserved: true, ..host("64Gi", |_| {}) },
        host("64Gi", |host| host["status"]["agent"]["carries"] = holder.clone()),
        host("64Gi", |host| host["status"]["agent"]["labels"] = json!({"not": "copied-yet"})),
        Candidate { online: false, ..host("64Gi", |_| {}) },
        host("64Gi", |host| host["spec"]["unschedulable"] = json!(true)),
        host("8Gi", |_| {}),
        host("4Gi", |_| {}),
    ];
    let diagnosis =
        "0 of 8 hosts fit: 2 claimed, 1 orphaned, 1 pending, 1 offline, 1 cordoned, 2 have under 16Gi of memory";
    assert_eq!(choice(hosts, json!({"minResources": {"memory": "16Gi"}}), ""), Err(diagnosis.into()));
    assert_eq!(choice(vec![], json!({}), ""), Err("0 of 0 hosts fit".into()));
}

fn advisory_request(failure_domain: &str) -> HostRequest {
    let mut request = request(json!({}), json!({"spec": {"failureDomain": failure_domain}}));
    request.failure_domain.advisory = true;
    request
}

#[test]
fn a_control_plane_leaves_its_zone_only_to_spread_or_for_want_of_a_host() {
    let [a1, a2, b1, b2, c1] = ["a1", "a2", "b1", "b2", "c1"].map(|name| labelled(name, &[(names::ZONE, &name[..1])]));
    let sibling = |failure_domain| {
        in_state(FilterReason::Claimed, &labelled("sibling", &[(names::ZONE, failure_domain), (GROUP, "g")]))
    };
    let nowhere = labelled("0", &[]);
    let cases = [
        (vec![a1.clone(), b1.clone(), nowhere.clone()], "b", "take b1"),
        (vec![sibling("a"), a2.clone(), c1.clone(), nowhere.clone()], "b", "take c1"),
        (vec![sibling("b"), b2.clone(), c1], "b", "take c1"),
        (vec![sibling("a"), a2], "b", "take a2"),
        (vec![nowhere], "b", "take 0"),
        (vec![a1.clone(), in_state(FilterReason::Releasing, &b1)], "b", "await b1"),
        (vec![a1, in_state(FilterReason::Claimed, &b1)], "b", "take a1"),
    ];
    for (hosts, failure_domain, expected) in cases {
        assert_eq!(schedule(&mut queue(hosts), "m", &advisory_request(failure_domain)), expected);
    }
}

#[test]
fn reuse_waits_only_for_a_host_that_can_come_back() {
    let (own, spare) = (labelled("own", &[(GROUP, "g")]), labelled("a-spare", &[(GROUP, "other")]));
    let releasing = in_state(FilterReason::Releasing, &own);
    let cases = [
        (own.clone(), "take own", "take own"),
        (releasing.clone(), "await own", "await own"),
        (Candidate { online: false, ..releasing.clone() }, "take a-spare", "await own"),
        (Candidate { leaving: true, ..in_state(FilterReason::Claimed, &own) }, "take a-spare", "await own"),
        // A surge, or a scale-up.
        (in_state(FilterReason::Claimed, &own), "take a-spare", "take a-spare"),
        (Candidate { cordoned: true, ..releasing.clone() }, "take a-spare", "take a-spare"),
        (Candidate { installation: InstallMode::Required, ..releasing }, "take a-spare", "take a-spare"),
    ];
    for (own, prefer, wait) in cases {
        for (reuse, expected) in [(json!(null), "take a-spare"), (json!("Prefer"), prefer), (json!("Wait"), wait)] {
            let result = schedule(
                &mut queue([own.clone(), spare.clone()]),
                "m",
                &request(json!({"hostReuse": reuse}), json!({})),
            );
            assert_eq!(result, expected, "{reuse} {own:?}");
        }
    }
}

#[test]
fn one_machine_waits_for_each_returning_host_and_not_for_ever() {
    let mut wait = request(json!({"hostReuse": "Wait"}), json!({}));
    let own = in_state(FilterReason::Releasing, &labelled("own", &[(GROUP, "g")]));
    let mut queue = queue([own, labelled("spare-1", &[]), labelled("spare-2", &[])]);
    assert_eq!([schedule(&mut queue, "m1", &wait), schedule(&mut queue, "m2", &wait)], ["await own", "take spare-1"]);
    wait.may_wait = false;
    assert_eq!(schedule(&mut queue, "m1", &wait), "take spare-2");
}

#[test]
fn a_released_host_is_kept_for_a_while_for_a_successor_that_does_not_exist_yet() {
    let own = Candidate { to_be_kept: true, ..labelled("own", &[(GROUP, "g")]) };
    let (anyone, successor) = (request(json!({}), json!({})), request(json!({"hostReuse": "Wait"}), json!({})));
    let mut queue = queue([in_state(FilterReason::Releasing, &own), own]);
    assert_eq!(schedule(&mut queue, "stranger", &anyone), "0 of 1 hosts fit: 1 kept for a rollout");
    assert_eq!(schedule(&mut queue, "successor", &successor), "take own");
    queue.remove("successor");
    assert!(queue.flush(Instant::now()) && queue.to_enqueue.is_empty());
    assert!(!queue.flush(Instant::now() + KEPT_FOR + Duration::from_secs(1)));
    assert_eq!(queue.to_enqueue, ["stranger".into()]);
    assert_eq!(schedule(&mut queue, "stranger", &anyone), "take own");
}

#[test]
fn a_host_is_being_claimed_only_while_it_is_free_and_reserved() {
    let host = labelled("a", &[]);
    let mut queue = queue([host.clone()]);
    assert!(!queue.is_being_claimed("a"));
    assert_eq!(schedule(&mut queue, "m", &request(json!({"hostReuse": "Wait"}), json!({}))), "take a");
    assert!(queue.is_being_claimed("a"));
    queue.set_online("a", false);
    assert!(!queue.is_being_claimed("a"));
    put(&mut queue, host);
    assert!(queue.is_being_claimed("a"));
    queue.remove("m");
    assert!(!queue.is_being_claimed("a"));
}

#[test]
fn diagnoses_are_renewed_a_few_at_a_time_and_only_by_a_flush() {
    let (host, anyone) = (labelled("h", &[]), request(json!({}), json!({})));
    let mut queue = queue([in_state(FilterReason::Claimed, &host)]);
    let machines: Vec<_> = (0..=2 * DIAGNOSES_PER_FLUSH).map(|number| format!("m{number}")).collect();
    let reported = |queue: &mut SchedulingQueue, part| {
        machines.iter().filter(|it| schedule(queue, it, &anyone).contains(part)).count()
    };
    assert_eq!(reported(&mut queue, "1 claimed"), machines.len());

    put(&mut queue, in_state(FilterReason::Orphaned, &host));
    put(&mut queue, in_state(FilterReason::Claimed, &host));
    assert!(!queue.flush(Instant::now()) && queue.to_enqueue.is_empty(), "a change that was undone is no news");

    put(&mut queue, in_state(FilterReason::Orphaned, &host));
    for renewed in [0, DIAGNOSES_PER_FLUSH, 2 * DIAGNOSES_PER_FLUSH] {
        assert_eq!((reported(&mut queue, "1 orphaned"), queue.to_enqueue.len()), (renewed, renewed));
        assert_eq!(queue.flush(Instant::now()), renewed < 2 * DIAGNOSES_PER_FLUSH);
    }
    assert_eq!(reported(&mut queue, "1 orphaned"), machines.len());
}

#[test]
fn a_burst_among_ten_thousand_hosts_looks_at_one_host_for_each_machine() {
    let fleet = (0..10_000).map(|number| {
        let (name, is_last) = (format!("h{number:05}"), number >= 9000);
        let pick = |last, others| if is_last { last } else { others };
        let labels = [("name", &*name), ("pool", pick("gpu", "plain")), (ARCHITECTURE, pick("arm64", "amd64"))];
        Candidate { capacity: [if is_last { 64 } else { 4 }, 8, 8], ..labelled(&name, &labels) }
    });
    let mut queue = queue(fleet);
    let shared = |name| queue.hosts().get(name).unwrap().labels[1].clone();
    assert!(Arc::ptr_eq(&shared("h00000"), &shared("h08999")));

    for number in 9000..10_000 {
        let name = format!("h{number:05}");
        let requirements = match number % 4 {
            0 => json!({"selector": {"matchLabels": {"pool": "gpu"}}}),
            1 => json!({"selector": {"matchLabels": {"name": name}}}),
            2 => json!({"architecture": "arm64"}),
            _ => json!({"minResources": {"cpu": 8}}),
        };
        let request = request(requirements, json!({}));
        assert_eq!(queue.hosts().shortlist(&request, None).next().map(|host| &*host.name), Some(&*name));
        assert_eq!(schedule(&mut queue, &name, &request), format!("take {name}"));
    }
}

#[test]
fn a_burst_that_no_index_serves_passes_over_each_host_once() {
    let sized = |name: &str, memory| Candidate { capacity: [4, memory, 8], ..labelled(name, &[]) };
    let mut queue = queue((0..100).map(|number| sized(&format!("h{number:02}"), if number < 98 { 8 } else { 64 })));
    let big = request(json!({"minResources": {"memory": 16}}), json!({}));
    assert_eq!(schedule(&mut queue, "m1", &big), "take h98");
    assert_eq!(queue.hosts().shortlist(&big, None).count(), 1);
    // This one ranks before the bookmark.
    put(&mut queue, Candidate { capacity: [2, 32, 8], ..labelled("new", &[]) });
    assert_eq!([schedule(&mut queue, "m2", &big), schedule(&mut queue, "m3", &big)], ["take new", "take h99"]);
}

#[test]
fn a_go_agent_is_taken_last_and_never_for_the_built_in_installer() {
    let go = |name, known_to_install| Candidate {
        installation: InstallMode::ScriptsOnly { known_to_install },
        no_heartbeats: true,
        capacity: [0; 3],
        ..labelled(name, &[])
    };
    let mut queue = queue([go("a-installs", true), go("b-skips", false), labelled("c-ours", &[])]);
    queue.set_online("b-skips", false);
    let built_in = request(json!({"installerRef": {"kind": "K8sInstallerConfigTemplate"}}), json!({}));
    assert_eq!(schedule(&mut queue, "first", &built_in), "take c-ours");
    assert_eq!(schedule(&mut queue, "second", &built_in), "take b-skips");
    assert!(schedule(&mut queue, "third", &built_in).ends_with("(upgrade the agent)"));
    let scripts = request(json!({"installerRef": {"kind": "OtherInstallerTemplate"}}), json!({}));
    assert_eq!(schedule(&mut queue, "fourth", &scripts), "take a-installs");
}
