//! What admission asks of a request, decided from the request alone.

use std::collections::BTreeSet;

use k8s_openapi::api::authentication::v1::UserInfo;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::go_agent;
use crate::{
    api::{Object, bootstrap_kubeconfig::BootstrapKubeconfig, host::ByoHost, identity::AGENT_GROUP, legacy, names},
    client::without_managed_fields,
};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    pub uid: String,
    pub namespace: String,
    pub user_info: UserInfo,
    #[serde(deserialize_with = "without_managed_fields")]
    pub(super) object: Value,
    #[serde(deserialize_with = "without_managed_fields")]
    pub(super) old_object: Value,
}

#[derive(Debug, PartialEq)]
pub enum Ruling {
    Allow,
    Deny(String),
    /// Allowed if the user may read the Secrets of these namespaces.
    NeedsSecretsOf(BTreeSet<String>),
    /// Allowed unless the host's claim is held by a ByoMachine that is not being deleted.
    UnlessHeld(Box<ByoHost>),
}

impl Request {
    fn is_from(&self, group: &str) -> bool {
        self.user_info.groups.iter().flatten().any(|member| member == group)
    }

    /// The object before and after; a create has no before, and a delete no after.
    pub(super) fn objects<K: DeserializeOwned>(&self) -> Result<(Option<K>, Option<K>), String> {
        let new = Option::deserialize(&self.object).map_err(|error| format!("the object is malformed: {error}"))?;
        // What is stored already must stay correctable and deletable.
        Ok((Option::deserialize(&self.old_object).unwrap_or(None), new))
    }
}

pub fn host(request: &Request) -> Ruling {
    if request.is_from(legacy::GROUP) {
        return go_agent::host(request).map_or_else(Ruling::Deny, |()| Ruling::Allow);
    }
    let (old, new) = match request.objects::<ByoHost>() {
        Err(fault) => return Ruling::Deny(fault),
        Ok((Some(old), None)) if old.spec.claim.is_some() && !old.is_moving_out() => {
            return Ruling::UnlessHeld(Box::new(old));
        }
        Ok((_, None)) => return Ruling::Allow,
        Ok((old, Some(new))) => (old.unwrap_or_default(), new),
    };
    // v0.5.0's claim label becomes an identity and a claim.
    let record =
        |host: &ByoHost| host.label(names::BYOMACHINE_NAME).filter(|_| host.awaits_adoption()).map(str::to_owned);
    let same_record = record(&new).is_none() || record(&old) == record(&new);
    let (old, new) = (old.spec, new.spec);
    // Each of these decides which Secrets a key can read, or what runs as root on a host that has read them.
    let harmless = same_record
        && old.claim == new.claim
        && old.identity == new.identity
        && old.bootstrap_secret == new.bootstrap_secret
        && old.installation_secret == new.installation_secret
        && old.uninstallation_script == new.uninstallation_script;
    if harmless {
        return Ruling::Allow;
    }
    let secrets = new.bootstrap_secret.iter().chain(&new.installation_secret);
    let namespaces = secrets.map(|secret| secret.namespace_or(&request.namespace)).chain([request.namespace.as_str()]);
    let of_machine = new.claim.iter().map(|claim| claim.machine_namespace.as_str()).filter(|it| !it.is_empty());
    Ruling::NeedsSecretsOf(namespaces.chain(of_machine).map(str::to_owned).collect())
}

/// RBAC cannot give a host just a part of its status.
pub fn host_status(request: &Request) -> Ruling {
    if request.is_from(legacy::GROUP) {
        return go_agent::host_status(request).map_or_else(Ruling::Deny, |()| Ruling::Allow);
    }
    let is_agent = request.is_from(AGENT_GROUP);
    let changes = |field: &&str| request.old_object["status"][*field] != request.object["status"][*field];
    match ["phase", "conditions", "machineRef"].into_iter().find(changes).filter(|_| is_agent) {
        Some(field) => Ruling::Deny(format!("status.{field} is the manager's, and a host may not change it")),
        None => Ruling::Allow,
    }
}

