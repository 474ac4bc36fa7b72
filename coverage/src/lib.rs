//! Turns the counters of programs that gcc, LLVM or Go has instrumented, and lcov's tracefiles, into
//! coverage reports.
//!
//! The crate uses these terms throughout:
//!
//! | Term | Meaning |
//! |---|---|
//! | unit | Code with one array of counters: a gcc translation unit, a whole LLVM or Go program, or one file in a tracefile |
//! | notes | The compiler's description of what a unit's counters stand for, such as a `.gcno` file |
//! | archive | The notes and the source files of one package |
//! | step | One piece of a test's Python |
//! | case | A named scenario of a test, which is a list of steps |
//! | sample | The counter files that were collected from one machine during one step of a test |
//! | point | Something in a source file that can be reached: a line, a function or a branch |
//!
//! A [`CoverageBundle`] gathers archives and samples, and [`CoverageBundle::write_report`] turns them into
//! HTML, lcov and Cobertura files. The crate runs nothing, and knows machines only by their names.

mod archive;
mod bundle;
mod counters;
mod discover;
mod exclusions;
mod external;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gcov;
mod go;
mod goals;
mod llvm;
mod merge;
mod model;
mod paths;
pub mod plot;
mod point;
mod point_set;
mod reader;
mod render;
mod sample;
mod summary;
#[cfg(test)]
mod tests;
mod tracefile;
mod unit;

pub use bundle::CoverageBundle;
pub use discover::{Instrumentation, find_archives};
pub use external::{CounterProbe, ExternalProgram};
pub use goals::{GcovGoalKind, GcovGoals};
pub use point_set::{PointSet, remove_redundant_sets, small_cover};
pub use sample::{CounterFile, CounterSample, MeasuredCase, MeasuredTest};
pub use summary::{CoverageFigures, CoverageSummary, HitCount};
pub use tracefile::{ImportedSource, ImportedTracefile};

/// The directory of a test's result that holds its coverage report.
pub const COVERAGE_DIRECTORY: &str = "coverage";

/// The result of parsing a file. An error is a clause about that file, such as "it is damaged". It ends
/// up in a warning of the form "NAME is left out: it is damaged".
type ParseResult<T> = Result<T, &'static str>;
