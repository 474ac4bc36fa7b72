//! Lets a thread sleep until any of several pieces of shared state may have changed.
//!
//! A call of the test script may wait for a line on a console, for a breakpoint's hit on any
//! machine, and for its own cancellation, all at once. Each of those states has its own lock, and a
//! condition variable works with only one lock. Instead, whoever changes such state calls
//! [`ChangeSignal::notify`], and the waiters look again.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use store_core::{CancelCallback, CancellationToken};

/// Counts changes, and wakes the threads that wait for the next one. Clones share one counter.
#[derive(Clone, Default)]
pub(crate) struct ChangeSignal(Arc<ChangeCounter>);

#[derive(Default)]
struct ChangeCounter {
    count: Mutex<u64>,
    increased: Condvar,
}

impl ChangeSignal {
    /// Wakes all waiters. Call this after the change has been made.
    pub(crate) fn notify(&self) {
        *self.0.count.lock() += 1;
        self.0.increased.notify_all();
    }

    /// Counts the cancellation of a token as a change, until the result is dropped.
    pub(crate) fn notify_on_cancel(&self, cancellation: &CancellationToken) -> CancelCallback {
        let signal = self.clone();
        cancellation.on_cancel(move || signal.notify())
    }

    /// Returns the number of changes so far. Read it before looking at the state, so that
    /// [`Self::wait`] does not miss a change that is made in between.
    pub(crate) fn count(&self) -> u64 {
        *self.0.count.lock()
    }

    /// Waits up to `timeout` until the number of changes differs from `seen`, and returns that
    /// number.
    pub(crate) fn wait(&self, seen: u64, timeout: Duration) -> u64 {
        let mut count = self.0.count.lock();
        self.0.increased.wait_while_for(&mut count, |count| *count == seen, timeout);
        *count
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_change_before_the_wait_is_not_missed() {
        let signal = ChangeSignal::default();
        let seen = signal.count();
        assert_eq!(signal.wait(seen, Duration::ZERO), seen);
        signal.notify();
        assert_ne!(signal.wait(seen, Duration::MAX), seen);
    }

    #[test]
    fn cancellation_wakes_a_waiter() {
        let signal = ChangeSignal::default();
        let cancellation = CancellationToken::new();
        let _wake_on_cancel = signal.notify_on_cancel(&cancellation);
        let waiter = thread::spawn(move || signal.wait(0, Duration::MAX));
        cancellation.cancel();
        assert_eq!(waiter.join().unwrap(), 1);
    }
}
