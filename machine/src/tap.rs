//! Tells when a thread has dealt with all that was sent to it, which a snapshot has to wait for.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// A writer that never stops holds nobody up for longer than this.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a snapshot waits for data in flight. If that has not arrived by then, no snapshot is taken.
pub(crate) const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 10 });

/// The reading end of a pipe or a socket. Its one reader asks for more only when it is done with
/// what it has. Clones are for watching that.
#[derive(Clone)]
pub struct Tap(Arc<(OwnedFd, AtomicBool)>);

impl Tap {
    pub fn new(source: impl Into<OwnedFd>) -> Self {
        Self(Arc::new((source.into(), true.into())))
    }

    /// Waits until there is nothing to read, and the reader waits for more or has seen the end.
    /// Returns false if it has given up.
    pub fn drain(&self) -> bool {
        self.drain_within(DRAIN_TIMEOUT)
    }

    #[must_use]
    pub(crate) fn drain_within(&self, timeout: Duration) -> bool {
        let (source, is_idle) = &*self.0;
        // In this order: the reader says that it is busy before it takes anything.
        let is_dry = || {
            rustix::io::ioctl_fionread(source).is_ok_and(|count| count == 0)
                && is_idle.load(Ordering::SeqCst)
        };
        wait_until(timeout, is_dry)
    }
}

impl Read for Tap {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (source, is_idle) = &*self.0;
        is_idle.store(true, Ordering::SeqCst);
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(source, PollFlags::IN)], None))?;
        is_idle.store(false, Ordering::SeqCst);
        let length = rustix::io::read(source.as_fd(), buffer);
        is_idle.store(!matches!(length, Ok(1..)), Ordering::SeqCst);
        Ok(length?)
    }
}

/// Returns false if the condition has not come true in time.
#[must_use]
pub(crate) fn wait_until(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() >= limit {
            return false;
        }
        thread::sleep(Duration::from_micros(200));
    }
    true
}
