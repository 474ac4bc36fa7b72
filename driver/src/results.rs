//! Collects the result of each case while a test's branches run, and caches the passes.
//!
//! A test runs its Python setup script, `testScript`, and then its *cases*. A case is one scenario,
//! written as a list of *steps*, each of which is a piece of Python. Cases may share steps.
//! `testScript` alone counts as a case too, the *setup case*.
//!
//! A *branch* is one network of machines and one Python process, which run some of a test's cases.
//! A branch hands over its [`BranchOutput`] whenever cases end. When all branches are done, the
//! results are assembled into the test's output.

mod assembly;
mod cache;
mod output;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use store_builder::Verdict;
use store_core::{Error, ErrorCategory, Result, ScratchDirectory};

use self::cache::CaseCache;
pub(crate) use self::output::{BranchOutput, SavedFileSet};
use crate::case_tree::{CaseTree, SETUP_CASE, SETUP_STEP};
use crate::context::TestContext;
use crate::flakiness;
use crate::report::{Flakiness, RepeatCounts, ScriptFailure, TestReport};
use crate::tasks::{CaseRun, ForkPoint};

/// The subdirectory of [`CaseRecord::scratch`] that holds the files of the case's result.
const RESULT_DIRECTORY: &str = "result";

/// The results of one test's cases so far.
pub(crate) struct ResultCollector<'a> {
    context: &'a TestContext<'a>,
    pub cache: CaseCache<'a>,
    /// Keyed by the index of the case.
    records: Mutex<BTreeMap<usize, CaseRecord>>,
}

/// The result of one case. If the case is repeated with `--repeat`, this is its first failed run,
/// or else its first run.
#[derive(Default)]
struct CaseRecord {
    report: TestReport,
    /// `None` if the case has left no files.
    scratch: Option<ScratchDirectory>,
    failure: Option<StepFailure>,
    /// The case could not run to its end: a step that it shares has failed, or the test ended
    /// early.
    is_skipped: bool,
    /// The result is that of an earlier run of the test.
    is_cached: bool,
    run_counts: RepeatCounts,
}

/// A failure during or after one step.
#[derive(Clone)]
pub(crate) struct StepFailure {
    pub error: Error,
    /// The failure as a report shows it.
    pub details: ScriptFailure,
    pub step: usize,
    /// Is `false` if only the case has failed, for example by exceeding its timeout. The step may
    /// then still pass for other cases.
    is_step_to_blame: bool,
    /// The latest snapshot of the machines before the step.
    pub fork_point: Option<Arc<ForkPoint>>,
}

impl StepFailure {
    /// `line` is the failing line of the script. It is counted from 1, through all steps up to
    /// `step`.
    pub(crate) fn new(tree: &CaseTree, step: usize, error: Error, line: Option<usize>) -> Self {
        let position = ScriptFailure::at_line(&tree.texts_up_to(step), line);
        let details = ScriptFailure { message: error.message.clone(), ..position };
        Self { error, details, step, is_step_to_blame: true, fork_point: None }
    }

    pub(crate) fn blaming_only_the_case(self) -> Self {
        Self { is_step_to_blame: false, ..self }
    }

    /// Adds the branch's latest snapshot, unless that was taken after the failed step.
    pub(crate) fn with_fork_point(self, fork_point: Option<Arc<ForkPoint>>) -> Self {
        Self { fork_point: fork_point.filter(|point| point.step != self.step), ..self }
    }
}

impl<'a> ResultCollector<'a> {
    pub(crate) fn new(context: &'a TestContext<'a>) -> Self {
        Self { context, cache: CaseCache::new(context), records: Mutex::default() }
    }

    /// Adds the result of `runs`, each of which is one execution of a case. They have all ended, or
    /// all failed, at the same point of one branch.
    pub(crate) fn add(
        &self,
        runs: &[CaseRun],
        output: &BranchOutput,
        failure: Option<StepFailure>,
    ) -> Result<()> {
        let cases: BTreeSet<_> = runs.iter().map(|run| run.case).collect();
        // A step that was interrupted has not shown any cached result to be wrong.
        if let Some(failure) = &failure
            && self.context.job.should_continue()
        {
            self.cache.invalidate(&cases, failure)?;
        }
        for run in runs {
            let case = &self.context.tree.cases[run.case];
            let mut failure = failure.clone();
            let mut is_skipped = false;
            if let Some(StepFailure { step, details, .. }) = &mut failure {
                let is_shared_step = *step == SETUP_STEP || cases.len() > 1;
                is_skipped = is_shared_step && *step != case.last_step;
                if *step != SETUP_STEP {
                    details.case = Some(case.name.clone());
                }
                let locate = |line| self.context.locate_line(Some(run.case), *step, line);
                details.location = details.line.and_then(locate);
            }
            self.add_run(run.case, output, failure, is_skipped)?;
        }
        Ok(())
    }

