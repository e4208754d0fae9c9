//! `byoh-hostagent status`, from the agent's state directory.

use std::io::Write;

use jiff::Timestamp;
use serde::Serialize;

use super::{
    credentials::{self, Credentials},
    flags::{Flags, Format},
    host::node,
    journal::Journal,
    lock::HostLock,
};
use crate::api::{
    VERSION,
    host::{Holder, Problem, Stage},
    text::printable,
};

/// Programs read these fields.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    version: &'static str,
    /// Of the agent, if it runs.
    pid: Option<u32>,
    enrollment: Option<Enrollment>,
    /// Why the credentials are of no use, if there are any.
    enrollment_error: Option<String>,
    handover_to: Option<String>,
    is_node: bool,
    claim: Option<Claim>,
    journal_error: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Enrollment {
    namespace: String,
    name: String,
    server: String,
    key_fingerprint: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    certificate_expires_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_secret: Option<String>,
}

#[derive(Serialize)]
struct Claim {
    #[serde(flatten)]
    holder: Holder,
    stage: Stage,
    failure: Option<Problem>,
}

pub fn run(flags: &Flags, format: Format) -> anyhow::Result<()> {
    let status = read(flags);
    let text = match format {
        Format::Json => serde_json::to_string_pretty(&status)? + "\n",
        Format::Text => rows(status)
            .iter()
            .map(|(name, value)| format!("{:<13}{}\n", format!("{name}:"), printable(value)))
            .collect(),
    };
    // A closed pipe is not an error.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(())
}

fn read(flags: &Flags) -> Status {
    let (stored, journal) = (Credentials::stored(&flags.state_dir), Journal::open(&flags.state_dir));
    let enrollment_error = stored.as_ref().err().map(|error| match credentials::takeover::is_due(&flags.state_dir) {
        true => "v0.5.0's, until this agent runs".into(),
        false => format!("{error:#}"),
    });
    let record = journal.as_ref().ok().and_then(|journal| journal.entries().claim.as_ref());
    Status {
        version: VERSION,
        pid: HostLock::holder(),
        enrollment: stored.ok().flatten().map(|stored| Enrollment {
            server: stored.server().into(),
            namespace: stored.user.namespace,
            name: stored.user.host,
            key_fingerprint: stored.user.fingerprint,
            certificate_expires_at: stored.expires,
            token_secret: stored.token_secret,
        }),
        enrollment_error,
        handover_to: credentials::handover::target(&flags.state_dir),
        is_node: node::is_node(),
        claim: record.map(|it| Claim { holder: it.holder.clone(), stage: it.stage, failure: it.reported_failure() }),
        journal_error: journal.as_ref().err().map(|problem| problem.message.clone()),
    }
}

fn rows(status: Status) -> Vec<(&'static str, String)> {
    let running = status.pid.map_or("not running".into(), |pid| format!("running, process {pid}"));
    let mut rows = vec![("Agent", format!("{VERSION}, {running}"))];
    match status.enrollment {
        Some(enrollment) => rows.extend([
            ("ByoHost", format!("{}/{}", enrollment.namespace, enrollment.name)),
            ("Server", enrollment.server),
            ("Key", enrollment.key_fingerprint),
            match enrollment.certificate_expires_at {
                Some(expiry) => ("Certificate", format!("good until {expiry}")),
                None => ("Token", enrollment.token_secret.unwrap_or_default()),
            },
        ]),
        None => rows.push(("ByoHost", status.enrollment_error.unwrap_or("not enrolled".into()))),
    }
    rows.extend(status.handover_to.map(|target| ("Handover", format!("to {target}"))));
    rows.push(("Node", if status.is_node { "yes" } else { "no" }.into()));
    match status.claim {
        Some(Claim { holder, stage, failure }) => {
            rows.push((
                "Claim",
                format!("{}, of ByoMachine {} in cluster {}", holder.id, holder.byo_machine, holder.cluster),
            ));
            rows.push(("Stage", format!("{stage:?}")));
            rows.extend(failure.map(|failure| ("Failure", format!("{}: {}", failure.reason, failure.message))));
        }
        None => rows.push(("Claim", status.journal_error.map_or("none".into(), |error| format!("unknown: {error}")))),
    }
    rows
}
