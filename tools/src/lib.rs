//! Test tools that are built on the crates below. They know nothing of each other, nor of the language.

pub mod converge;
pub mod suite;
