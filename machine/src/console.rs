//! Forwards a machine's console output to its [`Observer`], on a thread of its own.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use store_core::{Error, Result};

use crate::drain::SNAPSHOT_TIMEOUT;
use crate::{DrainableReader, Observer};

/// A handle on the forwarding thread.
pub(crate) struct Console {
    output_reader: DrainableReader,
    listener: Mutex<Option<JoinHandle<()>>>,
}

impl Console {
    /// Starts to forward everything that can be read from `output`.
    pub(crate) fn listen(output: impl Into<OwnedFd>, observer: Arc<dyn Observer>) -> Self {
        let output_reader = DrainableReader::new(output);
        let mut reader = output_reader.clone();
        let listener = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                observer.console(&buffer[..length]);
            }
        });
        Self { output_reader, listener: Mutex::new(Some(listener)) }
    }

    /// Waits until the observer has received everything that was written so far.
    pub(crate) fn drain(&self) -> Result<()> {
        if !self.output_reader.drain_within(SNAPSHOT_TIMEOUT) {
            return Err(Error::failure("the output of its console is still being read"));
        }
        Ok(())
    }

    /// Waits until the observer has received the last output of a machine that has stopped.
    pub(crate) fn finish(&self) {
        // The lock is held during the join, so that concurrent callers wait too.
        if let Some(listener) = self.listener.lock().take() {
            let _ = listener.join();
        }
    }
}
