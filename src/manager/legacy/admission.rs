//! What v0.5.0's agent may write: its own report, its uninstall script, and the cleanup that the manager asked for.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{
    api::{
        Object,
        condition::{COMPONENTS_INSTALLED, Condition, NODE_BOOTSTRAPPED},
        host::ByoHost,
        legacy::{self, CLAIM_ANNOTATIONS, CLAIM_LABELS},
        names,
        reason::Reason,
    },
    manager::runtime::admission::AdmissionRequest,
};

/// The agent tries again when the manager has set the condition that makes it reset.
const NOT_RESET: &str = "this cleanup has skipped `kubeadm reset`, and the host is still a node; try again";

/// `None` unless the request is a Go agent's. `Err` is the message of the denial.
pub fn validate_host(request: &AdmissionRequest) -> Option<Result<(), String>> {
    request.is_from_group(legacy::GROUP).then(|| host(request))
}

/// The same for the status subresource.
pub fn validate_host_status(request: &AdmissionRequest) -> Option<Result<(), String>> {
    request.is_from_group(legacy::GROUP).then(|| host_status(request))
}

/// Whether a write sets the label that adoption would turn into `spec.identity` and `spec.claim`.
pub fn changes_claim_to_adopt(old: &ByoHost, new: &ByoHost) -> bool {
    let [old, new] =
        [old, new].map(|host| host.label(names::BYOMACHINE_NAME).filter(|_| legacy::awaits_adoption(host)));
    new.is_some() && old != new
}

fn own_host(request: &AdmissionRequest) -> Result<(ByoHost, ByoHost), String> {
    let own_name = request.user_info.username.as_deref().and_then(legacy::host_of_user);
    match request.objects::<ByoHost>()? {
        (Some(old), Some(new)) if legacy::is_legacy(&old) && own_name == Some(old.name()) => Ok((old, new)),
        _ => Err("v0.5.0's agent may only update its own ByoHost, until a newer agent has taken over".into()),
    }
}

/// The keys whose values differ between two maps.
fn changed<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = &'a str> {
    let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys());
    keys.map(String::as_str).filter(move |key| old[key] != new[key])
}

fn host(request: &AdmissionRequest) -> Result<(), String> {
    let (old, new) = own_host(request)?;
    let is_cleanup = old.annotation(names::UNREGISTERING).is_some() && new.annotation(names::UNREGISTERING).is_none();
    if is_cleanup && legacy::needs_reset(&old) {
        return Err(NOT_RESET.into());
    }
    // Only this host ever runs the script.
    let stores_script =
        new.spec.uninstallation_script.is_some() && (old.spec.claim.is_some() || legacy::awaits_adoption(&old));
    let removable: [(&str, &[&str]); 4] = [
        ("/spec", &["bootstrapSecret", "installationSecret", "uninstallationScript"]),
        ("/metadata/labels", &CLAIM_LABELS),
        ("/metadata/annotations", &CLAIM_ANNOTATIONS),
        ("/metadata", &[]),
    ];
    for (map, removable) in removable {
        let [before, after] = [&request.old_object, &request.object].map(|it| it.pointer(map).unwrap_or(&Value::Null));
        let is_allowed = |key: &&str| match (map, *key) {
            ("/spec", "uninstallationScript") if stores_script => true,
            // The server's own, and the two maps that are checked key by key.
            ("/metadata", "generation" | "labels" | "annotations") => true,
            _ => is_cleanup && removable.contains(key) && after[key].is_null(),
        };
        if let Some(key) = changed(before, after).find(|key| !is_allowed(key)) {
            return Err(format!("v0.5.0's agent may not change {key} in {}", map[1..].replace('/', ".")));
        }
    }
    Ok(())
}

fn host_status(request: &AdmissionRequest) -> Result<(), String> {
    let (old, new) = own_host(request)?;
    // The agent sorts the list, and drops observedGeneration.
    let others = |host: &ByoHost| -> BTreeMap<_, Vec<_>> {
        let others = host
            .status
            .conditions
            .iter()
            .filter(|it| ![NODE_BOOTSTRAPPED, COMPONENTS_INSTALLED].contains(&&*it.r#type));
        others.fold(BTreeMap::new(), |mut by_type, it| {
            by_type.entry(it.r#type.clone()).or_default().push(Condition { observed_generation: None, ..it.clone() });
            by_type
        })
    };
    let has_cleaned_up = match old.spec.claim {
        Some(_) => legacy::has_cleaned_up(&old),
        None => old.label(names::BYOMACHINE_NAME).is_none(),
    };
    let is_allowed = |field: &&str| match *field {
        "hostinfo" | "network" => true,
        "conditions" => others(&old) == others(&new),
        "machineRef" => new.status.machine_ref.is_none() && has_cleaned_up,
        _ => false,
    };
    if let Some(field) = changed(&request.old_object["status"], &request.object["status"]).find(|it| !is_allowed(it)) {
        return Err(format!("v0.5.0's agent may not make this change to status.{field}"));
    }
    let says_reset = |host: &ByoHost| legacy::denies(host, NODE_BOOTSTRAPPED, Reason::K8sNodeAbsent);
    // Only a reconcile of the agent that read this condition resets, and sets it to False. One that began before it was set does neither.
    let did_reset = legacy::says(&old, COMPONENTS_INSTALLED) && !legacy::says(&new, COMPONENTS_INSTALLED);
    let skipped_reset = says_reset(&new) && !says_reset(&old) && legacy::needs_reset(&old) && !did_reset;
    if skipped_reset { Err(NOT_RESET.into()) } else { Ok(()) }
}
