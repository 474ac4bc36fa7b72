//! Collects the data for the front page of a coverage report, `templates/index_page.html`.

use askama::Template;

use super::figures_table::FiguresTable;
use super::{source_page_path, tracefile_path};
use crate::merge::MergedCoverage;
use crate::plot::{CoveragePlot, PlotColumn, PlotCurve, PlotValue};
use crate::summary::{CoverageFigures, CoverageSummary};

/// The name and the colour of each curve, in the order of [`CoverageFigures::counts`].
const CURVE_STYLES: [(&str, &str); 3] =
    [("lines", "#2a8a3e"), ("functions", "#48c"), ("branches", "#c80")];

/// Renders `index.html`. `source_figures` has an entry for each of `merged.model.sources`.
pub(super) fn render(
    merged: &MergedCoverage<'_>,
    summary: &CoverageSummary,
    source_figures: &[CoverageFigures],
    growth_svg: &str,
) -> String {
    let page = IndexPage {
        summary,
        packages: FiguresTable::new("Package", summary.packages.iter().chain([&summary.total])),
        machines: FiguresTable::new("Machine", &summary.machines)
            .with_links(merged.machines.iter().map(tracefile_path)),
        cases: FiguresTable::new("Case", &summary.cases)
            .with_links(merged.cases.iter().map(tracefile_path)),
        files: FiguresTable::new("File", source_figures)
            .with_links(merged.model.sources.iter().map(source_page_path)),
        growth_svg,
    };
    store_markup::render_page("Coverage", &page)
}

#[derive(Template)]
#[template(path = "index_page.html")]
struct IndexPage<'a> {
    summary: &'a CoverageSummary,
    packages: FiguresTable<'a>,
    machines: FiguresTable<'a>,
    cases: FiguresTable<'a>,
    files: FiguresTable<'a>,
    growth_svg: &'a str,
}

/// Plots the coverage that accumulates from case to case. A case is a named scenario of a test. The
/// plot highlights a small set of cases that together reach everything that any case reaches.
pub(super) fn growth_plot(summary: &CoverageSummary) -> CoveragePlot<'static> {
    let totals = summary.total.counts();
    let mut curves = Vec::new();
    for (kind, (name, colour)) in CURVE_STYLES.into_iter().enumerate() {
        if totals[kind].found == 0 {
            continue;
        }
        let values = summary.growth.iter().map(|case| {
            let count = case.counts()[kind];
            let tooltip = format!("{}: {count} of {name}", case.name);
            PlotValue { percent: count.percent(), tooltip: Some(tooltip) }
        });
        curves.push(PlotCurve { name, colour, values: values.collect() });
    }
    let columns = summary.growth.iter().map(|case| PlotColumn {
        label: case.name.clone(),
        is_highlighted: summary.smallest_set.contains(&case.name),
        bar_percent: None,
    });
    let highest_percent = totals.iter().map(|count| count.percent()).fold(1.0, f64::max);
    CoveragePlot {
        title: "Coverage gained case by case".into(),
        max_percent: (highest_percent / 20.0).ceil() * 20.0,
        columns: columns.collect(),
        curves,
    }
}
