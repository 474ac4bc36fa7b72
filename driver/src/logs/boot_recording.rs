//! Records what a machine prints while it boots.
//!
//! Snapshots are taken during a boot, so that later boots can skip that work. Such a snapshot holds
//! the recording. The recording is played back into the logs of each machine that is restored from
//! the snapshot, so that those logs look the same as after a real boot.

use serde::{Deserialize, Serialize};
use store_agent::JournalEntry;

/// A boot that prints more than this gets no snapshot.
const MAX_RECORDING_BYTES: usize = 16 << 20;

/// A piece of a machine's output during its boot.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum BootMessage {
    Console(Vec<u8>),
    Journal(JournalEntry),
    /// The path of a log file relative to `/var/log`, and the bytes that were appended to it.
    ServiceLog(String, Vec<u8>),
}

/// The output of the boot that is in progress.
#[derive(Default)]
pub(super) struct BootRecording {
    /// `None` if the machine is not booting, or has printed too much.
    messages: Option<Vec<BootMessage>>,
    size: usize,
}

impl BootRecording {
    pub(super) fn start(&mut self) {
        *self = Self { messages: Some(Vec::new()), size: 0 };
    }

    pub(super) fn stop(&mut self) {
        self.messages = None;
    }

    /// Adds a message of about `size` bytes. `make_message` is called only while recording.
    pub(super) fn add(&mut self, size: usize, make_message: impl FnOnce() -> BootMessage) {
        self.size = self.size.saturating_add(size);
        if self.size > MAX_RECORDING_BYTES {
            self.stop();
        }
        let Some(messages) = &mut self.messages else { return };
        match (messages.last_mut(), make_message()) {
            // A serial console delivers one byte at a time.
            (Some(BootMessage::Console(text)), BootMessage::Console(more)) => text.extend(more),
            (_, message) => messages.push(message),
        }
    }

    /// Returns all messages so far, or `None` if the recording has stopped.
    pub(super) fn messages(&self) -> Option<Vec<BootMessage>> {
        self.messages.clone()
    }
}
