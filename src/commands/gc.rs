//! `store gc` removes the store objects that no GC root keeps. A GC root is a symbolic link that
//! `store` has created to an object, such as `result`, or a running process that uses the object.

use serde_json::json;
use store_builder::format_size;
use store_core::{GarbageCollector, GcOptions, GcRoot, GcRoots, GcSummary, Store};

use crate::error::Result;
use crate::flags::amounts::ByteSize;
use crate::output::print_json;
use crate::settings::GlobalSettings;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct GcArguments {
    /// Stop once the store is no larger than SIZE, such as 20G; the least recently used objects go first
    #[arg(long, value_name = "SIZE")]
    max_size: Option<ByteSize>,
    /// List the objects that would be removed, without removing them
    #[arg(long)]
    dry_run: bool,
    /// List the links and processes that keep objects in the store, without removing anything
    #[arg(long, conflicts_with_all = ["max_size", "dry_run"])]
    print_roots: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &GcArguments, settings: &GlobalSettings) -> Result {
    let store = Store::open_unpinned(&settings.store_directory)?;
    if arguments.print_roots {
        return print_roots(&store, arguments.json);
    }
    let max_size = arguments.max_size.map(|size| size.0);
    let summary = GarbageCollector::new(&store)
        .collect(GcOptions { max_size, dry_run: arguments.dry_run })?;
    print_summary(arguments, &summary)?;
    if let Some(max_size) = max_size
        && summary.bytes_left > max_size
    {
        terminal::eprint(&format!(
            "warning: the store is still larger than {}, since the rest is in use\n\
             hint: `store gc --print-roots` shows what uses it",
            format_size(max_size)
        ));
    }
    Ok(())
}

fn print_summary(arguments: &GcArguments, summary: &GcSummary) -> store_core::Result<()> {
    let mut removed_paths: Vec<_> = summary.removed.iter().map(ToString::to_string).collect();
    if arguments.json {
        return print_json(&json!({
            "dryRun": arguments.dry_run,
            "removed": removed_paths,
            "bytesFreed": summary.freed,
            "objectsLeft": summary.objects_left,
            "bytesLeft": summary.bytes_left,
        }));
    }
    let removed = terminal::pluralise(removed_paths.len(), "object");
    let freed = format_size(summary.freed);
    let left = format!(
        "{} ({})",
        terminal::pluralise(summary.objects_left, "object"),
        format_size(summary.bytes_left)
    );
    if arguments.dry_run {
        removed_paths.push(format!("would remove {removed} and free {freed}; {left} would stay"));
        terminal::print(removed_paths.join("\n"))
    } else {
        terminal::print(format!("removed {removed} and freed {freed}; {left} left"))
    }
}

fn print_roots(store: &Store, as_json: bool) -> Result {
    let mut roots = Vec::new();
    for (object, holders) in GcRoots::new(store).list()? {
        roots.extend(holders.iter().map(|holder| (describe_holder(holder), object.to_string())));
    }
    roots.sort();
    if as_json {
        let roots =
            roots.iter().map(|(holder, object)| json!({ "holder": holder, "path": object }));
        return Ok(print_json(&roots.collect())?);
    }
    for (holder, object) in roots {
        terminal::print(terminal::sanitise(&format!("{holder} -> {object}")))?;
    }
    Ok(())
}

fn describe_holder(holder: &GcRoot) -> String {
    match holder {
        GcRoot::Link(link) => link.display().to_string(),
        GcRoot::Command => "a running store command".into(),
        GcRoot::Process(id) => format!("process {id}"),
    }
}
