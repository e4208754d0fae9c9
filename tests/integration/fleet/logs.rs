//! `byohctl host logs` and `support-bundle`.

use std::io::Read;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{byohctl, install};
use crate::ctl::ends;
use crate::support::{SKIP, Site, cloud_config, gate};

tests![logs_outlast_a_reset_and_hold_no_secret];

const TOKEN: &str = "abcdef.0123456789abcdef";

async fn logs_outlast_a_reset_and_hold_no_secret() -> Result<()> {
    let site = Site::new("logs").await?;
    let host = site.host(&[SKIP]).await?;
    let name = &host.name;
    install(&host, "/usr/local/bin/journalctl", &format!("echo \"the log of $2\"; echo joining with {TOKEN}")).await?;
    let fail_once = format!("if [ ! -e /lab/failed ]; then touch /lab/failed; seq 300; echo {TOKEN}; exit 9; fi");
    let spec = json!({"resetCommands": ["true hunter2"]});
    site.machine("m", spec, &cloud_config(&[&fail_once, &gate("second")])).await?;

    // The second attempt hangs, and the agent answers all the same.
    host.wait_for_file("/lab/second.reached").await?;
    let log = byohctl(&site, &format!("host logs {name} --unit bootstrap")).ok().await?;
    let parts = ["Machine m in cluster c\n1\n2\n", "300\n[redacted]\n--- ", "exit code 9"];
    ensure!(parts.iter().all(|part| log.contains(part)) && log.matches("bootstrap of").count() == 2, "{log}");
    let log = byohctl(&site, &format!("host logs {name} -u kubelet")).ok().await?;
    assert_eq!(log, "the log of kubelet\njoining with [redacted]\n");
    site.until("ByoHost", name, "has no query", |it| it["spec"]["query"].is_null() && it["status"]["answer"].is_null())
        .await?;

    site.apply("ByoHost", "silent", json!({})).await?;
    ends(byohctl(&site, "host logs silent").await?, 1, "has not reported")?;
    let path = byoh_lab::scratch("bundle")?.join("bundle.tar.gz");
    let bundle = format!("support-bundle --file {}", path.display());
    ends(byohctl(&site, &bundle).await?, 0, "4 parts are missing")?;
    ends(byohctl(&site, &bundle).await?, 1, "exists")?;
    let mut content = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(&path)?).read_to_end(&mut content)?;
    let content = String::from_utf8_lossy(&content);
    for part in [
        "doctor.txt",
        "API server",
        "kind: ByoMachine",
        "kind: BootstrapKubeconfig",
        "the log of containerd",
        "exit code 9",
    ] {
        ensure!(content.contains(part), "the bundle lacks {part:?}");
    }
    let own_token = site
        .token
        .split("token")
        .nth(1)
        .and_then(|rest| rest.split(['"', ' ', ':', '\n']).find(|it| it.len() == TOKEN.len()));
    for secret in [TOKEN, "hunter2", own_token.expect("a bootstrap kubeconfig has a token")] {
        ensure!(!content.contains(secret), "the bundle has {secret:?}");
    }
    host.write("/lab/second.go", "").await
}
