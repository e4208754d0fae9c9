//! `byoh-hostagent check` and `reset`, which need no management cluster.

use std::io::{IsTerminal, Write};

use anyhow::{anyhow, bail};

use super::{
    channels::WorkerStatus,
    credentials, enroll, environment,
    flags::Flags,
    host::{Facts, node},
    journal::{Journal, without_advice},
    legacy,
    lock::HostLock,
    plan,
    preflight::PreflightCollector,
    session,
    steps::Steps,
};
use crate::api::{
    preflight::{self, MachineKind},
    text::printable,
};

/// Finds the binaries that the service finds, and those that it has installed.
fn take_on_the_services_path(flags: &Flags) -> anyhow::Result<()> {
    let installed = Journal::open(&flags.state_dir).ok().as_ref().and_then(Steps::installed_bin_dir);
    let path = environment::search_path(installed.into_iter().chain(enroll::configured_path()))?;
    environment::take_on([("PATH".to_owned(), path)].into())
}

pub async fn check(flags: &Flags, machine_kind: MachineKind) -> anyhow::Result<()> {
    take_on_the_services_path(flags)?;
    let journal = Journal::open(&flags.state_dir);
    let claimed = journal.as_ref().is_ok_and(|journal| journal.entries().claim.is_some())
        || (node::is_node() && credentials::takeover::is_due(&flags.state_dir));
    let obstacle = journal.err().or((!claimed && node::is_node()).then(plan::foreign_node));
    let facts = Facts::gather().await;
    let preflight_facts = PreflightCollector::survey_once(flags, &facts, claimed).await;
    let report = session::report(flags, facts, preflight_facts, None, WorkerStatus::default());
    let findings = preflight::findings(&report).unwrap_or_default();
    let text: String = findings.iter().map(|finding| format!("{finding}\n")).collect();
    // A closed pipe is not an error.
    let _ = std::io::stdout().write_all(text.as_bytes());

    let role = if machine_kind.control_plane { "control plane" } else { "worker" };
    let version = machine_kind.version.map(|version| format!(" of {version}")).unwrap_or_default();
    if let Some(obstacle) = obstacle {
        bail!("{}", obstacle.message);
    }
    let mut blocking: Vec<_> = findings.iter().filter(|it| it.blocks(machine_kind)).map(|it| it.check.name()).collect();
    blocking.dedup();
    if !blocking.is_empty() {
        bail!("this host cannot be a {role}{version}; see above under {}", blocking.join(", "));
    }
    eprintln!("This host can be a {role}{version}.");
    Ok(())
}

pub async fn reset(flags: &Flags, yes: bool, skip_uninstall: bool) -> anyhow::Result<()> {
    take_on_the_services_path(flags)?;
    let _lock = HostLock::take()?;
    legacy::refuse_beside_go_agent(&flags.state_dir)?;
    let journal = Steps::open_journal(&flags.state_dir).map_err(|problem| anyhow!(problem.message))?;
    let question = match &journal.entries().claim {
        Some(record) => {
            format!("Wipe this host's node of cluster {}, and forget the management cluster?", record.holder.cluster)
        }
        None if node::is_node() => {
            bail!("this host is a node that the agent has no record of; reset it with `kubeadm reset`")
        }
        None => "This host has no claim. Forget the management cluster?".into(),
    };
    if !yes {
        confirm(&question)?;
    }
    let mut steps = Steps::new(flags, journal, Box::new(|_, _| {})).await;
    if let Err(problem) = steps.undo(skip_uninstall, None).await {
        steps.journal.note_failure(&problem);
        let cause = without_advice(&problem);
        bail!("{cause}\nFix the cause and run this again; --skip-uninstall leaves the installation in place");
    }
    credentials::forget(&flags.state_dir)?;
    let leftovers = Vec::from_iter(node::RebootRequired::new(&flags.state_dir).leftovers());
    if leftovers.is_empty() {
        eprint!("The host is clean.");
    } else {
        eprint!("The host is reset, but the cluster has left {}. Reboot the host.", leftovers.join("; "));
    }
    eprintln!(" To enroll it again, run `byoh-hostagent enroll` with a new bootstrap kubeconfig.");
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
