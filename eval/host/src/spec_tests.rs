//! Finds the tests in an evaluated expression, and creates the error messages for a test that has failed.
//!
//! A *spec* is the Nix attribute set that describes a test: its machines and its Python test
//! script. A *case* is one scenario of a test, which consists of *steps*, each a piece of Python.
//! The *Nix library* is the code in the repository's `lib/`, which is embedded in `store`.

use std::path::Path;
use std::sync::Arc;

use store_core::{Error, Store, StorePath};
use store_eval::{Evaluator, NixValue, ValueKind};

use crate::build_failure;
use crate::error::Result;
use crate::evaluation::Evaluation;
use crate::expression::Expression;
use crate::primitives::as_strings;
use crate::script_lines::{self, ScriptSource};

/// The name that the Nix library gives to a test whose spec sets no name.
const DEFAULT_NAME: &str = "test";

/// A test that has been evaluated from a spec and is ready to run.
pub struct SpecTest {
    /// The name that the spec sets, or else the name of the spec's attribute or file.
    pub name: String,
    pub derivation: StorePath,
    /// If set, the derivation opens a Python prompt instead of running a test script.
    pub is_interactive: bool,
    pub case_names: Vec<String>,
    /// Where the test script is written.
    script_source: Option<ScriptSource>,
    /// The files in which the steps of the cases may be written.
    step_sources: Vec<ScriptSource>,
}

/// Returns the tests in the values of `evaluation`, and writes their derivations to the store.
///
/// Each value is a spec, a result of `pkgs.runTest`, or a list or set of several tests. A member of
/// such a list or set may also be the path of a spec's file. `expression` is what was evaluated,
/// and supplies the default names.
pub fn find_tests(
    evaluation: &Evaluation,
    expression: &Expression,
    interactive: bool,
) -> Result<Vec<SpecTest>> {
    let file_name = expression.name().unwrap_or(DEFAULT_NAME.into());
    let mut tests = Vec::new();
    for (index, &value) in evaluation.values.iter().enumerate() {
        let name = expression.attribute_paths.get(index).unwrap_or(&file_name);
        let specs = match evaluation.specs_in(name, value)? {
            Some(specs) => specs,
            None => {
                // Treat anything else as specs too, so that the Nix library reports what is wrong with it.
                let items = evaluation.evaluator.as_list(value).unwrap_or_default();
                let items = if items.is_empty() { vec![value] } else { items };
                items.into_iter().map(|item| (name.clone(), item)).collect()
            }
        };
        for (name, spec) in specs {
            tests.push(SpecTest::new(evaluation, name, spec, interactive)?);
        }
    }
    evaluation.flush()?;
    Ok(tests)
}

impl SpecTest {
    fn new(
        evaluation: &Evaluation,
        fallback_name: String,
        spec: NixValue,
        interactive: bool,
    ) -> Result<Self> {
        let evaluator = &evaluation.evaluator;
        let test = evaluation.require_test(spec)?;
        let attribute = |name| evaluator.required_attr(test, name);
        let has_script = evaluator.as_bool(attribute("hasScript")?)?;
        if !has_script && evaluator.attr_names(attribute("nodes")?)?.is_empty() {
            let error = Error::input("the spec has neither nodes nor a testScript");
            return Err(error.hint("run `store init` to create an example spec").into());
        }
        let is_interactive = interactive || !has_script;
        let runnable = if is_interactive { attribute("driverInteractive")? } else { test };
        let derivation = evaluation.derivation_path(runnable)?;
        let name = evaluator.as_str(attribute("testName")?)?;

        let script_file = attribute("scriptFile")?;
        let script_source = match evaluator.kind(script_file)? {
            ValueKind::Null => {
                source_of_attribute(evaluator, attribute("scriptAt")?, "testScript")?
            }
            _ => Some(source_of_file(evaluator.as_str(script_file)?)),
        };
        let case_files = as_strings(evaluator, attribute("caseFiles")?)?;
        let mut step_sources = Vec::new();
        step_sources.extend(source_of_attribute(evaluator, attribute("casesAt")?, "cases")?);
        step_sources.extend(case_files.into_iter().map(source_of_file));
        let case_names = as_strings(evaluator, attribute("caseNames")?)?;
        Ok(Self {
            name: if name == DEFAULT_NAME { fallback_name } else { name.to_owned() },
            derivation,
            is_interactive,
            case_names: case_names.into_iter().map(str::to_owned).collect(),
            script_source,
            step_sources,
        })
    }

