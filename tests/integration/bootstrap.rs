//! Bootstraps that fail, are interrupted, or have lost their journal.

use anyhow::{Result, ensure};
use byoh_lab::{Hook, eventually};
use futures::future::try_join_all;
use serde_json::json;

use crate::support::{CLUSTER, JOIN, SKIP, Site, cloud_config, condition, gate};

tests![
    a_failed_command_shows_everywhere_and_is_retried,
    after_kubeadm_only_the_remaining_commands_are_retried,
    unusable_data_is_refused_by_name,
    a_slow_step_is_named,
    an_agent_killed_at_each_step_ends_with_one_node,
    a_reboot_at_each_step_ends_with_one_node,
    a_node_that_a_failed_attempt_left_does_not_block_the_next,
    a_lost_state_directory_adopts_the_node,
    a_damaged_journal_resets_nothing,
    a_full_disk_is_named_and_resets_nothing,
    a_node_that_was_reset_by_hand_is_reported_lost,
];

async fn a_failed_command_shows_everywhere_and_is_retried() -> Result<()> {
    let site = Site::new("fails").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::Before, "join", "echo using abcdef.0123456789abcdef; echo the disk is on fire >&2; exit 7")?;
    site.machine("m", json!({}), &cloud_config(&["true", JOIN, "touch /lab/after"])).await?;

    site.until_phase(&host.name, "Failed").await?;
    for (kind, name) in [("ByoHost", host.name.as_str()), ("ByoMachine", "m")] {
        let message = site.until_reason(kind, name, "CloudInitExecutionFailed", "the disk is on fire").await?;
        assert!(message.contains("runcmd[1] (kubeadm join)") && message.contains("code 7"), "{message}");
        assert!(!message.contains("0123456789abcdef"), "{message}");
    }
    eventually("clusterctl describe shows it", async || {
        let tree = site.management.clusterctl(&["describe", "cluster", CLUSTER, "-n", &site.namespace]).ok().await?;
        let words: Vec<_> = tree.split_whitespace().filter(|word| word.is_ascii()).collect();
        ensure!(["runcmd[1]", "the disk is on fire"].iter().all(|part| words.join(" ").contains(part)), "{tree}");
        Ok(())
    })
    .await?;
    assert!(!host.exists("/lab/after").await?);

    host.remove_hook(Hook::Before, "join")?;
    site.until_running("m").await?;
    assert_eq!(host.ran("reset"), host.ran("join") - 1, "each failed attempt is reset, once");
    assert!(!host.agent().log().contains("0123456789abcdef"));
    Ok(())
}

async fn after_kubeadm_only_the_remaining_commands_are_retried() -> Result<()> {
    let site = Site::new("post").await?;
    let host = site.host(&[SKIP]).await?;
    let commands = ["export NOTE=kept; echo x >>/lab/before", JOIN, "test -e /lab/fixed", "echo $NOTE >/lab/after"];
    site.machine("m", json!({}), &cloud_config(&commands)).await?;
    site.until_reason("ByoMachine", "m", "CloudInitExecutionFailed", "postKubeadmCommands[0] (test)").await?;
    site.until("ByoHost", &host.name, "is bootstrapped", |host| host["spec"]["claim"]["bootstrapped"] == true).await?;

    host.write("/lab/fixed", "").await?;
    site.until_running("m").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));
    assert_eq!((host.read("/lab/before").await?, host.read("/lab/after").await?), ("x\n".into(), "kept\n".into()));
    Ok(())
}

async fn unusable_data_is_refused_by_name() -> Result<()> {
    let site = Site::new("refused").await?;
    let host = site.host(&[SKIP]).await?;
    site.machine("m", json!({}), "").await?;
    site.until_reason("ByoMachine", "m", "BootstrapDataInvalid", "empty").await?;
    site.give_data("m", &format!("{}disk_setup: {{}}\n", cloud_config(&[JOIN]))).await?;
    site.until_reason("ByoMachine", "m", "BootstrapDataInvalid", "disk_setup").await?;
    site.release("m", &host).await?;
    assert_eq!(host.kubeadm_calls(), [] as [String; 0]);
    Ok(())
}

