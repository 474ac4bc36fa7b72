//! `store push` signs store objects and cached results, and uploads them to a binary cache.
//!
//! A *cached result* says which store objects a build, a test or a command has produced.

use std::path::PathBuf;

use serde_json::json;
use store_builder::format_size;
use store_core::Error;
use store_eval_host::HostServices;
use store_remote::{BinaryCache, PublicKey, PushOptions, PushSummary, push};

use crate::error::Result;
use crate::object_arguments::resolve_objects;
use crate::progress::TerminalProgress;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
pub(crate) struct PushArguments {
    /// The binary cache: file:///DIRECTORY, http://HOST, https://HOST or s3://BUCKET
    url: String,
    /// A store path, or a link such as `result`, to upload; its closure is uploaded too, and so are the
    /// packages and root file systems that it was built with
    #[arg(value_name = "PATH", required_unless_present = "all")]
    paths: Vec<PathBuf>,
    /// Upload every cached result in the store, including the results of `store run --cache`
    #[arg(long)]
    all: bool,
    /// Also upload the snapshots of the tests' virtual machines, which contain the machines' RAM
    #[arg(long)]
    snapshots: bool,
    /// Upload only the closures of the objects, and not what the objects were built with
    #[arg(long, conflicts_with = "snapshots")]
    closure_only: bool,
    /// Also upload the downloaded files that the objects were built with; by default they are left out, as they may be private
    #[arg(long, conflicts_with = "closure_only")]
    downloads: bool,
    /// Also upload sources that contain files which Git ignores, and the objects that depend on them
    #[arg(long)]
    ignored: bool,
    /// Upload objects even if the cache already lists them, to repair a damaged cache
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &PushArguments, settings: &GlobalSettings) -> Result {
    let cache = BinaryCache::new(&arguments.url)?;
    if settings.offline && !cache.is_local() {
        return Err(Error::input(format!("--offline forbids a push to {}", cache.name())).into());
    }
    let session = Session::in_current_directory(settings.clone())?;
    let store = session.store()?;
    let objects = resolve_objects(store, &arguments.paths)?;
    let key = settings.signing_key(store)?;
    let options = PushOptions {
        build_inputs: !arguments.closure_only,
        snapshots: arguments.snapshots,
        all: arguments.all,
        downloads: arguments.downloads,
        ignored: arguments.ignored,
        force: arguments.force,
    };
    let summary = push(&cache, store, &objects, options, &key, &TerminalProgress)
        .map_err(|error| error.during(format!("cannot push to {}", cache.name())))?;

    for (object, reason) in &summary.left_out {
        terminal::eprint(&format!("warning: {} is not pushed: {reason}", object.name()));
    }
    if !summary.left_out.is_empty() {
        terminal::eprint(
            "hint: use `lib.cleanSource` on a directory that has files which Git ignores, or pass --ignored to publish the files",
        );
    }
    if arguments.json {
        output::print_json(&to_json(&summary, key.public()))?;
    } else {
        terminal::print(to_text(&summary, &cache, key.public()))?;
    }
    Ok(())
}

fn to_json(summary: &PushSummary, key: &PublicKey) -> serde_json::Value {
    let left_out: Vec<_> = summary
        .left_out
        .iter()
        .map(|(object, reason)| json!({ "path": object.to_string(), "reason": reason }))
        .collect();
    json!({
        "objects": summary.objects,
        "newObjects": summary.new_objects,
        "bytes": summary.uploaded_bytes,
        "results": summary.results,
        "newResults": summary.new_results,
        "leftOut": left_out,
        "newFailures": summary.new_failures,
        "publicKey": key.to_string(),
    })
}

fn to_text(summary: &PushSummary, cache: &BinaryCache, key: &PublicKey) -> String {
    let mut text = format!(
        "pushed {} of {} ({}) and {} of {} to {}\n",
        summary.new_objects,
        terminal::pluralise(summary.objects, "object"),
        format_size(summary.uploaded_bytes),
        summary.new_results,
        terminal::pluralise(summary.results, "result"),
        cache.name(),
    );
    if summary.new_failures > 0 {
        text +=
            &format!("pushed {}\n", terminal::pluralise(summary.new_failures, "failure record"));
    }
    text + &format!("signed with {key}")
}
