//! Collects the results of `store vm`, points a symbolic link at them, and prints whether each test
//! and case has passed.
//!
//! A *spec* is a Nix file that describes a test. A *case* is a named scenario within a test, and
//! consists of pieces of Python called *steps*. `--shard` divides the tests among several runs of
//! the command.

use std::path::Path;

use serde_json::json;
use store_core::{Error, GcRoots, Result, Store, StorePath};
use store_driver::{CombinedReport, RepeatCounts, TestOutcome, TestReport};
use store_eval_host::{Evaluation, SpecTest, current_directory, is_test_failure};

use super::{coverage, print_json};
use crate::interrupt::GracefulShutdown;
use crate::{placeholder_report, terminal};

/// The tests that one spec argument has evaluated to.
pub(crate) struct EvaluatedSpec {
    pub evaluation: Evaluation,
    pub tests: Vec<SpecTest>,
}

/// The results of all the tests of one run.
pub(crate) struct TestResults<'a> {
    store: &'a Store,
    /// Whether the run has one test in all shards together. The result is then that test's own report.
    /// Otherwise the result has a subdirectory for each test.
    is_single_test: bool,
    combined: CombinedReport,
    /// The errors of the tests and builds that have failed.
    pub errors: Vec<Error>,
}

impl<'a> TestResults<'a> {
    pub(crate) fn new(store: &'a Store, is_single_test: bool) -> Self {
        let combined = CombinedReport { passed: true, ..CombinedReport::default() };
        Self { store, is_single_test, combined, errors: Vec::new() }
    }

    /// Adds the results of the tests in `specs`, given the builder's report on running them.
    pub(crate) fn add(
        &mut self,
        specs: &[EvaluatedSpec],
        build_report: &store_builder::RealiseReport,
    ) -> Result<()> {
        let directory_prefix = format!("{}/", current_directory()?.display());
        let failures = &build_report.failures;
        let errors_by_failure: Vec<_> =
            failures.iter().map(|failure| describe_failure(self.store, specs, failure)).collect();
        for test in specs.iter().flat_map(|spec| &spec.tests) {
            let realised = build_report.realised.get(&test.derivation);
            let failure_index =
                failures.iter().position(|failure| failure.derivation == test.derivation);
            let outputs = match realised {
                Some(realised) => Some(&realised.outputs),
                None => failure_index.and_then(|index| failures[index].outputs.as_ref()),
            };
            let result = outputs.and_then(|outputs| outputs.get("out")).cloned();
            let mut report = match &result {
                Some(result) => TestReport::read(&self.store.real_path(result))?,
                None => unfinished_report(
                    test,
                    failure_index.and_then(|index| errors_by_failure[index].first()),
                ),
            };

            // A report from a cluster gives a failure's position only within the Python code.
            let case_failures = report.cases.iter_mut().map(|case| &mut case.failure);
            for failure in case_failures.chain([&mut report.failure]).flatten() {
                failure.location = test.locate_failure(failure).map(|location| {
                    location.strip_prefix(&directory_prefix).unwrap_or(&location).into()
                });
            }
            let is_cached = realised.is_some_and(|realised| realised.is_cache_hit);
            self.combined.add(&test.name, report, result, is_cached);
        }
        self.errors.extend(errors_by_failure.into_iter().flatten());
        Ok(())
    }

    /// Adds the result of the whole run to the store, and points `link` at it. Returns `None` if the run
    /// has a single test, and that test never started.
    pub(crate) fn save(&mut self, link: Option<&Path>) -> Result<Option<StorePath>> {
        let result = match &mut self.combined.tests[..] {
            [test] if self.is_single_test => match &test.result {
                Some(result) => result.clone(),
                None if placeholder_report::has_any_test_started() => {
                    test.report.add_to_store(self.store)?
                }
                None => return Ok(None),
            },
            _ => self.combined.add_to_store(self.store)?,
        };
        if let Some(link) = link {
            GcRoots::new(self.store).add_link(link, &result)?;
        }
        Ok(Some(result))
    }

    /// Returns whether no test has run, as happens if there are more shards than tests.
    pub(crate) fn is_empty(&self) -> bool {
        self.combined.tests.is_empty()
    }

