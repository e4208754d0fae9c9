//! What v0.5.0 leaves on a host: perhaps its running agent, and its built-in installation.

mod process;
mod uninstall;

pub use process::refuse_beside_go_agent;
pub use uninstall::uninstall_bundle;
