//! The built-in function with which `pkgs.pythonEnv` resolves pip requirements to files to download.
//!
//! The requirements are resolved here, and not in a derivation, because they may contain the credentials
//! of a package index and so must never enter the store.

use std::rc::Rc;

use store_core::{Error, StorePath};
use store_eval::{Evaluator, NixValue, ValueKind};
use store_packages::{Requirements, distribution_object_name};

use super::{as_strings, to_eval_error};
use crate::host::StoreHost;

pub(super) fn register(evaluator: &mut Evaluator, host: &Rc<StoreHost>) {
    let host = host.clone();
    evaluator.register("__pythonFiles", 3, move |evaluator, arguments| {
        python_files(evaluator, &host, arguments)
    });
}

/// `__pythonFiles requirements pip inspect` returns the wheels and source archives that the
/// project's lock file, `store.lock`, pins for the requirements.
///
/// - `requirements` is a list of lines, or the path of a requirements file.
/// - `pip` is the `.drv` path of a derivation that unpacks pip and its dependencies.
/// - `inspect` is a function from a source archive to the `.drv` path of a derivation that gets the
///   archive's metadata with `pip install --report`.
fn python_files(
    evaluator: &Evaluator,
    host: &StoreHost,
    arguments: &[NixValue],
) -> store_eval::Result<NixValue> {
    let requirements = if evaluator.kind(arguments[0])? == ValueKind::List {
        Requirements::from_lines(&as_strings(evaluator, arguments[0])?)
    } else {
        host.real_path(&evaluator.as_path(arguments[0])?).and_then(|file| Requirements::read(&file))
    };
    let pip = evaluator.as_str(arguments[1])?;
    let build_pip = || Ok(host.services.store()?.real_path(&build(host, pip)?));

    // An evaluation error is kept aside, so that it reaches the user with its position.
    let mut eval_error = None;
    let inspect = |file: &str, sha256: &str| {
        let report = evaluator.call(arguments[2], &[describe_file(evaluator, file, sha256)]);
        match report.and_then(|derivation| evaluator.as_str(derivation)) {
            Ok(derivation) => build(host, derivation),
            Err(error) => Err(Error::input(eval_error.insert(error).message())),
        }
    };
    let files = requirements.and_then(|requirements| {
        host.services.debian()?.python_files(&requirements, build_pip, inspect)
    });
    let files = files.map_err(|error| eval_error.unwrap_or_else(|| to_eval_error(error)))?;
    let files: Vec<_> =
        files.iter().map(|(file, sha256)| describe_file(evaluator, file, sha256)).collect();
    Ok(evaluator.list(&files))
}

/// Creates the attribute set that stands for a wheel or a source archive in Nix code.
fn describe_file(evaluator: &Evaluator, file: &str, sha256: &str) -> NixValue {
    evaluator.set(&[
        ("name", evaluator.string(distribution_object_name(file))),
        ("file", evaluator.string(file)),
        ("sha256", evaluator.string(sha256)),
    ])
}

/// Builds the derivation with this `.drv` path, and returns its output `out`.
fn build(host: &StoreHost, derivation: &str) -> store_core::Result<StorePath> {
    let derivation = derivation.parse().map_err(Error::input)?;
    Ok(host.build(&[(derivation, "out".into())])?.remove(0))
}
