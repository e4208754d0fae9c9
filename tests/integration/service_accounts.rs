//! `--host-credentials service-account`, on an API server with no bootstrap tokens and no signer.
//!
//! The tests in `isolation` run there too.

use anyhow::{Context, Result, ensure};
use byoh_lab::{BOOTSTRAP_KUBECONFIG, Management, Options, api, client, eventually};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use serde_json::{Value, from_value, json};

use crate::{
    ctl::doctor::findings,
    support::{Member, SKIP, Site, condition, text},
};

tests![
    a_host_that_was_off_for_a_month_returns_and_rotates_its_token,
    nobody_else_can_read_a_hosts_token,
    another_key_takes_an_approval_and_a_deletion_ends_the_token,
    an_enrollment_token_ends_on_time,
    e2e_a_restore_or_a_stopped_manager_locks_nobody_out_and_lets_nobody_in,
];

const CREDENTIALS: &str = "/root/.byoh/config";
const HOSTS: &str = "byoh-system-hosts";
const RECORD: &str = "/users/0/user/extensions/0/extension";

async fn site(prefix: &str) -> Result<Site<'static>> {
    Site::empty(crate::managed().await?, prefix).await
}

/// The kubeconfig must not work any longer. The server remembers a good token for 10 s.
async fn until_dead(kubeconfig: &str) -> Result<()> {
    let holder = client(kubeconfig).await?;
    eventually("the token is refused", async || {
        let answer = holder.list_api_groups().await.map(drop);
        ensure!(matches!(&answer, Err(kube::Error::Api(status)) if status.code == 401), "{answer:?}");
        Ok(())
    })
    .await
}

/// Restarts the agent as if it had been off for 40 days, and waits for its new token. Returns the old kubeconfig.
async fn rotate(site: &Site<'_>, host: &Member) -> Result<String> {
    host.agent().stop().await?;
    let mut old: Value = serde_saphyr::from_str(&host.read(CREDENTIALS).await?)?;
    let record = old.pointer_mut(RECORD).context("it has no record of its token")?;
    record["issuedAt"] = json!(Timestamp::now() - SignedDuration::from_hours(40 * 24));
    let secret = record["secret"].clone();
    host.write(CREDENTIALS, &old.to_string()).await?;
    host.start_again().await?;
    site.until("ByoHost", &host.name, "has another token", |it| it["status"]["agent"]["tokenSecret"] != secret).await?;
    Ok(old.to_string())
}

async fn a_host_that_was_off_for_a_month_returns_and_rotates_its_token() -> Result<()> {
    let site = Site::on(crate::managed().await?, "rotation").await?;
    let host = site.node("m").await?;
    site.management.kubectl(&["delete", "bootstrapkubeconfigs", "--all", "-n", &site.namespace]).ok().await?;
    let old = rotate(&site, &host).await?;

    // No clock is set here. What would end a token in a month is an expiry, or its place in the account's `secrets`.
    let stored: Value = serde_saphyr::from_str(&host.read(CREDENTIALS).await?)?;
    let claims = text(&stored["users"][0]["user"]["token"]).split('.').nth(1).unwrap_or_default();
    let claims: Value =
        serde_json::from_slice(&base64::Engine::decode(&base64::prelude::BASE64_URL_SAFE_NO_PAD, claims)?)?;
    let account = text(&claims["kubernetes.io/serviceaccount/service-account.name"]);
    let account = api(&site.management.client(), "v1", "ServiceAccount", Some(HOSTS)).get(account).await?;
    ensure!(claims["exp"].is_null() && account.data["secrets"].is_null(), "{claims} {account:?}");

    until_dead(&old).await?;
    let status = host.run("byoh-hostagent status").ok().await?;
    ensure!(status.contains(&format!("Token:       {}-", account.name_any())), "{status}");
    site.release("m", &host).await
}

async fn nobody_else_can_read_a_hosts_token() -> Result<()> {
    let site = site("tokens").await?;
    let (host, neighbour) = futures::try_join!(site.host(&[SKIP]), site.host(&[SKIP]))?;
    let stored: Value = serde_saphyr::from_str(&host.read(CREDENTIALS).await?)?;
    let token = text(&stored["users"][0]["user"]["token"]);
    let secret = text(&stored.pointer(RECORD).context("it has no record of its token")?["secret"]);
    let account = secret.rsplit_once('-').unwrap_or_default().0;

    for (kubeconfig, decision) in [(site.token.clone(), "Approved"), (neighbour.read(CREDENTIALS).await?, "Denied")] {
        let other = client(&kubeconfig).await?;
        let secrets = api(&other, "v1", "Secret", Some(HOSTS));
        let minted = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
        let path = format!("/api/v1/namespaces/{HOSTS}/serviceaccounts/{account}/token");
        let answers = [
            secrets.get(secret).await.map(drop),
            secrets.list(&ListParams::default()).await.map(drop),
            other.request_text(http::Request::post(path).body(minted.to_string().into())?).await.map(drop),
        ];
        ensure!(
            answers.iter().all(|it| matches!(it, Err(kube::Error::Api(status)) if status.code == 403)),
            "{answers:?}"
        );

        // It can read the host's request, and file a copy. The answer to either is for the host's one-time key.
        let requests = Api::<CertificateSigningRequest>::all(other);
        let all = requests.list(&ListParams::default()).await?.items;
        let original =
            all.iter().find(|it| it.name_any().contains(&format!("-{}-", host.name))).context("no request")?;
        let copy = from_value(json!({"metadata": {"generateName": "copy-"}, "spec": original.spec}))?;
        let copy = requests.create(&PostParams::default(), &copy).await?.name_any();
        let copy = eventually(&format!("the copy is {decision}"), async || {
            let copy = json!(requests.get(&copy).await?);
            ensure!(condition(&copy, decision).is_object(), "{copy}");
            Ok(copy)
        })
        .await?;
        let (signature, visible) = (token.rsplit('.').next().unwrap_or_default(), json!([all, copy]).to_string());
        ensure!(
            condition(&json!(original), "ByohToken").is_object()
                && !visible.contains(signature)
                && !visible.contains("eyJhbGci")
        );
    }
    let reported = site.get("ByoHost", &host.name).await?;
    ensure!(!reported.to_string().contains(token) && !host.agent().log().contains(token));
    ensure!(!site.management.manager().log().contains(token));
    api(&site.management.client(), "v1", "Secret", Some(HOSTS))
        .get(secret)
        .await
        .context("the token in use is gone")?;
    Ok(())
}

