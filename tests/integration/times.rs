//! How long each test took, to see where a slow run spends its time.

use std::fs;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const FILE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/test-times.txt");
const SLOWEST: usize = 10;

static TIMES: Mutex<Vec<(Duration, String)>> = Mutex::new(Vec::new());

pub fn timed<T>(name: &str, test: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = test();
    TIMES.lock().unwrap_or_else(PoisonError::into_inner).push((start.elapsed(), name.into()));
    outcome
}

/// Prints the slowest tests, and writes all to a file. A short run leaves the last long run's file alone.
pub fn report() {
    let mut times = TIMES.lock().unwrap_or_else(PoisonError::into_inner);
    times.sort_by(|one, other| other.cmp(one));
    let lines: Vec<_> = times.iter().map(|(time, name)| format!("{:6.1} s  {name}\n", time.as_secs_f64())).collect();
    if lines.len() > SLOWEST {
        let written =
            fs::write(FILE, lines.concat()).map_or_else(|error| format!("not written: {error}"), |()| FILE.into());
        print!("The slowest tests (all: {written}):\n{}", lines[..SLOWEST].concat());
    }
}
