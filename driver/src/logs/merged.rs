//! Writes `merged.log`, which has the output of all machines' services, the script's calls and the injected
//! faults, in the order in which they happened.
//!
//! A line's time is that at which the line reached the host, on the wall clock that the test's machines share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_core::Result;

use super::{BranchLog, LogFile};
use crate::clock::NetworkClock;

/// The name of the file in a test's result.
pub(crate) const MERGED_LOG_FILE: &str = "merged.log";
/// A longer line is split, so that a program which never prints a newline still appears in the logs.
const MAX_LINE_BYTES: usize = 16 << 10;
/// Sources are padded to this width, so that the texts of most lines start in the same column.
const SOURCE_WIDTH: usize = 16;

/// The merged log of one copy of a test's machines.
pub(crate) struct MergedLog {
    pub clock: Arc<NetworkClock>,
    file: Mutex<LogFile>,
}

impl MergedLog {
    pub(crate) fn new(branch_log: &BranchLog, clock: Arc<NetworkClock>) -> Result<Self> {
        Ok(Self { clock, file: Mutex::new(branch_log.open_file(MERGED_LOG_FILE)?) })
    }

    /// Adds each line of `text` as "TIME SOURCE | LINE".
    pub(crate) fn add(&self, source: &str, text: &str) {
        // The time is read under the lock, so that the times in the file never decrease.
        let mut file = self.file.lock();
        let time = self.timestamp();
        let lines = text.lines().map(|line| format!("{time} {source:SOURCE_WIDTH$} | {line}\n"));
        file.append(lines.collect::<String>().as_bytes());
    }

    /// Returns the time of day in UTC, such as "13:07:59.250".
    pub(super) fn timestamp(&self) -> String {
        format_time_of_day(self.clock.now())
    }
}

fn format_time_of_day(since_epoch: Duration) -> String {
    let seconds = since_epoch.as_secs();
    let milliseconds = since_epoch.subsec_millis();
    format!(
        "{:02}:{:02}:{:02}.{milliseconds:03}",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// Appends `bytes` to `pending`, and removes and returns the lines that are then complete, without their
/// newlines.
pub(super) fn take_lines(pending: &mut Vec<u8>, bytes: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
        pending.extend_from_slice(piece.strip_suffix(b"\n").unwrap_or(piece));
        if piece.ends_with(b"\n") || pending.len() >= MAX_LINE_BYTES {
            lines.push(String::from_utf8_lossy(pending).into_owned());
            pending.clear();
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_hours_minutes_seconds_and_milliseconds() {
        assert_eq!(
            format_time_of_day(Duration::from_millis(86_400_000 + 47_279_050)),
            "13:07:59.050"
        );
    }

    #[test]
    fn lines_are_joined_across_chunks() {
        let mut pending = Vec::new();
        assert!(take_lines(&mut pending, b"o").is_empty());
        assert_eq!(take_lines(&mut pending, b"ne\n\ntw"), ["one", ""]);
        assert_eq!(pending, b"tw");
        assert_eq!(take_lines(&mut pending, &[b'x'; MAX_LINE_BYTES]).len(), 1);
    }
}
