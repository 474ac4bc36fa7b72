//! Collects the data for `cobertura.xml`, the coverage format that CI services read.
//!
//! The format was made for Java, so it calls a source file a class and a function a method. The markup is
//! in `templates/cobertura.xml`.

use std::collections::BTreeMap;

use askama::Template;
use store_watch::demangle;

use crate::merge::MergedCoverage;
use crate::model::MeasuredSource;
use crate::point::Point;
use crate::summary::{CoverageFigures, CoverageSummary, HitCount};

/// Renders the file. `source_figures` has an entry for each of `merged.model.sources`.
pub(super) fn render(
    merged: &MergedCoverage<'_>,
    summary: &CoverageSummary,
    source_figures: &[CoverageFigures],
) -> String {
    let mut packages: Vec<_> = summary
        .packages
        .iter()
        .map(|figures| CoberturaPackage { figures, classes: Vec::new() })
        .collect();
    for (source, figures) in merged.model.sources.iter().zip(source_figures) {
        // A file that several packages compile is listed only under the first.
        packages[source.packages[0]].classes.push(CoberturaClass::new(merged, source, figures));
    }
    store_markup::render(&CoberturaDocument { total: &summary.total, packages })
}

#[derive(Template)]
#[template(path = "cobertura.xml")]
struct CoberturaDocument<'a> {
    total: &'a CoverageFigures,
    packages: Vec<CoberturaPackage<'a>>,
}

struct CoberturaPackage<'a> {
    figures: &'a CoverageFigures,
    classes: Vec<CoberturaClass<'a>>,
}

struct CoberturaClass<'a> {
    figures: &'a CoverageFigures,
    methods: Vec<CoberturaMethod>,
    /// The lines that have code, by their numbers.
    lines: BTreeMap<u32, CoberturaLine>,
}

struct CoberturaMethod {
    name: String,
    line: u32,
    hits: u64,
}

#[derive(Default)]
struct CoberturaLine {
    hits: u64,
    branches: HitCount,
}

impl<'a> CoberturaClass<'a> {
    fn new(
        merged: &MergedCoverage<'_>,
        source: &MeasuredSource,
        figures: &'a CoverageFigures,
    ) -> Self {
        let mut methods = Vec::new();
        let mut lines: BTreeMap<u32, CoberturaLine> = BTreeMap::new();
        for number in source.points.clone() {
            let hits = merged.total_hits[number];
            match &merged.model.points[number] {
                Point::Line(line) => lines.entry(*line).or_default().hits = hits,
                Point::Branch { line, .. } => {
                    lines.entry(*line).or_default().branches.add(hits > 0);
                }
                Point::Function { line, name, .. } => {
                    methods.push(CoberturaMethod { name: demangle(name), line: *line, hits });
                }
            }
        }
        Self { figures, methods, lines }
    }
}
