//! `store path-info`

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use serde_json::json;
use store_core::{NixHash, ObjectInfo, Store, StorePath};

use crate::failure::Result;
use crate::settings::Settings;
use crate::{subject, ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Logical paths, real paths or links
    #[arg(value_name = "PATH", default_value = "result")]
    paths: Vec<PathBuf>,
    /// Every object of the store
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    /// Also all that they refer to, however indirectly
    #[arg(short, long, visible_alias = "closure")]
    recursive: bool,
    /// Add the size of each, in bytes as a NAR
    #[arg(short, long)]
    size: bool,
    /// Add the size of each with all that it refers to
    #[arg(short = 'S', long)]
    closure_size: bool,
    /// Give sizes in KiB, MiB and GiB
    #[arg(short = 'H', long)]
    human_readable: bool,
    /// Print all that is known of each, as JSON
    #[arg(long)]
    json: bool,
}

type Infos = BTreeMap<StorePath, ObjectInfo>;

pub(crate) fn run(arguments: &Arguments, settings: &Settings) -> Result {
    let Arguments { all, recursive, size, closure_size, human_readable, json, .. } = *arguments;
    let store = Store::open_to_look(&settings.root)?;
    let named = if all { store.paths()? } else { subject::objects(&store, &arguments.paths)? };
    let closure = if all { named.clone() } else { Vec::from_iter(store.closure(&named)?) };
    let infos = closure.iter().map(|path| Ok((path.clone(), store.info(path)?)));
    let infos: Infos = infos.collect::<Result<_>>()?;
    let shown = if recursive { &closure } else { &named }.iter().map(|path| &infos[path]);
    if json {
        let described: Vec<_> = shown.map(|info| describe(&store, info, &infos)).collect();
        return Ok(ui::print(json!(described).to_string())?);
    }
    let amount = |bytes: u64| match human_readable {
        true => format!("\t{:>10}", store_builder::size(bytes)),
        false => format!("\t{bytes:>11}"),
    };
    let width = shown.clone().map(|info| info.path.to_string().len()).max().unwrap_or(0);
    let lines = shown.map(|info| {
        let sizes = [size.then_some(info.nar_size), closure_size.then(|| total(info, &infos))];
        let sizes: String = sizes.into_iter().flatten().map(amount).collect();
        format!("{:1$}{sizes}\n", info.path.to_string(), if sizes.is_empty() { 0 } else { width })
    });
    Ok(ui::print_exactly(lines.collect::<String>().as_bytes())?)
}

/// With the keys of `nix path-info --json`.
fn describe(store: &Store, info: &ObjectInfo, infos: &Infos) -> serde_json::Value {
    json!({
        "path": info.path.to_string(),
        "realPath": store.real_path(&info.path).to_string_lossy(),
        "narHash": NixHash::parse(&info.nar_hash).ok().map(|hash| hash.to_sri_string()),
        "narSize": info.nar_size,
        "closureSize": total(info, infos),
        "references": info.references.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "deriver": info.deriver.as_ref().map(ToString::to_string),
        "ca": info.content_address,
        "digest": info.digest,
        "registrationTime": info.registered,
    })
}

fn total(top: &ObjectInfo, infos: &Infos) -> u64 {
    let (mut seen, mut pending, mut bytes) = (HashSet::from([&top.path]), vec![top], 0);
    while let Some(info) = pending.pop() {
        bytes += info.nar_size;
        let new = info.references.iter().filter(|path| seen.insert(path));
        pending.extend(new.filter_map(|path| infos.get(path)));
    }
    bytes
}
