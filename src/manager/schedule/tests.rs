use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::{
    choice::choose,
    line::{KEPT_FOR, TALLIES_PER_ROUND},
    *,
};
use crate::api::cluster_network::ClusterNetwork;

fn host(memory: &str, change: impl Fn(&mut Value)) -> Candidate {
    let mut host = json!({
        "spec": {"identity": {"keyFingerprint": "f"}},
        "status": {"agent": {"skipInstallation": true}, "capacity": {"cpu": 4, "memory": memory}},
    });
    change(&mut host);
    Candidate::of(&from_value(host).unwrap(), true)
}

/// A free host of the usual size.
pub fn labelled(name: &str, labels: &[(&str, &str)]) -> Candidate {
    let labels = labels.iter().map(|(key, value)| label(key, value)).collect();
    Candidate { name: name.into(), labels, capacity: [4, 8, 8], online: true, ..Candidate::default() }
}

fn in_state(excluded: Unfit, host: &Candidate) -> Candidate {
    Candidate { excluded: Some(excluded), ..host.clone() }
}

pub fn demand(wishes: Value, machine: Value) -> Demand {
    let machine: crate::api::core::Machine = from_value(machine).unwrap();
    let mut demand = Demand::new(&from_value(wishes).unwrap(), &machine);
    demand.zone = Zone { label: names::ZONE.into(), name: machine.spec.failure_domain, advisory: false };
    (demand.group, demand.patient) = ("g".into(), true);
    demand
}

pub fn turn(machine: &str, worker: bool, created: i64) -> Turn {
    Turn { worker, created: Timestamp::from_second(created).ok(), machine: machine.into() }
}

fn line(hosts: impl IntoIterator<Item = Candidate>) -> Line {
    let mut line = Line::default();
    hosts.into_iter().for_each(|host| put(&mut line, host));
    line
}

pub fn put(line: &mut Line, host: Candidate) {
    let claimant = matches!(host.excluded, Some(Unfit::Claimed | Unfit::Releasing)).then_some("old");
    line.host_changed(&host.name.clone(), Some(host), claimant, Instant::now());
}

fn ask(line: &mut Line, machine: &str, demand: &Demand) -> String {
    match line.ask(turn(machine, true, 0), demand) {
        Answer::Take(host) => format!("take {host}"),
        Answer::Await { host, .. } => format!("await {host}"),
        Answer::Nothing { tally } => tally.to_string(),
    }
}

fn choice(hosts: Vec<Candidate>, wishes: Value, zone: &str) -> Result<String, String> {
    choice_for(hosts, wishes, json!({"spec": {"failureDomain": zone}}))
}

fn choice_for(candidates: Vec<Candidate>, wishes: Value, machine: Value) -> Result<String, String> {
    let (mut hosts, demand) = (Hosts::default(), demand(wishes, machine));
    for (host, name) in candidates.into_iter().zip('a'..) {
        hosts.put(Candidate { name: name.to_string().into(), ..host });
    }
    choose(&hosts, &demand).map(|host| host.name.to_string()).ok_or_else(|| tally::tally(&hosts, &demand))
}

#[test]
fn the_smallest_host_that_fits_wins_and_then_the_first_by_name() {
    let hosts = ["64Gi", "8Gi", "16Gi", "16Gi"].map(|memory| host(memory, |_| {})).to_vec();
    assert_eq!(choice(hosts, json!({"minResources": {"memory": "12Gi"}}), ""), Ok("c".into()));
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
        let mut demand = demand(json!({}), json!({}));
        (demand.cluster_ranges, demand.refuses_overlap) = (network.ranges(), refuses_overlap);
        assert_eq!(ask(&mut line(hosts.into_iter().zip(["a", "b"]).map(named)), "m", &demand), expected);
    }
}

