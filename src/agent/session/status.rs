//! Keeping the agent's part of the ByoHost's status right, also after it was lost, with a bounded rate of writes.

use std::{sync::Arc, time::Duration};

use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::{ReportSource, Session, Shared};
use crate::{
    agent::channels::WorkerStatus,
    api::{Object, host::ByoHost, names},
    client::{Backoff, describe},
};

const FIELD_MANAGER: &str = "byoh-hostagent";
const FACTS_PERIOD: Duration = Duration::from_secs(30);
/// While a host waits for a claim, what stands in its way is looked at more often.
const PREFLIGHT_PERIOD: Duration = Duration::from_secs(10);
/// Only a step that takes this long is named in status, so that quick ones cost no write.
const SLOW_STEP: Duration = Duration::from_secs(3);

/// A token bucket for writes. A burst covers a claim and its release.
struct WriteLimit {
    /// When the bucket will be full again.
    full_at: Instant,
}

impl WriteLimit {
    const BURST: u32 = 20;
    const PERIOD: Duration = Duration::from_secs(2);

    /// Takes a token, or says when there will be one.
    fn take(&mut self, now: Instant) -> Result<(), Instant> {
        let full_at = self.full_at.max(now) + Self::PERIOD;
        let excess = full_at.saturating_duration_since(now + Self::PERIOD * Self::BURST);
        if !excess.is_zero() {
            return Err(now + excess);
        }
        self.full_at = full_at;
        Ok(())
    }
}

struct Reporter<'a, S> {
    session: &'a Session<'a>,
    shared: &'a Shared,
    source: S,
    limit: WriteLimit,
    backoff: Backoff,
    /// Our own last write, until the watch catches up with it.
    written: Option<Arc<ByoHost>>,
}

pub(super) async fn keep_current(session: &Session<'_>, shared: &Shared, source: impl ReportSource) {
    let (mut watched, mut progress) = (session.watched.subscribe(), session.progress.clone());
    let mut handover = session.handover.clone();
    let mut reporter = Reporter {
        session,
        shared,
        source,
        limit: WriteLimit { full_at: Instant::now() },
        backoff: Backoff::for_requests(),
        written: None,
    };
    let (mut step, mut lists) = ((String::new(), Instant::now()), 0);
    loop {
        let seen = watched.borrow_and_update().clone();
        let mut status = progress.borrow_and_update().clone();
        handover.mark_unchanged();
        let claimed = status.as_ref().is_some_and(|status| status.carries.is_some());
        let mut next_check = Instant::now() + if claimed { FACTS_PERIOD } else { PREFLIGHT_PERIOD };
        if let Some(claim_status) = status.as_mut().and_then(|status| status.carries.as_mut()) {
            if claim_status.step != step.0 {
                step = (claim_status.step.clone(), Instant::now() + SLOW_STEP);
            }
            if step.1 > Instant::now() {
                next_check = step.1;
                claim_status.step.clear();
            }
        }
        if let Some((seen, status)) = seen.zip(status) {
            if std::mem::replace(&mut lists, seen.lists) != seen.lists {
                reporter.written = None;
                shared.duplicates.lock().listed();
            }
            match reporter.update(seen.host, status).await {
                Ok(()) => drop(shared.reported.send_replace(lists)),
                Err(retry_at) => next_check = retry_at,
            }
        }
        let change = reporter.tell_worker_if_alone();
        tokio::select! {
            Ok(()) = watched.changed() => {}
            Ok(()) = progress.changed() => {}
            Ok(()) = handover.changed() => {}
            () = sleep_until(change.into_iter().fold(next_check, Instant::min)) => reporter.written = None,
        }
    }
}

impl<S: ReportSource> Reporter<'_, S> {
    /// Writes the report if the ByoHost has another. `Err` is when to try again.
    async fn update(&mut self, seen: Arc<ByoHost>, status: WorkerStatus) -> Result<(), Instant> {
        let is_newer =
            |written: &Arc<ByoHost>| written.metadata.uid == seen.metadata.uid && written.revision() > seen.revision();
        let known = self.written.clone().filter(is_newer).unwrap_or(seen);
        self.shared.duplicates.lock().observe(&known, self.source.instance(), Instant::now());
        self.tell_worker_if_alone();

        let mut report = self.source.read(&known, status).await;
        if let Some(agent) = &mut report.agent {
            (agent.instance, agent.handover) = (self.source.instance().into(), self.session.handover.borrow().clone());
            agent.token_secret = self.shared.credentials.token_secret.clone().unwrap_or_default();
        }
        if !self.shared.duplicates.lock().amend(&mut report, &known.status.report) {
            return Ok(());
        }
        self.limit.take(Instant::now())?;
        let patch = Patch::Apply(json!({"apiVersion": names::API_VERSION, "kind": "ByoHost", "status": report}));
        let (name, params) = (&self.shared.credentials.user.host, PatchParams::apply(FIELD_MANAGER).force());
        match self.shared.hosts().patch_status(name, &params, &patch).await {
            Ok(host) => {
                self.shared.duplicates.lock().has_written(&host, Instant::now());
                (self.written, self.backoff) = (Some(Arc::new(host)), Backoff::for_requests());
                Ok(())
            }
            Err(error) => {
                tracing::warn!("cannot write this host's status: {}", describe(&error));
                Err(Instant::now() + self.backoff.next_delay())
            }
        }
    }

    /// Returns when the answer will change by itself.
    fn tell_worker_if_alone(&self) -> Option<Instant> {
        let (duplicates, now) = (self.shared.duplicates.lock(), Instant::now());
        let is_alone = duplicates.is_alone(now);
        self.session.sole_agent.send_if_modified(|known| std::mem::replace(known, is_alone) != is_alone);
        duplicates.next_change(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_there_is_one_write_in_each_period() {
        let start = Instant::now();
        let mut limit = WriteLimit { full_at: start };
        let attempts = (0..=1000).map(|count| start + Duration::from_millis(10) * count);
        assert_eq!(attempts.filter(|now| limit.take(*now).is_ok()).count(), 25);
        assert_eq!(limit.take(start + Duration::from_secs(11)), Err(start + Duration::from_secs(12)));
    }
}