pub fn bootstrap_kubeconfig(request: &Request) -> Ruling {
    let checked = request.objects::<BootstrapKubeconfig>().and_then(|objects| match objects {
        // An object that an earlier release admitted must stay deletable, which takes a change of finalizers.
        (Some(old), Some(new)) if old.spec == new.spec => Ok(()),
        (Some(old), Some(new)) if old.spec.lifetime() != new.spec.lifetime() => {
            Err("spec.ttlSeconds cannot be changed; delete this object and make another".into())
        }
        (Some(old), Some(new)) if old.spec.known_hosts_only != new.spec.known_hosts_only => {
            Err("spec.knownHostsOnly cannot be changed; delete this object and make another".into())
        }
        (_, Some(new)) => new.spec.check(),
        (_, None) => Ok(()),
    });
    checked.map_or_else(Ruling::Deny, |()| Ruling::Allow)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn ruling(old: Value, new: Value) -> Ruling {
        host(&Request { namespace: "pool".into(), old_object: old, object: new, ..Request::default() })
    }

    #[test]
    fn only_what_leads_to_secrets_is_guarded() {
        let claim = json!({"id": "abcdef", "byoMachine": "m", "machine": "m", "cluster": "c"});
        let needs =
            |namespaces: &[&str]| Ruling::NeedsSecretsOf(namespaces.iter().map(|name| (*name).into()).collect());
        assert_eq!(ruling(Value::Null, json!({"metadata": {"labels": {"a": "b"}}})), Ruling::Allow);
        assert_eq!(
            ruling(json!({"spec": {"claim": claim}}), json!({"spec": {"claim": claim, "unschedulable": true}})),
            Ruling::Allow
        );
        assert_eq!(ruling(Value::Null, json!({"spec": {"claim": claim}})), needs(&["pool"]));
        assert_eq!(ruling(json!({"spec": {"identity": {"keyFingerprint": "a"}}}), json!({})), needs(&["pool"]));
        let labelled = json!({"metadata": {"labels": {names::BYOMACHINE_NAME: "pool.m"}}});
        assert_eq!(ruling(Value::Null, labelled.clone()), needs(&["pool"]));
        assert_eq!(ruling(labelled.clone(), labelled), Ruling::Allow);
        let elsewhere = json!({"spec": {"bootstrapSecret": {"namespace": "kube-system", "name": "a"}}});
        assert_eq!(ruling(json!({}), elsewhere), needs(&["kube-system", "pool"]));

        assert!(matches!(ruling(json!({"spec": {"claim": claim}}), Value::Null), Ruling::UnlessHeld(_)));
        let moving = json!({"metadata": {"annotations": {names::DELETE_FOR_MOVE: ""}}, "spec": {"claim": claim}});
        assert_eq!(ruling(moving, Value::Null), Ruling::Allow);

        let malformed = json!({"spec": {"claim": 7}});
        assert_eq!(ruling(malformed.clone(), Value::Null), Ruling::Allow);
        assert_eq!(ruling(malformed, json!({"spec": {"claim": claim}})), needs(&["pool"]));
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let keys = [
            "spec",
            "claim",
            "id",
            "identity",
            "bootstrapSecret",
            "metadata",
            "apiserver",
            "certificate-authority-data",
        ];
        let leaf = prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), ".{0,12}".prop_map(Value::from)];
        leaf.prop_recursive(4, 32, 4, move |inner| {
            prop::collection::vec((prop::sample::select(keys.to_vec()), inner), 0..4).prop_map(Value::from_iter)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_object_gets_a_ruling_and_a_malformed_one_a_denial(old_object in any_json(), object in any_json()) {
            let malformed = Option::<ByoHost>::deserialize(&object).is_err();
            let request = Request { old_object, object, ..Request::default() };
            prop_assert!(!malformed || matches!(host(&request), Ruling::Deny(_)));
            prop_assert_eq!(host_status(&request), Ruling::Allow);
            prop_assert!(matches!(bootstrap_kubeconfig(&request), Ruling::Allow | Ruling::Deny(_)));
        }
    }
}
