//! The options of `store suite`. Most of them correspond to flags of TestCov, the tool that it replaces.

use std::path::PathBuf;

use crate::{Goal, Reduction};

/// What to run, under which limits, and which files to write.
pub struct Options {
    /// The canonical path of the C program.
    pub program: PathBuf,
    /// A directory that contains the program and, at any depth, the headers that it includes.
    pub sources: PathBuf,
    /// The test suite: a zip file or a directory.
    pub suite: PathBuf,
    pub goal: Goal,
    /// The word size to compile for, 32 or 64. If this is `None`, the suite's metadata decides.
    pub bits: Option<u32>,
    /// Whether a test that is killed by a signal counts as unsuccessful, as it does when TestCov uses
    /// `runexec`.
    pub fails_on_signal: bool,
    pub limits: Limits,
    /// The number of tests to run at the same time.
    pub jobs: usize,
    /// Whether to stop as soon as all goals have been reached.
    pub stops_on_success: bool,
    /// Whether to run the tests even if their results are cached.
    pub rerun: bool,
    /// The directory for the output files.
    pub output: PathBuf,
    pub format: Format,
    /// Whether to report each test's own coverage. Without that, `reduction` is not applied.
    pub is_individual: bool,
    pub reduction: Reduction,
    /// The path of the reduced suite, relative to `output`.
    pub reduced: PathBuf,
    /// Whether to write `coverage.svg`.
    pub has_plot: bool,
}

/// The resources that one test may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The limit on CPU time, or 0 for no limit.
    pub seconds: u64,
    /// The limit on memory, in bytes.
    pub memory: Option<u64>,
    pub cores: usize,
    pub processes: u64,
    /// The limit on the test's output, and separately on its files, in bytes.
    pub files: u64,
}

/// The format of the table that has a row for each test.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Csv,
}

impl Format {
    pub(super) fn file_name(self) -> &'static str {
        match self {
            Self::Json => "results.json",
            Self::Csv => "results.csv",
        }
    }
}
