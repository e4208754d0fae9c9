//! `doctor`: checks the installation, enrollment and every object, and changes nothing that stays.

mod enrollment;
mod fleet;
mod grouping;
mod in_place;
mod installation;
mod legacy;
mod moves;
mod rehearsal;
mod sources;
mod templates;
mod upgrade;

use std::time::Duration;

use anyhow::{Result, anyhow};
use enrollment::Probes;
pub use installation::KINDS;
use serde::Serialize;
use serde_json::json;

use super::{
    args::Format,
    failure::{Exit, Request},
    output::{self, indented},
    session::Session,
};
use crate::client::{Diagnose, describe};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
enum Level {
    Ok,
    Note,
    NotChecked,
    Problem,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Finding {
    level: Level,
    subject: String,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<String>,
    /// Of the object, if the finding is about one of many. The text groups those of one kind and reason.
    #[serde(skip)]
    kind: Option<String>,
    /// By default the message.
    #[serde(skip)]
    reason: Option<String>,
}

/// What one check found, or the request that kept it from finding out.
type CheckResult = kube::Result<Finding>;

impl Level {
    /// A finding that has yet to be given its subject.
    fn says(self, message: impl Into<String>) -> Finding {
        Finding { level: self, subject: String::new(), message: message.into(), next: None, kind: None, reason: None }
    }
}

impl Finding {
    /// A missing permission is no fault of the cluster's; any other failed request is.
    fn of(subject: impl Into<String>, result: CheckResult) -> Self {
        let failed = |error: kube::Error| {
            if error.code() == Some(403) { Level::NotChecked } else { Level::Problem }.says(describe(&error))
        };
        Self { subject: subject.into(), ..result.unwrap_or_else(failed) }
    }

    fn next(self, command: impl Into<String>) -> Self {
        Self { next: Some(command.into()), ..self }
    }

    /// For a message that differs from object to object.
    fn because(self, reason: &str) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// The finding about one object, such as the "ByoHost" "rack-4/node-7".
    fn about(self, kind: &str, name: &str) -> Self {
        Self { subject: format!("{kind} {name}"), kind: Some(kind.into()), ..self }
    }

    fn line(&self) -> String {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::NotChecked => "not checked",
            Level::Problem => "PROBLEM",
        };
        let next = self.next.as_ref().map(|command| format!("\nNext: {command}")).unwrap_or_default();
        indented(&format!("{level:13}{}: {}{next}", self.subject, indented(&self.message, 2)), 13)
    }
}

async fn examine(session: &Session, wait_args: Duration, kubernetes: Option<&str>) -> Result<Vec<Finding>> {
    let version = session.client.apiserver_version().await.to("reach the API server")?;
    let server = Level::Ok.says(format!("{} at {}", version.git_version, session.config.cluster_url));
    let mut findings = vec![Finding::of("API server", Ok(server))];
    let probes = Probes::new(session, wait_args);
    let checks = async {
        // The probes would create objects, and v0.5.0's manager would approve what they ask for.
        if installation::has_old_crds(session).await.unwrap_or(false) {
            return rehearsal::check(session).await;
        }
        let (installation, enrollment, fleet) =
            tokio::join!(installation::check(session, wait_args), probes.check(), fleet::check(session, kubernetes));
        [
            installation,
            in_place::check(session).await,
            enrollment,
            fleet,
            legacy::check(session).await,
            moves::check(session).await,
        ]
        .concat()
    };
    let checked = tokio::select! {
        // First, so that the handler is there before anything is created.
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        checked = checks => Ok(checked),
    };
    probes.remove().await;
    findings.extend(checked?);
    Ok(findings)
}

fn text(findings: &[Finding]) -> String {
    findings.iter().map(|finding| finding.line() + "\n").collect()
}

/// Every finding, as text.
pub async fn report(session: &Session, wait_args: Duration) -> Result<String> {
    Ok(text(&examine(session, wait_args, None).await?))
}

pub async fn run(session: &Session, wait_args: Duration, kubernetes: Option<&str>) -> Result<()> {
    let findings = examine(session, wait_args, kubernetes).await?;
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (problems, unchecked) = (count(Level::Problem), count(Level::NotChecked));
    output::print(match session.format {
        Format::Table => text(&grouping::grouped(&findings)),
        format => output::serialize(&json!({"problems": problems, "findings": findings}), format)?,
    })?;
    match (problems, unchecked) {
        (0, 0) => output::remark("No problems found."),
        (0, _) => output::remark("No problems found, but not everything could be checked."),
        (1, _) => return Err(Exit::NeedsAttention.because("found 1 problem")),
        _ => return Err(Exit::NeedsAttention.because(format!("found {problems} problems"))),
    }
    Ok(())
}
