//! Creates coverage reports as store objects, and merges the coverage of several results into one report.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use store_core::{Context, Error, ErrorCategory, HashedFiles, Result, Store, StorePath};
use store_coverage::{
    COVERAGE_DIRECTORY, CounterSample, CoverageBundle, CoverageSummary, ExternalProgram,
    ImportedSource, ImportedTracefile, MeasuredTest,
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
/// Each path is the result of a run that measured coverage, an lcov tracefile, or a directory of gcc's
/// `.gcda` and `.gcno` files. `source_directory` has the source files that the last two kinds name.
pub fn merge_coverage(
    store: &Store,
    paths: &[PathBuf],
    source_directory: &Path,
) -> Result<CoverageReport> {
    CoverageReport::create(store, |bundle| {
        let mut external_paths = Vec::new();
        for path in paths {
            match [&path.join(COVERAGE_DIRECTORY), path]
                .into_iter()
                .find(|candidate| CoverageBundle::exists_in(candidate))
            {
                Some(report) => bundle.add_report(report, None)?,
                None => external_paths.push(path.clone()),
            }
        }
        if external_paths.is_empty() {
            return Ok(());
        }
        add_external_paths(bundle, store, external_paths, source_directory)
    })
}

/// Adds tracefiles, and directories of gcc's counter files. Each appears in the report as one machine.
fn add_external_paths(
    bundle: &mut CoverageBundle,
    store: &Store,
    paths: Vec<PathBuf>,
    source_directory: &Path,
) -> Result<()> {
    let scratch = store.scratch()?;
    let mut machines: Vec<String> = Vec::new();
    for path in &paths {
        let counters = if path.is_file() {
            read_tracefile(path, source_directory)
        } else {
            read_gcov_directory(path)
        };
        let counters = counters.map_err(|error| error.with_category(ErrorCategory::Input))?;
        let name = path.file_name().unwrap_or("here".as_ref()).to_string_lossy();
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
    let (tracefiles, directories): (Vec<_>, Vec<_>) =
        paths.into_iter().partition(|path| path.is_file());
    if !tracefiles.is_empty() {
        bundle.add_imported_sources()?;
    }
    if directories.is_empty() {
        return Ok(());
    }
    bundle.add_external_programs(&[ExternalProgram {
        name: EXTERNAL_TEST_NAME.into(),
        paths: directories,
        sources: source_directory.into(),
        prefix: ".".into(),
    }])
}

fn read_gcov_directory(directory: &Path) -> Result<CounterSample> {
    let mut counters = CounterSample::from_directory(directory, |name| name.ends_with(".gcda"))?;
    if counters.files.is_empty() {
        let message = format!("{} has neither coverage nor .gcda files", directory.display());
        return Err(Error::input(message).hint("run the test with --coverage"));
    }
    for file in &mut counters.files {
        file.name = directory.join(&file.name).display().to_string();
    }
    Ok(counters)
}

fn read_tracefile(path: &Path, source_directory: &Path) -> Result<CounterSample> {
    let tracefile = ImportedTracefile::parse(&fs::read(path).path_context("read", path)?)
        .map_err(|reason| Error::input(format!("cannot import {}: {reason}", path.display())))?;
    let top = source_directory.canonicalize().path_context("read", source_directory)?;
    let location = path.canonicalize().path_context("read", path)?;
    let sources =
        tracefile.source_paths().iter().map(|name| find_source(name, &location, &top)).collect();
    Ok(CounterSample {
        files: tracefile.into_counter_files(EXTERNAL_TEST_NAME, sources).into(),
        losses: Vec::new(),
    })
}

/// Looks below `top` for the source file that the tracefile at `location` calls `name`.
///
/// A relative name usually starts from a directory above the tracefile. An absolute name may come from another
/// computer, so its leading directories are dropped until the rest exists below `top`.
fn find_source(name: &str, location: &Path, top: &Path) -> ImportedSource {
    let mut candidates: Vec<_> =
        location.ancestors().skip(1).chain([top]).map(|directory| directory.join(name)).collect();
    let components: Vec<_> = Path::new(name).components().collect();
    let is_dependency = ["/node_modules/", "/site-packages/", "/.cargo/"]
        .iter()
        .any(|marker| name.contains(marker));
    if components.first() == Some(&Component::RootDir)
        && !is_dependency
        && !name.starts_with("/usr/include/")
    {
        candidates.extend(
            (1..components.len()).map(|start| top.join(PathBuf::from_iter(&components[start..]))),
        );
    }
    for candidate in candidates.iter().filter_map(|candidate| candidate.canonicalize().ok()) {
        if let Ok(relative) = candidate.strip_prefix(top)
            && let Ok(text) = fs::read(&candidate)
        {
            return ImportedSource {
                name: relative.to_string_lossy().into_owned(),
                text: Some(text),
            };
        }
    }
    ImportedSource { name: name.to_owned(), text: None }
}
