//! The node's etcd member: its snapshots, their schedule, and restoring one.

mod member;
pub mod restore;
pub mod schedule;
pub mod snapshot;
pub mod store;
