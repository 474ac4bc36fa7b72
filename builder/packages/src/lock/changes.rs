//! Describes the differences between two states of a lock file, for `store lock --update` and `--prune`.
//!
//! The lock file, `store.lock`, holds *pins*: the exact version and hash of each package. A *set* is the
//! combination of Debian packages that one build or test machine asks for. A *third-party package*
//! comes from an apt repository other than Debian's.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{LockFile, PinnedSet};
use crate::python::distribution::project_and_version;

/// What has changed in a lock file, with one line of text for each change. The field names are keys in the
/// output of `store lock --json`.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LockChanges {
    /// Debian's binary packages, in lines such as "hello 1.0-1 -> 2.10-5" and "jq 1.7 removed".
    #[serde(rename = "changes")]
    debian_packages: Vec<String>,
    source_packages: Vec<String>,
    third_party_packages: Vec<String>,
    python_packages: Vec<String>,
    /// The container images, each with the start of its digest in place of a version.
    images: Vec<String>,
    /// The sets, in lines such as "(curl, jq) removed".
    sets: Vec<String>,
    python_environments: Vec<String>,
    /// Whether anything differs. This can be true without any line, if only a detail such as the path of a
    /// package's file differs.
    #[serde(skip)]
    pub has_differences: bool,
}

/// The pins of one kind of package, by the package's name.
#[derive(Default)]
struct PinnedVersions(BTreeMap<String, PackagePins>);

/// All pins of one package. A third-party package can have a different version in each set, and a Python
/// package can have a different version in each environment.
#[derive(Default)]
struct PackagePins {
    versions: BTreeSet<String>,
    hashes: BTreeSet<String>,
}

impl LockChanges {
    pub(crate) fn between(old: &LockFile, new: &LockFile) -> Self {
        let compare = |pins_of: fn(&LockFile) -> PinnedVersions| {
            compare_versions(&pins_of(old), &pins_of(new))
        };
        Self {
            debian_packages: compare(debian_versions),
            source_packages: compare(source_versions),
            third_party_packages: compare(third_party_versions),
            python_packages: compare(python_versions),
            images: compare(image_versions),
            sets: compare_sets(old, new),
            python_environments: compare_python_environments(old, new),
            has_differences: old != new,
        }
    }

    /// Returns all lines. Debian's binary packages come first, and each other line starts with its kind.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = self.debian_packages.clone();
        for (kind, changes) in [
            ("source package", &self.source_packages),
            ("third-party package", &self.third_party_packages),
            ("Python package", &self.python_packages),
            ("image", &self.images),
            ("set", &self.sets),
            ("Python environment", &self.python_environments),
        ] {
            lines.extend(changes.iter().map(|change| format!("{kind} {change}")));
        }
        lines
    }
}

impl PinnedVersions {
    fn add(&mut self, name: &str, version: &str, hash: &str) {
        let pins = self.0.entry(name.to_owned()).or_default();
        pins.versions.insert(version.to_owned());
        pins.hashes.insert(hash.to_owned());
    }
}

fn debian_versions(lock_file: &LockFile) -> PinnedVersions {
    let mut pins = PinnedVersions::default();
    for (name, package) in &lock_file.packages {
        pins.add(name, &package.version, &package.sha256);
    }
    pins
}

fn source_versions(lock_file: &LockFile) -> PinnedVersions {
    let mut pins = PinnedVersions::default();
    for (name, source) in &lock_file.sources {
        for file in &source.files {
            pins.add(name, &source.version, &file.sha256);
        }
    }
    pins
}

fn third_party_versions(lock_file: &LockFile) -> PinnedVersions {
    let mut pins = PinnedVersions::default();
    for (name, package) in lock_file.sets.iter().flat_map(|set| &set.third_party) {
        pins.add(name, &package.version, &package.sha256);
    }
    pins
}

fn python_versions(lock_file: &LockFile) -> PinnedVersions {
    let mut pins = PinnedVersions::default();
    for (file, hash) in lock_file.python.iter().flat_map(|set| &set.files) {
        if let Some((name, version)) = project_and_version(file) {
            pins.add(&name, version, hash);
        }
    }
    pins
}

fn image_versions(lock_file: &LockFile) -> PinnedVersions {
    let mut pins = PinnedVersions::default();
    for (name, digest) in &lock_file.images {
        pins.add(name, &digest.to_hex()[..12], &digest.to_hex());
    }
    pins
}

