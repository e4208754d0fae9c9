//! `byohctl agent upgrade` and `host remove --purge`, on stand-in hosts.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{byohctl, history, install};
use crate::ctl::ends;
use crate::support::{SKIP, Site};

tests![a_new_agent_stays_only_if_it_reaches_the_management_cluster, a_purged_host_keeps_no_credentials];

async fn a_new_agent_stays_only_if_it_reaches_the_management_cluster() -> Result<()> {
    let site = Site::new("agents").await?;
    let host = site.node("m").await?;
    let name = &host.name;
    let running = async || host.run("readlink /proc/$(cat /run/byoh-hostagent.lock)/exe").ok().await;
    let installed = running().await?;
    for (script, flags, cause) in [
        ("echo it crashes; exit 3", "", "exit code 3; last output:"),
        ("exit 0", "", "without reaching the management cluster"),
        (r#"exec unshare --net byoh-hostagent "$@""#, " --trial-timeout 3s", "timed out after 3s"),
        (r#"exec byoh-hostagent "$@""#, " --version 9.9.9", "is not the agent v9.9.9"),
    ] {
        let digest = install(&host, "/srv/agent", script).await?;
        ends(
            byohctl(&site, &format!("agent upgrade {name} --url /srv/agent --sha256 {digest}{flags}")).await?,
            1,
            cause,
        )?;
        assert_eq!(running().await?, installed);
    }
    let wrong = "0".repeat(64);
    ends(byohctl(&site, &format!("agent upgrade --all --url /srv/agent --sha256 {wrong}")).await?, 1, &wrong)?;

    // The same agent, as another file.
    let directory = byoh_lab::scratch("agent")?;
    let mut binary = std::fs::read(byoh_lab::binary("byoh-hostagent")?)?;
    binary.push(0);
    let (digest, file) = (byoh::api::names::sha256_hex(&binary), byoh_lab::unique("agent"));
    let architecture = site.get("ByoHost", name).await?["status"]["hostinfo"]["architecture"].take();
    let served = format!("{file}-{}", crate::support::text(&architecture));
    byoh_lab::registry::serve().await?;
    byoh_lab::registry::add(&format!("blobs/{served}"), binary);
    std::fs::write(directory.join("SHA256SUMS"), format!("{digest}  {served}\r\n"))?;
    let source = format!(
        "--url http://{}/v2/agent/blobs/{file}-{{arch}} --checksums {}/SHA256SUMS",
        byoh_lab::REGISTRY,
        directory.display()
    );
    byohctl(&site, &format!("agent upgrade {name} {source}")).ok().await?;
    for _ in 0..2 {
        assert_eq!(running().await?, format!("/var/lib/byoh/agents/{digest}\n"));
        host.agent().stop().await?;
        host.start_again().await?;
        host.wait_for_log("starting").await?;
    }
    let status: Value = serde_json::from_str(&host.run("byoh-hostagent status -o json").ok().await?)?;
    ensure!(
        status["claim"]["machine"] == "m" && status["enrollment"]["name"] == *name && status["pid"].is_number(),
        "{status}"
    );
    assert!(history(&site, name).await?.ends_with("UpgradeAgent Failed, UpgradeAgent Succeeded"));
    assert_eq!(
        (host.kubeadm_calls().len(), &site.get("Node", name).await?["spec"]["unschedulable"]),
        (1, &Value::Null)
    );

    // A package that installs another binary has the last word.
    host.agent().stop().await?;
    host.run("cp --remove-destination /opt/lab/byoh-hostagent /usr/local/bin; echo >>/usr/local/bin/byoh-hostagent")
        .ok()
        .await?;
    host.start_again().await?;
    host.wait_for_log("starting").await?;
    assert_eq!(
        running().await? + &host.run("ls /var/lib/byoh/agents").ok().await?,
        "/usr/local/bin/byoh-hostagent\nchoice.json\nrunning\n"
    );
    Ok(())
}

async fn a_purged_host_keeps_no_credentials() -> Result<()> {
    let site = Site::new("purge").await?;
    let host = site.node("m").await?;
    let forbidding = site.host(&[SKIP, "--forbid-operations=Purge,UpgradeAgent"]).await?;
    ends(byohctl(&site, &format!("host remove {} --purge", forbidding.name)).await?, 3, "its owner has forbidden")?;
    let upgrade = format!("agent upgrade {} --url /none --sha256 {}", forbidding.name, "0".repeat(64));
    ends(byohctl(&site, &upgrade).await?, 5, "its owner has forbidden")?;

    let (ours, theirs) =
        ("/var/log/pods/a_b_c/0.log /var/lib/byoh/bundles/releases/x", "/var/lib/containerd/x /var/lib/byoh/bundles/x");
    host.run(&format!("for file in {ours} {theirs}; do install -D /dev/null $file; done")).ok().await?;
    ends(byohctl(&site, &format!("host remove {} --purge", host.name)).await?, 0, "/var/lib/containerd is left")?;
    assert!(host.agent().wait().await?.status.success());
    let left = host
        .run(&format!("ls {ours} {theirs} /root/.byoh/config /var/lib/byoh/host.key /var/lib/byoh/bootstrap-logs"))
        .await?;
    assert_eq!(left.stdout, "/var/lib/byoh/bundles/x\n/var/lib/containerd/x\n");
    assert!(
        host.systemctl_calls()
            .ends_with(&["disable byoh-hostagent.service".into(), "stop --no-block byoh-hostagent.service".into()])
    );
    site.until_gone("ByoHost", &host.name).await
}
