//! `store verify`

use std::path::PathBuf;

use serde_json::json;
use store_core::{Damage, Error, Lost, Store, StorePath};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{subject, ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Check only these objects and what they refer to
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Mend what is damaged, or build it again; remove it where neither can be done
    #[arg(long)]
    repair: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Arguments { paths, repair, json }: &Arguments, settings: Settings) -> Result {
    let store = Store::open_to_look(&settings.root)?;
    let objects = match paths.is_empty() {
        true => store.paths()?,
        false => store.recorded_closure(&subject::objects(&store, paths)?)?,
    };
    let (damage, removed) = if *repair {
        mend(&objects, settings)?
    } else {
        let bar = ui::bar("verifying", objects.len());
        let damage =
            [store.verify(&objects, || bar.inc(1))?, store.verify_layouts(&objects, false)?];
        (damage.concat(), Vec::new())
    };
    let removed: Vec<_> = removed.iter().map(ToString::to_string).collect();
    if *json {
        let damaged =
            damage.iter().map(|it| json!({ "path": it.path.to_string(), "problem": it.problem }));
        let damaged: Vec<_> = damaged.collect();
        ui::print(
            json!({ "checked": objects.len(), "damaged": damaged, "removed": removed }).to_string(),
        )?;
    } else {
        for Damage { path, problem } in &damage {
            let is_mended = *repair && !removed.contains(&path.to_string());
            let end = if is_mended { "; repaired" } else { "" };
            ui::print(ui::harmless(&format!("{path}: {problem}{end}")))?;
        }
        removed.iter().try_for_each(|path| ui::print(format!("removed {path}")))?;
        ui::print(format!(
            "checked {}: {} damaged",
            ui::count(objects.len(), "object"),
            damage.len()
        ))?;
    }
    if !removed.is_empty() {
        ui::say("what was removed is made again by the next command that needs it");
    }
    match damage.is_empty() || *repair {
        true => Ok(()),
        false => {
            Err(Error::failure("the store is damaged").hint("run `store verify --repair`").into())
        }
    }
}

/// What was damaged, and what had to be removed.
fn mend(objects: &[StorePath], settings: Settings) -> Result<(Vec<Damage>, Vec<StorePath>)> {
    let mut session = Session::here(settings)?;
    (session.keep_lock, session.options.keep_going) = (true, true);
    let store = session.store()?;
    let bar = ui::bar("verifying", objects.len());
    let layouts = store.verify_layouts(objects, true)?;
    let repair = store.repair(objects, || bar.inc(1))?;
    drop(bar);
    // One may be built from another, so each round may let the next go further.
    let mut left = usize::MAX;
    loop {
        let is_lost = |lost: &&Lost| !store.contains(&lost.path).unwrap_or(false);
        let derivers = repair.lost.iter().filter(is_lost).filter_map(|lost| lost.deriver.clone());
        let derivers: Vec<_> = derivers.filter(|it| is_worth_running(store, it)).collect();
        if derivers.is_empty() || derivers.len() >= std::mem::replace(&mut left, derivers.len()) {
            break;
        }
        session.builder()?.realise(&derivers, session.options);
    }
    let (damage, removed) = (repair.damage.clone(), repair.finish()?);
    let mended: Vec<_> = damage.iter().map(|it| it.path.clone()).collect();
    if let Some(Damage { path, problem }) = store.verify(&mended, || ())?.pop() {
        let problem = Error::failure(format!("{path} cannot be repaired: {problem}"));
        return Err(problem.hint("remove the links to it, and run `store gc`").into());
    }
    Ok(([damage, layouts].concat(), removed))
}

/// A test never gives the same report twice.
fn is_worth_running(store: &Store, derivation: &StorePath) -> bool {
    store.read_derivation(derivation).is_ok_and(|it| it.builder != "builtin:vm-test")
}
