//! The options of `store suite`. Most of them correspond to flags of TestCov, the tool that it replaces.

use std::path::PathBuf;

use crate::{CoverageGoal, ReductionStrategy};

/// What to run, under which limits, and which files to write.
pub struct SuiteOptions {
    /// The canonical path of the C program.
    pub program: PathBuf,
    /// A directory that contains the program and, at any depth, the headers that it includes.
    pub sources: PathBuf,
    /// The test suite: a zip file or a directory.
    pub suite: PathBuf,
    /// What the suite should cover: branches, conditions, statements or the call of one function.
    pub goal: CoverageGoal,
    /// The word size to compile for, 32 or 64. If this is `None`, the suite's metadata decides.
    pub bits: Option<u32>,
    /// Whether a test that is killed by a signal counts as unsuccessful, as it does in TestCov
    /// unless that is given `--no-runexec`.
    pub fails_on_signal: bool,
    pub limits: TestLimits,
    /// The number of tests to run at the same time.
    pub jobs: usize,
    /// Whether to stop as soon as the coverage is complete.
    pub stops_on_success: bool,
    /// Whether to run the tests even if their results are cached.
    pub rerun: bool,
    /// The directory for the output files.
    pub output: PathBuf,
    pub format: TableFormat,
    /// Whether to report each test's own coverage. Without that, `reduction` is not applied.
    pub reports_individual_coverage: bool,
    /// How the tests of the reduced suite are chosen.
    pub reduction: ReductionStrategy,
    /// Where to write the reduced suite, a subset of the tests with the same coverage. The path is
    /// relative to `output`.
    pub reduced_suite: PathBuf,
    /// Whether to write `coverage.svg`.
    pub draws_plot: bool,
}

/// The resources that one test may use.
#[derive(Clone, Copy, Debug)]
pub struct TestLimits {
    /// The limit on CPU time, or 0 for no limit.
    pub cpu_seconds: u64,
    /// The limit on memory, in bytes.
    pub memory: Option<u64>,
    pub cores: usize,
    pub processes: u64,
    /// The limit on the test's output, and separately on its files, in bytes.
    pub disk_bytes: u64,
}

/// The format of the table that has a row for each test.
#[derive(Clone, Copy, PartialEq)]
pub enum TableFormat {
    Json,
    Csv,
}

impl TableFormat {
    pub(super) fn file_name(self) -> &'static str {
        match self {
            Self::Json => "results.json",
            Self::Csv => "results.csv",
        }
    }
}
