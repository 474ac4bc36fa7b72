//! Creates coverage reports as store objects, and merges the coverage of several results into one report.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use store_core::{Error, ErrorCategory, HashedFiles, Result, Store, StorePath};
use store_coverage::{
    COVERAGE_DIRECTORY, CounterSample, CoverageBundle, CoverageSummary, ExternalProgram,
    MeasuredTest,
};

/// A coverage report is organised by test, and by step (one piece of a test's Python). Counter
/// files that come from outside `store` appear as one test with one step, both under this name.
const EXTERNAL_TEST_NAME: &str = "files";

/// A coverage report in the store.
pub struct CoverageReport {
    /// The store object, which has the report in its directory `coverage`.
    pub object: StorePath,
    pub summary: CoverageSummary,
}

impl CoverageReport {
    /// Creates a report from the data that `add_data` puts into an empty [`CoverageBundle`].
    pub fn create(
        store: &Store,
        add_data: impl FnOnce(&mut CoverageBundle) -> Result<()>,
    ) -> Result<Self> {
        let scratch = store.scratch()?;
        let directory = scratch.join("result");
        let mut bundle = CoverageBundle::create(&directory.join(COVERAGE_DIRECTORY))?;
        add_data(&mut bundle)?;
        let summary = bundle.write_report()?;
        let source = HashedFiles::read(&directory, None)?;
        let object = store.move_source_with_references("coverage", source, BTreeSet::new())?;
        Ok(Self { object, summary })
    }
}

/// Merges the coverage in `paths` into one report.
///
/// Each path is the result of a run that measured coverage, or a directory of gcc's `.gcda` and
/// `.gcno` files. `source_directory` is where the sources of those `.gcno` files are.
pub fn merge_coverage(
    store: &Store,
    paths: &[PathBuf],
    source_directory: &Path,
) -> Result<CoverageReport> {
    CoverageReport::create(store, |bundle| {
        let mut gcov_directories = Vec::new();
        for path in paths {
            match [&path.join(COVERAGE_DIRECTORY), path]
                .into_iter()
                .find(|candidate| CoverageBundle::exists_in(candidate))
            {
                Some(report) => bundle.add_report(report, None)?,
                None => gcov_directories.push(path.clone()),
            }
        }
        if gcov_directories.is_empty() {
            return Ok(());
        }
        add_gcov_directories(bundle, store, gcov_directories, source_directory)
    })
}

/// Adds directories of gcc's counter files. Each directory appears in the report as one machine.
fn add_gcov_directories(
    bundle: &mut CoverageBundle,
    store: &Store,
    directories: Vec<PathBuf>,
    source_directory: &Path,
) -> Result<()> {
    let scratch = store.scratch()?;
    let mut machines: Vec<String> = Vec::new();
    for directory in &directories {
        let mut counters = CounterSample::from_directory(directory, |name| name.ends_with(".gcda"))
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        if counters.files.is_empty() {
            let message = format!("{} has neither coverage nor .gcda files", directory.display());
            return Err(Error::input(message).hint("run the test with --coverage"));
        }
        for file in &mut counters.files {
            file.name = directory.join(&file.name).display().to_string();
        }
        let name = directory.file_name().unwrap_or("here".as_ref()).to_string_lossy();
        let mut machine = name.trim_start_matches('.').to_owned();
        if machines.contains(&machine) {
            machine = format!("{machine}-{}", machines.len() + 1);
        }
        counters.write(scratch.path(), EXTERNAL_TEST_NAME, &machine)?;
        machines.push(machine);
    }
    let test = MeasuredTest {
        name: EXTERNAL_TEST_NAME.into(),
        machines,
        cases: Vec::new(),
        steps: vec![EXTERNAL_TEST_NAME.into()],
    };
    bundle.add_test(&test, &[scratch.path().into()])?;
    bundle.add_external_programs(&[ExternalProgram {
        name: EXTERNAL_TEST_NAME.into(),
        paths: directories,
        sources: source_directory.into(),
        prefix: ".".into(),
    }])
}
