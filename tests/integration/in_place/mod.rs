//! Upgrades in place, and the host operations that they are made of.

mod e2e;
mod prepare;
mod removal;
pub mod site;
mod workers;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [e2e::tests(), prepare::tests(), removal::tests(), workers::tests()].into_iter().flatten().collect()
}
