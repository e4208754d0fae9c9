//! Agents by the thousand, each with its own key, credentials and connection. `byoh-lab bench herd` runs it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use byoh::{agent::simulated, api::host::Report};
use clap::Parser;
use futures::{TryStreamExt, stream::FuturesUnordered};
use serde_json::json;

#[derive(Parser)]
struct Herd {
    agents: u32,
    bootstrap_kubeconfig: PathBuf,
    /// Gets a state directory for each agent
    directory: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let herd = Herd::parse();
    byoh::client::install_crypto();
    let report: Report = serde_json::from_str(include_str!("../../lab/src/bench/report.json"))?;
    let agents = (0..herd.agents).map(|number| herd.run_agent(number, report.clone()));
    FuturesUnordered::from_iter(agents).try_collect().await
}

impl Herd {
    async fn run_agent(&self, number: u32, mut report: Report) -> Result<()> {
        let name = format!("host-{number:05}.dc1.example.org");
        let state = self.directory.join(&name);
        // Without this record, all would keep their credentials in the same home directory.
        let credentials = state.join("credentials");
        fs::create_dir_all(&state)?;
        fs::write(&credentials, "")?;
        fs::write(state.join("identity.json"), json!({"credentials": credentials}).to_string())?;

        report.agent.get_or_insert_default().machine_id = format!("{number:032x}");
        let args = vec![
            "byoh-hostagent".into(),
            format!("--hostname={name}").into(),
            "--state-dir".into(),
            state.into(),
            "--bootstrap-kubeconfig".into(),
            self.bootstrap_kubeconfig.clone().into(),
        ];
        simulated::run(args, report).await.with_context(|| format!("the agent of {name}"))
    }
}
