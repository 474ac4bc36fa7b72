//! `store import` adds the objects in an archive from `store export` to the store.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use store_core::{Context, ErrorCategory, GcRoots, ImportSummary, transfer};
use store_eval_host::HostServices;

use crate::error::Result;
use crate::flags::link::link_all;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

#[derive(clap::Args)]
pub(crate) struct ImportArguments {
    /// An archive from `store export`, or - for standard input
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Create the links LINK, LINK-2 and so on to the objects that were named to `store export`, so that `store gc` keeps them
    #[arg(short, long, value_name = "LINK")]
    out_link: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &ImportArguments, settings: GlobalSettings) -> Result {
    let ImportArguments { file, out_link, json } = arguments;
    if let Some(link) = out_link {
        GcRoots::check_link(link)?;
    }
    let session = Session::in_current_directory(settings)?;
    let store = session.store()?;
    let imported = if file == Path::new("-") {
        transfer::import(store, io::stdin().lock())
    } else {
        let archive = File::open(file)
            .path_context("read", file)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        transfer::import(store, archive)
    };
    let ImportSummary { top_level_objects: named_objects, objects, added } =
        imported.map_err(|error| error.during(format!("cannot import {}", file.display())))?;
    if let Some(link) = out_link {
        link_all(store, link, &named_objects)?;
    }
    if *json {
        let paths: Vec<_> = named_objects.iter().map(ToString::to_string).collect();
        output::print_json(&json!({ "paths": paths, "objects": objects, "added": added }))?;
    } else {
        terminal::eprint(&format!("added {added} of {}", terminal::pluralise(objects, "object")));
        output::print_real_paths(store, &named_objects)?;
    }
    Ok(())
}
