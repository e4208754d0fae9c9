//! `byoh-hostagent enroll`, under real systemd.

use anyhow::{Result, ensure};
use byoh_lab::{BOOTSTRAP_KUBECONFIG, Output, RealHost, client, eventually, unique};
use serde_json::json;

use super::{CONFIGURATION, agent_process, enroll, reports};
use crate::support::{Site, given_labels};

tests![it_enrolls_once_and_keeps_the_flags, what_stands_in_the_way_is_named, a_host_set_up_by_hand_is_left_running];

fn fails(output: Output, cause: &str) -> Result<()> {
    let said = output.stderr.split("byoh-hostagent: ").last().unwrap_or_default();
    ensure!(output.status.code() == Some(1) && said.contains(cause), "expected {cause:?}: {output:?}");
    ensure!(output.stdout.is_empty(), "{output:?}");
    Ok(())
}

async fn revoke_token(site: &Site<'_>) -> Result<()> {
    site.api("BootstrapKubeconfig").delete_collection(&Default::default(), &Default::default()).await?;
    let holder = client(&site.token).await?;
    eventually("the token is refused", async || {
        let answer = holder.list_api_groups().await.map(drop);
        ensure!(matches!(&answer, Err(kube::Error::Api(status)) if status.code == 401), "{answer:?}");
        Ok(())
    })
    .await
}

async fn it_enrolls_once_and_keeps_the_flags() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "enroll").await?;
    let host = RealHost::boot_bare(&unique("enrolled")).await?;
    let labels = async || anyhow::Ok(given_labels(&site.get("ByoHost", host.name()).await?));
    let own_lines = "# ours\nGREETING='a \"b\" $c'\n";
    host.write(CONFIGURATION, own_lines).await?;
    let odd = r#"/var/a b"c'd\e$HOME`id`%h;#"#;
    host.write("/root/odd", odd).await?;
    let flags = r#"--label site=north,rack=4 --downloadpath "$(cat /root/odd)""#;

    let available = format!("changed: ByoHost {}/{} is Available", site.namespace, host.name());
    reports(enroll(&host, &site.token, flags).await?, &available)?;
    assert_eq!(labels().await?, json!({"site": "north", "rack": "4"}));
    assert_eq!(host.run("systemctl is-enabled byoh-hostagent").ok().await?, "enabled\n");
    let process = agent_process(&host).await?;
    let arguments = host.read(&format!("/proc/{process}/cmdline")).await?;
    assert!(arguments.split('\0').any(|word| word == format!("--downloadpath={odd}")), "{arguments:?}");
    let written = host.read(CONFIGURATION).await?;
    assert!(written.starts_with(own_lines), "{written}");
    host.run("! grep -rs token: /etc/byoh /etc/default /var/lib/byoh /root/.byoh | grep .").ok().await?;

    reports(enroll(&host, &site.token, flags).await?, "unchanged:")?;
    revoke_token(&site).await?;
    reports(enroll(&host, &site.token, flags).await?, "unchanged:")?;
    // As under a sudo that keeps its caller's home.
    reports(host.run("HOME=/home/someone byoh-hostagent enroll").await?, "unchanged:")?;
    assert_eq!((agent_process(&host).await?, host.read(CONFIGURATION).await?), (process, written));

    reports(enroll(&host, &site.token, "--label site=south").await?, "changed:")?;
    assert_eq!(labels().await?, json!({"site": "south"}));

    host.run(&format!("sed -i s/south/east/ {CONFIGURATION} && systemctl restart byoh-hostagent")).ok().await?;
    site.until("ByoHost", host.name(), "has the edited label", |it| it["metadata"]["labels"]["site"] == "east").await?;
    host.run(&format!("sed -i s/east/west/ {CONFIGURATION}")).ok().await?;
    reports(host.run("byoh-hostagent enroll").await?, "changed:")?;
    assert_eq!(labels().await?, json!({"site": "west"}));

    // As configuration management does it: each release in a file of its own, and a link to the current one.
    let link = "/usr/local/bin/byoh-hostagent";
    for release in ["/opt/agent-1", "/opt/agent-2"] {
        host.run(&format!("cp -L {link} {release} && ln -sfn {release} {link}")).ok().await?;
        reports(host.run("byoh-hostagent enroll").await?, "changed:")?;
        let running = host.run(&format!("readlink /proc/{}/exe", agent_process(&host).await?)).ok().await?;
        assert_eq!(running.trim(), release);
    }
    reports(host.run("byoh-hostagent enroll").await?, "unchanged:")?;

    site.delete("ByoHost", host.name()).await?;
    site.until_gone("ByoHost", host.name()).await?;
    fails(enroll(&host, &site.token, "").await?, "expired or was revoked")?;
    let token = site.management.bootstrap_kubeconfig(&site.namespace).await?;
    reports(enroll(&host, &token, "").await?, &available)?;
    assert_eq!(labels().await?, json!({"site": "west"}));
    Ok(())
}

