//! Records what one branch of a test does and when, for the report.
//!
//! A *branch* is one network of machines and one Python process, which run some of a test's cases.
//! A *case* is one scenario of the test.
//!
//! The timeline has an entry for each call that the Python script makes, such as `succeed`. It has
//! the results of the script's `with subtest(…)` blocks, and the events of *watches*, which are
//! breakpoints that the script has set. It also keeps the time that counts towards a case's
//! timeout.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use store_core::{Error, Result};

use crate::logs::{BranchLog, MergedLog, abbreviate};
use crate::report::{CallRecord, SUBTEST_CALL, SubtestResult, TestOutcome, WatchEventRecord};

/// After this many entries, only failed calls are recorded, up to twice this number.
const MAX_ENTRIES: usize = 100_000;
/// Further events of watches are not recorded.
const MAX_WATCH_EVENTS: usize = 5000;
/// A longer subject of a call, such as a command, is cut off.
const MAX_SUBJECT_CHARACTERS: usize = 4096;

/// The source of the script's calls in the merged log. No machine can have this name.
const SCRIPT_SOURCE: &str = "(script)";

/// The timeline of one branch. Its methods may be called from any thread.
pub(crate) struct Timeline<'a> {
    log: &'a BranchLog,
    merged_log: Arc<MergedLog>,
    state: Mutex<TimelineState>,
}

struct TimelineState {
    record: TimelineRecord,
    /// The instant at which `record.elapsed` was correct.
    elapsed_as_of: Instant,
}

/// The contents of a timeline at one moment. A snapshot of the network holds them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TimelineRecord {
    pub elapsed: Duration,
    pub calls: Vec<CallRecord>,
    /// The subtests, and the tests that the script has imported from JUnit files.
    pub subtests: Vec<SubtestResult>,
    pub watch_events: Vec<WatchEventRecord>,
}

impl<'a> Timeline<'a> {
    pub(crate) fn new(log: &'a BranchLog, merged_log: Arc<MergedLog>) -> Self {
        let state =
            TimelineState { record: TimelineRecord::default(), elapsed_as_of: Instant::now() };
        Self { log, merged_log, state: Mutex::new(state) }
    }

    /// Shows the user that a call has begun, and returns its entry, which is to be passed to
    /// [`Self::end`]. `machine` is empty for a call that belongs to no single machine.
    pub(crate) fn begin(
        &self,
        machine: &str,
        call: &str,
        subject: &str,
        line: Option<usize>,
    ) -> CallRecord {
        let separator = if machine.is_empty() { "" } else { ": " };
        let text = format!("{machine}{separator}{call} {}", abbreviate(subject));
        self.log.show(text.trim_end());
        self.merged_log.add(SCRIPT_SOURCE, text.trim_end());
        CallRecord {
            machine: machine.to_owned(),
            call: call.to_owned(),
            subject: subject.chars().take(MAX_SUBJECT_CHARACTERS).collect(),
            line,
            location: None,
            start: self.elapsed().as_secs_f64(),
            seconds: 0.0,
            passed: false,
        }
    }

    /// Records a call that has ended. `failure` is its error message, if it has failed.
    pub(crate) fn end(&self, mut entry: CallRecord, failure: Option<&str>) {
        entry.seconds = self.elapsed().as_secs_f64() - entry.start;
        entry.passed = failure.is_none();
        if let Some(failure) = failure {
            self.merged_log
                .add(SCRIPT_SOURCE, &format!("{} failed: {}", entry.call, abbreviate(failure)));
        }
        if entry.call == SUBTEST_CALL {
            self.add_subtests([SubtestResult {
                suite: None,
                case: None,
                class: None,
                name: entry.subject.clone(),
                seconds: entry.seconds,
                outcome: if entry.passed { TestOutcome::Passed } else { TestOutcome::Failed },
                message: failure.unwrap_or_default().to_owned(),
            }]);
        }
        let limit = if entry.passed { MAX_ENTRIES } else { 2 * MAX_ENTRIES };
        let calls = &mut self.state.lock().record.calls;
        if calls.len() < limit {
            calls.push(entry);
        }
    }

