//! The built-in functions that `lib/variants` uses to build packages with sanitizers or coverage
//! counters, and to replace packages.
//!
//! Such a build is called a *variant*, and its *kind* is a name such as `asan` or `coverage`. The
//! *entry file* is the Nix file that the command line names.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use store_core::StorePath;
use store_eval::{ContextElement, Evaluator, NixValue, Result};

use super::{as_strings, string_list, to_eval_error};
use crate::expression::current_directory;
use crate::git_ignore::enclosing_repository;
use crate::host::StoreHost;
use crate::package_names::GraphPackageNames;

pub(super) fn register(evaluator: &mut Evaluator, host: &Rc<StoreHost>) {
    let variants = &host.settings.variants;
    let replaced = variants.replacements.iter().map(|(name, _)| name);
    let names = variants.packages_by_kind.values().flatten().chain(replaced);
    host.requested_names.borrow_mut().requested.extend(names.cloned());

    let mut define = |name, primitive: fn(&Evaluator, &StoreHost, NixValue) -> Result<NixValue>| {
        let host = host.clone();
        evaluator.register(name, 1, move |evaluator, arguments| {
            primitive(evaluator, &host, arguments[0])
        });
    };
    define("__commandLine", command_line);
    define("__noteAsked", record_requested);
    define("__noteMatched", record_matched);
    define("__namesIn", package_names);
    define("__sourceOrigins", source_origins);
    // `__inRepository path` returns the name that coverage reports use for `path`.
    define("__inRepository", |evaluator, host, path| {
        Ok(evaluator.string(relative_to_repository(host, &evaluator.as_path(path)?)))
    });
    // `__repository` ignores its argument, and returns the top of the entry file's Git repository, or
    // else the entry file's directory.
    define("__repository", |evaluator, host, _| Ok(evaluator.path(host.services.repository())));
}

/// `__commandLine` ignores its argument, and returns the variants and replacements that the command line
/// requests. `isOn` is false if the Nix library must ignore all variants and replacements, even those that
/// Nix code requests. `store graph` evaluates once that way, to get a baseline to compare with.
fn command_line(evaluator: &Evaluator, host: &StoreHost, _: NixValue) -> Result<NixValue> {
    let variants = &host.settings.variants;
    let directory = current_directory().map_err(to_eval_error)?;
    let packages_by_kind: Vec<_> = variants
        .packages_by_kind
        .iter()
        .map(|(kind, names)| (kind.as_str(), string_list(evaluator, names)))
        .collect();
    let replacements: Vec<_> = variants
        .replacements
        .iter()
        .map(|(name, text)| (name.as_str(), replacement(evaluator, text, &directory)))
        .collect();
    Ok(evaluator.set(&[
        ("isOn", evaluator.bool(!variants.disabled)),
        ("variants", evaluator.set(&packages_by_kind)),
        ("replacements", evaluator.set(&replacements)),
    ]))
}

/// Converts the `EXPR` of `--replace NAME=EXPR` to a path if it names a file, and otherwise to the function
/// `{ pkgs, lib, old }: EXPR`.
fn replacement(evaluator: &Evaluator, text: &str, directory: &Path) -> NixValue {
    let path = directory.join(text);
    let looks_like_file = (text.ends_with(".nix") || text.ends_with(".deb")) && !text.contains(' ');
    match path.canonicalize() {
        Ok(file) => evaluator.path(&file),
        // The file is missing. Returning its path anyway gives the user an error about that file,
        // and not about an undefined Nix variable.
        Err(_) if looks_like_file => evaluator.path(&path),
        Err(_) => {
            let function = format!("{{ pkgs, lib, old }}: {text}");
            evaluator.delay_text(function.as_bytes(), directory, &[])
        }
    }
}

/// `__noteAsked names` records that Nix code has requested variants or replacements for these packages,
/// so that `store` can report the names that match no package. It returns `names != [ ]`.
fn record_requested(evaluator: &Evaluator, host: &StoreHost, names: NixValue) -> Result<NixValue> {
    let names = as_strings(evaluator, names)?;
    add_names(&mut host.requested_names.borrow_mut().requested, &names);
    Ok(evaluator.bool(!names.is_empty()))
}

/// `__noteMatched names` records that these requested names have matched a package. It returns
/// `names != [ ]`.
fn record_matched(evaluator: &Evaluator, host: &StoreHost, names: NixValue) -> Result<NixValue> {
    let names = as_strings(evaluator, names)?;
    add_names(&mut host.requested_names.borrow_mut().matched, &names);
    Ok(evaluator.bool(!names.is_empty()))
}

fn add_names(set: &mut BTreeSet<String>, names: &[&str]) {
    set.extend(names.iter().map(ToString::to_string));
}

/// `__namesIn string` returns the names of the packages that the context of `string` depends on: `own`
/// for those that are defined with `mkDerivation`, and `debian` for Debian's.
fn package_names(evaluator: &Evaluator, host: &StoreHost, string: NixValue) -> Result<NixValue> {
    let mut names = GraphPackageNames::default();
    names.add_graph(host, derivations_in_context(evaluator, string)?).map_err(to_eval_error)?;
    Ok(evaluator.set(&[
        ("own", string_list(evaluator, names.own)),
        ("debian", string_list(evaluator, names.debian)),
    ]))
}

/// `__sourceOrigins string` returns a line for each source of the derivations in the context of `string`.
/// A line has the source's store path, a tab, and the source's path in the repository.
fn source_origins(evaluator: &Evaluator, host: &StoreHost, string: NixValue) -> Result<NixValue> {
    let mut lines = String::new();
    for derivation in derivations_in_context(evaluator, string)? {
        for source in host.derivation(&derivation).map_err(to_eval_error)?.input_sources {
            if let Some(origin) = host.origin(&source) {
                lines += &format!("{source}\t{}\n", relative_to_repository(host, &origin));
            }
        }
    }
    Ok(evaluator.string(lines))
}

fn derivations_in_context(evaluator: &Evaluator, string: NixValue) -> Result<Vec<StorePath>> {
    let paths = evaluator.context(string)?.into_iter().filter_map(|dependency| match dependency {
        ContextElement::Derivation(path) | ContextElement::Output(path, _) => Some(path),
        ContextElement::Path(_) => None,
    });
    Ok(paths.collect())
}

/// Returns the name that coverage reports use for a path on the host. The name is the same in every checkout.
///
/// It is relative to the entry file's repository. A path outside that repository is made relative to its
/// own repository, or else to its parent directory.
fn relative_to_repository(host: &StoreHost, path: &Path) -> String {
    let relative = path.strip_prefix(host.services.repository()).ok().or_else(|| {
        let base = enclosing_repository(path).or(path.parent())?;
        path.strip_prefix(base).ok()
    });
    let name = relative.unwrap_or(path).to_string_lossy().replace(char::is_control, "?");
    if name.is_empty() { ".".into() } else { name }
}
