//! On which hosts a ByoMaintenance starts now, and its status, as a pure function.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;

use crate::api::{
    Object,
    condition::ConditionUpdate,
    maintenance::{
        Action, ByoMaintenance, HostProgress, HostState, MAX_LISTED_HOSTS, MaintenancePhase, MaintenanceStatus,
        WindowState,
    },
    reason::Reason,
};

/// No watch shows a Machine's health.
const POLL_INTERVAL_WHILE_WAITING: Duration = Duration::from_secs(10);
/// Certificates come due with no change of any object.
const POLL_INTERVAL_WHILE_IDLE: Duration = Duration::from_secs(3600);
pub const STARTING: &str = "Starting";

/// A host that a job selects, or has locked.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub name: String,
    pub is_node: bool,
    /// The cluster in whose control plane it is.
    pub control_plane_of: Option<String>,
    /// What is happening there, if this job has locked it.
    pub activity: Option<String>,
    pub skip: Option<(HostState, String)>,
    /// Why it cannot start now.
    pub obstacle: Option<String>,
    /// It is a node that is offline, or that something else has taken out of service.
    pub is_out_of_service: bool,
}

pub struct Plan {
    pub start: Vec<String>,
    /// Without its conditions.
    pub status: MaintenanceStatus,
    pub ready: ConditionUpdate,
    pub requeue_after: Option<Duration>,
}

/// Why the job starts nothing and gives its drains up, if it does.
pub fn halt(job: &ByoMaintenance, now: Timestamp) -> Option<String> {
    match (job.progress().failure, window(job, now)) {
        _ if job.spec.check().is_err() => Some("The spec is invalid".into()),
        (Some(failure), _) => Some(format!("The job has failed on host {}", failure.host)),
        _ if is_paused(job) || job.is_deleting() => Some("The job is paused".into()),
        (None, Some(WindowState::ClosedUntil(time))) => Some(format!("The window opens at {time}")),
        (None, Some(WindowState::OpenUntil(_)) | None) => None,
    }
}

fn is_paused(job: &ByoMaintenance) -> bool {
    job.spec.paused || job.is_paused_or_moving()
}

fn window(job: &ByoMaintenance, now: Timestamp) -> Option<WindowState> {
    job.spec.window.as_ref()?.state(now).ok()
}

/// How many more hosts `maxUnavailable` allows.
pub fn room(job: &ByoMaintenance, targets: &[Target]) -> usize {
    let counts = |it: &&Target| it.activity.is_some() || (it.is_out_of_service && job.spec.action == Action::Reboot);
    job.spec.budget(targets.len()).unwrap_or(0).saturating_sub(targets.iter().filter(counts).count())
}

