//! Writes a test's coverage report.
//!
//! A *step* is one piece of a test's Python: its setup script `testScript`, or a part of one of the
//! scenarios (*cases*) that follow it. While the test runs, the coverage counters of each step are
//! kept among the logs, in the directory [`COVERAGE_SAMPLES_DIRECTORY`]. They are not read until
//! this module turns them into a report, when the test's output is assembled.

use std::path::{Path, PathBuf};

use store_core::{Result, files};
use store_coverage::{
    COVERAGE_DIRECTORY, CoverageBundle, CoverageSummary, MeasuredCase, MeasuredTest, find_archives,
};

use crate::case_tree::SETUP_STEP;
use crate::context::TestContext;
use crate::logs::COVERAGE_SAMPLES_DIRECTORY;
use crate::report::move_script_output_aside;

/// Turns the counters in the test's output `out` into a coverage report, and removes them.
///
/// `case_directories` has the index and the result directory of each case. Returns `None` if nothing has been
/// measured, as when sanitizers are the only instrumentation.
pub(crate) fn write_report(
    context: &TestContext<'_>,
    out: &Path,
    case_directories: &[(usize, PathBuf)],
) -> Result<Option<CoverageSummary>> {
    let tree = &context.tree;
    let cases = case_directories.iter().map(|&(case, _)| MeasuredCase {
        name: tree.cases[case].name.clone(),
        steps: tree.steps_of(case)[1..].iter().map(|&step| step_id(context, step)).collect(),
    });
    let directories = case_directories.iter().map(|(_, directory)| directory.as_path());
    let bundle = create_bundle(context, out, cases.collect(), directories)?;
    bundle.map(CoverageBundle::write_report).transpose()
}

/// Like [`write_report`] for a fork of the command `store forks`, which is one case with the one step `step`. This
/// writes only the data that `store coverage` needs to make a report of many forks.
pub(crate) fn write_fork_data(
    context: &TestContext<'_>,
    out: &Path,
    name: &str,
    step: String,
) -> Result<()> {
    let case = MeasuredCase { name: name.to_owned(), steps: vec![step] };
    let bundle = create_bundle(context, out, vec![case], std::iter::empty())?;
    bundle.map_or(Ok(()), |bundle| bundle.write_index())
}

/// Creates the coverage directory in `out`, and moves into it the counters from `out` and from `case_directories`.
/// It also gets the sources of all measured code, and the compilers' notes, such as `.gcno` files. Returns `None` if
/// there is nothing to report on.
fn create_bundle<'a>(
    context: &TestContext<'_>,
    out: &'a Path,
    cases: Vec<MeasuredCase>,
    case_directories: impl Iterator<Item = &'a Path>,
) -> Result<Option<CoverageBundle>> {
    let TestContext { job, manifests, .. } = context;
    let counter_directories: Vec<_> = [out]
        .into_iter()
        .chain(case_directories)
        .map(|directory| directory.join(COVERAGE_SAMPLES_DIRECTORY))
        .collect();
    if context.instrumentation.is_none()
        && !counter_directories.iter().any(|directory| directory.exists())
    {
        return Ok(None);
    }
    let test = MeasuredTest {
        name: context.name.into(),
        machines: manifests.iter().map(|manifest| manifest.name.clone()).collect(),
        cases,
        steps: vec![step_id(context, SETUP_STEP)],
    };
    let scratch = job.store.scratch()?;
    let mut bundle = CoverageBundle::create(&scratch.join(COVERAGE_DIRECTORY))?;
    let added = bundle.add_test(&test, &counter_directories);
    // The raw counters are removed even if no report can be made of them.
    for directory in &counter_directories {
        files::remove(directory)?;
    }
    added?;
    bundle.add_imported_sources()?;
    if let Some(instrumentation) = &context.instrumentation {
        for manifest in manifests {
            for archive in find_archives(job.store, &manifest.objects, &manifest.rootfs)? {
                bundle.add_archive(&archive)?;
            }
        }
        bundle.add_external_programs(&instrumentation.external_programs)?;
    }
    if bundle.is_empty() {
        return Ok(None);
    }
    move_script_output_aside(out, COVERAGE_DIRECTORY)?;
    bundle.move_to(&out.join(COVERAGE_DIRECTORY)).map(Some)
}

/// Returns the name under which the counters of a step are kept. The name is the same in every run
/// that has the step, so the counters in a cached case or a snapshot still match their step.
pub(crate) fn step_id(context: &TestContext<'_>, step: usize) -> String {
    // This is the cache key under which a pass of the step is stored.
    let verdict_key = context.tree.steps[step].keys.verdict;
    let key = if context.settings.forks.is_some() {
        context.prepared_network_key()
    } else if context.tree.has_cases() {
        verdict_key
    } else {
        verdict_key.with(context.job.path)
    };
    key.path().to_basename().chars().take(16).collect()
}
