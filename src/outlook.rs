//! What `--dry-run` prints.

use serde_json::json;
use store_builder::{Activity, Foreseen, Report, size};
use store_core::Store;

use crate::failure::Result;
use crate::{ui, variants};

pub(crate) fn print(store: &Store, report: &Report, as_json: bool) -> Result {
    if as_json {
        let all = report.foreseen.iter().map(|Foreseen { derivation, task, is_sure, reasons }| {
            json!({
                "drvPath": derivation.to_string(),
                "name": task.name,
                "action": verb(task.activity),
                "variants": variants::of(store, derivation),
                "certain": is_sure,
                "reasons": reasons,
            })
        });
        return Ok(ui::print(json!(all.collect::<Vec<_>>()).to_string())?);
    }
    // Debian's packages, which alone know their sizes, come by the hundred.
    let bytes = |work: &Foreseen| match work.task.activity {
        Activity::Download { bytes: bytes @ 1.. } => Some(bytes),
        _ => None,
    };
    let (sizes, mut lines): (Vec<_>, _) =
        (report.foreseen.iter().filter_map(bytes).collect(), Vec::new());
    if !sizes.is_empty() {
        let packages = ui::count(sizes.len(), "Debian package");
        lines.push(format!("would download {packages} ({})", size(sizes.iter().sum())));
    }
    for Foreseen { derivation, task, is_sure, reasons } in
        report.foreseen.iter().filter(|it| bytes(it).is_none())
    {
        let (verb, name) = (verb(task.activity), variants::label(store, derivation, &task.name));
        lines.push(match is_sure {
            true => format!("would {verb} {name}"),
            false => format!("would {verb} {name}, unless its inputs come out as before"),
        });
        lines.extend(reasons.iter().map(|reason| format!("  because {reason}")));
    }
    if lines.is_empty() && report.failures.is_empty() {
        ui::say("nothing to do");
    }
    Ok(lines.iter().try_for_each(|line| ui::print(ui::harmless(line)))?)
}

fn verb(activity: Activity) -> &'static str {
    match activity {
        Activity::Download { .. } => "download",
        Activity::Fetch => "fetch",
        Activity::Push => "push",
        Activity::Unpack => "unpack",
        Activity::Install => "install",
        Activity::Quiet | Activity::Build => "build",
        Activity::Test => "test",
    }
}
