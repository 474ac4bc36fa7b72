//! `store lock`

use std::path::Path;

use serde_json::json;
use store_core::Error;

use crate::expression::{Expression, Mode, current_folder};
use crate::failure::Result;
use crate::machines::BackendFlag;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;
use crate::variants::Variants;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    /// First move everything that is pinned to the mirror's current versions
    #[arg(long)]
    update: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendFlag,
    #[command(flatten)]
    variants: Variants,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, update, json, backend, variants } = arguments;
    // A lock can be updated without any expression.
    let evaluates = !update || expression.is_given() || Path::new("default.nix").exists();
    let folder = if evaluates { expression.folder()? } else { current_folder()? };
    let mut session = Session::new(settings, &folder);
    session.options.lock_only = true;
    (session.variants, session.backend) = (variants.clone(), backend.backend);
    let file = session.lock_file();
    if !evaluates && !file.exists() {
        let problem = Error::input(format!("there is no {} to update", file.display()));
        return Err(problem.hint("name a spec or a package: `store lock FILE`").into());
    }
    let changes =
        if *update && file.exists() { session.debian()?.update_lock()? } else { Vec::new() };

    if evaluates {
        let evaluation = expression.evaluate(session, Mode::default())?;
        evaluation.check(&evaluation.realise(&evaluation.targets()?)?)?;
    }
    if *json {
        return Ok(ui::print(
            json!({ "lock": file.to_string_lossy(), "changes": changes }).to_string(),
        )?);
    }
    changes.iter().try_for_each(ui::print)?;
    Ok(ui::print(match file.exists() {
        true => format!("{} is complete", file.display()),
        false => "there is nothing to pin".into(),
    })?)
}
