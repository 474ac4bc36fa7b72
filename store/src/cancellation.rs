//! A token with which one thread asks others to stop their work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Error, ErrorKind, Result};

/// Tells running work to stop. Clones share one state, and a cancelled token stays cancelled.
///
/// Work that computes calls [`check`](Self::check) between its steps. Work that only sleeps calls
/// [`sleep`](Self::sleep). Work that blocks on anything else, such as a channel or a process,
/// registers a callback with [`on_cancel`](Self::on_cancel) that ends its wait.
#[derive(Clone, Default)]
pub struct CancellationToken(Arc<TokenState>);

#[derive(Default)]
struct TokenState {
    is_cancelled: AtomicBool,
    callbacks: Mutex<Callbacks>,
    /// Wakes the threads in `sleep`. It is used with the mutex `callbacks`.
    sleepers: Condvar,
    /// For a child token, this holds the callback through which the parent cancels it.
    parent: Mutex<Option<CancelCallback>>,
}

#[derive(Default)]
struct Callbacks {
    next_id: u64,
    by_id: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
}

/// A callback that is registered with a token. Dropping this value unregisters the callback.
#[must_use = "the callback is unregistered when this value is dropped"]
pub struct CancelCallback {
    token: CancellationToken,
    id: u64,
}

impl CancellationToken {
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a token that is cancelled together with this one. Cancelling the child leaves this
    /// token unchanged.
    pub fn child(&self) -> Self {
        let child = Self::new();
        let weak_child = Arc::downgrade(&child.0);
        let callback = self.on_cancel(move || {
            if let Some(child) = weak_child.upgrade() {
                Self(child).cancel();
            }
        });
        *child.0.parent.lock() = Some(callback);
        child
    }

    /// Cancels the token, wakes its sleepers, and runs its callbacks on the calling thread.
    pub fn cancel(&self) {
        let callbacks = {
            let mut callbacks = self.0.callbacks.lock();
            self.0.is_cancelled.store(true, Ordering::SeqCst);
            std::mem::take(&mut callbacks.by_id)
        };
        self.0.sleepers.notify_all();
        for callback in callbacks.into_values() {
            callback();
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Ordering::SeqCst)
    }

    /// Returns an error of the kind [`ErrorKind::Cancelled`] if the token has been cancelled.
    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            return Err(Error::failure("cancelled").with_kind(ErrorKind::Cancelled));
        }
        Ok(())
    }

    /// Sleeps for `duration`, but fails like [`check`](Self::check) as soon as the token is
    /// cancelled.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let mut callbacks = self.0.callbacks.lock();
        self.0.sleepers.wait_while_for(&mut callbacks, |_| !self.is_cancelled(), duration);
        self.check()
    }

    /// Runs `callback` when the token is cancelled, or immediately if it already has been.
    ///
    /// The callback must not block, because it runs on the thread that cancels the token.
    pub fn on_cancel(&self, callback: impl FnOnce() + Send + 'static) -> CancelCallback {
        let mut callbacks = self.0.callbacks.lock();
        let id = callbacks.next_id;
        callbacks.next_id += 1;
        if self.is_cancelled() {
            drop(callbacks);
            callback();
        } else {
            callbacks.by_id.insert(id, Box::new(callback));
        }
        CancelCallback { token: self.clone(), id }
    }
}

impl Drop for CancelCallback {
    fn drop(&mut self) {
        // The callback is dropped after the lock is released, because it may own other callbacks.
        let callback = self.token.0.callbacks.lock().by_id.remove(&self.id);
        drop(callback);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn cancelling_a_parent_wakes_a_thread_that_sleeps_on_its_child() {
        let parent = CancellationToken::new();
        let child = parent.child();
        let sleeper = thread::spawn(move || child.sleep(Duration::MAX));
        parent.cancel();
        assert_eq!(sleeper.join().unwrap().unwrap_err().kind, ErrorKind::Cancelled);
    }

    #[test]
    fn cancelling_a_child_leaves_its_parent_and_siblings_running() {
        let parent = CancellationToken::new();
        let sibling = parent.child();
        parent.child().cancel();
        assert!(!parent.is_cancelled() && !sibling.is_cancelled());
    }

    #[test]
    fn a_callback_runs_once_unless_it_was_dropped() {
        let token = CancellationToken::new();
        let (sender, receiver) = mpsc::channel();
        let register = |name: &'static str| {
            let sender = sender.clone();
            token.on_cancel(move || sender.send(name).unwrap())
        };
        let _kept = register("kept");
        drop(register("dropped"));
        token.cancel();
        token.cancel();
        let _late = register("late");
        assert_eq!(receiver.try_iter().collect::<Vec<_>>(), ["kept", "late"]);
    }
}
