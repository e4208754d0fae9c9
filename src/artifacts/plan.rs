//! What the manager asks an agent to install. It is stored in a Secret, and read by agents of other releases.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

pub use crate::api::installer::Component;

/// Raised only for a change that an older agent must not ignore.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plan {
    pub format: u32,
    /// Such as 1.34.3. No version in a plan starts with `v`.
    pub kubernetes_version: String,
    /// Such as amd64.
    pub architecture: String,
    pub source: Source,
    /// For the mirror or the bundle's registry.
    pub access: Access,
    /// A bundle has only kubeadm, kubelet and kubectl here: the rest come at whichever version it holds.
    pub releases: BTreeMap<Component, Release>,
    pub containerd: Containerd,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    /// Each project's own download site.
    #[default]
    Official,
    /// The URL or the absolute path of a directory that `byohctl mirror` filled.
    Mirror(String),
    /// The OCI repository above v0.5.0's bundles.
    Bundle(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub version: String,
    /// Of the release file. Without it, the digest that is published beside the file counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

/// What it takes to be served by one server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    /// PEM certificates that are trusted besides the host's own.
    pub ca: Option<String>,
    pub login: Option<Login>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub username: String,
    pub password: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Containerd {
    /// The whole name of the sandbox image, if the config gives one. Otherwise it is the pause image that the installed
    /// kubeadm lists for `image_repository`, since only kubeadm knows the tag for every version.
    pub sandbox_image: Option<String>,
    /// The config's, else that of the cluster's control plane. `None` is kubeadm's default.
    pub image_repository: Option<String>,
    pub registries: Vec<Registry>,
}

/// One of containerd's `hosts.toml` files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Registry {
    /// A host with an optional port, as images name it, or `_default`. It is safe as a directory's name.
    pub name: String,
    /// The registry itself. An empty URL is containerd's default for the name.
    pub server: Endpoint,
    /// Tried in order, before the registry itself.
    pub mirrors: Vec<Endpoint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    /// http or https, with no login in it and no slash at its end. A path is the API's whole root: `override_path`.
    pub url: String,
    pub access: Access,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("the installation plan has format {0}, which this agent does not know. Upgrade the agent")]
    Format(u32),
    // The parser's message could quote a password.
    #[error("the installation plan is damaged. Delete the Machine")]
    Damaged,
}

impl Plan {
    pub fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        match serde_json::from_slice(json).or(Err(Unreadable::Damaged))? {
            Header { format: FORMAT } => serde_json::from_slice(json).or(Err(Unreadable::Damaged)),
            Header { format } => Err(Unreadable::Format(format)),
        }
    }

    /// The version that a component's binaries must report, where the plan knows it.
    pub fn version(&self, component: Component) -> Option<&str> {
        self.releases.get(&component).map(|release| release.version.as_str())
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Login").finish_non_exhaustive()
    }
}
