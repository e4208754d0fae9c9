//! `ntp`: points the time service that the host has at other servers.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::changes::{Change, Changes};
use crate::agent::cloud_config::{Error, entry::Entry, yaml::Node};
use crate::agent::host::{Actor, FileWrite, Owner};

const KEYS: [&str; 3] = ["servers", "pools", "enabled"];
const TIMESYNCD: &str = "systemd-timesyncd";
/// Each service and its configuration, in the order in which cloud-init prefers them.
const CLIENTS: [(&str, &str); 6] = [
    ("chrony", "/etc/chrony/chrony.conf"),
    ("chronyd", "/etc/chrony.conf"),
    (TIMESYNCD, "/etc/systemd/timesyncd.conf.d/90-byoh.conf"),
    ("ntpsec", "/etc/ntpsec/ntp.conf"),
    ("ntp", "/etc/ntp.conf"),
    ("ntpd", "/etc/ntp.conf"),
];
const UNIT_DIRECTORIES: [&str; 3] = ["/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];

#[derive(Clone, Default)]
pub(in super::super) struct Ntp {
    servers: Vec<String>,
    pools: Vec<String>,
}

pub(super) fn parse(node: &Node) -> Result<Option<Ntp>, Error> {
    if matches!(node, Node::Null) {
        return Ok(Some(Ntp::default()));
    }
    let entry = Entry::new("ntp".into(), node, &KEYS)?;
    let hosts = |key| {
        let is_host = |host: &String| host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
        let hosts = Some(entry.lines(key)?).filter(|hosts| hosts.iter().all(is_host));
        hosts.ok_or_else(|| entry.invalid(key, "must list host names or addresses, one an entry"))
    };
    let ntp = Ntp { servers: hosts("servers")?, pools: hosts("pools")? };
    Ok(entry.flag("enabled", true)?.then_some(ntp))
}

/// A masked unit is a link to /dev/null.
fn is_installed(unit: &str, configuration: &str) -> bool {
    let file = UNIT_DIRECTORIES
        .iter()
        .find_map(|directory| Path::new(directory).join(format!("{unit}.service")).metadata().ok());
    file.is_some_and(|file| file.is_file()) && (unit == TIMESYNCD || Path::new(configuration).exists())
}

impl Ntp {
    pub(super) async fn apply(&self, changes: &Changes<'_>) -> io::Result<()> {
        let installed: Vec<_> = CLIENTS.into_iter().filter(|(unit, file)| is_installed(unit, file)).collect();
        let mut running = None;
        for client in &installed {
            if changes.run("systemctl", r#"systemctl is-active --quiet "$1""#, &[client.0]).await.is_ok() {
                running = running.or(Some(client));
            }
        }
        let missing = "this host has no chrony, systemd-timesyncd or ntpd; install one, there or in bootCommands";
        let &(unit, path) = running.or(installed.first()).ok_or(io::Error::other(missing))?;

        changes
            .record(Change::Systemctl(vec![if running.is_some() { "restart" } else { "stop" }.into(), unit.into()]))?;
        if !self.servers.is_empty() || !self.pools.is_empty() {
            let content = self.configuration(unit, &Actor::agent().reads(path.as_ref())?).into_bytes();
            let mode = Path::new(path).metadata().map_or(0o644, |file| file.mode() & 0o777);
            let file = FileWrite { path: path.into(), content, mode, owner: Owner::default(), append: false };
            changes.files()?.write("writing its configuration", &file).map_err(io::Error::other)?;
        }
        changes.run("systemctl", r#"systemctl restart "$1""#, &[unit]).await
    }

    /// All of `current` but its sources of time stays.
    pub fn configuration(&self, unit: &str, current: &str) -> String {
        if unit == TIMESYNCD {
            // The empty setting drops the servers of other files.
            return format!("[Time]\nNTP=\nNTP={}\n", [&self.servers[..], &self.pools].concat().join(" "));
        }
        let kept = current.lines().map(|line| {
            let word = line.split_whitespace().next().unwrap_or_default().to_ascii_lowercase();
            format!(
                "{}{line}\n",
                if ["server", "pool", "peer", "sourcedir"].contains(&word.as_str()) { "# " } else { "" }
            )
        });
        let pools = self.pools.iter().map(|host| format!("pool {host} iburst\n"));
        kept.chain(pools).chain(self.servers.iter().map(|host| format!("server {host} iburst\n"))).collect()
    }
}
