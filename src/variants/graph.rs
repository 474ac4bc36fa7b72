//! The names by which the packages of a graph can be given a variant.

use std::collections::{BTreeSet, HashSet};

use store_core::{Derivation, Result, StorePath};
use store_eval::Dependency;

use crate::host::Host;

/// What the library builds for itself.
const INTERNAL: [&str; 4] = ["asan-runtime", "environment", "kernel-modules", "ubsan-runtime"];

#[derive(Default)]
pub(super) struct Names {
    /// Those of `mkDerivation`.
    pub own: BTreeSet<String>,
    /// Debian's packages that are named, and not only depended on.
    pub debian: BTreeSet<String>,
}

pub(super) fn derivations(context: Vec<Dependency>) -> Vec<StorePath> {
    let paths = context.into_iter().filter_map(|dependency| match dependency {
        Dependency::Derivation(path) | Dependency::Output(path, _) => Some(path),
        Dependency::Path(_) => None,
    });
    paths.collect()
}

pub(super) fn names(host: &Host, mut pending: Vec<StorePath>) -> Result<Names> {
    let (mut names, mut seen) = (Names::default(), HashSet::new());
    while let Some(path) = pending.pop() {
        if !seen.insert(path.clone()) {
            continue;
        }
        let derivation = host.derivation(&path)?;
        let (builder, name) = (derivation.builder.as_slice(), &derivation.name);
        if let b"builtin:debian-package" | b"builtin:debian-rebuilt" = builder {
            // Several are a group, such as the toolchain, which no variant changes.
            let package = attribute(&derivation, "packages");
            names.debian.extend(package.filter(|it| !it.is_empty() && !it.contains(' ')));
            continue;
        }
        if attribute(&derivation, "__runtimeInputs").is_some() && !INTERNAL.contains(&&**name) {
            names.own.insert(attribute(&derivation, "pname").unwrap_or_else(|| bare(name).into()));
        }
        if name != "python-root" {
            // Every build has it.
            let inputs = derivation.input_derivations.into_keys();
            pending.extend(inputs.filter(|input| input.name() != "debian-bash.drv"));
        }
    }
    Ok(names)
}

/// Whether the attributes are structured or not.
pub(super) fn attribute(derivation: &Derivation, name: &str) -> Option<String> {
    let Some(json) = derivation.variable("__json") else {
        return derivation.variable(name).map(|it| String::from_utf8_lossy(it).into_owned());
    };
    let value = serde_json::from_slice::<serde_json::Value>(json).ok()?.get(name)?.clone();
    Some(value.as_str().map_or_else(|| value.to_string(), String::from))
}

/// A name without its version, as `builtins.parseDrvName` has it.
fn bare(name: &str) -> &str {
    let mut dashes = name.match_indices('-').map(|(at, _)| at);
    let version = dashes.find(|at| name[at + 1..].starts_with(|it: char| !it.is_alphabetic()));
    &name[..version.unwrap_or(name.len())]
}
