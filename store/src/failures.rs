//! Records which inputs have failed, so that no earlier or lucky pass on them is trusted.
//!
//! A failure stays open until the same inputs have passed [`REQUIRED_PASSES`] times in a row. Callers
//! check the history whenever they are about to use a cached pass, wherever that pass came from.
//! Histories from several hosts can be merged in any order, and no host's clock has to be right.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::store::{FAILURES, object_named};
use crate::{Error, Result, Store, StorePath, build_text_path, files};

/// How many passes in a row it takes before inputs that have failed are cached again.
pub const REQUIRED_PASSES: u32 = 10;
/// A history keeps this many failures, and drops the oldest beyond that.
const MAX_FAILURES: usize = 10_000;
const KEY_NAME: &str = "failures";

/// The name of a [`FailureHistory`], in a store and in binary caches.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HistoryKey(StorePath);

impl HistoryKey {
    /// Returns the key for the failures of whatever `cache_key` stands for. The key is a bare hash,
    /// so pushing a history does not reveal the name of a test.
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
pub struct FailureHistory(Vec<Failure>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Failure {
    /// Microseconds since the epoch. Together with `part`, it identifies the failure on all hosts.
    time: u64,
    /// Which step or case of the test failed. It is empty for something that has no parts.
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
        self.merge(&Self(vec![Failure { time, part: part.to_owned(), passes: 0 }]));
    }

    pub fn add_pass(&mut self, part: &str) {
        for failure in &mut self.0 {
            if failure.part == part && failure.passes < REQUIRED_PASSES {
                failure.passes += 1;
            }
        }
    }

    /// Adds what another host knows. A pass counts only against the failures that its host knew of,
    /// so an old pass that arrives late never hides a failure.
    pub fn merge(&mut self, other: &Self) {
        let mut merged = BTreeMap::new();
        for Failure { time, part, passes } in self.0.iter().chain(&other.0) {
            let known = merged.entry((*time, part.clone())).or_insert(0);
            *known = (*passes).max(*known);
        }
        let excess = merged.len().saturating_sub(MAX_FAILURES);
        let kept = merged.into_iter().skip(excess);
        self.0 = kept.map(|((time, part), passes)| Failure { time, part, passes }).collect();
    }
}

impl Store {
    /// Returns an empty history if nothing has failed under `key`.
    pub fn failure_history(&self, key: &HistoryKey) -> Result<FailureHistory> {
        let file = self.file(FAILURES, &key.0);
        let Some(text) = files::read_optional(&file)? else { return Ok(FailureHistory::default()) };
        serde_json::from_slice(&text).map_err(|cause| {
            Error::host(format!("the failure history {} is damaged: {cause}", file.display()))
                .hint("delete that file, and run the test with --rerun")
        })
    }

    /// Applies `change` to a history, and writes the history back if it has changed.
    pub fn update_failure_history(
        &self,
        key: &HistoryKey,
        change: impl FnOnce(&mut FailureHistory),
    ) -> Result<()> {
        if self.is_exiting.load(Ordering::SeqCst) {
            return Ok(());
        }
        let _lock = self.lock(&key.0.to_basename())?;
        let before = self.failure_history(key)?;
        let mut after = before.clone();
        change(&mut after);
        if after == before {
            return Ok(());
        }
        let text = serde_json::to_vec(&after).expect("a history is plain data");
        files::create_folder(&self.root().join(FAILURES))?;
        files::write_atomically(&self.file(FAILURES, &key.0), &text)
    }

    /// Leaves all histories as they are from now on. An interrupted process calls this before it kills
    /// its sandboxes, because the threads that wait for those would take their deaths for failures.
    pub fn stop_recording_failures(&self) {
        self.is_exiting.store(true, Ordering::SeqCst);
    }

    /// Returns the keys of all the histories in this store.
    pub fn failure_history_keys(&self) -> Result<Vec<HistoryKey>> {
        let names = self.names_in(FAILURES)?;
        Ok(names.iter().filter_map(|name| HistoryKey::from_path(object_named(name)?)).collect())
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
            FailureHistory(vec![Failure { time: 1, part: "a".into(), passes: 0 }]);
        let (mut one_way, mut other_way) = (closed.clone(), from_slow_clock.clone());
        one_way.merge(&from_slow_clock);
        other_way.merge(&closed);
        assert_eq!(one_way, other_way);
        assert_eq!(one_way.passes_since_failure(|_| true), Some(0));
    }

    #[test]
    fn a_full_history_drops_its_oldest_failure_for_a_new_one() {
        let future =
            |number| Failure { time: u64::MAX / 2 + number, part: "old".into(), passes: 10 };
        let mut history = FailureHistory((0..MAX_FAILURES as u64).map(future).collect());
        history.add_failure("new");
        assert_eq!(history.0.len(), MAX_FAILURES);
        assert_eq!(history.passes_since_failure(|part| part == "new"), Some(0));
    }
}
