//! A reader that lets other threads wait until everything written to it has been processed. A
//! machine's snapshot needs this, because data that is still in a pipe or a socket would be lost.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// How long [`DrainableReader::drain`] waits, so that a writer which never stops cannot block it
/// for ever.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a snapshot waits for data in flight. If the data has not been read by then, the
/// snapshot fails.
pub(crate) const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 10 });

/// The reading end of a pipe or a socket.
///
/// Only one thread may read, and it must finish processing each piece before it reads the next.
/// Other threads use clones to call [`Self::drain`].
#[derive(Clone)]
pub struct DrainableReader(Arc<ReaderState>);

struct ReaderState {
    source: OwnedFd,
    /// Whether the reading thread is waiting for data, or has reached the end.
    is_idle: AtomicBool,
}

impl DrainableReader {
    pub fn new(source: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(ReaderState { source: source.into(), is_idle: true.into() }))
    }

    /// Waits until no data is waiting and the reading thread is idle. Returns false on a timeout.
    pub fn drain(&self) -> bool {
        self.drain_within(DRAIN_TIMEOUT)
    }

    /// Does the same as [`Self::drain`], with another timeout.
    #[must_use]
    pub(crate) fn drain_within(&self, timeout: Duration) -> bool {
        let ReaderState { source, is_idle } = &*self.0;
        // The order of the checks matters: the reading thread marks itself as busy before it takes
        // any data. So if the pipe is empty and the thread is then still idle, no data is being
        // processed.
        let is_drained = || {
            rustix::io::ioctl_fionread(source).is_ok_and(|count| count == 0)
                && is_idle.load(Ordering::SeqCst)
        };
        wait_until(timeout, is_drained)
    }
}

impl Read for DrainableReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ReaderState { source, is_idle } = &*self.0;
        is_idle.store(true, Ordering::SeqCst);
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(source, PollFlags::IN)], None))?;
        is_idle.store(false, Ordering::SeqCst);
        let length = rustix::io::read(source.as_fd(), buffer);
        is_idle.store(!matches!(length, Ok(1..)), Ordering::SeqCst);
        Ok(length?)
    }
}

/// Polls `condition` until it holds, and returns false on a timeout. This is for the fill level of
/// a pipe or a socket, because the kernel has no event for one that has become empty.
#[must_use]
pub(crate) fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start_time = Instant::now();
    while !condition() {
        if start_time.elapsed() >= timeout {
            return false;
        }
        thread::sleep(Duration::from_micros(200));
    }
    true
}
