//! The combined result of several tests that one command ran.
//!
//! It is a store object with a symbolic link to each test's own result. Beside the links it has a
//! `report.json`, a `junit.xml`, an `index.html` and a coverage report that cover all the tests.

use std::os::unix::fs::symlink;
use std::path::Path;

use askama::Template;
use serde::Serialize;
use store_core::{Context, HashedFiles, Result, Store, StorePath, files};
use store_coverage::{COVERAGE_DIRECTORY, CoverageBundle};

use super::{JSON_FILE, JUNIT_FILE, PAGE_FILE, TestReport, junit_export, write_report_files};
use crate::logs::abbreviate;

/// A test's name is cut to this many characters when it becomes the name of a link.
const MAX_NAME_LENGTH: usize = 60;

/// The reports of several tests. It is serialised as the combined `report.json`.
#[derive(Default, Serialize)]
pub struct CombinedReport {
    /// Whether all tests passed.
    pub passed: bool,
    pub tests: Vec<CombinedEntry>,
    /// The merged coverage of all tests. [`Self::add_to_store`] sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<store_coverage::CoverageSummary>,
}

/// One test in a [`CombinedReport`].
#[derive(Serialize)]
pub struct CombinedEntry {
    /// The name under which the test's own result appears in the combined result.
    #[serde(rename = "folder")]
    pub directory: String,
    /// Whether the result was taken from an earlier run.
    #[serde(rename = "remembered")]
    pub cached: bool,
    #[serde(flatten)]
    pub report: TestReport,
    /// The test's own result, or `None` if the test could not be run.
    #[serde(skip)]
    pub result: Option<StorePath>,
}

impl CombinedReport {
    /// Adds a test. Its directory is named after `name`, made unique and safe as a file name.
    pub fn add(
        &mut self,
        name: &str,
        mut report: TestReport,
        result: Option<StorePath>,
        is_cached: bool,
    ) {
        for case in &mut report.cases {
            case.cached |= is_cached;
        }
        let directory = self.unused_name(&safe_file_name(name));
        self.tests.push(CombinedEntry { directory, cached: is_cached, report, result });
        self.passed = self.tests.iter().all(|test| test.report.passed);
    }

    /// Writes the combined result, and adds it to the store.
    pub fn add_to_store(&mut self, store: &Store) -> Result<StorePath> {
        self.finalise_names();
        let scratch = store.scratch()?;
        let top = scratch.join("tests");
        files::create_directory(&top)?;
        self.coverage = self.merge_coverage(store, &top)?;
        let reports: Vec<_> = self.tests.iter().map(|test| &test.report).collect();
        write_report_files(&top, self, &junit_export::render(&reports), &self.render_page())?;

        let mut references = Vec::new();
        for test in &self.tests {
            let Some(result) = &test.result else { continue };
            // A relative link works both in the store directory on the host and under `/nix/store`.
            let target = Path::new("..").join(result.to_basename());
            symlink(target, top.join(&test.directory)).path_context("write", &top)?;
            references.push(result.clone());
        }
        store.move_source_with_references(
            "vm-tests",
            HashedFiles::read(&top, None)?,
            references.into_iter().collect(),
        )
    }

    /// Renames a test's directory if the coverage report needs that name. Then names each report
    /// after its directory, because the tests' own names may all be equal.
    fn finalise_names(&mut self) {
        let has_coverage = self.tests.iter().any(|test| test.report.coverage.is_some());
        let replacement = self.unused_name(COVERAGE_DIRECTORY);
        for test in &mut self.tests {
            if has_coverage && test.directory == COVERAGE_DIRECTORY {
                test.directory.clone_from(&replacement);
            }
            test.report.name.clone_from(&test.directory);
        }
    }

    /// Returns `name`, with a suffix such as "-2" if the combined result already uses that name.
    fn unused_name(&self, name: &str) -> String {
        let is_taken = |candidate: &str| {
            ["", JSON_FILE, JUNIT_FILE, PAGE_FILE].contains(&candidate)
                || self.tests.iter().any(|test| test.directory == candidate)
        };
        let mut candidate = name.to_owned();
        let mut number = 1;
        while is_taken(&candidate) {
            number += 1;
            candidate = format!("{name}-{number}");
        }
        candidate
    }

    /// Writes one coverage report for all tests under `top`. Returns `None` if no test has coverage.
    fn merge_coverage(
        &self,
        store: &Store,
        top: &Path,
    ) -> Result<Option<store_coverage::CoverageSummary>> {
        let mut measured = Vec::new();
        for test in &self.tests {
            if let Some(result) = &test.result
                && test.report.coverage.is_some()
            {
                measured.push((&test.directory, result));
            }
        }
        if measured.is_empty() {
            return Ok(None);
        }
        let mut bundle = CoverageBundle::create(&top.join(COVERAGE_DIRECTORY))?;
        for (name, result) in measured {
            bundle.add_report(&store.real_path(result).join(COVERAGE_DIRECTORY), Some(name))?;
        }
        bundle.write_report().map(Some)
    }

    pub(super) fn render_page(&self) -> String {
        let passes = self.tests.iter().filter(|test| test.report.passed).count();
        let title = format!("{passes} of {} tests passed", self.tests.len());
        let page = CombinedPage {
            title: &title,
            verdict: store_markup::verdict(self.passed),
            rows: self.tests.iter().map(TestRow::new).collect(),
            coverage: self.coverage.as_ref(),
        };
        store_markup::render_page(&title, &page)
    }
}

fn safe_file_name(name: &str) -> String {
    let is_safe = |character: char| character.is_alphanumeric() || "-_+.".contains(character);
    let characters = name.trim_matches('.').chars().take(MAX_NAME_LENGTH);
    characters.map(|character| if is_safe(character) { character } else { '-' }).collect()
}

#[derive(Template)]
#[template(path = "combined_page.html")]
struct CombinedPage<'a> {
    title: &'a str,
    verdict: &'static str,
    rows: Vec<TestRow<'a>>,
    coverage: Option<&'a store_coverage::CoverageSummary>,
}

struct TestRow<'a> {
    name: &'a str,
    has_page: bool,
    /// "passed", "failed" or "flaky".
    verdict: &'static str,
    /// One line on why the test failed or is flaky.
    reason: String,
    /// The test's duration, or `None` if its result was cached.
    seconds: Option<f64>,
}

impl<'a> TestRow<'a> {
    fn new(test: &'a CombinedEntry) -> Self {
        let TestReport { passed, flakiness, failure, seconds, .. } = &test.report;
        Self {
            name: &test.directory,
            has_page: test.result.is_some(),
            verdict: if flakiness.is_flaky() { "flaky" } else { store_markup::verdict(*passed) },
            reason: match failure {
                Some(failure) => abbreviate(&failure.message),
                None => flakiness.message().unwrap_or_default(),
            },
            seconds: if test.cached { None } else { Some(*seconds) },
        }
    }
}