async fn a_slow_step_is_named() -> Result<()> {
    let site = Site::new("slow").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::Before, "join", &gate("join"))?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until_reason("ByoMachine", "m", "Bootstrapping", "runcmd[0] (kubeadm join)").await.map(drop)
}

#[derive(Clone, Copy, PartialEq)]
enum Interruption {
    Kill,
    Reboot,
}

/// Where a bootstrap is held up to be interrupted, and whether kubeadm has succeeded by then.
/// At "joined" it has done all its work, but has not exited.
const STEPS: [(&str, bool); 7] = [
    ("bootcmd", false),
    ("before", false),
    ("kubeadm", false),
    ("reset", false),
    ("joined", true),
    ("sentinel", true),
    ("after", true),
];

async fn interrupt_at(site: &Site<'_>, (step, succeeded): (&str, bool), interruption: Interruption) -> Result<()> {
    let host = site.host(&[SKIP, &format!("--label=step={step}")]).await?;
    let at = |place: &str| if place == step { gate("step") } else { "true".into() };
    let fail_once = if step == "reset" { "test -e /lab/step.go" } else { "true" };
    host.set_hook(Hook::Before, "join", &format!("mkdir -p /etc/kubernetes/pki; {}; {fail_once}", at("kubeadm")))?;
    host.set_hook(Hook::Before, "reset", &at("reset"))?;
    host.set_hook(Hook::After, "join", &at("joined"))?;
    let join = format!("{JOIN} && {{ {}; }}", at("sentinel"));
    let data = cloud_config(&[&at("before"), &join, &at("after"), "echo done >>/lab/finished"]);
    let data = format!("{data}bootcmd: {}\n", json!([at("bootcmd")]));
    site.machine(step, json!({"selector": {"matchLabels": {"step": step}}}), &data).await?;

    host.wait_for_file("/lab/step.reached").await?;
    match interruption {
        // Its children live on, and the next agent must end them.
        Interruption::Kill => host.agent().kill().await?,
        Interruption::Reboot => host.reboot().await?,
    }
    host.start_again().await?;
    host.wait_for_log("step: ").await?;
    host.write("/lab/step.go", "").await?;

    site.until_running(step).await?;
    assert_eq!(host.ran("reset") == 0, succeeded, "at {step}: {:?}", host.kubeadm_calls());
    assert!(!succeeded || host.ran("join") == 1, "at {step}: {:?}", host.kubeadm_calls());
    assert_eq!(host.read("/lab/finished").await?, "done\n", "at {step}");
    assert!(host.is_node().await?);
    site.release(step, &host).await?;
    assert!(!host.exists("/etc/from-bootstrap").await?, "at {step}");
    Ok(())
}

async fn an_agent_killed_at_each_step_ends_with_one_node() -> Result<()> {
    let site = Site::new("killed").await?;
    try_join_all(STEPS.map(|step| interrupt_at(&site, step, Interruption::Kill))).await.map(drop)
}

async fn a_reboot_at_each_step_ends_with_one_node() -> Result<()> {
    let site = Site::new("rebooted").await?;
    try_join_all(STEPS.map(|step| interrupt_at(&site, step, Interruption::Reboot))).await.map(drop)
}

async fn a_node_that_a_failed_attempt_left_does_not_block_the_next() -> Result<()> {
    let site = Site::new("own-node").await?;
    let host = site.host(&[SKIP]).await?;
    host.set_hook(Hook::After, "join", &format!("[ ! -e /lab/late.go ] || exit 0; {}; exit 1", gate("late")))?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    host.wait_for_file("/lab/late.reached").await?;
    let first = site.get("Node", &host.name).await?;
    host.write("/lab/late.go", "").await?;

    let machine = site.until_running("m").await?;
    let second = site.get("Node", &host.name).await?;
    assert_ne!(second["metadata"]["uid"], first["metadata"]["uid"]);
    assert_eq!(second["spec"]["providerID"], machine["spec"]["providerID"]);
    assert_eq!(host.ran("reset"), host.ran("join") - 1, "a kubeadm that failed late is no success");
    Ok(())
}

