//! Records which tests, and which commands under `store run`, have failed, so that a cached pass
//! cannot hide a flaky test.
//!
//! A failure stays *open* until the same inputs have passed [`REQUIRED_PASSES`] times in a row.
//! Callers check the history before they use a cached pass, even one from a binary cache.
//! Histories from several hosts can be merged in any order, and no host's clock has to be right.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{StorePath, build_text_path};

/// How many passes in a row it takes before inputs that have failed are cached again.
pub const REQUIRED_PASSES: u32 = 10;
/// A history keeps this many failures, and drops the oldest beyond that.
const MAX_FAILURES: usize = 10_000;
/// The name part of every [`HistoryKey`].
const KEY_NAME: &str = "failures";

/// Identifies a [`FailureHistory`], in a store and in binary caches.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HistoryKey(StorePath);

impl HistoryKey {
    /// Returns the key of the history of the test or command that has `cache_key`. The key is only
    /// a hash, so uploading a history does not reveal the name of a test.
    pub fn of(cache_key: &StorePath) -> Self {
        let path = build_text_path(KEY_NAME, cache_key.to_basename().as_bytes(), []);
        Self(path.expect("the name is valid"))
    }

    /// Returns `None` if `path` is another kind of key.
    pub fn from_path(path: StorePath) -> Option<Self> {
        (path.name() == KEY_NAME).then_some(Self(path))
    }

    pub fn path(&self) -> &StorePath {
        &self.0
    }
}

/// The failures of one test or command, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FailureHistory(Vec<RecordedFailure>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RecordedFailure {
    /// Microseconds since the epoch. Together with `part`, it identifies the failure on all hosts.
    time: u64,
    /// Which part of the test failed: one of its named scenarios (cases), or one step of its
    /// script. It is empty for a command, which has no parts.
    part: String,
    /// How many times that part has passed since, up to [`REQUIRED_PASSES`].
    passes: u32,
}

impl FailureHistory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any part has failed, and has not yet passed often enough since.
    pub fn has_open_failure(&self) -> bool {
        self.passes_since_failure(|_| true).is_some()
    }

    /// Returns how many times in a row the selected parts have passed since one of them failed, or
    /// `None` if they have no open failure.
    pub fn passes_since_failure(&self, is_selected: impl Fn(&str) -> bool) -> Option<u32> {
        let open = self.0.iter().filter(|failure| failure.passes < REQUIRED_PASSES);
        open.filter(|failure| is_selected(&failure.part)).map(|failure| failure.passes).min()
    }

    pub fn add_failure(&mut self, part: &str) {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        // The new failure must sort last even if this host's clock is behind.
        let time = self.0.last().map_or(now, |last| now.max(last.time.saturating_add(1)));
        self.merge(&Self(vec![RecordedFailure { time, part: part.to_owned(), passes: 0 }]));
    }

    pub fn add_pass(&mut self, part: &str) {
        for failure in &mut self.0 {
            if failure.part == part && failure.passes < REQUIRED_PASSES {
                failure.passes += 1;
            }
        }
    }

    /// Merges another host's history into this one. Passes are counted per failure, on a host that
    /// already knew of that failure. So a pass from a host that had not yet heard of a failure can
    /// never close it.
    pub fn merge(&mut self, other: &Self) {
        let mut merged = BTreeMap::new();
        for RecordedFailure { time, part, passes } in self.0.iter().chain(&other.0) {
            let known = merged.entry((*time, part.clone())).or_insert(0);
            *known = (*passes).max(*known);
        }
        let excess = merged.len().saturating_sub(MAX_FAILURES);
        let kept = merged.into_iter().skip(excess);
        self.0 =
            kept.map(|((time, part), passes)| RecordedFailure { time, part, passes }).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_passes(mut history: FailureHistory, part: &str, passes: u32) -> FailureHistory {
        for _ in 0..passes {
            history.add_pass(part);
        }
        history
    }

    fn failed(part: &str) -> FailureHistory {
        let mut history = FailureHistory::default();
        history.add_failure(part);
        history
    }

    #[test]
    fn a_failure_is_open_until_its_own_part_has_passed_ten_times_in_a_row() {
        let mut history = with_passes(with_passes(failed("a"), "b", 20), "a", 9);
        assert_eq!(history.passes_since_failure(|part| part == "a"), Some(9));
        assert_eq!(history.passes_since_failure(|part| part == "b"), None);
        history.add_failure("a");
        let history = with_passes(history, "a", 9);
        assert_eq!(history.passes_since_failure(|_| true), Some(9));
        assert!(!with_passes(history, "a", 1).has_open_failure());
    }

    #[test]
    fn passes_close_only_the_failures_that_their_host_knew_of() {
        let stale = failed("a");
        let mut closed = with_passes(stale.clone(), "a", REQUIRED_PASSES);
        closed.merge(&stale);
        assert!(!closed.has_open_failure());

        let from_slow_clock =
            FailureHistory(vec![RecordedFailure { time: 1, part: "a".into(), passes: 0 }]);
        let mut one_way = closed.clone();
        let mut other_way = from_slow_clock.clone();
        one_way.merge(&from_slow_clock);
        other_way.merge(&closed);
        assert_eq!(one_way, other_way);
        assert_eq!(one_way.passes_since_failure(|_| true), Some(0));
    }

    #[test]
    fn a_full_history_drops_its_oldest_failure_for_a_new_one() {
        let future = |number| RecordedFailure {
            time: u64::MAX / 2 + number,
            part: "old".into(),
            passes: 10,
        };
        let mut history = FailureHistory((0..MAX_FAILURES as u64).map(future).collect());
        history.add_failure("new");
        assert_eq!(history.0.len(), MAX_FAILURES);
        assert_eq!(history.passes_since_failure(|part| part == "new"), Some(0));
    }
}
