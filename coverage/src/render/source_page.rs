//! Collects the data for the coverage page of one source file, `templates/source_page.html`.
//!
//! The page shows each line with its count, its branches, and the machines and cases that reached
//! it. A case is a named scenario of a test, and a *scope* is either a machine or a case. A *point*
//! is a line, a function or a branch.

use std::collections::{BTreeMap, HashMap};

use askama::Template;
use store_watch::demangle;

use super::figures_table::FiguresTable;
use crate::merge::{CoverageScope, MergedCoverage};
use crate::model::MeasuredSource;
use crate::point::Point;
use crate::summary::CoverageFigures;

/// A list of machines or cases that has more bytes than this is shown once at the end of the page,
/// and the lines link to it.
const MAX_INLINE_LIST_LENGTH: usize = 40;

/// Renders the page. `figures` are the totals of `source`.
pub(super) fn render(
    merged: &MergedCoverage<'_>,
    source: &MeasuredSource,
    figures: &CoverageFigures,
) -> String {
    let mut functions = Vec::new();
    let mut points_by_line: BTreeMap<u32, LinePoints> = BTreeMap::new();
    for number in source.points.clone() {
        let hits = merged.total_hits[number];
        match &merged.model.points[number] {
            Point::Line(line) => points_by_line.entry(*line).or_default().line_point = Some(number),
            Point::Branch { line, is_exception, .. } => {
                let branch = BranchHits { hits, is_exception: *is_exception };
                points_by_line.entry(*line).or_default().branches.push(branch);
            }
            Point::Function { line, name, .. } => {
                functions.push(FunctionRow { name: demangle(name), line: *line, hits });
            }
        }
    }

    // A form feed is ordinary white space in source code, so it is not shown as a replacement character.
    let text =
        String::from_utf8_lossy(source.text.as_deref().unwrap_or_default()).replace('\x0c', "");
    let mut lines: Vec<_> = (1..).zip(text.trim_start_matches('\u{feff}').lines()).collect();
    // A `#line` directive can put code beyond the end of the file, or in a file that is missing.
    lines.extend(points_by_line.range(lines.len() as u32 + 1..).map(|(number, _)| (*number, "")));
    let mut scope_lists = ScopeLists::default();
    let mut rows = Vec::new();
    for (number, code) in lines {
        let points = points_by_line.get(&number);
        let coverage =
            points.and_then(|points| LineCoverage::new(merged, points, &mut scope_lists));
        rows.push(SourceRow { number, code, coverage });
    }

    let mut machine_figures = figures_within(source, merged, &merged.machines);
    machine_figures.push(CoverageFigures { name: "total".into(), ..figures.clone() });
    let case_figures = figures_within(source, merged, &merged.cases);
    let page = SourcePage {
        source,
        path_to_top: "../".repeat(source.name.split('/').count()),
        machines: FiguresTable::new("Reached by", &machine_figures),
        cases: if merged.cases.len() > 1 {
            Some(FiguresTable::new("Case", &case_figures))
        } else {
            None
        },
        functions,
        rows,
        scope_lists: scope_lists.lists,
    };
    store_markup::render_page(&source.name, &page)
}

/// Returns the figures within `source` of each machine or case that reached any of its lines.
fn figures_within(
    source: &MeasuredSource,
    merged: &MergedCoverage<'_>,
    scopes: &[CoverageScope],
) -> Vec<CoverageFigures> {
    let count = |scope: &CoverageScope| {
        CoverageFigures::count(&scope.name, merged.model, source.points.clone(), &scope.reached)
    };
    scopes.iter().map(count).filter(|figures| figures.lines.hit > 0).collect()
}

#[derive(Template)]
#[template(path = "source_page.html")]
struct SourcePage<'a> {
    source: &'a MeasuredSource,
    /// The relative path from the page to the report's directory.
    path_to_top: String,
    machines: FiguresTable<'a>,
    cases: Option<FiguresTable<'a>>,
    functions: Vec<FunctionRow>,
    rows: Vec<SourceRow<'a>>,
    scope_lists: Vec<ScopeList>,
}

struct FunctionRow {
    name: String,
    line: u32,
    hits: u64,
}

struct SourceRow<'a> {
    number: u32,
    code: &'a str,
    /// This is `None` for a line without executable code.
    coverage: Option<LineCoverage<'a>>,
}

/// The points that lie on one line.
#[derive(Default)]
struct LinePoints {
    /// The point for the line itself, as an index into `merged.model.points`.
    line_point: Option<usize>,
    branches: Vec<BranchHits>,
}

struct BranchHits {
    hits: u64,
    is_exception: bool,
}

struct LineCoverage<'a> {
    hits: u64,
    branches: &'a [BranchHits],
    branches_taken: usize,
    /// The indices of the [`ScopeList`] of machines and of the [`ScopeList`] of cases that reached the line.
    scope_lists: [usize; 2],
}

impl<'a> LineCoverage<'a> {
    fn new(
        merged: &MergedCoverage<'_>,
        points: &'a LinePoints,
        lists: &mut ScopeLists,
    ) -> Option<Self> {
        let point = points.line_point?;
        Some(Self {
            hits: merged.total_hits[point],
            branches: &points.branches,
            branches_taken: points.branches.iter().filter(|branch| branch.hits > 0).count(),
            scope_lists: [
                lists.index_for("machines", &merged.machines, point),
                lists.index_for("cases", &merged.cases, point),
            ],
        })
    }

    fn css_class(&self) -> &'static str {
        if self.hits == 0 {
            "missed"
        } else if self.branches_taken < self.branches.len() {
            "partial"
        } else {
            "hit"
        }
    }
}

/// The distinct lists of machines and of cases on a page. Many lines share each list.
#[derive(Default)]
struct ScopeLists {
    lists: Vec<ScopeList>,
    /// Maps "machines" or "cases", and the indices of some of those, to an index into `lists`.
    index_by_members: HashMap<(&'static str, Vec<usize>), usize>,
}

/// The machines or the cases that reached a line.
struct ScopeList {
    names: String,
    /// For a list that is too long for a table cell, the text of the link to it, such as "7 of 9 cases".
    link_text: Option<String>,
}

impl ScopeLists {
    /// Returns the index of the list of those `scopes` that reached `point`.
    fn index_for(&mut self, kind: &'static str, scopes: &[CoverageScope], point: usize) -> usize {
        let members =
            (0..scopes.len()).filter(|index| scopes[*index].reached.contains(point)).collect();
        *self.index_by_members.entry((kind, members)).or_insert_with_key(|(_, members)| {
            let names: Vec<_> = members.iter().map(|index| &*scopes[*index].name).collect();
            let names = names.join(", ");
            let is_long = names.len() > MAX_INLINE_LIST_LENGTH;
            let link_text = format!("{} of {} {kind}", members.len(), scopes.len());
            self.lists.push(ScopeList { names, link_text: is_long.then_some(link_text) });
            self.lists.len() - 1
        })
    }
}
