//! Our agent in the place of the Go agent, with the same flags.

use anyhow::{Result, ensure};
use byoh_lab::{Agent, BOOTSTRAP_KUBECONFIG, StandInHost, eventually};
use serde_json::{Value, json};

use super::agents::built_in_installer;
use super::go_agent::{GROUP, GoAgent, PREFIX, facts};
use super::stored::{self, BUNDLE};
use crate::support::{JOIN, SKIP, Site, cloud_config, condition, text};

tests![
    the_node_stays_and_its_release_undoes_the_bundle,
    it_refuses_to_run_beside_the_go_agent,
    a_claim_that_waited_for_it_goes_on,
    an_old_certificate_takes_over_only_its_own_host,
];

/// A host with the Go agent's credentials and its long-expired token, and that agent.
async fn go_host<'a>(site: &'a Site<'a>, skips_installation: bool) -> Result<(StandInHost, GoAgent<'a>)> {
    let host = site.boot("swap").await?;
    let credentials = site.management.kubeconfig_for(&format!("byoh:host:{}", host.name()), Some(GROUP))?;
    host.write("/root/.byoh/config", &credentials).await?;
    let mut token: Value = serde_json::from_str(&credentials)?;
    token["users"][0]["user"] = json!({"token": "abcdef.0123456789abcdef"});
    host.write(BOOTSTRAP_KUBECONFIG, &token.to_string()).await?;
    let agent = GoAgent::of(site, host.name(), skips_installation).await?;
    site.apply("ByoHost", host.name(), json!({"metadata": {"labels": {"site": "north"}}})).await?;
    site.patch_status("ByoHost", host.name(), facts()).await?;
    agent.until_phase("Available").await?;
    Ok((host, agent))
}

