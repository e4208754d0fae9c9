//! When the host booted, and whether its package manager wants it to boot again.

use std::{collections::BTreeSet, fs, path::Path, process::Stdio, time::Duration};

use jiff::Timestamp;
use tokio::{process::Command, time::timeout};

use super::node::RebootRequired;
use crate::api::text::printable;

/// Debian's and Ubuntu's, and SUSE's.
const FLAG_FILES: [&str; 2] = ["/run/reboot-required", "/run/reboot-needed"];
/// The RHEL family has no such file.
const RPM_QUESTIONS: [(&str, &[&str]); 2] =
    [("needs-restarting", &["-r"]), ("dnf", &["--cacheonly", "--disablerepo=*", "needs-restarting", "-r"])];
const RPM_TIMEOUT: Duration = Duration::from_secs(60);
const PACKAGES_NAMED: usize = 5;

pub fn time() -> Option<Timestamp> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    Timestamp::from_second(stat.lines().find_map(|line| line.strip_prefix("btime "))?.trim().parse().ok()?).ok()
}

/// Why a reboot is required, by the files that say so.
pub fn reboot_required(state_dir: &Path) -> Option<String> {
    let by_flag = FLAG_FILES.into_iter().find(|path| Path::new(path).exists()).map(|path| {
        let packages = fs::read(format!("{path}.pkgs")).unwrap_or_default();
        naming(&format!("{path} exists"), String::from_utf8_lossy(&packages).lines())
    });
    by_flag.or_else(|| Some(format!("a cluster has left {}", RebootRequired::new(state_dir).leftovers().first()?)))
}

/// Why a reboot is required, by `needs-restarting`, which takes a second or more.
pub async fn reboot_required_by_rpm() -> Option<String> {
    for (program, arguments) in RPM_QUESTIONS {
        let mut command = Command::new(program);
        command.args(arguments).env("LC_ALL", "C").current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
        if let Ok(Ok(output)) = timeout(RPM_TIMEOUT, command.output()).await {
            return rpm_verdict(output.status.code(), &String::from_utf8_lossy(&output.stdout));
        }
    }
    None
}

/// A dnf that lacks the plugin exits with 1 too.
fn rpm_verdict(exit_code: Option<i32>, output: &str) -> Option<String> {
    let packages = output.lines().filter_map(|line| line.trim().strip_prefix("* "));
    (exit_code == Some(1) && output.contains("Reboot is required"))
        .then(|| naming("needs-restarting says so", packages))
}

fn naming<'a>(cause: &str, packages: impl Iterator<Item = &'a str>) -> String {
    let packages: BTreeSet<_> = packages.map(str::trim).filter(|name| (1..=100).contains(&name.len())).collect();
    match Vec::from_iter(packages.into_iter().take(PACKAGES_NAMED)).join(", ").as_str() {
        "" => cause.into(),
        names => printable(&format!("{cause}, for {names}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_verdict_of_needs_restarting_counts() {
        let required = "Core libraries or services have been updated since boot-up:\n  * kernel\n  * glibc\n\n\
                        Reboot is required to fully utilize these updates.\n";
        for (exit_code, output, expected) in [
            (1, required, Some("needs-restarting says so, for glibc, kernel")),
            (0, "Reboot should not be necessary.\n", None),
            (1, "No such command: needs-restarting.\n", None),
        ] {
            assert_eq!(rpm_verdict(Some(exit_code), output).as_deref(), expected);
        }
    }
}
