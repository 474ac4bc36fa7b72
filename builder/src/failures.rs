//! Connects tests to their [`FailureHistory`]: records how runs end, and checks cached passes.
//!
//! Each test has two histories, because there are two ways to find its cached pass:
//!
//! - The *spec history* is keyed by the test's *shortcut*, which is the cache key of the unresolved
//!   derivation and the lock file. It still applies when an input that is not reproducible has been rebuilt to other bytes.
//! - The *input history* is keyed by the built inputs. It still applies after an edit that leaves
//!   those inputs as they were, such as a new case or a comment in a source file.

use std::collections::HashSet;
use std::sync::Mutex;

use store_core::{Derivation, FailureHistory, HistoryKey, Outputs, Result, Store, StorePath};

use crate::attempt::Ready;
use crate::{Builder, held};

/// A step or a case of a test, by its names in the two histories. The default is the whole of a test
/// that has no parts.
#[derive(Clone, Default)]
pub struct TestPart {
    /// Its place in the spec, such as "step 3".
    pub position: String,
    /// A hash of everything that its verdict depends on.
    pub hash: String,
}

/// The parts that a cached pass is made of.
pub struct PassedParts {
    pub input_history: HistoryKey,
    /// The [`TestPart::hash`] of each.
    pub hashes: HashSet<String>,
}

/// Records the passes and failures of one run of a test.
pub struct Recorder<'a> {
    store: &'a Store,
    /// The spec history and the input history.
    keys: [HistoryKey; 2],
    /// The hashes of the parts that have failed in this run, which may repeat each part many times.
    failed: Mutex<HashSet<String>>,
}

impl<'a> Recorder<'a> {
    pub(crate) fn new(store: &'a Store, keys: [HistoryKey; 2]) -> Self {
        Self { store, keys, failed: Mutex::default() }
    }

    /// Call this only for a failure of the test itself, not for a host fault or an interrupt.
    pub fn record_failure(&self, part: &TestPart) -> Result<()> {
        let mut failed = held(&self.failed);
        if failed.insert(part.hash.clone()) {
            self.update(part, FailureHistory::add_failure)?;
        }
        Ok(())
    }

    /// A pass does not count if the same part has also failed in this run.
    pub fn record_pass(&self, part: &TestPart) -> Result<()> {
        let failed = held(&self.failed);
        if !failed.contains(&part.hash) {
            self.update(part, FailureHistory::add_pass)?;
        }
        Ok(())
    }

    /// Returns how many times in a row `parts` have passed since one of them failed, or `None` if a
    /// pass of theirs can be trusted.
    pub fn passes_since_failure(&self, parts: &[TestPart]) -> Result<Option<u32>> {
        let [spec_history, input_history] = &self.keys;
        let by_position = (self.store.failure_history(spec_history)?)
            .passes_since_failure(|name| parts.iter().any(|part| part.position == name));
        let by_hash = (self.store.failure_history(input_history)?)
            .passes_since_failure(|name| parts.iter().any(|part| part.hash == name));
        Ok(by_position.into_iter().chain(by_hash).min())
    }

    fn update(&self, part: &TestPart, change: fn(&mut FailureHistory, &str)) -> Result<()> {
        for (key, name) in self.keys.iter().zip([&part.position, &part.hash]) {
            self.store.update_failure_history(key, |history| change(history, name))?;
        }
        Ok(())
    }
}

impl Builder {
    /// Returns the keys of a test's spec history and input history. `key` is the path of `resolved`.
    pub(crate) fn history_keys(
        &self,
        shortcut: &StorePath,
        resolved: &Derivation,
        key: &StorePath,
    ) -> Result<[HistoryKey; 2]> {
        let own = self.builtin(resolved)?.and_then(|builtin| builtin.input_history(resolved));
        Ok([HistoryKey::of(shortcut), own.unwrap_or_else(|| HistoryKey::of(key))])
    }

    /// Like [`Self::history_keys`]. Returns `None` unless `ready` is a test.
    pub(crate) fn history_keys_of(&self, ready: &Ready) -> Result<Option<[HistoryKey; 2]>> {
        let shortcut = ready.shortcut.as_ref();
        shortcut
            .map(|shortcut| self.history_keys(shortcut, &ready.resolved, &ready.key))
            .transpose()
    }

    /// Whether a test's spec history has an open failure.
    pub(crate) fn spec_has_failed(&self, shortcut: &StorePath) -> Result<bool> {
        Ok(self.store.failure_history(&HistoryKey::of(shortcut))?.has_open_failure())
    }

    /// Returns what the pass of `test` that is cached under `key` is made of.
    pub(crate) fn passed_parts(
        &self,
        test: &Derivation,
        key: &StorePath,
        pass: &Outputs,
    ) -> Result<PassedParts> {
        let own = self.builtin(test)?.map(|builtin| builtin.passed_parts(pass)).transpose()?;
        Ok(own.flatten().unwrap_or_else(|| PassedParts {
            input_history: HistoryKey::of(key),
            hashes: [TestPart::default().hash].into(),
        }))
    }

    /// Whether no open failure in either history contradicts a pass.
    pub(crate) fn is_trusted(&self, shortcut: &StorePath, pass: &PassedParts) -> Result<bool> {
        let input_history = self.store.failure_history(&pass.input_history)?;
        let passes = input_history.passes_since_failure(|hash| pass.hashes.contains(hash));
        Ok(passes.is_none() && !self.spec_has_failed(shortcut)?)
    }

    /// Removes a failed test's cached passes, so that they are not pushed or exported. Besides the pass
    /// under `key`, `shortcut` may point to a pass under an older key, if an input was garbage-collected
    /// and rebuilt to different bytes.
    pub(crate) fn drop_passes(&self, shortcut: &StorePath, key: &StorePath) -> Result<()> {
        if let Some(earlier_key) = self.store.outcome(shortcut)?.and_then(|outcome| outcome.via) {
            self.store.remove_realisation(&earlier_key)?;
        }
        self.store.remove_realisation(key)
    }
}
