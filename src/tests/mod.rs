//! Unit tests that span several modules, and helpers for them.

mod layers;
mod links;
pub mod reference;
#[cfg(target_os = "linux")]
mod simulation;
