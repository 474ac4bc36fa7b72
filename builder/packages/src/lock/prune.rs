//! Removes the unused entries from `store.lock`, the file that pins package versions, for
//! `store lock --prune`.
//!
//! A *set* is the combination of Debian packages that one build or machine asks for. The *base system* is
//! the set that all other sets are installed on. This module does not find out what is in use: the code
//! that supplies Debian and Python packages records a [`PinKey`] whenever it looks an entry up.

use std::collections::BTreeSet;

use super::{InstallRequest, LockFile};

/// What an entry of the lock file is looked up by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PinKey {
    Set(InstallRequest),
    /// The name of a Debian source package.
    Source(String),
    /// The lines of a Python environment's requirements.
    Python(Vec<String>),
    /// The name and the tag of a container image.
    Image(String),
}

impl LockFile {
    /// Whether the lock file has an entry for `key`.
    pub(crate) fn has_entry(&self, key: &PinKey) -> bool {
        match key {
            PinKey::Set(request) => self.pinned_packages(request).is_some(),
            PinKey::Source(name) => self.source(name).is_some(),
            PinKey::Python(requirements) => self.python_files(requirements).is_some(),
            PinKey::Image(name) => self.images.contains_key(name),
        }
    }

    /// Keeps only the base system, the entries for the keys in `used`, and the Debian packages that the
    /// remaining sets install. Nothing that remains is changed.
    pub(crate) fn prune(&mut self, used: &BTreeSet<PinKey>) {
        let mut used_sets = Vec::new();
        for key in used.iter().chain([&PinKey::Set(InstallRequest::default())]) {
            if let PinKey::Set(request) = key {
                used_sets.extend(self.find_set(&self.names_beyond_base(request), request).cloned());
            }
        }
        self.sets.retain(|set| used_sets.contains(set));

        let mut installed: BTreeSet<&String> = BTreeSet::new();
        for set in &self.sets {
            installed.extend(&set.installs);
            installed.extend(set.wanted.iter().filter(|name| !set.third_party.contains_key(*name)));
        }
        self.packages.retain(|name, _| installed.contains(name));
        self.sources.retain(|name, _| used.contains(&PinKey::Source(name.clone())));
        self.python.retain(|set| used.contains(&PinKey::Python(set.wanted.clone())));
        self.images.retain(|name, _| used.contains(&PinKey::Image(name.clone())));
    }

    /// Returns a copy that has no sets of Debian packages.
    pub(crate) fn without_sets(&self) -> Self {
        let mut copy = self.clone();
        copy.sets.clear();
        copy.packages.clear();
        copy
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debian::control::ControlFile;

    /// This has the base system, `curl`, a local package (the user's own `.deb`) that needs `curl`, a
    /// third-party package, the source of `curl`, and a Python environment.
    const SAMPLE: &str = include_str!("samples/version-5.toml");

    fn sample() -> LockFile {
        LockFile::parse(SAMPLE.as_bytes()).unwrap()
    }

    fn request(names: &[&str]) -> InstallRequest {
        let names = names.iter().map(|name| name.to_string()).collect();
        InstallRequest { names, ..InstallRequest::default() }
    }

    /// Asks for a newer version of the sample's local package.
    fn local_request() -> InstallRequest {
        let text = "Package: mine\nVersion: 2\nArchitecture: all\nDepends: curl";
        InstallRequest { local: [ControlFile::parse(text).unwrap()].into(), ..request(&["mine"]) }
    }

    fn all_keys() -> Vec<PinKey> {
        let repositories = ["21de82c6d6bd80b1".to_owned()].into();
        vec![
            PinKey::Set(request(&["curl", "dash"])),
            PinKey::Set(local_request()),
            PinKey::Set(InstallRequest { repositories, ..request(&["tool"]) }),
            PinKey::Source("curl".into()),
            PinKey::Python(vec!["six".into()]),
        ]
    }

    /// Prunes the sample, and checks that the result is a valid lock file.
    fn pruned(used: impl IntoIterator<Item = PinKey>) -> LockFile {
        let mut lock_file = sample();
        lock_file.prune(&used.into_iter().collect());
        LockFile::parse(lock_file.to_toml().as_bytes()).unwrap()
    }

    #[test]
    fn exactly_the_used_entries_remain() {
        assert_eq!(pruned(all_keys()), sample());
        for (used_index, used) in all_keys().into_iter().enumerate() {
            let lock_file = pruned([used]);
            for (index, key) in all_keys().iter().enumerate() {
                assert_eq!(lock_file.has_entry(key), index == used_index, "{used_index} {index}");
            }
        }
    }

    #[test]
    fn a_package_remains_as_long_as_any_set_installs_it() {
        assert_eq!(pruned([PinKey::Set(local_request())]).packages, sample().packages);

        // A key without an entry keeps nothing, and the base system needs no key.
        let lock_file = pruned([PinKey::Set(request(&["curl", "jq"]))]);
        assert_eq!(Vec::from_iter(lock_file.packages.keys()), ["apt", "dash"]);
        assert!(lock_file.has_base());
    }
}
