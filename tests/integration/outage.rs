//! The management cluster's own troubles, for which no host may be blamed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use byoh_lab::{Hook, Management, Options, Write, api, client, eventually};
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::ctl::ends;
use crate::proxy::Proxy;
use crate::support::{JOIN, SKIP, Site, cloud_config, condition, gate};

tests![
    e2e_an_agent_waits_for_a_busy_api_server,
    e2e_an_outage_and_an_undecodable_host_harm_no_other,
    e2e_connections_that_die_in_silence_blame_no_host,
];

async fn e2e_an_agent_waits_for_a_busy_api_server() -> Result<()> {
    let manager_args = vec!["--host-offline-after=15s".into()];
    let kube_apiserver_args = vec!["--request-timeout=10m".into()];
    let management = Management::start(Options { manager_args, kube_apiserver_args, ..Options::default() }).await?;
    let site = Site::on(&management, "busy").await?;
    let host = site.node("m").await?;
    host.agent().stop().await?;

    let lists = while_agents_have_no_seat(&management, async {
        host.start_again().await?;
        let lists = eventually("three lists of the agent are rejected", async || {
            let mut lists = management.requests_of_agents()?;
            lists.retain(|request| request.verb == "list" && request.code == 429);
            ensure!(lists.len() >= 3, "{}", host.agent().log());
            Ok(lists)
        })
        .await?;
        client(&management.kubeconfig_for("user", None)?).await?.apiserver_version().await?;
        Ok(lists)
    })
    .await?;
    let obeys_retry_after = |pair: &[Write]| pair[1].received.duration_since(pair[0].received).as_secs() >= 1;
    ensure!(lists.windows(2).all(obeys_retry_after), "{lists:#?}");

    site.two_heartbeats(&host.name).await?;
    site.until_running("m").await?;
    assert_eq!((host.ran("join"), host.ran("reset")), (1, 0));
    ensure_no_agent_suspected_a_move(&management).context("after a 429")
}

/// An agent that suspects a move looks for its handover with a SelfSubjectRulesReview.
fn ensure_no_agent_suspected_a_move(management: &Management) -> Result<()> {
    let review = management.writes()?.into_iter().find(|write| write.resource == "selfsubjectrulesreviews");
    ensure!(review.is_none(), "an agent suspected a move: {review:?}");
    Ok(())
}

