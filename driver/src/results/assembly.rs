//! Assembles the output of a test from the results of its cases.
//!
//! A test runs its setup script, `testScript`, and then its scenarios, called *cases*. `testScript`
//! alone counts as a case too, the *setup case*.
//!
//! The logs of `testScript` go to the top of the output, and the result of each case to
//! `cases/NAME`. The top also gets the report of the whole test, and the coverage report.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use store_builder::Verdict;
use store_core::{Context, Error, Result, ScratchDirectory, files};

use super::{CaseRecord, RESULT_DIRECTORY, StepFailure};
use crate::case_tree::{SETUP_CASE, SETUP_STEP};
use crate::context::TestContext;
use crate::coverage;
use crate::report::{CASES_DIRECTORY, CaseResult, Flakiness, PassHistory, TestOutcome, TestReport};
use crate::{cache_keys, flakiness};

/// Creates the directory `out` from `records`, which are keyed by the index of their case.
pub(super) fn assemble(
    context: &TestContext<'_>,
    mut records: BTreeMap<usize, CaseRecord>,
    out: &Path,
) -> Result<Verdict> {
    let TestContext { job, tree, .. } = context;
    let setup =
        records.remove(&SETUP_CASE).ok_or_else(|| Error::failure("testScript has no result"))?;
    match setup.scratch {
        Some(scratch) => move_result(&scratch, out)?,
        None => files::create_directory(out)?,
    }
    // The report of the setup case is extended into that of the whole test, and is written again.
    TestReport::remove_files(out)?;
    let is_repeated = context.settings.repeat.is_some();
    let mut report = setup.report;
    report.name = context.name.to_owned();
    report.interactive = context.is_interactive();
    report.script_seconds = report.seconds;
    report.runs = (is_repeated && !tree.has_cases()).then_some(setup.run_counts);
    if tree.has_cases() || is_repeated {
        report.seconds = context.elapsed().as_secs_f64();
    }

    // The *parts* are the cases and their pieces of Python (steps). Past failures are recorded by
    // part, to recognise a flaky pass.
    let mut parts = tree.parts_of_case(SETUP_CASE);
    let mut first_failure = setup.failure;
    let mut case_directories = Vec::new();
    for (case, record) in records {
        parts.extend(tree.parts_of_case(case));
        if let Some(scratch) = &record.scratch {
            let directory = out.join(CASES_DIRECTORY).join(&tree.cases[case].name);
            files::create_directory(&out.join(CASES_DIRECTORY))?;
            move_result(scratch, &directory)?;
            case_directories.push((case, directory));
        }
        if first_failure.is_none() {
            first_failure.clone_from(&record.failure);
        }
        add_case_to_report(context, &mut report, case, record)?;
    }

    if job.should_continue() {
        match coverage::write_report(context, out, &case_directories) {
            Ok(summary) => report.coverage = summary,
            // The earlier failure matters more, and the rest of the report is still worth having.
            Err(error) if first_failure.is_some() => context.show(&format!("no coverage: {error}")),
            Err(error) => first_failure = Some(StepFailure::new(tree, SETUP_STEP, error, None)),
        }
    }

    report.passed = first_failure.is_none();
    report.failure = first_failure.as_ref().map(|failure| failure.details.clone());
    report.flakiness = Flakiness::default();
    if report.passed && !context.is_interactive() {
        report.flakiness = Flakiness::new(job.recorder().passes_since_failure(&parts)?);
        report.history = Some(PassHistory {
            key: cache_keys::input_history(&job.derivation).path().to_basename(),
            parts: parts.into_iter().map(|part| part.hash).collect(),
        });
    }
    report.write(out)?;
    Ok(first_failure.map_or(Verdict::Passed, |failure| Verdict::Failed(failure.error)))
}

/// Adds the verdict, the subtests and the breakpoints (watches) of one case to the report of the
/// whole test.
fn add_case_to_report(
    context: &TestContext<'_>,
    report: &mut TestReport,
    case: usize,
    record: CaseRecord,
) -> Result<()> {
    let CaseRecord { report: case_report, scratch, failure, is_skipped, is_cached, run_counts } =
        record;
    let name = context.tree.cases[case].name.clone();
    for mut subtest in case_report.subtests {
        subtest.case = Some(name.clone());
        report.subtests.push(subtest);
    }
    for mut watch in case_report.watches {
        watch.case = Some(name.clone());
        report.watches.push(watch);
    }
    let outcome = if is_skipped {
        TestOutcome::Skipped
    } else if failure.is_some() {
        TestOutcome::Failed
    } else {
        TestOutcome::Passed
    };
    let mut flakiness = Flakiness::default();
    if outcome == TestOutcome::Passed && !is_cached {
        flakiness = Flakiness::new(flakiness::passes_since_failure(context, case)?);
    }
    report.cases.push(CaseResult {
        flakiness,
        outcome,
        cached: is_cached,
        resumed_after: if is_cached { None } else { case_report.resumed_after },
        seconds: case_report.seconds,
        step: failure.as_ref().map(|failure| context.tree.describe_step(failure.step)),
        failure: failure.map(|failure| failure.details),
        runs: context.settings.repeat.map(|_| run_counts),
        directory: scratch.map(|_| format!("{CASES_DIRECTORY}/{name}")),
        name,
    });
    Ok(())
}

/// Moves the files of a case's result out of their scratch directory.
fn move_result(scratch: &ScratchDirectory, destination: &Path) -> Result<()> {
    fs::rename(scratch.join(RESULT_DIRECTORY), destination).path_context("create", destination)
}
