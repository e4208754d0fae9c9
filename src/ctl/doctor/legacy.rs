//! What is left of v0.5.0 after the manager's upgrade?

use std::collections::BTreeMap;

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{Api, api::ListParams};

use super::{Finding, Level};
use crate::{
    api::{Object, host::ByoHost, legacy, names},
    ctl::session::{self, Session},
};

/// Says nothing where v0.5.0 never was. The other checks report what cannot be read.
pub async fn check(session: &Session) -> Vec<Finding> {
    let mut findings = Vec::new();
    let roles = Api::<ClusterRole>::all(session.client.clone());
    for name in legacy::CLUSTER_ROLES {
        if roles.get(name).await.is_ok_and(|role| role.rules.iter().flatten().next().is_some()) {
            let message = "v0.5.0's grant to all its agents is still open. The manager empties it when it starts, once \
                           each has its own Role; its log says which host it waits for";
            findings.push(Finding::of(format!("ClusterRole {name}"), Ok(Level::Problem.says(message))));
        }
    }
    let scope = session.scope().filter(|_| session.namespace_is_chosen);
    let labelled = ListParams::default().labels(names::LEGACY_AGENT);
    let hosts: Vec<ByoHost> = session::list(&session.api_in(scope), labelled).await.unwrap_or_default();
    if !hosts.is_empty() {
        let count = Level::Note.says(format!("{} hosts have yet to be upgraded", hosts.len()));
        let list = format!("byohctl host list -A -l {}", names::LEGACY_AGENT);
        findings.push(Finding::of("v0.5.0's agents", Ok(count.next(list))));
    }
    findings.extend(namesakes(&hosts));
    findings
}

/// Hosts with v0.5.0's agent that have the same name in different namespaces, and so the same user.
pub fn namesakes(hosts: &[ByoHost]) -> Vec<Finding> {
    let mut namespaces = BTreeMap::<_, Vec<_>>::new();
    hosts.iter().for_each(|host| namespaces.entry(host.name()).or_default().push(host.ns()));
    let finding = |(name, namespaces): (&str, Vec<&str>)| {
        let message = format!(
            "it is in namespaces {}. v0.5.0's user name has no namespace, so each of these agents can reach the others' \
             ByoHost and Secrets until those have the new agent. If a ByoHost is left over from a change of \
             --namespace, remove it",
            namespaces.join(" and ")
        );
        Finding::of(format!("Host name {name}"), Ok(Level::Problem.says(message)))
    };
    namespaces.into_iter().filter(|(_, namespaces)| namespaces.len() > 1).map(finding).collect()
}
