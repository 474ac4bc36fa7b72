//! Formats the summary of a coverage report for the terminal.

use std::path::Path;

use store_coverage::{COVERAGE_DIRECTORY, CoverageSummary};

use crate::terminal;

/// Prints the report's warnings on standard error.
pub(crate) fn print_warnings(summary: &CoverageSummary) {
    for warning in &summary.warnings {
        terminal::eprint(&format!("warning: coverage: {warning}"));
    }
}

/// Returns the lines of the coverage table, followed by a line that names the HTML report. `result` is the
/// store object that contains the report, or a link to that object.
pub(crate) fn summary_lines(summary: &CoverageSummary, result: &Path) -> Vec<String> {
    let mut lines: Vec<_> = summary.table().iter().map(|line| terminal::sanitise(line)).collect();
    lines.push(format!(
        "annotated sources: {}",
        result.join(COVERAGE_DIRECTORY).join("index.html").display()
    ));
    lines
}
