//! `byoh-hostagent check`, `status` and `reset`, which need no management cluster.

use std::io::{IsTerminal, Write};

use anyhow::{anyhow, bail};

use super::{
    credentials::{self, Credentials},
    flags::Flags,
    host::{Facts, node},
    journal::Journal,
    legacy,
    lock::HostLock,
    plan,
    preflight::Surveyor,
    session,
    steps::Steps,
    worker::Progress,
};
use crate::api::{
    VERSION,
    preflight::{self, Purpose},
    text::printable,
};

pub async fn check(flags: &Flags, purpose: Purpose) -> anyhow::Result<()> {
    let journal = Journal::open(&flags.state_dir);
    let claimed = journal.as_ref().is_ok_and(|journal| journal.entries().claim.is_some())
        || (node::is_node() && credentials::takeover::is_due());
    let obstacle = journal.err().or((!claimed && node::is_node()).then(plan::foreign_node));
    let facts = Facts::gather().await;
    let survey = Surveyor::survey_once(flags, &facts, claimed).await;
    let report = session::report(flags, facts, survey, None, Progress::default(), None);
    let findings = preflight::findings(&report).unwrap_or_default();
    let text: String = findings.iter().map(|finding| format!("{finding}\n")).collect();
    // A reader that has left is no fault.
    let _ = std::io::stdout().write_all(text.as_bytes());

    let role = if purpose.control_plane { "control plane" } else { "worker" };
    let version = purpose.version.map(|version| format!(" of {version}")).unwrap_or_default();
    if let Some(obstacle) = obstacle {
        bail!("{}", obstacle.message);
    }
    let mut blocking: Vec<_> = findings.iter().filter(|it| it.blocks(purpose)).map(|it| it.check.name()).collect();
    blocking.dedup();
    if !blocking.is_empty() {
        bail!("this host cannot be a {role}{version}; see above under {}", blocking.join(", "));
    }
    eprintln!("This host can be a {role}{version}.");
    Ok(())
}

pub async fn status(flags: &Flags) -> anyhow::Result<()> {
    let running = HostLock::holder().map_or("not running".into(), |pid| format!("running, process {pid}"));
    let mut rows = vec![("Agent", format!("{VERSION}, {running}"))];
    match Credentials::stored().await {
        Ok(Some(stored)) => rows.extend([
            ("ByoHost", format!("{}/{}", stored.user.namespace, stored.user.host)),
            ("Server", stored.server().into()),
            ("Key", stored.user.fingerprint.clone()),
            ("Certificate", format!("good until {}", stored.expires)),
        ]),
        Ok(None) => rows.push(("ByoHost", "not enrolled".into())),
        Err(_) if credentials::takeover::is_due() => rows.push(("ByoHost", "v0.5.0's, until this agent runs".into())),
        Err(error) => rows.push(("ByoHost", format!("{error:#}"))),
    }
    rows.extend(credentials::handover::target(&flags.state_dir).map(|target| ("Handover", format!("to {target}"))));
    rows.push(("Node", if node::is_node() { "yes" } else { "no" }.into()));
    match Journal::open(&flags.state_dir).map(|journal| journal.entries().claim.clone()) {
        Ok(Some(record)) => {
            let holder = record.holder;
            rows.push((
                "Claim",
                format!("{}, of ByoMachine {} in cluster {}", holder.id, holder.byo_machine, holder.cluster),
            ));
            rows.push(("Stage", format!("{:?}", record.stage)));
            rows.extend(record.failure.map(|failure| ("Failure", format!("{}: {}", failure.reason, failure.message))));
        }
        Ok(None) => rows.push(("Claim", "none".into())),
        Err(problem) => rows.push(("Claim", format!("unknown: {}", problem.message))),
    }
    let text: String =
        rows.iter().map(|(name, value)| format!("{:<13}{}\n", format!("{name}:"), printable(value))).collect();
    // A reader that has left is no fault.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(())
}

pub async fn reset(flags: &Flags, yes: bool, skip_uninstall: bool) -> anyhow::Result<()> {
    let _lock = HostLock::take()?;
    legacy::refuse_beside_go_agent()?;
    let journal = Journal::open(&flags.state_dir).map_err(|problem| anyhow!(problem.message))?;
    let question = match &journal.entries().claim {
        Some(record) => {
            format!("Wipe this host's node of cluster {}, and forget the management cluster?", record.holder.cluster)
        }
        None if node::is_node() => {
            bail!("this host is a node that the agent has no record of; reset it with `kubeadm reset`")
        }
        None => "This host carries no claim. Forget the management cluster?".into(),
    };
    if !yes {
        confirm(&question)?;
    }
    let mut steps = Steps::new(flags, journal, Box::new(|_, _| {})).await;
    if let Err(problem) = steps.undo(skip_uninstall, None).await {
        steps.journal.note_failure(&problem);
        let cause =
            problem.message.rsplit_once('\n').map_or(&*problem.message, |(cause, _advice_for_the_daemon)| cause);
        bail!("{cause}\nFix the cause and run this again; --skip-uninstall leaves the installation in place");
    }
    credentials::forget(&flags.state_dir)?;
    eprintln!("The host is clean. To enrol it again, run `byoh-hostagent enroll` with a new bootstrap kubeconfig.");
    Ok(())
}

fn confirm(question: &str) -> anyhow::Result<()> {
    if !std::io::stdin().is_terminal() {
        bail!("there is no terminal to ask on; give --yes to go ahead");
    }
    eprint!("{} [y/N] ", printable(question));
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        bail!("nothing was changed");
    }
    Ok(())
}
