//! Fixtures that the unit tests of several modules share. None of them needs a store or a machine.
//!
//! A *case* is one scenario of a test, written as a list of *steps*, each of which is a piece of
//! Python. A test's steps form a *tree*: the root is its setup script, and each case is a path from
//! the root.

use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use store_builder::{Progress, ProgressTask};
use tempfile::TempDir;

use crate::case_tree::{CaseSpec, CaseTree, StepKeys};
use crate::logs::BranchLog;

/// Creates a case from its steps, which are separated by spaces.
pub(crate) fn case_spec(name: &str, steps: &str, timeout: Option<u64>) -> CaseSpec {
    CaseSpec { name: name.into(), steps: steps.split(' ').map(String::from).collect(), timeout }
}

/// Builds a tree whose cache keys depend only on the texts of the steps.
pub(crate) fn tree_of_specs(test_script: &str, specs: &[CaseSpec]) -> CaseTree {
    let next_keys =
        |keys: &StepKeys, text: &str| Ok(StepKeys { verdict: keys.verdict.with(text), ..*keys });
    CaseTree::new(test_script, specs, StepKeys::default(), next_keys).unwrap()
}

/// Builds a tree from cases that are each given as their steps, separated by spaces.
pub(crate) fn tree_of(test_script: &str, cases: &[&str]) -> CaseTree {
    let specs: Vec<_> = cases.iter().map(|steps| case_spec(steps, steps, None)).collect();
    tree_of_specs(test_script, &specs)
}

/// A log in a temporary directory, which keeps the lines that it would show.
pub(crate) struct CapturedLog {
    pub log: BranchLog,
    shown: Arc<ShownLines>,
    _directory: TempDir,
}

#[derive(Default)]
struct ShownLines(Mutex<Vec<String>>);

impl Progress for ShownLines {
    fn queued(&self, _task: &ProgressTask) {}
    fn printed(&self, _task: &ProgressTask, _lines: &str) {}
    fn started(&self, _task: &ProgressTask) {}
    fn finished(&self, _task: &ProgressTask) {}
    fn note(&self, line: &str) {
        self.0.lock().push(line.trim_start_matches("test> ").to_owned());
    }
}

impl CapturedLog {
    /// Returns a merged log whose clock stands still at midnight.
    pub(crate) fn merged_log(&self) -> Arc<crate::logs::MergedLog> {
        let clock = Arc::new(crate::clock::NetworkClock::from_host());
        clock.stop_at(std::time::Duration::ZERO);
        Arc::new(crate::logs::MergedLog::new(&self.log, clock).unwrap())
    }

    pub(crate) fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let shown = Arc::new(ShownLines::default());
        let log = BranchLog::new(shown.clone(), "test", directory.path(), false);
        Self { log, shown, _directory: directory }
    }

    /// Returns the lines that were shown, without their label.
    pub(crate) fn shown(&self) -> Vec<String> {
        self.shown.0.lock().clone()
    }

    /// Returns the contents of a log file.
    pub(crate) fn read(&self, relative_path: &str) -> String {
        fs::read_to_string(self.log.directory.join(relative_path)).unwrap()
    }
}
