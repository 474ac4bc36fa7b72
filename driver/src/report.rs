//! What happened in a test, and the files that say so.

mod cases;
mod drawing;
mod flaky;
mod import;
mod junit;
mod page;
mod saved;
mod summary;
#[cfg(test)]
mod tests;
mod watches;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use store_builder::PassedParts;
use store_core::{Context, HistoryKey, Kind, Result, Source, Store, StorePath, files};
use store_vmimage::Manifest;

pub use self::cases::{CaseResult, Runs};
pub use self::flaky::Flakiness;
pub(crate) use self::saved::{adopt_files, set_aside};
pub use self::summary::Summary;
pub(crate) use self::watches::{Mark, Watched};
use crate::measures::SHARES;

const JSON: &str = "report.json";
const JUNIT: &str = "junit.xml";
const PAGE: &str = "index.html";
/// The folder of the files that `net.capture()` writes.
pub(crate) const CAPTURES: &str = "network";
/// The folder that has the result of each case.
pub(crate) const CASES: &str = "cases";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub name: String,
    pub passed: bool,
    #[serde(flatten)]
    pub flakiness: Flakiness,
    /// The test left no result of its own, so this report holds only the reason.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unfinished: bool,
    /// It was a prompt, and so neither passed nor failed anything.
    pub interactive: bool,
    pub seconds: f64,
    /// Of those, how long `testScript` took.
    #[serde(alias = "script_seconds")]
    pub(crate) script_seconds: f64,
    pub(crate) accelerator: String,
    /// That of `testScript`, or else that of the first case that has one.
    pub failure: Option<Failure>,
    pub cases: Vec<CaseResult>,
    /// With `--repeat`, for a test without cases.
    pub runs: Option<Runs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<store_coverage::Summary>,
    /// For a case, the step after which it has taken up an earlier run's snapshot.
    pub(crate) resumed: Option<String>,
    pub(crate) machines: Vec<String>,
    pub(crate) network: Vec<Card>,
    pub(crate) steps: Vec<Step>,
    /// The subtests, and the tests that were imported.
    pub(crate) tests: Vec<Case>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) watches: Vec<Watched>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) events: Vec<Mark>,
    /// The paths of the other files of the result.
    pub(crate) files: Vec<String>,
    /// Only a pass has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) history: Option<History>,
}

/// Says which failures would contradict a pass. It travels with the pass, so that the pass can be
/// checked on a host that has none of the test's inputs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct History {
    /// The key of the failure history.
    pub key: String,
    /// The hashes of the steps and cases that have passed.
    pub parts: BTreeSet<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failure {
    pub message: String,
    /// `None` for `testScript`.
    pub case: Option<String>,
    /// In the script, from 1. The lines of a case's steps are counted on from there.
    pub line: Option<usize>,
    /// The same, counted from the start of the step that has it.
    #[serde(alias = "line_in_step")]
    pub line_in_step: Option<usize>,
    /// That line.
    pub text: Option<String>,
    /// Where the user has written it. Only the command knows that, so a test's own result lacks it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
}

/// A network card.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Card {
    pub machine: String,
    pub interface: String,
    pub vlan: u16,
    pub addresses: Vec<String>,
}

/// One call of the script's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    /// Empty for a subtest, and for a call of `net`.
    pub machine: String,
    pub call: String,
    /// Such as the command, or the port.
    pub subject: String,
    /// In the script.
    pub line: Option<usize>,
    /// Seconds into the test.
    pub start: f64,
    pub seconds: f64,
    pub passed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Case {
    /// The machine and the file that it was imported from; `None` for a subtest.
    pub suite: Option<String>,
    /// The case in whose steps it ran.
    pub case: Option<String>,
    pub class: Option<String>,
    pub name: String,
    pub seconds: f64,
    pub outcome: Outcome,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    Skipped,
}