/// A priority level with no shares still serves one request at a time. A request whose body never ends takes that seat.
async fn while_agents_have_no_seat<T>(management: &Management, test: impl Future<Output = Result<T>>) -> Result<T> {
    let no_queue = json!({"type": "Reject", "queuing": null});
    let limited = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": no_queue});
    let patch = json!({"spec": {"limited": limited}}).to_string();
    management.kubectl(&["patch", "prioritylevelconfiguration/byoh-agents", "--type=merge", "-p", &patch]).ok().await?;
    let until_metric = async |line: &str| {
        eventually(line, async || {
            let metrics = management.kubectl(&["get", "--raw=/metrics"]).ok().await?;
            ensure!(metrics.contains(&format!("apiserver_flowcontrol_current_{line}\n")));
            Ok(())
        })
        .await
    };
    until_metric(r#"limit_seats{priority_level="byoh-agents"} 0"#).await?;

    let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
    let script =
        format!("mkfifo $BODY; exec kubectl create --as=slow --as-group=byoh:agents --raw={path} -f - <>$BODY");
    let endless_request = management.shell(&script)?.env("BODY", byoh_lab::scratch("endless")?.join("body"));
    let test = async {
        until_metric(r#"executing_requests{flow_schema="byoh-agents",priority_level="byoh-agents"} 1"#).await?;
        test.await
    };
    tokio::select! {
        output = endless_request.into_future() => bail!("the endless request has ended: {output:?}"),
        result = test => result,
    }
}

async fn e2e_connections_that_die_in_silence_blame_no_host() -> Result<()> {
    // With an election, the manager would find out through its own Lease.
    let manager_args = vec!["--host-offline-after=15s".into(), "--leader-elect=false".into()];
    let management = Management::start(Options { manager_args, ..Options::default() }).await?;
    let proxy = Proxy::start(management.address()).await?;
    management
        .manager()
        .start(&[&format!("--kubeconfig={}", proxy.kubeconfig_for(management.manager())?.display())])
        .await?;
    let site = Site::on(&management, "silent").await?;
    let host = site.host(&[SKIP]).await?;
    let online = async || anyhow::Ok(condition(&site.get("ByoHost", &host.name).await?, "Online").clone());
    let (before, start) = (online().await?, Instant::now());

    proxy.silence_all_connections();
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    site.until("ByoMachine", "m", "is noticed", |it| it["status"].is_object()).await?;
    eprintln!("the manager was blind for {:.0?}", start.elapsed());
    site.until_running("m").await?;
    assert_eq!(online().await?["lastTransitionTime"], before["lastTransitionTime"]);
    Ok(())
}

async fn e2e_an_outage_and_an_undecodable_host_harm_no_other() -> Result<()> {
    let manager_args = vec!["--host-offline-after=20s".into(), "--release-timeout=25s".into()];
    let management = Management::start(Options { manager_args, ..Options::default() }).await?;
    let site = Site::on(&management, "outage").await?;
    let (leaving, staying) = (site.node("leaving").await?, site.node("staying").await?);
    let online_since =
        async || Ok::<_, anyhow::Error>(condition(&site.get("ByoHost", &staying.name).await?, "Online").clone());
    let before = online_since().await?;
    leaving.set_hook(Hook::Before, "reset", &gate("reset"))?;
    site.delete("Machine", "leaving").await?;
    leaving.wait_for_file("/lab/reset.reached").await?;

    // Longer than both limits.
    management.restart_api_server(tokio::time::sleep(Duration::from_secs(40))).await?;
    site.two_heartbeats(&staying.name).await?;
    ensure!(site.get("ByoHost", &leaving.name).await?["status"]["phase"] == "Releasing");
    leaving.write("/lab/reset.go", "").await?;
    site.until_phase(&leaving.name, "Available").await?;
    ensure!(online_since().await? == before && !management.manager().log().contains("ByoHostQuarantined"));
    ensure_no_agent_suspected_a_move(&management).context("after the starting API server's 403")?;

    // As a later release's schema might allow.
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/unschedulable/type";
    let retype = json!([{"op": "replace", "path": path, "value": "string"}]).to_string();
    let name = "byohosts.infrastructure.cluster.x-k8s.io";
    management.kubectl(&["patch", "crd", name, "--type=json", "--patch", &retype]).ok().await?;
    let webhooks = api(&management.client(), "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", None);
    let skipping =
        |selector| Patch::Strategic(json!({"webhooks": [{"name": "vbyohost.kb.io", "objectSelector": selector}]}));
    let unlabelled = json!({"matchExpressions": [{"key": "odd", "operator": "DoesNotExist"}]});
    let configuration = "byoh-validating-webhook-configuration";
    webhooks.patch(configuration, &PatchParams::default(), &skipping(unlabelled)).await?;
    let odd = json!({"metadata": {"labels": {"odd": ""}}, "spec": {"unschedulable": "until Monday"}});
    eventually("the odd host is stored", async || site.apply("ByoHost", "a-first", odd.clone()).await).await?;
    webhooks.patch(configuration, &PatchParams::default(), &skipping(json!(null))).await?;

    management.manager().start(&[]).await?;
    site.host(&[SKIP]).await?;
    site.release("staying", &staying).await?;
    let list =
        ends(management.byohctl(&["host", "list", "-n", &site.namespace]).await?, 0, "cannot read host a-first")?;
    ensure!(list.matches("Available").count() == 3, "{list}");
    site.delete("ByoHost", "a-first").await
}
