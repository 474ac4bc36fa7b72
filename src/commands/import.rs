//! `store import`

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use store_core::{Context, ErrorCategory, Imported, Store};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{link, ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A file from `store export`, or - for standard input
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Link this to what was exported, and so keep it from `store gc`
    #[arg(short, long, value_name = "LINK")]
    out_link: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Arguments { file, out_link, json }: &Arguments, settings: Settings) -> Result {
    out_link.as_deref().map(Store::check_link).transpose()?;
    let session = Session::here(settings)?;
    let store = session.store()?;
    let imported = match file == Path::new("-") {
        true => store.import(io::stdin().lock()),
        false => store.import(
            File::open(file)
                .path_context("read", file)
                .map_err(|it| it.with_category(ErrorCategory::Input))?,
        ),
    };
    let Imported { tops, objects, added } =
        imported.map_err(|error| error.during(format!("cannot import {}", file.display())))?;
    out_link.iter().try_for_each(|link| link::all(store, link, &tops))?;
    if *json {
        let paths: Vec<_> = tops.iter().map(ToString::to_string).collect();
        return Ok(ui::print(
            json!({ "paths": paths, "objects": objects, "added": added }).to_string(),
        )?);
    }
    ui::say(&format!("added {added} of {}", ui::count(objects, "object")));
    Ok(tops.iter().try_for_each(|top| ui::print(store.real_path(top).as_os_str().as_bytes()))?)
}