    /// Returns where the line that has failed is written, such as "default.nix:12".
    pub fn locate_failure(&self, failure: &store_driver::ScriptFailure) -> Option<String> {
        let step_sources = if failure.case.is_some() { &self.step_sources[..] } else { &[] };
        script_lines::locate_failure(failure, step_sources.iter().chain(&self.script_source))
            .or_else(|| script_lines::quote_failed_line(failure))
    }

    /// Returns the function with which the test's report names the file and the line of each call. A file is
    /// named relative to `directory`, or else without its directory, because a report may be shared.
    pub fn line_locator(&self, directory: &Path) -> store_driver::LineLocator {
        let shorten = |source: &ScriptSource| {
            let name =
                source.path.strip_prefix(directory).ok().or(source.path.file_name().map(Path::new));
            ScriptSource {
                display_name: name.unwrap_or(&source.path).display().to_string(),
                ..source.clone()
            }
        };
        let script_source = self.script_source.as_ref().map(shorten);
        let step_sources: Vec<_> = self.step_sources.iter().map(shorten).collect();
        Arc::new(move |position| {
            let step_sources = if position.case.is_some() { &step_sources[..] } else { &[] };
            script_lines::locate_failure(position, step_sources.iter().chain(&script_source))
        })
    }

    /// Returns the errors for a failed run of this test. Each failed step of a case gives one
    /// error. An error for the test as a whole comes first, unless it would only repeat a step's
    /// error.
    pub fn errors(&self, store: &Store, failure: &store_builder::FailedDerivation) -> Vec<Error> {
        let report = build_failure::test_report(store, failure).unwrap_or_default();
        let with_location = |error: Error, script_failure| match self.locate_failure(script_failure)
        {
            Some(location) => error.during(location),
            None => error,
        };
        let mut errors = Vec::new();

        // After a timeout on a remote execution cluster, the case's report says only that the case
        // was interrupted. The timeout itself is in the builder's error, which then has to be shown
        // too.
        let first_failure = report.failure.clone().unwrap_or_default();
        let repeats_step_error =
            first_failure.case.is_some() && failure.error.message.contains(&first_failure.message);
        if !repeats_step_error {
            errors.push(with_location(build_failure::describe(failure), &first_failure));
        }
        for step in report.failed_steps() {
            if let Some(step_failure) = &step.failure
                && let Some(case) = &step_failure.case
            {
                let error = Error::new(failure.error.category, &step_failure.message)
                    .with_kind(failure.error.kind)
                    .during(format!("testing {}/{case} failed", report.name));
                errors.push(with_location(error, step_failure));
            }
        }
        errors
    }
}

fn source_of_file(path: &str) -> ScriptSource {
    ScriptSource { path: path.into(), display_name: path.to_owned(), line_offset: 0 }
}

/// Returns where the attribute `name` of `set` is defined, if that is in one of the user's files.
fn source_of_attribute(
    evaluator: &Evaluator,
    set: NixValue,
    name: &str,
) -> Result<Option<ScriptSource>> {
    let Some(location) = evaluator.attr_location(set, name)? else { return Ok(None) };
    match location.path {
        Some(path) if !location.in_library => {
            Ok(Some(ScriptSource { path, display_name: location.file, line_offset: location.line }))
        }
        _ => Ok(None),
    }
}
