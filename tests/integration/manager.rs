//! The manager as a process: replicas, scopes, probes and restarts.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use byoh_lab::{Controller, Signal, eventually, http_get};
use futures::future::try_join_all;
use kube::api::ListParams;
use serde_json::json;

use crate::support::{CLUSTER, JOIN, SKIP, Site, cloud_config, text};

tests![
    two_managers_that_both_lead_give_each_host_one_machine,
    a_standby_takes_over_when_the_leader_stops,
    its_scope_can_be_one_namespace_or_one_label,
    it_works_beside_a_core_that_serves_only_v1beta1,
];

async fn two_managers_that_both_lead_give_each_host_one_machine() -> Result<()> {
    crate::exclusively(async |management| {
        management.manager().restart_with_empty_log(&["--leader-elect=false"]).await?;
        let rival = management.add_manager(&["--leader-elect=false"]).await?;
        let site = Site::on(management, "rivals").await?;
        let hosts = try_join_all((0..4).map(|_| site.host(&[SKIP]))).await?;
        let (names, data) = (["m1", "m2", "m3", "m4", "m5", "m6"], cloud_config(&[JOIN]));
        try_join_all(names.map(|name| site.machine(name, json!({}), &data))).await?;
        management.manager().kill().await?;
        management.manager().start(&["--leader-elect=false"]).await?;

        let mut holders = BTreeSet::new();
        for host in &hosts {
            let claimed = site.until_phase(&host.name, "Provisioned").await?;
            let holder = text(&claimed["spec"]["claim"]["byoMachine"]).to_owned();
            assert_eq!(site.until_running(&holder).await?["spec"]["pick"]["host"], host.name);
            assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));
            assert!(holders.insert(holder), "a machine has two hosts");
        }
        for name in names.iter().filter(|name| !holders.contains(**name)) {
            site.until_reason("ByoMachine", name, "BYOHostsUnavailable", "0 of 4 hosts fit: 4 claimed").await?;
        }
        site.delete("Cluster", CLUSTER).await?;
        try_join_all(hosts.iter().map(|host| site.until_phase(&host.name, "Available"))).await?;
        rival.remove().await.map(drop)
    })
    .await
}

async fn until_logged(manager: &Controller, text: &str, times: usize) -> Result<()> {
    eventually(&format!("the manager has logged {text:?} {times} times"), async || {
        ensure!(manager.log().matches(text).count() >= times, "{}", manager.log());
        Ok(())
    })
    .await
}

async fn a_standby_takes_over_when_the_leader_stops() -> Result<()> {
    crate::exclusively(async |management| {
        let site = Site::on(management, "standby").await?;
        let (leader, standby) = (management.manager(), management.add_manager(&[]).await?);
        let host = site.node("m").await?;
        for path in ["/healthz", "/readyz"] {
            assert!(http_get(standby.health_address(), path).await?.ends_with("ok"));
        }
        let passes = r#"byoh_reconciles_total{kind="ByoMachine""#;
        assert!(http_get(leader.address(8080), "/metrics").await?.contains(passes));
        assert!(!http_get(standby.address(8080), "/metrics").await?.contains(passes));

        assert_eq!(leader.stop().await?.code(), Some(0));
        until_logged(&standby, "elected leader", 1).await?;
        // The lab's Service leads to the first replica, which now serves the webhooks as the standby.
        leader.start(&[]).await?;
        site.release("m", &host).await?;
        assert!(!http_get(leader.address(8080), "/metrics").await?.contains(passes));

        // A leader that was frozen finds its Lease taken and stands by, to lead again when it is needed.
        standby.signal(Signal::SIGSTOP)?;
        until_logged(leader, "elected leader", 2).await?;
        standby.signal(Signal::SIGCONT)?;
        until_logged(&standby, "lost the leader election Lease", 1).await?;
        crate::monitoring::until_standing_by(&standby).await?;
        site.machine("again", json!({}), &cloud_config(&[JOIN])).await?;
        site.until_running("again").await?;
        assert_eq!(standby.log().matches("Claimed ByoHost").count(), 0);
        leader.stop().await?;
        until_logged(&standby, "reconciling", 2).await?;
        standby.remove().await.map(drop)
    })
    .await
}

async fn its_scope_can_be_one_namespace_or_one_label() -> Result<()> {
    crate::exclusively(async |management| {
        let (inside, outside) = (Site::on(management, "inside").await?, Site::on(management, "outside").await?);
        management.manager().stop().await?;
        management.manager().start(&[&format!("--namespace={}", inside.namespace)]).await?;
        outside.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
        let _stranger = outside.enroll(outside.boot("host").await?, &[SKIP]).await?;
        let _unlabelled = inside.node("m").await?;
        assert!(outside.get("ByoMachine", "m").await?["status"].is_null());
        assert!(outside.api("ByoHost").list(&ListParams::default()).await?.items.is_empty());

        management.manager().stop().await?;
        management.manager().start(&["--watch-filter=blue"]).await?;
        let token =
            management.byohctl(&["token", "create", "-n", &outside.namespace, "--watch-filter=blue"]).ok().await?;
        let outside = Site { token, ..outside };
        let blue = outside.host(&[SKIP]).await?;
        assert!(outside.get("ByoMachine", "m").await?["status"].is_null());
        assert_eq!(
            outside.api("ByoHost").list(&ListParams::default()).await?.items.len(),
            1,
            "the other token is not ours"
        );
        outside
            .patch("ByoMachine", "m", json!({"metadata": {"labels": {"cluster.x-k8s.io/watch-filter": "blue"}}}))
            .await?;
        assert_eq!(outside.until_running("m").await?["spec"]["pick"]["host"], blue.name);
        Ok(())
    })
    .await
}

async fn it_works_beside_a_core_that_serves_only_v1beta1() -> Result<()> {
    let management = crate::shared_with_old_core().await?;
    let site = Site::on(management, "old-core").await?;
    let host = site.node("m").await?;
    assert!(management.manager().log().contains("v1beta1"));
    assert_eq!(site.get("Machine", "m").await?["status"]["infrastructureReady"], true);
    site.delete("Cluster", CLUSTER).await?;
    site.until_gone("Cluster", CLUSTER).await?;
    site.until_phase(&host.name, "Available").await.map(drop)
}
