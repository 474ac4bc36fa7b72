//! `store lock` pins the packages that an expression needs: it records the version and hash of each
//! Debian and Python package in the file `store.lock`. It does not build the expression.

use std::path::Path;

use serde_json::json;
use store_core::Error;
use store_eval_host::{HostServices, current_directory};

use crate::error::Result;
use crate::flags::expression::ExpressionFlags;
use crate::flags::machines::BackendFlag;
use crate::flags::variants::VariantFlags;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
pub(crate) struct LockArguments {
    #[command(flatten)]
    expression: ExpressionFlags,
    /// First update every package in store.lock to the mirror's current version
    #[arg(long)]
    update: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendFlag,
    #[command(flatten)]
    variants: VariantFlags,
}

pub(crate) fn run(arguments: &LockArguments, settings: GlobalSettings) -> Result {
    let expression = arguments.expression.to_expression();
    // `--update` also works if there is a lock file but no expression.
    let should_evaluate =
        !arguments.update || expression.text.is_some() || Path::new("default.nix").exists();
    let directory = if should_evaluate { expression.directory()? } else { current_directory()? };
    let mut session = Session::new(settings, &directory);
    session.build_options.lock_only = true;
    session.variants = arguments.variants.to_variants();
    arguments.backend.apply_to(&mut session);
    let lock_file = session.lock_file();
    if !should_evaluate && !lock_file.exists() {
        let error = Error::input(format!("there is no {} to update", lock_file.display()));
        return Err(error.hint("name a spec or a package: `store lock FILE`").into());
    }

    let mut changes = Vec::new();
    if arguments.update && lock_file.exists() {
        changes = session.debian()?.update_lock()?;
    }
    if should_evaluate {
        let evaluation = session.evaluate(&expression)?;
        evaluation.check(&evaluation.realise(&evaluation.targets()?)?)?;
    }

    if arguments.json {
        return Ok(output::print_json(
            &json!({ "lock": lock_file.to_string_lossy(), "changes": changes }),
        )?);
    }
    for change in changes {
        terminal::print(change)?;
    }
    if lock_file.exists() {
        terminal::print(format!("{} is complete", lock_file.display()))?;
    } else {
        terminal::print("there is nothing to pin")?;
    }
    Ok(())
}
