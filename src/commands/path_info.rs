//! `store path-info` lists store objects, and optionally their closures and sizes.

use std::path::PathBuf;

use serde_json::json;
use store_core::{NixHash, ObjectInfo, Store};
use store_inspect::{ObjectInfos, closure_size};

use crate::error::Result;
use crate::object_arguments::resolve_objects;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
pub(crate) struct PathInfoArguments {
    /// A store object to show: a store path, or a link such as `result`
    #[arg(value_name = "PATH", default_value = "result")]
    paths: Vec<PathBuf>,
    /// Show every object in the store
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    /// Also show everything that the objects refer to, directly or indirectly
    #[arg(short, long, visible_alias = "closure")]
    recursive: bool,
    /// Show the size of each object's NAR, in bytes
    #[arg(short, long)]
    size: bool,
    /// Show the total size of each object's closure, in bytes
    #[arg(short = 'S', long)]
    closure_size: bool,
    /// Show sizes in KiB, MiB and GiB
    #[arg(short = 'H', long)]
    human_readable: bool,
    /// Print all the metadata of each object as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &PathInfoArguments, settings: &GlobalSettings) -> Result {
    let store = Store::open_unpinned(&settings.store_directory)?;
    let named =
        if arguments.all { store.paths()? } else { resolve_objects(&store, &arguments.paths)? };
    let closure =
        if arguments.all { named.clone() } else { Vec::from_iter(store.closure(&named)?) };
    let mut infos = ObjectInfos::new();
    for object in &closure {
        infos.insert(object.clone(), store.info(object)?);
    }
    let shown = if arguments.recursive { &closure } else { &named };
    if arguments.json {
        let objects = shown.iter().map(|object| to_json(&store, &infos[object], &infos));
        return Ok(output::print_json(&objects.collect())?);
    }

    let format_size = |bytes: u64| {
        if arguments.human_readable {
            format!("\t{:>10}", store_builder::format_size(bytes))
        } else {
            format!("\t{bytes:>11}")
        }
    };
    // Paths are padded to one width only if a column follows them.
    let mut width = 0;
    if arguments.size || arguments.closure_size {
        width = shown.iter().map(|object| object.to_string().len()).max().unwrap_or(0);
    }
    let mut text = String::new();
    for object in shown {
        text += &format!("{:width$}", object.to_string());
        if arguments.size {
            text += &format_size(infos[object].nar_size);
        }
        if arguments.closure_size {
            text += &format_size(closure_size(&infos[object], &infos));
        }
        text.push('\n');
    }
    Ok(terminal::print_bytes(text.as_bytes())?)
}

/// Describes an object with the same keys as `nix path-info --json`, plus `realPath`, which is
/// where the object is on the host, and `digest`, the BLAKE3 Merkle hash of its files.
fn to_json(store: &Store, info: &ObjectInfo, infos: &ObjectInfos) -> serde_json::Value {
    json!({
        "path": info.path.to_string(),
        "realPath": store.real_path(&info.path).to_string_lossy(),
        "narHash": NixHash::parse(&info.nar_hash).ok().map(|hash| hash.to_sri_string()),
        "narSize": info.nar_size,
        "closureSize": closure_size(info, infos),
        "references": info.references.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "deriver": info.deriver.as_ref().map(ToString::to_string),
        "ca": info.content_address,
        "digest": info.digest,
        "registrationTime": info.registered,
    })
}