#[test]
fn a_machines_zone_and_architecture_are_obeyed() {
    let placed = |zone: &str, architecture: &str| {
        host("8Gi", |host| {
            host["metadata"]["labels"] = json!({names::ZONE: zone});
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
    let tally = "0 of 2 hosts fit: 1 failing preflight (cgroups that Kubernetes 1.35 refuses), 1 failing preflight \
                 (ports in use)";
    assert_eq!(choice("v1.35.0", json!({names::CONTROL_PLANE: ""})), Err(tally.into()));
}

#[test]
fn the_tally_says_why_no_host_fits() {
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
    let tally =
        "0 of 8 hosts fit: 2 claimed, 1 orphaned, 1 pending, 1 offline, 1 cordoned, 2 have under 16Gi of memory";
    assert_eq!(choice(hosts, json!({"minResources": {"memory": "16Gi"}}), ""), Err(tally.into()));
    assert_eq!(choice(vec![], json!({}), ""), Err("0 of 0 hosts fit".into()));
}

fn dealt(zone: &str) -> Demand {
    let mut demand = demand(json!({}), json!({"spec": {"failureDomain": zone}}));
    demand.zone.advisory = true;
    demand
}

#[test]
fn a_control_plane_leaves_its_zone_only_to_spread_or_for_want_of_a_host() {
    let [a1, a2, b1, b2, c1] = ["a1", "a2", "b1", "b2", "c1"].map(|name| labelled(name, &[(names::ZONE, &name[..1])]));
    let sibling = |zone| in_state(Unfit::Claimed, &labelled("sibling", &[(names::ZONE, zone), (GROUP, "g")]));
    let nowhere = labelled("0", &[]);
    let cases = [
        (vec![a1.clone(), b1.clone(), nowhere.clone()], "b", "take b1"),
        (vec![sibling("a"), a2.clone(), c1.clone(), nowhere.clone()], "b", "take c1"),
        (vec![sibling("b"), b2.clone(), c1], "b", "take c1"),
        (vec![sibling("a"), a2], "b", "take a2"),
        (vec![nowhere], "b", "take 0"),
        (vec![a1.clone(), in_state(Unfit::Releasing, &b1)], "b", "await b1"),
        (vec![a1, in_state(Unfit::Claimed, &b1)], "b", "take a1"),
    ];
    for (hosts, zone, expected) in cases {
        assert_eq!(ask(&mut line(hosts), "m", &dealt(zone)), expected);
    }
}

#[test]
fn reuse_waits_only_for_a_host_that_can_come_back() {
    let (own, spare) = (labelled("own", &[(GROUP, "g")]), labelled("a-spare", &[(GROUP, "other")]));
    let releasing = in_state(Unfit::Releasing, &own);
    let cases = [
        (own.clone(), "take own", "take own"),
        (releasing.clone(), "await own", "await own"),
        (Candidate { online: false, ..releasing.clone() }, "take a-spare", "await own"),
        (Candidate { leaving: true, ..in_state(Unfit::Claimed, &own) }, "take a-spare", "await own"),
        // A surge, or a scale-up.
        (in_state(Unfit::Claimed, &own), "take a-spare", "take a-spare"),
        (Candidate { cordoned: true, ..releasing.clone() }, "take a-spare", "take a-spare"),
        (Candidate { needs_installer: true, ..releasing }, "take a-spare", "take a-spare"),
    ];
    for (own, prefer, wait) in cases {
        for (reuse, expected) in [(json!(null), "take a-spare"), (json!("Prefer"), prefer), (json!("Wait"), wait)] {
            let answer =
                ask(&mut line([own.clone(), spare.clone()]), "m", &demand(json!({"hostReuse": reuse}), json!({})));
            assert_eq!(answer, expected, "{reuse} {own:?}");
        }
    }
}

#[test]
fn one_machine_waits_for_each_returning_host_and_not_for_ever() {
    let mut wait = demand(json!({"hostReuse": "Wait"}), json!({}));
    let own = in_state(Unfit::Releasing, &labelled("own", &[(GROUP, "g")]));
    let mut line = line([own, labelled("spare-1", &[]), labelled("spare-2", &[])]);
    assert_eq!([ask(&mut line, "m1", &wait), ask(&mut line, "m2", &wait)], ["await own", "take spare-1"]);
    wait.patient = false;
    assert_eq!(ask(&mut line, "m1", &wait), "take spare-2");
}

#[test]
fn a_released_host_is_kept_for_a_while_for_a_successor_that_does_not_exist_yet() {
    let own = Candidate { to_be_kept: true, ..labelled("own", &[(GROUP, "g")]) };
    let (anyone, successor) = (demand(json!({}), json!({})), demand(json!({"hostReuse": "Wait"}), json!({})));
    let mut line = line([in_state(Unfit::Releasing, &own), own]);
    assert_eq!(ask(&mut line, "stranger", &anyone), "0 of 1 hosts fit: 1 kept for a rollout");
    assert_eq!(ask(&mut line, "successor", &successor), "take own");
    line.leave("successor");
    assert!(line.round(Instant::now()) && line.woken.is_empty());
    assert!(!line.round(Instant::now() + KEPT_FOR + Duration::from_secs(1)));
    assert_eq!(line.woken, ["stranger".into()]);
    assert_eq!(ask(&mut line, "stranger", &anyone), "take own");
}

#[test]
fn a_host_is_being_taken_only_while_it_is_free_and_promised() {
    let host = labelled("a", &[]);
    let mut line = line([host.clone()]);
    assert!(!line.is_being_taken("a"));
    assert_eq!(ask(&mut line, "m", &demand(json!({"hostReuse": "Wait"}), json!({}))), "take a");
    assert!(line.is_being_taken("a"));
    line.set_online("a", false);
    assert!(!line.is_being_taken("a"));
    put(&mut line, host);
    assert!(line.is_being_taken("a"));
    line.leave("m");
    assert!(!line.is_being_taken("a"));
}

#[test]
fn tallies_are_renewed_a_few_at_a_time_and_only_by_a_round() {
    let (host, anyone) = (labelled("h", &[]), demand(json!({}), json!({})));
    let mut line = line([in_state(Unfit::Claimed, &host)]);
    let machines: Vec<_> = (0..=2 * TALLIES_PER_ROUND).map(|number| format!("m{number}")).collect();
    let told = |line: &mut Line, part| machines.iter().filter(|it| ask(line, it, &anyone).contains(part)).count();
    assert_eq!(told(&mut line, "1 claimed"), machines.len());

    put(&mut line, in_state(Unfit::Orphaned, &host));
    put(&mut line, in_state(Unfit::Claimed, &host));
    assert!(!line.round(Instant::now()) && line.woken.is_empty(), "a change that was undone is no news");

    put(&mut line, in_state(Unfit::Orphaned, &host));
    for renewed in [0, TALLIES_PER_ROUND, 2 * TALLIES_PER_ROUND] {
        assert_eq!((told(&mut line, "1 orphaned"), line.woken.len()), (renewed, renewed));
        assert_eq!(line.round(Instant::now()), renewed < 2 * TALLIES_PER_ROUND);
    }
    assert_eq!(told(&mut line, "1 orphaned"), machines.len());
}

#[test]
fn a_burst_among_ten_thousand_hosts_looks_at_one_host_for_each_machine() {
    let fleet = (0..10_000).map(|number| {
        let (name, is_last) = (format!("h{number:05}"), number >= 9000);
        let pick = |last, others| if is_last { last } else { others };
        let labels = [("name", &*name), ("pool", pick("gpu", "plain")), (ARCHITECTURE, pick("arm64", "amd64"))];
        Candidate { capacity: [if is_last { 64 } else { 4 }, 8, 8], ..labelled(&name, &labels) }
    });
    let mut line = line(fleet);
    let shared = |name| line.hosts().get(name).unwrap().labels[1].clone();
    assert!(Arc::ptr_eq(&shared("h00000"), &shared("h08999")));

    for number in 9000..10_000 {
        let name = format!("h{number:05}");
        let wishes = match number % 4 {
            0 => json!({"selector": {"matchLabels": {"pool": "gpu"}}}),
            1 => json!({"selector": {"matchLabels": {"name": name}}}),
            2 => json!({"architecture": "arm64"}),
            _ => json!({"minResources": {"cpu": 8}}),
        };
        let demand = demand(wishes, json!({}));
        assert_eq!(line.hosts().shortlist(&demand, None).next().map(|host| &*host.name), Some(&*name));
        assert_eq!(ask(&mut line, &name, &demand), format!("take {name}"));
    }
}

#[test]
fn a_burst_that_no_index_serves_passes_over_each_host_once() {
    let sized = |name: &str, memory| Candidate { capacity: [4, memory, 8], ..labelled(name, &[]) };
    let mut line = line((0..100).map(|number| sized(&format!("h{number:02}"), if number < 98 { 8 } else { 64 })));
    let big = demand(json!({"minResources": {"memory": 16}}), json!({}));
    assert_eq!(ask(&mut line, "m1", &big), "take h98");
    assert_eq!(line.hosts().shortlist(&big, None).count(), 1);
    // This one ranks before the bookmark.
    put(&mut line, Candidate { capacity: [2, 32, 8], ..labelled("new", &[]) });
    assert_eq!([ask(&mut line, "m2", &big), ask(&mut line, "m3", &big)], ["take new", "take h99"]);
}

#[test]
fn a_go_agent_is_taken_last_and_never_for_the_built_in_installer() {
    let go =
        |name, installs| Candidate { go_agent: Some(GoAgent { installs }), capacity: [0; 3], ..labelled(name, &[]) };
    let mut line = line([go("a-installs", true), go("b-skips", false), labelled("c-ours", &[])]);
    line.set_online("b-skips", false);
    let built_in = demand(json!({"installerRef": {"kind": "K8sInstallerConfigTemplate"}}), json!({}));
    assert_eq!(ask(&mut line, "first", &built_in), "take c-ours");
    assert_eq!(ask(&mut line, "second", &built_in), "take b-skips");
    assert!(ask(&mut line, "third", &built_in).ends_with("(upgrade the agent)"));
    let scripts = demand(json!({"installerRef": {"kind": "OtherInstallerTemplate"}}), json!({}));
    assert_eq!(ask(&mut line, "fourth", &scripts), "take a-installs");
}
