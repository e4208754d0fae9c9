//! Bootstrap commands as people write them: harmless failures, reboots, proxies and provider IDs.

use anyhow::Result;
use byoh_lab::{BOOTSTRAP_KUBECONFIG, Hook};
use serde_json::json;

use crate::support::{CLUSTER, JOIN, SKIP, Site, cloud_config, gate};

tests![
    a_harmless_failure_names_the_users_field_and_both_ways_on,
    continue_goes_on_as_cloud_init_does_but_not_past_kubeadm,
    the_first_cause_stays_visible,
    a_command_reboots_the_host_once,
    kubeadm_bypasses_the_proxy_and_never_sees_its_login,
    another_hosts_provider_id_is_named_before_kubeadm_runs,
    another_hosts_provider_id_is_named_on_the_node,
    a_file_may_belong_to_a_new_user,
];

const FAILED: &str = "CloudInitExecutionFailed";
const JOIN_CONFIGURATION: &str = "/run/kubeadm/kubeadm-join-config.yaml";

/// Bootstrap data with this configuration for kubeadm.
fn with_configuration(configuration: &str, runcmd: &[&str]) -> String {
    let file = json!({"path": JOIN_CONFIGURATION, "content": configuration});
    cloud_config(runcmd).replace("write_files:\n", &format!("write_files:\n- {file}\n"))
}

async fn a_harmless_failure_names_the_users_field_and_both_ways_on() -> Result<()> {
    let site = Site::new("harmless").await?;
    let host = site.host(&[SKIP]).await?;
    site.machine("m", json!({}), &cloud_config(&["true", "true", "rm /etc/absent", JOIN])).await?;
    let message = site.until_reason("ByoMachine", "m", FAILED, "preKubeadmCommands[2] (rm) failed").await?;
    for advice in ["may be in the template", "`|| true`", "commandFailurePolicy: Continue"] {
        assert!(message.contains(advice), "{message}");
    }
    assert_eq!(host.ran("join"), 0);
    Ok(())
}

async fn continue_goes_on_as_cloud_init_does_but_not_past_kubeadm() -> Result<()> {
    let site = Site::new("continue").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::Before, "join", "exit 7")?;
    let data = cloud_config(&["rm /etc/absent", JOIN, "sed -i s/a/b/ /etc/absent", "echo done >>/lab/after"]);
    site.machine("m", json!({"commandFailurePolicy": "Continue"}), &data).await?;
    site.until_reason("ByoMachine", "m", FAILED, "(kubeadm join) failed with exit code 7").await?;
    assert!(!host.exists("/lab/after").await?);

    host.remove_hook(Hook::Before, "join")?;
    site.until_running("m").await?;
    assert_eq!(host.read("/lab/after").await?, "done\n");
    host.wait_for_log("postKubeadmCommands[0] (sed) failed with exit code 2").await
}

async fn the_first_cause_stays_visible() -> Result<()> {
    let site = Site::new("first-cause").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::Before, "join", "echo the token has expired; exit 1")?;
    site.machine("m", json!({}), &cloud_config(&["mkdir /etc/once", JOIN])).await?;
    let message = site.until_reason("ByoMachine", "m", FAILED, "preKubeadmCommands[0] (mkdir) failed").await?;
    let first = message.split_once("The first attempt failed in another way: ").map(|(_, first)| first);
    assert!(first.is_some_and(|first| first.contains("the token has expired")), "{message}");
    Ok(())
}

async fn a_command_reboots_the_host_once() -> Result<()> {
    let site = Site::new("reboots").await?;
    let host = site.host(&[SKIP]).await?;
    let commands = [
        &format!("NOTE=kept; sed -i s/written/edited/ {JOIN_CONFIGURATION}; echo first >>/lab/log"),
        "echo reboot >>/lab/log; reboot",
        &format!("echo $NOTE $(<{JOIN_CONFIGURATION}) >>/lab/log"),
        JOIN,
        "echo reboot >>/lab/log; systemctl reboot",
        "echo last >>/lab/log",
    ];
    site.machine("m", json!({}), &with_configuration("written", &commands)).await?;
    for _ in 0..2 {
        host.start_after_reboot().await?;
    }
    site.until_running("m").await?;
    assert_eq!(host.read("/lab/log").await?, "first\nreboot\nkept edited\nreboot\nlast\n");
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));
    site.release("m", &host).await
}

