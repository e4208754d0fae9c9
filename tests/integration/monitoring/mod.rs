//! Metrics, the files in `config/monitoring`, and logs.

mod logs;
mod metrics;
mod prometheus;
mod shipped;

pub use metrics::until_standing_by;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    [logs::tests(), metrics::tests(), shipped::tests()].into_iter().flatten().collect()
}
