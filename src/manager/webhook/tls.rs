//! The webhooks' certificate, which is replaced under the running manager.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

/// Reads the files at each handshake. The API server keeps its connections, so those are rare.
#[derive(Debug)]
pub struct ReloadingCertificate {
    directory: PathBuf,
    provider: Arc<CryptoProvider>,
    last_good: Mutex<Arc<CertifiedKey>>,
}

fn load(directory: &Path, provider: &CryptoProvider) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain =
        CertificateDer::pem_file_iter(directory.join("tls.crt")).and_then(Iterator::collect).context("tls.crt")?;
    let key = PrivateKeyDer::from_pem_file(directory.join("tls.key")).context("tls.key")?;
    Ok(Arc::new(CertifiedKey::from_der(chain, key, provider).context("tls.crt and tls.key are not a pair")?))
}

impl ReloadingCertificate {
    pub fn current(&self) -> Arc<CertifiedKey> {
        match load(&self.directory, &self.provider) {
            Ok(current) => *self.last_good.lock() = current,
            Err(error) => tracing::warn!("keeping the previous webhook certificate: {error:#}"),
        }
        self.last_good.lock().clone()
    }
}

impl ResolvesServerCert for ReloadingCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

pub fn config(directory: &Path) -> anyhow::Result<(ServerConfig, Arc<ReloadingCertificate>)> {
    let provider = CryptoProvider::get_default().context("no TLS provider is installed")?.clone();
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    let first = load(directory, &provider)
        .with_context(|| format!("no usable webhook certificate in {}; see --webhook-cert-dir", directory.display()))?;
    let certificate =
        Arc::new(ReloadingCertificate { directory: directory.into(), provider, last_good: Mutex::new(first) });
    Ok((builder.with_cert_resolver(certificate.clone()), certificate))
}
