//! A host's certificate when it has expired, its authority has changed, or the clocks disagree.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::{BOOTSTRAP_KUBECONFIG, GATEWAY, client};
use kube::api::{Patch, PatchParams};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, date_time_ymd};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::support::{Member, SKIP, Site, condition, text};

tests![an_unaccepted_certificate_says_what_to_do_and_recovers, a_wrong_clock_is_named_or_does_not_matter];

const CREDENTIALS: &str = "/root/.byoh/config";
const CERTIFICATE: &str = "/users/0/user/client-certificate-data";

/// Restarts the agent with one part of its stored credentials changed.
async fn restart_with(host: &Member, pointer: &str, value: Value) -> Result<()> {
    if host.agent().is_running() {
        host.agent().stop().await?;
    }
    let mut credentials: Value = serde_saphyr::from_str(&host.read(CREDENTIALS).await?)?;
    *credentials.pointer_mut(pointer).context("the credentials lack it")? = value;
    host.write(CREDENTIALS, &credentials.to_string()).await?;
    host.start_again().await
}

/// An authority that the management cluster knows nothing of, and its certificate as a kubeconfig has it.
fn stranger() -> Result<(Issuer<'static, KeyPair>, Value)> {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate()?);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "the authority before");
    let certificate = BASE64_STANDARD.encode(params.self_signed(&key)?.pem());
    Ok((Issuer::new(params, key), certificate.into()))
}

async fn an_unaccepted_certificate_says_what_to_do_and_recovers() -> Result<()> {
    let site = Site::new("authority").await?;
    let host = site.node("m").await?;
    let key = KeyPair::from_pem(&host.read("/var/lib/byoh/host.key").await?)?;
    let identity = site.get("ByoHost", &host.name).await?["spec"]["identity"].clone();
    let user = format!("byoh:agent:{}:{}:{}", site.namespace, host.name, text(&identity["keyFingerprint"]));
    let (issuer, authority) = stranger()?;
    let certificate_until = |year| {
        let mut params = CertificateParams::default();
        (params.not_before, params.not_after) = (date_time_ymd(2020, 1, 1), date_time_ymd(year, 1, 1));
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, &user);
        let pem = params.signed_by(&key, &issuer)?.pem();
        anyhow::Ok(BASE64_STANDARD.encode(pem).into())
    };
    let recovers_with_a_new_token = async || {
        host.write(BOOTSTRAP_KUBECONFIG, &site.management.bootstrap_kubeconfig(&site.namespace).await?).await?;
        host.wait_for_log("enrolled as").await
    };

    restart_with(&host, CERTIFICATE, certificate_until(2200)?).await?;
    host.wait_for_log("the cluster's authority was rotated, give the agent a new bootstrap kubeconfig").await?;
    recovers_with_a_new_token().await?;

    restart_with(&host, "/clusters/0/cluster/certificate-authority-data", authority).await?;
    host.wait_for_log("If its authority was rotated, give the agent a new bootstrap kubeconfig").await?;
    recovers_with_a_new_token().await?;

    // Expired: while its token works it recovers alone, and after that it ends with the remedy.
    restart_with(&host, CERTIFICATE, certificate_until(2021)?).await?;
    host.wait_for_log("enrolled as").await?;
    site.management.kubectl(&["delete", "bootstrapkubeconfigs", "--all", "-n", &site.namespace]).ok().await?;
    restart_with(&host, CERTIFICATE, certificate_until(2021)?).await?;
    let ended = host.agent().wait().await?;
    ensure!(ended.log.contains("good until 2021-01-01") && ended.log.contains("byohctl token create"), "{}", ended.log);
    host.write(BOOTSTRAP_KUBECONFIG, &site.management.bootstrap_kubeconfig(&site.namespace).await?).await?;
    host.start_again().await?;
    site.two_heartbeats(&host.name).await?;
    ensure!(site.get("ByoHost", &host.name).await?["spec"]["identity"] == identity && host.ran("reset") == 0);
    Ok(())
}

async fn a_wrong_clock_is_named_or_does_not_matter() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "clock").await?;
    let host = site.host(&[SKIP]).await?;
    let leases = site.api_as(&client(&host.read(CREDENTIALS).await?).await?, "Lease");

    // To a host whose clock is far behind, the server's certificate is of the future.
    let ((issuer, authority), key) = (stranger()?, KeyPair::generate()?);
    let mut params = CertificateParams::new([GATEWAY.to_string()])?;
    params.not_before = date_time_ymd(2200, 1, 1);
    let chain = vec![params.signed_by(&key, &issuer)?.into()];
    let provider = rustls::crypto::CryptoProvider::get_default().context("the lab installs one")?.clone();
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    let config = config.with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
    let (acceptor, listener) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(config)), TcpListener::bind((GATEWAY, 0)).await?);
    let cluster =
        json!({"server": format!("https://{}", listener.local_addr()?), "certificate-authority-data": authority});
    restart_with(&host, "/clusters/0/cluster", cluster).await?;
    tokio::select! {
        logged = host.wait_for_log("check this host's clock") => logged?,
        () = async { while let Ok((stream, _)) = listener.accept().await { drop(acceptor.accept(stream).await) } } => {}
    }

    // Liveness goes by the manager's clock: a time of the past makes it online, and one of the future keeps it no longer.
    let is_online = |wanted: &'static str| move |it: &Value| condition(it, "Online")["status"] == wanted;
    for year in [2200, 2001] {
        site.until("ByoHost", &host.name, "is offline", is_online("False")).await?;
        // A time that has gone back may be from a backup, so it takes two.
        for second in 0..2 {
            let beat = Patch::Merge(json!({"spec": {"renewTime": format!("{year}-01-01T00:00:0{second}.000000Z")}}));
            leases.patch(&format!("byoh-host-{}", host.name), &PatchParams::default(), &beat).await?;
        }
        site.until("ByoHost", &host.name, "is online", is_online("True")).await?;
    }
    Ok(())
}
