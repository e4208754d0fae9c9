//! What the agent does to its host: running steps, writing files, reading facts and resetting a node.
//!
//! Nothing here talks to an API server. Each type that is given a directory keeps its records under a name of its own
//! inside it, so they can all share one.

pub mod boot;
mod detached;
pub mod disk;
mod facts;
mod failure;
mod files;
pub mod hardware;
mod ledger;
mod lines;
mod mounts;
mod network;
pub mod node;
mod node_network;
mod output;
mod paths;
mod processes;
mod proxy;
mod redact;
mod runner;
pub mod sysctl;
mod transcript;

pub use detached::detached;
pub use facts::{Facts, Interface};
pub use failure::StepFailure;
pub use files::{Owner, create_directory, edit_file, remove_all};
pub use ledger::{FileLedger, FileWrite, UNRESTORED};
pub use lines::{Actor, AddedLine};
pub use mounts::mount_points;
pub use node_network::{NetworkChoice, NodeNetwork};
pub use paths::{pin, resolve as resolve_links};
pub use proxy::ProxyBypass;
pub use redact::Redactor;
pub use runner::{LAUNCHER_VARIABLE, Runner, Step};
pub use transcript::Transcript;

#[cfg(test)]
pub mod testing {
    use std::time::Duration;

    /// Waits for `condition`, and panics if it never comes.
    pub async fn until(condition: impl Fn() -> bool) {
        let met = async {
            while !condition() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(50), met).await.expect("the condition never came");
    }
}
