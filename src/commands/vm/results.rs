//! Links the results of a run, and sums them up.

use std::path::Path;

use serde_json::json;
use store_builder::Report as Outcome;
use store_core::{Error, Store, StorePath};
use store_driver::{Failure as TestFailure, Report, Summary};

use super::Group;
use super::specs::Test;
use crate::commands::Building;
use crate::failure::{Failure, Result};
use crate::{realise, script, ui};

/// `outcomes` has one for each group.
pub(super) fn conclude(building: &Building, groups: &[Group], outcomes: &[Outcome]) -> Result {
    let store = groups[0].session.store()?;
    let (mut summary, mut errors) = (Summary::default(), Vec::new());
    for (group, outcome) in groups.iter().zip(outcomes) {
        let own = errors_of(store, group, outcome);
        for test in group.specs.iter().flat_map(|(_, tests)| tests) {
            let passed = outcome.realised.get(&test.derivation);
            let failed = outcome.failures.iter().position(|it| it.derivation == test.derivation);
            let outputs =
                passed.map(|it| &it.outputs).or_else(|| outcome.failures[failed?].outputs.as_ref());
            let result = outputs.and_then(|outputs| outputs.get("out")).cloned();
            let report = match &result {
                Some(result) => Report::read(&store.real_path(result))?,
                None => not_run(test, failed.map(|at| &own[at])),
            };
            summary.add(&test.name, report, result, passed.is_some_and(|it| it.remembered));
        }
        errors.extend(own);
    }

    let result = match &summary.tests[..] {
        [only] => only.result.clone(),
        _ => Some(summary.store(store)?),
    };
    let link = building.link("");
    if let Some((link, result)) = link.as_ref().zip(result.as_ref()) {
        store.link(link, result)?;
    }
    // The verdicts come last, where a person looks.
    let failure = (!errors.is_empty()).then(|| Failure(errors).said());
    if let Some(result) = result {
        print(building, &summary, link.as_deref(), store, &result)?;
    }
    failure.map_or(Ok(()), Err)
}

/// One for each failure, in their order.
fn errors_of(store: &Store, group: &Group, outcome: &Outcome) -> Vec<Error> {
    let error = |failure: &store_builder::Failure| {
        let mut tests = group.specs.iter().flat_map(|(_, tests)| tests);
        if let Some(test) =
            tests.find(|it| it.derivation == failure.derivation && realise::is_test(failure))
        {
            let place = script::line(store, failure, test.script.as_ref());
            return place.into_iter().fold(realise::explain(failure), Error::during);
        }
        // Only the evaluation that has made a derivation knows where it is written.
        let errors = group.specs.iter().map(|(evaluation, _)| evaluation.error(failure));
        errors.max_by_key(|error| error.message.len()).expect("a group has a spec")
    };
    outcome.failures.iter().map(error).collect()
}

fn not_run(test: &Test, error: Option<&Error>) -> Report {
    let message = error.map_or("what it needs could not be built".into(), |it| it.message.clone());
    let mut report = Report::default();
    (report.name, report.failure) =
        (test.name.clone(), Some(TestFailure { message, line: None, text: None }));
    report
}

fn print(
    building: &Building,
    summary: &Summary,
    link: Option<&Path>,
    store: &Store,
    result: &StorePath,
) -> Result {
    let real = store.real_path(result);
    let page = link.unwrap_or(&real).join("index.html");
    if building.json {
        let mut json = match &summary.tests[..] {
            [only] => json!(only),
            _ => json!(summary),
        };
        json["result"] = real.to_string_lossy().into();
        return Ok(ui::print(json.to_string())?);
    }
    let mut lines = summary.tests.iter().map(|test| {
        let name =
            ui::harmless(if summary.tests.len() == 1 { &test.report.name } else { &test.folder });
        let verdict = if test.report.passed { "passed" } else { "failed" };
        match (test.remembered, &test.result) {
            _ if test.report.interactive => format!("{name}: the prompt was left"),
            (_, None) => format!("{name}: could not be run"),
            (true, _) => format!("{name}: {verdict} (remembered)"),
            (false, _) => format!("{name}: {verdict} in {:.1} s", test.report.seconds),
        }
    });
    let mut last = String::new();
    if summary.tests.len() > 1 {
        lines.try_for_each(ui::print)?;
        let passes = summary.tests.iter().filter(|test| test.report.passed).count();
        last = format!("{passes} of {} tests passed", summary.tests.len());
    }
    Ok(ui::print(format!("{}; see {}", lines.next().unwrap_or(last), page.display()))?)
}
