//! The report of one system test: the data about its run, and the files that present that data.
//!
//! A test's result is a directory. [`TestReport::write`] puts three files into it: `report.json`, which is
//! the serialised [`TestReport`], `junit.xml` for CI systems, and `index.html` for people.
//!
//! A test runs its `testScript` first. It may then have *cases*. A case is one scenario, which
//! continues from that state with further pieces of Python, called *steps*. A case has a report of
//! its own, and an entry in the test's report.
//!
//! A *watch* is a breakpoint that a test script sets on a function or a source line of a program in
//! a machine. Each time that a thread gets there is a *hit*. An *event* is the record of one hit.

mod cases;
mod combined;
mod flakiness;
mod junit_export;
mod junit_import;
mod network_diagram;
mod page;
mod saved_files;
#[cfg(test)]
mod tests;
mod timeline_chart;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use store_builder::PassedParts;
use store_core::{Context, EntryKind, HashedFiles, HistoryKey, Result, Store, StorePath, files};
use store_vmimage::Manifest;

pub use self::cases::{CaseResult, RepeatCounts};
pub use self::combined::CombinedReport;
pub use self::flakiness::Flakiness;
pub(crate) use self::saved_files::{move_saved_files, move_script_output_aside};
use crate::logs::COVERAGE_SAMPLES_DIRECTORY;

const JSON_FILE: &str = "report.json";
const JUNIT_FILE: &str = "junit.xml";
const PAGE_FILE: &str = "index.html";
/// The directory of a result that holds the packet captures from `net.capture()`.
pub(crate) const CAPTURES_DIRECTORY: &str = "network";
/// The directory of a result that holds the result of each case.
pub(crate) const CASES_DIRECTORY: &str = "cases";
/// The value of [`CallRecord::call`] for a `with subtest(…)` block.
pub(crate) const SUBTEST_CALL: &str = "subtest";

/// Everything that is recorded about one run of a test, or of one of its cases.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TestReport {
    pub name: String,
    pub passed: bool,
    #[serde(flatten)]
    pub flakiness: Flakiness,
    /// Whether the test ended without a result of its own. The report then holds only the reason.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unfinished: bool,
    /// Whether the run was an interactive prompt, which neither passes nor fails.
    pub interactive: bool,
    /// The duration of the whole test.
    pub seconds: f64,
    /// The part of `seconds` that `testScript` took, or zero if that was not recorded separately.
    #[serde(alias = "script_seconds")]
    pub(crate) script_seconds: f64,
    /// QEMU's accelerator, such as "kvm". It is empty if the test ended before it had machines.
    pub(crate) accelerator: String,
    /// The failure of `testScript`, or else the failure of the first case that failed.
    pub failure: Option<ScriptFailure>,
    pub cases: Vec<CaseResult>,
    /// How often `--repeat` ran the test, and how many of those runs failed. A test with cases has these
    /// counts in each case instead.
    pub runs: Option<RepeatCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<store_coverage::CoverageSummary>,
    /// For a case that started from an earlier run's snapshot, the last step that the snapshot includes.
    #[serde(rename = "resumed")]
    pub(crate) resumed_after: Option<String>,
    /// The names of the machines.
    pub(crate) machines: Vec<String>,
    /// The network interfaces of all machines.
    pub(crate) network: Vec<InterfaceRecord>,
    /// The calls that the script made.
    #[serde(rename = "steps")]
    pub(crate) calls: Vec<CallRecord>,
    /// The script's subtests, and the tests that it imported from JUnit files.
    #[serde(rename = "tests")]
    pub(crate) subtests: Vec<SubtestResult>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) watches: Vec<WatchRecord>,
    /// The hits of those watches.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) events: Vec<WatchEventRecord>,
    /// The relative paths of the result's other files, such as logs and screenshots.
    pub(crate) files: Vec<String>,
    /// This is set only if the test passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) history: Option<PassHistory>,
}

/// Says where to look in the store's failure history for failures of the same inputs. If there is
/// such a failure, a cached pass cannot be trusted.
///
/// It is stored with the pass, so that a host without the test's inputs can still check the pass.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PassHistory {
    /// The key under which the store records failures of the test's inputs.
    pub key: String,
    /// For each step and case that passed, a hash of everything that its verdict depends on.
    pub parts: BTreeSet<String>,
}

