//! Who gets credentials, as a pure function.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;

use super::enrollment_token::EnrollmentToken;
use crate::{
    api::{
        Object,
        host::ByoHost,
        identity::{self, Approval, HostUser, KNOWN_HOSTS_GROUP, Subject, is_requested_by_group, request_condition},
        names,
    },
    manager::{controllers::context::Settings, legacy},
};

pub fn decide(
    request: &CertificateSigningRequest,
    (user, subject): (&HostUser, Subject),
    host: Option<&ByoHost>,
    enrollment_token: &EnrollmentToken,
    settings: &Settings,
) -> Approval {
    let HostUser { namespace, host: name, fingerprint } = user;
    let known_key = host.and_then(ByoHost::key_fingerprint);
    if let Some(approval) = legacy::approval(request, user, host) {
        return approval;
    }
    if !identity::is_from_token(request) {
        return match request.spec.username.as_deref().unwrap_or_default() {
            requester if !user.is(requester) => Approval::Deny("a host may renew only its own credentials".into()),
            _ if known_key == Some(fingerprint) => Approval::Approve,
            _ => Approval::Deny(format!(
                "ByoHost {namespace}/{name} was deleted or has another key; enroll again with a new bootstrap kubeconfig"
            )),
        };
    }
    if request_condition(request, "Approved").is_some() {
        return Approval::RecordAndApprove;
    }
    if !settings.allow_cross_namespace_hosts && identity::token_namespace(request) != Some(namespace) {
        return Approval::Deny(format!(
            "this token does not enroll hosts in namespace {namespace}; make one with `byohctl token create -n \
             {namespace}`, or correct the agent's --namespace"
        ));
    }
    if matches!(enrollment_token, EnrollmentToken::Revoked) {
        return Approval::Deny("its token has expired or was revoked; make another with `byohctl token create`".into());
    }
    if is_requested_by_group(request, KNOWN_HOSTS_GROUP)
        || enrollment_token.token().is_some_and(|token| token.spec.known_hosts_only)
    {
        return match known_key.filter(|known| known == fingerprint) {
            Some(_) if host.is_some_and(|host| host.annotation(names::MOVE).is_some()) => Approval::WaitForHost,
            Some(_) => Approval::Approve,
            None => Approval::Deny(format!(
                "this token admits only known hosts, and no ByoHost {namespace}/{name} with this key has arrived here"
            )),
        };
    }
    let wait =
        |why: &str| Approval::WaitForOperator(format!("{why}; run `byohctl host approve {name} -n {namespace}`"));
    match known_key {
        Some(known) if known == fingerprint => Approval::Approve,
        _ if !enrollment_token.admits(user) => Approval::Deny(
            "its token has admitted all the hosts that it may; make another with `byohctl token create`".into(),
        ),
        Some(_) => wait("the host is known by another key, as after re-imaging"),
        None if let Some(conflict) = host.and_then(|host| legacy::name_conflict(subject, host)) => wait(conflict),
        None if host.is_some_and(|host| !enrollment_token.grants_trusted_labels_of(host)) => {
            wait("the ByoHost has a trusted label that this token does not give")
        }
        None if settings.manual_csr_approval => wait("MANUAL_CSR_APPROVAL is enabled"),
        None => Approval::RecordAndApprove,
    }
}

