//! Serves the release files that `hack/mirror.sh` made, as any static web server would.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::{GATEWAY, REGISTRY, link, paths};

pub struct Mirror {
    address: SocketAddr,
    pins: Value,
    requests: Arc<Mutex<Vec<String>>>,
    server: JoinHandle<std::io::Result<()>>,
}

impl Mirror {
    pub async fn start() -> Result<Self> {
        let pins = std::fs::read(paths::tool("mirror/pins.json")).context("no mirror is made; run `make tools`")?;
        let listener = TcpListener::bind((GATEWAY, 0)).await?;
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = requests.clone();
        let serve = move |url: Uri| async move {
            log.lock().unwrap_or_else(PoisonError::into_inner).push(url.path().into());
            if url.path().contains("..") {
                return Err(StatusCode::NOT_FOUND);
            }
            let mut file =
                tokio::fs::read(paths::served_file("mirror", url.path())).await.or(Err(StatusCode::NOT_FOUND))?;
            // runc has one file of digests for all architectures.
            if url.path().ends_with("/runc.sha256sum") {
                let arm64 = paths::tool(&format!("arm64-mirror{}", url.path()));
                file.extend(tokio::fs::read(arm64).await.unwrap_or_default());
            }
            Ok(link::send(file.into()))
        };
        Ok(Self {
            address: listener.local_addr()?,
            pins: serde_json::from_slice(&pins)?,
            requests,
            server: tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future()),
        })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// It is shared by all labs: copy it before changing it.
    pub fn directory(&self) -> PathBuf {
        paths::tool("mirror")
    }

    /// The path of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The pins for [`crate::NEWEST_KUBERNETES`], whose default containerd the lab cannot build.
    pub fn newest_pins() -> Result<Value> {
        Ok(serde_json::from_slice(&std::fs::read(paths::tool("newest-mirror/pins.json"))?)?)
    }

    /// The spec of a K8sInstallerConfig that installs from here, and lets containerd pull from the lab's registry.
    pub fn installer_spec(&self) -> Value {
        json!({
            "mirror": self.url(),
            "pins": self.pins,
            "registries": [{"name": REGISTRY, "url": format!("http://{REGISTRY}")}],
        })
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.server.abort();
    }
}
