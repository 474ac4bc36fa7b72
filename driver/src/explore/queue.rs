//! A queue of tasks for several worker threads, in which a running task may add further tasks.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Condvar, Mutex, PoisonError};

use store_builder::internal_error;
use store_core::{Error, Result};

use crate::held;

#[derive(Default)]
pub(super) struct Queue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Default)]
struct State<T> {
    /// The last task is taken first.
    tasks: Vec<T>,
    running: usize,
    has_failed: bool,
}

impl<T> Queue<T> {
    pub(super) fn add(&self, task: T) {
        held(&self.state).tasks.push(task);
        self.changed.notify_one();
    }

    /// Runs tasks until all are done. If a task fails or panics, `on_error` is called, and no worker
    /// starts another task.
    pub(super) fn work(&self, run: impl Fn(T) -> Result<()>, on_error: impl Fn(Error)) {
        let mut state = held(&self.state);
        while !state.has_failed && state.running + state.tasks.len() > 0 {
            let Some(task) = state.tasks.pop() else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.running += 1;
            drop(state);
            // The other workers wait until this task is counted as ended, so a panic must not skip that.
            let result = panic::catch_unwind(AssertUnwindSafe(|| run(task)));
            let result = result.unwrap_or_else(|_| Err(internal_error()));
            state = held(&self.state);
            state.running -= 1;
            if let Err(error) = result {
                state.has_failed = true;
                on_error(error);
            }
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::thread;
    use std::time::Duration;

    use store_core::ErrorCategory;

    use super::*;

    #[test]
    fn a_panic_is_a_host_fault_and_releases_the_other_workers() {
        let (queue, errors) = (Arc::new(Queue::default()), Arc::new(Mutex::new(Vec::new())));
        queue.add(());
        let (ended, ends) = mpsc::channel();
        for _ in 0..3 {
            let (queue, errors, ended) = (queue.clone(), errors.clone(), ended.clone());
            thread::spawn(move || {
                queue.work(|()| panic!("on purpose"), |error| held(&errors).push(error.category));
                ended.send(()).unwrap();
            });
        }
        for _ in 0..3 {
            ends.recv_timeout(Duration::from_secs(60)).expect("a worker is still waiting");
        }
        assert_eq!(*held(&errors), [ErrorCategory::Host]);
    }
}
