//! Measures the time that counts towards a test's option `globalTimeout`.
//!
//! A test runs as one or more *branches*, each a network of machines with a Python process. The test's
//! stopwatch runs while any of its branches is working. It stands still while all of them wait for memory
//! or for their turn under `--jobs`, because other tests and commands cause those waits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub(crate) struct Stopwatch(Arc<Mutex<StopwatchState>>);

#[derive(Default)]
struct StopwatchState {
    /// The time that was counted before `running_since`.
    earlier_time: Duration,
    running_since: Option<Instant>,
    guard_count: usize,
}

/// Keeps a stopwatch running until this is dropped.
pub(crate) struct StopwatchGuard(Stopwatch);

impl Stopwatch {
    pub(crate) fn run(&self) -> StopwatchGuard {
        let mut state = self.0.lock();
        state.guard_count += 1;
        state.running_since.get_or_insert_with(Instant::now);
        StopwatchGuard(self.clone())
    }

    pub(crate) fn elapsed(&self) -> Duration {
        let state = self.0.lock();
        state.earlier_time + state.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Drop for StopwatchGuard {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.guard_count -= 1;
        if state.guard_count == 0
            && let Some(since) = state.running_since.take()
        {
            state.earlier_time += since.elapsed();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stopwatch_stops_with_its_last_guard() {
        let stopwatch = Stopwatch::default();
        let is_running = || {
            let before = stopwatch.elapsed();
            std::thread::sleep(Duration::from_millis(1));
            stopwatch.elapsed() > before
        };
        let [first, second] = [stopwatch.run(), stopwatch.run()];
        drop(first);
        assert!(is_running());
        drop(second);
        assert!(!is_running() && !stopwatch.elapsed().is_zero());
    }
}
