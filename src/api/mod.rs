//! Our kinds, their names and their pure rules, and the fields we read of Cluster API's kinds. No I/O.

pub mod agent_protocol;
pub mod bootstrap_kubeconfig;
pub mod cluster;
pub mod cluster_network;
pub mod condition;
pub mod core;
pub mod etcd;
pub mod hardware;
pub mod history;
pub mod host;
pub mod host_credentials;
mod host_metadata;
pub mod host_state;
pub mod identity;
pub mod installer;
mod kind;
pub mod legacy;
pub mod machine;
pub mod maintenance;
pub mod moving;
pub mod names;
pub mod operation;
pub mod preflight;
pub mod quantity;
pub mod query;
pub mod quorum;
pub mod reason;
pub mod sealed;
pub mod selector;
#[cfg(test)]
pub mod tests;
pub mod text;
pub mod upgrade;
pub mod version;

pub use kind::{Initialization, Object, Reference};

/// This release's version, as `status.agentVersion` and `--version` show it.
pub const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

/// For `skip_serializing_if`, like Go's `omitempty`.
pub fn unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
