//! `host remove --purge`: what happens between a host's reset and the deletion of its ByoHost.

use anyhow::{Context, Result};
use futures::TryStreamExt;

use super::progress;
use crate::{
    api::{
        Object,
        host::ByoHost,
        host_state::command,
        operation::{OperationPhase, OperationType},
    },
    ctl::{
        hosts::{self, Found},
        operation,
        session::Session,
        wait::StatusLine,
    },
};

pub const CONSEQUENCE: &str = "its images, downloads, pod logs and credentials will be removed, and its agent stopped";

/// By an earlier run of the command, after which the agent is gone.
fn is_purged(host: &ByoHost) -> bool {
    host.spec.operation.as_ref().is_some_and(|operation| operation.r#type == OperationType::Purge)
        && host.operation_answer().is_some_and(|answer| answer.phase == OperationPhase::Succeeded)
}

/// Why the host cannot be purged, if it cannot. `is_held` is whether a ByoMachine holds it.
pub fn check(host: &ByoHost, is_held: bool) -> Result<(), String> {
    let is_releasing = host.spec.claim.as_ref().is_some_and(|claim| claim.release.is_some());
    let checked = match host.check_operation(OperationType::Purge) {
        _ if is_purged(host) => Ok(()),
        Ok(()) if hosts::is_offline(host) => Err("it is offline".into()),
        Ok(()) if progress::is_unreset(host) && !is_held && !is_releasing => {
            Err(format!("it may be a node, which {} resets", command("release", host)))
        }
        checked => checked,
    };
    checked.map_err(|why| format!("it cannot be purged, since {why}. Without --purge it is removed all the same"))
}

pub async fn run(session: &Session, mut found: Found, status_line: &mut StatusLine) -> Result<Found> {
    let (name, mut states) = (found.host.name().to_owned(), hosts::follow(session, &found.host));
    while found.host.spec.claim.is_some() || found.host.claim_status().is_some() {
        status_line.say(hosts::state(&found.host));
        found =
            states.try_next().await?.flatten().with_context(|| format!("someone else deleted the ByoHost {name}"))?;
    }
    if is_purged(&found.host) {
        return Ok(found);
    }
    let request = operation::for_host(&found.host, OperationType::Purge);
    let (found, done) =
        operation::run(session, &found.host, request, "is not purged, and not removed", status_line).await?;
    status_line.say(done);
    Ok(found)
}
