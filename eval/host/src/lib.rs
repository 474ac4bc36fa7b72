//! Connects the Nix evaluator to the user's files, the store and the builder.
//!
//! The crate `store-eval` implements only the language, and reaches everything else through its trait
//! `EvalHost`. This crate implements that trait. It also embeds the Nix library in `lib/`, provides the
//! built-in functions that the library needs, and finds the derivations and tests in a Nix value.
//!
//! Start with [`Evaluation`], which evaluates an [`Expression`]. The caller provides the store and the
//! builder through [`HostServices`].

mod build_failure;
mod error;
mod evaluation;
mod expression;
mod git_ignore;
mod host;
pub mod library;
mod package_names;
mod pending;
mod pin_search;
mod primitives;
mod script_lines;
mod selection;
mod services;
mod spec_tests;
mod suggestions;
mod targets;
mod variants;

pub use build_failure::{describe_task, is_test_failure};
pub use error::ErrorList;
pub use evaluation::{Evaluation, check_variant_names};
pub use expression::{AutoArguments, EvalMode, Expression, current_directory};
pub use git_ignore::may_be_ignored;
pub use git_ignore::{CopiedSource, GitIgnoreFilter, enclosing_repository, record_ignored_files};
pub use pin_search::PinSearch;
pub use selection::{CaseSelector, Shard};
pub use services::{HostServices, HostSettings};
pub use spec_tests::{SpecTest, find_tests};
pub use suggestions::did_you_mean;
pub use variants::{Variants, name_with_variants, variants_of};
