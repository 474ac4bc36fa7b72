//! One model of coverage, for gcc, LLVM and Go.
//!
//! A compiler's notes say what each counter of a unit stands for. A [`Share`] has the counter files
//! that one place has given during one step. A [`Bundle`] gathers both, and [`Bundle::report`] turns
//! them into hits of lines, functions and branches. This crate knows of machines only their names.

mod archive;
mod bundle;
mod counters;
mod discover;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gcov;
mod go;
mod goals;
mod llvm;
mod merge;
mod model;
mod outside;
mod paths;
mod reader;
mod reduce;
mod render;
mod share;
mod summary;
mod unit;

pub use bundle::{Bundle, Case, Test};
pub use discover::{Instrumented, archives};
pub use goals::{Goals, Measure};
pub use outside::{Outside, Probe};
pub use reduce::{Reached, prune, smallest};
pub use share::{CounterFile, Share};
pub use summary::{Count, Figures, Summary};

/// The folder of a result that has its coverage.
pub const FOLDER: &str = "coverage";

/// An error says what is wrong with a file, as the end of a sentence about it.
type Parsed<T> = Result<T, &'static str>;
