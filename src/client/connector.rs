//! Opens the connection to an API server, directly or through a proxy.

use http::Uri;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::connect::{
            HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use kube::Config;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

use super::{TIME_TO_CONNECT, causes};

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
pub type Connector = BoxCloneSyncService<Uri, Stream, BoxError>;

/// As in kubectl, a proxy that speaks TLS is checked with the cluster's own `tls` settings.
pub fn connector(config: &Config, tls: &ClientConfig) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TIME_TO_CONNECT));
    let matcher = config.proxy_url.as_ref().map(|url| Matcher::builder().all(url.to_string()).build());
    let Some(proxy) = matcher.and_then(|matcher| matcher.intercept(&config.cluster_url)) else {
        return Connector::new(tcp.map_response(Stream::Http).map_err(BoxError::from));
    };
    let url = proxy.uri().clone();
    if url.scheme_str() == Some("socks5h") {
        let mut socks = SocksV5::new(url.clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return naming(url, socks.map_response(Stream::Http));
    }
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
    let mut tunnel = Tunnel::new(url.clone(), to_proxy.wrap_connector(tcp));
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    naming(url, tunnel)
}

/// People forget that their shell has a proxy. `url` has no login.
fn naming<S>(url: Uri, proxy: S) -> Connector
where
    S: Service<Uri, Response = Stream, Error: std::error::Error + 'static, Future: Send + 'static>,
    S: Clone + Send + Sync + 'static,
{
    Connector::new(proxy.map_err(move |error| {
        let cause = causes(&error).last().map(ToString::to_string).unwrap_or_default();
        format!("the proxy {url}, from HTTPS_PROXY or the kubeconfig's proxy-url, did not connect: {cause}").into()
    }))
}
