//! A fact is one part of a machine's state other than a file, such as a process, a route or a
//! firewall chain. The *change tracker* scans a machine before and after each run of a
//! configuration script, so that `store converge` can report what the script changes. It compares
//! the facts of two scans.
//!
//! This module also has the helpers that read facts from `/proc` and `/sys`.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};

use store_agent::tracking::Subject;

/// One thing that exists in the machine.
pub(super) struct Fact {
    pub subject: Subject,
    /// The name under which a change is reported.
    pub name: String,
    /// A hash that differs once the thing has been changed, or replaced by another of the same name.
    pub identity: u64,
    /// A few words about the thing's state, for the report.
    pub summary: Option<String>,
}

impl Fact {
    /// Creates a fact that counts as unchanged while its name and its `state` stay the same.
    pub(super) fn new(subject: Subject, name: impl Into<String>, state: impl Hash) -> Self {
        let name = name.into();
        Self { subject, identity: digest((&name, state)), name, summary: None }
    }

    pub(super) fn with_summary(self, summary: String) -> Self {
        Self { summary: Some(summary), ..self }
    }
}

/// Hashes a value, for comparisons within this process.
pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Parses a table whose columns are separated by white space. Rows for which `parse` returns `None`
/// are skipped.
pub(super) fn rows<T>(file: &str, parse: impl Fn(&[&str]) -> Option<T>) -> Vec<T> {
    read_text(file)
        .lines()
        .filter_map(|line| parse(&Vec::from_iter(line.split_whitespace())))
        .collect()
}

/// Reads a text file. A file that cannot be read counts as empty.
pub(super) fn read_text(file: &str) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// Lists the names in a directory. A directory that cannot be read counts as empty.
pub(super) fn names_in(directory: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
