//! Links the results of a run, and sums them up.

use std::path::Path;

use serde_json::json;
use store_builder::Report as Outcome;
use store_core::{Error, Store, StorePath};
use store_driver::{
    CaseResult, Failure as TestFailure, Outcome as CaseOutcome, Report, Runs, Summary,
};

use super::Group;
use super::specs::Test;
use crate::commands::Building;
use crate::coverage::{self, Threshold};
use crate::expression::current_folder;
use crate::failure::{Failure, Result};
use crate::{interrupt, realise, script, ui, unfinished};

/// `outcomes` has one for each group. If all shards together have several tests, the result of each
/// has a folder for each of its own.
pub(super) fn conclude(
    building: &Building,
    threshold: &Threshold,
    groups: &[Group],
    outcomes: &[Outcome],
    is_one: bool,
) -> Result {
    let store = groups[0].session.store()?;
    let (mut summary, mut errors) = (Summary { passed: true, ..Summary::default() }, Vec::new());
    let here = format!("{}/", current_folder()?.display());
    for (group, outcome) in groups.iter().zip(outcomes) {
        let own = errors_of(store, group, outcome);
        for test in group.specs.iter().flat_map(|(_, tests)| tests) {
            let passed = outcome.realised.get(&test.derivation);
            let failed = outcome.failures.iter().position(|it| it.derivation == test.derivation);
            let outputs =
                passed.map(|it| &it.outputs).or_else(|| outcome.failures[failed?].outputs.as_ref());
            let result = outputs.and_then(|outputs| outputs.get("out")).cloned();
            let mut report = match &result {
                Some(result) => Report::read(&store.real_path(result))?,
                None => without_result(test, failed.and_then(|at| own[at].first())),
            };
            let cases = report.cases.iter_mut().map(|case| &mut case.failure);
            for failure in cases.chain([&mut report.failure]).flatten() {
                failure.place =
                    test.place(failure).map(|it| it.strip_prefix(&here).unwrap_or(&it).into());
            }
            summary.add(&test.name, report, result, passed.is_some_and(|it| it.remembered));
        }
        errors.extend(own.into_iter().flatten());
    }

    let link = building.link();
    // If the disk is full, the errors of the tests matter more than the failure to write a report.
    let result =
        link_result(store, &mut summary, link.as_deref(), is_one).unwrap_or_else(|error| {
            errors.push(error);
            None
        });
    coverage_of(&summary).into_iter().for_each(coverage::warn);
    // The verdicts come last, where a person looks.
    let failure = (!errors.is_empty()).then(|| Failure(errors).said());
    if let Some(result) = result {
        print(building, &summary, link.as_deref(), store, &result, is_one)?;
    }
    let is_idle = summary.tests.is_empty();
    failure
        .map_or_else(|| if is_idle { Ok(()) } else { threshold.check(coverage_of(&summary)) }, Err)
}

/// Returns the result of the whole run. A single test has none if it never started.
fn link_result(
    store: &Store,
    summary: &mut Summary,
    link: Option<&Path>,
    is_one: bool,
) -> store_core::Result<Option<StorePath>> {
    let result = match &mut summary.tests[..] {
        [only] if is_one => match &only.result {
            Some(result) => result.clone(),
            None if unfinished::has_started_test() => only.report.add_to(store)?,
            None => return Ok(None),
        },
        _ => summary.store(store)?,
    };
    if let Some(link) = link {
        store.link(link, &result)?;
    }
    Ok(Some(result))
}

fn coverage_of(summary: &Summary) -> Option<&store_coverage::Summary> {
    summary.coverage.as_ref().or(summary.tests.first()?.report.coverage.as_ref())
}

/// For each failure, in their order. A test has one for each step that has failed.
fn errors_of(store: &Store, group: &Group, outcome: &Outcome) -> Vec<Vec<Error>> {
    let error = |failure: &store_builder::Failure| {
        let mut tests = group.specs.iter().flat_map(|(_, tests)| tests);
        if let Some(test) =
            tests.find(|it| it.derivation == failure.derivation && realise::is_test(failure))
        {
            return errors_of_test(
                test,
                failure,
                script::report(store, failure).unwrap_or_default(),
            );
        }
        // Only the evaluation that has made a derivation knows where it is written.
        let errors = group.specs.iter().map(|(evaluation, _)| evaluation.error(failure));
        errors.max_by_key(|error| error.message.len()).into_iter().collect()
    };
    outcome.failures.iter().map(error).collect()
}

