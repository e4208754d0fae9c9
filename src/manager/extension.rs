//! Cluster API's runtime hooks for updates in place.
//!
//! Callers are not authenticated, so a hook changes nothing. It only says what the upgrade controller has decided, in
//! the ByoMachines' `status.upgrade`. To the two questions, Success without patches means "replace it", and Failure
//! means "ask again", which deletes nothing.

use axum::{Json, Router, body::Bytes, extract::State, http::StatusCode, routing::post};
use k8s_openapi::ByteString;
use kube::{Api, Client, api::ListParams};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    rollout::{self, NodeConfig, Owner, OwnerRef},
    runtime::{ObjectKey, Result, WithStep},
};
use crate::api::{
    Object,
    core::{Machine, MachineSpec},
    machine::ByoMachine,
    names,
    upgrade::UpgradePhase,
};

const API_VERSION: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";
const RETRY_SECONDS: u32 = 2;

#[derive(Clone, Copy, Debug, strum::VariantArray, strum::IntoStaticStr)]
enum Hook {
    CanUpdateMachine,
    CanUpdateMachineSet,
    UpdateMachine,
}

impl Hook {
    fn handler_name(self) -> String {
        <&str>::from(self).to_lowercase()
    }
}

#[derive(Debug, PartialEq)]
enum Answer {
    InPlace,
    Replace,
    NotYet(String),
}

pub fn routes(client: Client) -> Router {
    let hooks = <Hook as strum::VariantArray>::VARIANTS;
    // With the policy Ignore, an outage would count as "replace it" or as "finished".
    let describe = |hook: &Hook| {
        let request_hook = json!({"apiVersion": API_VERSION, "hook": <&str>::from(hook)});
        json!({"name": hook.handler_name(), "requestHook": request_hook, "timeoutSeconds": 10, "failurePolicy": "Fail"})
    };
    let discovery =
        response("Discovery", json!({"status": "Success", "handlers": Vec::from_iter(hooks.iter().map(describe))}));
    let routes = Router::new().route(&format!("/{API_VERSION}/discovery"), post(async move || discovery));
    let add = |routes: Router<Client>, &hook: &Hook| {
        // Cluster API sends no Content-Type.
        let handler = async move |State(client), body: Bytes| match serde_json::from_slice(&body) {
            Ok(request) => Ok(response(hook.into(), answer(&client, hook, &request).await)),
            Err(error) => Err((StatusCode::BAD_REQUEST, format!("not a hook's request: {error}\n"))),
        };
        routes.route(&format!("/{API_VERSION}/{0}/{0}", hook.handler_name()), post(handler))
    };
    hooks.iter().fold(routes, add).with_state(client)
}

fn response(hook: &str, mut fields: Value) -> Json<Value> {
    (fields["apiVersion"], fields["kind"]) = (API_VERSION.into(), format!("{hook}Response").into());
    Json(fields)
}

async fn answer(client: &Client, hook: Hook, request: &Value) -> Value {
    let (answer, objects, path) = match hook {
        Hook::CanUpdateMachine => (
            can_update_machine(client, request).await,
            ["machine", "infrastructureMachine", "bootstrapConfig"],
            "/spec",
        ),
        Hook::CanUpdateMachineSet => (
            can_update_machine_set(client, request).await,
            ["machineSet", "infrastructureMachineTemplate", "bootstrapConfigTemplate"],
            "/spec/template/spec",
        ),
        // Cluster API shows the message only with Success.
        Hook::UpdateMachine => {
            return match pending_work(client, &request["desired"]).await.unwrap_or_else(|error| Some(error.to_string()))
            {
                Some(message) => json!({"status": "Success", "retryAfterSeconds": RETRY_SECONDS, "message": message}),
                None => json!({"status": "Success", "retryAfterSeconds": 0}),
            };
        }
    };
    let mut response = json!({"status": "Success"});
    let spec: MachineSpec = parse(request["desired"][objects[0]].pointer(path).unwrap_or(&Value::Null));
    match answer.unwrap_or_else(|error| Answer::NotYet(error.to_string())) {
        // It would otherwise pass for another provider's.
        _ if spec.cluster_name.is_empty() => {
            response = json!({"status": "Failure", "message": "cannot read the desired Machine"})
        }
        Answer::Replace => {}
        Answer::NotYet(message) => response = json!({"status": "Failure", "message": message}),
        Answer::InPlace => {
            for (name, desired) in
                objects.iter().filter_map(|name| Some((name, request["desired"][name].pointer(path)?)))
            {
                let patch = json!([{"op": "add", "path": path, "value": desired}]).to_string();
                response[format!("{name}Patch")] = json!({"patchType": "JSONPatch", "patch": ByteString(patch.into())});
            }
            // From Cluster API v1.15 on, this starts the update with no surge Machine, which is what lets a single
            // control plane be updated. Earlier versions ignore it.
            if request_is_for_the_only_control_plane(client, request).await {
                response["affectsAvailability"] = false.into();
            }
        }
    }
    response
}

