//! `store gc`

use serde_json::json;
use store_builder::size;
use store_core::{Collected, Collection, Holder, Store};

use crate::amounts::Size;
use crate::failure::Result;
use crate::settings::Settings;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Remove the least recently used first, and only until the store is this small, such as 20G
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// List what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// List what keeps objects, and remove nothing
    #[arg(long, conflicts_with_all = ["max_size", "dry_run"])]
    print_roots: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: &Settings) -> Result {
    let Arguments { max_size, dry_run, json, .. } = *arguments;
    let store = Store::open_to_look(&settings.root)?;
    if arguments.print_roots {
        return print_roots(&store, json);
    }
    let max_size = max_size.map(|size| size.0);
    let Collected { removed, freed, objects_left, bytes_left } =
        store.collect_garbage(Collection { max_size, dry_run })?;
    let removed: Vec<_> = removed.iter().map(ToString::to_string).collect();
    if json {
        let result = json!({
            "dryRun": dry_run,
            "removed": removed,
            "bytesFreed": freed,
            "objectsLeft": objects_left,
            "bytesLeft": bytes_left,
        });
        ui::print(result.to_string())?;
    } else {
        let (verbs, listed) = match dry_run {
            true => (("would remove", "free", "would stay"), &removed[..]),
            false => (("removed", "freed", "left"), &[][..]),
        };
        let [gone, left] = [removed.len(), objects_left].map(|count| ui::count(count, "object"));
        let [freed, bytes] = [freed, bytes_left].map(size);
        let summary =
            format!("{} {gone} and {} {freed}; {left} ({bytes}) {}", verbs.0, verbs.1, verbs.2);
        ui::print([listed, &[summary]].concat().join("\n"))?;
    }
    if let Some(limit) = max_size.filter(|limit| bytes_left > *limit) {
        ui::say(&format!(
            "warning: the store is still larger than {}, since the rest is in use\n\
             hint: `store gc --print-roots` shows by what",
            size(limit)
        ));
    }
    Ok(())
}

fn print_roots(store: &Store, as_json: bool) -> Result {
    let roots = store.roots()?;
    let pairs = roots.iter().flat_map(|(path, holders)| holders.iter().map(move |it| (it, path)));
    let mut pairs: Vec<_> =
        pairs.map(|(holder, path)| (describe(holder), path.to_string())).collect();
    pairs.sort();
    if as_json {
        let all = pairs.iter().map(|(holder, path)| json!({ "holder": holder, "path": path }));
        return Ok(ui::print(json!(all.collect::<Vec<_>>()).to_string())?);
    }
    Ok(pairs
        .iter()
        .try_for_each(|(holder, path)| ui::print(ui::harmless(&format!("{holder} -> {path}"))))?)
}

fn describe(holder: &Holder) -> String {
    match holder {
        Holder::Link(link) => link.display().to_string(),
        Holder::Command => "a running store command".into(),
        Holder::Process(id) => format!("process {id}"),
    }
}
