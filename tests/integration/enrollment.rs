//! Tokens, certificates, and what a host may do with its own.

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::{Agent, BOOTSTRAP_KUBECONFIG, Management, Options, api, client, eventually};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use serde_json::{Value, from_value, json};

use crate::support::{SKIP, Site, condition, text};

tests![
    it_needs_root_and_the_host_to_itself,
    a_new_host_has_its_role_before_its_certificate,
    an_expired_or_revoked_token_ends_it,
    a_wrong_authority_ends_it,
    a_token_serves_its_own_namespace_alone,
    a_request_that_is_never_signed_ends_it,
    a_token_buys_nothing_but_a_hosts_certificate,
    a_lost_status_does_not_make_another_token,
    a_deleted_host_is_shut_out_and_stays_deleted,
    a_host_from_git_is_pending_and_keeps_its_labels,
    the_certificate_is_renewed_without_a_token,
    manual_approval_takes_kubectl_too,
];

async fn fails_saying(agent: &Agent, parts: &[&str]) -> Result<()> {
    let exit = agent.wait().await?;
    let last_line = exit.log.lines().last().unwrap_or_default();
    ensure!(exit.status.code() == Some(1), "{}: {}", exit.status, exit.log);
    ensure!(parts.iter().all(|part| last_line.contains(part)), "{parts:?} is not in: {last_line}");
    Ok(())
}

async fn empty_site(prefix: &str) -> Result<Site<'static>> {
    Site::empty(crate::shared().await?, prefix).await
}

async fn it_needs_root_and_the_host_to_itself() -> Result<()> {
    let site = empty_site("start").await?;
    let host = site.boot("host").await?;
    fails_saying(&host.start_agent_as_nobody(&[]).await?, &["root", "sudo"]).await?;
    fails_saying(&host.start_agent(&[]).await?, &["not enrolled", "--bootstrap-kubeconfig"]).await?;

    let host = site.enroll(host, &[SKIP]).await?;
    site.until_phase(&host.name, "Available").await?;
    fails_saying(&host.start_agent(&["--state-dir=/var/lib/other"]).await?, &["another agent is already running"])
        .await?;
    assert_eq!(host.run("stat -c %a /root/.byoh/config /var/lib/byoh/host.key").ok().await?, "600\n600\n");
    assert_eq!(host.agent().stop().await?.status.code(), Some(0));
    Ok(())
}

async fn a_new_host_has_its_role_before_its_certificate() -> Result<()> {
    let site = empty_site("order").await?;
    let host = site.host(&[SKIP]).await?;
    let writes = site.management.writes()?;
    let stored = || writes.iter().filter(|it| it.code < 300);
    let (binding, request) = (format!("byoh-host-{}", host.name), format!("byoh-agent-{}-", host.name));
    let bound = stored().find(|it| it.resource == "rolebindings" && it.name == binding).context("no RoleBinding")?;
    let approved = stored().find(|it| it.subresource == "approval" && it.name.starts_with(&request));
    assert!(bound.answered < approved.context("no approval")?.received);
    Ok(())
}

async fn token_named(site: &Site<'_>, name: &str, ttl: &str) -> Result<String> {
    site.management.byohctl(&["token", "create", "-n", &site.namespace, "--name", name, "--ttl", ttl]).ok().await
}

async fn an_expired_or_revoked_token_ends_it() -> Result<()> {
    let site = empty_site("expired").await?;
    let (expiring, revoked) =
        (token_named(&site, "expiring", "15s").await?, token_named(&site, "revoked", "1h").await?);
    site.delete("BootstrapKubeconfig", "revoked").await?;
    site.until_gone("BootstrapKubeconfig", "revoked").await?;
    site.until_reason("BootstrapKubeconfig", "expiring", "TokenExpired", "byohctl token create").await?;

    let host = site.boot("host").await?;
    for token in [expiring, revoked] {
        let agent = host.enroll(&token, &site.namespace, &[]).await?;
        fails_saying(&agent, &["expired or was revoked", "byohctl token create"]).await?;
    }
    Ok(())
}

