//! Serves the images that `hack/images.sh` made, and those that tests add, as a read-only registry.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::OnceCell;

use crate::{link, paths};

/// It has Kubernetes' images for both versions, `busybox:lab` and `kube-vip:stand-in`.
pub const REGISTRY: &str = "10.77.0.1:5000";

static ADDED: Mutex<BTreeMap<String, Bytes>> = Mutex::new(BTreeMap::new());

/// Adds `blobs/<digest>`, or `tags/<name>:<tag>` with a manifest's digest.
pub fn add(path: &str, content: Vec<u8>) {
    ADDED.lock().unwrap_or_else(PoisonError::into_inner).insert(path.into(), content.into());
}

async fn read(path: &str) -> Option<Bytes> {
    let added = ADDED.lock().unwrap_or_else(PoisonError::into_inner).get(path).cloned();
    match added {
        None => tokio::fs::read(paths::served_file("images", path)).await.ok().map(Bytes::from),
        added => added,
    }
}

/// Booting a real host does this too.
pub async fn serve() -> Result<()> {
    static SERVING: OnceCell<()> = OnceCell::const_new();
    let start = async || {
        let routes = Router::new().route("/v2/{name}/{kind}/{reference}", get(fetch));
        tokio::spawn(axum::serve(TcpListener::bind(REGISTRY).await?, routes).into_future());
        Ok(())
    };
    SERVING.get_or_try_init(start).await.copied()
}

async fn fetch(Path((name, kind, reference)): Path<(String, String, String)>) -> Result<impl IntoResponse, StatusCode> {
    if name.contains('/') || reference.contains('/') {
        return Err(StatusCode::NOT_FOUND);
    }
    let tagged = read(&format!("tags/{name}:{reference}")).await;
    let digest = tagged.map_or(reference, |digest| String::from_utf8_lossy(&digest).into_owned());
    let content = read(&format!("blobs/{digest}")).await.ok_or(StatusCode::NOT_FOUND)?;
    let media_type =
        if kind == "manifests" { "application/vnd.oci.image.manifest.v1+json" } else { "application/octet-stream" };
    Ok(([("Content-Type", media_type.to_owned()), ("Docker-Content-Digest", digest)], link::send(content)))
}
