//! The files of a report.

mod cobertura;
mod index;
mod lcov;
mod plot;
mod source;

use std::fs;
use std::path::Path;

use rayon::prelude::*;
use store_core::{Context, Result, files};

use crate::merge::{Merged, Scope};
use crate::model::{Counters, Model};
use crate::reduce::Reached;
use crate::summary::{Figures, Summary};
use crate::unit::Code;

/// Its tracefile, and its counters as gcc would have written them.
pub(crate) fn machine(
    model: &Model,
    scope: &Scope,
    hits: &[u64],
    counters: &Counters,
    out: &Path,
) -> Result<()> {
    case(model, scope, hits, out)?;
    counters.par_iter().try_for_each(|(unit, counters)| {
        let (Code::Gcov(notes), Some(original)) =
            (&model.units[*unit].code, &model.originals[*unit])
        else {
            return Ok(());
        };
        let stem = Path::new(notes.main_file().unwrap_or_default()).file_stem().unwrap_or_default();
        let id: String = model.units[*unit].id.chars().take(12).collect();
        let name = format!("{}/{}-{id}", scope.file, stem.display());
        write(out, &format!("{name}.gcno"), original)?;
        write(out, &format!("{name}.gcda"), notes.write_data(counters))
    })
}

pub(crate) fn case(model: &Model, scope: &Scope, hits: &[u64], out: &Path) -> Result<()> {
    write(out, &format!("{}.info", scope.file), lcov::tracefile(model, hits))
}

pub(crate) fn whole(merged: &Merged<'_>, summary: &Summary, out: &Path) -> Result<()> {
    let (model, reached) = (merged.model, Reached::of(&merged.total));
    let figures =
        model.sources.iter().map(|it| Figures::of(&it.name, model, it.points.clone(), &reached));
    let figures: Vec<_> = figures.collect();
    model.sources.par_iter().zip(&figures).try_for_each(|(source, figures)| {
        if let Some(text) = &source.text {
            write(out, &format!("sources/{}", source.name), text)?;
        }
        write(out, &source::path(source), source::page(merged, source, figures))
    })?;
    let mut json = serde_json::json!(summary);
    json["files"] = serde_json::json!(figures);
    write(out, "coverage.json", format!("{json:#}\n"))?;
    write(out, "lcov.info", lcov::tracefile(model, &merged.total))?;
    write(out, "cobertura.xml", cobertura::document(merged, summary, &figures))?;
    write(out, "growth.svg", plot::draw(summary))?;
    write(out, "index.html", index::page(merged, summary, &figures))
}

fn write(out: &Path, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = out.join(name);
    files::create_folder(path.parent().unwrap_or(out))?;
    fs::write(&path, contents).path_context("write", &path)
}
