use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::{adoption::*, *};
use crate::api::machine::ByoMachine;

const SCRIPT: &str = "BUNDLE_ADDR=example.org/byoh-bundle-ubuntu_20.04.1_x86-64_k8s:v1.26.6\n\
                      : containerd.tar conf.tar; dpkg --purge kubeadm\nif true; then\n\tufw enable\nfi";

/// A host of v0.5.0 with those of its marks whose names are in `marks`.
fn stored(name: &str, marks: &str) -> ByoHost {
    let mut host =
        json!({"metadata": {"name": name, "namespace": "pool"}, "status": {"hostinfo": {"osname": "linux"}}});
    let is_true = json!([{"type": NODE_BOOTSTRAPPED, "status": "True", "lastTransitionTime": "2024-01-01T00:00:00Z"}]);
    for mark in marks.split_whitespace() {
        match mark {
            "label" => host["metadata"]["labels"][names::BYOMACHINE_NAME] = json!("pool.m.1"),
            "abroad" => host["metadata"]["labels"][names::BYOMACHINE_NAME] = json!("other.m.1"),
            "cluster" => host["metadata"]["labels"][names::CLUSTER_NAME] = json!("Not a name"),
            "order" => host["metadata"]["annotations"][names::UNREGISTERING] = json!(""),
            "ref" => host["status"]["machineRef"] = json!({"name": "m.1", "uid": "1"}),
            "secret" => host["spec"]["bootstrapSecret"] = json!({"name": "data"}),
            "node" => host["status"]["conditions"] = is_true.clone(),
            _ => panic!("{mark}"),
        }
    }
    from_value(host).unwrap()
}

fn adopt(name: &str, marks: &str) -> ByoHost {
    adopted(&stored(name, marks), None, "abcdef".into(), Timestamp::UNIX_EPOCH)
}

fn machine(namespace: &str, uid: &str, provider_id: Option<&str>) -> ByoMachine {
    let metadata = json!({"name": "m.1", "namespace": namespace, "uid": uid, "finalizers": [names::MACHINE_FINALIZER]});
    from_value(json!({"metadata": metadata, "spec": {"providerID": provider_id.unwrap_or_default()}})).unwrap()
}

#[test]
fn no_mix_of_marks_frees_what_may_be_in_use_or_releases_what_was_not_ordered() {
    const MARKS: [&str; 6] = ["label", "cluster", "order", "ref", "secret", "node"];
    for bits in 0..1 << MARKS.len() {
        let marks: Vec<_> = (0..MARKS.len()).filter(|index| bits >> index & 1 == 1).map(|index| MARKS[index]).collect();
        let host = adopt("h", &marks.join(" "));
        assert!(is_legacy(&host) && !awaits_adoption(&host));
        let is_free = [&[][..], &["ref"], &["secret"]].contains(&&marks[..]);
        assert_eq!(host.spec.claim.is_none(), is_free, "{marks:?}");
        if let Some(claim) = &host.spec.claim {
            assert_eq!(
                (claim.release.is_some(), claim.bootstrapped),
                (marks.contains(&"order"), marks.contains(&"node"))
            );
            assert!(names::is_object_name(&claim.holder.cluster) && !has_cleaned_up(&host), "{marks:?}");
        }
    }
    let named_by_a_provider_id = adopted(&stored("h", ""), Some("m"), "abcdef".into(), Timestamp::UNIX_EPOCH);
    assert_eq!(named_by_a_provider_id.spec.claim.unwrap().holder.byo_machine, "m");
}

#[test]
fn a_machine_inherits_only_what_was_its_own() {
    let node = Some("byoh://h/x1y2z3");
    let cases = [
        ("label ref secret node", machine("pool", "1", node), true),
        ("label ref secret node", machine("pool", "restored", node), true),
        ("label ref secret node", machine("pool", "1", None), true),
        ("label ref secret node", machine("pool", "namesake", None), false),
        ("label ref secret node", machine("pool", "1", Some("byoh://h2/x1y2z3")), false),
        ("label ref secret node", machine("other", "1", node), false),
        ("abroad ref secret node", machine("other", "1", node), true),
        ("label secret", machine("pool", "1", None), true),
        ("label secret order", machine("pool", "1", None), false),
        ("abroad secret", machine("other", "1", None), false),
        ("label secret", from_value(json!({"metadata": {"name": "m.1", "namespace": "pool"}})).unwrap(), false),
    ];
    for (marks, byo_machine, expected) in cases {
        assert_eq!(was_claimed_for(&byo_machine, &adopt("h", marks)), expected, "{marks} {byo_machine:?}");
    }
    let hosts = [adopt("a", "label secret"), adopt("b", "label ref secret"), adopt("c", "label ref secret node")];
    for last in 0..hosts.len() {
        assert_eq!(host_to_keep(&machine("pool", "1", None), &hosts[..=last]), Some(&hosts[last]));
    }
}

#[test]
fn a_release_is_over_only_when_the_agent_has_no_write_left() {
    let mut host = adopt("h", "label ref secret node order");
    assert!(would_skip_reset(&host));
    (host.metadata.labels, host.metadata.annotations) = (None, None);
    assert!(!has_cleaned_up(&host), "people remove these by hand");
    host.spec.bootstrap_secret = None;
    assert!(has_cleaned_up(&host) && !has_released(&host));
    let mut restarted = json!(host);
    restarted["status"]["conditions"][0]["status"] = Value::from("False");
    restarted["status"]["conditions"][0]["reason"] = Value::from("BootstrapDataSecretUnavailable");
    host.status.machine_ref = None;
    assert!(has_released(&host) && has_released(&from_value(restarted).unwrap()));
}

#[test]
fn only_the_built_in_script_loses_its_firewall_line() {
    assert_eq!(bundle_of_script(SCRIPT), Some("example.org/byoh-bundle-ubuntu_20.04.1_x86-64_k8s:v1.26.6"));
    let spared = without_firewall(SCRIPT);
    assert_eq!(spared, SCRIPT.replace("ufw enable", ": the firewall is left as it is"));
    assert_eq!((without_firewall(&spared), bundle_of_script(&spared)), (spared.clone(), bundle_of_script(SCRIPT)));
    let theirs = SCRIPT.replace("ubuntu_20.04.1", "rocky_9");
    assert_eq!((bundle_of_script(&theirs), without_firewall(&theirs)), (None, theirs.clone()));
}
