//! Decides on the certificate requests of tokens and agents, and records each host's key before it approves.

use std::sync::Arc;

use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};
use kube::{
    Api,
    api::{Patch, PostParams},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    context::Context,
    flags::Flags,
    host::{access, metadata},
    legacy::enrolment,
    queue::{Key, Pass},
    voucher::Voucher,
    writes::params,
};
use crate::{
    api::{
        Object,
        host::{ByoHost, Identity, Report},
        identity::{
            self, AGENT_GROUP, HostUser, KNOWN_HOSTS_GROUP, Subject, TOKEN_GROUP, WAITING_CONDITION, request_condition,
        },
        legacy, names,
    },
    client::{Diagnose, describe},
};

/// Marks an approved request whose key is recorded, so that it never brings a deleted ByoHost back.
const RECORDED_CONDITION: &str = "ByohRecorded";

/// A request that still needs something from us.
#[derive(Serialize, Deserialize)]
pub struct OpenRequest {
    version: Option<String>,
    /// The namespace and name that it asks for, if it is well formed.
    pub host: Option<(String, String)>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Approve,
    RecordAndApprove,
    Wait(String),
    /// The ByoHost is about to change: it awaits adoption, or is the copy of a move that may yet be rolled back.
    Hold,
    Deny(String),
}

/// The group that ties a token to the manager with this `--watch-filter`.
pub fn filter_group(watch_filter: &str) -> String {
    format!("{TOKEN_GROUP}:filter:{}", &names::sha256_hex(watch_filter.as_bytes())[..16])
}

fn is_from(request: &CertificateSigningRequest, group: &str) -> bool {
    request.spec.groups.iter().flatten().any(|member| member == group)
}

pub fn open_request(request: &CertificateSigningRequest) -> Option<OpenRequest> {
    let approval = request_condition(request, "Approved").and_then(|approved| approved.reason.as_deref());
    let closed = approval == Some(legacy::APPROVAL_REASON)
        || ["Denied", "Failed", RECORDED_CONDITION].iter().any(|end| request_condition(request, end).is_some());
    (!closed && [TOKEN_GROUP, AGENT_GROUP, legacy::GROUP].iter().any(|group| is_from(request, group))).then(|| {
        OpenRequest {
            version: request.metadata.resource_version.clone(),
            host: identity::requested_user(request).ok().map(|user| (user.namespace, user.host)),
        }
    })
}

fn decide(
    request: &CertificateSigningRequest,
    (user, subject): (&HostUser, Subject),
    host: Option<&ByoHost>,
    voucher: &Voucher,
    flags: &Flags,
) -> Decision {
    let HostUser { namespace, host: name, fingerprint } = user;
    let known_key = host.and_then(ByoHost::key_fingerprint);
    if is_from(request, legacy::GROUP) {
        return enrolment::takeover(request.spec.username.as_deref().unwrap_or_default(), user, host);
    }
    if host.is_some_and(ByoHost::awaits_adoption) {
        return Decision::Hold;
    }
    if !is_from(request, TOKEN_GROUP) {
        return match request.spec.username.as_deref().and_then(HostUser::parse) {
            requester if requester.as_ref() != Some(user) => {
                Decision::Deny("a host may renew only its own certificate".into())
            }
            _ if known_key == Some(fingerprint) => Decision::Approve,
            _ => Decision::Deny(format!(
                "ByoHost {namespace}/{name} was deleted or has another key; enrol again with a new bootstrap kubeconfig"
            )),
        };
    }
    if request_condition(request, "Approved").is_some() {
        return Decision::RecordAndApprove;
    }
    if !flags.allow_cross_namespace_hosts && !is_from(request, &identity::token_namespace_group(namespace)) {
        return Decision::Deny(format!(
            "this token does not enrol hosts in namespace {namespace}; make one with `byohctl token create -n \
             {namespace}`, or correct the agent's --namespace"
        ));
    }
    if matches!(voucher, Voucher::Revoked) {
        return Decision::Deny("its token was revoked; make another with `byohctl token create`".into());
    }
    if is_from(request, KNOWN_HOSTS_GROUP) {
        return match known_key.filter(|known| known == fingerprint) {
            Some(_) if host.is_some_and(|host| host.annotation(names::MOVE).is_some()) => Decision::Hold,
            Some(_) => Decision::Approve,
            None => Decision::Deny(format!(
                "this token admits only known hosts, and no ByoHost {namespace}/{name} with this key has arrived here"
            )),
        };
    }
    let wait = |why: &str| Decision::Wait(format!("{why}; run `byohctl host approve {name} -n {namespace}`"));
    // After a move no agent has reported, and a Go agent can come back only with a new key.
    let returns = |host: &ByoHost| subject == Subject::GoAgent && host.status.report == Report::default();
    match known_key {
        Some(known) if known == fingerprint => Decision::Approve,
        _ if !voucher.admits(user) => Decision::Deny(
            "its token has admitted all the hosts that it may; make another with `byohctl token create`".into(),
        ),
        Some(_) => wait("the host is known by another key, as after re-imaging"),
        None if host.is_some_and(|host| host.is_legacy() && !returns(host)) => {
            wait("the name belongs to a v0.5.0 host")
        }
        None if host.is_some_and(|host| !voucher.vouches_for_labels_of(host)) => {
            wait("the ByoHost has a trusted label that this token does not give")
        }
        None if flags.approves_by_hand() => wait("MANUAL_CSR_APPROVAL is enabled"),
        None => Decision::RecordAndApprove,
    }
}

