//! Writes the files of a coverage report. `docs/guides/coverage.md` lists them for users.
//!
//! A report has figures in total and for each *scope*. A scope is one machine, or one case (a named
//! scenario of a test). A *point* is a line, a function or a branch.

mod cobertura;
mod figures_table;
mod index_page;
mod lcov;
mod source_page;

use std::fs;
use std::path::Path;

use rayon::prelude::*;
use store_core::{Context, Result, files};

use crate::PointSet;
use crate::gcov::write_gcda;
use crate::merge::{CoverageScope, MergedCoverage};
use crate::model::{CountersByUnit, CoverageModel, MeasuredSource};
use crate::summary::{CoverageFigures, CoverageSummary};
use crate::unit::UnitNotes;

/// Writes the lcov tracefile of one machine or case into the directory `report`. `hits` says how
/// often each point was reached.
///
/// If `counters` are given, this also writes them as `.gcda` files, for use with `gcov` and `gcovr`.
pub(crate) fn write_scope(
    report: &Path,
    model: &CoverageModel,
    scope: &CoverageScope,
    hits: &[u64],
    counters: Option<&CountersByUnit>,
) -> Result<()> {
    write_file(report, &tracefile_path(scope), lcov::tracefile(model, hits))?;
    let Some(counters) = counters else { return Ok(()) };
    counters.par_iter().try_for_each(|(&index, counters)| {
        let unit = &model.units[index];
        let UnitNotes::Gcov(notes) = &unit.notes else { return Ok(()) };
        let Some(gcno) = &model.gcno_files[index] else { return Ok(()) };
        let main_file = Path::new(notes.main_file().unwrap_or_default());
        let source_stem = main_file.file_stem().unwrap_or_default().display();
        let path = format!("{}/{source_stem}-{:.12}", scope.file_stem, unit.id);
        write_file(report, &format!("{path}.gcno"), gcno)?;
        write_file(report, &format!("{path}.gcda"), write_gcda(notes, counters))
    })
}

/// Writes the files that cover all machines and cases into the directory `report`.
pub(crate) fn write_totals(
    report: &Path,
    merged: &MergedCoverage<'_>,
    summary: &CoverageSummary,
) -> Result<()> {
    let model = merged.model;
    let reached = PointSet::from_hits(&merged.total_hits);
    let source_figures: Vec<_> = model
        .sources
        .iter()
        .map(|source| CoverageFigures::count(&source.name, model, source.points.clone(), &reached))
        .collect();
    model.sources.par_iter().zip(&source_figures).try_for_each(|(source, figures)| {
        if let Some(text) = &source.text {
            write_file(report, &format!("sources/{}", source.name), text)?;
        }
        write_file(report, &source_page_path(source), source_page::render(merged, source, figures))
    })?;

    let mut json = serde_json::json!(summary);
    json["files"] = serde_json::json!(source_figures);
    write_file(report, "coverage.json", format!("{json:#}\n"))?;
    write_file(report, "lcov.info", lcov::tracefile(model, &merged.total_hits))?;
    write_file(report, "cobertura.xml", cobertura::render(merged, summary, &source_figures))?;
    let growth_svg = index_page::growth_plot(summary).to_svg();
    write_file(report, "growth.svg", &growth_svg)?;
    write_file(
        report,
        "index.html",
        index_page::render(merged, summary, &source_figures, &growth_svg),
    )
}

fn tracefile_path(scope: &CoverageScope) -> String {
    format!("{}.info", scope.file_stem)
}

fn source_page_path(source: &MeasuredSource) -> String {
    format!("files/{}.html", source.name)
}

fn write_file(report: &Path, relative_path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = report.join(relative_path);
    files::create_directory(path.parent().unwrap_or(report))?;
    fs::write(&path, contents).path_context("write", &path)
}
