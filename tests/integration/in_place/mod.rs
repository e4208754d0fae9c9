//! Upgrades in place, and the host operations that they are made of.

mod e2e;
mod site;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [e2e::tests()].into_iter().flatten().collect()
}