pub async fn reconcile(ctx: Arc<Context>, key: Key) -> Pass {
    let requests = Api::<CertificateSigningRequest>::all(ctx.client.clone());
    let request = requests.get_opt(&key.name).await?.filter(|request| open_request(request).is_some());
    let Some(request) = request else { return Ok(None) };
    let (user, subject) = match identity::requested(&request) {
        Ok(requested) => requested,
        Err(fault) => return deny(&requests, &request, &fault).await,
    };
    if ctx.flags.namespace().is_some_and(|watched| watched != user.namespace) {
        return Ok(None);
    }
    let host: Option<ByoHost> = ctx.live(&user.namespace, &user.host).await?;
    let token_is_ours = ctx.flags.watch_filter().is_none_or(|value| is_from(&request, &filter_group(value)));
    if !host.as_ref().map_or(token_is_ours, |host| ctx.is_ours(host)) {
        return Ok(None);
    }

    if subject == Subject::GoAgent
        && let Some(why) = enrolment::refusal(&ctx, &user, host.as_ref()).await?
    {
        return deny(&requests, &request, &why).await;
    }

    let voucher = Voucher::of(&ctx, &request).await?;
    match decide(&request, (&user, subject), host.as_ref(), &voucher, &ctx.flags) {
        Decision::Deny(why) => return deny(&requests, &request, &why).await,
        Decision::Wait(why) => return answer(&requests, &request, &[WAITING_CONDITION], &why).await,
        Decision::Hold => return Ok(None),
        Decision::Approve => {}
        Decision::RecordAndApprove => match record(&ctx, (&user, subject), host.as_ref(), &voucher).await {
            Ok(host) => {
                ctx.events.normal(&host, "HostEnrolled", &format!("Its agent has key {}", user.fingerprint));
                // A Go agent ends at its first refusal.
                if subject == Subject::GoAgent && host.spec.claim.is_none() {
                    access::grant(&ctx, &host, false).await?;
                }
            }
            // The namespace does not exist or is going, or a policy refuses the host.
            Err(error) if host.is_none() && matches!(error.code(), Some(400 | 403 | 404 | 422)) => {
                return deny(&requests, &request, &format!("cannot create the ByoHost: {}", describe(&error))).await;
            }
            Err(error) => return Err(error),
        },
    }
    let message = format!("the key is that of ByoHost {}/{}", user.namespace, user.host);
    answer(&requests, &request, &["Approved", RECORDED_CONDITION], &message).await
}

async fn record(
    ctx: &Context,
    (user, subject): (&HostUser, Subject),
    host: Option<&ByoHost>,
    voucher: &Voucher,
) -> kube::Result<ByoHost> {
    voucher.spend(ctx, user).await?;
    let mut wanted = host.cloned().unwrap_or_default();
    voucher.stamp(&mut wanted);
    wanted.spec.identity = Some(match subject {
        Subject::Agent => Identity { key_fingerprint: user.fingerprint.clone(), ..Identity::default() },
        Subject::GoAgent => Identity { legacy: true, ..wanted.spec.identity.unwrap_or_default() },
    });
    metadata::mark_legacy(&mut wanted);
    match host {
        Some(host) => ctx.update(host, &wanted).await,
        None => {
            wanted.metadata.name = Some(user.host.clone());
            let filter = ctx.flags.watch_filter().map(|value| (names::WATCH_FILTER.into(), value.into()));
            wanted.metadata.labels.get_or_insert_default().extend(filter);
            ctx.api(&user.namespace).create(&PostParams::default(), &wanted).await
        }
    }
}

async fn deny(requests: &Api<CertificateSigningRequest>, request: &CertificateSigningRequest, why: &str) -> Pass {
    // An approval cannot be taken back, and Kubernetes' own signers are the only ones that we may speak for.
    if identity::is_undecided(request) && request.spec.signer_name.starts_with("kubernetes.io/") {
        return answer(requests, request, &["Denied"], why).await;
    }
    tracing::warn!(request = request.name(), requester = request.spec.username, "enrolling no host: {why}");
    Ok(None)
}

