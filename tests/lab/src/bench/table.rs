//! The figures, as the Markdown table in `docs/reference/performance.md`.

use std::fmt::{self, Display};
use std::time::Duration;

#[derive(Default)]
pub struct Table(Vec<Row>);

#[derive(Default)]
pub struct Row {
    work: String,
    measured: String,
    baseline: String,
    goal: String,
    missed: bool,
}

impl Row {
    pub fn new(work: impl Display, measured: impl Display) -> Self {
        Self { work: work.to_string(), measured: measured.to_string(), ..Self::default() }
    }

    /// What the same run measured without our part of the work.
    pub fn baseline(self, baseline: impl Display) -> Self {
        Self { baseline: baseline.to_string(), ..self }
    }

    pub fn goal(self, goal: impl Display, met: bool) -> Self {
        Self { goal: format!("{goal}: {}", if met { "met" } else { "**missed**" }), missed: !met, ..self }
    }
}

impl Table {
    /// Also shows the row at once, since a run is long and a later part may fail.
    pub fn add(&mut self, row: Row) {
        eprintln!("{row}");
        self.0.push(row);
    }

    pub fn missed(&self) -> Vec<&str> {
        self.0.iter().filter(|row| row.missed).map(|row| row.work.as_str()).collect()
    }
}

impl Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "| {} | {} | {} | {} |", self.work, self.measured, self.baseline, self.goal)
    }
}

impl Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "| Work | Measured | Baseline | Goal |\n|---|---|---|---|")?;
        self.0.iter().try_for_each(|row| writeln!(formatter, "{row}"))
    }
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 1.0 => format!("{seconds:.1} s"),
        seconds if seconds >= 0.01 => format!("{:.0} ms", seconds * 1e3),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}

/// With commas between the thousands.
pub fn count(number: u32) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", count(number / 1000), number % 1000) }
}

/// The least of the times that `percent` of them do not exceed.
pub fn percentile(times: &[Duration], percent: usize) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort();
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}
