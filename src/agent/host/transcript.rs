//! The redacted output of the last two attempts at a bootstrap. It outlasts a reset, and the claim.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use super::disk;

/// Of each attempt. An attempt that writes more loses the middle, since a failure's message has its last lines.
const MAX_BYTES: u64 = 480 << 10;

#[derive(Clone)]
pub struct Transcript {
    directory: PathBuf,
}

impl Transcript {
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.join("bootstrap-logs") }
    }

    /// The attempt before the last, and the last.
    fn paths(&self) -> [PathBuf; 2] {
        ["previous.log", "last.log"].map(|name| self.directory.join(name))
    }

    pub fn start_attempt(&self, heading: &str) {
        let [previous, last] = self.paths();
        let started = disk::if_present(fs::rename(&last, previous));
        log_failure(started.and_then(|_| disk::write_private(&last, format!("--- {heading}\n").as_bytes())));
    }

    pub fn add(&self, line: &str) {
        log_failure(self.append(line, MAX_BYTES));
    }

    /// Also to a transcript that is full.
    pub fn add_failure(&self, message: &str) {
        log_failure(self.append(&format!("--- {message}"), MAX_BYTES + (16 << 10)));
    }

    fn append(&self, line: &str, limit: u64) -> io::Result<()> {
        let [_, last] = self.paths();
        let mut file = File::options().append(true).create(true).mode(0o600).open(last)?;
        match file.metadata()?.len() {
            length if length >= limit => Ok(()),
            length if length + (line.len() as u64) + 1 < limit => writeln!(file, "{line}"),
            _ => writeln!(file, "{line}\n--- further output is left out"),
        }
    }

    pub fn read(&self) -> io::Result<String> {
        let read =
            |path| Ok(String::from_utf8_lossy(&disk::if_present(fs::read(path))?.unwrap_or_default()).into_owned());
        self.paths().into_iter().map(read).collect()
    }

    pub fn remove(&self) -> io::Result<()> {
        disk::discard_dir(&self.directory)
    }
}

/// A bootstrap does not depend on its transcript.
fn log_failure(written: io::Result<()>) {
    if let Err(error) = written {
        tracing::debug!(%error, "cannot keep the bootstrap's output");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_attempts_are_kept_within_their_bounds() {
        let dir = tempfile::tempdir().unwrap();
        let transcript = Transcript::new(dir.path());
        for attempt in ["one", "two", "three"] {
            transcript.start_attempt(attempt);
            (0..100).for_each(|_| transcript.add(&"x".repeat(10_000)));
            transcript.add_failure("failed");
        }
        let text = transcript.read().unwrap();
        let notes: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("--- ")).collect();
        assert_eq!(
            notes,
            ["two", "further output is left out", "failed", "three", "further output is left out", "failed"]
        );
        assert!(text.len() < crate::api::query::MAX_ANSWER_BYTES);
    }
}
