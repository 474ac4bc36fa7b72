//! Looks packages up in one of Debian's package lists, which is a file called `Packages` or `Sources`.
//!
//! A list has one *stanza* (a block of "Field: value" lines) for each of tens of thousands of packages. So
//! only the names are extracted when it is read, and a stanza is parsed when somebody asks for it.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::ops::Range;
use std::path::Path;

use bstr::ByteVec;
use memchr::memmem::{self, Finder};
use store_core::{Context, Result};

use super::archive::IndexDate;
use super::package::BinaryPackage;
use super::stanza::related_name;
use super::version;

pub(super) struct PackageList {
    /// The archive and the date of the signed release file that names this list.
    pub index: IndexDate,
    /// Whether that release file was verified with the setting `keyring` instead of Debian's keys.
    pub own_keyring: bool,
    text: String,
    /// Where the stanzas of each package are in `text`. A package can have several versions.
    stanzas: HashMap<String, Vec<Range<usize>>>,
    /// The packages that provide each virtual package, in the order of the list.
    providers: HashMap<String, Vec<String>>,
}

/// Finds one field in many stanzas, without parsing them. The field's value must be on one line.
struct FieldFinder(Finder<'static>);

/// The newest version of a binary package, and the source package that builds that version.
pub(super) struct Summary<'a> {
    pub version: &'a str,
    pub source: &'a str,
}

impl PackageList {
    pub(super) fn read(file: &Path, index: IndexDate) -> Result<Self> {
        let bytes = fs::read(file).path_context("read", file)?;
        Ok(Self::new(bytes.into_string_lossy(), index))
    }

    pub(super) fn new(text: String, index: IndexDate) -> Self {
        let name_finder = FieldFinder::new("Package");
        let provides_finder = FieldFinder::new("Provides");
        let mut stanzas: HashMap<_, Vec<_>> = HashMap::new();
        let mut providers: HashMap<_, Vec<_>> = HashMap::new();
        let mut start = 0;
        for end in memmem::find_iter(text.as_bytes(), "\n\n").chain([text.len()]) {
            let range = start..end;
            start = text.len().min(end + 2);
            let stanza = &text[range.clone()];
            let Some(name) = name_finder.value_in(stanza) else { continue };
            stanzas.entry(name.to_owned()).or_default().push(range);
            for provided in provides_finder.value_in(stanza).into_iter().flat_map(|v| v.split(','))
            {
                providers
                    .entry(related_name(provided).to_owned())
                    .or_default()
                    .push(name.to_owned());
            }
        }
        Self { index, own_keyring: false, text, stanzas, providers }
    }

    /// Returns the stanza of each version of the package `name`.
    pub(super) fn stanzas(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.stanzas.get(name).into_iter().flatten().map(|range| &self.text[range.clone()])
    }

    /// Returns each valid version of the binary package `name`, with its stanza.
    pub(super) fn versions(
        &self,
        name: &str,
    ) -> impl Iterator<Item = (BinaryPackage, &str)> + use<'_> {
        self.stanzas(name).filter_map(|stanza| {
            let (_, mut package) = BinaryPackage::parse(stanza)?;
            package.archive = Some(self.index.archive);
            package.date = Some(self.index.date);
            package.own_keyring = self.own_keyring;
            package.invalid_field().is_none().then_some((package, stanza))
        })
    }

    /// Returns the names of the packages that provide the virtual package `name`.
    pub(super) fn providers(&self, name: &str) -> &[String] {
        self.providers.get(name).map_or(&[], Vec::as_slice)
    }

    /// Returns the names of the essential packages, which every Debian system has.
    pub(super) fn essential_names(&self) -> impl Iterator<Item = &str> {
        let finder = FieldFinder::new("Essential");
        let names = self.stanzas.keys().map(String::as_str);
        names.filter(move |name| self.stanzas(name).any(|it| finder.value_in(it) == Some("yes")))
    }
}

/// Returns the newest version of the binary package `name`. If several lists have that
/// version, the first of them supplies it.
pub(super) fn newest(lists: &[PackageList], name: &str) -> Option<BinaryPackage> {
    let versions = lists.iter().rev().flat_map(|list| list.versions(name));
    let packages = versions.map(|(package, _)| package);
    packages.max_by(|left, right| version::compare(&left.version, &right.version))
}