impl Report {
    /// Reads the report in a test's result.
    pub fn read(folder: &Path) -> Result<Self> {
        let file = folder.join(JSON);
        serde_json::from_slice(&fs::read(&file).path_context("read", &file)?)
            .path_context("read", &file)
    }

    /// Reads only the field `history` of the report in a test's result.
    pub(crate) fn read_passed_parts(folder: &Path) -> Result<Option<PassedParts>> {
        #[derive(Deserialize)]
        struct Fields {
            history: Option<History>,
        }
        let file = folder.join(JSON);
        let text = fs::read(&file).path_context("read", &file)?;
        let Fields { history } = serde_json::from_slice(&text).path_context("read", &file)?;
        let Some(History { key, parts }) = history else { return Ok(None) };
        let key = StorePath::from_basename(key.as_bytes()).ok().and_then(HistoryKey::from_path);
        let input_history =
            key.ok_or("its history has an invalid key").path_context("read", &file)?;
        Ok(Some(PassedParts { input_history, hashes: parts.into_iter().collect() }))
    }

    /// Returns the report of a test that has left no result of its own.
    pub fn unfinished(name: &str, reason: &str) -> Self {
        Self {
            name: name.to_owned(),
            unfinished: true,
            failure: Some(Failure { message: reason.to_owned(), ..Failure::default() }),
            ..Self::default()
        }
    }

    /// Adds to the store a result that holds only this report.
    pub fn add_to(&mut self, store: &Store) -> Result<StorePath> {
        let scratch = store.scratch()?;
        let folder = scratch.join("result");
        files::create_folder(&folder)?;
        self.write(&folder)?;
        store.add_source("vm-test-unfinished", Source::read(&folder, None)?)
    }

    /// Removes what [`Self::write`] has written.
    pub(crate) fn remove(folder: &Path) -> Result<()> {
        [JSON, JUNIT, PAGE].iter().try_for_each(|name| files::remove(&folder.join(name)))
    }

    fn time_of_script(&self) -> f64 {
        if self.script_seconds > 0.0 { self.script_seconds } else { self.seconds }
    }

    /// That of `testScript` itself.
    fn own_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|it| it.case.is_none() || self.cases.is_empty())
    }

    /// Writes the report beside the other files in `folder`.
    pub(crate) fn write(&mut self, folder: &Path) -> Result<()> {
        let tree = Source::read(folder, None)?.tree;
        let files =
            (0..tree.count()).filter(|&at| matches!(tree.entry(at).kind, Kind::File { .. }));
        self.files = files.map(|at| tree.path(at).display().to_string()).collect();
        let coverage = format!("{}/", store_coverage::FOLDER);
        let is_counts = |it: &str| {
            it.starts_with(SHARES) || self.coverage.is_some() && it.starts_with(&coverage)
        };
        self.files.retain(|it| !is_counts(it));
        self.files.sort();
        let json = serde_json::to_string_pretty(self).expect("a report is plain data") + "\n";
        let pages =
            [(JSON, json), (JUNIT, junit::write(&[self])), (PAGE, page::write(self, folder))];
        pages.iter().try_for_each(|(name, text)| {
            fs::write(folder.join(name), text).path_context("write", folder)
        })
    }
}

impl Card {
    pub(crate) fn all(manifest: &Manifest) -> impl Iterator<Item = Self> {
        manifest.hardware.vlans.iter().zip(&manifest.setup.interfaces).map(|(vlan, interface)| {
            Self {
                machine: manifest.name.clone(),
                interface: interface.name.clone(),
                vlan: *vlan,
                addresses: interface
                    .addresses
                    .iter()
                    .map(|(it, prefix)| format!("{it}/{prefix}"))
                    .collect(),
            }
        })
    }
}

impl Failure {
    pub(crate) fn explain(&self) -> String {
        match (self.line, &self.text) {
            (Some(line), Some(text)) => {
                format!("{}\nat line {line} of the script: {text}", self.message)
            }
            _ => self.message.clone(),
        }
    }
}
