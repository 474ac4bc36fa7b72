//! `store push`

use std::path::PathBuf;

use serde_json::json;
use store_builder::size;
use store_core::Error;
use store_remote::{Cache, Pushed, Selection};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::subject;
use crate::ui::{self, Ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The cache: file:///FOLDER, http://HOST, https://HOST or s3://BUCKET
    url: String,
    /// Objects to send with the packages and roots that they were made with: logical paths, real
    /// paths or links such as `result`
    #[arg(value_name = "PATH", required_unless_present = "all")]
    paths: Vec<PathBuf>,
    /// Send every result that the store remembers, those of `store run --cache` too
    #[arg(long)]
    all: bool,
    /// Send the tests' snapshots too, which hold their guests' RAM
    #[arg(long)]
    snapshots: bool,
    /// Send only the objects and what they refer to
    #[arg(long, conflicts_with = "snapshots")]
    closure_only: bool,
    /// Send the downloads that the objects were made with too, even private ones
    #[arg(long, conflicts_with = "closure_only")]
    downloads: bool,
    /// Send sources that hold files which Git ignores too, and the objects that depend on them
    #[arg(long)]
    ignored: bool,
    /// Send even what the cache seems to have, to mend it
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: &Settings) -> Result {
    let &Arguments {
        ref url,
        ref paths,
        all,
        snapshots,
        closure_only,
        downloads,
        ignored,
        force,
        json,
    } = arguments;
    let cache = Cache::new(url)?;
    if settings.offline && !cache.is_local() {
        return Err(Error::input(format!("--offline forbids a push to {}", cache.name())).into());
    }
    let session = Session::here(settings.clone())?;
    let store = session.store()?;
    let (paths, key) = (subject::objects(store, paths)?, settings.signing_key(store, false)?);
    let selection =
        Selection { build_inputs: !closure_only, snapshots, all, downloads, ignored, force };
    let pushed = cache.push(store, &paths, selection, &key, &Ui);
    let Pushed { objects, new_objects, bytes, results, new_results, new_failures, left_out } =
        pushed.map_err(|error| error.during(format!("cannot push to {}", cache.name())))?;
    for (path, reason) in &left_out {
        ui::say(&format!("warning: {} is not pushed: {reason}", path.name()));
    }
    if !left_out.is_empty() {
        ui::say(
            "hint: use `lib.cleanSource` on such a folder, or pass --ignored to publish the files",
        );
    }
    let left_out =
        left_out.iter().map(|(path, reason)| json!({ "path": path.to_string(), "reason": reason }));
    let key = key.public().to_string();
    let failures = match new_failures {
        0 => String::new(),
        count => format!("\npushed {}", ui::count(count, "failure record")),
    };
    Ok(ui::print(match json {
        true => json!({
            "objects": objects,
            "newObjects": new_objects,
            "bytes": bytes,
            "results": results,
            "newResults": new_results,
            "leftOut": Vec::from_iter(left_out),
            "newFailures": new_failures,
            "publicKey": key,
        })
        .to_string(),
        false => format!(
            "pushed {new_objects} of {} ({}) and {new_results} of {} to {}{failures}\nsigned with {key}",
            ui::count(objects, "object"),
            size(bytes),
            ui::count(results, "result"),
            cache.name(),
        ),
    })?)
}
