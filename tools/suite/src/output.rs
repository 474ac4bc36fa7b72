//! Writes the output files of `store suite`. They have the names that TestCov, the tool it replaces, uses.
//!
//! If the suite's goal is to make the program call a function, such as `reach_error`, that function is
//! the *error function*.

mod reduced_suite;
mod table;

use std::fs;

use store_core::{Context, ErrorCategory, Result, files};
use store_coverage::plot::{CoveragePlot, PlotColumn, PlotCurve, PlotValue};

use crate::program::CompiledProgram;
use crate::test_suite::TestSuite;
use crate::{CoverageGoal, SuiteOptions, SuiteResults, TableFormat, harness};

const PLOT_FILE: &str = "coverage.svg";
/// A C program that replays the first test that calls the error function, and that test itself.
const COVERING_PROGRAM_FILE: &str = "covering-test.c";
const COVERING_TEST_FILE: &str = "covering-test.xml";
/// With more tests, each column of the plot stands for several tests.
const MAX_PLOT_COLUMNS: usize = 700;

/// Creates the output directory, and removes the files of an earlier run, so that they are not mistaken for
/// those of this run. It leaves an empty table of results.
pub fn clear_output(options: &SuiteOptions) -> Result<()> {
    let directory = &options.output;
    files::create_directory(directory)
        .map_err(|error| error.with_category(ErrorCategory::Input))?;
    reduced_suite::remove_previous(options)?;
    for name in [PLOT_FILE, COVERING_PROGRAM_FILE, COVERING_TEST_FILE] {
        let path = directory.join(name);
        // The program under test may itself be an earlier run's `covering-test.c`.
        if !path.canonicalize().is_ok_and(|real_path| real_path == options.program) {
            files::remove(&path)?;
        }
    }
    let empty_table = if options.format == TableFormat::Json { "[]\n" } else { "" };
    write_file(options, options.format.file_name(), empty_table.as_bytes())
}

/// Writes the table of results, the plot, the first test that calls the error function, and the
/// reduced suite (a subset of the tests with the same coverage).
pub(super) fn write(
    results: &SuiteResults,
    suite: &mut TestSuite,
    program: &CompiledProgram,
    options: &SuiteOptions,
) -> Result<()> {
    let kept_tests = choose_kept_tests(results, program, options);
    table::write(results, suite, &kept_tests, options)?;
    if options.draws_plot && !results.tests.is_empty() {
        write_file(options, PLOT_FILE, plot(results, options).to_svg().as_bytes())?;
    }
    if options.goal.is_call()
        && let Some(test) = results.tests.iter().position(|test| test.reached.count() > 0)
    {
        let harness =
            harness::standalone_harness(&suite.read_inputs(test)?, &program.missing_definitions);
        write_file(
            options,
            COVERING_PROGRAM_FILE,
            &[&program.source, harness.as_bytes()].concat(),
        )?;
        write_file(options, COVERING_TEST_FILE, &suite.read_file(test)?)?;
    }
    reduced_suite::write(suite, &kept_tests, options)
}

/// Returns the sorted indices of the tests that make up the reduced suite.
fn choose_kept_tests(
    results: &SuiteResults,
    program: &CompiledProgram,
    options: &SuiteOptions,
) -> Vec<usize> {
    let reached: Vec<_> = results.tests.iter().map(|test| &*test.reached).collect();
    let mut kept: Vec<usize> = if options.reports_individual_coverage {
        options.reduction.apply(&reached, &program.goal_positions)
    } else if options.goal.is_call() {
        (0..reached.len()).filter(|test| reached[*test].count() > 0).collect()
    } else {
        (0..reached.len()).collect()
    };
    kept.sort_unstable();
    kept
}

/// Plots a bar for each test's own coverage, and a line for the accumulated coverage.
fn plot(results: &SuiteResults, options: &SuiteOptions) -> CoveragePlot<'static> {
    let mut columns = Vec::new();
    let mut accumulated = Vec::new();
    let mut tests_so_far = 0;
    for group in results.tests.chunks(results.tests.len().div_ceil(MAX_PLOT_COLUMNS)) {
        tests_so_far += group.len();
        let best = group.iter().map(|test| test.reached.count()).max().unwrap_or(0);
        columns.push(PlotColumn {
            label: tests_so_far.to_string(),
            is_highlighted: false,
            bar_percent: options.reports_individual_coverage.then_some(results.percent(best)),
        });
        let percent = results.percent(group[group.len() - 1].accumulated);
        accumulated.push(PlotValue { percent, tooltip: None });
    }
    let kind = match options.goal {
        CoverageGoal::Branches => "Branch",
        CoverageGoal::Conditions => "Condition",
        CoverageGoal::Statements => "Line",
        CoverageGoal::Call(_) => "Error",
    };
    let total = results.percent(results.reached.count());
    let mut title = format!("{kind} coverage: {total}% after {tests_so_far} tests.");
    if options.reports_individual_coverage {
        title += " The bars show each test's own coverage.";
    }
    let curve = PlotCurve { name: "accumulated", colour: "#c80", values: accumulated };
    CoveragePlot { title, max_percent: 100.0, columns, curves: vec![curve] }
}

fn write_file(options: &SuiteOptions, name: &str, bytes: &[u8]) -> Result<()> {
    fs::write(options.output.join(name), bytes).path_context("write in", &options.output)
}