pub(super) fn errors_of_test(
    test: &Test,
    failure: &store_builder::Failure,
    report: Report,
) -> Vec<Error> {
    let locate = |error, own: &TestFailure| test.place(own).into_iter().fold(error, Error::during);
    let cases = report.failed_steps().into_iter().filter_map(|case| {
        let own = case.failure.as_ref()?;
        let error = Error::failure(&own.message).with_category(failure.error.category);
        Some(locate(
            error.during(format!("testing {}/{} failed", report.name, own.case.as_ref()?)),
            own,
        ))
    });
    let own = report.failure.clone().unwrap_or_default();
    // A cluster's timeout is in no case's report, which says only that the case was interrupted.
    let is_told_by_case = own.case.is_some() && failure.error.message.contains(&own.message);
    let script = (!is_told_by_case).then(|| locate(realise::explain(failure), &own));
    script.into_iter().chain(cases).collect()
}

fn without_result(test: &Test, error: Option<&Error>) -> Report {
    let why = match interrupt::is_deferred() {
        true => "the command was interrupted before it ran",
        false => "what it needs could not be built",
    };
    Report::unfinished(&test.name, error.map_or(why, |error| &error.message))
}

fn print(
    building: &Building,
    summary: &Summary,
    link: Option<&Path>,
    store: &Store,
    result: &StorePath,
    is_one: bool,
) -> Result {
    let real = store.real_path(result);
    let page = link.unwrap_or(&real).join("index.html");
    if building.json {
        let mut json = match &summary.tests[..] {
            [only] if is_one => json!(only),
            _ => json!(summary),
        };
        json["result"] = real.to_string_lossy().into();
        return Ok(ui::print(json.to_string())?);
    }
    let table = coverage_of(summary).map(|it| coverage::lines(it, link.unwrap_or(&real)));
    let mut lines = table.unwrap_or_default();
    for test in &summary.tests {
        let Report { name, cases, runs, seconds, .. } = &test.report;
        let name = ui::harmless(if is_one { name } else { &test.folder });
        let case = |it: &CaseResult| format!("{name}/{}: {}", it.name, it.verdict());
        lines.extend(cases.iter().map(|it| ui::harmless(&case(it)).to_string()));
        let verdict = if test.report.passed { "passed" } else { "failed" };
        let passes = cases.iter().filter(|it| it.outcome == CaseOutcome::Passed).count();
        let count =
            (passes < cases.len()).then(|| format!(" ({passes} of {} cases passed)", cases.len()));
        let line = match (test.remembered, &test.result, runs) {
            _ if test.report.interactive => format!("{name}: the prompt was left"),
            (_, None, _) if is_one => format!("{name}: did not finish"),
            (_, None, _) => format!("{name}: could not be run"),
            (true, ..) => format!("{name}: {verdict} (remembered)"),
            (.., Some(Runs { total, failed: 0 })) => format!("{name}: passed in all {total} runs"),
            (.., Some(runs)) => format!("{name}: {runs}"),
            _ => format!("{name}: {verdict} in {seconds:.1} s{}", count.unwrap_or_default()),
        };
        lines.push(line + &test.report.flakiness.suffix());
    }
    if summary.tests.is_empty() {
        lines.push("this shard has no test".into());
    } else if !is_one {
        let passes = summary.tests.iter().filter(|test| test.report.passed).count();
        let mut line = format!("{passes} of {} tests passed", summary.tests.len());
        let flaky = summary.tests.iter().filter(|test| test.report.flakiness.is_flaky()).count();
        if flaky > 0 {
            line += &format!(" ({flaky} flaky)");
        }
        lines.push(line);
    }
    Ok(ui::print(format!("{}; see {}", lines.join("\n"), page.display()))?)
}
