//! Keeps an agent the same ByoHost when its HOME or the hostname changes, and tells a renamed host from a clone.

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::agent::host::{Facts, disk};

const FILE: &str = "identity.json";
const IN_HOME: &str = ".byoh/config";
/// The service's.
const USUAL_HOME: &str = "/root";

/// Where the credentials are, and the machine that they were last used on.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Identity {
    credentials: PathBuf,
    machine_id: Option<String>,
    mac_addresses: Vec<String>,
}

impl Identity {
    /// Without the record, the agent goes by HOME and the hostname.
    fn load(state_dir: &Path) -> Option<Self> {
        disk::read_record(&state_dir.join(FILE)).ok().flatten()
    }

    fn of(credentials: PathBuf, facts: &Facts) -> Self {
        let mac_addresses = facts.interfaces.iter().map(|link| link.mac.clone()).filter(|mac| !mac.is_empty());
        Self { credentials, machine_id: facts.machine_id.clone(), mac_addresses: mac_addresses.collect() }
    }

    /// A cloned disk may keep its machine ID, and the addresses of its virtual links, but gets another network card.
    fn is_on(&self, facts: &Facts) -> bool {
        let uplink = facts.default_interface().filter(|link| !link.mac.is_empty());
        let is_known = |mac| self.mac_addresses.contains(mac);
        self.machine_id == facts.machine_id
            && uplink
                .map_or_else(|| facts.interfaces.iter().any(|link| is_known(&link.mac)), |link| is_known(&link.mac))
    }
}

/// The credentials that were last used, else those in HOME, else the service's. New ones go into HOME.
pub fn credentials_path(state_dir: &Path) -> PathBuf {
    let in_home = std::env::home_dir().unwrap_or_else(|| USUAL_HOME.into()).join(IN_HOME);
    let recorded = Identity::load(state_dir).map(|identity| identity.credentials);
    let mut candidates = recorded.into_iter().chain([in_home.clone(), Path::new(USUAL_HOME).join(IN_HOME)]);
    candidates.find(|path| path.exists()).unwrap_or(in_home)
}

/// `None` without the record.
pub async fn is_same_machine(state_dir: &Path) -> Option<bool> {
    let identity = Identity::load(state_dir)?;
    Some(identity.is_on(&Facts::gather().await))
}

/// Call it with credentials that are this host's own.
pub async fn remember(state_dir: &Path) -> io::Result<()> {
    let identity = Identity::of(std::path::absolute(credentials_path(state_dir))?, &Facts::gather().await);
    if Identity::load(state_dir).as_ref() == Some(&identity) {
        return Ok(());
    }
    disk::write_record(&state_dir.join(FILE), &identity)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::host::Interface;

    /// The first of `macs` is the default route's, if it has a `*`.
    fn machine(id: &str, macs: &[&str]) -> Facts {
        let link = |mac: &&str| Interface {
            mac: mac.trim_start_matches('*').into(),
            is_default: mac.starts_with('*'),
            ..Interface::default()
        };
        Facts { machine_id: Some(id.into()), interfaces: macs.iter().map(link).collect(), ..Facts::default() }
    }

    #[test]
    fn a_clone_is_another_machine() {
        let identity = Identity::of(PathBuf::new(), &machine("id", &["*card", "second", "bridge", ""]));
        for (id, macs, is_same) in [
            ("id", &["*card"][..], true),
            ("id", &["*second", "new"], true),
            ("id", &["card"], true),
            ("id", &["*other", "bridge"], false),
            ("id", &["other", ""], false),
            ("new", &["*card"], false),
        ] {
            assert_eq!(identity.is_on(&machine(id, macs)), is_same, "{id} {macs:?}");
        }
    }
}
