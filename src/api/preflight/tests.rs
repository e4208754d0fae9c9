use serde_json::{Value, json};

use super::*;

fn check(facts: Value, change: impl Fn(&mut Value)) -> Vec<Finding> {
    let mut preflight = json!({"systemd": true, "cgroups": "v2", "kernel": "6.1.0-18-amd64"});
    preflight.as_object_mut().unwrap().extend(facts.as_object().unwrap().clone());
    let mut report = json!({
        "hostinfo": {"architecture": "arm64"},
        "capacity": {"cpu": "2", "memory": "1700Mi"},
        "agent": {"preflight": preflight},
    });
    change(&mut report);
    findings(&serde_json::from_value(report).unwrap()).unwrap()
}

/// For 1.31 to 1.35: `x` if no machine fits, `c` if only a control plane does not.
fn blocked(findings: &[Finding]) -> String {
    let blocks = |minor, control_plane| blockers(findings, MachineKind { version: Some(Minor(minor)), control_plane });
    let mark = |minor| blocks(minor, false).map(|_| 'x').or(blocks(minor, true).map(|_| 'c')).unwrap_or('.');
    (31..=35).map(mark).collect()
}

#[test]
fn a_fact_blocks_just_the_machines_that_would_fail_on_it() {
    for (facts, expected) in [
        (json!({"systemd": false}), "xxxxx"),
        (json!({"cgroups": ""}), "xxxxx"),
        (json!({"cgroups": "v1"}), "....x"),
        (json!({"cgroups": "v1", "ignored": ["cgroups"]}), "....."),
        (json!({"cgroups": "v1", "ignored": ["ports"]}), "....x"),
        (json!({"missingControllers": ["memory"]}), "xxxxx"),
        (json!({"kernel": "4.18.0-553.el8_10.x86_64"}), ".xx.."),
        (json!({"missingTools": ["conntrack"]}), "x...."),
        (json!({"missingTools": ["iptables"]}), "xx..."),
        (json!({"missingTools": ["losetup"]}), "..xxx"),
        (json!({"missingTools": ["mount"]}), "xxxxx"),
        (json!({"portsInUse": [10250]}), "xxxxx"),
        (json!({"portsInUse": [6443]}), "ccccc"),
        (json!({"etcdData": true}), "ccccc"),
        (json!({"fullFolders": ["/var/lib/kubelet"]}), "xxxxx"),
        (json!({"networkFault": "no address"}), "xxxxx"),
        (json!({"undelegatedControllers": true}), "xxxxx"),
        (json!({"missingModules": ["br_netfilter"]}), "xxxxx"),
        (json!({"stateDirFault": "/var/lib/byoh: Read-only file system"}), "xxxxx"),
        (json!({"rebootRequired": ["eBPF programs"]}), "xxxxx"),
        (json!({"rebootRequired": ["eBPF programs"], "ignored": ["reboot"]}), "....."),
        (json!({"missingTools": ["nft"]}), "....."),
        (json!({"fullCache": true}), "....."),
        (json!({"closedPorts": [10250]}), "....."),
        (json!({"selinuxEnforcing": true}), "....."),
    ] {
        let findings = check(facts.clone(), |_| {});
        assert_eq!((findings.len(), blocked(&findings).as_str()), (1, expected), "{facts}");
        assert_eq!(condition(&findings).is_true(), expected != "xxxxx", "{facts}");
    }
}

#[test]
fn a_small_host_is_no_control_plane() {
    for (resource, amount) in [("cpu", "1"), ("memory", "1699Mi")] {
        assert_eq!(blocked(&check(json!({}), |report| report["capacity"][resource] = amount.into())), "ccccc");
    }
}

#[test]
fn what_an_installer_sees_to_is_a_finding_only_without_one() {
    let checks = |skip: bool| {
        let findings = check(json!({"swap": true, "missingTools": ["kubeadm"]}), |report| {
            report["agent"]["skipInstallation"] = skip.into();
            report["hostinfo"]["architecture"] = "riscv64".into();
        });
        findings.iter().map(|finding| (finding.check, finding.scope.is_some())).collect::<Vec<_>>()
    };
    assert_eq!(checks(false), [(Check::Architecture, true)]);
    assert_eq!(checks(true), [(Check::Tools, false), (Check::Swap, false)]);
}

#[test]
fn the_condition_lists_the_gravest_first() {
    assert_eq!(condition(&check(json!({}), |_| {})), ConditionUpdate::mark_true(Reason::PreflightPassed));
    let condition = condition(&check(json!({"cgroups": "v1", "closedPorts": [6443], "portsInUse": [10250]}), |_| {}));
    let headings: Vec<_> = condition.message.lines().filter_map(|line| line.split(':').next()).collect();
    let expected = ["ports (blocks every machine)", "cgroups (blocks Kubernetes 1.35 and later)", "firewall (warning)"];
    assert_eq!((condition.reason, &headings[..]), (Reason::PreflightFailed, &expected[..]));
}

#[test]
fn versions_are_read_as_people_write_them() {
    for version in ["v1.35.0", "1.35", " V1.35.2+vendor.1 ", "v1.35.0-rc.1"] {
        assert_eq!(version.parse(), Ok(Minor(35)));
    }
    for version in ["", "1", "35", "v2.0.0", "1.x", "1.99999999999"] {
        assert!(version.parse::<Minor>().is_err(), "{version}");
    }
}