    fn add_run(
        &self,
        case: usize,
        output: &BranchOutput,
        failure: Option<StepFailure>,
        is_skipped: bool,
    ) -> Result<()> {
        let context = self.context;
        let has_passed = failure.is_none();
        let mut report = output.report.clone();
        report.name = format!("{}/{}", context.name, context.tree.cases[case].name);
        report.resumed_after.clone_from(&output.resumed_after);
        let last_step = context.tree.cases[case].last_step;
        // A loop makes many calls from one line.
        let mut locations = BTreeMap::new();
        for call in &mut report.calls {
            let Some(line) = call.line else { continue };
            let locate = || context.locate_line(Some(case), last_step, line);
            call.location = locations.entry(line).or_insert_with(locate).clone();
        }
        report.passed = has_passed;
        report.failure = failure.as_ref().map(|failure| failure.details.clone());
        if has_passed {
            flakiness::record_pass(context, &context.tree.case_part(case))?;
            report.flakiness = Flakiness::new(flakiness::passes_since_failure(context, case)?);
        }

        let mut records = self.records.lock();
        let earlier = records.remove(&case);
        let mut run_counts =
            earlier.as_ref().map_or_else(RepeatCounts::default, |record| record.run_counts);
        if !is_skipped {
            run_counts.total += 1;
            run_counts.failed += u32::from(!has_passed);
        }
        let has_setup_failed = failure.as_ref().is_some_and(|failure| failure.step == SETUP_STEP);
        let record = match earlier {
            Some(earlier) if earlier.failure.is_some() || has_passed => earlier,
            // The logs of a failed `testScript` are kept only once, as those of the setup case.
            _ if has_setup_failed && case != SETUP_CASE => {
                CaseRecord { failure, is_skipped, ..CaseRecord::default() }
            }
            _ => {
                let scratch = output.link_into_scratch(context.job.store)?;
                let directory = scratch.join(RESULT_DIRECTORY);
                if context.tree.has_cases() {
                    report.write(&directory)?;
                }
                if has_passed && !report.flakiness.is_flaky() {
                    self.cache.store_pass(case, &directory)?;
                }
                CaseRecord {
                    report,
                    scratch: Some(scratch),
                    failure,
                    is_skipped,
                    ..CaseRecord::default()
                }
            }
        };
        records.insert(case, CaseRecord { run_counts, ..record });
        Ok(())
    }

    /// Takes a cached pass as the result of a case, and returns whether there was one.
    pub(crate) fn load_cached_pass(&self, case: usize) -> Result<bool> {
        let Some((report, scratch)) = self.cache.load_pass(case)? else { return Ok(false) };
        let record =
            CaseRecord { report, scratch: Some(scratch), is_cached: true, ..CaseRecord::default() };
        self.records.lock().insert(case, record);
        Ok(true)
    }

    /// If one of a case's steps failed when it last ran, takes that failure as the case's result.
    /// Returns whether there was such a failure.
    pub(crate) fn load_cached_failure(&self, case: usize) -> bool {
        let Some(mut failure) = self.cache.load_failure(case) else { return false };
        failure.details.case = Some(self.context.tree.cases[case].name.clone());
        let record =
            CaseRecord { failure: Some(failure), is_cached: true, ..CaseRecord::default() };
        self.records.lock().insert(case, record);
        true
    }

    /// Fails the test and skips all `runs`, because a mistake was found in the script before it
    /// ran.
    pub(crate) fn add_lint_failure(
        &self,
        runs: &[CaseRun],
        output: BranchOutput,
        failure: StepFailure,
    ) -> Result<()> {
        let failure = Some(StepFailure { step: SETUP_STEP, ..failure });
        let mut records = self.records.lock();
        for run in runs {
            let record =
                CaseRecord { failure: failure.clone(), is_skipped: true, ..CaseRecord::default() };
            records.insert(run.case, record);
        }
        let scratch = Some(output.link_into_scratch(self.context.job.store)?);
        let record =
            CaseRecord { report: output.report, scratch, failure, ..CaseRecord::default() };
        records.insert(SETUP_CASE, record);
        Ok(())
    }

    /// Marks the runs that have no result as skipped, because the test has ended early. `reason` is
    /// an interrupt, a fault of the host or the global timeout. It becomes the test's failure
    /// unless a case has failed already.
    pub(crate) fn skip_unfinished(&self, runs: &[CaseRun], reason: Error) {
        let mut records = self.records.lock();
        let mut failures = records.values().filter_map(|record| record.failure.as_ref());
        // A host fault has to be reported even if a case has failed before it.
        let is_reported = failures.any(|failure| {
            reason.category != ErrorCategory::Host || failure.error.category == ErrorCategory::Host
        });
        let setup = records.entry(SETUP_CASE).or_default();
        if !is_reported && setup.failure.is_none() {
            setup.failure = Some(StepFailure::new(&self.context.tree, SETUP_STEP, reason, None));
        }
        for run in runs {
            records
                .entry(run.case)
                .or_insert(CaseRecord { is_skipped: true, ..CaseRecord::default() });
        }
    }

    /// Returns the first case that has failed in a step after `testScript`, with its failure.
    pub(crate) fn first_failed_case(&self) -> Option<(usize, StepFailure)> {
        self.records.lock().iter().find_map(|(case, record)| {
            let failure = record.failure.as_ref().filter(|failure| failure.step != SETUP_STEP)?;
            Some((*case, failure.clone()))
        })
    }

    /// Returns the message and the line with which a case has failed, or an empty text if it has
    /// not.
    pub(crate) fn explain_failure(&self, case: usize) -> String {
        let records = self.records.lock();
        let failure = records.get(&case).and_then(|record| record.failure.as_ref());
        failure.map_or(String::new(), |failure| failure.details.message_with_line())
    }

    /// Moves all results into the new directory `out`, which is the test's output.
    pub(crate) fn assemble(&self, out: &Path) -> Result<Verdict> {
        let records = std::mem::take(&mut *self.records.lock());
        assembly::assemble(self.context, records, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::tree_of;

    #[test]
    fn a_line_number_is_counted_through_all_steps() {
        let tree = tree_of("one\ntwo", &["three\n\tfour"]);
        let locate = |line| {
            let details = StepFailure::new(&tree, 1, Error::failure(""), line).details;
            details.line_in_step.zip(details.source_line)
        };
        assert_eq!(locate(Some(2)), Some((2, "two".into())));
        assert_eq!(locate(Some(3)), Some((1, "three".into())));
        assert_eq!(locate(Some(4)), Some((2, "four".into())));
        for line in [None, Some(0), Some(5)] {
            assert_eq!(locate(line), None);
        }
    }
}