pub fn decide(job: &ByoMaintenance, mut targets: Vec<Target>, now: Timestamp) -> Plan {
    // What can do the least harm shows first whether the action works.
    targets.sort_by_cached_key(|it| (it.is_node, it.control_plane_of.is_some(), it.name.clone()));
    let (progress, halt, mut room) = (job.progress(), halt(job, now), room(job, &targets));
    let no_room = match targets.iter().find(|it| it.is_out_of_service && it.activity.is_none()) {
        Some(other) if job.spec.action == Action::Reboot => {
            format!("maxUnavailable is reached, counting host {}, which is out of service", other.name)
        }
        _ => "maxUnavailable is reached".into(),
    };
    let (mut start, mut hosts, mut control_planes) = (Vec::new(), Vec::new(), BTreeSet::new());
    for Target { name, activity, skip, obstacle, control_plane_of, .. } in targets {
        let failure = progress.failure.as_ref().filter(|failure| failure.host == name);
        let (state, message) = match (failure, activity, skip, obstacle.or(halt.clone())) {
            (Some(failure), ..) => (HostState::Failed, failure.message.clone()),
            (_, Some(activity), ..) => (HostState::Running, activity),
            _ if progress.is_done(&name) => (HostState::Done, String::new()),
            (.., Some(skip), _) => skip,
            _ if progress.completed => (HostState::NotRequired, "The job had ended".into()),
            (.., Some(obstacle)) => (HostState::Waiting, obstacle),
            _ if room == 0 => (HostState::Waiting, no_room.clone()),
            _ if control_plane_of
                .is_some_and(|cluster| job.spec.action.disrupts() && !control_planes.insert(cluster)) =>
            {
                (HostState::Waiting, "Another member of its control plane comes first".into())
            }
            _ => {
                room -= 1;
                start.push(name.clone());
                (HostState::Running, STARTING.into())
            }
        };
        let state = if job.spec.standing && state == HostState::NotRequired { HostState::Done } else { state };
        hosts.push(HostProgress { name, state, message });
    }
    hosts.sort_by_key(|host| host.state);
    let count = |states: &[HostState]| hosts.iter().filter(|host| states.contains(&host.state)).count() as i32;
    let (phase, ready) = summary(job, &hosts);
    let status = MaintenanceStatus {
        phase: Some(phase),
        done: count(&[HostState::Done]),
        running: count(&[HostState::Running]),
        waiting: count(&[HostState::Waiting]),
        skipped: count(&[HostState::Unable, HostState::NotRequired]),
        hosts: hosts.into_iter().take(MAX_LISTED_HOSTS).collect(),
        conditions: Vec::new(),
    };
    let requeue_after = match (phase, window(job, now)) {
        (MaintenancePhase::Paused | MaintenancePhase::Failed | MaintenancePhase::Succeeded, _) => None,
        (MaintenancePhase::Idle, _) => Some(POLL_INTERVAL_WHILE_IDLE),
        (MaintenancePhase::Waiting, Some(WindowState::ClosedUntil(time))) => {
            Some(time.duration_since(now).unsigned_abs().min(POLL_INTERVAL_WHILE_IDLE))
        }
        (MaintenancePhase::Running | MaintenancePhase::Waiting, _) => Some(POLL_INTERVAL_WHILE_WAITING),
    };
    Plan { start, status, ready, requeue_after }
}

fn summary(job: &ByoMaintenance, hosts: &[HostProgress]) -> (MaintenancePhase, ConditionUpdate) {
    let first = |state| hosts.iter().find(|it| it.state == state).map(|it| format!("Host {}: {}", it.name, it.message));
    let not_ready = |phase, reason, message: String| (phase, ConditionUpdate::mark_false(reason, message));
    let (progress, resume) = (job.progress(), format!("`byohctl maintenance resume {} -n {}`", job.name(), job.ns()));
    if let Err(fault) = job.spec.check() {
        not_ready(MaintenancePhase::Failed, Reason::InvalidSpec, format!("spec: {fault}"))
    } else if let Some(failure) = progress.failure {
        let remedy = format!("Fix the cause, then raise spec.retry or run {resume}");
        let message = format!("Host {}: {}\n{remedy}", failure.host, failure.message);
        not_ready(MaintenancePhase::Failed, Reason::MaintenanceFailed, message)
    } else if is_paused(job) && !progress.completed {
        not_ready(MaintenancePhase::Paused, Reason::Paused, format!("To go on, run {resume}"))
    } else if let Some(activity) = first(HostState::Running) {
        not_ready(MaintenancePhase::Running, Reason::MaintenanceRunning, activity)
    } else if let Some(obstacle) = first(HostState::Waiting) {
        not_ready(MaintenancePhase::Waiting, Reason::MaintenanceWaiting, obstacle)
    } else if hosts.is_empty() && !progress.completed {
        not_ready(MaintenancePhase::Waiting, Reason::MaintenanceWaiting, "No host matches spec.selector".into())
    } else {
        let message = first(HostState::Unable).unwrap_or_default();
        let phase = if job.spec.standing { MaintenancePhase::Idle } else { MaintenancePhase::Succeeded };
        (phase, ConditionUpdate { message, ..ConditionUpdate::mark_true(Reason::MaintenanceDone) })
    }
}
