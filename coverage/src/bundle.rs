//! Gathers the inputs of a coverage report, and then writes the report.
//!
//! There are two kinds of input. An *archive* holds one package's source files and *notes*, which
//! are the compiler's description of what each counter stands for. A *sample* holds the counters
//! from one machine during one *step*, a piece of a test's Python. A *case* is a named list of
//! steps.
//!
//! The inputs stay in the report's directory, so that the report can later be merged with others:
//!
//! | Path | Holds |
//! |---|---|
//! | `data/index.json` | The list of archives and tests |
//! | `data/notes/` | For each package, an archive of its compiler notes and source files |
//! | `data/counts/N/` | The counter samples of the Nth test, one file for each step and machine |

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use store_core::{Context, Error, Result, files};

use crate::merge::{self, TestSamples};
use crate::model::{CoverageModel, RecordsByFile};
use crate::{
    CounterSample, CoverageSummary, ExternalProgram, MeasuredTest, archive, go, render, tracefile,
};

const INDEX_FILE: &str = "data/index.json";
const ARCHIVE_DIRECTORY: &str = "data/notes";
const FORMAT_VERSION: u32 = 1;

/// The inputs of a report that is being put together.
pub struct CoverageBundle {
    /// The directory of the report.
    directory: PathBuf,
    index: BundleIndex,
}

/// The contents of `data/index.json`.
#[derive(Serialize, Deserialize)]
struct BundleIndex {
    version: u32,
    /// The file names of the archives.
    #[serde(rename = "notes")]
    archives: BTreeSet<String>,
    tests: Vec<MeasuredTest>,
}

impl CoverageBundle {
    /// Starts an empty report in `directory`.
    pub fn create(directory: &Path) -> Result<Self> {
        files::create_directory(&directory.join(ARCHIVE_DIRECTORY))?;
        let index =
            BundleIndex { version: FORMAT_VERSION, archives: BTreeSet::new(), tests: Vec::new() };
        Ok(Self { directory: directory.to_owned(), index })
    }

    /// Renames the report's directory.
    pub fn move_to(self, directory: &Path) -> Result<Self> {
        fs::rename(&self.directory, directory).path_context("create", directory)?;
        Ok(Self { directory: directory.to_owned(), ..self })
    }

    /// Whether `directory` holds a coverage report.
    pub fn exists_in(directory: &Path) -> bool {
        directory.join(INDEX_FILE).is_file()
    }

    /// Adds the archive of one package's notes and sources, unless the bundle already has it.
    pub fn add_archive(&mut self, bytes: &[u8]) -> Result<()> {
        let name = format!("{}.tar.gz", &blake3::hash(bytes).to_hex()[..32]);
        let path = archive_path(&self.directory, &name);
        if self.index.archives.insert(name) {
            fs::write(&path, bytes).path_context("write", &path)?;
        }
        Ok(())
    }

    /// Creates and adds an archive for each program that was built with coverage outside the store.
    ///
    /// Call this after adding the tests. A Go program writes its notes only when it runs, so those notes
    /// are among the tests' samples.
    pub fn add_external_programs(&mut self, programs: &[ExternalProgram]) -> Result<()> {
        if programs.is_empty() {
            return Ok(());
        }
        let go_metadata = self.collect_files(go::METADATA_MAGIC);
        for program in programs {
            self.add_archive(&program.build_archive(&go_metadata)?)?;
        }
        Ok(())
    }

    /// Adds the sources of the [imported tracefiles](crate::ImportedTracefile) in the samples. Call this after
    /// adding the tests.
    pub fn add_imported_sources(&mut self) -> Result<()> {
        for bytes in self.collect_files(archive::MAGIC) {
            self.add_archive(&bytes)?;
        }
        Ok(())
    }

    /// Whether the bundle has no code to report on.
    pub fn is_empty(&self) -> bool {
        self.index.archives.is_empty()
    }

    /// Adds a test, and copies each of its samples from the first of `sample_directories` that has it.
    ///
    /// If the bundle has a test with the same name and the same setup steps (those that run before
    /// all cases), the two are treated as parts of one test, as when `--shard` has divided its
    /// cases. A step that both parts have then counts once.
    pub fn add_test(&mut self, test: &MeasuredTest, sample_directories: &[PathBuf]) -> Result<()> {
        // These names become file names.
        for name in test.machines.iter().chain(test.all_steps()) {
            if name.contains('/') || name.starts_with('.') {
                let message = format!("'{name}' cannot be the name of a machine or a step");
                return Err(Error::input(message));
            }
        }
        let test_index = self.index.merge_test(test);
        let wanted: BTreeSet<_> = self.index.tests[test_index].sample_file_names().collect();
        let destination = samples_path(&self.directory, test_index);
        files::create_directory(&destination)?;
        for directory in sample_directories {
            // The directory is missing if no counters were collected.
            let Ok(entries) = fs::read_dir(directory) else { continue };
            for entry in entries.flatten() {
                let copy = destination.join(entry.file_name());
                if entry.file_name().to_str().is_some_and(|name| wanted.contains(name))
                    && entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
                    && !copy.exists()
                {
                    fs::write(&copy, read(&entry.path())?).path_context("write", &copy)?;
                }
            }
        }
        Ok(())
    }

