//! A GET with reqwest: whom it trusts, where a login may go, and which failure is whose.

use std::{
    error::Error as StdError,
    sync::{Arc, LazyLock},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue, header};
use reqwest::{ClientBuilder, Proxy, Response, Url, redirect::Policy};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{
    Login, Plan, Source,
    address::{origin, redirect},
    error::Fault,
};
use crate::client::{
    causes, crypto_provider,
    proxy::{self, Proxies},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A caching mirror may send nothing until it has the file itself.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

#[derive(Clone)]
pub struct Client {
    /// Built at first use, since a warm cache needs no CA certificates.
    http: Arc<Lazy<Result<reqwest::Client, String>>>,
    proxies: Arc<Proxies>,
    /// An origin, and the Authorization header that goes to it and to no other.
    authorization: Option<(String, HeaderValue)>,
}

impl Login {
    pub(super) fn header(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

impl Client {
    pub fn new(builder: ClientBuilder, proxies: Proxies, ca: Option<String>) -> Self {
        let proxies = Arc::new(proxies);
        let chooser = proxies.clone();
        let build = move || {
            let tls = tls_config(&ca.unwrap_or_default()).map_err(|error| error.to_string())?;
            builder
                .proxy(Proxy::custom(move |url| proxy_for(&chooser, url).ok().flatten()))
                .tls_backend_preconfigured(tls)
                .user_agent(concat!("byoh/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(READ_TIMEOUT)
                .pool_max_idle_per_host(0)
                .redirect(Policy::none())
                .build()
                .map_err(|error| root_cause(&error))
        };
        Self { http: Arc::new(LazyLock::new(Box::new(build))), proxies, authorization: None }
    }

    /// With the proxies that the environment names.
    pub fn of(plan: &Plan) -> Self {
        Self::trusting(plan.access.ca.clone())
    }

    /// The same, with a CA besides the host's own.
    pub fn trusting(ca: Option<String>) -> Self {
        Self::new(ClientBuilder::new(), Proxies::from_env().or_all_proxy(), ca)
    }

    pub fn authorized(&self, server: &str, header: Option<String>) -> Self {
        let server = server.parse().ok().map(|url| origin(&url));
        let authorization = server.zip(header.and_then(|header| header.try_into().ok()));
        Self { authorization, ..self.clone() }
    }

    pub fn logged_in_to_mirror(self, plan: &Plan) -> Self {
        match &plan.source {
            Source::Mirror(mirror) => self.authorized(mirror, plan.access.login.as_ref().map(Login::header)),
            Source::Official | Source::Bundle(_) => self,
        }
    }

    /// The response after all redirects, whatever its status. They are followed here, so that an error names the
    /// server that failed: that is the one which a firewall must allow.
    pub async fn get(&self, url: &str, headers: HeaderMap) -> Result<Response, Fault> {
        let mut url: Url = url.parse().map_err(|_| Fault::Unexpected("this is not a URL".into()))?;
        for _ in 0..=MAX_REDIRECTS {
            let http = LazyLock::force(&self.http).as_ref().map_err(|cause| Fault::Tls(origin(&url), cause.clone()))?;
            let mut request = http.get(url.clone()).headers(headers.clone());
            if let Some((_, login)) = self.authorization.as_ref().filter(|(meant_for, _)| *meant_for == origin(&url)) {
                request = request.header(header::AUTHORIZATION, login);
            }
            let proxy = proxy_for(&self.proxies, &url).map_err(|error| Fault::Unexpected(error.to_string()))?;
            let response = request.send().await.map_err(|error| fault(&url, proxy, &error))?;
            let location = response.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else { return Ok(response) };
            url = redirect(&url, location)
                .ok_or_else(|| Fault::Unexpected("it redirects to an address that is malformed or not https".into()))?;
        }
        Err(Fault::Unexpected("it redirects in a circle".into()))
    }
}

fn proxy_for(proxies: &Proxies, url: &Url) -> Result<Option<Url>, proxy::Error> {
    let chosen = origin(url).parse().ok().map(|destination| proxies.choose(&destination)).transpose()?;
    Ok(chosen.flatten().and_then(|proxy| proxy.to_string().parse().ok()))
}

fn fault(url: &Url, proxy: Option<Url>, error: &reqwest::Error) -> Fault {
    match proxy {
        _ if causes(error).any(|cause| cause.is::<rustls::Error>()) => Fault::Tls(origin(url), root_cause(error)),
        Some(proxy) if error.is_connect() => Fault::Proxy(origin(&proxy), root_cause(error)),
        _ if error.is_connect() || error.is_timeout() => Fault::Unreachable(origin(url), root_cause(error)),
        _ => interrupted(error),
    }
}

/// The system's CAs and the plan's. reqwest's own verifier would refuse a host that has none, even for plain HTTP.
fn tls_config(ca: &str) -> Result<ClientConfig, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    let builder =
        ClientConfig::builder_with_provider(crypto_provider().into()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

pub fn interrupted(error: &reqwest::Error) -> Fault {
    Fault::Interrupted(root_cause(error))
}

/// reqwest's own message quotes the URL, which may be signed.
fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).skip(1).last().map_or_else(|| "the request failed".into(), ToString::to_string)
}
