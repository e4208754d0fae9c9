//! What a real Prometheus sees of a manager and an agent.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use byoh_lab::{Controller, Credentials, Hook, Management, Options, eventually, http_get};
use serde_json::json;

use super::logs::check_json;
use super::prometheus::Prometheus;
use super::shipped::{DASHBOARD, MANUAL, RULES, dashboard_queries, words_in};
use crate::support::{JOIN, SKIP, Site, cloud_config, text};

tests![
    the_agent_leaves_its_port_to_the_hosts_own_services_until_the_boot_has_ended,
    metrics_and_json_logs_follow_a_host_through_a_claim_and_a_release
];

const LOUD_JSON: [&str; 2] = ["--logging-format=json", "--v=4"];
const CLAIMS: &str = "byoh_machine_claim_duration_seconds_count";
const PROVISIONS: &str = "byoh_machine_provision_duration_seconds_count";
const PASSWORD: &str = "correct-horse-battery";

/// Waits until a replica says that it does not lead, and checks that it says nothing of the fleet.
pub async fn until_standing_by(manager: &Controller) -> Result<()> {
    eventually("the replica stands by", async || {
        let metrics = http_get(manager.address(8080), "/metrics").await?;
        ensure!(metrics.contains("\nbyoh_leader 0\n") && !metrics.contains("\nbyoh_hosts"), "{metrics}");
        Ok(())
    })
    .await
}

async fn until_the_only_host_is(prometheus: &Prometheus, labels: &str) -> Result<()> {
    prometheus.expect(&[(&format!("sum(byoh_hosts{{{labels}}}) == sum(byoh_hosts)"), 1)]).await
}

async fn until_pending(prometheus: &Prometheus, alert: &str) -> Result<()> {
    prometheus.expect(&[(&format!("ALERTS{{alertname='{alert}'}}"), 1)]).await
}

async fn metrics_and_json_logs_follow_a_host_through_a_claim_and_a_release() -> Result<()> {
    let manager_args = LOUD_JSON.into_iter().chain(["--host-offline-after=4s"]).map(String::from).collect();
    let management = Management::start(Options { manager_args, ..Options::default() }).await?;
    let (site, manager) = (Site::on(&management, "metrics").await?, management.manager());
    let host = site.boot("host").await?;
    let prometheus =
        Prometheus::start(&[("manager", manager.address(8080)), ("agent", (host.address(), 8080).into())])?;

    site.machine("m", json!({}), &cloud_config(&[&format!("echo password={PASSWORD}"), JOIN])).await?;
    let waiting = "byoh_machines_waiting{reason='BYOHostsUnavailable'}";
    prometheus.expect(&[("byoh_leader", 1), (waiting, 1), ("byoh_machines", 1), ("sum(byoh_hosts)", 0)]).await?;
    prometheus.until("byoh_machines_longest_wait_seconds{reason='BYOHostsUnavailable'}", |it| it[0] >= 1.0).await?;
    until_pending(&prometheus, "ByohMachinesWaitForHosts").await?;

    host.set_hook(Hook::Before, "join", "exit 1")?;
    let host = site.enroll(host, &[SKIP, LOUD_JSON[0], LOUD_JSON[1], "--certExpiryDuration=7200"]).await?;
    until_the_only_host_is(&prometheus, "phase='Failed'").await?;
    until_pending(&prometheus, "ByohHostsNeedAttention").await?;
    let failing = [
        ("byoh_agent_problem{reason='CloudInitExecutionFailed'}", 1),
        ("byoh_machines_waiting{reason='CloudInitExecutionFailed'}", 1),
        ("byoh_agent_steps_total{step='bootstrap', result='error'} > bool 0", 1),
    ];
    prometheus.expect(&failing).await?;
    prometheus.expect(&[(waiting, 0), (CLAIMS, 1), (PROVISIONS, 0)]).await?;

    host.remove_hook(Hook::Before, "join")?;
    site.until_running("m").await?;
    until_the_only_host_is(&prometheus, "phase='Provisioned', offline='false', cordoned='false'").await?;
    assert!(site.delete("ByoHost", &host.name).await.is_err());
    let running = [
        ("sum(byoh_machines_waiting)", 0),
        (PROVISIONS, 1),
        (CLAIMS, 1),
        ("byoh_machine_claim_duration_seconds_sum >= bool 1", 1),
        ("byoh_machine_provision_duration_seconds_sum > bool byoh_machine_claim_duration_seconds_sum + 1", 1),
        ("byoh_webhook_requests_total{webhook='byohost', result='denied'}", 1),
        ("sum(byoh_webhook_requests_total) - sum(byoh_webhook_duration_seconds_count)", 0),
        ("byoh_agent_connected", 1),
        ("byoh_agent_stage{stage='Provisioned'}", 1),
        ("absent(byoh_agent_problem)", 1),
        ("byoh_agent_steps_total{step='bootstrap', result='success'}", 1),
        ("ceil((byoh_agent_certificate_expiry_timestamp_seconds - time()) / 3600)", 2),
        ("byoh_agent_certificate_renewal_timestamp_seconds < bool byoh_agent_certificate_expiry_timestamp_seconds", 1),
    ];
    prometheus.expect(&running).await?;

    // A manager that starts finds the fleet as it is, and takes nothing in it for news.
    manager.stop().await?;
    manager.start(&[]).await?;
    prometheus.expect(&[(CLAIMS, 0), ("byoh_machines", 1)]).await?;
    until_the_only_host_is(&prometheus, "phase='Provisioned'").await?;
    site.release("m", &host).await?;
    let released = [
        ("byoh_machine_release_duration_seconds_count{result='clean'}", 1),
        ("sum(byoh_machine_release_duration_seconds_count)", 1),
        (CLAIMS, 0),
        (PROVISIONS, 0),
        ("byoh_machines", 0),
        ("byoh_agent_stage{stage='Unclaimed'}", 1),
        ("byoh_agent_steps_total{step='undo', result='success'}", 1),
    ];
    prometheus.expect(&released).await?;
    until_the_only_host_is(&prometheus, "phase='Available'").await?;
    let expiring = rcgen::CertificateParams::default().self_signed(&rcgen::KeyPair::generate()?)?;
    host.write("/etc/kubernetes/pki/apiserver.crt", &expiring.pem()).await?;
    host.write("/run/reboot-required", "").await?;
    let upkeep = [
        ("year(byoh_node_certificate_expiry_timestamp_seconds)", 4096),
        ("byoh_hosts_reboot_required", 1),
        ("byoh_hosts_etcd_snapshot_failing + ignoring (phase) byoh_maintenances{phase='Failed'}", 0),
    ];
    prometheus.expect(&upkeep).await?;
    check_the_shipped_files(&prometheus).await?;

    let agent_log = host.agent().stop().await?.log;
    until_the_only_host_is(&prometheus, "phase='Available', offline='true'").await?;
    until_pending(&prometheus, "ByohHostsOffline").await?;
    site.delete("ByoHost", &host.name).await?;
    host.start_again().await?;
    let revoked = "byoh_agent_heartbeats_total{result='refused'} > bool 0";
    prometheus.expect(&[("sum(byoh_hosts)", 0), (revoked, 1), ("byoh_agent_connected", 0)]).await?;
    until_pending(&prometheus, "ByohAgentDisconnected").await?;

    let mut params = rcgen::CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let key = rcgen::KeyPair::generate()?;
    Credentials { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() }.write(manager.cert_dir())?;
    prometheus.expect(&[("byoh_webhook_certificate_expiry_timestamp_seconds", 978_307_200)]).await?;
    until_pending(&prometheus, "ByohWebhookCertificateExpiring").await?;

    let (token, credentials): (serde_json::Value, serde_json::Value) =
        (serde_saphyr::from_str(&site.token)?, serde_saphyr::from_str(&host.read("/root/.byoh/config").await?)?);
    let token = text(&token["users"][0]["user"]["token"]).rsplit('.').next().unwrap_or_default();
    let secrets = [PASSWORD, token, text(&credentials["users"][0]["user"]["client-key-data"]), "PRIVATE KEY"];
    check_json(&manager.log(), &format!("Claimed ByoHost {}", host.name), &secrets)?;
    check_json(&agent_log, "password=[redacted]", &secrets)
}

