//! The eight kinds, their names and their pure rules, and the fields we read of Cluster API's kinds. No I/O.

pub mod bootstrap_kubeconfig;
pub mod cluster;
pub mod cluster_network;
pub mod condition;
pub mod core;
#[cfg(test)]
mod crds;
pub mod host;
pub mod host_state;
pub mod identity;
pub mod installer;
mod kind;
pub mod legacy;
pub mod machine;
pub mod moving;
pub mod names;
pub mod preflight;
#[cfg(test)]
pub mod properties;
pub mod quantity;
pub mod reason;
pub mod selector;
pub mod text;

pub use kind::{Initialization, Object, Reference};

/// This release's version, as `status.agentVersion` and `--version` show it.
pub const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

/// Keeps empty fields off the wire.
pub fn unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
