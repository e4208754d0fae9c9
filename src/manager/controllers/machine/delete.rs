//! Deleting a ByoMachine: the release timeout, and what is reported of the claim protocol's progress.

use jiff::Timestamp;

use super::outcome::Outcome;
use crate::{
    api::{condition::ConditionUpdate, host::Release, machine::ByoMachine},
    manager::{
        controllers::{
            claim::{self, Deletion, ReleaseOutcome},
            context::Context,
            events, host,
            live_api_server::LiveApiServer,
        },
        runtime::{Event, ObjectKey, Result},
    },
};

/// Leaves the machine's latest version in `byo_machine`, also if a request fails.
pub async fn run(ctx: &Context, byo_machine: &mut ByoMachine) -> Result<Outcome> {
    let (now, liveness) = (Timestamp::now(), &ctx.scheduler.liveness);
    // An agent cannot report while the management cluster is down, so the timeout starts over after that.
    let since_outage = ctx.settings.release_timeout.saturating_sub(liveness.listening_for());
    let time_left = |release: &Release| host::release_time_left(ctx, release, now).max(since_outage);
    let server = LiveApiServer::for_machine(ctx, byo_machine);
    let deletion = claim::delete_machine(&server, byo_machine, now, |release| time_left(release).is_zero()).await?;

    let name = byo_machine.spec.pick.as_ref().map(|pick| pick.host.as_str()).unwrap_or_default();
    Ok(match deletion {
        Deletion::OnHold => Outcome::Unchanged,
        Deletion::Refused(condition) => Outcome::Waiting(condition),
        Deletion::AwaitingAgent(host) => {
            let ready = host::status::state(&host, liveness.of(&ObjectKey::of(&*host)), true, false).ready;
            let condition =
                ConditionUpdate::mark_false(ready.reason, format!("Releasing host {name}: {}", ready.message));
            match host.spec.claim.and_then(|claim| claim.release) {
                Some(release) => Outcome::RequeueAfter(condition, time_left(&release)),
                None => Outcome::Waiting(condition),
            }
        }
        Deletion::Ended(outcome) => {
            ctx.durations.released(byo_machine, &outcome, Timestamp::now());
            if let Some(event) = release_event(&outcome, name) {
                ctx.events.publish(byo_machine, events::of_machine(byo_machine, event));
            }
            Outcome::Unchanged
        }
    })
}

fn release_event(outcome: &ReleaseOutcome, host: &str) -> Option<Event> {
    Some(match outcome {
        ReleaseOutcome::NoHost => return None,
        ReleaseOutcome::Clean => Event::normal("ByoHostReleaseSucceeded", format!("Released ByoHost {host}")),
        ReleaseOutcome::Quarantined => {
            Event::warning("ByoHostQuarantined", format!("ByoHost {host} was not clean within --release-timeout"))
        }
        ReleaseOutcome::Orphaned => {
            let note = format!("ByoHost {host} was not reset, since its Machine or namespace was deleted first");
            Event::warning("ByoHostOrphaned", note)
        }
    })
}
