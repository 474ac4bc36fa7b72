//! `store build`

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;
use store_builder::Report;
use store_core::{CancellationToken, Error, Store};

use super::Building;
use crate::expression::{Expression, Mode};
use crate::failure::{Failure, Result};
use crate::interrupt::Grace;
use crate::session::Session;
use crate::settings::Settings;
use crate::{link, outlook, ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    #[command(flatten)]
    building: Building,
    /// Build again what is asked for, and show how the outputs differ from before
    #[arg(long, help_heading = None)]
    check: bool,
    /// Keep the folder and the outputs of a build that fails
    #[arg(short = 'K', long, help_heading = None)]
    keep_failed: bool,
    /// If a build fails, open a shell in its sandbox
    #[arg(long, help_heading = None)]
    debug: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let Arguments { expression, building, check, keep_failed, debug } = arguments;
    building.link().map(|link| Store::check_link(&link)).transpose()?;
    let mut session = Session::new(settings, &expression.folder()?);
    building.configure(&mut session);
    session.options.check = *check;
    session.options.keep_remains = *keep_failed || *debug;
    // The process ends next, which frees a large graph more quickly.
    let evaluation = ManuallyDrop::new(expression.evaluate(session, Mode::default())?);
    let mut targets = Vec::new();
    for &value in &evaluation.values {
        let found = evaluation.derivations(value)?;
        if found.is_empty() {
            let hint = match evaluation.is_spec(value)? {
                true => "this is a test: run it with `store vm`",
                false => "give a derivation, or a list or set of them",
            };
            return Err(Error::input("the expression holds nothing to build").hint(hint).into());
        }
        targets.extend(found);
    }

    // A target may be a test, or may depend on one.
    let cancelled = CancellationToken::new();
    let _grace = Grace::cancelling(cancelled.clone());
    let report = evaluation.realise_until(&targets, &cancelled)?;
    if building.dry_run {
        outlook::print(evaluation.host.session.store()?, &report, building.json)?;
        return evaluation.check(&report);
    }
    let store = evaluation.host.session.store()?;
    let remembered = report.realised.values().filter(|realised| realised.remembered);
    let closure = store.closure(remembered.flat_map(|realised| realised.outputs.values()))?;
    evaluation.host.session.builder()?.inspect(&closure)?;
    let mut results = Vec::new();
    for (number, target) in (1..).zip(&targets) {
        let Some(realised) = report.realised.get(target) else { continue };
        let mut outputs = BTreeMap::new();
        for (name, path) in &realised.outputs {
            let link = building.link().map(|link| link::name(&link, number, name));
            link.map(|link| store.link(&link, path)).transpose()?;
            let real = store.real_path(path);
            if !building.json {
                ui::print(real.as_os_str().as_bytes())?;
            }
            outputs.insert(
                name,
                json!({ "path": path.to_string(), "realPath": real.to_string_lossy() }),
            );
        }
        let remembered = realised.remembered;
        results.push(
            json!({ "drvPath": target.to_string(), "outputs": outputs, "remembered": remembered }),
        );
    }
    if building.json {
        ui::print(json!(results).to_string())?;
    }
    let outcome = evaluation.check(&report);
    match outcome {
        Err(failure) if *keep_failed || *debug => Err(examine(store, arguments, report, failure)?),
        // After an interrupt, the process ends as soon as `_grace` is dropped.
        outcome => outcome.map_err(Failure::said),
    }
}

/// Says what failed, and then lets the user at what it has left.
fn examine(
    store: &Store,
    arguments: &Arguments,
    report: Report,
    failure: Failure,
) -> Result<Failure> {
    let (failure, mut wants_shell) = (failure.said(), arguments.debug);
    for store_builder::Failure { derivation, remains, .. } in report.failures {
        let Some(remains) = remains else { continue };
        let name = derivation.name().trim_end_matches(".drv");
        if std::mem::take(&mut wants_shell) {
            ui::say(&format!("opening a shell in the sandbox of {name}; leave it with `exit`"));
            remains.open_shell()?;
        }
        if arguments.keep_failed {
            let folder = remains.keep(store, &derivation)?;
            ui::say(&format!("what {name} left is in {}", folder.display()));
        }
    }
    Ok(failure)
}
