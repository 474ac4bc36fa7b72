//! Keeps track of the crashes of one job that the test script does not know of. A *job* is a background
//! program from a machine's option `jobs`, and a *crash* is an exit with an error that nobody asked for.
//!
//! One crash of a job with a restart policy is normal: many services exit until their database is up.
//! Such a job counts as recovered once its new process has run for long enough.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use store_agent::AfterExit;

/// A restarted process has to run for twice as long as the process before it, within these bounds.
const MIN_RECOVERY_TIME: Duration = Duration::from_secs(10);
const MAX_RECOVERY_TIME: Duration = Duration::from_secs(60);

/// The crashes of one job in one boot. All times are readings of the network's clock.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct CrashTracker {
    /// When the job's current process started.
    start_time: Duration,
    latest: Option<Crash>,
}

/// The latest crash of a job that has not recovered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Crash {
    pub status: i32,
    /// How often the job has crashed without recovering in between.
    pub count: u32,
    /// The time at which the job counts as recovered, unless it crashes again before then. This is `None`
    /// if the job is not restarted, or if its machine has gone off.
    recovers_at: Option<Duration>,
    pub was_restarted: bool,
}

impl CrashTracker {
    pub(super) fn record_start(&mut self, now: Duration) {
        self.start_time = now;
    }

    pub(super) fn record_exit(&mut self, status: i32, after_exit: AfterExit, now: Duration) {
        if after_exit == AfterExit::WasStopped {
            return self.record_stop(now);
        }
        let run_time = now.saturating_sub(std::mem::replace(&mut self.start_time, now));
        if status == 0 {
            return self.clear();
        }
        let count = self.unrecovered(now).map_or(0, |crash| crash.count).saturating_add(1);
        let was_restarted = after_exit == AfterExit::Restarts;
        let recovery_time = (2 * run_time).clamp(MIN_RECOVERY_TIME, MAX_RECOVERY_TIME);
        let recovers_at = if was_restarted { Some(now + recovery_time) } else { None };
        self.latest = Some(Crash { status, count, recovers_at, was_restarted });
    }

    /// Records that a shutdown or a power cut has ended the job, which can then no longer recover.
    pub(super) fn record_stop(&mut self, now: Duration) {
        self.latest = self.unrecovered(now).map(|crash| Crash { recovers_at: None, ..crash });
    }

    pub(super) fn clear(&mut self) {
        self.latest = None;
    }

    /// Returns the latest crash, unless the job has recovered from it.
    pub(super) fn unrecovered(&self, now: Duration) -> Option<Crash> {
        self.latest.filter(|crash| crash.recovers_at.is_none_or(|time| now < time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records exits, each as (second, status, what follows), and returns the number of crashes in a row
    /// from which the job has not recovered at the second `now`.
    fn count(exits: &[(u64, i32, AfterExit)], now: u64) -> u32 {
        let mut tracker = CrashTracker::default();
        for &(second, status, after_exit) in exits {
            tracker.record_exit(status, after_exit, Duration::from_secs(second));
        }
        tracker.unrecovered(Duration::from_secs(now)).map_or(0, |crash| crash.count)
    }

    #[test]
    fn a_restarted_job_recovers_by_running_for_twice_as_long_as_before() {
        use AfterExit::Restarts;
        assert_eq!(count(&[(1, 1, Restarts), (2, 1, Restarts)], 11), 2);
        assert_eq!(count(&[(1, 1, Restarts), (2, 1, Restarts)], 12), 0);
        assert_eq!(count(&[(20, 1, Restarts), (40, 1, Restarts)], 79), 2);
        assert_eq!(count(&[(1, 1, Restarts), (500, 1, Restarts)], 501), 1);
        assert_eq!(count(&[(1, 1, Restarts), (2, 0, Restarts)], 3), 0);
    }

    #[test]
    fn a_stop_is_no_crash_and_hides_none() {
        use AfterExit::{Restarts, StaysDown, WasStopped};
        assert_eq!(count(&[(1, 143, WasStopped)], 2), 0);
        assert_eq!(count(&[(1, 1, StaysDown)], 1000), 1);
        assert_eq!(count(&[(1, 1, Restarts), (2, 143, WasStopped)], 1000), 1);
        assert_eq!(count(&[(1, 1, Restarts), (30, 143, WasStopped)], 31), 0);
    }
}
