//! The admission rules for clusters and templates, as pure functions of the request.
//!
//! Only a field that changes is checked, so an object that an earlier release has stored stays editable.

use serde::de::DeserializeOwned;

use super::rules::Decision;
use crate::{
    api::{
        Object,
        cluster::{ByoCluster, ByoClusterTemplate, ClusterSpec, Endpoint},
        installer::K8sInstallerConfigTemplate,
        machine::ByoMachineTemplate,
    },
    artifacts::check_mirror,
    manager::runtime::admission::AdmissionRequest,
};

type Checked = Result<Decision, String>;

pub fn check(request: &AdmissionRequest) -> Decision {
    fn with<K: DeserializeOwned>(request: &AdmissionRequest, rule: fn(Option<K>, Option<K>) -> Checked) -> Checked {
        request.objects().and_then(|(old, new)| rule(old, new))
    }
    let checked = match request.kind.kind.as_str() {
        "ByoCluster" => with(request, cluster),
        "ByoClusterTemplate" => with(request, cluster_template),
        "ByoMachineTemplate" => with(request, machine_template),
        "K8sInstallerConfigTemplate" => with(request, installer_template),
        _ => Ok(Decision::Allow),
    };
    checked.unwrap_or_else(Decision::Deny)
}

fn mirror(field: &str, old: Option<&String>, new: &String) -> Result<(), String> {
    if old == Some(new) { Ok(()) } else { check_mirror(new).map_err(|fault| format!("correct {field}: {fault}")) }
}

fn cluster_spec(old: Option<&ClusterSpec>, new: &ClusterSpec) -> Result<(), String> {
    let old_host = old.and_then(|old| Some(&old.control_plane_endpoint.as_ref()?.host));
    if let Some(endpoint) = new.control_plane_endpoint.as_ref().filter(|new| old_host != Some(&new.host)) {
        endpoint.check().map_err(|fault| format!("correct controlPlaneEndpoint.host: {fault}"))?;
    }
    mirror("installerMirror", old.map(|old| &old.installer_mirror), &new.installer_mirror)
}

fn cluster(old: Option<ByoCluster>, new: Option<ByoCluster>) -> Checked {
    let Some(new) = new else { return Ok(Decision::Allow) };
    cluster_spec(old.as_ref().map(|old| &old.spec), &new.spec)?;
    let endpoint = |it: &ByoCluster| it.spec.control_plane_endpoint.as_ref().and_then(Endpoint::normalized);
    Ok(match old.filter(|old| old.status.ready).as_ref().and_then(endpoint) {
        Some(copied) if Some(&copied) != endpoint(&new).as_ref() => Decision::Warn(format!(
            "Cluster API copies spec.controlPlaneEndpoint to the Cluster only once, so changing it from {copied} has no effect"
        )),
        _ => Decision::Allow,
    })
}

fn cluster_template(old: Option<ByoClusterTemplate>, new: Option<ByoClusterTemplate>) -> Checked {
    let [old, new] = [old, new].map(|template| Some(template?.spec.template.spec));
    new.map_or(Ok(()), |new| cluster_spec(old.as_ref(), &new)).map(|()| Decision::Allow)
}

fn machine_template(old: Option<ByoMachineTemplate>, new: Option<ByoMachineTemplate>) -> Checked {
    let if_used = |template: &ByoMachineTemplate, warning: &str| {
        Ok(Decision::WarnIfTemplateIsUsed { template: template.name().into(), warning: warning.into() })
    };
    let Some(new) = new else {
        let warning =
            "were made from this template. A MachineDeployment or control plane that still names it can make no more";
        return old.filter(|old| !old.is_moving_out()).map_or(Ok(Decision::Allow), |old| if_used(&old, warning));
    };
    let (was, is) = (old.map(|old| old.spec.template.spec), &new.spec.template.spec);
    if was.as_ref().is_none_or(|was| was.selector != is.selector) {
        is.selector.check().map_err(|fault| format!("correct the selector: {fault}"))?;
    }
    if was.as_ref() == Some(is) {
        Ok(Decision::Allow)
    } else if !is.provider_id.is_empty() {
        Ok(Decision::Warn("a machine that is made with a providerID takes no host; remove it from the template".into()))
    } else if is.skip_installation && is.installer_ref.is_some() {
        Ok(Decision::Warn("installerRef has no effect with skipInstallation".into()))
    } else if was.is_some() {
        if_used(
            &new,
            "were made from this template, and an edit has no effect on them. To replace them, use a new template",
        )
    } else {
        Ok(Decision::Allow)
    }
}

fn installer_template(old: Option<K8sInstallerConfigTemplate>, new: Option<K8sInstallerConfigTemplate>) -> Checked {
    let [old, new] = [old, new].map(|template| Some(template?.spec.template.spec.mirror));
    new.map_or(Ok(()), |new| mirror("the mirror", old.as_ref(), &new)).map(|()| Decision::Allow)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn what_can_never_work_is_refused_and_what_is_stored_stays_editable() {
        let at = |host: &str| json!({"spec": {"controlPlaneEndpoint": {"host": host}}});
        let ready_at = |host: &str| json!({"spec": at(host)["spec"], "status": {"ready": true}});
        let template = |spec: Value| json!({"spec": {"template": {"spec": spec}}});
        let wrong_selector = template(json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}));
        let (none, bad_mirror) = (Value::Null, template(json!({"mirror": "htp:/x"})));
        for (kind, old, new, expected) in [
            ("ByoCluster", none.clone(), at("10.0.0.2000"), "Deny"),
            ("ByoCluster", none.clone(), json!({"spec": {"installerMirror": "htp:/x"}}), "Deny"),
            ("ByoCluster", at("10.0.0.2000"), at("10.0.0.2000"), "Allow"),
            ("ByoCluster", at("a"), at("b"), "Allow"),
            ("ByoCluster", ready_at("a"), at("b"), "Warn("),
            ("ByoCluster", ready_at(""), at("b"), "Allow"),
            ("ByoClusterTemplate", none.clone(), template(at("a:6443")["spec"].clone()), "Deny"),
            ("K8sInstallerConfigTemplate", none.clone(), bad_mirror.clone(), "Deny"),
            ("K8sInstallerConfigTemplate", bad_mirror.clone(), bad_mirror, "Allow"),
            ("ByoMachineTemplate", none.clone(), wrong_selector.clone(), "Deny"),
            ("ByoMachineTemplate", wrong_selector.clone(), wrong_selector.clone(), "Allow"),
            ("ByoMachineTemplate", wrong_selector.clone(), template(json!({})), "WarnIfTemplateIsUsed"),
            ("ByoMachineTemplate", wrong_selector, none.clone(), "WarnIfTemplateIsUsed"),
            ("ByoMachineTemplate", none, template(json!({"providerID": "byoh://a/b"})), "Warn("),
        ] {
            let request = from_value(json!({"kind": {"kind": kind}, "oldObject": old, "object": new})).unwrap();
            let decision = format!("{:?}", check(&request));
            assert!(decision.starts_with(expected), "{kind} {old} {new}: {decision}");
        }
    }
}
