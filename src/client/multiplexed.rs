//! A client whose watch and requests share one HTTP/2 connection, for binaries that run by the thousand.

use std::{sync::Arc, time::Duration};

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use parking_lot::Mutex;
use tower::ServiceBuilder;

use super::{connector::connector, late, plain_http};

/// Longer than the 15 s for which a busy API server queues a request, so that its 429 arrives and the connection stays.
const DEADLINE: Duration = Duration::from_secs(20);
/// Longer than the usual time between heartbeats, so a healthy connection carries no pings.
const PING_AFTER: Duration = Duration::from_secs(45);

/// Like [`super::connect`]. A server that lacks HTTP/2 gets HTTP/1.1.
pub fn connect_multiplexed(config: Config) -> kube::Result<Client> {
    let tls = config.rustls_client_config()?;
    let tcp = connector(&config, &tls);
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name.try_into().map_err(|error| kube::Error::Service(Box::new(error)))?;
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let connector = tls.enable_all_versions().wrap_connector(tcp);
    let new_pool = move || {
        legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(PING_AFTER)
            .http2_keep_alive_timeout(DEADLINE)
            .build::<_, Body>(connector.clone())
    };

    let pool = Arc::new(Mutex::new(new_pool()));
    let runtime = tokio::runtime::Handle::current();
    let explain = plain_http::explainer(&config);
    let send = move |request| {
        let (response, pool, new_pool) = (pool.lock().request(request), pool.clone(), new_pool.clone());
        // A connection belongs to the runtime that opens it, and the caller's may be blocked by a disk later.
        let sent = runtime.spawn(async move {
            let Ok(response) = tokio::time::timeout(DEADLINE, response).await else {
                // The connection may be dead, and would take every retry with it.
                *pool.lock() = new_pool();
                return Err(late(DEADLINE));
            };
            explain(response.map_err(Into::into))
        });
        async move { sent.await? }
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(send);
    Ok(Client::new(service, config.default_namespace))
}
