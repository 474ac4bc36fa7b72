//! Decides which packages of a root file system go into a separate layer for large packages.
//!
//! A root file system is built as a stack of layers, each of which installs some packages. With the large
//! packages in a layer below the small ones, adding a small package does not install the large packages
//! again. The split depends only on the set of packages, and not on what the store happens to hold, so
//! every host generates the same layers.

use std::collections::HashMap;

use super::package::{PackageMap, PackageNames};

/// A package is large if its download, together with its new dependencies, has at least this many bytes.
const LARGE_SIZE: u64 = 3 << 20;

/// For each real or virtual package name, the names of the packages that provide it.
type Providers<'a> = HashMap<&'a str, Vec<&'a str>>;

/// Returns the large packages among `requested`, with their dependencies. `to_install` has all packages
/// that have to be added, and `installed` has those of the layers below.
pub(super) fn large_packages(
    requested: &PackageNames,
    to_install: &PackageMap,
    installed: &PackageMap,
) -> PackageMap {
    let mut providers = Providers::new();
    for (name, package) in installed.iter().chain(to_install) {
        for provided in package.provided_names().chain([name.as_str()]) {
            providers.entry(provided).or_default().push(name);
        }
    }
    let mut large = PackageMap::new();
    for name in requested {
        if let Some(closure) = dependency_closure(name, to_install, &providers)
            && closure.values().map(|package| package.size).sum::<u64>() >= LARGE_SIZE
        {
            large.extend(closure);
        }
    }
    large
}

/// Returns the package `name` and its transitive dependencies, as far as they are in `to_install`.
///
/// Returns `None` if a dependency has no provider. Such a dependency is one of the user's own `.deb` files,
/// which are installed in the top layer. So the package `name` cannot go into a lower layer.
fn dependency_closure(
    name: &str,
    to_install: &PackageMap,
    providers: &Providers<'_>,
) -> Option<PackageMap> {
    let mut closure = PackageMap::new();
    let mut pending = vec![name];
    while let Some(name) = pending.pop() {
        if closure.contains_key(name) {
            continue;
        }
        let Some(package) = to_install.get(name) else { continue };
        closure.insert(name.to_owned(), package.clone());
        for alternatives in package.dependencies() {
            // Only apt knows which alternative has a suitable version, so all of them are included.
            let candidates: Vec<_> = alternatives
                .iter()
                .filter_map(|alternative| providers.get(alternative))
                .flatten()
                .collect();
            if candidates.is_empty() {
                return None;
            }
            pending.extend(candidates);
        }
    }
    Some(closure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debian::package::BinaryPackage;

    /// Creates packages from their names, their sizes in MiB, and their relation fields.
    fn packages(all: &[(&str, u64, &str)]) -> PackageMap {
        let stanzas = all.iter().map(|(name, mib, fields)| {
            let size = mib << 20;
            format!("Package: {name}\nVersion: 1\nArchitecture: all\nFilename: f\nSize: {size}\nSHA256: 0\n{fields}")
        });
        let text = stanzas.collect::<Vec<_>>().join("\n\n");
        BinaryPackage::parse_all(&text).map(|(name, package)| (name.to_owned(), package)).collect()
    }

    #[test]
    fn the_size_of_a_package_includes_its_new_dependencies() {
        let installed = packages(&[("libc", 9, "Essential: yes")]);
        let added = packages(&[
            ("server", 1, "Depends: libc (>= 2), absent | mailer:any"),
            ("exim", 2, "Provides: mailer (= 1)"),
            ("hello", 1, "Depends: libc"),
            ("plugin", 9, "Pre-Depends: own"),
        ]);
        let wanted = ["server", "hello", "plugin"].map(String::from).into();
        assert_eq!(
            large_packages(&wanted, &added, &installed).into_keys().collect::<Vec<_>>(),
            ["exim", "server"]
        );
    }
}
