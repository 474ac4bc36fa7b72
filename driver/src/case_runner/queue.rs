//! A queue of tasks for several worker threads, in which a running task may add further tasks.

use std::panic::{self, AssertUnwindSafe};

use parking_lot::{Condvar, Mutex, MutexGuard};
use store_builder::internal_error;
use store_core::{Error, Result};

/// Hands out the task that was added last, so that a tree of tasks is run depth first.
#[derive(Default)]
pub(super) struct TaskQueue<T> {
    state: Mutex<TaskQueueState<T>>,
    changed: Condvar,
    start_lock: Mutex<()>,
}

/// Keeps the other workers from taking a task until this is dropped. So what each task does while it has
/// this guard happens in the order in which the queue hands the tasks out.
pub(super) type StartGuard<'a> = MutexGuard<'a, ()>;

#[derive(Default)]
struct TaskQueueState<T> {
    waiting: Vec<T>,
    running_count: usize,
    has_failed: bool,
}

impl<T> TaskQueue<T> {
    pub(super) fn add(&self, task: T) {
        self.state.lock().waiting.push(task);
        self.changed.notify_one();
    }

    /// Returns whether no task is waiting for a worker.
    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().waiting.is_empty()
    }

    /// Runs tasks on the calling thread until all tasks are done. If a task fails or panics,
    /// `on_error` is called, and no worker starts another task.
    pub(super) fn work(
        &self,
        run: impl Fn(T, StartGuard<'_>) -> Result<()>,
        on_error: impl Fn(Error),
    ) {
        loop {
            let start_guard = self.start_lock.lock();
            let Some(task) = self.take_task() else { return };
            // The other workers wait until this task is counted as ended, so a panic must not skip
            // that.
            let result = panic::catch_unwind(AssertUnwindSafe(|| run(task, start_guard)));
            let result = result.unwrap_or_else(|_| Err(internal_error()));
            let mut state = self.state.lock();
            state.running_count -= 1;
            if let Err(error) = result {
                state.has_failed = true;
                on_error(error);
            }
            self.changed.notify_all();
        }
    }

    /// Waits for a task, and counts it as running. Returns `None` if no further task is going to run.
    fn take_task(&self) -> Option<T> {
        let mut state = self.state.lock();
        while !state.has_failed && state.running_count + state.waiting.len() > 0 {
            if let Some(task) = state.waiting.pop() {
                state.running_count += 1;
                return Some(task);
            }
            self.changed.wait(&mut state);
        }
        None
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
    fn tasks_that_a_task_adds_run_before_older_ones() {
        let queue = TaskQueue::default();
        queue.add("old");
        queue.add("parent");
        let order = Mutex::new(Vec::new());
        let run = |task, _: StartGuard<'_>| {
            order.lock().push(task);
            if task == "parent" {
                queue.add("child");
            }
            Ok(())
        };
        queue.work(run, |error| panic!("{error}"));
        assert_eq!(*order.lock(), ["parent", "child", "old"]);
    }

    #[test]
    fn a_panic_is_a_host_fault_and_releases_the_other_workers() {
        let queue = Arc::new(TaskQueue::default());
        let errors = Arc::new(Mutex::new(Vec::new()));
        queue.add(());
        let (end_sender, end_receiver) = mpsc::channel();
        for _ in 0..3 {
            let queue = queue.clone();
            let errors = errors.clone();
            let end_sender = end_sender.clone();
            thread::spawn(move || {
                queue
                    .work(|(), _| panic!("on purpose"), |error| errors.lock().push(error.category));
                end_sender.send(()).unwrap();
            });
        }
        for _ in 0..3 {
            end_receiver.recv_timeout(Duration::from_secs(60)).expect("a worker is still waiting");
        }
        assert_eq!(*errors.lock(), [ErrorCategory::Host]);
    }
}
