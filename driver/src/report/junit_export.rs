//! Turns the reports of system tests into a `junit.xml`.
//!
//! A system test has a setup script, `testScript`. It may also have *cases*, which are scenarios
//! that consist of *steps* of Python, and *subtests*, which are `with subtest(…)` blocks. A pass is
//! *flaky* if the same inputs have failed before.
//!
//! Each report becomes a suite. The suite has a JUnit test case for each of the test's cases and
//! subtests, and one named `testScript` for the rest of the script. Each JUnit file that the script
//! imported from a machine becomes a further suite.

use std::collections::BTreeMap;

use store_markup::junit::{self, JunitCase, JunitStatus, JunitSuite};

use super::{
    CaseResult, Flakiness, SUBTEST_CALL, ScriptFailure, SubtestResult, TestOutcome, TestReport,
};
use crate::logs::abbreviate;

/// Returns the contents of one `junit.xml` for all `reports`.
pub(super) fn render(reports: &[&TestReport]) -> String {
    let suites = reports.iter().flat_map(|report| suites_of(report)).collect();
    junit::render(suites, reports.iter().map(|report| report.seconds).sum())
}

fn suites_of(report: &TestReport) -> Vec<JunitSuite> {
    let mut own_cases = vec![script_entry(report)];
    own_cases.extend(report.cases.iter().map(|case| case_entry(report, case)));
    // Cases that begin with the same steps share them. If a step fails that is not the last of any
    // case, all its cases are skipped, so the step itself has to appear as the failure.
    for case in report.failed_steps() {
        if case.outcome == TestOutcome::Skipped {
            own_cases.push(JunitCase {
                name: case.step.clone().unwrap_or_default(),
                status: failed(failure_text(case)),
                ..case_entry(report, case)
            });
        }
    }

    let mut imported: BTreeMap<&str, Vec<JunitCase>> = BTreeMap::new();
    for subtest in &report.subtests {
        let entry = subtest_entry(report, subtest);
        match &subtest.suite {
            Some(file) => imported.entry(file).or_default().push(entry),
            None => own_cases.push(entry),
        }
    }

    let mut suites =
        vec![JunitSuite { name: report.name.clone(), seconds: report.seconds, cases: own_cases }];
    for (file, cases) in imported {
        let seconds = cases.iter().filter_map(|case| case.seconds).sum();
        suites.push(JunitSuite { name: format!("{}: {file}", report.name), seconds, cases });
    }
    suites
}

/// Returns the entry for the part of `testScript` that lies outside its subtests.
fn script_entry(report: &TestReport) -> JunitCase {
    let status = if let Some(failure) = report.failure_outside_cases() {
        failed(failure.message_with_line())
    } else if report.interactive {
        JunitStatus::Skipped { message: String::new() }
    } else if report.cases.iter().any(|case| case.flakiness.is_flaky()) {
        // The flaky cases are marked as flaky, so `testScript` is not marked too.
        JunitStatus::Passed
    } else {
        JunitStatus::pass(report.flakiness.message())
    };
    JunitCase {
        class_name: report.name.clone(),
        name: "testScript".into(),
        seconds: Some((report.script_duration() - seconds_in_subtests(report)).max(0.0)),
        status,
    }
}

fn case_entry(report: &TestReport, case: &CaseResult) -> JunitCase {
    let message = match case.outcome {
        TestOutcome::Failed if case.runs.is_none() => failure_text(case),
        TestOutcome::Failed => format!("{}: {}", case.verdict(), failure_text(case)),
        TestOutcome::Passed | TestOutcome::Skipped => case.verdict(),
    };
    JunitCase {
        class_name: report.name.clone(),
        name: case.name.clone(),
        seconds: Some(if case.cached { 0.0 } else { case.seconds }),
        status: status(case.outcome, message, case.flakiness),
    }
}

fn subtest_entry(report: &TestReport, subtest: &SubtestResult) -> JunitCase {
    let class = subtest.class.as_ref().unwrap_or(&report.name);
    JunitCase {
        class_name: match &subtest.case {
            Some(case) => format!("{class}.{case}"),
            None => class.clone(),
        },
        name: subtest.name.clone(),
        seconds: Some(subtest.seconds),
        status: status(subtest.outcome, subtest.message.clone(), Flakiness::default()),
    }
}

fn status(outcome: TestOutcome, message: String, flakiness: Flakiness) -> JunitStatus {
    match outcome {
        TestOutcome::Passed => JunitStatus::pass(flakiness.message()),
        TestOutcome::Failed => failed(message),
        TestOutcome::Skipped => JunitStatus::Skipped { message: abbreviate(&message) },
    }
}

fn failed(details: String) -> JunitStatus {
    JunitStatus::Failed { message: abbreviate(&details), details }
}

fn failure_text(case: &CaseResult) -> String {
    case.failure.as_ref().map(ScriptFailure::message_with_line).unwrap_or_default()
}

/// Returns how long the script spent in subtests. Time in nested subtests is counted once.
fn seconds_in_subtests(report: &TestReport) -> f64 {
    let mut total = 0.0;
    let mut counted_until = 0.0;
    for subtest in report.calls.iter().filter(|record| record.call == SUBTEST_CALL) {
        let end = subtest.start + subtest.seconds;
        total += (end - subtest.start.max(counted_until)).max(0.0);
        counted_until = end.max(counted_until);
    }
    total
}
