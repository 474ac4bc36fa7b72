//! `store eval`

use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// Print the value as JSON
    #[arg(long)]
    json: bool,
    /// Print a string as it is, with no quotes and no newline
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    /// Work out store paths, but add no source or derivation to the store
    #[arg(long)]
    read_only: bool,
    /// Hide the environment, the clock, and files outside the repository and -I
    #[arg(long)]
    pure: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, json, raw, read_only, pure } = arguments;
    let mode = Mode { read_only: *read_only, pure: *pure, keep_functions: true };
    let evaluation = expression.evaluate(Session::new(settings, &expression.folder()?), mode)?;
    let mut output = Vec::new();
    for &value in &evaluation.values {
        output.extend(match (json, raw) {
            (true, _) => evaluation.nix.print_json(value)?,
            (_, true) => evaluation.nix.print_raw(value)?,
            _ => evaluation.nix.print(value)?,
        });
        output.extend((!raw).then_some(b'\n'));
    }
    evaluation.host.flush()?;
    Ok(ui::print_exactly(&output)?)
}
