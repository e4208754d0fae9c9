//! What any controller needs: caches, work queues, patches, Events and leader election. It knows none of our kinds.

pub mod admission;
mod api;
mod cache;
mod discovery;
mod error;
mod events;
mod key;
mod leader;
mod queue;
mod tasks;

pub use self::{
    api::{CachedApi, patch_params, with_finalizer},
    cache::{Cache, Index, digest},
    discovery::Discovery,
    error::{Error, Result, WithStep},
    events::{Event, Events},
    key::ObjectKey,
    leader::LeaderElection,
    queue::{Action, Queue, QueueMetrics},
    tasks::Tasks,
};

/// The manager's name as a field manager, and as the reporting controller of Events.
const CONTROLLER_NAME: &str = "byoh-controller-manager";