    /// Returns the coverage of the whole run, if any was measured.
    pub(crate) fn coverage(&self) -> Option<&store_coverage::CoverageSummary> {
        self.combined.coverage.as_ref().or(self.combined.tests.first()?.report.coverage.as_ref())
    }

    /// Prints the report as JSON. `real_path` is the location of the saved result on the host.
    pub(crate) fn print_json(&self, real_path: &Path) -> Result<()> {
        let mut json = match &self.combined.tests[..] {
            [test] if self.is_single_test => json!(test),
            _ => json!(self.combined),
        };
        json["result"] = real_path.to_string_lossy().into();
        print_json(&json)
    }

    /// Prints the coverage table and the verdicts. `result_path` is where the user finds the result.
    pub(crate) fn print_text(&self, result_path: &Path) -> Result<()> {
        let mut lines = match self.coverage() {
            Some(summary) => coverage::summary_lines(summary, result_path),
            None => Vec::new(),
        };
        let tests = &self.combined.tests;
        for test in tests {
            let name = if self.is_single_test { &test.report.name } else { &test.directory };
            let name = terminal::sanitise(name);
            for case in &test.report.cases {
                lines.push(terminal::sanitise(&format!(
                    "{name}/{}: {}",
                    case.name,
                    case.verdict()
                )));
            }
            let verdict = self.verdict(&test.report, test.result.as_ref(), test.cached);
            lines.push(format!("{name}: {verdict}{}", test.report.flakiness.suffix()));
        }
        if tests.is_empty() {
            lines.push("this shard has no test".into());
        } else if !self.is_single_test {
            let passed = tests.iter().filter(|test| test.report.passed).count();
            let flaky = tests.iter().filter(|test| test.report.flakiness.is_flaky()).count();
            let mut line = format!("{passed} of {} tests passed", tests.len());
            if flaky > 0 {
                line += &format!(" ({flaky} flaky)");
            }
            lines.push(line);
        }
        terminal::print(format!(
            "{}; see {}",
            lines.join("\n"),
            result_path.join("index.html").display()
        ))
    }

    /// Says in a few words how a test has ended.
    fn verdict(&self, report: &TestReport, result: Option<&StorePath>, is_cached: bool) -> String {
        let outcome = if report.passed { "passed" } else { "failed" };
        if report.interactive {
            return "the interactive session has ended".into();
        }
        if result.is_none() {
            return if self.is_single_test { "did not finish" } else { "could not be run" }.into();
        }
        if is_cached {
            return format!("{outcome} (remembered)");
        }
        match &report.runs {
            Some(RepeatCounts { total, failed: 0 }) => format!("passed in all {total} runs"),
            Some(runs) => runs.to_string(),
            None => {
                let mut verdict = format!("{outcome} in {:.1} s", report.seconds);
                let passed =
                    report.cases.iter().filter(|case| case.outcome == TestOutcome::Passed).count();
                if passed < report.cases.len() {
                    verdict += &format!(" ({passed} of {} cases passed)", report.cases.len());
                }
                verdict
            }
        }
    }
}

/// Returns the errors for one failure of the builder. A test has one error for each step that has failed.
fn describe_failure(
    store: &Store,
    specs: &[EvaluatedSpec],
    failure: &store_builder::FailedDerivation,
) -> Vec<Error> {
    let mut tests = specs.iter().flat_map(|spec| &spec.tests);
    if is_test_failure(failure)
        && let Some(test) = tests.find(|test| test.derivation == failure.derivation)
    {
        return test.errors(store, failure);
    }
    // Only the evaluation that has created a derivation can add its position to the message. So the
    // longest message is the one that has the position.
    let errors = specs.iter().map(|spec| spec.evaluation.describe_failure(failure));
    errors.max_by_key(|error| error.message.len()).into_iter().collect()
}

/// Creates a stand-in report for a test that has not written a report of its own.
fn unfinished_report(test: &SpecTest, error: Option<&Error>) -> TestReport {
    let reason = match error {
        Some(error) => &error.message,
        None if GracefulShutdown::has_started() => "the command was interrupted before it ran",
        None => "one of the test's dependencies could not be built",
    };
    TestReport::unfinished(&test.name, reason)
}
