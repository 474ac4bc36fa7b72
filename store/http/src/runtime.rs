//! The threads that drive all outgoing connections, and the way in which blocking code waits for them.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use store_core::{CancellationToken, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::coop::unconstrained;

/// The runtime's threads copy and decrypt every downloaded byte. One thread would limit parallel
/// downloads, and eight are enough for a fast network.
const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 8;

/// The Tokio runtime for all requests. A pooled connection works only while the runtime that opened it
/// is running, so the process has just this one for its clients, and never stops it.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    Builder::new_multi_thread()
        .worker_threads(cores.clamp(MIN_THREADS, MAX_THREADS))
        .thread_name("network")
        .enable_all()
        .build()
        .expect("threads can be started")
});

/// Polls `future` on the calling thread, with the sockets and timers of [`RUNTIME`]. Fails only if
/// `cancellation` is cancelled first.
///
/// Tokio's own `block_on` panics when it is nested, which can happen unseen: a Rayon thread that waits
/// inside one future may pick up another job that makes a request. This function can be nested. It must
/// not be called from a task that was spawned on [`RUNTIME`], whose thread it would block.
pub fn block_on<T>(cancellation: &CancellationToken, future: impl Future<Output = T>) -> Result<T> {
    let _runtime = RUNTIME.enter();
    let state =
        Arc::new(ThreadWaker { thread: thread::current(), is_woken: AtomicBool::new(false) });
    let waker = Waker::from(state.clone());
    let cancellation_waker = waker.clone();
    let _callback = cancellation.on_cancel(move || cancellation_waker.wake());
    // Tokio limits how much a task may do before it yields. An enclosing task cannot yield during this
    // call, so that limit would stop `future` for ever.
    let mut future = pin!(unconstrained(future));
    loop {
        cancellation.check()?;
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        while !state.is_woken.swap(false, Ordering::Acquire) {
            thread::park();
        }
    }
}

struct ThreadWaker {
    thread: Thread,
    /// Unparking alone is not enough, because a nested wait on the same thread could use it up.
    is_woken: AtomicBool,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}
