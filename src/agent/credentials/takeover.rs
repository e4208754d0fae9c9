//! Trades the certificate of v0.5.0's agent, which is in the same file, for one of our own. No token is needed.

use std::{fs, path::Path};

use anyhow::{Context, anyhow};
use kube::config::Kubeconfig;

use super::{Credentials, ENROLLED_WITH, Enrollment, Unauthorized, certificate, credentials_path};
use crate::{
    agent::host::disk::write_private,
    api::{identity::HostUser, legacy, names::sha256_hex},
    client::kubeconfig::{self, current_cluster},
};

/// The Go agent's kubeconfig and the host that it names, if that is what is stored.
fn stored(state_dir: &Path) -> Option<(Kubeconfig, String)> {
    let kubeconfig = kubeconfig::parse(&fs::read(credentials_path(state_dir)).ok()?).ok()?;
    let validity = kubeconfig.auth_infos.iter().find_map(|named| certificate::inspect(named.auth_info.as_ref()?))?;
    let host = legacy::host_of_user(&validity.user)?.to_owned();
    Some((kubeconfig, host))
}

pub fn host(state_dir: &Path) -> Option<String> {
    stored(state_dir).map(|(_, host)| host)
}

pub fn is_due(state_dir: &Path) -> bool {
    stored(state_dir).is_some()
}

impl Enrollment {
    /// `None` if there is nothing to take over. After a failure the Go agent's credentials are as they were.
    pub async fn take_over(&self) -> anyhow::Result<Option<Credentials>> {
        let Some((kubeconfig, _)) = stored(&self.flags.state_dir) else { return Ok(None) };
        tracing::info!("taking over from v0.5.0's agent. The manager must have been upgraded first");
        // As for the Go agent, which ignored its kubeconfig's.
        let namespace = self.flags.namespace.clone().unwrap_or("default".into());
        let user = HostUser { namespace, host: self.host.clone(), fingerprint: self.key.fingerprint() };
        let obtained = async {
            let cluster = current_cluster(&kubeconfig)?;
            self.obtain_with(kubeconfig::config(&kubeconfig)?, &cluster, &user).await.map_err(|error| {
                match error.downcast() {
                    Ok(Unauthorized) => anyhow!("it has expired, or is not of this management cluster"),
                    Err(other) => other,
                }
            })
        };
        let credentials = obtained.await.context("v0.5.0's certificate does not take this host over")?;
        // The same flags still name the token that the Go agent used long ago.
        if let Some(token) = self.flags.bootstrap_kubeconfig().and_then(|file| fs::read(file).ok()) {
            write_private(&self.flags.state_dir.join(ENROLLED_WITH), sha256_hex(&token).as_bytes())?;
        }
        tracing::info!(server = credentials.server(), "took over ByoHost {}/{}", user.namespace, user.host);
        Ok(Some(credentials))
    }
}
