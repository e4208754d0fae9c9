//! The claim protocol: no machine gets two hosts, and no host two machines.
//!
//! A machine first names the host and a new claim ID in its own `spec.pick`. Then the same ID is written to the host's
//! `spec.claim`, with the precondition of a resourceVersion that was read before the pick was last known to stand.
//!
//! To withdraw a pick, the manager first ends it, by `spec.pick.abandoned` or by the machine's deletion. Then it
//! *fences* the host: it changes the host's resourceVersion. After that no claim for the pick can be stored, so the
//! host that the fence returns shows for certain whether one was.

mod acquire;
mod api_server;
mod release;

pub use self::{
    acquire::{ClaimState, acquire, lost_pick, restore_pick, verify, with_claim, with_group},
    api_server::ApiServer,
    release::{Deletion, ReleaseOutcome, delete_machine, remove_released_claim},
};
