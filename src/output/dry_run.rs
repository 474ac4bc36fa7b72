//! Prints the work that `--dry-run` has found to be necessary.
//!
//! A *variant* is another way to build a package, such as with a sanitizer.

use serde_json::json;
use store_builder::{Activity, RealiseReport, SkippedWork, format_size};
use store_core::{Result, Store};
use store_eval_host::{name_with_variants, variants_of};

use super::print_json;
use crate::terminal;

/// Prints the downloads, builds and tests that the builder's `report` lists as planned.
pub(crate) fn print_planned_work(
    store: &Store,
    report: &RealiseReport,
    as_json: bool,
) -> Result<()> {
    if as_json {
        let items =
            report.skipped.iter().map(|SkippedWork { derivation, task, is_certain, reasons }| {
                json!({
                    "drvPath": derivation.to_string(),
                    "name": task.name,
                    "action": verb(task.activity),
                    "variants": variants_of(store, derivation),
                    "certain": is_certain,
                    "reasons": reasons,
                })
            });
        return print_json(&items.collect());
    }

    let mut package_sizes = Vec::new();
    let mut lines = Vec::new();
    for SkippedWork { derivation, task, is_certain, reasons } in &report.skipped {
        // Only Debian packages have a known size. There are often hundreds, so they share one line.
        if let Activity::Download { bytes: bytes @ 1.. } = task.activity {
            package_sizes.push(bytes);
            continue;
        }
        let name = name_with_variants(store, derivation, &task.name);
        let condition = if *is_certain { "" } else { ", unless its inputs come out as before" };
        lines.push(format!("would {} {name}{condition}", verb(task.activity)));
        lines.extend(reasons.iter().map(|reason| format!("  because {reason}")));
    }
    if !package_sizes.is_empty() {
        let packages = terminal::pluralise(package_sizes.len(), "Debian package");
        lines.insert(
            0,
            format!("would download {packages} ({})", format_size(package_sizes.iter().sum())),
        );
    }
    if lines.is_empty() && report.failures.is_empty() {
        terminal::eprint("nothing to do");
    }
    for line in lines {
        terminal::print(terminal::sanitise(&line))?;
    }
    Ok(())
}

fn verb(activity: Activity) -> &'static str {
    match activity {
        Activity::Download { .. } => "download",
        Activity::CacheDownload => "fetch",
        Activity::CacheUpload => "push",
        Activity::Unpack => "unpack",
        Activity::Install => "install",
        Activity::Quiet | Activity::Build => "build",
        Activity::Test => "test",
    }
}
