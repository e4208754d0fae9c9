//! The two CertificateSigningRequests that involve a Go agent: its own, and that of the agent which replaces it.

use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::{Api, api::ListParams};

use super::Legacy;
use crate::{
    api::{
        Object,
        host::{ByoHost, Report},
        identity::{Approval, HostUser, Subject, is_requested_by_group, request_condition},
        legacy::{self, awaits_adoption, is_legacy},
    },
    manager::runtime::{Result, WithStep},
};

pub fn is_from_go_agent(request: &CertificateSigningRequest) -> bool {
    is_requested_by_group(request, legacy::GROUP)
}

/// Whether v0.5.0's manager approved the request, which then needs nothing from us.
pub fn is_finished_request(request: &CertificateSigningRequest) -> bool {
    request_condition(request, "Approved").is_some_and(|it| it.reason.as_deref() == Some(legacy::APPROVAL_REASON))
}

/// The decision on a request that is made with a Go agent's certificate, or for a host that is not adopted yet.
pub fn approval(request: &CertificateSigningRequest, user: &HostUser, host: Option<&ByoHost>) -> Option<Approval> {
    if !is_from_go_agent(request) {
        return host.is_some_and(awaits_adoption).then_some(Approval::WaitForHost);
    }
    // A new agent is taking over. That needs no operator, since the host gains access to nothing new.
    Some(match host {
        _ if request.spec.username.as_deref().and_then(legacy::host_of_user) != Some(&user.host) => {
            Approval::Deny("v0.5.0's certificate takes over only the host that it names".into())
        }
        Some(host) if awaits_adoption(host) => Approval::WaitForHost,
        Some(host) if is_legacy(host) => Approval::RecordAndApprove,
        Some(host) if host.key_fingerprint() == Some(&user.fingerprint) => Approval::Approve,
        _ => Approval::Deny(format!(
            "there is no ByoHost {}/{} of a v0.5.0 agent; correct the agent's --namespace, or enroll it with a new \
             bootstrap kubeconfig",
            user.namespace, user.host
        )),
    })
}

/// Why a token may not enroll a new key for this host without an operator's approval.
pub fn name_conflict(subject: Subject, host: &ByoHost) -> Option<&'static str> {
    // After a move the status is empty, and a Go agent can only come back with a new key.
    let returns_after_move = subject == Subject::GoAgent && host.status.report == Report::default();
    (is_legacy(host) && !returns_after_move).then_some("the name belongs to a v0.5.0 host")
}

/// Marks the host as a Go agent's, or removes the mark.
pub fn record_identity(host: &mut ByoHost, subject: Subject) {
    if subject == Subject::GoAgent {
        host.spec.identity.get_or_insert_default().legacy = true;
    }
    legacy::set_agent_label(host, subject == Subject::GoAgent);
}

pub async fn denial(legacy: &Legacy, user: &HostUser, host: Option<&ByoHost>) -> Result<Option<String>> {
    const REMEDY: &str = "install byoh-hostagent v0.6.0 or later";
    if !legacy.enrolls_go_agents {
        return Ok(Some(format!("v0.5.0 agents enroll only if the manager has --enroll-legacy-agents; {REMEDY}")));
    }
    if host.is_some_and(|host| host.key_fingerprint().is_some()) {
        return Ok(Some("this host has a newer agent, and v0.5.0's cannot take its place".into()));
    }
    // A Go agent's user name has no namespace, so the certificate would give access to that host too.
    let by_name = ListParams::default().fields(&format!("metadata.name={}", user.host));
    let hosts = Api::<ByoHost>::all(legacy.client.clone()).list(&by_name).await;
    let hosts = hosts.step("list the ByoHosts named", &user.host)?;
    let is_taken = hosts.iter().any(|other| is_legacy(other) && other.ns() != user.namespace);
    Ok(is_taken.then(|| format!("a v0.5.0 agent in another namespace has this name; {REMEDY}")))
}
