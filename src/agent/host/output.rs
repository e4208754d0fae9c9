//! Reads a step's output in bounded memory, logs it redacted, and keeps its last lines.

use std::collections::VecDeque;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::failure::shorten;
use super::{Redactor, Transcript};

/// A longer line is left out whole: cut short, it could end in half a secret that no pattern knows.
const MAX_LINE_BYTES: usize = 16 * 1024;
const MAX_KEPT_LINE_BYTES: usize = 500;
const KEPT_LINES: usize = 12;
const MAX_LOGGED_LINES: usize = 10_000;
const CHUNK_BYTES: usize = 4096;
/// The most that a pipe can be made to hold by default.
const MAX_PIPE_BYTES: usize = 1024 * 1024;

pub(super) struct Output {
    pipe: pipe::Receiver,
    lines: Lines,
}

struct Lines {
    step: String,
    redactor: Redactor,
    transcript: Option<Transcript>,
    partial: Vec<u8>,
    last: VecDeque<String>,
    logged: usize,
}

impl Output {
    pub fn new(step: &str, pipe: pipe::Receiver, redactor: Redactor, transcript: Option<Transcript>) -> Self {
        let lines = Lines {
            step: step.to_owned(),
            redactor,
            transcript,
            partial: Vec::new(),
            last: VecDeque::new(),
            logged: 0,
        };
        Self { pipe, lines }
    }

    /// Reads until every writer has closed the pipe. Cancelling loses nothing.
    pub async fn follow(&mut self) {
        let mut chunk = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = self.pipe.read(&mut chunk).await {
            self.lines.feed(&chunk[..length]);
            // A flood must not keep a timeout or a heartbeat waiting.
            tokio::task::yield_now().await;
        }
    }

    /// The last lines of a step that has ended.
    pub fn finish(mut self) -> Vec<String> {
        let mut chunk = [0; CHUNK_BYTES];
        for _ in 0..MAX_PIPE_BYTES / CHUNK_BYTES {
            let Ok(length @ 1..) = nix::unistd::read(&self.pipe, &mut chunk) else { break };
            self.lines.feed(&chunk[..length]);
        }
        self.lines.end_line();
        let last = self.lines.last.drain(..).collect();
        self.lines.transcript = None;
        // A daemon that the step started may still write here, and would die of a closed pipe.
        tokio::spawn(async move { self.follow().await });
        last
    }
}

impl Lines {
    fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end_line(),
                _ if self.partial.len() <= MAX_LINE_BYTES => self.partial.push(byte),
                _ => {}
            }
        }
    }

    fn end_line(&mut self) {
        let line = match self.partial.len() {
            0 => return,
            1..=MAX_LINE_BYTES => self.redactor.clean(&String::from_utf8_lossy(&self.partial)),
            _ => "[a very long line]".to_owned(),
        };
        self.partial.clear();
        if line.is_empty() {
            return;
        }
        self.logged = self.logged.saturating_add(1);
        if self.logged <= MAX_LOGGED_LINES {
            tracing::info!(step = self.step, "{line}");
            self.transcript.iter().for_each(|transcript| transcript.add(&line));
        } else if self.logged == MAX_LOGGED_LINES + 1 {
            tracing::warn!(step = self.step, "output past {MAX_LOGGED_LINES} lines is not logged");
        }
        if self.last.len() == KEPT_LINES {
            self.last.pop_front();
        }
        self.last.push_back(shorten(line, MAX_KEPT_LINE_BYTES));
    }
}
