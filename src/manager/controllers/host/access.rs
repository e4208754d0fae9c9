//! What a host may do: a Role, a RoleBinding and a Lease, all derived from its ByoHost and owned by it.

use k8s_openapi::api::{
    coordination::v1::{Lease, LeaseSpec},
    rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef},
};
use kube::{Resource, api::DeleteParams, core::ObjectMeta};

use crate::{
    api::{Object, host::ByoHost, names},
    client::Diagnose,
    manager::{
        controllers::{
            context::Context,
            credentials,
            views::{AccessView, LeaseView},
        },
        runtime::{ObjectKey, Result, WithStep},
    },
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The Secrets that the host may read now. An orphaned claim gets none: their names may be another machine's by now.
fn secrets(host: &ByoHost, held: bool) -> Vec<String> {
    let needed = held && host.spec.claim.as_ref().is_some_and(|claim| !claim.bootstrapped && claim.release.is_none());
    let references = [&host.spec.bootstrap_secret, &host.spec.installation_secret].into_iter().flatten();
    let local =
        references.filter(|secret| needed && !secret.name.is_empty() && secret.namespace_or(host.ns()) == host.ns());
    local.map(|secret| secret.name.clone()).chain(super::operation::readable_secret(host)).collect()
}

fn rules(host: &ByoHost, held: bool) -> Vec<PolicyRule> {
    let own = || vec![host.name().to_owned()];
    let features = host.agent_features();
    // An agent without a journal keeps its progress in the spec, as far as admission lets it.
    let verbs: &[&str] = if features.journal { &["get", "list", "watch"] } else { &["get", "list", "watch", "patch"] };
    let lease = features.heartbeats.then(|| names::access_name(host.name()));
    let allowed: [(&str, &str, Vec<String>, &[&str]); 4] = [
        (names::GROUP, "byohosts", own(), verbs),
        (names::GROUP, "byohosts/status", own(), &["patch"]),
        ("coordination.k8s.io", "leases", lease.into_iter().collect(), &["patch"]),
        ("", "secrets", secrets(host, held), &["get"]),
    ];
    // A rule with no resourceNames would allow every object.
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

/// Applies the three objects, where they differ from the cache. `held` says that the claim's ByoMachine exists.
pub async fn grant(ctx: &Context, host: &ByoHost, held: bool) -> Result<()> {
    let Some(user) = host.protocol().user(host) else { return revoke(ctx, &ObjectKey::of(host)).await };
    let name = names::access_name(host.name());
    let key = ObjectKey::new(host.ns(), &name);
    let metadata = ObjectMeta {
        name: Some(name.clone()),
        namespace: Some(host.ns().into()),
        labels: Some([(names::HOST_ACCESS.into(), String::new())].into()),
        owner_references: Some(host.owner_ref(&()).into_iter().collect()),
        ..ObjectMeta::default()
    };

    let seconds = i32::try_from(ctx.settings.host_offline_after.as_secs()).ok();
    let spec = Some(LeaseSpec { lease_duration_seconds: seconds, ..LeaseSpec::default() });
    let lease = Lease { metadata: metadata.clone(), spec };
    let is_current = ctx.leases.get(&key).is_some_and(|cached| cached.access == LeaseView::of(lease.clone()).access);
    if host.agent_features().heartbeats && !is_current {
        ctx.leases.apply(&lease).await?;
    }
    let role = Role { metadata: metadata.clone(), rules: Some(rules(host, held)) };
    if ctx.roles.get(&key) != Some(AccessView::of_role(role.clone())) {
        ctx.roles.apply(&role).await?;
    }
    // The binding comes last, so an agent that is let in finds all of it.
    let role_ref = RoleRef { api_group: RBAC.into(), kind: "Role".into(), name };
    let binding = RoleBinding { metadata, role_ref, subjects: Some(credentials::subjects(&ctx.settings, user)) };
    if ctx.role_bindings.get(&key) != Some(AccessView::of_binding(binding.clone())) {
        ctx.role_bindings.apply(&binding).await?;
    }
    Ok(())
}

/// Deletes a host's RoleBinding at once, without waiting for the garbage collector.
pub async fn revoke(ctx: &Context, host: &ObjectKey) -> Result<()> {
    let key = host.sibling(&names::access_name(&host.name));
    if ctx.role_bindings.get(&key).is_none() {
        return Ok(());
    }
    match ctx.api::<RoleBinding>(&key.namespace).delete(&key.name, &DeleteParams::default()).await {
        Err(error) if !error.is_not_found() => Err(error).step("delete RoleBinding", key),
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
