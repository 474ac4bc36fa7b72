//! The figures of a coverage report: how many lines, functions and branches exist and were reached.
//!
//! They appear in `coverage.json`, in a test's `report.json`, and as a table on the terminal. A
//! *case* is a named scenario of a test, and a *point* is a line, a function or a branch.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::merge::{CoverageScope, MergedCoverage};
use crate::model::CoverageModel;
use crate::point::Point;
use crate::point_set::{PointSet, small_cover};

/// The table for the terminal lists at most this many packages, machines and cases each.
const MAX_ROWS_PER_KIND: usize = 20;

/// The figures of a whole report.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CoverageSummary {
    pub total: CoverageFigures,
    pub packages: Vec<CoverageFigures>,
    pub machines: Vec<CoverageFigures>,
    pub cases: Vec<CoverageFigures>,
    /// For each case, what that case and all cases before it reach together.
    pub growth: Vec<CoverageFigures>,
    /// The names of a few cases that together reach everything that any case reaches.
    pub smallest_set: Vec<String>,
    /// Warnings about counters and code that were lost or left out.
    pub warnings: Vec<String>,
    /// The subset of `warnings` about code that is missing from the total, which may therefore be too high.
    #[serde(default)]
    pub unmeasured: Vec<String>,
}

/// The figures of one package, machine, case or source file, or of the total.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CoverageFigures {
    pub name: String,
    pub lines: HitCount,
    pub functions: HitCount,
    pub branches: HitCount,
}

/// How many lines, functions or branches exist (`found`), and how many of them were reached (`hit`).
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct HitCount {
    pub hit: usize,
    pub found: usize,
}

impl CoverageSummary {
    pub(crate) fn new(merged: &MergedCoverage<'_>) -> Self {
        let model = merged.model;
        let total = PointSet::from_hits(&merged.total_hits);
        let over_all_points = |name: &str, reached: &PointSet| {
            CoverageFigures::count(name, model, 0..model.points.len(), reached)
        };
        let for_scopes = |scopes: &[CoverageScope]| {
            scopes.iter().map(|scope| over_all_points(&scope.name, &scope.reached)).collect()
        };

        let mut packages: Vec<_> =
            model.packages.iter().map(|name| CoverageFigures::empty(name)).collect();
        for source in &model.sources {
            for &package in &source.packages {
                packages[package].add_points(model, source.points.clone(), &total);
            }
        }

        let mut growth = Vec::new();
        let mut reached_so_far = PointSet::default();
        for case in &merged.cases {
            reached_so_far.union_with(&case.reached);
            growth.push(over_all_points(&case.name, &reached_so_far));
        }

        let case_sets: Vec<_> = merged.cases.iter().map(|case| &case.reached).collect();
        let chosen_cases = small_cover(&case_sets).into_iter();
        Self {
            total: over_all_points("total", &total),
            packages,
            machines: for_scopes(&merged.machines),
            cases: for_scopes(&merged.cases),
            growth,
            smallest_set: chosen_cases.map(|index| merged.cases[index].name.clone()).collect(),
            warnings: model.warnings.iter().chain(&merged.warnings).cloned().collect(),
            unmeasured: model.unmeasured.clone(),
        }
    }

    /// Returns the lines of a table for the terminal. The table does not include the warnings.
    pub fn table(&self) -> Vec<String> {
        let row = |label: String, figures: &CoverageFigures| {
            let [lines, functions, branches] = figures.counts().map(|count| count.to_string());
            [label, lines, functions, branches]
        };
        let mut rows = vec![["coverage", "lines", "functions", "branches"].map(String::from)];
        for (kind, entries) in
            [("package", &self.packages), ("machine", &self.machines), ("case", &self.cases)]
        {
            // A single entry would only repeat the total.
            if entries.len() < 2 {
                continue;
            }
            for figures in entries.iter().take(MAX_ROWS_PER_KIND) {
                rows.push(row(format!("  {kind} {}", figures.name), figures));
            }
            if entries.len() > MAX_ROWS_PER_KIND {
                let label = format!("  and {} more", entries.len() - MAX_ROWS_PER_KIND);
                rows.push([label, String::new(), String::new(), String::new()]);
            }
        }
        rows.push(row("  total".into(), &self.total));

        let mut lines = align_columns(&rows);
        let needed = self.smallest_set.len();
        if (1..self.cases.len()).contains(&needed) {
            let mut line =
                format!("the same total with {needed} of the {} cases", self.cases.len());
            if needed <= MAX_ROWS_PER_KIND {
                line += &format!(": {}", self.smallest_set.join(", "));
            }
            lines.push(line);
        }
        lines
    }
}

/// Aligns the first column to the left, and the others to the right.
fn align_columns(rows: &[[String; 4]]) -> Vec<String> {
    let [first, second, third, fourth] = [0, 1, 2, 3]
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let format_row = |[label, lines, functions, branches]: &[String; 4]| {
        let line =
            format!("{label:first$}  {lines:>second$}  {functions:>third$}  {branches:>fourth$}");
        line.trim_end().to_owned()
    };
    rows.iter().map(format_row).collect()
}

impl CoverageFigures {
    /// Counts the model's points whose numbers are in `points`, and how many of those are in `reached`.
    pub(crate) fn count(
        name: &str,
        model: &CoverageModel,
        points: Range<usize>,
        reached: &PointSet,
    ) -> Self {
        let mut figures = Self::empty(name);
        figures.add_points(model, points, reached);
        figures
    }

    fn empty(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    fn add_points(&mut self, model: &CoverageModel, points: Range<usize>, reached: &PointSet) {
        for number in points {
            let count = match model.points[number] {
                Point::Line(_) => &mut self.lines,
                Point::Function { .. } => &mut self.functions,
                Point::Branch { .. } => &mut self.branches,
            };
            count.add(reached.contains(number));
        }
    }

    /// Returns the counts of lines, functions and branches, in that order.
    pub(crate) fn counts(&self) -> [HitCount; 3] {
        [self.lines, self.functions, self.branches]
    }
}

impl HitCount {
    /// Counts one more line, function or branch.
    pub(crate) fn add(&mut self, is_hit: bool) {
        self.found += 1;
        self.hit += usize::from(is_hit);
    }

    /// Returns the percentage that was reached, or 0 if there is nothing to reach.
    pub fn percent(self) -> f64 {
        100.0 * self.hit as f64 / self.found.max(1) as f64
    }
}

impl fmt::Display for HitCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.found == 0 {
            return write!(f, "-");
        }
        // Rounding must not make partial coverage look like 0% or 100%.
        let is_partial = self.hit != 0 && self.hit != self.found;
        let percent = if is_partial { self.percent().clamp(0.1, 99.9) } else { self.percent() };
        write!(f, "{}/{} {percent:5.1}%", self.hit, self.found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_coverage_is_never_rounded_to_none_or_all() {
        let shown = |hit, found| HitCount { hit, found }.to_string();
        assert_eq!(shown(1, 10_000), "1/10000   0.1%");
        assert_eq!(shown(9_999, 10_000), "9999/10000  99.9%");
        assert_eq!([shown(0, 2), shown(2, 2), shown(0, 0)], ["0/2   0.0%", "2/2 100.0%", "-"]);
    }
}
