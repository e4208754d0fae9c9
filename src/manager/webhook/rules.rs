//! The admission rules, as pure functions of the request.

use std::collections::BTreeSet;

use crate::{
    api::{
        Object,
        bootstrap_kubeconfig::BootstrapKubeconfig,
        core::Machine,
        host::{ByoHost, HostSpec},
        identity,
        maintenance::{ByoMaintenance, MaintenanceSpec},
        names,
    },
    manager::{legacy, runtime::admission::AdmissionRequest},
};

#[derive(Debug, PartialEq)]
pub enum Decision {
    Allow,
    Deny(String),
    Warn(String),
    /// Allowed, with a warning that follows the number of ByoMachines that were made from this template, if any were.
    WarnIfTemplateIsUsed {
        template: String,
        warning: String,
    },
    /// Allowed if the user may read the Secrets of these namespaces.
    AllowIfMayReadSecrets(BTreeSet<String>),
    /// Allowed unless the host's claim is held by a ByoMachine that is not being deleted.
    AllowUnlessHeld(Box<ByoHost>),
    /// Allowed unless the deletion replaces a node that is to be upgraded in place.
    AllowUnlessUnannounced(Box<Machine>),
}

impl From<Result<(), String>> for Decision {
    fn from(checked: Result<(), String>) -> Self {
        checked.map_or_else(Self::Deny, |()| Self::Allow)
    }
}

pub fn host(request: &AdmissionRequest) -> Decision {
    if let Some(checked) = legacy::validate_host(request) {
        return checked.into();
    }
    let (old, new) = match request.objects::<ByoHost>() {
        Err(fault) => return Decision::Deny(fault),
        Ok((Some(old), None)) if old.spec.claim.is_some() && !old.is_moving_out() => {
            return Decision::AllowUnlessHeld(Box::new(old));
        }
        Ok((_, None)) => return Decision::Allow,
        Ok((old, Some(new))) => (old.unwrap_or_default(), new),
    };
    let changes_claim = legacy::changes_claim_to_adopt(&old, &new);
    // The manager drains a node on the word of a lock.
    let changes_lock = old.annotation(names::MAINTENANCE) != new.annotation(names::MAINTENANCE);
    let (old, new) = (old.spec, new.spec);
    // Every other field decides which Secrets a key can read, or what runs as root on the host.
    let without_harmless_fields = |spec: &HostSpec| HostSpec { unschedulable: false, ..spec.clone() };
    if !changes_claim && !changes_lock && without_harmless_fields(&old) == without_harmless_fields(&new) {
        return Decision::Allow;
    }
    let secrets = new.bootstrap_secret.iter().chain(&new.installation_secret);
    let namespaces = secrets.map(|secret| secret.namespace_or(&request.namespace)).chain([request.namespace.as_str()]);
    let of_machine = new.claim.iter().map(|claim| claim.machine_namespace.as_str()).filter(|it| !it.is_empty());
    Decision::AllowIfMayReadSecrets(namespaces.chain(of_machine).map(str::to_owned).collect())
}

/// RBAC cannot give a host just a part of its status.
pub fn host_status(request: &AdmissionRequest) -> Decision {
    if let Some(checked) = legacy::validate_host_status(request) {
        return checked.into();
    }
    let is_agent = identity::is_agent(request.user_info.groups.as_deref().unwrap_or_default());
    let changes = |field: &&str| request.old_object["status"][*field] != request.object["status"][*field];
    match ["phase", "conditions", "machineRef"].into_iter().find(changes).filter(|_| is_agent) {
        Some(field) => Decision::Deny(format!("status.{field} is the manager's, and a host may not change it")),
        None => Decision::Allow,
    }
}

/// A ByoMaintenance has the manager request operations, so it takes the same rights as they do.
pub fn maintenance(request: &AdmissionRequest) -> Decision {
    let guarded = |job: &ByoMaintenance| {
        (MaintenanceSpec { paused: false, ..job.spec.clone() }, job.annotation(names::PROGRESS).map(String::from))
    };
    match request.objects::<ByoMaintenance>() {
        Err(fault) => Decision::Deny(fault),
        Ok((_, None)) => Decision::Allow,
        Ok((Some(old), Some(new))) if guarded(&old) == guarded(&new) => Decision::Allow,
        Ok((_, Some(new))) => match new.spec.check() {
            Ok(()) => Decision::AllowIfMayReadSecrets([request.namespace.clone()].into()),
            Err(fault) => Decision::Deny(format!("spec: {fault}")),
        },
    }
}

pub fn bootstrap_kubeconfig(request: &AdmissionRequest) -> Decision {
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
    checked.into()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    fn decision(old: Value, new: Value) -> Decision {
        host(&AdmissionRequest {
            namespace: "pool".into(),
            old_object: old,
            object: new,
            ..AdmissionRequest::default()
        })
    }

    #[test]
    fn only_what_leads_to_secrets_is_guarded() {
        let claim = json!({"id": "abcdef", "byoMachine": "m", "machine": "m", "cluster": "c"});
        let needs = |namespaces: &[&str]| {
            Decision::AllowIfMayReadSecrets(namespaces.iter().map(|name| (*name).into()).collect())
        };
        assert_eq!(decision(Value::Null, json!({"metadata": {"labels": {"a": "b"}}})), Decision::Allow);
        assert_eq!(
            decision(json!({"spec": {"claim": claim}}), json!({"spec": {"claim": claim, "unschedulable": true}})),
            Decision::Allow
        );
        assert_eq!(decision(Value::Null, json!({"spec": {"claim": claim}})), needs(&["pool"]));
        assert_eq!(decision(json!({"spec": {"identity": {"keyFingerprint": "a"}}}), json!({})), needs(&["pool"]));
        let labelled = json!({"metadata": {"labels": {names::BYOMACHINE_NAME: "pool.m"}}});
        assert_eq!(decision(Value::Null, labelled.clone()), needs(&["pool"]));
        assert_eq!(decision(labelled.clone(), labelled), Decision::Allow);
        let elsewhere = json!({"spec": {"bootstrapSecret": {"namespace": "kube-system", "name": "a"}}});
        assert_eq!(decision(json!({}), elsewhere), needs(&["kube-system", "pool"]));

        assert!(matches!(decision(json!({"spec": {"claim": claim}}), Value::Null), Decision::AllowUnlessHeld(_)));
        let moving = json!({"metadata": {"annotations": {names::DELETE_FOR_MOVE: ""}}, "spec": {"claim": claim}});
        assert_eq!(decision(moving, Value::Null), Decision::Allow);

        let malformed = json!({"spec": {"claim": 7}});
        assert_eq!(decision(malformed.clone(), Value::Null), Decision::Allow);
        assert_eq!(decision(malformed, json!({"spec": {"claim": claim}})), needs(&["pool"]));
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
        fn any_object_gets_a_decision_and_a_malformed_one_a_denial(old_object in any_json(), object in any_json()) {
            let malformed = Option::<ByoHost>::deserialize(&object).is_err();
            let request = AdmissionRequest { old_object, object, ..AdmissionRequest::default() };
            prop_assert!(!malformed || matches!(host(&request), Decision::Deny(_)));
            prop_assert_eq!(host_status(&request), Decision::Allow);
            prop_assert!(matches!(bootstrap_kubeconfig(&request), Decision::Allow | Decision::Deny(_)));
        }
    }
}