/// Each metric that is named was served, each that was served is in the manual, and each query has a result.
async fn check_the_shipped_files(prometheus: &Prometheus) -> Result<()> {
    let served: BTreeSet<String> = serde_json::from_value(prometheus.ask("label/__name__/values").await?)?;
    let served = BTreeSet::from_iter(served.into_iter().filter(|name| name.starts_with("byoh_")));
    let named = |file| words_in(file, r"\bbyoh_\w+");
    for file in [RULES, DASHBOARD] {
        ensure!(named(file)?.is_subset(&served), "{file} names {:?}", named(file)?.difference(&served));
    }
    let family = |name: &String| {
        ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name).to_owned()
    };
    assert_eq!(BTreeSet::from_iter(named(MANUAL)?.iter().map(family)), served.iter().map(family).collect());

    for query in dashboard_queries()? {
        prometheus.until(&query, |_| true).await?;
    }
    let rules = prometheus.ask("rules").await?;
    let rules = rules["groups"].as_array().into_iter().flatten().filter_map(|group| group["rules"].as_array());
    assert_eq!(BTreeSet::from_iter(rules.flatten().map(|rule| text(&rule["health"]))), ["ok"].into());
    Ok(())
}

async fn the_agent_leaves_its_port_to_the_hosts_own_services_until_the_boot_has_ended() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "booting").await?;
    let host = site.boot("booting").await?;
    host.write("/lab/booting", "").await?;
    let host = site.enroll(host, &[SKIP]).await?;
    let scrape = async || http_get((host.address(), 8080).into(), "/metrics").await;
    site.until_phase(&host.name, "Available").await?;
    ensure!(scrape().await.is_err(), "the agent has taken the port during the boot");

    host.run("rm /lab/booting").ok().await?;
    ensure!(eventually("the agent serves its metrics", scrape).await?.contains("byoh_agent_connected"));
    Ok(())
}
