//! Parts a root's large packages from its small ones, so that a further small one is installed
//! without installing the large ones again.
//!
//! It depends on the set alone, and not on what the store happens to hold.

use std::collections::HashMap;

use super::lock::{Names, Packages};

/// A package is large if it takes so many bytes to download, with what it depends on.
const LARGE: u64 = 3 << 20;

/// The large ones among `wanted`, with all in `added` that they depend on. `present` is below.
pub(super) fn large(wanted: &Names, added: &Packages, present: &Packages) -> Packages {
    let mut providers: HashMap<&str, Vec<&str>> = HashMap::new();
    for (name, package) in present.iter().chain(added) {
        for provided in package.clauses("provides").flatten().chain([name.as_str()]) {
            providers.entry(provided).or_default().push(name);
        }
    }
    // `None` if it needs one of the user's own, which come last.
    let closure = |top: &str| {
        let (mut found, mut pending) = (Packages::new(), vec![top]);
        while let Some(name) = pending.pop() {
            let Some(package) = added.get(name).filter(|_| !found.contains_key(name)) else {
                continue;
            };
            found.insert(name.to_owned(), package.clone());
            for clause in package.clauses("pre-depends").chain(package.clauses("depends")) {
                // Which of the alternatives has the right version is apt's to say, so all come along.
                let mut all = clause.iter().filter_map(|it| providers.get(it)).flatten().peekable();
                all.peek()?;
                pending.extend(all);
            }
        }
        Some(found)
    };
    let is_large = |closure: &Packages| closure.values().map(|it| it.size).sum::<u64>() >= LARGE;
    wanted.iter().filter_map(|name| closure(name)).filter(is_large).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::super::package::Package;
    use super::*;

    fn packages(all: &[(&str, u64, &str)]) -> Packages {
        let stanzas = all.iter().map(|(name, mib, fields)| {
            let size = mib << 20;
            format!("Package: {name}\nVersion: 1\nArchitecture: all\nFilename: f\nSize: {size}\nSHA256: 0\n{fields}")
        });
        let text = stanzas.collect::<Vec<_>>().join("\n\n");
        Package::parse_all(&text).map(|(name, package)| (name.to_owned(), package)).collect()
    }

    #[test]
    fn a_package_is_large_by_all_that_it_needs() {
        let present = packages(&[("libc", 9, "Essential: yes")]);
        let added = packages(&[
            ("server", 1, "Depends: libc (>= 2), absent | mailer:any"),
            ("exim", 2, "Provides: mailer (= 1)"),
            ("hello", 1, "Depends: libc"),
            ("plugin", 9, "Pre-Depends: own"),
        ]);
        let wanted = ["server", "hello", "plugin"].map(String::from).into();
        assert_eq!(
            large(&wanted, &added, &present).into_keys().collect::<Vec<_>>(),
            ["exim", "server"]
        );
    }
}
