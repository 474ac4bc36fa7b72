//! Passes what a machine writes to its console on to its observer.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use store_core::{Error, Result};

use crate::tap::SNAPSHOT_TIMEOUT;
use crate::{Observer, Tap, held};

pub(crate) struct Console {
    tap: Tap,
    listener: Mutex<Option<JoinHandle<()>>>,
}

impl Console {
    pub(crate) fn listen(output: impl Into<OwnedFd>, observer: Arc<dyn Observer>) -> Self {
        let tap = Tap::new(output);
        let mut reader = tap.clone();
        let listener = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                observer.console(&buffer[..length]);
            }
        });
        Self { tap, listener: Mutex::new(Some(listener)) }
    }

    /// Waits until the observer has heard all that was written so far.
    pub(crate) fn drain(&self) -> Result<()> {
        if !self.tap.drain_within(SNAPSHOT_TIMEOUT) {
            return Err(Error::failure("the output of its console is still being read"));
        }
        Ok(())
    }

    /// For a machine that has ended: waits until the observer has heard the last.
    pub(crate) fn finish(&self) {
        held(&self.listener).take().map(JoinHandle::join);
    }
}
