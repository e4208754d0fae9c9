//! The requests that the claim protocol makes, behind a trait so that the simulation can delay, drop and reorder them.

use crate::{
    api::{
        core::{Cluster, Machine},
        host::ByoHost,
        machine::ByoMachine,
    },
    manager::runtime::Result,
};

/// One namespace of the management cluster. Reads bypass the caches, and updates have `old`'s resourceVersion as a
/// precondition.
pub trait ApiServer {
    async fn host(&self, name: &str) -> Result<Option<ByoHost>>;
    async fn byo_machine(&self, name: &str) -> Result<Option<ByoMachine>>;
    async fn machine(&self, name: &str) -> Result<Option<Machine>>;
    async fn cluster(&self, name: &str) -> Result<Option<Cluster>>;
    async fn namespace_is_terminating(&self) -> Result<bool>;
    async fn update_host(&self, old: &ByoHost, new: &ByoHost) -> Result<ByoHost>;
    async fn update_byo_machine(&self, old: &ByoMachine, new: &ByoMachine) -> Result<ByoMachine>;
    /// Changes the host's resourceVersion, so that no write in flight can succeed, and returns the host.
    async fn fence(&self, host: &str) -> Result<Option<ByoHost>>;
}