async fn a_wrong_authority_ends_it() -> Result<()> {
    let site = empty_site("authority").await?;
    let mut kubeconfig: Value = serde_saphyr::from_str(&site.token)?;
    let stranger = rcgen::generate_simple_self_signed(["stranger".to_owned()])?.cert.pem();
    kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] = json!(BASE64_STANDARD.encode(stranger));
    let host = site.boot("host").await?;
    fails_saying(&host.enroll(&kubeconfig.to_string(), &site.namespace, &[]).await?, &["certificate authority"]).await
}

async fn a_token_serves_its_own_namespace_alone() -> Result<()> {
    let (site, other) = (empty_site("own").await?, empty_site("other").await?);
    let host = site.boot("host").await?;
    let denied = host.enroll(&site.token, &other.namespace, &[]).await?;
    fails_saying(&denied, &["was denied", &format!("does not enroll hosts in namespace {}", other.namespace)]).await?;
    assert!(other.api("ByoHost").list(&ListParams::default()).await?.items.is_empty());

    let _agent = host.start_agent(&["--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG]).await?;
    site.until_phase(host.name(), "Available").await.map(drop)
}

async fn a_request_that_is_never_signed_ends_it() -> Result<()> {
    let kube_controller_manager_args =
        vec!["--controllers=garbagecollector,serviceaccount,clusterrole-aggregation".into()];
    let management = Management::start(Options { kube_controller_manager_args, ..Options::default() }).await?;
    let site = Site::empty(&management, "unsigned").await?;
    let host = site.enroll(site.boot("host").await?, &[]).await?;
    fails_saying(&host.agent(), &["approved but never signed", "--cluster-signing"]).await
}

async fn a_token_buys_nothing_but_a_hosts_certificate() -> Result<()> {
    let site = empty_site("requests").await?;
    let requests = Api::<CertificateSigningRequest>::all(client(&site.token).await?);
    let key = KeyPair::generate()?;
    let fingerprint = ring::digest::digest(&ring::digest::SHA256, &key.subject_public_key_info());
    let fingerprint: String = fingerprint.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let user = format!("byoh:agent:{}:asked:{fingerprint}", site.namespace);
    let other_key = format!("byoh:agent:{}:asked:{}", site.namespace, "0".repeat(64));
    let (signer, usual) = ("kubernetes.io/kube-apiserver-client", "client auth");

    let cases = [
        ("admin", "byoh:agents", vec![], signer, usual, "Denied", "subject"),
        ("byoh:host:asked", "byoh:hosts", vec![], signer, usual, "Denied", "v0.5.0"),
        (&user, "kubeadm:cluster-admins", vec![], signer, usual, "Denied", "subject"),
        (&other_key, "byoh:agents", vec![], signer, usual, "Denied", "fingerprint"),
        (&user, "byoh:agents", vec!["example.org".to_owned()], signer, usual, "Denied", "alternative name"),
        (&user, "byoh:agents", vec![], "kubernetes.io/kubelet-serving", usual, "Denied", "signer"),
        (&user, "byoh:agents", vec![], signer, "server auth", "Denied", "usages"),
        (&user, "byoh:agents", vec![], signer, usual, "Approved", "asked"),
    ];
    for (name, group, alternative_names, signer, usage, decision, reason) in cases {
        let mut params = CertificateParams::new(alternative_names)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, group);
        let pem = BASE64_STANDARD.encode(params.serialize_request(&key)?.pem()?);
        let request = json!({"metadata": {"generateName": "byoh-csr-"}, "spec": {"request": pem, "signerName": signer, "usages": [usage]}});
        let created =
            requests.create(&PostParams::default(), &from_value(request)?).await?.metadata.name.unwrap_or_default();
        eventually(&format!("the request is {decision} for its {reason}"), async || {
            let request = json!(requests.get(&created).await?);
            ensure!(text(&condition(&request, decision)["message"]).contains(reason), "{}", request["status"]);
            Ok(())
        })
        .await?;
        assert_eq!(site.api("ByoHost").get_opt("asked").await?.is_some(), decision == "Approved");
    }
    Ok(())
}

async fn a_lost_status_does_not_make_another_token() -> Result<()> {
    let site = empty_site("token-status").await?;
    token_named(&site, "t", "1h").await?;
    let before = site.get("BootstrapKubeconfig", "t").await?["status"].clone();
    site.api("BootstrapKubeconfig")
        .patch_status("t", &PatchParams::default(), &Patch::Merge(json!({"status": null})))
        .await?;
    let after = site.until("BootstrapKubeconfig", "t", "has a status", |token| token["status"].is_object()).await?;
    for field in ["bootstrapKubeconfigData", "expiresAt"] {
        assert!(before[field].is_string() && before[field] == after["status"][field], "{field} differs");
    }
    Ok(())
}

async fn a_deleted_host_is_shut_out_and_stays_deleted() -> Result<()> {
    let site = empty_site("deleted").await?;
    let (host, witness) = (site.host(&[SKIP]).await?, site.host(&[SKIP]).await?);
    site.delete("ByoHost", &host.name).await?;
    host.wait_for_log("was deleted").await?;
    host.agent().stop().await?;
    host.start_again().await?;
    host.wait_for_log("was deleted").await?;
    site.two_heartbeats(&witness.name).await?;
    site.until_gone("ByoHost", &host.name).await?;

    // A new bootstrap kubeconfig is enough, with no restart.
    host.write(BOOTSTRAP_KUBECONFIG, &site.management.bootstrap_kubeconfig(&site.namespace).await?).await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await.map(drop)
}

async fn a_host_from_git_is_pending_and_keeps_its_labels() -> Result<()> {
    let site = empty_site("git").await?;
    let host = site.boot("host").await?;
    site.apply("ByoHost", host.name(), json!({"metadata": {"labels": {"tier": "gold"}}})).await?;
    site.until_phase(host.name(), "Pending").await?;

    let host = site.enroll(host, &["--label", "tier=tin,site=north"]).await?;
    let enrolled = site.until_phase(&host.name, "Available").await?;
    assert_eq!(crate::support::given_labels(&enrolled), json!({"tier": "gold", "site": "north"}));
    assert_eq!(enrolled["status"]["agentVersion"], concat!("v", env!("CARGO_PKG_VERSION")));
    assert_eq!(enrolled["status"]["hostinfo"]["osname"], "linux");

    host.agent().kill().await?;
    site.until("ByoHost", &host.name, "is offline", |host| condition(host, "Online")["status"] == "False").await?;
    host.start_again().await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await.map(drop)
}

async fn the_certificate_is_renewed_without_a_token() -> Result<()> {
    let kube_controller_manager_args = vec!["--cluster-signing-duration=40s".into()];
    let manager_args = vec!["--host-offline-after=15s".into()];
    let management =
        Management::start(Options { kube_controller_manager_args, manager_args, ..Options::default() }).await?;
    let site = Site::empty(&management, "renewal").await?;
    let host = site.host(&[SKIP]).await?;
    let first = host.read("/root/.byoh/config").await?;
    management.kubectl(&["delete", "bootstrapkubeconfigs", "--all", "-n", &site.namespace]).ok().await?;

    host.wait_for_log("renewed this host's certificate").await?;
    assert_ne!(host.read("/root/.byoh/config").await?, first);
    site.two_heartbeats(&host.name).await
}

async fn manual_approval_takes_kubectl_too() -> Result<()> {
    crate::exclusively(async |management| {
        let flags = ["MANUAL_CSR_APPROVAL=enable"];
        management.manager().restart_with_empty_log(&flags).await?;
        let site = Site::empty(management, "manual").await?;
        let host = site.enroll(site.boot("host").await?, &[SKIP]).await?;
        host.wait_for_log("MANUAL_CSR_APPROVAL is enabled").await?;
        assert!(site.api("ByoHost").get_opt(&host.name).await?.is_none());

        let requests = api(&management.client(), "certificates.k8s.io/v1", "CertificateSigningRequest", None);
        let mut names = requests.list(&ListParams::default()).await?.into_iter().filter_map(|it| it.metadata.name);
        let request = names.find(|name| name.contains(&host.name)).context("the host has no request")?;
        management.kubectl(&["certificate", "approve", &request]).ok().await?;
        site.until_phase(&host.name, "Available").await?;

        // The approved request stays for an hour, and must not bring the host back when a manager starts.
        site.delete("ByoHost", &host.name).await?;
        management.manager().stop().await?;
        management.manager().start(&flags).await?;
        management.bootstrap_kubeconfig(&site.namespace).await?;
        assert!(site.api("ByoHost").get_opt(&host.name).await?.is_none());
        Ok(())
    })
    .await
}