async fn kubeadm_bypasses_the_proxy_and_never_sees_its_login() -> Result<()> {
    let site = Site::new("proxy").await?;
    let ranges = json!({"pods": {"cidrBlocks": ["203.0.113.0/24"]}, "services": {"cidrBlocks": ["198.51.100.0/24"]}});
    site.patch("Cluster", CLUSTER, json!({"spec": {"clusterNetwork": ranges}})).await?;
    let host = site.boot("host").await?;
    host.set_hook(Hook::Before, "join", "env >/lab/kubeadm")?;
    host.set_hook(Hook::Before, "reset", "env >/lab/reset")?;
    host.write(BOOTSTRAP_KUBECONFIG, &site.token).await?;
    // The agent's own traffic is HTTPS, and takes no notice of this one.
    let proxy = "HTTP_PROXY=http://ops:made-up@127.0.0.1:3128";
    let flags = [SKIP, "--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG];
    host.start_agent_under(&["env", proxy, "no_proxy=.example.org"], &flags).await?;
    site.machine("m", json!({}), &cloud_config(&["env >/lab/before", JOIN, "env >/lab/after"])).await?;
    site.until_running("m").await?;

    let endpoint = site.management.address().ip().to_string();
    for (file, proxy) in [("before", proxy), ("kubeadm", "HTTP_PROXY=http://127.0.0.1:3128"), ("after", proxy)] {
        let environment = host.read(&format!("/lab/{file}")).await?;
        assert!(environment.lines().any(|line| line == proxy), "{file}: {environment}");
        assert_eq!(environment.contains("made-up"), file != "kubeadm", "{file}: {environment}");
        for variable in ["NO_PROXY=", "no_proxy="] {
            let direct = environment.lines().find_map(|line| line.strip_prefix(variable)).unwrap_or_default();
            for entry in [".example.org", &endpoint, "10.77.0.0/16", "203.0.113.0/24", "198.51.100.0/24", ".svc"] {
                assert!(direct.split(',').any(|it| it == entry), "{file} lacks {entry} in {variable}{direct}");
            }
        }
    }
    site.delete("Machine", "m").await?;
    site.until_gone("Machine", "m").await?;
    assert!(!host.read("/lab/reset").await?.contains("HTTP_PROXY"));
    Ok(())
}

async fn another_hosts_provider_id_is_named_before_kubeadm_runs() -> Result<()> {
    let site = Site::new("early-id").await?;
    let host = site.host(&[SKIP]).await?;
    let configuration = "nodeRegistration: {kubeletExtraArgs: [{name: provider-id, value: 'byoh://elsewhere/abc123'}]}";
    site.machine("m", json!({}), &with_configuration(configuration, &[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "BootstrapDataInvalid", "providerID byoh://elsewhere/abc123").await?;
    assert_eq!(host.ran("join"), 0);
    Ok(())
}

async fn another_hosts_provider_id_is_named_on_the_node() -> Result<()> {
    let site = Site::new("late-id").await?;
    let host = site.host(&[SKIP]).await?;
    site.machine("m", json!({}), &cloud_config(&[JOIN, &gate("joined")])).await?;
    host.wait_for_file("/lab/joined.reached").await?;
    site.patch("Node", &host.name, json!({"spec": {"providerID": "byoh://elsewhere/abc123"}})).await?;
    host.write("/lab/joined.go", "").await?;
    site.until_reason("ByoMachine", "m", "NodeHasOtherProviderID", "byoh://elsewhere/abc123").await.map(drop)
}

async fn a_file_may_belong_to_a_new_user() -> Result<()> {
    let site = Site::new("new-user").await?;
    let host = site.host(&[SKIP]).await?;
    let file = json!({"path": "/etc/ops.conf", "owner": "ops:ops", "content": "x"});
    let data =
        cloud_config(&[JOIN]).replace("write_files:\n", &format!("users: [{{name: ops}}]\nwrite_files:\n- {file}\n"));
    site.machine("m", json!({}), &data).await?;
    site.until_running("m").await?;
    assert_eq!(host.run("stat -c %U:%G /etc/ops.conf").ok().await?, "ops:ops\n");
    site.release("m", &host).await?;
    host.run("! id ops && [ ! -e /etc/ops.conf ]").ok().await.map(drop)
}
