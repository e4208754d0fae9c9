//! UpgradeAgent: gets the new agent, and has the launcher try it.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use super::OnStep;
use crate::{
    agent::{
        host::{Facts, StepFailure, disk},
        install::commands::ask,
        launcher::{Launcher, Trial},
    },
    api::{VERSION, operation::UpgradeAgent},
    artifacts,
};

/// The first call ends this process, if all goes well. The agent that runs after the trial makes the second.
pub async fn upgrade(id: &str, agent: &UpgradeAgent, state_dir: &Path, on_step: OnStep<'_>) -> Result<String, String> {
    let launcher = Launcher::new(state_dir);
    if let Some(result) = launcher.result_of(id) {
        let went_back =
            |failure: StepFailure| format!("{}\nThe host is back on {VERSION}", failure.to_string().trim_end());
        return result.map(|()| format!("the agent is {VERSION}")).map_err(went_back);
    }
    agent.check()?;
    let architecture = Facts::gather().await.architecture;
    let sha256 =
        agent.sha256.get(&architecture).ok_or(format!("sha256 has no digest for {architecture}"))?.to_lowercase();
    let binary = launcher.binary(&sha256);
    let stored = |error| StepFailure::new("storing the new agent", error).to_string();
    launcher.remove_unchosen_binaries().map_err(stored)?;
    disk::create_private_dir(binary.parent().unwrap_or(state_dir)).map_err(stored)?;

    on_step("downloading");
    let url = agent.url.replace("{arch}", &architecture);
    artifacts::download_file(&url, &sha256, &binary).await.map_err(|error| error.to_string())?;
    let file = fs::File::open(&binary).map_err(stored)?;
    file.set_permissions(fs::Permissions::from_mode(0o700)).and_then(|()| file.sync_all()).map_err(stored)?;
    if !agent.version.is_empty() {
        let output =
            ask(&binary, &["--version"]).await.map_err(|failure| failure.in_step("the new agent").to_string())?;
        if !output.split_whitespace().any(|word| agent.is_version(word)) {
            return Err(format!("{url} is not the agent {}, by its --version", agent.version));
        }
    }

    on_step("trying the new agent");
    let error = launcher.restart_for(Trial { operation_id: id.into(), sha256, timeout: agent.trial(), result: None });
    Err(StepFailure::new("starting the agent again", error).to_string())
}
