//! Collects the names of the packages in a graph of derivations. These are the names that the user can
//! give to `--variant`, `--coverage` and `--replace`.
//!
//! Those flags build a package in another way, called a *variant*, or replace it. The *Nix library*
//! is the code in the repository's `lib/`, which is embedded in `store`.

use std::collections::{BTreeSet, HashSet};

use store_core::{Result, StorePath};

use crate::host::StoreHost;
use crate::variants::derivation_attribute;

/// Packages that the Nix library builds for its own use, and that the user cannot name.
const INTERNAL_PACKAGES: [&str; 4] =
    ["asan-runtime", "environment", "kernel-modules", "ubsan-runtime"];

#[derive(Default)]
pub(crate) struct GraphPackageNames {
    /// The packages that are defined with `mkDerivation`.
    pub own: BTreeSet<String>,
    /// The Debian packages that Nix code names. Their dependencies are not included.
    pub debian: BTreeSet<String>,
}

impl GraphPackageNames {
    /// Adds the packages among `derivations` and among everything that they are built from.
    pub(crate) fn add_graph(
        &mut self,
        host: &StoreHost,
        derivations: Vec<StorePath>,
    ) -> Result<()> {
        let mut pending = derivations;
        let mut seen = HashSet::new();
        while let Some(path) = pending.pop() {
            if !seen.insert(path.clone()) {
                continue;
            }
            let derivation = host.derivation(&path)?;
            let name = derivation.name.as_str();
            if let b"builtin:debian-package" | b"builtin:debian-rebuilt" =
                derivation.builder.as_slice()
            {
                // A derivation that lists several packages is a group, such as the toolchain. No
                // variant applies to a group.
                if let Some(package) = derivation_attribute(&derivation, "packages")
                    && !package.is_empty()
                    && !package.contains(' ')
                {
                    self.debian.insert(package);
                }
                continue;
            }
            let is_from_mk_derivation =
                derivation_attribute(&derivation, "__runtimeInputs").is_some();
            if is_from_mk_derivation && !INTERNAL_PACKAGES.contains(&name) {
                let pname = derivation_attribute(&derivation, "pname");
                self.own.insert(pname.unwrap_or_else(|| without_version(name).into()));
            }
            // Skip what the library adds by itself: `python-root` runs the test script, and every build
            // uses Bash.
            if name != "python-root" {
                let inputs = derivation.input_derivations.into_keys();
                pending.extend(inputs.filter(|input| input.name() != "debian-bash.drv"));
            }
        }
        Ok(())
    }
}

/// Removes the version from a derivation's name, as `builtins.parseDrvName` does.
fn without_version(name: &str) -> &str {
    let mut dashes = name.match_indices('-').map(|(index, _)| index);
    let end =
        dashes.find(|index| name[index + 1..].starts_with(|next: char| !next.is_alphabetic()));
    &name[..end.unwrap_or(name.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_starts_at_the_first_dash_that_no_letter_follows() {
        assert_eq!(without_version("lib-foo-1.2-rc1"), "lib-foo");
        assert_eq!(without_version("lib-foo"), "lib-foo");
    }
}
