//! The code behind `byoh-controller-manager`, `byoh-hostagent` and `byohctl`.
//!
//! This library is internal. The product's interface is those binaries and its Kubernetes API; nothing here is
//! covered by a compatibility promise.
#![doc(hidden)]

#[cfg(target_os = "linux")]
pub mod agent;
pub mod api;
pub mod artifacts;
pub mod client;
pub mod ctl;
mod daemon;
pub mod manager;
#[cfg(test)]
mod tests;
