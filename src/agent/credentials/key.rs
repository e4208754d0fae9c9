//! The host's one key, which is its identity with either kind of credential.

use std::{fs, io, path::Path};

use anyhow::{Context, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::config::AuthInfo;
use rcgen::{KeyPair, PublicKeyData};
use secrecy::ExposeSecret;

use crate::{agent::host::disk::write_private, api::identity};

pub const KEY_FILE: &str = "host.key";

pub struct Key(pub(super) KeyPair);

impl Key {
    /// The key in the state directory. If that is lost, the one in the credentials; failing that, a new one.
    pub fn load(state_dir: &Path, stored: Option<&AuthInfo>) -> anyhow::Result<Self> {
        let path = state_dir.join(KEY_FILE);
        match fs::read_to_string(&path) {
            Ok(pem) => KeyPair::from_pem(&pem).map(Self).map_err(|_| {
                anyhow!("{} is damaged; remove it, and approve the new key with `byohctl host approve`", path.display())
            }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let pem =
                    stored.and_then(|user| BASE64_STANDARD.decode(user.client_key_data.as_ref()?.expose_secret()).ok());
                let key = pem
                    .and_then(|pem| KeyPair::from_pem(str::from_utf8(&pem).ok()?).ok())
                    .map_or_else(KeyPair::generate, Ok)?;
                Self(key).store(&path)
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// A new key in place of the one in the state directory.
    pub fn replace(state_dir: &Path) -> anyhow::Result<Self> {
        Self(KeyPair::generate()?).store(&state_dir.join(KEY_FILE))
    }

    fn store(self, path: &Path) -> anyhow::Result<Self> {
        write_private(path, self.0.serialize_pem().as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(self)
    }

    pub fn fingerprint(&self) -> String {
        identity::fingerprint(&self.0.subject_public_key_info())
    }
}
