//! The agent's metrics. They are noted as things happen, so they need no task or timer. There is no histogram, since
//! a fleet multiplies each series by its hosts.

use std::{
    process::Stdio,
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{
    process::Command,
    time::{Instant, timeout},
};

use super::{
    channels::{HeartbeatResult, WorkerStatus},
    plan::Step,
};
use crate::{
    api::reason::Reason,
    daemon::{self, Labels, ListenAddress, register_reading},
};

/// A unit that hangs keeps a boot from ever ending.
const BOOT_TIMEOUT: Duration = Duration::from_secs(5 * 60);

static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

#[derive(Default)]
struct Metrics {
    connected: Gauge,
    heartbeats: Family<Labels, Counter>,
    steps: Family<Labels, Counter>,
    step_durations: Family<Labels, Gauge<f64, AtomicU64>>,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    stage: Option<&'static str>,
    problem: Option<Reason>,
    renewal: Option<Timestamp>,
    expiry: Option<Timestamp>,
}

/// The default port is a popular one, and the host's own services matter more than these metrics. So this waits until
/// the boot has ended, by when they have their ports, and does without if one of them has this one.
pub async fn serve(address: ListenAddress) {
    let mut booted = Command::new("systemctl");
    booted.args(["is-system-running", "--wait"]).stdin(Stdio::null()).kill_on_drop(true);
    // Its exit status only says whether any unit has failed.
    let _ = timeout(BOOT_TIMEOUT, booted.output()).await;
    if let Err(error) = address.serve(daemon::metrics_routes(registry())).await {
        tracing::warn!("serving no metrics on {address}: {error}; choose another address with --metricsbindaddress");
    }
}

fn registry() -> Registry {
    let mut whole = daemon::new_registry();
    let agent = whole.sub_registry_with_prefix("agent");
    agent.register("connected", "Whether the last heartbeat was accepted", METRICS.connected.clone());
    agent.register("heartbeats", "Heartbeats, by result", METRICS.heartbeats.clone());
    agent.register("steps", "Steps that ran to their end, by step and result", METRICS.steps.clone());
    agent.register("last_step_duration_seconds", "How long each step last took", METRICS.step_durations.clone());

    let state = || *METRICS.state.lock();
    register_reading(agent, "stage", "How far the host's claim has come.", move || {
        state().stage.map(|stage| (vec![("stage", stage)], 1))
    });
    register_reading(agent, "problem", "What has failed, or stands in the way.", move || {
        state().problem.map(|reason| (vec![("reason", reason.as_str())], 1))
    });
    let seconds = |time: Timestamp| (Labels::new(), time.as_second());
    register_reading(agent, "certificate_renewal_timestamp_seconds", "When renewal is due.", move || {
        state().renewal.map(seconds)
    });
    register_reading(agent, "certificate_expiry_timestamp_seconds", "When the certificate ends.", move || {
        state().expiry.map(seconds)
    });
    whole
}

pub fn certificate(renewal: Timestamp, expiry: Option<Timestamp>) {
    let mut state = METRICS.state.lock();
    (state.renewal, state.expiry) = (Some(renewal), expiry);
}

pub fn heartbeat(heartbeat: HeartbeatResult) {
    let result = match heartbeat {
        HeartbeatResult::Accepted => "success",
        HeartbeatResult::Refused => "refused",
        HeartbeatResult::Failed => "error",
    };
    METRICS.heartbeats.get_or_create(&vec![("result", result)]).inc();
    METRICS.connected.set(i64::from(heartbeat == HeartbeatResult::Accepted));
}

pub fn progress(progress: &WorkerStatus) {
    let claim_status = progress.carries.as_ref();
    let problem = progress.obstacle.as_ref().or(claim_status.and_then(|claim_status| claim_status.failure.as_ref()));
    let mut state = METRICS.state.lock();
    state.problem = problem.map(|problem| Reason::reported(&problem.reason));
    state.stage = Some(claim_status.map_or("Unclaimed", |status| status.stage.into()));
}

/// Does a step's work, and notes how it went if it is one that changes the host.
pub async fn timed<E>(step: &Step, work: impl Future<Output = Result<(), E>>) -> Result<(), E> {
    let started = Instant::now();
    let outcome = work.await;
    let step = match step {
        Step::Install => "install",
        Step::Bootstrap => "bootstrap",
        Step::Recover => "recover",
        Step::Finish => "finish",
        Step::Undo => "undo",
        Step::Wait | Step::Refuse(_) | Step::Accept(_) | Step::ConfirmRelease => return outcome,
    };
    let result = if outcome.is_ok() { "success" } else { "error" };
    METRICS.steps.get_or_create(&vec![("step", step), ("result", result)]).inc();
    METRICS.step_durations.get_or_create(&vec![("step", step)]).set(started.elapsed().as_secs_f64());
    outcome
}
