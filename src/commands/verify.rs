//! `store verify` checks that store objects still match their recorded hashes, and can repair them.

use std::path::PathBuf;

use serde_json::json;
use store_core::{DamagedObject, Error, Repair, Store, StorePath, Verifier};
use store_eval_host::HostServices;
use store_inspect::{RepairSummary, finish_repair};

use crate::error::Result;
use crate::object_arguments::resolve_objects;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
pub(crate) struct VerifyArguments {
    /// Check only the closures of these objects [default: the whole store]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Restore or rebuild damaged objects, and remove the objects that cannot be repaired
    #[arg(long)]
    repair: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &VerifyArguments, settings: GlobalSettings) -> Result {
    // This handle does not mark the objects as used, or protect them from garbage collection.
    let store = Store::open_unpinned(&settings.store_directory)?;
    let verifier = Verifier::new(&store);
    let objects = if arguments.paths.is_empty() {
        store.paths()?
    } else {
        verifier.recorded_closure(&resolve_objects(&store, &arguments.paths)?)?
    };
    let summary = if arguments.repair {
        repair(&objects, settings)?
    } else {
        let bar = terminal::progress_bar("verifying", objects.len());
        let mut damage = verifier.verify(&objects, || bar.inc(1))?;
        // Sandboxes use copies of root file systems. `false` leaves a damaged copy in place.
        damage.extend(verifier.verify_rootfs_copies(&objects, false)?);
        RepairSummary { damage, removed: Vec::new() }
    };

    print_summary(arguments, objects.len(), &summary)?;
    if !summary.removed.is_empty() {
        terminal::eprint(
            "the removed objects will be rebuilt or downloaded when a command next needs them",
        );
    }
    if !summary.damage.is_empty() && !arguments.repair {
        return Err(Error::failure("the store is damaged")
            .hint("run `store verify --repair`")
            .into());
    }
    Ok(())
}

fn repair(objects: &[StorePath], settings: GlobalSettings) -> Result<RepairSummary> {
    let mut session = Session::in_current_directory(settings)?;
    // A repair must not change the package versions that are pinned in `store.lock`.
    session.keep_lock_file = true;
    session.build_options.keep_going = true;
    let store = session.store()?;
    let bar = terminal::progress_bar("verifying", objects.len());
    let rootfs_damage = Verifier::new(store).verify_rootfs_copies(objects, true)?;
    let repair = Repair::start(store, objects, || bar.inc(1))?;
    drop(bar);
    let mut summary = finish_repair(store, repair, || session.builder(), session.build_options)?;
    summary.damage.extend(rootfs_damage);
    Ok(summary)
}

fn print_summary(
    arguments: &VerifyArguments,
    checked: usize,
    summary: &RepairSummary,
) -> store_core::Result<()> {
    let RepairSummary { damage, removed } = summary;
    if arguments.json {
        let damaged: Vec<_> = damage
            .iter()
            .map(|DamagedObject { path, problem }| json!({ "path": path.to_string(), "problem": problem }))
            .collect();
        let removed: Vec<_> = removed.iter().map(ToString::to_string).collect();
        return output::print_json(
            &json!({ "checked": checked, "damaged": damaged, "removed": removed }),
        );
    }
    for DamagedObject { path, problem } in damage {
        let suffix = if arguments.repair && !removed.contains(path) { "; repaired" } else { "" };
        terminal::print(terminal::sanitise(&format!("{path}: {problem}{suffix}")))?;
    }
    for path in removed {
        terminal::print(format!("removed {path}"))?;
    }
    terminal::print(format!(
        "checked {}: {} damaged",
        terminal::pluralise(checked, "object"),
        damage.len()
    ))
}
