//! Describes one version of a Debian binary package, as apt's package lists and the lock file `store.lock`
//! have it.
//!
//! Debian's formats consist of *stanzas*: blocks of "Field: value" lines, separated by empty lines.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use store_core::Result;

use super::archive::{Archive, IndexDate, Timestamp};
use super::mirror::ExpectedFile;
use super::stanza::{Stanza, related_name};

/// The fields that decide which packages apt installs together. The lock file keeps them, so that apt can
/// still resolve new packages against a version that the lock file records and that the mirror has since
/// dropped.
const RELATION_FIELDS: [&str; 8] = [
    "Essential",
    "Multi-Arch",
    "Pre-Depends",
    "Depends",
    "Provides",
    "Conflicts",
    "Breaks",
    "Replaces",
];

pub(crate) type PackageNames = BTreeSet<String>;
/// Packages by name.
pub(crate) type PackageMap = BTreeMap<String, BinaryPackage>;

/// A `.deb` file in a repository. The field names are keys in the lock file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BinaryPackage {
    pub version: String,
    pub architecture: String,
    /// The path of the file, relative to the repository's URL.
    pub file: String,
    pub size: u64,
    /// The hash of the file, in hexadecimal.
    pub sha256: String,
    /// Which of Debian's archives, main or security, published the *index* (a signed release file with its
    /// package lists) that listed the file. This and `date` are `None` for a third-party package, and in
    /// lock files whose format is older than version 6.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    /// The `Date` in the release file of the index that listed the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date: Option<Timestamp>,
    /// Whether that index was verified with the setting `keyring` instead of Debian's keys. If so, Debian
    /// may never have published the file, so a download of it must not be evicted from the store.
    #[serde(default, rename = "own-keyring", skip_serializing_if = "std::ops::Not::not")]
    pub own_keyring: bool,
    /// The ID of the third-party repository that has the package, or `None` for Debian's own archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The values of the [`RELATION_FIELDS`], by the field's name in lower case.
    #[serde(flatten)]
    relations: BTreeMap<String, String>,
}

impl BinaryPackage {
    /// Parses a list of packages, and returns each package with its name. A stanza that lacks a required
    /// field is skipped.
    pub(crate) fn parse_all(text: &str) -> impl Iterator<Item = (String, Self)> {
        text.split("\n\n").filter_map(Self::parse)
    }

    /// Parses one stanza, and returns the package with its name.
    pub(super) fn parse(stanza: &str) -> Option<(String, Self)> {
        let stanza = Stanza::parse(stanza);
        let field = |name: &str| stanza.get(name).map(String::from);
        let relations =
            RELATION_FIELDS.iter().filter_map(|name| Some((name.to_lowercase(), field(name)?)));
        let package = Self {
            version: field("Version")?,
            architecture: field("Architecture")?,
            file: field("Filename")?,
            size: field("Size")?.parse().ok()?,
            sha256: field("SHA256")?,
            archive: None,
            date: None,
            own_keyring: false,
            repository: None,
            relations: relations.collect(),
        };
        Some((field("Package")?, package))
    }

    /// Returns the index that listed the package, if that is known.
    pub(crate) fn index(&self) -> Option<IndexDate> {
        Some(IndexDate { archive: self.archive?, date: self.date? })
    }

    /// Copies all that `other` records about the index that listed it.
    pub(crate) fn copy_index_from(&mut self, other: &Self) {
        self.archive = other.archive;
        self.date = other.date;
        self.own_keyring = other.own_keyring;
    }

    /// Whether both packages have the same path and the same contents.
    pub(crate) fn is_same_file(&self, other: &Self) -> bool {
        self.file == other.file && self.sha256 == other.sha256
    }

    pub(super) fn expected_file(&self) -> Result<ExpectedFile<'_>> {
        ExpectedFile::with_sha256(&self.file, self.size, &self.sha256)
    }

    /// Returns the package's stanza for a package list that apt reads.
    pub(crate) fn stanza(&self, name: &str) -> String {
        let Self { version, architecture, file, size, sha256, .. } = self;
        let relations = format_fields(&self.relations);
        format!(
            "Package: {name}\nVersion: {version}\nArchitecture: {architecture}\n\
             Filename: {file}\nSize: {size}\nSHA256: {sha256}\n{relations}\n"
        )
    }

    /// Returns the name of the source package. Debian's archive names the file's directory after it.
    pub(crate) fn source_name(&self) -> String {
        self.file.rsplit('/').nth(1).unwrap_or_default().to_owned()
    }

    /// Returns each dependency of the package, as the names of its alternatives.
    pub(crate) fn dependencies(&self) -> impl Iterator<Item = Vec<&str>> {
        self.clauses("pre-depends").chain(self.clauses("depends"))
    }

    /// Returns the names of the virtual packages that this package provides.
    pub(crate) fn provided_names(&self) -> impl Iterator<Item = &str> {
        self.clauses("provides").flatten()
    }

    /// Returns the name of the first field whose value is unsafe to put in a URL or in apt's input files.
    pub(crate) fn invalid_field(&self) -> Option<&str> {
        let checks = [
            ("version", is_version(&self.version)),
            ("architecture", is_word(&self.architecture, "")),
            ("file", is_archive_path(&self.file)),
            ("sha256", is_sha256(&self.sha256)),
            ("date", self.archive.is_some() == self.date.is_some()),
        ];
        let relation_checks = self.relations.iter().map(|(name, value)| {
            (name.as_str(), is_relation_field(name) && !value.contains(char::is_control))
        });
        checks
            .into_iter()
            .chain(relation_checks)
            .find(|(_, is_valid)| !is_valid)
            .map(|(name, _)| name)
    }

    /// Splits a relation field like "a (>= 1) | b, c" into the names in each clause: `[a, b]` and `[c]`.
    fn clauses(&self, field: &str) -> impl Iterator<Item = Vec<&str>> {
        let clauses = self.relations.get(field).into_iter().flat_map(|value| value.split(','));
        clauses.map(|clause| clause.split('|').map(related_name).collect())
    }
}

/// Formats fields as the lines of a stanza.
pub(super) fn format_fields(fields: &BTreeMap<String, String>) -> String {
    fields.iter().map(|(name, value)| format!("{name}: {value}\n")).collect()
}

pub(super) fn is_relation_field(name: &str) -> bool {
    RELATION_FIELDS.iter().any(|field| field.eq_ignore_ascii_case(name))
}

/// Whether `name` has only the characters that Debian's policy allows in a package name, or upper-case
/// letters.
pub(crate) fn is_package_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_word(name, "+-.")
}

pub(super) fn is_version(text: &str) -> bool {
    is_word(text, "+-.~:")
}

/// Whether `text` is not empty, and consists of ASCII letters, digits and characters of `punctuation`.
pub(super) fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// Whether `text` is a relative path that stays inside a repository.
pub(super) fn is_archive_path(text: &str) -> bool {
    text.split('/').all(|part| part != ".." && is_word(part, "+-._~:%"))
}

/// Whether `text` is a SHA-256 hash in hexadecimal.
pub(crate) fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
