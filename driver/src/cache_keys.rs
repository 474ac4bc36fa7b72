//! Derives the cache keys of a test's steps from the test's derivation.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python.
//!
//! Each step has two keys: one for its verdict (passed or failed), and one for the snapshot of the
//! machines after it. Both are computed from the keys of the step before it and from its own text.
//! An edit to one case therefore leaves the cached results and snapshots of the other cases valid.

use store_builder::BuildJob;
use store_core::{Derivation, HistoryKey, Result};
use store_vmimage::CacheKey;

use crate::case_tree::{CaseSpec, CaseTree, StepKeys, normalise_script};
use crate::context::parse_attribute;

/// The attributes of a test's derivation that [`shared_attributes`] leaves out. `testScript` and
/// `cases` enter the keys step by step. The other attributes in this list cannot change a verdict.
const UNSHARED_ATTRIBUTES: [&str; 7] =
    ["testScript", "cases", "name", "testName", "out", "cache", "interactive"];

/// Builds the tree of steps, with their cache keys, for the test that `job` realises.
///
/// `host_key` identifies the hosts on which a snapshot can be restored.
///
/// `serves_forks` is set for the command `store forks`, which runs only `testScript` and then gives
/// copies of the machines to other tools. The cases are then left out, and an empty `testScript` is
/// replaced by `start_all()`.
pub(crate) fn build_case_tree(
    job: &BuildJob<'_>,
    host_key: CacheKey,
    serves_forks: bool,
) -> Result<CaseTree> {
    let cases: Vec<CaseSpec> =
        if serves_forks { Vec::new() } else { parse_attribute(job, "cases")? };
    let mut script = job.attribute("testScript")?;
    if serves_forks && script.trim().is_empty() {
        script = "start_all()";
    }
    let takes_snapshots = !cases.is_empty() || serves_forks;
    let next_keys = |previous: &StepKeys, text: &str| {
        let verdict = previous.verdict.with(text);
        if !takes_snapshots {
            return Ok(StepKeys { verdict, ..*previous });
        }
        let inputs = &job.derivation.input_sources;
        Ok(StepKeys {
            verdict,
            snapshot: previous.snapshot.with_contents(job.store, inputs, text)?,
        })
    };
    let host_keys = StepKeys { verdict: CacheKey::default(), snapshot: host_key };
    let initial_keys = next_keys(&host_keys, &shared_attributes(&job.derivation))?;
    CaseTree::new(script, &cases, initial_keys, next_keys)
}

/// Returns the key of the history in which the failures of a test's steps and cases are recorded.
///
/// Tests that have the same machines and the same `testScript` can share cases, so they share a
/// history.
pub(crate) fn input_history(test: &Derivation) -> HistoryKey {
    let script = String::from_utf8_lossy(test.variable("testScript").unwrap_or_default());
    let key = CacheKey::default().with(&(shared_attributes(test), normalise_script(&script)));
    HistoryKey::of(&key.path())
}

/// Returns, as one text, the attributes that every step of a test depends on. A new attribute is
/// included unless it is added to [`UNSHARED_ATTRIBUTES`].
fn shared_attributes(test: &Derivation) -> String {
    let shared = test
        .env
        .iter()
        .filter(|(name, _)| UNSHARED_ATTRIBUTES.iter().all(|unshared| *name != unshared));
    shared.map(|(name, value)| format!("{name}={value:?}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the history key of a small test, after one attribute has been set.
    fn history_with(name: &str, value: &str) -> store_core::StorePath {
        let mut test = Derivation::default();
        for (name, value) in [("testScript", "a\nb"), ("machines", "[]"), (name, value)] {
            test.env.insert(name.into(), value.into());
        }
        input_history(&test).path().clone()
    }

    #[test]
    fn names_cases_and_line_endings_do_not_change_the_history() {
        let original = history_with("machines", "[]");
        assert_eq!(history_with("testName", "other"), original);
        assert_eq!(history_with("cases", "[1]"), original);
        assert_eq!(history_with("testScript", "a\r\nb\n"), original);
    }

    #[test]
    fn the_script_the_machines_and_any_new_attribute_change_the_history() {
        let original = history_with("machines", "[]");
        assert_ne!(history_with("testScript", "c"), original);
        assert_ne!(history_with("machines", "[1]"), original);
        assert_ne!(history_with("futureOption", "1"), original);
    }
}