    pub(crate) fn add_subtests(&self, subtests: impl IntoIterator<Item = SubtestResult>) {
        self.state.lock().record.subtests.extend(subtests);
    }

    pub(crate) fn add_watch_events(&self, events: impl Iterator<Item = WatchEventRecord>) {
        let recorded = &mut self.state.lock().record.watch_events;
        recorded.extend(events.take(MAX_WATCH_EVENTS - recorded.len()));
    }

    /// Returns the time since the timeline began.
    pub(crate) fn elapsed(&self) -> Duration {
        let state = self.state.lock();
        state.record.elapsed + state.elapsed_as_of.elapsed()
    }

    /// Sets the timeline's time, such as to leave out the time that a snapshot has taken.
    pub(crate) fn set_elapsed(&self, elapsed: Duration) {
        let mut state = self.state.lock();
        state.record.elapsed = elapsed;
        state.elapsed_as_of = Instant::now();
    }

    /// Returns a copy of the contents, with the calls and the events sorted by their times.
    pub(crate) fn record(&self) -> TimelineRecord {
        let elapsed = self.elapsed();
        let mut record = TimelineRecord { elapsed, ..self.state.lock().record.clone() };
        record.calls.sort_by(|left, right| left.start.total_cmp(&right.start));
        record.watch_events.sort_by(|left, right| left.time.total_cmp(&right.time));
        record
    }

    /// Replaces the contents, and goes on from their time.
    pub(crate) fn restore(&self, record: TimelineRecord) {
        *self.state.lock() = TimelineState { record, elapsed_as_of: Instant::now() };
    }

    /// Removes the contents, and starts again at time zero.
    pub(crate) fn clear(&self) {
        self.restore(TimelineRecord::default());
    }

    /// Of the calls that belong to a machine, returns the one that has ended last.
    pub(crate) fn last_machine_call(&self) -> Option<CallRecord> {
        self.state.lock().record.calls.iter().rfind(|call| !call.machine.is_empty()).cloned()
    }

    /// Fails if any test that the script has imported from a JUnit file has failed.
    pub(crate) fn check_imported_tests(&self) -> Result<()> {
        let subtests = &self.state.lock().record.subtests;
        let failed: Vec<_> = subtests
            .iter()
            .filter(|test| test.suite.is_some() && test.outcome == TestOutcome::Failed)
            .collect();
        if failed.is_empty() {
            return Ok(());
        }
        let mut message = format!("{} of the imported tests failed:", failed.len());
        for test in failed.iter().take(10) {
            message += &format!("\n  {}: {}", test.name, abbreviate(&test.message));
        }
        Err(Error::failure(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::CapturedLog;

    #[test]
    fn a_failed_subtest_is_recorded_but_only_an_imported_one_fails_the_step() {
        let captured = CapturedLog::new();
        let timeline = Timeline::new(&captured.log, captured.merged_log());
        let subtest = timeline.begin("", SUBTEST_CALL, "login", None);
        timeline.end(timeline.begin("client", "succeed", "false", Some(3)), Some("status 1"));
        timeline.end(subtest, Some("caught by the script"));
        assert_eq!(captured.shown(), ["subtest login", "client: succeed false"]);
        assert_eq!(timeline.last_machine_call().unwrap().subject, "false");
        assert!(timeline.check_imported_tests().is_ok());

        let mut imported = timeline.record().subtests.remove(0);
        imported.suite = Some("client: results.xml".into());
        timeline.add_subtests([imported]);
        let message = timeline.check_imported_tests().unwrap_err().message;
        assert_eq!(message, "1 of the imported tests failed:\n  login: caught by the script");
    }
}
