//! Under the upgradeStrategy InPlace, Cluster API replaces a node only after that has been announced.
//!
//! The hooks cannot ensure this. Cluster API asks none if the extension or a feature gate is missing, or if the
//! Machine that it has chosen is unhealthy, as when its host is off.

use kube::{Api, Client};

use super::rules::Decision;
use crate::{
    api::{Object, core::Machine, machine::ByoMachine, upgrade::UpgradePhase},
    manager::{
        rollout::{self, Owner},
        runtime::{ObjectKey, Result, WithStep, admission::AdmissionRequest},
    },
};

const CONTROLLERS: [&str; 2] = ["capi-manager", "capi-kubeadm-control-plane-manager"];
/// A person has asked for the deletion.
const REQUESTS: [&str; 2] = ["cluster.x-k8s.io/delete-machine", "cluster.x-k8s.io/remediate-machine"];

pub fn check(request: &AdmissionRequest) -> Decision {
    let account = request.user_info.username.as_deref().and_then(|name| name.strip_prefix("system:serviceaccount:"));
    let is_cluster_api = account.is_some_and(|name| CONTROLLERS.iter().any(|controller| name.ends_with(controller)));
    match request.objects::<Machine>() {
        Ok((Some(machine), None)) if is_cluster_api && may_be_rolled_out(&machine) => {
            Decision::AllowUnlessUnannounced(Box::new(machine))
        }
        _ => Decision::Allow,
    }
}

fn may_be_rolled_out(machine: &Machine) -> bool {
    let is_remediated = machine.status.conditions.iter().any(|it| it.r#type == "OwnerRemediated");
    let is_requested = REQUESTS.iter().any(|annotation| machine.annotation(annotation).is_some());
    let is_our_node = machine.spec.infrastructure_ref.kind == "ByoMachine" && !machine.spec.provider_id.is_empty();
    is_our_node && !machine.is_deleting() && !is_remediated && !is_requested
}

/// Why the Machine must stay, if it must. Scaling down and deleting its owner are not held up.
pub async fn objection(client: &Client, machine: &Machine) -> Result<Option<String>> {
    let key = ObjectKey::new(machine.ns(), &machine.spec.infrastructure_ref.name);
    if !rollout::upgrades_in_place(client, &key.sibling(&machine.spec.cluster_name)).await? {
        return Ok(None);
    }
    let is_rolling_out =
        |it: &Owner| it.rolls_out() && (machine.is_outdated() || it.machine_spec().version != machine.spec.version);
    let Some(owner) = Owner::of(client, machine).await?.filter(is_rolling_out) else { return Ok(None) };
    let machines = owner.reference.machines(client, &machine.spec.cluster_name).await?;
    let nodes = machines.iter().filter(|it| !it.is_deleting() && !it.spec.provider_id.is_empty()).count();
    let byo_machine = Api::<ByoMachine>::namespaced(client.clone(), machine.ns()).get_opt(&key.name).await;
    let phase = byo_machine.step("get ByoMachine", &key)?.and_then(|it| it.upgrade_phase());
    Ok((nodes <= owner.replicas() && phase != Some(UpgradePhase::Replacing)).then(|| {
        format!(
            "the cluster's upgradeStrategy is InPlace, and the replacement of this node has not been announced; see \
             `kubectl describe byomachine {} -n {}`",
            key.name, key.namespace
        )
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_cluster_apis_own_decision_is_questioned() {
        let controller = "system:serviceaccount:any:capi-kubeadm-control-plane-manager";
        for (user, pointer, value, is_questioned) in [
            (controller, "/metadata", json!({}), true),
            ("admin", "/metadata", json!({}), false),
            (controller, "/metadata", json!({"annotations": {"cluster.x-k8s.io/delete-machine": ""}}), false),
            (controller, "/status", json!({"conditions": [{"type": "OwnerRemediated", "status": "False"}]}), false),
            (controller, "/spec/providerID", json!(""), false),
            (controller, "/spec/infrastructureRef/kind", json!("AWSMachine"), false),
        ] {
            let spec = json!({"providerID": "byoh://h/1", "infrastructureRef": {"kind": "ByoMachine"}});
            let mut machine = json!({"metadata": {}, "spec": spec, "status": {}});
            *machine.pointer_mut(pointer).unwrap() = value;
            let request =
                serde_json::from_value(json!({"userInfo": {"username": user}, "oldObject": machine})).unwrap();
            assert_eq!(check(&request) != Decision::Allow, is_questioned, "{user} {machine}");
        }
    }
}
