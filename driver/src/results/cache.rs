//! Caches the results of single cases, so that a later run of a test repeats only what has not
//! passed.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python.
//!
//! The last failure of each step is kept too. That lets `--debug` open its prompt before a failing
//! step without running that step again.

use std::collections::BTreeSet;
use std::path::Path;

use store_core::{CacheEntry, Error, HashedFiles, Result, ScratchDirectory};
use store_vmimage::Snapshot;

use super::output::copy_directory;
use super::{RESULT_DIRECTORY, StepFailure};
use crate::case_tree::SETUP_CASE;
use crate::context::TestContext;
use crate::report::TestReport;

/// The cache entry that holds the [`LastFailure`] of a step that has ever failed.
struct LastFailureEntry;

impl CacheEntry for LastFailureEntry {
    const KIND: &str = "failed-step";
    /// The hash of everything that decides whether the step passes, written as a store path.
    type Key = str;
    type Value = LastFailure;
}

/// The message and the script's line with which a step last failed, or `None` if it has passed
/// since.
type LastFailure = Option<(String, Option<usize>)>;

/// The cached results of one test's cases and steps.
pub(crate) struct CaseCache<'a> {
    context: &'a TestContext<'a>,
}

impl<'a> CaseCache<'a> {
    pub(super) fn new(context: &'a TestContext<'a>) -> Self {
        Self { context }
    }

    /// Returns the report of a case's cached pass, and a scratch directory with a copy of its
    /// files.
    pub(super) fn load_pass(&self, case: usize) -> Result<Option<(TestReport, ScratchDirectory)>> {
        let TestContext { job, tree, .. } = self.context;
        let description = format!("the case {}", tree.cases[case].name);
        let Some(object) = job.cached_object(&tree.case_key(case).path(), &description)? else {
            return Ok(None);
        };
        let directory = job.store.real_path(&object);
        let scratch = job.store.scratch()?;
        let Ok(report) = TestReport::read(&directory) else { return Ok(None) };
        copy_directory(&directory, &scratch.join(RESULT_DIRECTORY))?;
        Ok(Some((report, scratch)))
    }

    /// Caches the files in `directory` as the result of a case that has passed.
    pub(super) fn store_pass(&self, case: usize, directory: &Path) -> Result<()> {
        let TestContext { job, tree, settings, .. } = self.context;
        // Under `--repeat`, a case may still fail in one of its other runs.
        let is_repeated = settings.repeat.is_some() && case != SETUP_CASE;
        // A test without cases is cached only as a whole, like any other derivation.
        if !tree.has_cases() || !self.context.is_cacheable() || is_repeated {
            return Ok(());
        }
        let object = job.store.add_source("vm-case", HashedFiles::read(directory, None)?)?;
        self.context.protect_private_data(&object)?;
        job.cache_object(&tree.case_key(case).path(), &object)
    }

    /// Returns the failure of the first step after `testScript` that failed when it last ran in
    /// `case`.
    pub(super) fn load_failure(&self, case: usize) -> Option<StepFailure> {
        let tree = &self.context.tree;
        tree.steps_of(case)[1..].iter().find_map(|&step| {
            let (message, line) = self.last_failure(step)?;
            Some(StepFailure::new(tree, step, Error::failure(message), line))
        })
    }

    /// Removes the last failure of a step that has now passed.
    pub(crate) fn clear_failure(&self, step: usize) {
        if self.last_failure(step).is_some() {
            self.set_last_failure(step, &None);
        }
    }

    /// Removes the cached passes and the snapshots that a failure of `failed_cases` contradicts, so
    /// that they are neither used nor uploaded. If a step is to blame, that includes every case
    /// that contains the step, and every snapshot that was taken after it.
    pub(super) fn invalidate(
        &self,
        failed_cases: &BTreeSet<usize>,
        failure: &StepFailure,
    ) -> Result<()> {
        let TestContext { job, tree, .. } = self.context;
        if !tree.has_cases() {
            return Ok(());
        }
        let is_affected =
            |step: usize| failure.is_step_to_blame && tree.steps[step].path.contains(&failure.step);
        for case in 0..tree.cases.len() {
            if failed_cases.contains(&case) || is_affected(tree.cases[case].last_step) {
                job.store.cache().invalidate(&tree.case_key(case).path())?;
            }
        }
        for step in 0..tree.steps.len() {
            if is_affected(step) {
                Snapshot::revoke(job.store, &tree.steps[step].keys.snapshot)?;
            }
        }
        if failure.is_step_to_blame {
            let details = &failure.details;
            self.set_last_failure(failure.step, &Some((details.message.clone(), details.line)));
        }
        Ok(())
    }

    fn last_failure(&self, step: usize) -> LastFailure {
        self.context.job.store.cache().get::<LastFailureEntry>(&self.failure_key(step)).flatten()
    }

    fn set_last_failure(&self, step: usize, failure: &LastFailure) {
        self.context.job.store.cache().put::<LastFailureEntry>(&self.failure_key(step), failure);
    }

    fn failure_key(&self, step: usize) -> String {
        self.context.tree.steps[step].keys.verdict.path().to_string()
    }
}
