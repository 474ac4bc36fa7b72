//! Keeps the cached pass of a test from being used after that test has failed.
//!
//! The store records a test's failures, and its passes since then, in a [`FailureHistory`]. This module
//! updates those histories during a run, and checks cached passes against them. Each test has two
//! histories, because there are two ways to find its cached pass:
//!
//! - The *spec history* is named after the spec, the Nix file that describes the test. It is keyed
//!   by the test's *alias key*, a hash of the derivation as the evaluator wrote it and of the lock
//!   file. It still applies when an input that is not reproducible has been rebuilt to other bytes.
//! - The *input history* is keyed by the built inputs. It still applies after an edit that leaves
//!   those inputs as they were, such as a new case or a comment in a source file.
//!
//! Failures are recorded for each *part* of a test. A part is a case (a named scenario) or a step (one
//! piece of the test's Python).

use std::collections::HashSet;

use parking_lot::Mutex;
use store_core::{Derivation, FailureHistory, HistoryKey, Outputs, Result, Store, StorePath};

use crate::Builder;
use crate::ready::ReadyDerivation;

/// A step or a case of a test, identified by its names in the two histories. The default value stands
/// for the whole of a test that has no steps or cases.
#[derive(Clone, Default)]
pub struct TestPart {
    /// The part's name in the spec history: its position in the spec, such as "step 3".
    pub position: String,
    /// The part's name in the input history: a hash of everything that its verdict depends on.
    pub hash: String,
}

/// The steps and cases that a cached pass consists of.
pub struct PassedParts {
    /// The key of the input history in which failures of these parts are recorded.
    pub input_history: HistoryKey,
    /// The [`TestPart::hash`] of each part.
    pub hashes: HashSet<String>,
}

/// Records the passes and failures of one run of a test in both of its histories.
pub struct FailureRecorder<'a> {
    store: &'a Store,
    /// The keys of the spec history and of the input history, in that order.
    keys: [HistoryKey; 2],
    /// The hashes of the parts that have failed in this run. With `--repeat`, one run executes each
    /// part many times.
    failed: Mutex<HashSet<String>>,
}

impl<'a> FailureRecorder<'a> {
    pub(crate) fn new(store: &'a Store, keys: [HistoryKey; 2]) -> Self {
        Self { store, keys, failed: Mutex::default() }
    }

    /// Records that `part` has failed. Do not call this for a fault of the host or for an interrupt.
    pub fn record_failure(&self, part: &TestPart) -> Result<()> {
        let mut failed = self.failed.lock();
        if failed.insert(part.hash.clone()) {
            self.update_histories(part, FailureHistory::add_failure)?;
        }
        Ok(())
    }

    /// Records that `part` has passed, unless it has also failed in this run.
    pub fn record_pass(&self, part: &TestPart) -> Result<()> {
        let failed = self.failed.lock();
        if !failed.contains(&part.hash) {
            self.update_histories(part, FailureHistory::add_pass)?;
        }
        Ok(())
    }

    /// Returns how many times in a row `parts` have passed since one of them failed. Returns `None` if
    /// none has failed, or if they have passed often enough since then to be trusted again.
    pub fn passes_since_failure(&self, parts: &[TestPart]) -> Result<Option<u32>> {
        let [spec_key, input_key] = &self.keys;
        let spec_history = self.store.cache().failure_history(spec_key)?;
        let input_history = self.store.cache().failure_history(input_key)?;
        let by_position = spec_history
            .passes_since_failure(|name| parts.iter().any(|part| part.position == name));
        let by_hash =
            input_history.passes_since_failure(|name| parts.iter().any(|part| part.hash == name));
        Ok([by_position, by_hash].into_iter().flatten().min())
    }

    fn update_histories(
        &self,
        part: &TestPart,
        change: fn(&mut FailureHistory, &str),
    ) -> Result<()> {
        for (key, name) in self.keys.iter().zip([&part.position, &part.hash]) {
            self.store.cache().update_failure_history(key, |history| change(history, name))?;
        }
        Ok(())
    }
}

/// Returns the keys of a test's spec history and input history, or `None` if `ready` is not a test.
pub(crate) fn history_keys(
    builder: &Builder,
    ready: &ReadyDerivation,
) -> Result<Option<[HistoryKey; 2]>> {
    let Some(alias_key) = &ready.test_alias_key else { return Ok(None) };
    let input_key = builder
        .builtin(&ready.resolved)?
        .and_then(|builtin| builtin.input_history(&ready.resolved))
        .unwrap_or_else(|| HistoryKey::of(&ready.cache_key));
    Ok(Some([HistoryKey::of(alias_key), input_key]))
}

/// Whether a test's spec history has a failure that later passes have not yet cleared.
pub(crate) fn spec_has_failed(builder: &Builder, alias_key: &StorePath) -> Result<bool> {
    Ok(builder.store.cache().failure_history(&HistoryKey::of(alias_key))?.has_open_failure())
}

/// Returns the parts of `pass`, which is the result of `test` that is cached under `cache_key`.
pub(crate) fn passed_parts(
    builder: &Builder,
    test: &Derivation,
    cache_key: &StorePath,
    pass: &Outputs,
) -> Result<PassedParts> {
    if let Some(builtin) = builder.builtin(test)?
        && let Some(parts) = builtin.passed_parts(pass)?
    {
        return Ok(parts);
    }
    Ok(PassedParts {
        input_history: HistoryKey::of(cache_key),
        hashes: [TestPart::default().hash].into(),
    })
}

/// Whether neither history has an uncleared failure that contradicts `pass`.
pub(crate) fn is_pass_trusted(
    builder: &Builder,
    alias_key: &StorePath,
    pass: &PassedParts,
) -> Result<bool> {
    let input_history = builder.store.cache().failure_history(&pass.input_history)?;
    let passes = input_history.passes_since_failure(|hash| pass.hashes.contains(hash));
    Ok(passes.is_none() && !spec_has_failed(builder, alias_key)?)
}
