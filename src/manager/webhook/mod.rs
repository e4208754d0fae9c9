//! The admission webhooks' HTTPS server.

mod metrics;
mod replacement;
mod rules;
mod specs;
mod tls;
mod validator;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use kube::Client;
use prometheus_client::registry::Registry;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use self::{
    metrics::{Metrics, Outcome},
    rules::Decision,
    validator::Validator,
};
use super::runtime::admission::AdmissionRequest;
use crate::{api::text::printable, daemon::ListenAddress};

const PATH: &str = "/validate-infrastructure-cluster-x-k8s-io-v1beta1-";
/// A review holds two objects, and the API server takes none over 3 MiB.
const MAX_BODY: usize = 7 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Webhooks {
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Webhooks {
    /// Answers the requests that have come in, and takes no more.
    pub async fn stop(self) {
        self.stop.cancel();
        let _ = timeout(TIMEOUT, self.task).await;
    }
}

/// `more_routes` are served on the same port.
pub async fn start(
    client: Client,
    more_routes: Router,
    port: u16,
    cert_dir: &Path,
    registry: &mut Registry,
) -> anyhow::Result<Webhooks> {
    let (config, certificate) = tls::config(cert_dir)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let metrics = Metrics::register(registry, certificate);
    let cannot_listen = || format!("cannot listen on port {port}; choose another with --webhook-port");
    let listener = ListenAddress::Everywhere(port).bind().await.with_context(cannot_listen)?;
    let routes = Router::new()
        .merge(route("byohost", rules::host, &metrics))
        .merge(route("byohost-status", rules::host_status, &metrics))
        .merge(route("bootstrapkubeconfig", rules::bootstrap_kubeconfig, &metrics))
        .merge(route("byomaintenance", rules::maintenance, &metrics))
        .merge(route("specs", specs::check, &metrics))
        .merge(route("machine-deletion", replacement::check, &metrics))
        .with_state(Arc::new(Validator::new(client)))
        .merge(more_routes)
        .layer(DefaultBodyLimit::max(MAX_BODY));
    let stop = CancellationToken::new();
    let task = tokio::spawn(accept(listener.with_context(cannot_listen)?, acceptor, routes, stop.clone()));
    Ok(Webhooks { stop, task })
}

async fn accept(listener: TcpListener, acceptor: TlsAcceptor, routes: Router, stop: CancellationToken) {
    let mut connections = JoinSet::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) => drop(connections.spawn(serve(stream, acceptor.clone(), routes.clone(), stop.clone()))),
            Err(error) => {
                tracing::warn!("cannot accept a webhook connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    while connections.join_next().await.is_some() {}
}

async fn serve(stream: TcpStream, acceptor: TlsAcceptor, routes: Router, stop: CancellationToken) {
    let _ = stream.set_nodelay(true);
    let Ok(Ok(stream)) = timeout(TIMEOUT, acceptor.accept(stream)).await else { return };
    let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = std::pin::pin!(connection);
    if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

fn route(name: &'static str, rule: fn(&AdmissionRequest) -> Decision, metrics: &Metrics) -> Router<Arc<Validator>> {
    let series = Arc::new(metrics.of(name));
    let handler = move |State(validator): State<Arc<Validator>>, request: axum::extract::Request| async move {
        let started = Instant::now();
        // A client that stops halfway must not keep its buffer for ever.
        let (outcome, response) = match timeout(TIMEOUT, Bytes::from_request(request, &())).await {
            Ok(Ok(body)) => review(&validator, rule, &body).await,
            Ok(Err(rejection)) => (Outcome::Malformed, rejection.into_response()),
            Err(_) => (Outcome::Malformed, StatusCode::REQUEST_TIMEOUT.into_response()),
        };
        series.answered(outcome, started.elapsed());
        response
    };
    Router::new().route(&format!("{PATH}{name}"), post(handler))
}

async fn review(validator: &Validator, rule: fn(&AdmissionRequest) -> Decision, body: &[u8]) -> (Outcome, Response) {
    #[derive(Deserialize)]
    struct Review {
        request: AdmissionRequest,
    }
    let request = match serde_json::from_slice(body) {
        Ok(Review { request }) => request,
        Err(error) => {
            let complaint = format!("not an AdmissionReview: {error}\n");
            return (Outcome::Malformed, (StatusCode::BAD_REQUEST, complaint).into_response());
        }
    };
    let (outcome, response) = match validator.validate(&request, rule(&request)).await {
        Ok(None) => (Outcome::Allowed, json!({"uid": request.uid, "allowed": true})),
        Ok(Some(warning)) => {
            (Outcome::Allowed, json!({"uid": request.uid, "allowed": true, "warnings": [printable(&warning)]}))
        }
        Err(why) => {
            let status = json!({"code": 403, "message": printable(&why)});
            (Outcome::Denied, json!({"uid": request.uid, "allowed": false, "status": status}))
        }
    };
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    (outcome, Json(review).into_response())
}
