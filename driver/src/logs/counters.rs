//! Receives the coverage counters that a machine's agent sends, and holds them until the current
//! step ends. The *agent* is our program inside each machine, which carries out the host's
//! requests. A *step* is one piece of the test's Python.
//!
//! A *dump* has all counts since the previous dump. The agent sends a dump when the host asks for
//! one, and before the machine shuts down. A dump arrives in pieces, and an empty piece ends it.

use store_agent::{CounterData, CoverageDump};
use store_coverage::{CounterFile, CounterSample};

/// The most that one machine may send during one step.
const MAX_BYTES_PER_STEP: usize = 512 << 20;
/// Bounds the list of warnings about lost counters, which a machine could otherwise grow by sending
/// invalid dumps.
const MAX_LOSSES: usize = 100;

/// The counters of one machine during the current step.
#[derive(Default)]
pub(crate) struct CounterBuffer {
    /// The counters so far, and a sentence for each reason why some are missing.
    sample: CounterSample,
    /// The pieces of the dump that is arriving.
    partial_dump: Vec<u8>,
    bytes_received: usize,
    /// Whether the machine runs instrumented programs, and has not sent its final dump yet.
    pub expects_dump: bool,
}

impl CounterBuffer {
    /// Takes the next piece of a dump.
    pub(super) fn receive(&mut self, piece: &[u8]) {
        self.bytes_received = self.bytes_received.saturating_add(piece.len());
        if piece.is_empty() {
            self.complete_dump();
        } else if self.bytes_received <= MAX_BYTES_PER_STEP {
            self.partial_dump.extend_from_slice(piece);
        }
    }

    fn complete_dump(&mut self) {
        let bytes = std::mem::take(&mut self.partial_dump);
        let Ok(CoverageDump { files, losses, is_final }) = postcard::from_bytes(&bytes) else {
            self.sample.losses.truncate(MAX_LOSSES);
            self.sample
                .losses
                .push("counters are left out: they are damaged, or over 512 MiB".into());
            return;
        };
        for CounterData { name, bytes, earlier } in files {
            self.sample.files.push(CounterFile { name, bytes, earlier });
        }
        self.sample.losses.extend(losses);
        if is_final {
            self.expects_dump = false;
        }
    }

    /// Adds counter files that have not come in a dump.
    pub(crate) fn add_files(&mut self, files: impl IntoIterator<Item = CounterFile>) {
        self.sample.files.extend(files);
    }

    /// Records for the coverage report that counters were lost. `reason` is a clause about the
    /// machine, such as "it does not answer".
    pub(crate) fn record_loss(&mut self, reason: &str) {
        let loss = format!("{reason}, so what it has run since the start of that step is missing");
        self.sample.losses.push(loss);
    }

    /// Stops waiting for dumps, because the machine is off.
    pub(crate) fn stop_expecting(&mut self) {
        self.expects_dump = false;
        self.partial_dump = Vec::new();
    }

    /// Returns the counters of the step that has ended, and starts afresh for the next step.
    pub(crate) fn take_sample(&mut self) -> CounterSample {
        self.bytes_received = 0;
        std::mem::take(&mut self.sample)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_is_joined_from_its_pieces_and_a_damaged_one_is_a_loss() {
        let file = CounterData { name: "unit".into(), bytes: vec![1, 2], earlier: Vec::new() };
        let dump = CoverageDump { files: vec![file], losses: Vec::new(), is_final: true };
        let bytes = postcard::to_stdvec(&dump).unwrap();
        let mut buffer = CounterBuffer { expects_dump: true, ..CounterBuffer::default() };
        for piece in [&bytes[..3], &[]] {
            buffer.receive(piece);
        }
        assert!(buffer.expects_dump);
        for piece in [&bytes[..3], &bytes[3..], &[]] {
            buffer.receive(piece);
        }
        assert!(!buffer.expects_dump);
        let sample = buffer.take_sample();
        assert_eq!((sample.files.len(), sample.losses.len()), (1, 1));
    }
}