/// Adds conditions to a request, unless it has changed since it was read.
async fn answer(
    requests: &Api<CertificateSigningRequest>,
    request: &CertificateSigningRequest,
    types: &[&str],
    message: &str,
) -> Pass {
    let before = request.status.as_ref().and_then(|status| status.conditions.clone()).unwrap_or_default();
    let outdated = |old: &_| {
        matches!(old, CertificateSigningRequestCondition { type_, .. } if type_ == WAITING_CONDITION)
            && old.message.as_deref() != Some(message)
    };
    let mut conditions: Vec<_> = before.iter().filter(|old| !outdated(old)).cloned().collect();
    for r#type in types {
        if conditions.iter().all(|present| present.type_ != *r#type) {
            conditions.push(CertificateSigningRequestCondition {
                type_: (*r#type).into(),
                status: "True".into(),
                reason: Some("ByohApprover".into()),
                message: Some(message.into()),
                ..CertificateSigningRequestCondition::default()
            });
        }
    }
    if conditions != before {
        let version = &request.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version}, "status": {"conditions": conditions}});
        requests.patch_approval(request.name(), &params(), &Patch::Merge(patch)).await?;
        tracing::info!(
            request = request.name(),
            requester = request.spec.username,
            answer = types.first(),
            "{message}"
        );
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    #[test]
    fn what_the_old_manager_approved_needs_nothing_more() {
        let is_open = |reason: &str| {
            let spec = json!({"groups": [TOKEN_GROUP], "request": "", "signerName": ""});
            let status = json!({"conditions": [{"type": "Approved", "status": "True", "reason": reason}]});
            open_request(&from_value(json!({"spec": spec, "status": status})).unwrap()).is_some()
        };
        assert!(is_open("KubectlApprove") && !is_open("Approved by ByoAdmission Controller"));
    }

    #[test]
    fn who_is_approved_without_a_person() {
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
        let keyed = |key: &str| json!({"spec": {"identity": {"keyFingerprint": key.repeat(64)}}});
        let unadopted = json!({"status": {"hostinfo": {"osname": "linux"}}});
        let legacy = json!({"spec": {"identity": {"legacy": true}}});
        let (predecessor, other_go_agent) =
            (from("byoh:host:node1", &["byoh:hosts"]), from("byoh:host:node", &["byoh:hosts"]));
        let arriving = json!({"metadata": {"annotations": {names::MOVE: "1"}}, "spec": keyed("a")["spec"]});
        let (manual, anywhere) = ("--manual-csr-approval=enable", "--allow-cross-namespace-hosts");

        let cases = [
            (&token, Value::Null, "-v0", "RecordAndApprove"),
            (&token, json!({}), "-v0", "RecordAndApprove"),
            (&token, keyed("a"), "-v0", "Approve"),
            (&token, keyed("b"), "-v0", "Wait"),
            (&token, legacy.clone(), "-v0", "Wait"),
            (&token, unadopted.clone(), "-v0", "Hold"),
            (&predecessor, unadopted, "-v0", "Hold"),
            (&predecessor, legacy.clone(), manual, "RecordAndApprove"),
            (&predecessor, keyed("a"), "-v0", "Approve"),
            (&predecessor, keyed("b"), "-v0", "Deny"),
            (&predecessor, json!({}), "-v0", "Deny"),
            (&predecessor, Value::Null, "-v0", "Deny"),
            (&other_go_agent, legacy, "-v0", "Deny"),
            (&token, Value::Null, manual, "Wait"),
            (&foreign_token, Value::Null, "-v0", "Deny"),
            (&foreign_token, keyed("a"), "-v0", "Deny"),
            (&foreign_token, Value::Null, anywhere, "RecordAndApprove"),
            (&handover, keyed("a"), manual, "Approve"),
            (&handover, arriving, "-v0", "Hold"),
            (&handover, keyed("b"), "-v0", "Deny"),
            (&handover, json!({}), "-v0", "Deny"),
            (&handover, Value::Null, "-v0", "Deny"),
            (&itself, keyed("a"), manual, "Approve"),
            (&itself, Value::Null, "-v0", "Deny"),
            (&itself, json!({}), "-v0", "Deny"),
            (&neighbour, keyed("a"), "-v0", "Deny"),
        ];
        for (spec, host, flag, expected) in cases {
            let flags = Flags::read(["manager".into(), flag.into()]).unwrap();
            let known: Option<ByoHost> = from_value(host.clone()).unwrap();
            let decision = decide(
                &from_value(json!({"spec": spec})).unwrap(),
                (&user, Subject::Agent),
                known.as_ref(),
                &Voucher::None,
                &flags,
            );
            assert!(format!("{decision:?}").starts_with(expected), "{spec} {host} {flag}: {decision:?}");
        }
    }
}
