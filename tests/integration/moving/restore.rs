//! Stock clusterctl, kubectl and backups, with no handover.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use byoh_lab::scratch;
use serde_json::json;

use super::{Pair, add_machine, contents, ensure_untouched, give_token, share_a_template, until_agent, until_settled};
use crate::ctl::ends;
use crate::support::{SKIP, Site};

tests![
    clusterctl_move_carries_hosts_and_a_new_token_brings_their_agents,
    a_backup_older_than_the_claims_wipes_nothing,
    e2e_clusterctl_to_directory_and_hosts_copied_by_kubectl,
];

async fn restore(site: &Site<'_>, directory: &Path) -> Result<()> {
    let command = site.management.clusterctl(&["move", "-n", &site.namespace, "--from-directory"]).args([directory]);
    command.args(["--to-kubeconfig"]).args([site.management.kubeconfig()]).ok().await.map(drop)
}

async fn clusterctl_move_carries_hosts_and_a_new_token_brings_their_agents() -> Result<()> {
    let pair = Pair::new("stock").await?;
    let Pair { source, target } = &pair;
    let (node, free) = (pair.cluster("a").await?, source.host(&[SKIP]).await?);
    source.apply("K8sInstallerConfigTemplate", "t", json!({"spec": {"template": {"spec": {}}}})).await?;
    pair.clusterctl_move().await?;

    until_settled(target, "a").await?;
    target.get("K8sInstallerConfigTemplate", "t").await?;
    for (host, phase) in [(&node, "Provisioned"), (&free, "Pending")] {
        target.until_reason("ByoHost", &host.name, "WaitingForAgent", "`byohctl token create -n").await?;
        target.until_phase(&host.name, phase).await?;
        source.until_gone("ByoHost", &host.name).await?;
    }

    give_token(target, &node).await?;
    free.agent().stop().await?;
    free.run("rm /root/.byoh/config").ok().await?;
    give_token(target, &free).await?;
    free.start_again().await?;
    until_agent(target, &node, "Provisioned").await?;
    until_agent(target, &free, "Available").await?;
    add_machine(target, "a", "second").await?;
    target.release("second", &free).await?;
    ensure!((free.ran("join"), free.ran("reset")) == (1, 1), "{:?}", free.kubeadm_calls());

    // Back again: one agent restarts with its old credentials in place, and the other has none and runs on.
    let back = pair.reversed();
    back.clusterctl_move().await?;
    node.agent().stop().await?;
    give_token(&back.target, &node).await?;
    node.start_again().await?;
    free.run("rm /root/.byoh/config").ok().await?;
    give_token(&back.target, &free).await?;
    until_settled(&back.target, "a").await?;
    until_agent(&back.target, &node, "Provisioned").await?;
    until_agent(&back.target, &free, "Available").await?;
    ensure_untouched(&node)
}

async fn a_backup_older_than_the_claims_wipes_nothing() -> Result<()> {
    let pair = Pair::new("backup").await?;
    let Pair { source, target } = &pair;
    let (node, _other) = (pair.cluster("a").await?, pair.cluster("b").await?);
    share_a_template(source, &["a", "b"]).await?;
    let reused = source.host(&[SKIP]).await?;
    add_machine(source, "a", "old").await?;
    let once_free = source.host(&[SKIP]).await?;

    let directory = scratch("backup")?.join("made/by/byohctl");
    let backup = || {
        let command = ["backup", "-n", &source.namespace, "--clusters", "a", "--free-hosts", "--to-directory"];
        source.management.byohctl(&command).args([&directory])
    };
    let before = contents(source).await?;
    ends(backup().await?, 0, "clusterctl move --from-directory")?;
    ensure!(contents(source).await? == before, "the backup changed the source");
    ensure!(directory.metadata()?.permissions().mode() & 0o777 == 0o700);
    for file in directory.read_dir()? {
        ensure!(file?.metadata()?.permissions().mode() & 0o777 == 0o600);
    }
    ends(backup().await?, 3, "is not empty")?;

    source.release("old", &reused).await?;
    add_machine(source, "a", "new-1").await?;
    add_machine(source, "a", "new-2").await?;
    restore(target, &directory).await?;
    until_settled(target, "a").await?;
    let restored = contents(target).await?;
    ensure!(restored["Secret/login"] == before["Secret/login"] && restored["Secret/a"] == before["Secret/a"]);
    ensure!(restored.contains_key("K8sInstallerConfigTemplate/shared") && !restored.contains_key("Cluster/b"));

    for (host, phase) in [(&node, "Provisioned"), (&reused, "Orphaned"), (&once_free, "Orphaned")] {
        give_token(target, host).await?;
        until_agent(target, host, phase).await?;
    }
    // Not even the deletion of the machine that the backup remembers touches the node that the host is now.
    target.delete("Machine", "old").await?;
    target.until_gone("Machine", "old").await?;
    target.until_reason("ByoHost", &reused.name, "ClaimMissing", "ByoMachine new-").await?;
    ensure!(reused.ran("reset") == 1 && reused.is_node().await?, "{:?}", reused.kubeadm_calls());
    source.get("Node", &reused.name).await?;
    ensure_untouched(&node).and(ensure_untouched(&once_free))
}

async fn e2e_clusterctl_to_directory_and_hosts_copied_by_kubectl() -> Result<()> {
    let pair = Pair::new("directory").await?;
    let Pair { source, target } = &pair;
    let (node, free) = (pair.cluster("a").await?, source.host(&[SKIP]).await?);
    let directory = scratch("directory")?;
    source.management.clusterctl(&["move", "-n", &source.namespace, "--to-directory"]).args([&directory]).ok().await?;

    // The restore leaves what exists as it is, so these are the copies that count.
    let hosts = source.management.kubectl(&["get", "byohosts", "-n", &source.namespace, "-o", "yaml"]).ok().await?;
    target.management.apply(&target.namespace, &hosts).await?;
    give_token(target, &node).await?;
    until_agent(target, &node, "Orphaned").await?;
    ensure!(directory.join(format!("ByoHost_{}_{}.yaml", source.namespace, free.name)).exists());
    target.delete("ByoHost", &free.name).await?;

    restore(target, &directory).await?;
    until_settled(target, "a").await?;
    until_agent(target, &node, "Provisioned").await?;
    target.until_reason("ByoHost", &free.name, "WaitingForAgent", "After a move or a restore").await?;
    give_token(target, &free).await?;
    add_machine(target, "a", "second").await?;
    target.release("second", &free).await?;
    ensure_untouched(&node)
}
