//! The labels and annotations of a ByoHost that are derived from `spec.claim` and from the agent's `--label` flags.

use std::collections::BTreeMap;

use super::{
    Object,
    host::{ByoHost, Claim},
    names,
};

type Labels = BTreeMap<String, String>;

pub(super) fn set(map: &mut Option<Labels>, key: &str, value: Option<String>) {
    match (value, map) {
        (Some(value), map) => map.get_or_insert_default().insert(key.into(), value),
        (None, Some(map)) => map.remove(key),
        (None, None) => None,
    };
}

/// Sets the labels and annotations that show a claim, or removes them for `None`.
pub(super) fn mirror_claim(host: &mut ByoHost, claim: Option<&Claim>) {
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

pub(super) fn derive_hardware_labels(host: &mut ByoHost) {
    // After a move the report is missing, which does not mean that the hardware is.
    if host.agent().is_some() && !host.has_paused_annotation() {
        for (key, has) in host.status.report.hardware.labels() {
            set(&mut host.metadata.labels, &key, has.then(|| "true".into()));
        }
    }
}

/// A label is the agent's while it has the value that was last copied. Any other is an operator's, and stays.
pub(super) fn copy_agent_labels(host: &mut ByoHost) {
    if host.has_paused_annotation() {
        return;
    }
    // After a move status.agent is missing, which does not mean that the agent has no labels.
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
        let mut host = from_value::<ByoHost>(host).unwrap().with_derived_fields();
        assert_eq!(json!(host.metadata.labels), json!({"site": "a", "rack": "1", "disk": "ssd", "tier": "high"}));
        assert_eq!(host.with_derived_fields(), host);

        set(&mut host.metadata.labels, "rack", Some("operators".into()));
        host.status.report.agent = from_value(json!({"labels": {"site": "b", "rack": "2"}})).unwrap();
        let host = host.with_derived_fields();
        assert_eq!(json!(host.metadata.labels), json!({"site": "b", "rack": "operators", "tier": "high"}));
    }

    #[test]
    fn a_v0_5_0_hosts_record_is_left_alone_until_it_is_adopted() {
        let labels = json!({names::CLUSTER_NAME: "c", names::BYOMACHINE_NAME: "default.m"});
        let host: ByoHost = from_value(json!({"metadata": {"labels": labels}})).unwrap();
        assert_eq!(host.with_derived_fields(), host);
    }
}
