//! Taking over from v0.5.0: its stored objects, its agent's requests, and the swap of that agent for ours.

mod agents;
pub mod go_agent;
mod old_release;
mod stored;
mod swap;
mod upgrade;

use libtest_mimic::Trial;

pub fn tests() -> Vec<Trial> {
    [agents::tests, swap::tests, upgrade::tests].iter().flat_map(|module| module()).collect()
}
