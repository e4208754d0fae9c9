//! What a host is like, to compare after a release.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::RealHost;

/// A host's files, units, swap and kernel state, but for what a release is documented to leave.
pub struct Snapshot(BTreeSet<String>);

impl Snapshot {
    pub(super) fn of(listing: &str) -> Self {
        Self(listing.lines().map(str::to_owned).collect())
    }

    /// Fails, with the differences, unless the host is as it was.
    pub async fn is_kept_by(&self, host: &RealHost) -> Result<()> {
        let changes = self.changes(&host.snapshot().await?);
        ensure!(changes.is_empty(), "{} has changed:\n{changes}", host.name());
        Ok(())
    }

    /// One line for each, starting with `-` or `+`.
    pub fn changes(&self, Self(now): &Self) -> String {
        let lost = self.0.difference(now).map(|line| format!("- {line}\n"));
        lost.chain(now.difference(&self.0).map(|line| format!("+ {line}\n"))).collect()
    }
}
