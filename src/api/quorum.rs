//! Whether a cluster's control plane survives the loss of some Machines, for good or for a while. The manager and
//! `byohctl` go by the same rules.

use super::{Object, condition::ConditionStatus, core::Machine, names};

/// The Machine conditions that show a member's health. Each can be outdated, so all that are reported must be True.
/// etcd may be on these hosts even if no controller reports on it, and v1beta1 has no NodeReady.
const HEALTH_CONDITIONS: [&str; 4] = ["EtcdMemberHealthy", "EtcdPodHealthy", "NodeReady", "NodeHealthy"];

/// Judges a member by each of those conditions that any member has.
fn health<'a>(members: &[&Machine], silent: &'a [&str]) -> impl Fn(&Machine) -> bool + use<'a> {
    let is_reported = |sign: &&str| members.iter().flat_map(|it| &it.status.conditions).any(|it| it.r#type == *sign);
    let signs: Vec<_> = HEALTH_CONDITIONS.into_iter().filter(is_reported).collect();
    move |member| {
        let is_true = |sign: &&str| {
            member.status.conditions.iter().any(|it| it.r#type == *sign && it.status == ConditionStatus::True)
        };
        !member.is_deleting() && !silent.contains(&member.name()) && !signs.is_empty() && signs.iter().all(is_true)
    }
}

/// The members of a control plane that are not healthy. One member may be disrupted only while no other is among them.
pub fn unhealthy_members<'a>(control_plane: &[&'a Machine], silent: &[&str]) -> Vec<&'a str> {
    let members: Vec<_> = control_plane.iter().copied().filter(|it| !it.spec.provider_id.is_empty()).collect();
    let is_healthy = health(&members, silent);
    members.into_iter().filter(|member| !is_healthy(member)).map(Object::name).collect()
}

