//! What a host may do: a Role, a RoleBinding and a Lease, all derived from its ByoHost and owned by it.

use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject},
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Resource,
    api::{DeleteParams, Patch, PatchParams},
    core::ObjectMeta,
};
use serde::{Deserialize, Serialize};

use crate::{
    api::{Object, host::ByoHost, identity::HostUser, legacy, names},
    client::Diagnose,
    manager::{
        cache::{Cached, digest, remember},
        context::Context,
        queue::Key,
        writes::{FIELD_MANAGER, Writable},
    },
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// All that is cached of a derived object: whose it is, and enough to tell whether it is still right.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub host: String,
    digest: u64,
}

impl Grant {
    pub fn of(metadata: &ObjectMeta, content: &impl Serialize) -> Self {
        let owner = metadata.owner_references.iter().flatten().find(|owner| owner.kind == ByoHost::kind(&()));
        Self {
            host: owner.map(|owner| owner.name.clone()).unwrap_or_default(),
            digest: digest(&(owner.map(|owner| &owner.uid), serde_json::to_vec(content).ok())),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    pub grant: Grant,
    /// In milliseconds, by the host's clock.
    pub renewed: Option<i64>,
}

impl Heartbeat {
    pub fn of(lease: &Lease) -> Self {
        let spec = lease.spec.as_ref();
        Self {
            grant: Grant::of(&lease.metadata, &spec.and_then(|spec| spec.lease_duration_seconds)),
            renewed: spec.and_then(|spec| spec.renew_time.as_ref()).map(|time| time.0.as_millisecond()),
        }
    }
}

/// The Secrets that the host may read now. An orphaned claim gets none: their names may be another machine's by now.
fn secrets(host: &ByoHost, held: bool) -> Vec<String> {
    let needed = held && host.spec.claim.as_ref().is_some_and(|claim| !claim.bootstrapped && claim.release.is_none());
    let references = [&host.spec.bootstrap_secret, &host.spec.installation_secret].into_iter().flatten();
    let local =
        references.filter(|secret| needed && !secret.name.is_empty() && secret.namespace_or(host.ns()) == host.ns());
    local.map(|secret| secret.name.clone()).collect()
}

fn rules(host: &ByoHost, held: bool) -> Vec<PolicyRule> {
    let own = || vec![host.name().to_owned()];
    // A Go agent has no heartbeat, and patches its own ByoHost as far as admission lets it.
    let (verbs, lease): (&[&str], _) = if host.is_legacy() {
        (&["get", "list", "watch", "patch"], None)
    } else {
        (&["get", "list", "watch"], Some(names::access_name(host.name())))
    };
    let allowed: [(&str, &str, Vec<String>, &[&str]); 4] = [
        (names::GROUP, "byohosts", own(), verbs),
        (names::GROUP, "byohosts/status", own(), &["patch"]),
        ("coordination.k8s.io", "leases", lease.into_iter().collect(), &["patch"]),
        ("", "secrets", secrets(host, held), &["get"]),
    ];
    // A rule that names no object would allow them all.
    let named = allowed.into_iter().filter(|(_, _, objects, _)| !objects.is_empty());
    let rule = |(group, resource, objects, verbs): (&str, &str, _, &[&str])| PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![resource.into()]),
        resource_names: Some(objects),
        verbs: verbs.iter().map(|verb| (*verb).into()).collect(),
        non_resource_urls: None,
    };
    named.map(rule).collect()
}

/// Brings the host's access in line with its spec. `held` says that its claim's machine exists.
pub async fn grant(ctx: &Context, host: &ByoHost, held: bool) -> kube::Result<()> {
    let user = match host.key_fingerprint() {
        _ if host.is_legacy() => legacy::user(host.name()),
        Some(key) => {
            HostUser { namespace: host.ns().into(), host: host.name().into(), fingerprint: key.into() }.to_string()
        }
        None => return revoke(ctx, &Key::of(host)).await,
    };
    let name = names::access_name(host.name());
    let key = Key::new(host.ns(), &name);
    let metadata = ObjectMeta {
        name: Some(name.clone()),
        namespace: Some(host.ns().into()),
        labels: Some([(names::HOST_ACCESS.into(), String::new())].into()),
        owner_references: Some(host.owner_ref(&()).into_iter().collect::<Vec<OwnerReference>>()),
        ..ObjectMeta::default()
    };

    let seconds = i32::try_from(ctx.flags.host_offline_after.as_secs()).ok();
    let spec = Some(LeaseSpec { lease_duration_seconds: seconds, ..LeaseSpec::default() });
    let lease = Lease { metadata: metadata.clone(), spec };
    if !host.is_legacy() && ctx.caches.leases.get(&key).is_none_or(|cached| cached.grant != Heartbeat::of(&lease).grant)
    {
        apply(ctx, &lease).await?;
    }
    let role = Role { metadata: metadata.clone(), rules: Some(rules(host, held)) };
    if ctx.caches.roles.get(&key) != Some(role.clone().view()) {
        apply(ctx, &role).await?;
    }
    // The binding comes last, so an agent that is let in finds all of it.
    let subject = Subject { api_group: Some(RBAC.into()), kind: "User".into(), name: user, namespace: None };
    let role_ref = RoleRef { api_group: RBAC.into(), kind: "Role".into(), name };
    let binding = RoleBinding { metadata, role_ref, subjects: Some(vec![subject]) };
    if ctx.caches.bindings.get(&key) != Some(binding.clone().view()) {
        apply(ctx, &binding).await?;
    }
    Ok(())
}

async fn apply<K: Writable>(ctx: &Context, object: &K) -> kube::Result<()> {
    let params = PatchParams::apply(FIELD_MANAGER).force();
    remember::<K>(ctx, &ctx.api(object.ns()).patch(object.name(), &params, &Patch::Apply(object)).await?);
    Ok(())
}

/// Shuts a host out at once, without waiting for the garbage collector.
pub async fn revoke(ctx: &Context, host: &Key) -> kube::Result<()> {
    let key = host.beside(&names::access_name(&host.name));
    if ctx.caches.bindings.get(&key).is_none() {
        return Ok(());
    }
    match ctx.api::<RoleBinding>(&key.namespace).delete(&key.name, &DeleteParams::default()).await {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn secrets_are_readable_only_while_the_claim_needs_them() {
        let readable = |held, change: &dyn Fn(&mut Value)| {
            let claim = json!({"id": "a", "byoMachine": "m", "machine": "m", "cluster": "c"});
            let mut spec = json!({"claim": claim, "bootstrapSecret": {"name": "data"}});
            change(&mut spec);
            let rules =
                rules(&from_value(json!({"metadata": {"name": "h", "namespace": "n"}, "spec": spec})).unwrap(), held);
            assert!(rules.iter().all(|rule| rule.resource_names.as_ref().is_some_and(|names| !names.is_empty())));
            rules
                .into_iter()
                .find(|rule| rule.resources == Some(vec!["secrets".into()]))
                .and_then(|rule| rule.resource_names)
        };
        assert_eq!(readable(true, &|_| {}), Some(vec!["data".into()]));
        assert_eq!(readable(false, &|_| {}), None);
        assert_eq!(readable(true, &|spec| spec["claim"] = Value::Null), None);
        assert_eq!(readable(true, &|spec| spec["claim"]["bootstrapped"] = json!(true)), None);
        assert_eq!(readable(true, &|spec| spec["bootstrapSecret"]["namespace"] = json!("other")), None);
        assert_eq!(readable(true, &|spec| spec["bootstrapSecret"]["name"] = json!("")), None);
    }
}
