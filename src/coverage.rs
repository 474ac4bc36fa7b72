//! What the commands that measure coverage say of it.

use std::path::Path;

use store_core::{Error, Source, Store, StorePath};
use store_coverage::{Bundle, FOLDER, Summary};

use crate::failure::Result;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Threshold {
    /// Fail if fewer than this share of the lines have run
    #[arg(long, value_name = "PERCENT", value_parser = percent, help_heading = None)]
    fail_under: Option<f64>,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|it| (0.0..=100.0).contains(it)).ok_or("it is a number from 0 to 100")
}

impl Threshold {
    pub(crate) fn check(&self, summary: Option<&Summary>) -> Result {
        let unmeasured = summary.map_or(&[][..], |it| &it.unmeasured);
        let error = match (self.fail_under, summary.map(|it| it.total.lines)) {
            (Some(_), None) => Error::input("--fail-under needs coverage, and nothing is measured")
                .hint("name packages with --coverage, or programs in coverage.objects"),
            (Some(least), Some(lines)) if lines.percent() < least => Error::failure(format!(
                "{} of {} lines have run, which is under {least}%",
                lines.hit, lines.found
            )),
            (Some(least), _) if least > 0.0 && !unmeasured.is_empty() => Error::failure(format!(
                "--fail-under cannot be checked, since code is missing from the total: {}",
                unmeasured.join("; ")
            )),
            _ => return Ok(()),
        };
        Err(error.into())
    }
}

pub(crate) fn warn(summary: &Summary) {
    summary.warnings.iter().for_each(|it| ui::say(&format!("warning: coverage: {it}")));
}

/// The lines that sum up the coverage of the result at `result`.
pub(crate) fn lines(summary: &Summary, result: &Path) -> Vec<String> {
    let table = summary.table().into_iter().map(|line| ui::harmless(&line).to_string());
    let page = result.join(FOLDER).join("index.html");
    table.chain([format!("annotated sources: {}", page.display())]).collect()
}

/// Has `fill` gather a report, and makes a result of that.
pub(crate) fn report(
    store: &Store,
    fill: impl FnOnce(&mut Bundle) -> Result,
) -> Result<(Summary, StorePath)> {
    let scratch = store.scratch()?;
    let top = scratch.join("result");
    let mut bundle = Bundle::create(&top.join(FOLDER))?;
    fill(&mut bundle)?;
    let summary = bundle.report()?;
    warn(&summary);
    let source = Source::read(&top, None)?;
    Ok((summary, store.move_source_with("coverage", source, Default::default())?))
}