/// How much longer a request may wait for an operator. Kubernetes never deletes one that has our waiting condition,
/// until it is denied. And its agent has given up once its token has expired, so an approval could only do harm.
pub fn time_to_approve(
    request: &CertificateSigningRequest,
    token: &EnrollmentToken,
    now: Timestamp,
) -> Option<Duration> {
    let created = request.metadata.creation_timestamp.as_ref().map_or(now, |created| created.0);
    let latest = created.saturating_add(SignedDuration::from_hours(24)).unwrap_or(created);
    token.token().map_or(latest, |token| token.expiry().min(latest)).duration_since(now).try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        api::identity::{AGENT_GROUP, TOKEN_GROUP},
        manager::controllers::views::PendingCsr,
    };

    #[test]
    fn what_the_old_manager_approved_needs_nothing_more() {
        let is_pending = |reason: &str| {
            let spec = json!({"groups": [TOKEN_GROUP], "request": "", "signerName": ""});
            let status = json!({"conditions": [{"type": "Approved", "status": "True", "reason": reason}]});
            PendingCsr::of(&from_value(json!({"spec": spec, "status": status})).unwrap()).is_some()
        };
        assert!(is_pending("KubectlApprove") && !is_pending("Approved by ByoAdmission Controller"));
    }

    #[test]
    fn a_request_waits_for_a_day_at_most_and_no_longer_than_its_token_lasts() {
        let metadata = json!({"creationTimestamp": "1970-01-01T00:00:00Z"});
        let request = from_value(json!({"metadata": metadata, "spec": {"request": "", "signerName": ""}})).unwrap();
        for (ttl, now, left) in
            [(100, 40, Some(60)), (100, 101, None), (1_000_000, 400, Some(86_000)), (1_000_000, 86_401, None)]
        {
            let spec = json!({"apiserver": "", "certificate-authority-data": "", "ttlSeconds": ttl});
            let token = EnrollmentToken::Valid(from_value(json!({"metadata": metadata, "spec": spec})).unwrap());
            let found = time_to_approve(&request, &token, Timestamp::from_second(now).unwrap());
            assert_eq!(found.map(|left| left.as_secs()), left, "{ttl} {now}");
        }
    }

    #[test]
    fn who_is_approved_without_an_operator() {
        let user = HostUser { namespace: "pool".into(), host: "node1".into(), fingerprint: "a".repeat(64) };
        let from =
            |name: &str, groups: &[&str]| json!({"username": name, "groups": groups, "request": "", "signerName": ""});
        let token = from("system:bootstrap:abcdef", &[TOKEN_GROUP, &identity::token_namespace_group("pool")]);
        let foreign_token = from("system:bootstrap:abcdef", &[TOKEN_GROUP, &identity::token_namespace_group("pool2")]);
        let handover = from(
            "system:bootstrap:abcdef",
            &[TOKEN_GROUP, &identity::token_namespace_group("pool"), KNOWN_HOSTS_GROUP],
        );
        let itself = from(&user.to_string(), &[AGENT_GROUP]);
        let neighbour = from(&HostUser { host: "node10".into(), ..user.clone() }.to_string(), &[AGENT_GROUP]);
        let account = |namespace: &str, name: &str| {
            let (name, group) =
                (format!("system:serviceaccount:{namespace}:{name}"), format!("system:serviceaccounts:{namespace}"));
            from(&name, &[&group])
        };
        let (own_account, other_account) =
            (account("byoh-system-hosts", &user.account_name()), account("byoh-system-hosts", "host-0"));
        let (token_account, foreign_account) =
            (account("byoh-system-enrollment", "pool.a"), account("byoh-system-enrollment", "pool2.a"));
        let keyed = |key: &str| json!({"spec": {"identity": {"keyFingerprint": key.repeat(64)}}});
        let unadopted = json!({"status": {"hostinfo": {"osname": "linux"}}});
        let legacy = json!({"spec": {"identity": {"legacy": true}}});
        let (predecessor, other_go_agent) =
            (from("byoh:host:node1", &["byoh:hosts"]), from("byoh:host:node", &["byoh:hosts"]));
        let arriving = json!({"metadata": {"annotations": {names::MOVE: "1"}}, "spec": keyed("a")["spec"]});
        let default = Settings::default();
        let manual = &Settings { manual_csr_approval: true, ..Settings::default() };
        let anywhere = &Settings { allow_cross_namespace_hosts: true, ..Settings::default() };

        let cases = [
            (&token, Value::Null, &default, "RecordAndApprove"),
            (&token, json!({}), &default, "RecordAndApprove"),
            (&token, keyed("a"), &default, "Approve"),
            (&token, keyed("b"), &default, "WaitForOperator"),
            (&token, legacy.clone(), &default, "WaitForOperator"),
            (&token, unadopted.clone(), &default, "WaitForHost"),
            (&predecessor, unadopted, &default, "WaitForHost"),
            (&predecessor, legacy.clone(), manual, "RecordAndApprove"),
            (&predecessor, keyed("a"), &default, "Approve"),
            (&predecessor, keyed("b"), &default, "Deny"),
            (&predecessor, json!({}), &default, "Deny"),
            (&predecessor, Value::Null, &default, "Deny"),
            (&other_go_agent, legacy, &default, "Deny"),
            (&token, Value::Null, manual, "WaitForOperator"),
            (&foreign_token, Value::Null, &default, "Deny"),
            (&foreign_token, keyed("a"), &default, "Deny"),
            (&foreign_token, Value::Null, anywhere, "RecordAndApprove"),
            (&handover, keyed("a"), manual, "Approve"),
            (&handover, arriving, &default, "WaitForHost"),
            (&handover, keyed("b"), &default, "Deny"),
            (&handover, json!({}), &default, "Deny"),
            (&handover, Value::Null, &default, "Deny"),
            (&itself, keyed("a"), manual, "Approve"),
            (&itself, Value::Null, &default, "Deny"),
            (&itself, json!({}), &default, "Deny"),
            (&neighbour, keyed("a"), &default, "Deny"),
            (&own_account, keyed("a"), manual, "Approve"),
            (&own_account, keyed("b"), &default, "Deny"),
            (&other_account, keyed("a"), &default, "Deny"),
            (&token_account, Value::Null, &default, "RecordAndApprove"),
            (&foreign_account, Value::Null, &default, "Deny"),
        ];
        for (spec, host, settings, expected) in cases {
            let known: Option<ByoHost> = from_value(host.clone()).unwrap();
            let decision = decide(
                &from_value(json!({"spec": spec})).unwrap(),
                (&user, Subject::Agent),
                known.as_ref(),
                &EnrollmentToken::None,
                settings,
            );
            assert!(format!("{decision:?}").starts_with(expected), "{spec} {host} {settings:?}: {decision:?}");
        }
    }
}
