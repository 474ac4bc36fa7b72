//! Shows a command's output while it runs, as fast as a person could follow.

use std::time::{Duration, Instant};

use crate::logs::Log;

/// So many lines are shown at once, and then so many each second.
const BURST: f64 = 100.0;
const RATE: f64 = 20.0;
const LINE_LIMIT: usize = 500;
/// How long a line without an end waits for one.
const LINGER: Duration = Duration::from_millis(500);

pub(crate) struct Echo<'a> {
    log: &'a Log,
    machine: &'a str,
    line: Vec<u8>,
    allowance: f64,
    last: Instant,
    skipped: usize,
    /// Nothing more is shown once that is so.
    is_binary: bool,
}

impl<'a> Echo<'a> {
    pub(crate) fn new(log: &'a Log, machine: &'a str) -> Self {
        let (line, skipped, is_binary) = Default::default();
        Self { log, machine, line, allowance: BURST, last: Instant::now(), skipped, is_binary }
    }

    /// No bytes say that time has passed.
    pub(crate) fn add(&mut self, bytes: &[u8]) {
        let quiet = self.last.elapsed();
        if bytes.is_empty() {
            if quiet > LINGER && !self.line.is_empty() {
                self.end_line();
            }
            return;
        }
        if !self.is_binary && bytes.contains(&0) {
            self.is_binary = true;
            self.log.show(&format!("{} | [binary output]", self.machine));
        }
        if self.is_binary {
            return self.line.clear();
        }
        self.allowance = BURST.min(self.allowance + RATE * quiet.as_secs_f64());
        self.last = Instant::now();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            // A progress bar writes its line again and again.
            let redrawn = piece.trim_ascii_end().iter().rposition(|byte| *byte == b'\r');
            if redrawn.is_some() || (self.line.ends_with(b"\r") && piece != b"\n") {
                self.line.clear();
            }
            let piece = &piece[redrawn.map_or(0, |at| at + 1)..];
            let room = if self.log.verbose { 64 << 10 } else { LINE_LIMIT } - self.line.len();
            self.line.extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        if self.allowance >= 1.0 || self.log.verbose {
            self.allowance -= 1.0;
            self.own_up();
            let text = String::from_utf8_lossy(&self.line);
            self.log.show(&format!("{} | {}", self.machine, text.trim_end()));
        } else {
            self.skipped += 1;
        }
        self.line.clear();
    }

    fn own_up(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.skipped) {
            self.log
                .show(&format!("{} | [{count} more in commands.log; -L shows all]", self.machine));
        }
    }
}

impl Drop for Echo<'_> {
    fn drop(&mut self) {
        if !self.line.is_empty() {
            self.end_line();
        }
        self.own_up();
    }
}
