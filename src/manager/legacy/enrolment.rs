//! The two certificate requests that involve a Go agent: its own, and that of the agent which takes its place.

use kube::{Api, api::ListParams};

use crate::{
    api::{Object, host::ByoHost, identity::HostUser, legacy},
    manager::{approver::Decision, context::Context},
};

/// A request made with a Go agent's certificate. It needs no person, since it gains no access to anything new.
pub fn takeover(requester: &str, user: &HostUser, host: Option<&ByoHost>) -> Decision {
    match host {
        _ if legacy::host_of_user(requester) != Some(&user.host) => {
            Decision::Deny("v0.5.0's certificate takes over only the host that it names".into())
        }
        Some(host) if host.awaits_adoption() => Decision::Hold,
        Some(host) if host.is_legacy() => Decision::RecordAndApprove,
        Some(host) if host.key_fingerprint() == Some(&user.fingerprint) => Decision::Approve,
        _ => Decision::Deny(format!(
            "there is no ByoHost {}/{} of a v0.5.0 agent; correct the agent's --namespace, or enrol it with a new \
             bootstrap kubeconfig",
            user.namespace, user.host
        )),
    }
}

/// Why a Go agent may have no certificate for this name, whoever approves.
pub async fn refusal(ctx: &Context, user: &HostUser, host: Option<&ByoHost>) -> kube::Result<Option<String>> {
    if !ctx.flags.enroll_legacy_agents {
        let why = "v0.5.0 agents enrol only if the manager has --enroll-legacy-agents; install byoh-hostagent v0.6.0 or later";
        return Ok(Some(why.into()));
    }
    if host.is_some_and(|host| host.key_fingerprint().is_some()) {
        return Ok(Some("this host has a newer agent, and v0.5.0's cannot take its place".into()));
    }
    // Its user name has no namespace, so the certificate would open that host too.
    let named = ListParams::default().fields(&format!("metadata.name={}", user.host));
    let namesakes = Api::<ByoHost>::all(ctx.client.clone()).list(&named).await?;
    let taken = namesakes.iter().any(|other| other.is_legacy() && other.ns() != user.namespace);
    Ok(taken
        .then(|| "a v0.5.0 agent in another namespace has this name; install byoh-hostagent v0.6.0 or later".into()))
}
