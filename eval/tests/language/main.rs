//! The evaluator's tests, through its public interface. `tests/e2e/differential.rs` in the root
//! package compares with a real Nix.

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
use store_eval::{Evaluator, Options, Result};

/// Brings the builtins into scope, and `drv`, which fills in what a derivation must have.
const PRELUDE: &str = r#"with builtins; let drv = a: derivation ({ name = "n"; system = "s"; builder = "b"; } // a); in"#;

fn evaluator(options: Options) -> (Evaluator, Rc<MemoryHost>) {
    let host = Rc::new(MemoryHost::default());
    (Evaluator::new(host.clone(), options), host)
}

/// Collects garbage at nearly every chance, so that a value lost to the collector shows.
fn stressed() -> Options {
    Options { collect_every: Some(1), ..Options::default() }
}

fn print(nix: &Evaluator, base: &Path, text: &str) -> Result<String> {
    let value = nix.eval_text(format!("{PRELUDE}\n{text}").as_bytes(), base, &[])?;
    Ok(String::from_utf8_lossy(&nix.print(value)?).into_owned())
}

/// Each expression must print as its text, or fail with what follows `error: ` in its message.
#[track_caller]
fn check(cases: &[(&str, &str)]) {
    check_in(Path::new("/"), cases);
}

/// Like [`check`], with relative paths starting from `base`.
#[track_caller]
fn check_in(base: &Path, cases: &[(&str, &str)]) {
    check_with(base, &stressed(), cases);
}

/// Like [`check_in`], with other options.
#[track_caller]
fn check_with(base: &Path, options: &Options, cases: &[(&str, &str)]) {
    let agrees = |outcome: &Result<String>, expected: &str| match (
        outcome,
        expected.strip_prefix("error: "),
    ) {
        (Ok(printed), None) => printed == expected,
        (Err(error), Some(part)) => error.to_string().contains(part) && error.location().is_some(),
        _ => false,
    };
    let mut faults = String::new();
    for (text, expected) in cases {
        let outcome = print(&evaluator(options.clone()).0, base, text);
        if !agrees(&outcome, expected) {
            let found = outcome.unwrap_or_else(|error| format!("error: {error}"));
            faults += &format!("\n{text:.300}\n  expected {expected}\n  found    {found:.1000}");
        }
    }
    assert!(faults.is_empty(), "{faults}");
}

/// A temporary folder with these files.
fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let top = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
    for (name, content) in files {
        let path = top.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    top
}
