//! A machine's console and journal, interleaved as one text.
//!
//! A NixOS machine shows its systemd journal on its console. Scripts that were written for NixOS
//! tests rely on that when they wait for console text. A position is a byte offset that also counts
//! the bytes which have been dropped, so it stays valid when old text is dropped.

use serde::{Deserialize, Serialize};

/// When the text grows beyond this size, its first half is dropped.
const MAX_BYTES: usize = 16 << 20;

/// The console and the journal of one machine since its last boot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Transcript {
    text: Vec<u8>,
    /// The position of the first byte of `text`.
    start: usize,
    /// The position after the last line that [`Self::append`] has passed on.
    complete_lines_end: usize,
}

impl Transcript {
    /// Appends `bytes` without their carriage returns. If that completes any lines, they are passed
    /// to `on_lines`.
    pub(super) fn append(&mut self, bytes: &[u8], on_lines: impl FnOnce(&[u8])) {
        self.text.extend(bytes.iter().filter(|byte| **byte != b'\r'));
        if bytes.contains(&b'\n') {
            let pending = &self.text[self.complete_lines_end.saturating_sub(self.start)..];
            let length =
                pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1);
            on_lines(&pending[..length]);
            self.complete_lines_end = self.complete_lines_end.max(self.start) + length;
        }
        if self.text.len() > MAX_BYTES {
            self.start += self.text.drain(..MAX_BYTES / 2).len();
        }
    }

    /// Returns the text from `position` on, as far as it is still kept.
    pub(super) fn text_from(&self, position: usize) -> &[u8] {
        self.text.get(position.saturating_sub(self.start)..).unwrap_or_default()
    }

    /// Returns the position after the last byte.
    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Drops all text. Positions keep counting.
    pub(super) fn clear(&mut self) {
        self.start += std::mem::take(&mut self.text).len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_passed_on_once_and_positions_survive_a_reboot() {
        let mut transcript = Transcript::default();
        let mut lines = Vec::new();
        for bytes in ["on", "e\r\ntw", "o\nthr"] {
            transcript.append(bytes.as_bytes(), |complete| lines.push(complete.to_vec()));
        }
        assert_eq!(transcript.text_from(4), b"two\nthr");
        transcript.clear();
        transcript.append(b"new\n", |complete| lines.push(complete.to_vec()));
        assert_eq!(lines, [b"one\n", b"two\n", b"new\n"]);
        assert_eq!((transcript.text_from(4), transcript.end()), (&b"new\n"[..], 15));
    }
}