/// Why a test script failed, and at which line.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScriptFailure {
    pub message: String,
    /// The name of the case that failed, or `None` if `testScript` failed.
    pub case: Option<String>,
    /// The line number, from 1. The lines of a case's steps continue the numbering of `testScript`.
    pub line: Option<usize>,
    /// The number of the same line, counted from the start of its step.
    #[serde(alias = "line_in_step")]
    pub line_in_step: Option<usize>,
    /// The source code on that line.
    #[serde(rename = "text")]
    pub source_line: Option<String>,
    /// The position of that line in the user's files, as "FILE:LINE", if that is known.
    #[serde(rename = "place", skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
}

/// One network interface of a machine.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct InterfaceRecord {
    pub machine: String,
    /// The interface's name, such as "eth1".
    pub interface: String,
    pub vlan: u16,
    /// The addresses in CIDR notation.
    pub addresses: Vec<String>,
}

/// One call that the test script made, such as `machine.succeed(…)`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CallRecord {
    /// The machine that was called. It is empty for a subtest, and for a method of `net`, the script's
    /// object for the network.
    pub machine: String,
    /// The name of the method.
    pub call: String,
    /// The main argument, such as the command or the port.
    pub subject: String,
    /// The line of the script that made the call.
    pub line: Option<usize>,
    /// Where that line was in the user's files when the test ran, as "FILE:LINE".
    #[serde(rename = "place", default)]
    pub location: Option<String>,
    /// When the call started, in seconds since the start of the test.
    pub start: f64,
    pub seconds: f64,
    pub passed: bool,
}

/// The result of a `with subtest(…)` block, or of a test that was imported from a JUnit file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SubtestResult {
    /// For an imported test, the machine and the path of the file. It is `None` for a subtest.
    pub suite: Option<String>,
    /// The case whose steps ran this test, or `None` if `testScript` ran it.
    pub case: Option<String>,
    /// The `classname` attribute of an imported test.
    pub class: Option<String>,
    pub name: String,
    pub seconds: f64,
    pub outcome: TestOutcome,
    /// Why the test failed or was skipped.
    pub message: String,
}

/// How a case, a subtest or an imported test ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TestOutcome {
    Passed,
    Failed,
    Skipped,
}

/// The totals of one watch. A watch records each time that a program reaches a place in its code.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WatchRecord {
    /// The case that set the watch. It is `None` for `testScript`, and in a case's own report.
    pub case: Option<String>,
    pub machine: String,
    /// The executable or library that contains the watched code.
    pub binary: String,
    /// The watched function or source line.
    pub place: String,
    /// The number of hits.
    pub count: u64,
    /// The number of hits whose events were dropped.
    pub lost: u64,
    /// The programs whose processes hit the watch.
    pub programs: Vec<String>,
}

/// One hit of a watch.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WatchEventRecord {
    pub machine: String,
    /// The watched function or source line.
    pub place: String,
    /// When the hit occurred, in seconds since the start of the test.
    pub time: f64,
    pub pid: u32,
    /// The values that the watch captured, as text.
    pub values: String,
    /// Whether the watch paused the thread at this hit.
    pub held: bool,
}

impl TestReport {
    /// Writes `report.json`, `junit.xml` and `index.html` into the result directory.
    ///
    /// The other files of the result must already be there, because the report lists them.
    pub(crate) fn write(&mut self, directory: &Path) -> Result<()> {
        self.files = self.list_files(directory)?;
        let page = page::render(self, directory);
        write_report_files(directory, self, &junit_export::render(&[self]), &page)
    }

    /// Removes the files that [`Self::write`] creates.
    pub(crate) fn remove_files(directory: &Path) -> Result<()> {
        for name in [JSON_FILE, JUNIT_FILE, PAGE_FILE] {
            files::remove(&directory.join(name))?;
        }
        Ok(())
    }

    /// Reads the report in a test's result directory.
    pub fn read(directory: &Path) -> Result<Self> {
        read_json(&directory.join(JSON_FILE))
    }

    /// Reads only the field `history` of the report in a test's result directory.
    pub(crate) fn read_passed_parts(directory: &Path) -> Result<Option<PassedParts>> {
        #[derive(Deserialize)]
        struct HistoryField {
            history: Option<PassHistory>,
        }
        let file = directory.join(JSON_FILE);
        let HistoryField { history } = read_json(&file)?;
        let Some(PassHistory { key, parts }) = history else { return Ok(None) };
        let key = StorePath::from_basename(key.as_bytes()).ok().and_then(HistoryKey::from_path);
        let input_history =
            key.ok_or("its history has an invalid key").path_context("read", &file)?;
        Ok(Some(PassedParts { input_history, hashes: parts.into_iter().collect() }))
    }

