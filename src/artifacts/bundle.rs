//! v0.5.0's bundles: plain images in an OCI registry.

use std::collections::HashMap;

use futures::future::try_join_all;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde::Deserialize;

use super::{
    Binary, Component, Login, Plan,
    address::split_repository,
    cache::Cache,
    download::{self, parse_digest, retried},
    error::{Error, Fault},
    http::Client,
    unpack,
};

/// The only one that v0.5.0 knew. Its binaries do not depend on Ubuntu.
const IMAGE: &str = "byoh-bundle-ubuntu_20.04.1_x86-64_k8s";
const MANIFEST_TYPES: &str =
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_LAYERS: usize = 8;

enum Answer {
    Manifest(Vec<u8>),
    Challenge(String),
}

pub async fn fetch(
    mut client: Client,
    plan: &Plan,
    repository: &str,
    wanted: &[Component],
    cache: &Cache,
) -> Result<Vec<Binary>, Error> {
    let (server, path) = split_repository(repository);
    let image = format!("{path}/{IMAGE}").trim_start_matches('/').to_owned();
    // A tag can be pushed again, so the registry is asked even when the cache is warm.
    let address = format!("{server}/v2/{image}/manifests/v{}", plan.kubernetes_version);
    let failed = |fault: Fault| fault.at(&address);
    let mut answer = retried(|| ask(&client, &address)).await.map_err(failed)?;
    if let Answer::Challenge(challenge) = &answer {
        let authorization = meet(&client, challenge, &server, &image, plan.access.login.as_ref()).await?;
        client = client.authorized(&server, authorization);
        answer = retried(|| ask(&client, &address)).await.map_err(failed)?;
    }
    let Answer::Manifest(manifest) = answer else { return Err(failed(Fault::Status(StatusCode::UNAUTHORIZED))) };
    let digests = layers(&manifest).ok_or_else(|| failed(Fault::Unexpected("it is not a bundle's manifest".into())))?;

    let entry = cache.entry("bundle", &digests.join(" "));
    let mut binaries = match entry.binaries().await {
        Some(binaries) => binaries,
        None => {
            let each = digests.iter().enumerate().map(|(index, digest)| {
                let (client, path) = (&client, entry.download(index));
                let blob = format!("{server}/v2/{image}/blobs/sha256:{digest}");
                async move { download::file(client, &blob, digest, &path, &|_, _| {}).await.map(|()| path) }
            });
            entry.fill(&address, try_join_all(each).await?, unpack::bundle_layer, Component::ALL.into()).await?
        }
    };
    binaries.retain(|binary| wanted.contains(&binary.component));
    Ok(binaries)
}

async fn ask(client: &Client, address: &str) -> Result<Answer, Fault> {
    let accept = HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
    let response = client.get(address, accept).await?;
    let challenge = response.headers().get(header::WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
    match (response.status(), challenge) {
        (StatusCode::OK, _) => download::text_of(response).await.map(Answer::Manifest),
        (StatusCode::UNAUTHORIZED, Some(challenge)) => Ok(Answer::Challenge(challenge.into())),
        (status, _) => Err(Fault::Status(status)),
    }
}

fn layers(manifest: &[u8]) -> Option<Vec<String>> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Vec<Layer>,
    }
    #[derive(Deserialize)]
    struct Layer {
        digest: String,
    }
    let Manifest { layers } = serde_json::from_slice(manifest).ok()?;
    (1..=MAX_LAYERS)
        .contains(&layers.len())
        .then(|| layers.iter().map(|layer| parse_digest(&layer.digest)).collect())?
}

/// The Authorization header that a registry's challenge asks for: the login itself, or a token got with it.
async fn meet(
    client: &Client,
    challenge: &str,
    server: &str,
    image: &str,
    login: Option<&Login>,
) -> Result<Option<String>, Error> {
    let login = login.map(Login::header);
    let Some((_, terms)) = challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        return Ok(login);
    };
    let terms: HashMap<_, _> = terms
        .split(',')
        .filter_map(|term| term.split_once('='))
        .map(|(name, value)| (name.trim(), value.trim().trim_matches('"')))
        .collect();
    let is_safe = |realm: &&&str| realm.starts_with("https://") || server.starts_with("http://");
    let Some(realm) = terms.get("realm").filter(is_safe) else {
        return Err(Fault::Unexpected("it names no https server for tokens".into()).at(server));
    };
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(terms.get("service").map(|service| ("service", service)))
        .append_pair("scope", &format!("repository:{image}:pull"))
        .finish();
    let address = format!("{realm}{}{query}", if realm.contains('?') { '&' } else { '?' });
    let answer = download::text(&client.authorized(realm, login), &address).await?;
    let answer: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
    match answer["token"].as_str().or(answer["access_token"].as_str()) {
        Some(token) => Ok(Some(format!("Bearer {token}"))),
        None => Err(Fault::Unexpected("it gave no token".into()).at(&address)),
    }
}