async fn what_stands_in_the_way_is_named() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "enroll").await?;
    let host = RealHost::boot_bare(&unique("hindered")).await?;
    let token = &site.token;
    fails(host.run("byoh-hostagent enroll").await?, "byohctl token create")?;
    fails(host.run("byoh-hostagent enroll --bootstrap-kubeconfig /none").await?, "/none: No such file")?;
    fails(enroll(&host, "", "").await?, "standard input: it is empty")?;
    fails(enroll(&host, token, "--namespace default").await?, "does not enroll hosts in namespace default")?;

    site.apply("ByoHost", "taken", json!({"spec": {"identity": {"keyFingerprint": "a".repeat(64)}}})).await?;
    eventually("the wait for approval is named", async || {
        fails(enroll(&host, token, "--hostname taken --timeout 2s").await?, "byohctl host approve taken")
    })
    .await?;
    assert!(!host.exists(CONFIGURATION).await? && !host.exists("/etc/systemd/system/byoh-hostagent.service").await?);

    // Nothing listens there.
    host.write(CONFIGURATION, "HTTPS_PROXY=http://127.0.0.1:9\n").await?;
    fails(enroll(&host, token, "--timeout 1s").await?, "cannot reach the management cluster")?;
    host.write(CONFIGURATION, "export BYOH_AGENT_ARGS=--skip-installation\n").await?;
    fails(enroll(&host, token, "").await?, "line 1 must be NAME=VALUE")?;
    host.write(CONFIGURATION, "").await?;

    let unit = "/etc/systemd/system/byoh-hostagent.service";
    host.write(unit, "[Service]\nExecStart=/usr/local/bin/byoh-hostagent --namespace old\n").await?;
    fails(enroll(&host, token, "").await?, "does not take its flags from BYOH_AGENT_ARGS")?;
    host.run(&format!("rm {unit} && systemctl mask byoh-hostagent")).ok().await?;
    fails(enroll(&host, token, "").await?, "systemctl unmask")?;
    host.run("systemctl unmask byoh-hostagent").ok().await?;

    host.write(&format!("{unit}.d/broken.conf"), "[Service]\nProtectHome=tmpfs\n").await?;
    eventually("the service's own words are shown", async || {
        fails(enroll(&host, token, "--timeout 2s").await?, "this host is not enrolled")?;
        ensure!(host.exists(unit).await?);
        Ok(())
    })
    .await?;
    host.run(&format!("rm -r {unit}.d")).ok().await?;
    reports(enroll(&host, token, "").await?, "changed:")?;

    let process = agent_process(&host).await?;
    host.set_connected(false)?;
    fails(enroll(&host, token, "--timeout 1s --label a=b").await?, "If that cluster was replaced, give --force")?;
    assert_eq!((agent_process(&host).await?, host.read(CONFIGURATION).await?.as_str()), (process, ""));
    Ok(())
}

async fn a_host_set_up_by_hand_is_left_running() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "enroll").await?;
    let host = RealHost::boot_bare(&unique("by-hand")).await?;
    host.enroll(&site.token, &site.namespace, &["--label", "site=north"]).await?;
    site.until_phase(host.name(), "Available").await?;
    let before = (agent_process(&host).await?, host.read(CONFIGURATION).await?);
    reports(enroll(&host, &site.token, "--label site=north").await?, "unchanged:")?;

    let other = Site::empty(site.management, "enroll").await?;
    let output = enroll(&host, &other.token, "").await?;
    assert!(output.stderr.contains(&format!("stays in namespace {}", site.namespace)), "{output:?}");
    reports(output, "unchanged:")?;
    assert_eq!((agent_process(&host).await?, host.read(CONFIGURATION).await?), before);

    let moved = format!("changed: ByoHost {}/", other.namespace);
    reports(enroll(&host, &other.token, &format!("--namespace {}", other.namespace)).await?, &moved)?;
    let written = host.read(CONFIGURATION).await?;
    assert!(written.contains("site=north") && !written.contains(BOOTSTRAP_KUBECONFIG), "{written}");
    Ok(())
}