    /// Creates the report for a test that ended without a result of its own.
    pub fn unfinished(name: &str, reason: &str) -> Self {
        Self {
            name: name.to_owned(),
            unfinished: true,
            failure: Some(ScriptFailure { message: reason.to_owned(), ..ScriptFailure::default() }),
            ..Self::default()
        }
    }

    /// Adds a result that holds only this report to the store.
    pub fn add_to_store(&mut self, store: &Store) -> Result<StorePath> {
        let scratch = store.scratch()?;
        let directory = scratch.join("result");
        files::create_directory(&directory)?;
        self.write(&directory)?;
        store.add_source("vm-test-unfinished", HashedFiles::read(&directory, None)?)
    }

    /// Returns the sorted paths of the files in `directory`, except those that hold coverage.
    fn list_files(&self, directory: &Path) -> Result<Vec<String>> {
        let tree = HashedFiles::read(directory, None)?.tree;
        let coverage_prefix = format!("{}/", store_coverage::COVERAGE_DIRECTORY);
        let mut paths = Vec::new();
        for index in 0..tree.count() {
            if !matches!(tree.entry(index).kind, EntryKind::File { .. }) {
                continue;
            }
            let path = tree.path(index).display().to_string();
            let is_coverage = path.starts_with(COVERAGE_SAMPLES_DIRECTORY)
                || self.coverage.is_some() && path.starts_with(&coverage_prefix);
            if !is_coverage {
                paths.push(path);
            }
        }
        paths.sort();
        Ok(paths)
    }

    /// Returns how many seconds `testScript` took.
    fn script_duration(&self) -> f64 {
        if self.script_seconds > 0.0 { self.script_seconds } else { self.seconds }
    }

    /// Returns the failure, unless it belongs to one of the cases that this report lists.
    fn failure_outside_cases(&self) -> Option<&ScriptFailure> {
        self.failure.as_ref().filter(|failure| failure.case.is_none() || self.cases.is_empty())
    }
}

fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T> {
    let bytes = fs::read(file).path_context("read", file)?;
    serde_json::from_slice(&bytes).path_context("read", file)
}

/// Writes `data` as `report.json`, together with the rendered `junit.xml` and `index.html`.
fn write_report_files(
    directory: &Path,
    data: &impl Serialize,
    junit: &str,
    page: &str,
) -> Result<()> {
    let json = serde_json::to_string_pretty(data).expect("a report is plain data") + "\n";
    for (name, text) in [(JSON_FILE, json.as_str()), (JUNIT_FILE, junit), (PAGE_FILE, page)] {
        fs::write(directory.join(name), text).path_context("write", directory)?;
    }
    Ok(())
}

impl InterfaceRecord {
    /// Returns the interfaces of the machine that `manifest` describes.
    pub(crate) fn of_machine(manifest: &Manifest) -> impl Iterator<Item = Self> {
        manifest.hardware.vlans.iter().zip(&manifest.setup.interfaces).map(|(vlan, interface)| {
            let addresses = interface.addresses.iter();
            Self {
                machine: manifest.name.clone(),
                interface: interface.name.clone(),
                vlan: *vlan,
                addresses: addresses
                    .map(|(address, prefix)| format!("{address}/{prefix}"))
                    .collect(),
            }
        })
    }
}

impl ScriptFailure {
    /// Creates a failure without a message. `line` is counted from 1, through all of the steps `texts`.
    pub(crate) fn at_line(texts: &[impl AsRef<str>], line: Option<usize>) -> Self {
        let mut failure = Self { line, ..Self::default() };
        let mut numbered_lines = texts.iter().flat_map(|text| (1..).zip(text.as_ref().split('\n')));
        if let Some(line @ 1..) = line
            && let Some((line_in_step, text)) = numbered_lines.nth(line - 1)
        {
            failure.line_in_step = Some(line_in_step);
            failure.source_line = Some(text.trim().to_owned());
        }
        failure
    }

    /// Returns the message, followed by the line of the script that failed if that line is known.
    pub(crate) fn message_with_line(&self) -> String {
        let Self { message, location, line, source_line, .. } = self;
        match (location, line, source_line) {
            (Some(location), _, Some(text)) => format!("{message}\nat {location}: {text}"),
            (None, Some(line), Some(text)) => {
                format!("{message}\nat line {line} of the script: {text}")
            }
            _ => message.clone(),
        }
    }
}

impl TestOutcome {
    /// Returns the word for this outcome, which is also its class in the style sheet.
    fn name(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        }
    }
}
