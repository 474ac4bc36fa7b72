//! Helpers that make a test's outcome independent of the speed of the host.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{eventually, nonce};

/// A point at which a sandboxed build, command or test script waits until the test lets it go on.
///
/// A sandbox shares neither files nor a network with the test, but the test can see the sandbox's
/// processes. So the sandboxed code runs a `sleep` that never ends, and the test kills that process.
/// No other process has the same argument, which also keeps the code from being a cache hit.
pub(crate) struct Gate {
    /// The argument of `sleep`.
    seconds: String,
}

impl Gate {
    pub(crate) fn new() -> Self {
        Self { seconds: nonce().to_string() }
    }

    /// Returns a Bash command that waits at the gate, prints nothing, and succeeds.
    pub(crate) fn bash(&self) -> String {
        format!("{{ sleep {}; }} 2>/dev/null || true", self.seconds)
    }

    /// Returns a Python statement that waits at the gate.
    pub(crate) fn python(&self) -> String {
        format!("__import__('subprocess').run(['sleep', '{}'])", self.seconds)
    }

    /// Returns whether any process is waiting at the gate.
    pub(crate) fn is_reached(&self) -> bool {
        !self.waiting_processes().is_empty()
    }

    /// Waits until a process is waiting at the gate.
    #[track_caller]
    pub(crate) fn wait_until_reached(&self) {
        eventually("a process waits at the gate", || self.is_reached());
    }

    /// Lets the processes that are waiting now go on. A process that arrives later has to wait.
    pub(crate) fn release(&self) {
        for process in self.waiting_processes() {
            // This fails if the process has ended meanwhile.
            let _ = kill_process(process, Signal::KILL);
        }
    }

    /// Runs `work`, and meanwhile releases every process that arrives at the gate.
    pub(crate) fn open_during<T>(&self, work: impl FnOnce() -> T) -> T {
        const POLL_INTERVAL: Duration = Duration::from_millis(20);
        thread::scope(|scope| {
            // Dropping the sender ends the thread, even if `work` panics.
            let (_sender, receiver) = mpsc::channel::<()>();
            scope.spawn(move || {
                while receiver.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    self.release();
                }
            });
            work()
        })
    }

    fn waiting_processes(&self) -> Vec<Pid> {
        let command_line = format!("sleep\0{}\0", self.seconds).into_bytes();
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries
            .filter(|entry| {
                fs::read(entry.path().join("cmdline")).is_ok_and(|line| line == command_line)
            })
            .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
            .collect()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // A failed test must not leave a process waiting for ever.
        self.release();
    }
}

/// Calls `attempt` with a number of seconds, and doubles that number until `attempt` succeeds.
///
/// This is for a test that needs a timeout or a delay to end only after `store` has got to a certain
/// point. A time that suits the slowest host would make every run slow. `attempt` returns an error,
/// with the output that shows it, if the time was too short. It panics on any other problem.
#[track_caller]
pub(crate) fn with_enough_time<T>(
    initial_seconds: u64,
    mut attempt: impl FnMut(u64) -> Result<T, String>,
) -> T {
    let mut problems = String::new();
    for seconds in [1, 2, 4, 8, 16].map(|factor| factor * initial_seconds) {
        match attempt(seconds) {
            Ok(value) => return value,
            Err(output) => problems += &format!("with {seconds} s:\n{output}\n"),
        }
    }
    panic!("no time was long enough:\n{problems}");
}
