//! Collects the data for a test's `index.html`, whose markup is in `templates/test_page.html`.
//!
//! The page embeds the screenshots and the ends of the logs, so it can be read without the other
//! files of the test's *result*, its output directory. Limits keep it small enough for a browser.
//!
//! The page lists the test's *cases*, which are its scenarios, and its *watches*, which are
//! breakpoints that the script has set in the machines' programs.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use askama::Template;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::network_diagram::NetworkDiagram;
use super::timeline_chart::TimelineChart;
use super::{
    CallRecord, PAGE_FILE, SUBTEST_CALL, ScriptFailure, SubtestResult, TestReport, WatchRecord,
};
use crate::backends::NO_ACCELERATOR;
use crate::logs::MERGED_LOG_FILE;

/// The page shows this many of the script's first calls, such as `machine.succeed(…)`, and as many
/// of its last.
const CALLS_SHOWN_AT_EACH_END: usize = 1000;
const MAX_FILES_LISTED: usize = 1000;
const MAX_BYTES_PER_LOG: u64 = 256 << 10;
const MAX_TOTAL_LOG_BYTES: u64 = 8 << 20;
const MAX_TOTAL_SCREENSHOT_BYTES: u64 = 32 << 20;

/// Renders the page. `directory` is the test's result, which holds the files that the report lists.
pub(super) fn render(report: &TestReport, directory: &Path) -> String {
    let verdict =
        if report.interactive { "interactive" } else { store_markup::verdict(report.passed) };
    let call_count = report.calls.len();
    let is_shown = |index: usize| {
        index < CALLS_SHOWN_AT_EACH_END || index + CALLS_SHOWN_AT_EACH_END >= call_count
    };
    let calls: Vec<_> =
        report.calls.iter().enumerate().filter(|(index, _)| is_shown(*index)).collect();
    let (files, omitted_files) = report.files.split_at(report.files.len().min(MAX_FILES_LISTED));

    let page = TestPage {
        report,
        verdict,
        hardware: describe_hardware(&report.accelerator),
        failure: report.failure_outside_cases().map(ScriptFailure::message_with_line),
        notes: notes(report),
        cases: case_rows(report),
        network_diagram: NetworkDiagram::new(report),
        timeline: TimelineChart::new(report, &calls),
        subtests: &report.subtests,
        screenshots: read_screenshots(report, directory),
        omitted_calls: call_count - calls.len(),
        calls,
        logs: read_logs(report, directory),
        files,
        omitted_files: omitted_files.len(),
    };
    store_markup::render_page(&format!("{}: {verdict}", report.name), &page)
}

#[derive(Template)]
#[template(path = "test_page.html")]
struct TestPage<'a> {
    report: &'a TestReport,
    /// "passed", "failed" or "interactive".
    verdict: &'static str,
    hardware: Option<&'static str>,
    failure: Option<String>,
    notes: Vec<String>,
    cases: Vec<CaseRow<'a>>,
    network_diagram: Option<NetworkDiagram<'a>>,
    timeline: Option<TimelineChart<'a>>,
    subtests: &'a [SubtestResult],
    screenshots: Vec<Screenshot<'a>>,
    /// The calls to show, each with its index in the report.
    calls: Vec<(usize, &'a CallRecord)>,
    omitted_calls: usize,
    logs: Vec<LogExcerpt<'a>>,
    files: &'a [String],
    omitted_files: usize,
}

struct CaseRow<'a> {
    name: &'a str,
    /// The relative path of the case's own page.
    page: Option<String>,
    /// The CSS class of the verdict.
    class: &'static str,
    verdict: String,
    /// This is `None` if the case did not fail, or if another row already shows the same failure.
    failure: Option<String>,
}

struct Screenshot<'a> {
    path: &'a str,
    base64: String,
}

struct LogExcerpt<'a> {
    path: &'a str,
    text: String,
    is_truncated: bool,
}

/// Says how the machines ran. Returns `None` if the test ended before it had any.
fn describe_hardware(accelerator: &str) -> Option<&'static str> {
    match accelerator {
        "" => None,
        "kvm" => Some("with KVM"),
        NO_ACCELERATOR => Some("as containers"),
        _ => Some("emulated"),
    }
}

fn notes(report: &TestReport) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(step) = &report.resumed_after {
        notes.push(format!("resumed after {step}"));
    }
    if let Some(runs) = report.runs {
        notes.push(runs.to_string());
    }
    notes
}

fn case_rows(report: &TestReport) -> Vec<CaseRow<'_>> {
    let shown_failures = report.failed_steps();
    let rows = report.cases.iter().map(|case| {
        let shows_failure = shown_failures.iter().any(|shown| shown.name == case.name);
        CaseRow {
            name: &case.name,
            page: case.directory.as_ref().map(|directory| format!("{directory}/{PAGE_FILE}")),
            class: if case.flakiness.is_flaky() { "flaky" } else { case.outcome.name() },
            verdict: case.verdict(),
            failure: case
                .failure
                .as_ref()
                .filter(|_| shows_failure)
                .map(ScriptFailure::message_with_line),
        }
    });
    rows.collect()
}

/// Reads the PNG files of the result, leaving out those that would exceed the size limit.
fn read_screenshots<'a>(report: &'a TestReport, directory: &Path) -> Vec<Screenshot<'a>> {
    let mut remaining_bytes = MAX_TOTAL_SCREENSHOT_BYTES;
    let mut screenshots = Vec::new();
    for path in report.files.iter().filter(|path| path.ends_with(".png")) {
        if let Ok(tail) = read_tail(&directory.join(path), remaining_bytes)
            && !tail.is_truncated
        {
            remaining_bytes -= tail.bytes.len() as u64;
            screenshots.push(Screenshot { path, base64: BASE64_STANDARD.encode(tail.bytes) });
        }
    }
    screenshots
}

/// Reads the end of the merged log, of the script's log and of each machine's logs. Empty logs are left out.
fn read_logs<'a>(report: &'a TestReport, directory: &Path) -> Vec<LogExcerpt<'a>> {
    let is_log = |path: &&String| {
        [MERGED_LOG_FILE, "script.log"].contains(&path.as_str())
            || path.starts_with("machines/") && path.ends_with(".log")
    };
    let mut paths: Vec<_> = report.files.iter().filter(is_log).collect();
    paths.sort_by_key(|path| *path != MERGED_LOG_FILE);
    let max_bytes = MAX_BYTES_PER_LOG.min(MAX_TOTAL_LOG_BYTES / paths.len().max(1) as u64);
    let mut logs = Vec::new();
    for path in paths {
        if let Ok(FileTail { bytes, is_truncated }) = read_tail(&directory.join(path), max_bytes)
            && !bytes.is_empty()
        {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            logs.push(LogExcerpt { path, text, is_truncated });
        }
    }
    logs
}

/// The last bytes of a file.
struct FileTail {
    bytes: Vec<u8>,
    /// Whether the file has more bytes before these.
    is_truncated: bool,
}

fn read_tail(path: &Path, max_bytes: u64) -> io::Result<FileTail> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(max_bytes);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(FileTail { bytes, is_truncated: start > 0 })
}

/// Returns the programs that hit a watch, other than the watched binary itself. The template calls this.
fn other_programs(watch: &WatchRecord) -> Vec<&str> {
    watch.programs.iter().map(String::as_str).filter(|program| *program != watch.binary).collect()
}
