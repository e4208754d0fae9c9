//! Shows a ByoMaintenance's progress.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use futures::TryStreamExt;

use crate::{
    api::{
        condition::{Conditions, READY},
        maintenance::{ByoMaintenance, HostProgress, HostState, MaintenancePhase},
    },
    ctl::{
        args::Format,
        failure::Exit,
        output::{self, indented, remark},
        session::Session,
        wait::{self, StatusLine},
    },
};

/// Until the job has succeeded, or has failed and left its hosts.
pub async fn follow(session: &Session, name: &str, timeout: Duration) -> Result<()> {
    let (mut shown, mut status_line) = (BTreeMap::<String, HostProgress>::new(), StatusLine::new(name));
    let ended = async {
        let mut states = wait::follow(session.api::<ByoMaintenance>(&session.namespace), name);
        while let Some(Some(job)) = states.try_next().await? {
            let Some(ready) = job.condition(READY).filter(|it| it.observed_generation == job.metadata.generation)
            else {
                status_line.say("Waiting for the manager".into());
                continue;
            };
            for host in job.status.hosts.iter().filter(|host| host.state != HostState::Waiting) {
                if shown.insert(host.name.clone(), host.clone()).as_ref() != Some(host) {
                    let message =
                        if host.message.is_empty() { format!("{:?}", host.state) } else { host.message.clone() };
                    remark(format!("{}: {}", host.name, indented(&message, 2)));
                }
            }
            match job.status.phase {
                Some(MaintenancePhase::Succeeded | MaintenancePhase::Idle) => return Ok(job),
                Some(MaintenancePhase::Failed) if job.status.running == 0 => return Ok(job),
                Some(MaintenancePhase::Running | MaintenancePhase::Failed) | None => {}
                Some(phase @ (MaintenancePhase::Waiting | MaintenancePhase::Paused)) => {
                    status_line.say(format!("{phase:?}. {}", ready.message));
                }
            }
        }
        bail!("there is no ByoMaintenance {name} {}; see `kubectl get byomaintenances -A`", session.place())
    };
    let job = wait::within(timeout, ended).await.ok_or_else(|| {
        let (waited, namespace) = (humantime::format_duration(timeout), &session.namespace);
        Exit::TimedOut.because(format!(
            "{name} is not done after {waited}, and goes on; see `byohctl maintenance watch {name} -n {namespace}`"
        ))
    })??;
    let status = &job.status;
    match session.format {
        Format::Table => output::print(format!(
            "{name}: {} done, {} skipped, {} waiting",
            status.done, status.skipped, status.waiting
        ))?,
        _ => session.print_objects(&[&job], true)?,
    }
    let message = job.condition(READY).map(|ready| indented(&ready.message, 2)).unwrap_or_default();
    if status.phase == Some(MaintenancePhase::Failed) {
        bail!("{name} has stopped. {message}");
    } else if status.hosts.iter().any(|host| host.state == HostState::Unable) {
        return Err(Exit::NeedsAttention.because(format!("not every host could do it. {message}")));
    }
    Ok(())
}
