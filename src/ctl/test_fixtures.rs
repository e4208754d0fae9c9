//! Objects for unit tests: host `node` of namespace `pool`, and the machines of cluster `blue`.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::holding::ClaimHolders;
use crate::api::{core::Machine, host::ByoHost};

fn named<K: DeserializeOwned>(name: &str, mut object: Value) -> K {
    object["metadata"]["name"] = name.into();
    object["metadata"]["namespace"] = "pool".into();
    serde_json::from_value(object).unwrap()
}

pub fn host(object: Value) -> ByoHost {
    named("node", object)
}

pub fn claim(id: &str) -> Value {
    json!({"id": id, "byoMachine": format!("byo-{id}"), "machine": format!("machine-{id}"), "cluster": "blue"})
}

pub fn releasing(id: &str) -> Value {
    let mut claim = claim(id);
    claim["release"] = json!({"requestedAt": "1970-01-01T00:00:00Z"});
    claim
}

/// The status of an agent that has this claim in its journal.
pub fn agent_with_claim(id: &str) -> Value {
    let mut claim_status = claim(id);
    claim_status["stage"] = "Provisioned".into();
    json!({"agent": {"carries": claim_status}})
}

pub fn condition(r#type: &str, status: &str, reason: &str) -> Value {
    json!({"type": r#type, "status": status, "reason": reason, "lastTransitionTime": "1970-01-01T00:00:00Z"})
}

pub fn deleted() -> Value {
    json!({"deletionTimestamp": "1970-01-01T00:00:00Z"})
}

pub fn machine(id: &str, object: Value) -> Machine {
    named(&format!("machine-{id}"), object)
}

/// A claim whose ByoMachine and Machine exist.
pub fn held(id: &str) -> ClaimHolders {
    let byo_machine = Some(named(&format!("byo-{id}"), json!({})));
    ClaimHolders { byo_machine, machine: Some(machine(id, json!({}))), ..unheld(id) }
}

pub fn unheld(id: &str) -> ClaimHolders {
    ClaimHolders { holder: serde_json::from_value(claim(id)).unwrap(), byo_machine: None, machine: None, cluster: None }
}