    /// Adds all inputs of the report in `directory`. For a report on one test, `test_name` renames it.
    pub fn add_report(&mut self, directory: &Path, test_name: Option<&str>) -> Result<()> {
        let index_path = directory.join(INDEX_FILE);
        let index: BundleIndex = serde_json::from_slice(&read(&index_path)?).map_err(|cause| {
            Error::input(&cause).with_source(cause).during(index_path.display())
        })?;
        if index.version != FORMAT_VERSION {
            let message = format!("{} has version {}", index_path.display(), index.version);
            return Err(Error::input(message).hint("upgrade store"));
        }
        for name in index.archives.iter().filter(|name| !name.contains('/')) {
            self.add_archive(&read(&archive_path(directory, name))?)?;
        }
        for (test_index, mut test) in index.tests.into_iter().enumerate() {
            if let Some(name) = test_name {
                test.name = name.to_owned();
            }
            self.add_test(&test, &[samples_path(directory, test_index)])?;
        }
        Ok(())
    }

    /// Completes the inputs, so that [`Self::add_report`] can read them, but creates no report.
    pub fn write_index(&self) -> Result<()> {
        let path = self.directory.join(INDEX_FILE);
        let json = serde_json::to_vec(&self.index).expect("the index is plain data");
        fs::write(&path, json).path_context("write", &path)
    }

    /// Adds up the counters, writes all files of the report, and returns its figures.
    pub fn write_report(self) -> Result<CoverageSummary> {
        self.write_index()?;
        let Self { directory, index } = &self;
        let archives: Vec<_> =
            index.archives.iter().map(|name| archive_path(directory, name)).collect();
        let model = CoverageModel::load(&archives, || self.collect_trace_records());
        let merged =
            merge::merge_samples(&model, &self.test_samples(), |scope, hits, counters| {
                render::write_scope(directory, &model, scope, hits, counters)
            })?;
        let summary = CoverageSummary::new(&merged);
        render::write_totals(directory, &merged, &summary)?;
        Ok(summary)
    }

    fn test_samples(&self) -> Vec<TestSamples<'_>> {
        let tests = self.index.tests.iter().enumerate();
        tests
            .map(|(index, test)| TestSamples {
                test,
                directory: samples_path(&self.directory, index),
            })
            .collect()
    }

    /// Returns the distinct files in all samples that start with `magic`.
    fn collect_files(&self, magic: &[u8]) -> BTreeSet<Vec<u8>> {
        self.sample_contents().filter(|bytes| bytes.starts_with(magic)).collect()
    }

    fn collect_trace_records(&self) -> RecordsByFile {
        let mut records = RecordsByFile::new();
        // The warning about a damaged tracefile comes when the counts are added up.
        for record in
            self.sample_contents().flat_map(|bytes| tracefile::parse(&bytes).unwrap_or_default())
        {
            records.entry(record.files[0].clone()).or_default().insert(record.unit_id(), record);
        }
        records
    }

    /// Returns the contents of each counter file in all samples.
    fn sample_contents(&self) -> impl Iterator<Item = Vec<u8>> {
        let paths = self.test_samples().into_iter().flat_map(|TestSamples { test, directory }| {
            test.sample_file_names().map(move |name| directory.join(name))
        });
        let samples = paths.filter_map(|path| CounterSample::read(&path).ok());
        samples.flat_map(|sample| sample.files).map(|file| file.bytes)
    }
}

impl BundleIndex {
    /// Appends `test`, or adds its new cases to an earlier part of the same test. Returns its index.
    fn merge_test(&mut self, test: &MeasuredTest) -> usize {
        let is_same = |known: &MeasuredTest| known.name == test.name && known.steps == test.steps;
        let Some(index) = self.tests.iter().position(is_same) else {
            self.tests.push(test.clone());
            return self.tests.len() - 1;
        };
        let cases = &mut self.tests[index].cases;
        for case in &test.cases {
            if !cases.iter().any(|known| known.name == case.name) {
                cases.push(case.clone());
            }
        }
        cases.sort_by(|a, b| a.name.cmp(&b.name));
        index
    }
}

fn archive_path(report: &Path, name: &str) -> PathBuf {
    report.join(ARCHIVE_DIRECTORY).join(name)
}

fn samples_path(report: &Path, test_index: usize) -> PathBuf {
    report.join(format!("data/counts/{test_index}"))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).path_context("read", path)
}