fn parse<'a, T: Deserialize<'a> + Default>(object: &'a Value) -> T {
    T::deserialize(object).unwrap_or_default()
}

/// The key of an object that a request names. A name that is none could lead a request to another path.
fn key(namespace: &str, name: &str) -> Option<ObjectKey> {
    (names::is_dns_label(namespace) && names::is_object_name(name)).then(|| ObjectKey::new(namespace, name))
}

/// The Cluster of a machine of ours, if it is upgraded in place.
async fn in_place_cluster(client: &Client, namespace: &str, spec: &MachineSpec) -> Result<Option<ObjectKey>> {
    let is_ours = ["ByoMachine", "ByoMachineTemplate"].contains(&spec.infrastructure_ref.kind.as_str());
    let Some(cluster) = key(namespace, &spec.cluster_name).filter(|_| is_ours) else { return Ok(None) };
    Ok(rollout::upgrades_in_place(client, &cluster).await?.then_some(cluster))
}

async fn byo_machine_of(client: &Client, machine: &Machine) -> Result<Option<ByoMachine>> {
    let Some(key) = key(machine.ns(), &machine.spec.infrastructure_ref.name) else { return Ok(None) };
    Api::namespaced(client.clone(), &key.namespace).get_opt(&key.name).await.step("get ByoMachine", &key)
}

/// The Machines in a request have no ownerReferences.
async fn owner_of(client: &Client, machine: &Machine) -> Result<Option<Owner>> {
    let Some(key) = key(machine.ns(), machine.name()) else { return Ok(None) };
    match rollout::machines(client, &key.namespace).get_opt(&key.name).await.step("get Machine", &key)? {
        Some(machine) => Owner::of(client, &machine).await,
        None => Ok(None),
    }
}

async fn request_is_for_the_only_control_plane(client: &Client, request: &Value) -> bool {
    let owner = owner_of(client, &parse(&request["desired"]["machine"])).await;
    owner.is_ok_and(|owner| owner.is_some_and(|owner| owner.is_control_plane() && owner.replicas() == 1))
}

async fn can_update_machine(client: &Client, request: &Value) -> Result<Answer> {
    let desired: Machine = parse(&request["desired"]["machine"]);
    if in_place_cluster(client, desired.ns(), &desired.spec).await?.is_none() {
        return Ok(Answer::Replace);
    }
    let (owner, byo_machine) = tokio::try_join!(owner_of(client, &desired), byo_machine_of(client, &desired))?;
    Ok(decide(byo_machine.as_slice(), owner.as_ref().map(Owner::generation), &desired.spec))
}

async fn can_update_machine_set(client: &Client, request: &Value) -> Result<Answer> {
    let old_set: Machine = parse(&request["current"]["machineSet"]);
    let desired: MachineSpec = parse(&request["desired"]["machineSet"]["spec"]["template"]["spec"]);
    let deployment = old_set.label(names::DEPLOYMENT_NAME).and_then(|name| key(old_set.ns(), name));
    let Some((cluster, deployment)) = in_place_cluster(client, old_set.ns(), &desired).await?.zip(deployment) else {
        return Ok(Answer::Replace);
    };
    let selector = ListParams::default().labels(&format!("{}={}", names::DEPLOYMENT_NAME, deployment.name));
    let reference = OwnerRef::machine_deployment(deployment);
    let api = Api::<ByoMachine>::namespaced(client.clone(), old_set.ns());
    let mut byo_machines = api.list(&selector).await.step("list the ByoMachines of", &reference)?.items;
    let mut machines = reference.machines(client, &cluster.name).await?;
    machines.retain(|it| !it.is_deleting() && it.cluster_api_owner("MachineSet") == Some(old_set.name()));
    byo_machines.retain(|it| machines.iter().any(|machine| machine.spec.infrastructure_ref.name == it.name()));
    Ok(decide(&byo_machines, reference.get(client).await?.as_ref().map(Owner::generation), &desired))
}