/// Returns the first version of `name` in `lists` with the same `.deb` file as `package`, and its stanza.
pub(super) fn find_file<'a>(
    lists: impl IntoIterator<Item = &'a PackageList>,
    name: &str,
    package: &BinaryPackage,
) -> Option<(BinaryPackage, &'a str)> {
    let mut versions = lists.into_iter().flat_map(|list| list.versions(name));
    versions.find(|(listed, _)| listed.is_same_file(package))
}

/// Returns the summary of every binary package in `lists`, by name.
pub(super) fn summarise(lists: &[PackageList]) -> BTreeMap<&str, Summary<'_>> {
    let version_finder = FieldFinder::new("Version");
    let source_finder = FieldFinder::new("Source");
    let mut summaries: HashMap<&str, Summary<'_>> = HashMap::new();
    for list in lists {
        for name in list.stanzas.keys() {
            for stanza in list.stanzas(name) {
                let Some(version) = version_finder.value_in(stanza) else { continue };
                let known = summaries.get(name.as_str());
                if known.is_none_or(|known| version::compare(version, known.version).is_gt()) {
                    // The field is "NAME" or "NAME (VERSION)". It is omitted if it would repeat the
                    // package's name.
                    let source = source_finder.value_in(stanza).map_or(name.as_str(), related_name);
                    summaries.insert(name, Summary { version, source });
                }
            }
        }
    }
    summaries.into_iter().collect()
}

impl FieldFinder {
    fn new(name: &str) -> Self {
        Self(Finder::new(&format!("\n{name}:")).into_owned())
    }

    fn value_in<'a>(&self, stanza: &'a str) -> Option<&'a str> {
        let pattern = self.0.needle();
        let start = if stanza.as_bytes().starts_with(&pattern[1..]) {
            pattern.len() - 1
        } else {
            self.0.find(stanza.as_bytes())? + pattern.len()
        };
        let rest = &stanza[start..];
        Some(rest[..memchr::memchr(b'\n', rest.as_bytes()).unwrap_or(rest.len())].trim_ascii())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::debian::archive::Archive;

    /// Creates a list. Each of `packages` has a name, a version and further lines of its stanza.
    pub(in crate::debian) fn list(
        archive: Archive,
        packages: &[(&str, &str, &str)],
    ) -> PackageList {
        let hash = "0".repeat(64);
        let stanzas = packages.iter().map(|(name, version, fields)| {
            format!(
                "Package: {name}\nVersion: {version}\nArchitecture: all\n\
                 Filename: pool/{name}_{version}.deb\nSize: 1\nSHA256: {hash}\n{fields}"
            )
        });
        let text = Vec::from_iter(stanzas.map(|stanza| stanza.trim_end().to_owned())).join("\n\n");
        PackageList::new(text, IndexDate { archive, date: "20260131T084500Z".parse().unwrap() })
    }

    #[test]
    fn a_package_records_whether_its_list_needed_the_users_own_keyring() {
        for own_keyring in [false, true] {
            let lists = [PackageList { own_keyring, ..list(Archive::Main, &[("a", "1", "")]) }];
            assert_eq!(newest(&lists, "a").unwrap().own_keyring, own_keyring);
        }
    }

    #[test]
    fn the_newest_version_comes_from_the_first_list_that_has_it() {
        let lists = [
            list(
                Archive::Main,
                &[("a", "1.9", "Provides: x (= 1), y"), ("b", "2", "Essential: yes")],
            ),
            list(Archive::Security, &[("a", "1.10", "Source: s (3)"), ("b", "2", "")]),
        ];
        let archive_of = |name| newest(&lists, name).unwrap().archive.unwrap();
        assert_eq!((archive_of("a"), archive_of("b")), (Archive::Security, Archive::Main));
        let summaries = summarise(&lists);
        assert_eq!((summaries["a"].version, summaries["a"].source), ("1.10", "s"));
        assert_eq!(summaries["b"].source, "b");
        assert_eq!(lists[0].providers("x"), ["a"]);
        assert_eq!(Vec::from_iter(lists[0].essential_names()), ["b"]);
    }
}