async fn a_lost_state_directory_adopts_the_node() -> Result<()> {
    let site = Site::new("adopt").await?;
    let host = site.node("m").await?;
    host.agent().stop().await?;
    host.run("rm -r /var/lib/byoh").ok().await?;
    host.start_again().await?;
    host.wait_for_file("/var/lib/byoh/journal.json").await?;
    site.two_heartbeats(&host.name).await?;
    site.until_reason("ByoHost", &host.name, "Provisioned", "").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));

    site.release("m", &host).await?;
    assert!(!host.is_node().await?);
    Ok(())
}

async fn a_damaged_journal_resets_nothing() -> Result<()> {
    let site = Site::new("damaged").await?;
    let host = site.node("m").await?;
    host.agent().stop().await?;
    host.run("truncate -s 40 /var/lib/byoh/journal.json").ok().await?;
    host.start_again().await?;
    site.until_reason("ByoHost", &host.name, "JournalUnusable", "journal.json is damaged").await?;
    let told = |byo_machine: &_| condition(byo_machine, "BYOHostReady")["reason"] == "JournalUnusable";
    let machine = site.until("ByoMachine", "m", "is told", told).await?;
    assert_eq!(condition(&machine, "Ready")["status"], "True", "the node runs on");

    host.write("/var/lib/byoh/journal.json", r#"{"format": 2, "claims": []}"#).await?;
    site.until_reason("ByoHost", &host.name, "JournalUnusable", "has format 2, from a newer agent").await?;

    host.run("rm /var/lib/byoh/journal.json").ok().await?;
    site.until_reason("ByoHost", &host.name, "Provisioned", "").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));
    Ok(())
}

async fn a_full_disk_is_named_and_resets_nothing() -> Result<()> {
    let site = Site::new("full").await?;
    let host = site.boot("host").await?;
    host.run("mkdir -p /var/lib/byoh && mount -t tmpfs -o size=8m,mode=700 state /var/lib/byoh").ok().await?;
    let host = site.enroll(host, &[SKIP]).await?;
    site.until_phase(&host.name, "Available").await?;
    let (fill, clear) = ("! cat /dev/zero >/var/lib/byoh/ballast", "rm /var/lib/byoh/ballast");
    let names_the_disk = |it: &_| condition(it, "Ready")["message"].to_string().contains("No space left on device");

    host.run(fill).ok().await?;
    // The disk fills again just as kubeadm has succeeded, so that the agent cannot record that.
    site.machine(
        "m",
        json!({}),
        &cloud_config(&[JOIN, &format!("[ -e /lab/filled ] || {{ touch /lab/filled; {fill}; }}")]),
    )
    .await?;
    site.until("ByoHost", &host.name, "names the full disk", names_the_disk).await?;
    assert_eq!(host.ran("join"), 0);
    host.run(clear).ok().await?;
    host.wait_for_file("/lab/filled").await?;
    site.until("ByoHost", &host.name, "is a node, with a full disk", |it| {
        names_the_disk(it) && it["status"]["agent"]["carries"].is_object()
    })
    .await?;
    host.agent().kill().await?;
    host.start_again().await?;
    site.two_heartbeats(&host.name).await?;
    host.run(clear).ok().await?;
    site.until_reason("ByoHost", &host.name, "Provisioned", "").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));

    let open_to_others = "find /var/lib/byoh /root/.byoh ! -type l ! -empty -perm /077";
    assert_eq!(host.run(open_to_others).ok().await?, "");
    Ok(())
}

async fn a_node_that_was_reset_by_hand_is_reported_lost() -> Result<()> {
    let site = Site::new("lost").await?;
    let host = site.node("m").await?;
    host.run("kubeadm reset --force").ok().await?;
    site.until_reason("ByoMachine", "m", "NodeLost", "Delete its Machine").await?;
    site.until_phase(&host.name, "Failed").await?;
    assert_eq!(host.ran("join"), 1);
    site.release("m", &host).await
}
