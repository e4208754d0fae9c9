//! Talking to an API server: kubeconfigs, TLS, deadlines, backoff and watches.

mod backoff;
mod connector;
mod error;
pub mod kubeconfig;
mod lean;
mod multiplexed;
mod patch;
mod plain_http;
pub mod proxy;
mod retry_after;
mod watch;

use std::time::Duration;

pub use backoff::Backoff;
pub use error::{Diagnose, causes, describe};
use kube::{Client, Config, client::ClientBuilder};
pub use lean::{Lean, without_managed_fields};
pub use multiplexed::connect_multiplexed;
pub use patch::merge_patch;
pub use retry_after::obeying_retry_after;
use tower::{BoxError, util::MapFutureLayer};
pub use watch::watch;

use crate::api::core::{self, CoreVersion};

/// How long any request may take to be answered.
const DEADLINE: Duration = Duration::from_secs(15);
const TIME_TO_CONNECT: Duration = Duration::from_secs(5);
/// The server ends a watch after 290 s, so a connection that is silent for longer is dead.
const SILENCE: Duration = Duration::from_secs(310);

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it cross-compiles with no more than a C compiler"
)]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Must come before any TLS is used.
pub fn install_crypto() {
    // An error means that a provider is installed already.
    let _ = crypto_provider().install_default();
}

/// A client whose requests all have a deadline and are sent once: retrying is up to the caller, who knows if it is
/// safe.
pub fn connect(mut config: Config) -> kube::Result<Client> {
    // kube's own client cannot log in to a SOCKS proxy, and its errors name no proxy.
    if config.proxy_url.is_some() {
        return connect_multiplexed(config);
    }
    config.connect_timeout = Some(TIME_TO_CONNECT);
    config.read_timeout = Some(SILENCE);
    config.default_retry = false;
    let explain = plain_http::explainer(&config);
    let deadline = MapFutureLayer::new(move |response| async move {
        let answer: Result<_, BoxError> =
            tokio::time::timeout(DEADLINE, response).await.unwrap_or_else(|_| Err(late(DEADLINE)));
        explain(answer)
    });
    Ok(ClientBuilder::try_from(config)?.with_layer(&deadline).build())
}

fn late(deadline: Duration) -> BoxError {
    format!("no answer within {} s", deadline.as_secs()).into()
}

/// The newest version of Cluster API's kinds that the server has, or `None` if Cluster API is not installed.
pub async fn core_version(client: &Client) -> kube::Result<Option<CoreVersion>> {
    let groups = client.list_api_groups().await?.groups;
    let served: Vec<_> =
        groups.iter().filter(|group| group.name == core::GROUP).flat_map(|group| &group.versions).collect();
    let is_served = |version: &CoreVersion| served.iter().any(|served| served.version == version.as_str());
    Ok([CoreVersion::V1beta2, CoreVersion::V1beta1].into_iter().find(is_served))
}
