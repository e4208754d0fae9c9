//! Which hosts could not run a given Kubernetes version?

use kube::api::ListParams;

use super::{Finding, Level, sources};
use crate::{
    api::{
        Object,
        host::ByoHost,
        preflight::{self, MachineKind, Minor},
    },
    ctl::session::{self, Session},
};

pub async fn check(session: &Session, scope: Option<&str>, version: &str) -> Vec<Finding> {
    let Ok(minor) = version.parse::<Minor>() else { return Vec::new() };
    match session::list(&session.api_in::<ByoHost>(scope), ListParams::default()).await {
        Ok(hosts) => [judge(&hosts, minor), sources::check(session, &hosts, version).await].concat(),
        Err(error) => vec![Finding::of(minor.to_string(), Err(error))],
    }
}

fn judge(hosts: &[ByoHost], version: Minor) -> Vec<Finding> {
    let about = |host: &ByoHost| {
        let finding = match preflight::findings(&host.status.report) {
            None => Level::NotChecked.says("no agent of this provider has reported on it"),
            Some(findings) => {
                let obstacles =
                    preflight::blockers(&findings, MachineKind { version: Some(version), control_plane: false })?;
                Level::Problem.says(format!("cannot run {version}:\n{obstacles}"))
            }
        };
        Some(finding.about("ByoHost", &format!("{}/{}", host.ns(), host.name())))
    };
    let findings: Vec<_> = hosts.iter().filter_map(about).collect();
    let level = if findings.is_empty() { Level::Ok } else { Level::Note };
    let count = level.says(format!("{} of {} hosts could run it", hosts.len() - findings.len(), hosts.len()));
    std::iter::once(Finding::of(version.to_string(), Ok(count))).chain(findings).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ctl::test_fixtures;

    #[test]
    fn a_host_without_facts_is_not_taken_for_a_fit_one() {
        let with = |cgroups: &str| {
            let agent = json!({"skipInstallation": true, "preflight": {"systemd": true, "cgroups": cgroups}});
            test_fixtures::host(json!({"status": {"agent": agent}}))
        };
        let findings = judge(&[with("v2"), with("v1"), test_fixtures::host(json!({}))], "1.35".parse().unwrap());
        assert_eq!(findings[0].message, "1 of 3 hosts could run it");
        assert_eq!(
            findings.iter().map(|it| it.level).collect::<Vec<_>>(),
            [Level::Note, Level::Problem, Level::NotChecked]
        );
    }
}
