//! The files of a run, under TestCov's names.

mod plot;
mod reduced;
mod table;

use std::fs;

use store_core::{Context, Error, Result, files};

pub use self::table::Format;
use super::build::Program;
use super::cases::Suite;
use super::{Goal, Options, Results, harness};

const PLOT: &str = "coverage.svg";
const COVERING: [&str; 2] = ["covering-test.c", "covering-test.xml"];

/// What an earlier run has left must not pass for this one's.
pub fn clear(options: &Options) -> Result<()> {
    files::create_folder(&options.output).map_err(|it| Error::input(it.message))?;
    reduced::clear(&options.output.join(&options.reduced), options)?;
    let names = [PLOT].into_iter().chain(COVERING).map(|it| options.output.join(it));
    let is_input =
        |path: &std::path::Path| path.canonicalize().is_ok_and(|it| it == options.program);
    names.filter(|it| !is_input(it)).try_for_each(|it| files::remove(&it))?;
    let empty = if options.format == Format::Json { "[]\n" } else { "" };
    fs::write(options.output.join(options.format.file()), empty)
        .path_context("write in", &options.output)
}

pub(super) fn write(
    results: &Results,
    suite: &mut Suite,
    program: &Program,
    options: &Options,
) -> Result<()> {
    let (rows, is_call) = (&results.rows, matches!(options.goal, Goal::Call(_)));
    let reached = Vec::from_iter(rows.iter().map(|it| &*it.reached));
    let mut chosen = match options.is_individual {
        true => options.reduction.apply(&reached, &program.goals),
        false => Vec::from_iter((0..rows.len()).filter(|it| !is_call || reached[*it].count() > 0)),
    };
    chosen.sort_unstable();
    table::write(results, suite, &chosen, options)?;
    let save = |name: &str, bytes: &[u8]| {
        fs::write(options.output.join(name), bytes).path_context("write in", &options.output)
    };
    if options.has_plot && !rows.is_empty() {
        save(PLOT, plot::draw(results, options).as_bytes())?;
    }
    if let Some(row) = rows.iter().find(|it| is_call && it.reached.count() > 0) {
        let harness = harness::for_covering_test(
            &suite.inputs(row.case).map_err(Error::input)?,
            &program.lacking,
        );
        save(COVERING[0], &[&program.text, harness.as_bytes()].concat())?;
        save(COVERING[1], &suite.file(row.case).map_err(Error::input)?)?;
    }
    reduced::write(&options.output.join(&options.reduced), suite, &chosen, options)
}