fn compare_versions(old: &PinnedVersions, new: &PinnedVersions) -> Vec<String> {
    let list = |pins: &PackagePins| join(&pins.versions);
    let mut lines = Vec::new();
    for name in BTreeSet::from_iter(old.0.keys().chain(new.0.keys())) {
        match (old.0.get(name), new.0.get(name)) {
            (Some(before), Some(after)) if before.versions != after.versions => {
                lines.push(format!("{name} {} -> {}", list(before), list(after)));
            }
            (Some(before), Some(after)) if before.hashes != after.hashes => {
                lines.push(format!("{name} {} has another hash", list(after)));
            }
            (None, Some(after)) => lines.push(format!("{name} {} added", list(after))),
            (Some(before), None) => lines.push(format!("{name} {} removed", list(before))),
            _ => {}
        }
    }
    lines
}

/// Lists the sets that were removed or added, and the sets that now install other packages.
fn compare_sets(old: &LockFile, new: &LockFile) -> Vec<String> {
    let mut lines = Vec::new();
    for (before, request) in old.sets.iter().zip(old.requests()) {
        match new.find_set(&before.wanted, &request) {
            None => lines.push(format!("{} removed", describe_set(before))),
            Some(after) if !installs_the_same(before, after) => {
                lines.push(format!("{} changed", describe_set(before)));
            }
            Some(_) => {}
        }
    }
    for (after, request) in new.sets.iter().zip(new.requests()) {
        if old.find_set(&after.wanted, &request).is_none() {
            lines.push(format!("{} added", describe_set(after)));
        }
    }
    lines
}

/// Compares the names of Debian's packages, whose versions all sets share, and the files of the
/// third-party packages.
fn installs_the_same(left: &PinnedSet, right: &PinnedSet) -> bool {
    let third_party_hashes = |set: &PinnedSet| -> Vec<String> {
        set.third_party.values().map(|package| package.sha256.clone()).collect()
    };
    left.installs == right.installs && third_party_hashes(left) == third_party_hashes(right)
}

fn describe_set(set: &PinnedSet) -> String {
    let names = join(set.local.keys().chain(&set.wanted));
    let names = if names.is_empty() { "Debian's base" } else { names.as_str() };
    let origin = if set.repositories.is_empty() { "" } else { " with third-party repositories" };
    format!("({names}){origin}")
}

fn compare_python_environments(old: &LockFile, new: &LockFile) -> Vec<String> {
    let mut lines = Vec::new();
    for before in &old.python {
        match new.python_files(&before.wanted) {
            None => lines.push(format!("({}) removed", join(&before.wanted))),
            Some(files) if *files != before.files => {
                lines.push(format!("({}) changed", join(&before.wanted)));
            }
            Some(_) => {}
        }
    }
    for after in &new.python {
        if old.python_files(&after.wanted).is_none() {
            lines.push(format!("({}) added", join(&after.wanted)));
        }
    }
    lines
}

fn join<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(items.into_iter().map(String::as_str)).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("samples/version-5.toml");

    fn changes(old: &str, new: &str) -> LockChanges {
        let parse = |text: &str| LockFile::parse(text.as_bytes()).unwrap();
        LockChanges::between(&parse(old), &parse(new))
    }

    /// Checks the lines for replacing `from` with `to` in the sample.
    #[track_caller]
    fn check(from: &str, to: &str, expected: &[&str]) {
        let changes = changes(SAMPLE, &SAMPLE.replace(from, to));
        assert_eq!(changes.lines(), expected);
        assert_eq!(changes.has_differences, from != to);
    }

    #[test]
    fn every_kind_of_package_is_compared_and_debian_comes_first() {
        check("curl", "curl", &[]);
        check("x | y", "x | z", &[]);
        check(
            "1:2~3",
            "4",
            &[
                "apt 1:2~3 -> 4",
                "curl 1:2~3 -> 4",
                "dash 1:2~3 -> 4",
                "source package curl 1:2~3 -> 4",
                "third-party package tool 1:2~3 -> 4",
            ],
        );
        check(
            "six-1.0-py3-none-any.whl",
            "Six-1.1.tar.gz",
            &["Python package six 1.0 -> 1.1", "Python environment (six) changed"],
        );
        check(
            ".whl\" = \"0",
            ".whl\" = \"1",
            &["Python package six 1.0 has another hash", "Python environment (six) changed"],
        );
        check(
            "installs = []",
            "installs = [\"curl\"]",
            &["set (tool) with third-party repositories changed"],
        );
    }

    #[test]
    fn removed_and_added_entries_are_listed() {
        let oldest = include_str!("samples/version-1.toml");
        let entries = [
            "source package curl 1:2~3",
            "third-party package tool 1:2~3",
            "Python package six 1.0",
            "set (mine)",
            "set (tool) with third-party repositories",
            "Python environment (six)",
        ];
        assert_eq!(
            changes(SAMPLE, oldest).lines(),
            entries.map(|entry| format!("{entry} removed"))
        );
        assert_eq!(changes(oldest, SAMPLE).lines(), entries.map(|entry| format!("{entry} added")));
    }
}