async fn start(site: &Site<'_>, host: &StandInHost, more: &[&str]) -> Result<Agent> {
    let flags =
        ["--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG, "--namespace", &site.namespace, "--label", "site=north"];
    host.start_agent(&[&flags, more].concat()).await
}

/// Leaves what v0.5.0's built-in installer leaves, with real packages, and a firewall that notes its calls.
const INSTALL: &str = r#"set -e
mkdir -p "$bundle" /tmp/containerd/{etc/systemd/system,usr/local/bin} /tmp/conf/etc/sysctl.d
for file in containerd/etc/systemd/system/containerd.service containerd/usr/local/bin/{containerd,ctr} conf/etc/sysctl.d/99-kubernetes-cri.conf; do
    echo "$file" >"/tmp/$file"
done
tar -C /tmp/containerd -czf "$bundle/containerd.tar" etc usr
tar -C /tmp/conf -cf "$bundle/conf.tar" etc
for archive in containerd conf; do tar -C / -xf "$bundle/$archive.tar"; done
for package in cri-tools kubernetes-cni kubectl kubelet kubeadm; do
    mkdir -p "/tmp/$package/DEBIAN" "/tmp/$package/opt/from-$package"
    printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' $package >"/tmp/$package/DEBIAN/control"
    dpkg-deb -Znone --build "/tmp/$package" "$bundle/$package.deb"
    echo "$package hold" >>/tmp/holds
done
dpkg --force-unsafe-io --install "$bundle"/*.deb
dpkg --set-selections </tmp/holds
echo "upgraded by hand" >/usr/local/bin/ctr
printf '#!/bin/sh\necho "$@" >>/lab/ufw-calls\n' >/usr/local/bin/ufw
chmod +x /usr/local/bin/ufw"#;

async fn the_node_stays_and_its_release_undoes_the_bundle() -> Result<()> {
    let site = Site::new("swap").await?;
    let (host, go) = go_host(&site, true).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    let machine = go.until_running("m").await?;
    go.patch(false, json!({"spec": {"uninstallationScript": stored::uninstall_script()}})).await?;
    let bundle = format!("/var/lib/byoh/bundles/{BUNDLE}");
    host.run(&format!("bundle={bundle}\n{INSTALL}")).ok().await?;
    host.write("/etc/kubernetes/kubelet.conf", &site.management.kubeconfig_for("system:node:old", None)?).await?;
    let (registration, node) = (site.get("ByoHost", &go.name).await?, site.get("Node", &go.name).await?);

    let agent = start(&site, &host, &[]).await?;
    let carries = |host: &Value| {
        host["status"]["agent"]["carries"]["stage"] == "Provisioned" && condition(host, "Ready")["status"] == "True"
    };
    let swapped = site.until("ByoHost", &go.name, "is carried on by our agent", carries).await?;
    for kept in ["/metadata/uid", "/spec/claim", "/metadata/labels/site"] {
        assert_eq!(swapped.pointer(kept), registration.pointer(kept));
    }
    assert!(
        swapped["spec"]["identity"]["legacy"].is_null()
            && swapped["metadata"]["labels"][format!("{PREFIX}/legacy-agent")].is_null()
    );
    site.two_heartbeats(&go.name).await?;
    assert_eq!(site.until_running("m").await?["spec"], machine["spec"]);
    assert_eq!(site.get("Node", &go.name).await?["metadata"]["uid"], node["metadata"]["uid"]);
    assert_eq!(host.kubeadm_calls(), [] as [&str; 0]);
    assert!(!agent.log().contains("ERROR"), "{}", agent.log());
    assert!(go.hosts().get(&go.name).await.is_err(), "the old certificate still opens the host");

    site.delete("Machine", "m").await?;
    site.until_phase(&go.name, "Available").await?;
    assert_eq!(host.kubeadm_calls(), ["reset --force --skip-phases=remove-etcd-member"]);
    assert!(host.systemctl_calls().contains(&"disable --now containerd".into()));
    let left =
        format!("ls -d /opt/from-* /usr/local/bin/{{containerd,ctr}} /etc/sysctl.d/99-kube* /lab/ufw-calls {bundle}");
    assert_eq!(host.run(&left).await?.stdout, "/usr/local/bin/ctr\n");
    Ok(())
}

async fn it_refuses_to_run_beside_the_go_agent() -> Result<()> {
    let site = Site::new("beside").await?;
    let (host, go) = go_host(&site, true).await?;
    let old =
        host.start_agent_under(&["bash", "-c", "exec -a ./byoh-hostagent-linux-amd64 sleep infinity"], &[]).await?;
    eventually("the old agent runs", async || {
        host.run("grep -sq '^./byoh-hostagent-linux' /proc/[0-9]*/cmdline").ok().await
    })
    .await?;
    let exit = start(&site, &host, &[SKIP]).await?.wait().await?;
    assert!(exit.status.code() == Some(1) && exit.log.contains("v0.5.0's agent is still running"), "{exit:?}");
    go.start().await?;

    old.kill().await?;
    start(&site, &host, &[SKIP]).await?;
    site.until("ByoHost", &go.name, "has our agent", |host| host["status"]["agentVersion"].is_string()).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_running("m").await.map(drop)
}

async fn a_claim_that_waited_for_it_goes_on() -> Result<()> {
    let site = Site::new("waited").await?;
    let (host, go) = go_host(&site, false).await?;
    site.machine("m", built_in_installer(&site).await?, &cloud_config(&[JOIN])).await?;
    go.until("ByoMachine", "m", |machine| condition(machine, "Ready")["reason"] == "LegacyAgent").await?;
    start(&site, &host, &[SKIP]).await?;
    site.until_running("m").await?;
    assert_eq!(host.kubeadm_calls(), ["join"]);
    Ok(())
}

async fn an_old_certificate_takes_over_only_its_own_host() -> Result<()> {
    let site = Site::new("neighbour").await?;
    let ((host, go), neighbour) = futures::try_join!(go_host(&site, true), GoAgent::adopted(&site, true))?;
    let elsewhere = site.management.namespace("elsewhere").await?;
    for (flags, why) in [
        (["--namespace", &site.namespace, "--hostname", &neighbour.name], "only the host that it names"),
        (["--namespace", &elsewhere, "--hostname", &go.name], "correct the agent's --namespace"),
    ] {
        let exit = host.start_agent(&flags).await?.wait().await?;
        ensure!(exit.status.code() == Some(1) && exit.log.contains(why), "{exit:?}");
    }
    assert!(text(&site.get("ByoHost", &neighbour.name).await?["spec"]["identity"]["keyFingerprint"]).is_empty());
    // Nothing was lost by trying.
    start(&site, &host, &[SKIP]).await?;
    site.until("ByoHost", &go.name, "has our agent", |host| host["status"]["agentVersion"].is_string()).await.map(drop)
}