/// A decision counts only if it was made on the owner's present spec. A machine that is no node yet has nothing to lose.
fn decide(byo_machines: &[ByoMachine], owner_generation: Option<i64>, desired: &MachineSpec) -> Answer {
    let mut answer = None;
    for byo_machine in byo_machines.iter().filter(|it| it.provider_id().is_some()) {
        let status = byo_machine.status.upgrade.as_ref().filter(|status| {
            Some(status.owner_generation) == owner_generation
                && desired.version.split('+').next() == Some(&status.kubernetes_version)
        });
        let not_yet = |why: &str| Answer::NotYet(format!("ByoMachine {}: {why}", byo_machine.name()));
        let own = match status.map(|status| status.phase) {
            None => return not_yet("the manager has yet to judge this change"),
            Some(UpgradePhase::Prepared) => Answer::InPlace,
            Some(UpgradePhase::Replacing) => Answer::Replace,
            Some(_) => return not_yet(byo_machine.upgrade_message()),
        };
        // Of a set that is to be replaced in part, the deletions are checked one by one at admission.
        answer = Some(if answer == Some(Answer::Replace) { Answer::Replace } else { own });
    }
    answer.unwrap_or(Answer::Replace)
}

/// What the update is at, unless it has ended. It never ends for a machine that is not ours.
async fn pending_work(client: &Client, desired: &Value) -> Result<Option<String>> {
    let machine: Machine = parse(&desired["machine"]);
    let Some(byo_machine) = byo_machine_of(client, &machine).await? else {
        return Ok(Some("the byoh provider has no ByoMachine for this Machine".into()));
    };
    let revision =
        NodeConfig::of_machine(&machine, &desired["bootstrapConfig"]["spec"], &byo_machine.spec.requirements)
            .revision();
    Ok(match byo_machine.status.upgrade.as_ref().filter(|status| status.revision == revision) {
        Some(status) if matches!(status.phase, UpgradePhase::Completed | UpgradePhase::Abandoned) => None,
        Some(_) => Some(byo_machine.upgrade_message().into()),
        None => Some("waiting for the byoh provider's manager".into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cluster_api_may_go_on_only_after_a_current_decision_for_every_node() {
        let node = |(phase, generation, version): &(&str, i64, &str)| {
            let upgrade = json!({
                "phase": phase, "ownerGeneration": generation, "kubernetesVersion": version, "revision": "r",
                "since": "2026-01-01T00:00:00Z",
            });
            parse::<ByoMachine>(&json!({"spec": {"providerID": "byoh://h/1"}, "status": {"upgrade": upgrade}}))
        };
        let desired = MachineSpec { version: "v1.34.3+site".into(), ..MachineSpec::default() };
        let (prepared, replacing) = (("Prepared", 2, "v1.34.3"), ("Replacing", 2, "v1.34.3"));
        for (nodes, expected) in [
            (&[prepared, prepared][..], "InPlace"),
            (&[replacing], "Replace"),
            (&[replacing, prepared], "Replace"),
            (&[], "Replace"),
            (&[prepared, ("Blocked", 2, "v1.34.3")], "NotYet"),
            (&[replacing, ("ReplacementAnnounced", 2, "v1.34.3")], "NotYet"),
            (&[("Prepared", 1, "v1.34.3")], "NotYet"),
            (&[("Replacing", 2, "v1.35.0")], "NotYet"),
        ] {
            let byo_machines: Vec<_> = nodes.iter().map(node).chain([ByoMachine::default()]).collect();
            assert!(format!("{:?}", decide(&byo_machines, Some(2), &desired)).starts_with(expected), "{nodes:?}");
        }
    }
}