async fn another_key_takes_an_approval_and_a_deletion_ends_the_token() -> Result<()> {
    let site = site("revocation").await?;
    let host = site.host(&[SKIP]).await?;
    let first = host.read(CREDENTIALS).await?;
    host.agent().stop().await?;
    host.run(&format!("rm {CREDENTIALS} /var/lib/byoh/host.key")).ok().await?;
    host.start_again().await?;
    host.wait_for_log("known by another key").await?;
    site.management.byohctl(&["host", "approve", &host.name, "--yes", "-n", &site.namespace]).ok().await?;
    host.wait_for_log("enrolled as").await?;
    until_dead(&first).await?;

    let manifest =
        site.management.kubectl(&["get", "byohost", &host.name, "-oyaml", "-n", &site.namespace]).ok().await?;
    site.management.kubectl(&["replace", "--force", "-f=-"]).stdin(manifest).ok().await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await?;

    site.delete("ByoHost", &host.name).await?;
    host.wait_for_log("ByoHost was deleted").await?;
    until_dead(&host.read(CREDENTIALS).await?).await?;
    host.write(BOOTSTRAP_KUBECONFIG, &site.management.bootstrap_kubeconfig(&site.namespace).await?).await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await.map(drop)
}

async fn an_enrollment_token_ends_on_time() -> Result<()> {
    let site = site("expiry").await?;
    let short = site.management.byohctl(&["token", "create", "--ttl=15s", "-n", &site.namespace]).ok().await?;
    let passed = findings(site.management, &["-n", &site.namespace, "--timeout=3m"], "ok").await?.join(", ");
    ensure!(passed.contains("ServiceAccount tokens, Token rights, Signer"), "{passed}");

    let elsewhere = site.management.namespace("elsewhere").await?;
    let log = site.boot("host").await?.enroll(&site.token, &elsewhere, &[]).await?.wait().await?.log;
    ensure!(log.contains(&format!("does not enroll hosts in namespace {elsewhere}")), "{log}");
    until_dead(&short).await?;
    let accounts =
        site.management.kubectl(&["get", "serviceaccounts", "-oname", "-n=byoh-system-enrollment"]).ok().await?;
    ensure!(
        accounts.matches(&format!("/{}.", site.namespace)).count() == 1 && !accounts.contains("doctor"),
        "{accounts}"
    );
    Ok(())
}

async fn e2e_a_restore_or_a_stopped_manager_locks_nobody_out_and_lets_nobody_in() -> Result<()> {
    let manager_args = vec!["--host-offline-after=15s".into()];
    let management = Management::start(Options { managed: true, manager_args, ..Options::default() }).await?;
    let site = Site::empty(&management, "restored").await?;
    let host = site.host(&[SKIP]).await?;
    management.kubectl(&["delete", "bootstrapkubeconfigs", "--all", "-n", &site.namespace]).ok().await?;
    management.back_up_etcd().await?;
    until_dead(&rotate(&site, &host).await?).await?;
    management.restore_etcd().await?;
    host.wait_for_log("knows only this host's previous token").await?;
    site.two_heartbeats(&host.name).await?;

    let short =
        management.byohctl(&["token", "create", "--name=short", "--ttl=10s", "-n", &site.namespace]).ok().await?;
    management.manager().stop().await?;
    let expiry: Timestamp = from_value(site.get("BootstrapKubeconfig", "short").await?["status"]["expiresAt"].take())?;
    eventually("its time is up", async || {
        ensure!(Timestamp::now() > expiry + SignedDuration::from_secs(2));
        Ok(())
    })
    .await?;
    let late = Site { token: short, management: &management, namespace: site.namespace.clone() };
    let late = late.enroll(site.boot("late").await?, &[SKIP]).await?;
    late.wait_for_log("waiting for the manager").await?;
    management.manager().start(&[]).await?;
    late.wait_for_log("expired or was revoked").await?;
    ensure!(site.api("ByoHost").get_opt(&late.name).await?.is_none());

    management.manager().stop().await?;
    management
        .kubectl(&["label", "namespace", HOSTS, "byoh.infrastructure.cluster.x-k8s.io/service-accounts-"])
        .ok()
        .await?;
    // It may serve its probes for a moment.
    let _ = management.manager().start(&[]).await;
    eventually("it refuses someone else's namespace", async || {
        let manager = management.manager();
        ensure!(!manager.is_running() && manager.log().contains("is not the manager's"));
        Ok(())
    })
    .await
}
