//! Running hosts without logging in to them: rolling jobs, snapshots of etcd, logs and history.

mod agents;
mod e2e;
mod logs;
mod reboots;
mod rights;

use anyhow::Result;
use byoh_lab::{Host, Run};

use crate::support::Site;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [agents::tests(), e2e::tests(), logs::tests(), reboots::tests(), rights::tests()].into_iter().flatten().collect()
}

pub const PRE_REBOOT: &str = "/etc/byoh/pre-reboot";

/// Writes a shell script that root may run, and returns its digest.
pub async fn install(host: &Host, path: &str, script: &str) -> Result<String> {
    host.write(path, &format!("#!/bin/sh\n{script}\n")).await?;
    Ok(host.run(&format!("chmod 755 {path}; sha256sum <{path}")).ok().await?[..64].into())
}

/// `byohctl --yes` in the site's namespace. No argument may have a space in it.
fn byohctl(site: &Site, arguments: &str) -> Run {
    site.management.byohctl(&["--yes", "-n", &site.namespace]).args(arguments.split(' '))
}

/// The action and the outcome of each entry.
async fn history(site: &Site<'_>, host: &str) -> Result<String> {
    let table = byohctl(site, &format!("host history {host}")).ok().await?;
    let entries = table.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace().skip(1).take(2)).join(" "));
    Ok(Vec::from_iter(entries).join(", "))
}
