//! What a kubeconfig's current context means. kube's own loader has other rules for proxies, and fails on some of kubectl's.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use kube::{
    Config,
    config::{AuthInfo, Cluster, Context, ExecAuthCluster, Kubeconfig},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::Error;
use crate::client::proxy::{self, Proxies};

pub fn config(kubeconfig: &Kubeconfig) -> Result<Config, Error> {
    let (context, cluster) = (current_context(kubeconfig)?, current_cluster(kubeconfig)?);
    let mut config = Config::new(server_url(cluster.server.as_deref().unwrap_or_default()).ok_or(Error::Server)?);
    config.default_namespace = context.namespace.clone().unwrap_or(config.default_namespace);
    config.proxy_url = match &cluster.proxy_url {
        Some(url) => Some(proxy::parse("proxy-url", url)?),
        None => Proxies::from_env().choose(&config.cluster_url)?,
    };
    // Credentials are never sent in the clear.
    if config.cluster_url.scheme_str() == Some("https") {
        let user = kubeconfig.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
        config.auth_info = credentials(user.and_then(|named| named.auth_info.clone()).unwrap_or_default(), &cluster)?;
        config.root_cert = cluster.certificate_authority_data.as_deref().map(certificates).transpose()?;
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
        config.tls_server_name = cluster.tls_server_name;
    }
    Ok(config)
}

fn current_context(kubeconfig: &Kubeconfig) -> Result<&Context, Error> {
    let name = kubeconfig.current_context.as_ref().ok_or(Error::NoCurrentContext)?;
    let named = kubeconfig.contexts.iter().find(|named| named.name == *name);
    named.and_then(|named| named.context.as_ref()).ok_or_else(|| Error::Missing("context", name.clone()))
}

/// With its certificate authority inline, so that it can be stored elsewhere.
pub fn current_cluster(kubeconfig: &Kubeconfig) -> Result<Cluster, Error> {
    let name = &current_context(kubeconfig)?.cluster;
    let named = kubeconfig.clusters.iter().find(|named| named.name == *name);
    let cluster = named.and_then(|named| named.cluster.clone());
    let mut cluster = cluster.ok_or_else(|| Error::Missing("cluster", name.clone()))?;
    if let Some(path) = cluster.certificate_authority.take().filter(|_| cluster.certificate_authority_data.is_none()) {
        let pem = fs::read(&path).map_err(|error| Error::File(path, error))?;
        cluster.certificate_authority_data = Some(BASE64_STANDARD.encode(pem));
    }
    Ok(cluster)
}

/// To kubectl, `host:port` is plain HTTP, as `kubectl proxy` serves it.
fn server_url(server: &str) -> Option<Uri> {
    let url = if server.contains("://") { server.parse() } else { format!("http://{server}").parse() };
    url.ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host() != Some(""))
}

fn certificates(base64: &str) -> Result<Vec<Vec<u8>>, Error> {
    let pem = BASE64_STANDARD.decode(base64).map_err(|_| Error::Authority)?;
    let all: Vec<_> = CertificateDer::pem_slice_iter(&pem).flatten().map(|der| der.to_vec()).collect();
    Some(all).filter(|all| !all.is_empty()).ok_or(Error::Authority)
}

fn credentials(mut user: AuthInfo, cluster: &Cluster) -> Result<AuthInfo, Error> {
    // The file comes before `token`. kube reads it again when it changes, but does not trim it.
    match user.token_file.as_ref().map(|path| (path, fs::read_to_string(path))) {
        Some((_, Ok(token))) => user.token = (token.trim() != token).then(|| token.trim().into()),
        Some((path, Err(error))) if user.token.is_none() => return Err(Error::File(path.clone(), error)),
        Some((_, Err(_))) | None => {}
    }
    if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(ExecAuthCluster::try_from(cluster).map_err(|_| Error::Authority)?);
    }
    Ok(user)
}
