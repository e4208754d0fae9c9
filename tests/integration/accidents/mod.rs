//! What operators do by accident, and what must survive it.

mod clones;
pub mod data;
mod distributions;
mod endpoints;
mod mistakes;
pub mod restores;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    let modules =
        [clones::tests, data::tests, distributions::tests, endpoints::tests, mistakes::tests, restores::tests];
    modules.iter().flat_map(|module| module()).collect()
}
