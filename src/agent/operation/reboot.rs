//! Reboot: the owner's executable, and then the reboot itself.

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use tokio::time::sleep;

use super::OnStep;
use crate::{
    agent::host::{Runner, Step, StepFailure, boot, disk},
    api::operation::Reboot,
};

pub const HOOK: &str = "/etc/byoh/pre-reboot";
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// systemctl can fail just because the host is going down.
const TIME_TO_SHOW_A_SHUTDOWN: Duration = Duration::from_secs(15);

pub async fn run_hook(runner: &Runner, parameters: &Reboot, on_step: OnStep<'_>) -> Result<(), StepFailure> {
    let refused = |error| StepFailure::new(HOOK, error);
    if disk::if_present(fs::symlink_metadata(HOOK)).map_err(refused)?.is_none() {
        return Ok(());
    }
    check_owners(HOOK.as_ref()).map_err(refused)?;
    on_step(&format!("running {HOOK}"));
    let timeout = u64::try_from(parameters.hook_timeout_seconds).ok().filter(|it| *it > 0).map(Duration::from_secs);
    runner
        .run(Step { name: HOOK, script: r#"exec "$1""#, arguments: vec![HOOK.into()], timeout, ..Step::default() })
        .await
}

/// It runs as root, so nobody else may be able to change it, or what it links to.
fn check_owners(hook: &Path) -> std::io::Result<()> {
    let target = hook.canonicalize()?;
    for path in hook.ancestors().chain(target.ancestors()) {
        let found = path.metadata()?;
        if found.uid() != 0 || found.mode() & 0o022 != 0 {
            let cause = format!("{} can be changed by others than root. Correct its owner and mode", path.display());
            return Err(std::io::Error::other(cause));
        }
    }
    Ok(())
}

/// Returns only if the host stays up.
pub async fn reboot(runner: &Runner, on_step: OnStep<'_>) -> StepFailure {
    on_step("rebooting");
    let asked = runner.run_script("systemctl reboot", "systemctl reboot", SHUTDOWN_TIMEOUT).await;
    sleep(if asked.is_ok() { SHUTDOWN_TIMEOUT } else { TIME_TO_SHOW_A_SHUTDOWN }).await;
    asked
        .err()
        .unwrap_or_else(|| StepFailure::new("systemctl reboot", "the host is still up. See `systemctl list-jobs`"))
}

pub async fn confirm(parameters: &Reboot, state_dir: &Path) -> Result<String, String> {
    if parameters.clears_requirement
        && let Some(cause) = boot::reboot_required(state_dir).or(boot::reboot_required_by_rpm().await)
    {
        return Err(format!("the host has rebooted, and still needs a reboot: {cause}"));
    }
    Ok("the host has rebooted".into())
}
