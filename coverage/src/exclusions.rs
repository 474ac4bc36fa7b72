//! Finds lcov's markers in a source file, with which users leave code out of a coverage report.
//!
//! `LCOV_EXCL_LINE` excludes its own line, and `LCOV_EXCL_START` excludes all lines up to and including
//! the one with `LCOV_EXCL_STOP`. The markers `LCOV_EXCL_BR_…` exclude only the branches on those lines.

use std::collections::HashSet;

use memchr::memmem;

use crate::point::Point;

/// The numbers of the marked lines in one source file.
pub(crate) struct Exclusions {
    whole_lines: HashSet<u32>,
    branch_lines: HashSet<u32>,
}

impl Exclusions {
    pub(crate) fn find(source: &[u8]) -> Self {
        Self {
            whole_lines: marked_lines(source, "LCOV_EXCL_"),
            branch_lines: marked_lines(source, "LCOV_EXCL_BR_"),
        }
    }

    pub(crate) fn excludes(&self, point: &Point<&str>) -> bool {
        let is_branch = matches!(point, Point::Branch { .. });
        self.whole_lines.contains(&point.line())
            || is_branch && self.branch_lines.contains(&point.line())
    }
}

/// Returns the lines that the three markers beginning with `prefix` select.
fn marked_lines(source: &[u8], prefix: &str) -> HashSet<u32> {
    let mut lines = HashSet::new();
    if memmem::find(source, prefix.as_bytes()).is_none() {
        return lines;
    }
    let mut is_in_range = false;
    for (number, line) in (1..).zip(source.split(|byte| *byte == b'\n')) {
        let has_marker =
            |suffix| memmem::find(line, format!("{prefix}{suffix}").as_bytes()).is_some();
        if has_marker("START") {
            is_in_range = true;
        }
        if is_in_range || has_marker("LINE") {
            lines.insert(number);
        }
        if has_marker("STOP") {
            is_in_range = false;
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_exclude_lines_and_ranges_or_only_their_branches() {
        let source =
            b"a\nLCOV_EXCL_LINE\nLCOV_EXCL_START\nb\nLCOV_EXCL_STOP\nc\nLCOV_EXCL_BR_LINE\n";
        let exclusions = Exclusions::find(source);
        let excluded = |point: fn(u32) -> Point<&'static str>| -> Vec<u32> {
            (1..=7).filter(|line| exclusions.excludes(&point(*line))).collect()
        };
        assert_eq!(excluded(Point::Line), [2, 3, 4, 5]);
        let branch = |line| Point::Branch { line, number: 0, is_exception: false };
        assert_eq!(excluded(branch), [2, 3, 4, 5, 7]);
    }
}
