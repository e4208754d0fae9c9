//! The CertificateSigningRequest controller. It approves or denies the requests of tokens and agents, and writes each
//! host's key to its `spec.identity` before it approves.

mod approval;
mod enrollment_token;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};
use kube::{
    Api,
    api::{Patch, PostParams},
};
use serde_json::json;

use self::enrollment_token::EnrollmentToken;
use super::{
    context::Context,
    credentials,
    host::access,
    views::{PendingCsr, RECORDED_CONDITION},
};
use crate::{
    api::{
        Object,
        host::{ByoHost, Identity},
        host_credentials::{HostCredentials, TOKEN_CONDITION},
        identity::{self, Approval, HostUser, Subject, WAITING_CONDITION},
    },
    manager::{
        legacy,
        runtime::{Action, Event, ObjectKey, Result, WithStep, patch_params},
    },
};

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    if waits_for_host_controller(&ctx, &key) {
        return Ok(Action::AwaitChange);
    }
    let requests = Api::<CertificateSigningRequest>::all(ctx.client.clone());
    let request = requests.get_opt(&key.name).await.step("get CertificateSigningRequest", &key)?;
    let Some(request) = request.filter(|request| PendingCsr::of(request).is_some()) else {
        return Ok(Action::AwaitChange);
    };
    let application = match identity::requested(&request) {
        Ok(application) => application,
        Err(fault) => return deny(&requests, &request, &fault).await,
    };
    let (user, subject) = (application.user.clone(), application.subject);
    if ctx.settings.namespace.as_ref().is_some_and(|watched| *watched != user.namespace) {
        return Ok(Action::AwaitChange);
    }
    let host = ctx.hosts.get_uncached(&ObjectKey::new(&user.namespace, &user.host)).await?;
    let enrollment_token = EnrollmentToken::of(&ctx, &request).await?;
    if !host.as_ref().map_or_else(|| enrollment_token.is_ours(&ctx, &request), |host| ctx.manages(host)) {
        return Ok(Action::AwaitChange);
    }

    if let Some(why) = credentials::refusal(&ctx.settings, &request, application.credentials) {
        return deny(&requests, &request, why).await;
    }
    if let Some(why) = ctx.legacy.denial(&user, subject, host.as_ref()).await? {
        return deny(&requests, &request, &why).await;
    }

    match approval::decide(&request, (&user, subject), host.as_ref(), &enrollment_token, &ctx.settings) {
        Approval::Deny(why) => return deny(&requests, &request, &why).await,
        Approval::WaitForOperator(why) => {
            let Some(left) = approval::time_to_approve(&request, &enrollment_token, Timestamp::now()) else {
                let why = "nobody approved it before its token expired, or within a day; enroll again with a new token";
                return deny(&requests, &request, why).await;
            };
            set_conditions(&requests, &request, &[(WAITING_CONDITION, &why)]).await?;
            return Ok(Action::RequeueAfter(left));
        }
        Approval::WaitForHost => return Ok(Action::AwaitChange),
        Approval::Approve => {}
        Approval::RecordAndApprove => {
            match record_key(&ctx, (&user, subject), host.as_ref(), &enrollment_token).await {
                Ok(host) => {
                    ctx.events.publish(
                        &host,
                        Event::normal("HostEnrolled", format!("Its agent has key {}", user.fingerprint)),
                    );
                    // An agent without a journal exits at its first 403, so its Role must exist before its certificate.
                    if !host.agent_features().journal && host.spec.claim.is_none() {
                        access::grant(&ctx, &host, false).await?;
                    } else if identity::is_undecided(&request) && host.status.phase.is_none() {
                        // Each change of the ByoHost queues the request again.
                        return Ok(Action::AwaitChange);
                    }
                }
                // The namespace does not exist or is terminating, or a policy refuses the host.
                Err(error) if host.is_none() && matches!(error.code(), Some(400 | 403 | 404 | 422)) => {
                    return deny(&requests, &request, &error.to_string()).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
    let message = format!("the key is that of ByoHost {}/{}", user.namespace, user.host);
    let token = credentials::answer(&ctx, &request, &application, host.as_ref()).await?;
    let mut conditions = vec![("Approved", message.as_str()), (RECORDED_CONDITION, &message)];
    conditions.extend(token.as_deref().map(|token| (TOKEN_CONDITION, token)));
    set_conditions(&requests, &request, &conditions).await
}

/// Whether the request's ByoHost is too new to have a `status.phase`, which is written after its Role. With its
/// credentials any earlier, an agent would poll for access, and give up if thousands of hosts were ahead of it.
fn waits_for_host_controller(ctx: &Context, request: &ObjectKey) -> bool {
    let name = ctx.csrs.get(request).flatten().and_then(|pending| pending.host);
    let host = name.and_then(|(namespace, name)| ctx.hosts.get(&ObjectKey::new(&namespace, &name)));
    host.is_some_and(|host| ctx.manages(&host) && !host.is_moving_out() && host.status.phase.is_none())
}

async fn record_key(
    ctx: &Context,
    (user, subject): (&HostUser, Subject),
    host: Option<&ByoHost>,
    enrollment_token: &EnrollmentToken,
) -> Result<ByoHost> {
    enrollment_token.record_use(ctx, user).await?;
    let mut wanted = host.cloned().unwrap_or_default();
    enrollment_token.add_labels(&mut wanted);
    if subject == Subject::Agent {
        wanted.spec.identity = Some(Identity { key_fingerprint: user.fingerprint.clone(), ..Identity::default() });
    }
    legacy::record_identity(&mut wanted, subject);
    match host {
        Some(host) => ctx.hosts.update(host, &wanted).await,
        None => {
            wanted.metadata.name = Some(user.host.clone());
            wanted.metadata.labels.get_or_insert_default().extend(ctx.settings.watch_filter.label());
            let created = ctx.api(&user.namespace).create(&PostParams::default(), &wanted).await;
            created.step("create ByoHost", ObjectKey::new(&user.namespace, &user.host))
        }
    }
}

async fn deny(
    requests: &Api<CertificateSigningRequest>,
    request: &CertificateSigningRequest,
    why: &str,
) -> Result<Action> {
    // An approval cannot be taken back, and the manager's RBAC only covers Kubernetes' signers and its own.
    let signer = &request.spec.signer_name;
    if identity::is_undecided(request)
        && (signer.starts_with("kubernetes.io/") || HostCredentials::of_signer(signer).is_some())
    {
        return set_conditions(requests, request, &[("Denied", why)]).await;
    }
    tracing::warn!(request = request.name(), requester = request.spec.username, "enrolling no host: {why}");
    Ok(Action::AwaitChange)
}

/// Adds conditions, each a type and a message, to a request, unless it has changed since it was read.
async fn set_conditions(
    requests: &Api<CertificateSigningRequest>,
    request: &CertificateSigningRequest,
    added: &[(&str, &str)],
) -> Result<Action> {
    let (answer, message) = added.first().copied().unwrap_or_default();
    let before = request.status.as_ref().and_then(|status| status.conditions.clone()).unwrap_or_default();
    let outdated = |old: &_| {
        matches!(old, CertificateSigningRequestCondition { type_, .. } if type_ == WAITING_CONDITION)
            && old.message.as_deref() != Some(message)
    };
    let mut conditions: Vec<_> = before.iter().filter(|old| !outdated(old)).cloned().collect();
    for (r#type, message) in added {
        if conditions.iter().all(|present| present.type_ != *r#type) {
            conditions.push(CertificateSigningRequestCondition {
                type_: (*r#type).into(),
                status: "True".into(),
                reason: Some("ByohApprover".into()),
                message: Some((*message).into()),
                ..CertificateSigningRequestCondition::default()
            });
        }
    }
    if conditions != before {
        let version = &request.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version}, "status": {"conditions": conditions}});
        requests
            .patch_approval(request.name(), &patch_params(), &Patch::Merge(patch))
            .await
            .step("update the approval of CertificateSigningRequest", request.name())?;
        tracing::info!(request = request.name(), requester = request.spec.username, answer, "{message}");
    }
    Ok(Action::AwaitChange)
}
