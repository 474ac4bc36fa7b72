//! Variants and replacements of packages, as requested with `--variant`, `--coverage` and `--replace`.
//!
//! A variant is another way to build a package, for example with a sanitizer or with coverage counters.
//! A replacement substitutes one package for another throughout a dependency graph. The Nix code in
//! `lib/variants` applies both. This module holds the requests, and reads the result from derivations.

use std::collections::{BTreeMap, BTreeSet};

use store_core::{Derivation, Store, StorePath};

/// The variants and replacements that the user has requested on the command line.
#[derive(Clone, Default)]
pub struct Variants {
    /// For each kind of variant, such as `asan` or `coverage`, the names of the packages to build that way.
    pub packages_by_kind: BTreeMap<String, Vec<String>>,
    /// Pairs of a package name and its replacement, which is a file name or a Nix expression.
    pub replacements: Vec<(String, String)>,
    /// If set, even the variants and replacements that Nix code requests are ignored.
    pub disabled: bool,
}

impl Variants {
    /// Returns the setting under which every package is built exactly as it is defined.
    pub fn disabled() -> Self {
        Self { disabled: true, ..Self::default() }
    }

    pub fn has_coverage(&self) -> bool {
        self.packages_by_kind.contains_key("coverage")
    }
}

/// Tracks the package names in variants and replacements, so that a misspelt name can be reported.
#[derive(Default)]
pub(crate) struct RequestedNames {
    /// The names that the command line or Nix code has used in a variant or a replacement.
    pub requested: BTreeSet<String>,
    /// The requested names that have matched some package.
    pub matched: BTreeSet<String>,
}

/// Returns the kinds of variant, such as `asan`, that the derivation at `path` is built as. The list is
/// empty if `path` is not a readable derivation.
pub fn variants_of(store: &Store, path: &StorePath) -> Vec<String> {
    if path.is_derivation()
        && let Ok(derivation) = store.read_derivation(path)
        && let Some(kinds) = derivation_attribute(&derivation, "__variants")
    {
        return kinds.split_whitespace().map(String::from).collect();
    }
    Vec::new()
}

/// Appends the variants of the derivation at `path` to `name`, as in "libfoo (asan, coverage)".
pub fn name_with_variants(store: &Store, path: &StorePath, name: &str) -> String {
    let kinds = variants_of(store, path);
    if kinds.is_empty() { name.to_owned() } else { format!("{name} ({})", kinds.join(", ")) }
}

/// Returns an attribute of a derivation as text, whether or not the derivation uses `__structuredAttrs`.
pub(crate) fn derivation_attribute(derivation: &Derivation, name: &str) -> Option<String> {
    let Some(json) = derivation.variable("__json") else {
        return derivation.variable(name).map(|value| String::from_utf8_lossy(value).into_owned());
    };
    let attributes: serde_json::Value = serde_json::from_slice(json).ok()?;
    let value = attributes.get(name)?;
    Some(value.as_str().map_or_else(|| value.to_string(), String::from))
}
