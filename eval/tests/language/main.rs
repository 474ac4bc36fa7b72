//! Tests of the Nix language, through the evaluator's public interface. This file has the helpers.
//!
//! Each case that goes through [`check`] runs twice: once normally, and once with a garbage
//! collection at every allocation. A test in the repository's `tests/e2e` compares the evaluator
//! with a real Nix.

mod api;
mod builtins;
mod derivations;
mod errors;
mod files;
mod generator;
mod host;
mod limits;
mod properties;
mod syntax;

use std::path::Path;
use std::rc::Rc;

use host::MemoryHost;
use store_eval::{EvalOptions, Evaluator, Result};

/// Precedes each test expression. It brings the builtins into scope, and defines `drv`, which
/// creates a derivation with defaults for the required attributes.
const PRELUDE: &str = r#"with builtins; let drv = a: derivation ({ name = "n"; system = "s"; builder = "b"; } // a); in"#;

fn evaluator(options: EvalOptions) -> (Evaluator, Rc<MemoryHost>) {
    let host = Rc::new(MemoryHost::default());
    (Evaluator::new(host.clone(), options), host)
}

/// Returns options that collect garbage at every allocation. A value that the collector cannot see
/// is then soon overwritten, which makes the test fail.
fn gc_stress_options() -> EvalOptions {
    EvalOptions { collect_at_every_allocation: true, ..EvalOptions::default() }
}

/// Evaluates `text` after the prelude, and prints its value.
fn print(nix: &Evaluator, base: &Path, text: &str) -> Result<String> {
    let value = nix.eval_text(format!("{PRELUDE}\n{text}").as_bytes(), base, &[])?;
    Ok(String::from_utf8_lossy(&nix.print(value)?).into_owned())
}

/// Checks pairs of an expression and its printed value. An expected value of `error: TEXT` means
/// that the expression must fail with an error that contains TEXT and has a position.
#[track_caller]
fn check(cases: &[(&str, &str)]) {
    check_in(Path::new("/"), cases);
}

/// Like [`check`], with relative paths starting from `base`.
#[track_caller]
fn check_in(base: &Path, cases: &[(&str, &str)]) {
    check_with(base, &EvalOptions::default(), cases);
}

/// Like [`check_in`], with other options.
#[track_caller]
fn check_with(base: &Path, options: &EvalOptions, cases: &[(&str, &str)]) {
    for collect_at_every_allocation in [false, true] {
        check_once(base, &EvalOptions { collect_at_every_allocation, ..options.clone() }, cases);
    }
}

/// Runs the cases with exactly the given options, each in a new evaluator.
#[track_caller]
fn check_once(base: &Path, options: &EvalOptions, cases: &[(&str, &str)]) {
    let mut failures = String::new();
    for (text, expected) in cases {
        let (nix, _) = evaluator(options.clone());
        let result = print(&nix, base, text);
        if !is_expected(&result, expected) {
            let found = result.unwrap_or_else(|error| format!("error: {error}"));
            failures += &format!("\n{text:.300}\n  expected {expected}\n  found    {found:.1000}");
        }
    }
    assert!(failures.is_empty(), "with {options:?}:{failures}");
}

fn is_expected(result: &Result<String>, expected: &str) -> bool {
    match (result, expected.strip_prefix("error: ")) {
        (Ok(printed), None) => printed == expected,
        (Err(error), Some(part)) => error.to_string().contains(part) && error.location().is_some(),
        _ => false,
    }
}

/// Creates a temporary directory that holds these files.
fn temp_directory(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let directory = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    directory
}
