//! `doctor`, on sound and on broken management clusters.

use std::fs;

use anyhow::{Context, Result, ensure};
use byoh_lab::{Management, Options, Signal, eventually, scratch, unique};
use nix::{sys::signal::kill, unistd::Pid};
use serde_json::Value;

use super::{Background, ends};
use crate::shared;

tests![
    a_sound_installation_passes,
    what_the_user_may_not_see_is_not_checked,
    a_cluster_that_cannot_enroll_hosts_is_found_out,
    each_missing_part_of_the_installation_is_named,
];

/// The subjects of the findings of one level. The exit code must agree with the report.
pub async fn findings(management: &Management, args: &[&str], level: &str) -> Result<Vec<String>> {
    let output = management.byohctl(&["doctor", "-ojson"]).args(args).await?;
    let report: Value = serde_json::from_str(&output.stdout).with_context(|| output.stderr.clone())?;
    let of = |level: &str| -> Vec<String> {
        let all = report["findings"].as_array().into_iter().flatten();
        all.filter(|it| it["level"] == level).filter_map(|it| Some(it["subject"].as_str()?.into())).collect()
    };
    ensure!(report["problems"] == of("problem").len(), "{report:#}");
    ends(output, if of("problem").is_empty() { 0 } else { 5 }, "problem")?;
    Ok(of(level))
}

/// Short probes keep a test quick, but on a busy machine a sound part may miss one.
async fn until_problems_are(management: &Management, expected: &[&str]) -> Result<()> {
    eventually("doctor finds just these problems", async || {
        let found = findings(management, &["--timeout=2s"], "problem").await?;
        ensure!(found == expected, "{found:?}");
        Ok(())
    })
    .await
}

async fn probes(management: &Management) -> Result<usize> {
    let names = management.kubectl(&["get", "csr,secrets", "-n", "kube-system", "-oname"]).ok().await?;
    Ok(names.lines().filter(|name| name.contains("byohctl-doctor") || name.contains("bootstrap-token")).count())
}

async fn a_sound_installation_passes() -> Result<()> {
    let management = shared().await?;
    let namespace = management.namespace("doctor").await?;
    let passed = findings(management, &["-n", &namespace, "--timeout=3m"], "ok").await?;
    let checks = "API server, CRDs, Cluster API, Webhook, Leader, Bootstrap tokens, Token rights, Signer";
    assert_eq!(passed.join(", "), format!("{checks}, ByoHosts, ByoMachines, ByoClusters"));
    let text = management.byohctl(&["doctor", "-n", &namespace, "--timeout=3m"]).await?;
    let text = ends(text, 0, "No problems found.")?;
    assert!(text.contains("note         Deployment: byoh-system/byoh-controller-manager has 0 of 1"), "{text}");
    Ok(())
}

async fn what_the_user_may_not_see_is_not_checked() -> Result<()> {
    let management = shared().await?;
    let user = unique("visitor");
    let kubeconfig = scratch(&user)?.join("kubeconfig");
    fs::write(&kubeconfig, management.kubeconfig_for(&user, None)?)?;
    let flag = format!("--kubeconfig={}", kubeconfig.display());
    let unchecked = findings(management, &[&flag], "notChecked").await?;
    for subject in ["Webhook", "Leader", "Bootstrap tokens", "Signer", "Other namespaces", "ByoHosts"] {
        assert!(unchecked.iter().any(|found| found == subject), "{subject} is not in {unchecked:?}");
    }
    ends(management.byohctl(&["doctor", &flag]).await?, 0, "not everything could be checked").map(drop)
}

async fn a_cluster_that_cannot_enroll_hosts_is_found_out() -> Result<()> {
    let management = Management::start(Options {
        kube_apiserver_args: vec!["--enable-bootstrap-token-auth=false".into()],
        kube_controller_manager_args: vec!["--cluster-signing-cert-file=".into(), "--cluster-signing-key-file=".into()],
        ..Options::default()
    })
    .await?;
    until_problems_are(&management, &["Bootstrap tokens", "Signer"]).await?;
    assert_eq!(probes(&management).await?, 0);

    let mut doctor = Background::start(&management, &["doctor", "--timeout=0"])?;
    eventually("both probes exist", async || {
        ensure!(probes(&management).await? == 2, "not yet");
        Ok(())
    })
    .await?;
    kill(Pid::from_raw(doctor.child.id().context("doctor has ended")?.try_into()?), Signal::SIGINT)?;
    doctor.stderr.until("interrupted").await?;
    assert_eq!((doctor.exit_code().await?, probes(&management).await?), (Some(1), 0));
    Ok(())
}

async fn each_missing_part_of_the_installation_is_named() -> Result<()> {
    let management =
        Management::start(Options { target_namespace: Some("elsewhere".into()), ..Options::default() }).await?;
    let delete = async |what: &str| management.kubectl(&["delete"]).args(what.split(' ')).ok().await;
    until_problems_are(&management, &[]).await?;
    assert_eq!(probes(&management).await?, 0);

    management.manager().stop().await?;
    until_problems_are(&management, &["Webhook", "Leader"]).await?;

    delete("validatingwebhookconfiguration byoh-validating-webhook-configuration").await?;
    delete("clusterrolebinding byoh-system-enrolment").await?;
    delete("crd byomachines.infrastructure.cluster.x-k8s.io").await?;
    until_problems_are(&management, &["CRDs", "Webhook", "Leader", "Token rights"]).await?;
    let text = ends(management.byohctl(&["doctor", "--timeout=2s"]).await?, 5, "problems")?;
    for part in ["CRDs: ByoMachine missing", "Webhook: none is registered", "Lease elsewhere/"] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}
