//! Other people's files, through a bootstrap and a reset.

use anyhow::Result;
use byoh_lab::{KUBERNETES, RealHost, unique};
use serde_json::json;

use crate::cleanup::{provision, run};
use crate::support::{JOIN, SKIP, Site, cloud_config};

tests![
    a_release_keeps_the_operators_data_and_none_of_the_clusters,
    an_adopted_node_keeps_the_operators_data,
    a_release_keeps_what_was_there_under_the_nodes_own_names,
    a_failed_join_of_the_real_kubeadm_keeps_the_operators_etcd,
    a_local_users_link_is_not_followed,
    a_file_that_cannot_be_put_back_is_kept_and_named,
    a_full_disk_during_a_release_is_named,
];

/// An etcd in Debian's layout, one in etcd's own, and more in the directories that `kubeadm reset` empties.
pub const OPERATORS_DATA: &str = "
mkdir -p /var/lib/etcd/{default/,}member/snap /var/lib/kubelet /etc/kubernetes/{pki/etcd,tmp}
echo precious | tee /var/lib/etcd/{default/,}member/snap/db /var/lib/kubelet/config.json /etc/kubernetes/{pki/etcd/own.crt,tmp/notes}";
pub const LIST_DATA: &str = "grep -r '' /var/lib/{etcd,kubelet} /etc/kubernetes | sort";

async fn a_release_keeps_the_operators_data_and_none_of_the_clusters() -> Result<()> {
    let (site, host) = provision(&format!("{OPERATORS_DATA}\n{LIST_DATA} >/lab/before"), None, &[]).await?;
    let upgrade = "mkdir -p /etc/kubernetes/tmp/kubeadm-backup-etcd-2026-01-01/etcd/member; echo secret >$_/db";
    run(&host, upgrade).await?;
    site.release("m", &host).await?;
    assert_eq!(run(&host, LIST_DATA).await?, host.read("/lab/before").await?);
    Ok(())
}

async fn an_adopted_node_keeps_the_operators_data() -> Result<()> {
    let (site, host) = provision(&format!("{OPERATORS_DATA}\n{LIST_DATA} >/lab/before"), None, &[]).await?;
    host.agent().stop().await?;
    run(&host, "rm -r /var/lib/byoh").await?;
    host.start_again().await?;
    site.release("m", &host).await?;
    assert_eq!(run(&host, LIST_DATA).await?, host.read("/lab/before").await?);
    Ok(())
}

async fn a_release_keeps_what_was_there_under_the_nodes_own_names() -> Result<()> {
    let site = Site::new("names").await?;
    let host = site.host(&[SKIP]).await?;
    let earlier = "mkdir -p /srv/etcd/member /var/lib/kubelet/volumeplugins/nas
        echo precious | tee /srv/etcd/member/db /var/lib/kubelet/{config.yaml,volumeplugins/nas/driver}";
    let list = "grep -r '' /srv/etcd /var/lib/kubelet | sort";
    run(&host, earlier).await?;
    let before = run(&host, list).await?;
    let files = json!([{"path": "/run/kubeadm/kubeadm.yaml", "content": "etcd: {local: {dataDir: /srv/etcd}}"}]);
    let as_a_node =
        "mkdir -p /etc/kubernetes/manifests; echo '- --data-dir=/srv/etcd' >/etc/kubernetes/manifests/etcd.yaml
        echo ours | tee /var/lib/kubelet/config.yaml /var/lib/kubelet/volumeplugins/new";
    let data = format!("#cloud-config\nwrite_files: {files}\nruncmd: {}\n", json!([as_a_node, JOIN]));
    site.machine("m", json!({}), &data).await?;
    site.until_running("m").await?;
    site.release("m", &host).await?;
    assert_eq!(run(&host, list).await?, before);
    Ok(())
}

async fn a_failed_join_of_the_real_kubeadm_keeps_the_operators_etcd() -> Result<()> {
    let (site, host) = (Site::new("etcd").await?, RealHost::boot(&unique("etcd"), KUBERNETES).await?);
    run(&host, OPERATORS_DATA).await?;
    let before = run(&host, LIST_DATA).await?;
    host.enroll(&site.token, &site.namespace, &[SKIP]).await?;
    site.machine("m", json!({}), &cloud_config(&["kubeadm join --config /missing"])).await?;
    let was_reset = |it: &serde_json::Value| it["status"]["agent"]["carries"]["resets"].as_u64() > Some(0);
    site.until("ByoHost", host.name(), "was reset", was_reset).await?;
    site.delete("Machine", "m").await?;
    site.until_gone("Machine", "m").await?;
    site.until_phase(host.name(), "Available").await?;
    assert_eq!(run(&host, LIST_DATA).await?, before);
    Ok(())
}

async fn a_local_users_link_is_not_followed() -> Result<()> {
    let site = Site::new("link").await?;
    let host = site.host(&[SKIP]).await?;
    run(&host, "echo precious >/etc/roots-own; ln -s /etc/roots-own /tmp/setup.sh; chown -h 65534 /tmp/setup.sh")
        .await?;
    let file = json!({"path": "/tmp/setup.sh", "content": "true"});
    site.machine("m", json!({}), &format!("#cloud-config\nwrite_files: [{file}]\nruncmd: {}\n", json!([JOIN]))).await?;
    let cause = "user 65534 controls the symbolic link /tmp/setup.sh";
    site.until_reason("ByoMachine", "m", "CloudInitExecutionFailed", cause).await?;
    run(&host, "rm /tmp/setup.sh").await?;
    site.until_running("m").await?;
    assert_eq!(host.read("/etc/roots-own").await?, "precious\n");
    Ok(())
}

async fn a_file_that_cannot_be_put_back_is_kept_and_named() -> Result<()> {
    let site = Site::new("unrestored").await?;
    let host = site.host(&[SKIP]).await?;
    host.write("/srv/app/settings", "precious").await?;
    let file = json!({"path": "/srv/app/settings", "content": "ours"});
    site.machine("m", json!({}), &format!("#cloud-config\nwrite_files: [{file}]\nruncmd: {}\n", json!([JOIN]))).await?;
    site.until_running("m").await?;
    run(&host, "mount -t tmpfs other /srv/app; echo other >/srv/app/settings").await?;
    site.release("m", &host).await?;
    let is_named = |it: &serde_json::Value| it["status"]["conditions"].to_string().contains("/var/lib/byoh/unrestored");
    site.until("ByoHost", &host.name, "names the copy", is_named).await?;
    assert_eq!(
        run(&host, "cat /srv/app/settings /var/lib/byoh/unrestored/srv/app/settings.*").await?,
        "other\nprecious"
    );
    Ok(())
}

async fn a_full_disk_during_a_release_is_named() -> Result<()> {
    let (site, host) =
        provision("mkdir -p /var/lib/byoh; mount -t tmpfs -o size=1m state /var/lib/byoh", None, &[]).await?;
    run(&host, "! cat /dev/zero >/var/lib/byoh/filler").await?;
    site.delete("Machine", "m").await?;
    site.until_reason("ByoHost", &host.name, "JournalUnusable", "No space left").await?;
    run(&host, "rm /var/lib/byoh/filler").await?;
    site.until_phase(&host.name, "Available").await.map(drop)
}
