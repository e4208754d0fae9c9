//! Asking a host for an operation, and following it.

use anyhow::{Result, anyhow, bail};
use futures::TryStreamExt;
use jiff::Timestamp;
use serde_json::json;

use super::{
    failure::{Exit, Request},
    hosts::{self, Found},
    session::Session,
    wait::StatusLine,
};
use crate::{
    api::{
        Object,
        host::ByoHost,
        operation::{Operation, OperationPhase, OperationType},
    },
    client::{Backoff, Diagnose, merge_patch},
};

const TRIES: usize = 8;

/// An operation for the node that the host is now, if it is one.
pub fn for_host(host: &ByoHost, r#type: OperationType) -> Operation {
    let claim_id = host.holder().map(|holder| holder.id.clone()).unwrap_or_default();
    Operation { claim_id, requested_by: "byohctl".into(), ..Operation::new(r#type, Timestamp::now()) }
}

/// Why the host cannot carry out such an operation at once, if it cannot.
pub fn check(host: &ByoHost, r#type: OperationType) -> Result<(), String> {
    host.check_operation(r#type)?;
    match host.busy_with() {
        _ if hosts::is_offline(host) => Err("it is offline".into()),
        Some(what) => Err(format!("it is busy with {what}")),
        None => Ok(()),
    }
}

/// Returns the operation's ID. If the same one is running already, that one's.
pub async fn request(session: &Session, host: &ByoHost, operation: Operation) -> Result<String> {
    let (name, mut backoff) = (host.name(), Backoff::for_requests());
    let refused = |why| Exit::Refused.because(format!("{name} is not asked: {why}"));
    let is_same = |other: &&Operation| {
        let Operation { id, requested_at, plan_secret, .. } = (*other).clone();
        **other == Operation { id, requested_at, plan_secret, ..operation.clone() }
    };
    for _ in 0..TRIES {
        let host = hosts::reread(session, host).await?.host;
        host.check_operation(operation.r#type).map_err(refused)?;
        let status = host.operation_status().filter(|status| status.phase == OperationPhase::Running);
        if let Some(same) = host.spec.operation.as_ref().filter(is_same).filter(|_| status.is_some()) {
            return Ok(same.id.clone());
        }
        // One that is only downloading, for no upgrade, can give way.
        let gives_way =
            host.spec.operation.as_ref().is_some_and(|it| it.r#type == OperationType::Prepare && !it.is_of_upgrade());
        if let Some(what) = host.busy_with().filter(|_| !gives_way || host.maintenance_lock().is_some()) {
            return Err(refused(format!("it is busy with {what}")));
        }
        let change = merge_patch(&json!(host.spec.operation), &json!(operation));
        let patch =
            json!({"metadata": {"resourceVersion": host.metadata.resource_version}, "spec": {"operation": change}});
        match hosts::patch(session, &host, patch).await {
            Err(error) if error.is_conflict() => backoff.wait().await,
            written => return written.map(|_| operation.id.clone()).to(format!("ask {name} for an operation")),
        }
    }
    bail!("{name} keeps changing; try again")
}

/// Returns the host, and what the agent says it has done. `failed` follows the host's name in the error.
pub async fn follow(
    session: &Session,
    host: &ByoHost,
    id: &str,
    failed: &str,
    status_line: &mut StatusLine,
) -> Result<(Found, String)> {
    let (name, mut states) = (host.name(), hosts::follow(session, host));
    while let Some(Some(found)) = states.try_next().await? {
        let status = found.host.operation_status().filter(|status| status.id == id);
        let status = status.ok_or_else(|| anyhow!("{name} was given another operation meanwhile"))?;
        match status.phase {
            OperationPhase::Succeeded => return Ok((found, status.message)),
            OperationPhase::Failed => bail!("{name} {failed}: {}", status.message),
            OperationPhase::Running if hosts::is_offline(&found.host) => {
                status_line.say("The agent is offline. The request stays".into())
            }
            OperationPhase::Running => status_line.say(status.message),
        }
    }
    bail!("{name} was deleted")
}

/// [`request`], and then [`follow`].
pub async fn run(
    session: &Session,
    host: &ByoHost,
    operation: Operation,
    failed: &str,
    status_line: &mut StatusLine,
) -> Result<(Found, String)> {
    let id = request(session, host, operation).await?;
    follow(session, host, &id, failed, status_line).await
}
