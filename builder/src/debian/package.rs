//! One version of one Debian package, as apt's index and the lock describe it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The fields that decide what apt installs together. The lock keeps them, so that apt can add to
/// it after the mirror has dropped a pinned version.
pub(super) const RELATIONS: [&str; 8] = [
    "Essential",
    "Multi-Arch",
    "Pre-Depends",
    "Depends",
    "Provides",
    "Conflicts",
    "Breaks",
    "Replaces",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Package {
    pub version: String,
    pub architecture: String,
    /// From the top of the archive.
    pub file: String,
    pub size: u64,
    /// In hexadecimal.
    pub sha256: String,
    /// The ID of the further repository that it is from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// By the field's name in lower case.
    #[serde(flatten)]
    relations: BTreeMap<String, String>,
}

impl Package {
    /// Reads the stanzas that `apt-cache` prints. One that lacks a field is left out.
    pub(crate) fn parse_all(text: &str) -> impl Iterator<Item = (&str, Self)> {
        text.split("\n\n").filter_map(|stanza| {
            let fields: BTreeMap<_, _> =
                stanza.lines().filter_map(|l| l.split_once(": ")).collect();
            let field = |name: &str| fields.get(name).map(|value| value.trim().to_owned());
            let relations = RELATIONS.iter().filter_map(|n| Some((n.to_lowercase(), field(n)?)));
            let package = Self {
                version: field("Version")?,
                architecture: field("Architecture")?,
                file: field("Filename")?,
                size: field("Size")?.parse().ok()?,
                sha256: field("SHA256")?,
                repository: None,
                relations: relations.collect(),
            };
            Some((*fields.get("Package")?, package))
        })
    }

    /// The stanza that apt reads.
    pub(crate) fn stanza(&self, name: &str) -> String {
        let Self { version, architecture, file, size, sha256, relations, .. } = self;
        let relations: String = relations.iter().map(|(k, v)| format!("{k}: {v}\n")).collect();
        format!(
            "Package: {name}\nVersion: {version}\nArchitecture: {architecture}\n\
             Filename: {file}\nSize: {size}\nSHA256: {sha256}\n{relations}\n"
        )
    }

    /// The name of its source package, which is that of its folder in the archive.
    pub(crate) fn source(&self) -> String {
        self.file.rsplit('/').nth(1).unwrap_or_default().to_owned()
    }

    /// The names in each clause of a field, such as "depends".
    pub(crate) fn clauses(&self, field: &str) -> impl Iterator<Item = Vec<&str>> {
        let clauses = self.relations.get(field).into_iter().flat_map(|value| value.split(','));
        clauses.map(|it| {
            it.split('|').filter_map(|it| it.trim().split([' ', '(', ':']).next()).collect()
        })
    }

    /// The first field that holds something which it must not. They end up in URLs and apt's files.
    pub(crate) fn invalid_field(&self) -> Option<&str> {
        let checks = [
            ("version", is_word(&self.version, "+-.~:")),
            ("architecture", is_word(&self.architecture, "")),
            ("file", is_archive_path(&self.file)),
            ("sha256", is_sha256(&self.sha256)),
        ];
        let relations = self.relations.iter().map(|(name, value)| {
            let known = RELATIONS.iter().any(|known| known.eq_ignore_ascii_case(name));
            (name.as_str(), known && !value.contains(char::is_control))
        });
        checks.into_iter().chain(relations).find(|(_, valid)| !valid).map(|(name, _)| name)
    }
}

/// Whether Debian's policy allows this as the name of a package.
pub(crate) fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_word(name, "+-.")
}

pub(super) fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

pub(super) fn is_archive_path(text: &str) -> bool {
    text.split('/').all(|part| part != ".." && is_word(part, "+-._~:%"))
}

pub(super) fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
