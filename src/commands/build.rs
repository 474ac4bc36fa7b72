//! `store build`

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;
use store_core::{Error, Store};

use super::Building;
use crate::expression::{Expression, Mode};
use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    expression: Expression,
    #[command(flatten)]
    building: Building,
}

pub(crate) fn run(Arguments { expression, building }: &Arguments, settings: Settings) -> Result {
    building.link("").map(|link| Store::check_link(&link)).transpose()?;
    let mut session = Session::new(settings, &expression.folder()?);
    building.configure(&mut session);
    let evaluation = expression.evaluate(session, Mode::default())?;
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

    let report = evaluation.realise(&targets)?;
    let store = evaluation.host.session.store()?;
    let mut results = Vec::new();
    for (number, target) in (1..).zip(&targets) {
        let Some(realised) = report.realised.get(target) else { continue };
        let mut outputs = BTreeMap::new();
        for (name, path) in &realised.outputs {
            // As Nix names them: result, result-dev, result-2, result-2-dev.
            let number = if number == 1 { String::new() } else { format!("-{number}") };
            let suffix = if name == "out" { number } else { format!("{number}-{name}") };
            building.link(&suffix).map(|link| store.link(&link, path)).transpose()?;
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
    evaluation.check(&report, None)
}