/// Why the member `name` must not be taken out of service for a while now, if it must not. A control plane of one has
/// no quorum to spare, and may be: it could never be maintained otherwise.
pub fn outage_risk(control_plane: &[&Machine], name: &str, silent: &[&str]) -> Option<String> {
    let others = || control_plane.iter().filter(|it| it.name() != name && !it.spec.provider_id.is_empty());
    let runs_etcd = |it: &&Machine| it.status.conditions.iter().any(|it| it.r#type == HEALTH_CONDITIONS[0]);
    if let Some(busy) = others().find(|it| it.is_updating() || it.annotation(names::DISRUPTED).is_some()) {
        Some(format!("Control-plane Machine {} is out of service", busy.name()))
    } else if let Some(other) = unhealthy_members(control_plane, silent).into_iter().find(|it| *it != name) {
        Some(format!("Control-plane Machine {other} is not healthy"))
    } else if others().count() == 1 && others().any(runs_etcd) {
        Some("An etcd of two members has no quorum to spare. Scale the control plane to 3, or to 1".into())
    } else {
        None
    }
}

/// What deleting the Machines named in `leaving` would cost, given all control-plane Machines of their cluster.
/// The hosts of those in `silent` send no heartbeat.
///
/// KubeadmControlPlane takes members out of etcd one at a time, and meanwhile counts every other Machine that is being
/// deleted as an unhealthy member. If that leaves no majority it waits for ever, and a deletion cannot be taken back.
/// So after each removal the healthy members that stay must still be a quorum.
pub fn quorum_risk(control_plane: &[Machine], leaving: &[&str], silent: &[&str]) -> Option<String> {
    let is_leaving = |machine: &Machine| leaving.contains(&machine.name());
    // A providerID is in the spec, so it outlasts a move. A Machine without one has not joined.
    let members: Vec<_> = control_plane.iter().filter(|machine| !machine.spec.provider_id.is_empty()).collect();
    if members.iter().all(|member| is_leaving(member) || member.is_deleting()) {
        return Some("would be left with no control plane".into());
    }
    if !members.iter().any(|member| is_leaving(member)) {
        return None;
    }
    let is_healthy = health(&members, silent);
    let healthy = members.iter().filter(|member| is_healthy(member)).count();
    let staying = members.iter().filter(|member| is_healthy(member) && !is_leaving(member)).count();
    let majority = |of: usize| of / 2 + 1;
    let cost = if healthy < majority(members.len()) {
        "has no etcd quorum to remove a member with"
    } else if staying < majority(members.len() - 1) {
        "would lose its etcd quorum"
    } else {
        return None;
    };
    let states = members.iter().map(|member| {
        let state = match (member.is_deleting(), is_healthy(member), is_leaving(member)) {
            (true, ..) => "is being deleted",
            _ if silent.contains(&member.name()) => "sends no heartbeat",
            (_, false, _) => "is not healthy",
            (.., true) => "would be removed",
            _ => "stays",
        };
        format!("{} {state}", member.name())
    });
    Some(format!("{cost} ({})", states.collect::<Vec<_>>().join(", ")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ctl::test_fixtures::*;

    /// A letter for each Machine: healthy, unhealthy, silent, being deleted, or waiting for a host. Capitals are to go.
    fn machines(letters: &str, sign: &str) -> Vec<Machine> {
        let make = |(number, letter): (usize, char)| {
            let letter = letter.to_ascii_lowercase();
            let status = if matches!(letter, 'h' | 'd' | 's') { "True" } else { "Unknown" };
            let other_signs = HEALTH_CONDITIONS.into_iter().filter(|it| *it != sign);
            let conditions = other_signs.map(|it| condition(it, "True", "")).chain([condition(sign, status, "")]);
            let object = json!({
                "metadata": if letter == 'd' { deleted() } else { json!({}) },
                "spec": {"providerID": if letter == 'w' { "" } else { "byoh://node/abcdef" }},
                "status": {"conditions": conditions.collect::<Vec<_>>()},
            });
            machine(&number.to_string(), object)
        };
        letters.chars().enumerate().map(make).collect()
    }

    #[test]
    fn a_member_goes_out_of_service_only_while_the_others_make_a_healthy_quorum() {
        for (letters, expected) in [
            ("h", "None"),
            ("hw", "None"),
            ("hhh", "None"),
            ("uhh", "None"),
            ("hh", "two members"),
            ("hhu", "machine-2 is not healthy"),
            ("hdh", "machine-1 is not healthy"),
        ] {
            let machines = machines(letters, "NodeReady");
            let risk = format!("{:?}", outage_risk(&Vec::from_iter(&machines), "machine-0", &[]));
            assert!(risk.contains(expected), "{letters}: {risk}");
        }
        let mut machines = machines("hhh", "NodeReady");
        assert!(outage_risk(&Vec::from_iter(&machines), "machine-0", &["machine-1"]).is_some());
        machines[0].metadata.annotations = Some([(names::DISRUPTED.into(), "job".into())].into());
        let risks = ["machine-0", "machine-1"].map(|name| outage_risk(&Vec::from_iter(&machines), name, &[]));
        assert_eq!(risks, [None, Some("Control-plane Machine machine-0 is out of service".into())]);
    }

    fn judge(letters: &str, sign: &str) -> String {
        let machines = machines(letters, sign);
        let with = |wanted: fn(char) -> bool| -> Vec<_> {
            machines
                .iter()
                .zip(letters.chars())
                .filter(|(_, it)| wanted(*it))
                .map(|(machine, _)| machine.name())
                .collect()
        };
        quorum_risk(&machines, &with(char::is_uppercase), &with(|letter| letter == 's')).unwrap_or("safe".into())
    }

    #[test]
    fn the_control_plane_keeps_a_healthy_majority() {
        let cases = [
            ("safe", &["Hh", "Hhh", "Uhh", "Hhw", "Wh", "Wuu", "HHhhh", "UUhhh", "Hdhhh", "Huhhh"][..]),
            ("no control plane", &["H", "U", "W", "Hw", "Hd", "HH", "HHH"]),
            ("would lose", &["Hhu", "Hhs", "Hhd", "HHh", "HUh", "HHHhh", "Hhhuu", "HHhhu"]),
            ("has no etcd quorum", &["Uh", "Hu", "Uuh", "Huu"]),
        ];
        for (expected, clusters) in cases {
            for (cluster, sign) in clusters.iter().flat_map(|it| HEALTH_CONDITIONS.map(|sign| (it, sign))) {
                assert!(judge(cluster, sign).contains(expected), "{cluster}: {}", judge(cluster, sign));
            }
        }
        assert_eq!(
            judge("Hhu", "EtcdMemberHealthy"),
            "would lose its etcd quorum (machine-0 would be removed, machine-1 stays, machine-2 is not healthy)"
        );
    }
}
