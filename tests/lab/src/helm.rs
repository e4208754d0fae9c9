//! Helm, and our chart.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::paths;
use crate::process::{self, Run};

/// Helm with no cluster and no configuration.
pub fn helm(args: &[&str]) -> Run {
    Run::new(process::command(paths::tool("helm/helm"))).env("HOME", "/run/lab/helm").args(args)
}

/// Packages the chart in this directory as a release does, and returns the archive's path.
pub async fn package_chart(chart: &Path) -> Result<PathBuf> {
    let directory = paths::scratch("chart")?;
    helm(&["package", "--destination"]).args([&directory, chart]).ok().await?;
    Ok(directory.join(concat!("byoh-", env!("CARGO_PKG_VERSION"), ".tgz")))
}
