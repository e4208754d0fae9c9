//! The labels and annotations of a ByoHost that are derived: v0.5.0's from the claim, and the agent's `--label`s.

use std::collections::BTreeMap;

use crate::{
    api::{Object, host::ByoHost, legacy, names},
    manager::legacy::orders,
};

type Labels = BTreeMap<String, String>;

fn set(map: &mut Option<Labels>, key: &str, value: Option<String>) {
    match (value, map) {
        (Some(value), map) => map.get_or_insert_default().insert(key.into(), value),
        (None, Some(map)) => map.remove(key),
        (None, None) => None,
    };
}

/// The host with its metadata as it should be.
pub fn derived(host: &ByoHost) -> ByoHost {
    let mut host = host.clone();
    if !host.awaits_adoption() {
        mark_legacy(&mut host);
        mirror_claim(&mut host);
        copy_agent_labels(&mut host);
    }
    host
}

pub fn mark_legacy(host: &mut ByoHost) {
    let mark = host.is_legacy().then(String::new);
    set(&mut host.metadata.labels, names::LEGACY_AGENT, mark);
}

/// Makes v0.5.0's labels and annotations say what `spec.claim` says.
pub fn mirror_claim(host: &mut ByoHost) {
    // Their removal is a Go agent's answer, and their return would order another cleanup.
    let is_answered = host.is_legacy() && legacy::has_cleaned_up(host);
    if host.is_legacy() {
        orders::derive_spec(host);
    }
    let claim = host.spec.claim.as_ref().filter(|_| !is_answered);
    let namespace = host.machine_namespace();
    let machine = claim.map(|claim| names::label_value(&format!("{namespace}.{}", claim.holder.byo_machine)));
    let (labels, annotations) = (&mut host.metadata.labels, &mut host.metadata.annotations);
    set(labels, names::CLUSTER_NAME, claim.map(|claim| names::label_value(&claim.holder.cluster)));
    set(labels, names::BYOMACHINE_NAME, machine);
    set(annotations, names::ENDPOINT_IP, claim.map(|claim| claim.endpoint.clone()));
    set(annotations, names::KUBERNETES_VERSION, claim.map(|claim| claim.kubernetes_version.clone()));
    set(annotations, names::BUNDLE_REGISTRY, claim.map(|claim| claim.bundle_registry.clone()));
    set(annotations, names::UNREGISTERING, claim.and_then(|claim| claim.release.as_ref()).map(|_| String::new()));
}

/// A label is the agent's while it has the value that was last copied. Any other is an operator's, and stays.
fn copy_agent_labels(host: &mut ByoHost) {
    // No report, as after a move, does not mean no labels.
    let Some(wanted) = host.agent().map(|agent| agent.labels.clone()) else { return };
    let copied = host.copied_labels();
    for (key, value) in &copied {
        if host.label(key) == Some(value) {
            set(&mut host.metadata.labels, key, None);
        }
    }
    let allowed =
        |(key, value): &(String, String)| names::check_agent_label(key, value).is_ok() && host.label(key).is_none();
    let copying: Labels = wanted.into_iter().filter(allowed).collect();
    for (key, value) in &copying {
        set(&mut host.metadata.labels, key, Some(value.clone()));
    }
    let record = serde_json::to_string(&copying).ok().filter(|_| !copying.is_empty());
    set(&mut host.metadata.annotations, names::AGENT_LABELS, record);
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_agents_labels_follow_its_flags_and_never_replace_an_operators() {
        let asked = json!({"site": "a", "rack": "1", "disk": "ssd", "tier": "low", names::CLUSTER_NAME: "x"});
        let host = json!({"metadata": {"labels": {"tier": "high"}}, "status": {"agent": {"labels": asked}}});
        let mut host = derived(&from_value(host).unwrap());
        assert_eq!(json!(host.metadata.labels), json!({"site": "a", "rack": "1", "disk": "ssd", "tier": "high"}));
        assert_eq!(derived(&host), host);

        set(&mut host.metadata.labels, "rack", Some("operators".into()));
        host.status.report.agent = from_value(json!({"labels": {"site": "b", "rack": "2"}})).unwrap();
        let host = derived(&host);
        assert_eq!(json!(host.metadata.labels), json!({"site": "b", "rack": "operators", "tier": "high"}));
    }

    #[test]
    fn a_v0_5_0_hosts_record_is_left_alone_until_it_is_adopted() {
        let labels = json!({names::CLUSTER_NAME: "c", names::BYOMACHINE_NAME: "default.m"});
        let host: ByoHost = from_value(json!({"metadata": {"labels": labels}})).unwrap();
        assert_eq!(derived(&host), host);
    }
}
