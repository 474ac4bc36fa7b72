//! Shows the output of a command on a machine while the command runs, no faster than a person could
//! read.
//!
//! The rate is limited with a token bucket. Lines above the limit are only counted, and can be
//! found in the machine's `commands.log`. The command-line option `-L` lifts the limit.

use std::time::{Duration, Instant};

use super::BranchLog;

/// How many lines may be shown in one burst.
const BURST_LINES: f64 = 100.0;
/// How many lines may be shown each second after a burst.
const LINES_PER_SECOND: f64 = 20.0;
/// The lengths at which a line is cut off, without and with `-L`.
const MAX_LINE_BYTES: usize = 500;
const MAX_VERBOSE_LINE_BYTES: usize = 64 << 10;
/// A line that has no newline yet is shown after the command has been silent for this long.
const PARTIAL_LINE_DELAY: Duration = Duration::from_millis(500);

/// Shows one output stream of one command. Dropping it shows what is still pending.
pub(crate) struct OutputEcho<'a> {
    log: &'a BranchLog,
    machine: &'a str,
    /// The line that has not ended yet.
    line: Vec<u8>,
    /// How many more lines may be shown at this moment.
    line_budget: f64,
    last_output_at: Instant,
    /// How many lines were left out since the last line that was shown.
    skipped_lines: usize,
    /// Whether the output had a NUL byte. Nothing is shown after that.
    is_binary: bool,
}

impl<'a> OutputEcho<'a> {
    pub(crate) fn new(log: &'a BranchLog, machine: &'a str) -> Self {
        Self {
            log,
            machine,
            line: Vec::new(),
            line_budget: BURST_LINES,
            last_output_at: Instant::now(),
            skipped_lines: 0,
            is_binary: false,
        }
    }

    /// Takes the next bytes of the output, and shows the lines that they complete.
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return self.flush_if_idle();
        }
        if !self.is_binary && bytes.contains(&0) {
            self.is_binary = true;
            self.show("[binary output]");
        }
        if self.is_binary {
            return self.line.clear();
        }
        let earned_lines = LINES_PER_SECOND * self.last_output_at.elapsed().as_secs_f64();
        self.line_budget = BURST_LINES.min(self.line_budget + earned_lines);
        self.last_output_at = Instant::now();
        let max_length = if self.log.verbose { MAX_VERBOSE_LINE_BYTES } else { MAX_LINE_BYTES };
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            // A progress bar redraws its line after a carriage return. Only the last state is kept.
            let last_return = piece.trim_ascii_end().iter().rposition(|byte| *byte == b'\r');
            if last_return.is_some() || (self.line.ends_with(b"\r") && piece != b"\n") {
                self.line.clear();
            }
            let piece = &piece[last_return.map_or(0, |index| index + 1)..];
            let room = max_length - self.line.len();
            self.line.extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    /// Shows an unfinished line, such as a prompt, if the command has been silent for a while.
    pub(crate) fn flush_if_idle(&mut self) {
        if !self.line.is_empty() && self.last_output_at.elapsed() > PARTIAL_LINE_DELAY {
            self.end_line();
        }
    }

    fn end_line(&mut self) {
        if self.line_budget >= 1.0 || self.log.verbose {
            self.line_budget -= 1.0;
            self.show_skipped_count();
            self.show(String::from_utf8_lossy(&self.line).trim_end());
        } else {
            self.skipped_lines += 1;
        }
        self.line.clear();
    }

    fn show_skipped_count(&mut self) {
        let count = std::mem::take(&mut self.skipped_lines);
        if count > 0 {
            self.show(&format!("[{count} more in commands.log; -L shows all]"));
        }
    }

    fn show(&self, text: &str) {
        self.log.show(&format!("{} | {text}", self.machine));
    }
}

impl Drop for OutputEcho<'_> {
    fn drop(&mut self) {
        if !self.line.is_empty() {
            self.end_line();
        }
        self.show_skipped_count();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::CapturedLog;

    fn shown_for(chunks: &[&str]) -> Vec<String> {
        let captured = CapturedLog::new();
        let mut echo = OutputEcho::new(&captured.log, "m");
        for chunk in chunks {
            echo.write(chunk.as_bytes());
        }
        drop(echo);
        captured.shown()
    }

    #[test]
    fn lines_are_joined_across_chunks() {
        assert_eq!(shown_for(&["on", "e\r", "\ntwo"]), ["m | one", "m | two"]);
    }

    #[test]
    fn a_progress_bar_shows_only_its_last_state() {
        assert_eq!(shown_for(&["1%\r2%\r", "100%\n"]), ["m | 100%"]);
    }

    #[test]
    fn nothing_is_shown_after_binary_output() {
        assert_eq!(shown_for(&["a\n", "\0\n", "b\n"]), ["m | a", "m | [binary output]"]);
    }

    #[test]
    fn lines_beyond_a_burst_are_counted() {
        let shown = shown_for(&[&"line\n".repeat(130)]);
        assert_eq!(shown[99..], ["m | line", "m | [30 more in commands.log; -L shows all]"]);
    }
}
