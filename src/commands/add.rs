//! `store add`

use std::path::{Path, PathBuf};

use store_core::{Context, ErrorCategory, Listing};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{ignored, subject};

/// The most that a store path's name may have.
const NAME_LIMIT: usize = 211;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A file, link or folder. It gets the path that `nix-store --add` gives it
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let session = Session::here(settings)?;
    let store = session.store()?;
    let mut objects = Vec::new();
    for path in &arguments.paths {
        let listing = Listing::new(path, None)?;
        let named = if path.file_name().is_some() { Ok(path.clone()) } else { path.canonicalize() };
        let named = named
            .path_context("read", path)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        let tree = listing.tree().clone();
        let object = store.add_listed(&name(&named), listing)?;
        let origin = without_links_above(&named).path_context("read", path)?;
        ignored::record(store, &[ignored::Copied { object: object.clone(), origin, tree }])?;
        if !arguments.json {
            subject::print(store, std::slice::from_ref(&object), false)?;
        }
        objects.push(object);
    }
    if arguments.json { subject::print(store, &objects, true) } else { Ok(()) }
}

/// The absolute path, with every link resolved but one at its end.
fn without_links_above(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.is_symlink() => Ok(folder.canonicalize()?.join(name)),
        _ => path.canonicalize(),
    }
}

/// The file's own name, with a dash for each character that a store path cannot have.
fn name(path: &Path) -> String {
    let name = path.file_name().map_or("source".into(), |name| name.to_string_lossy());
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "+-._?=".contains(c) { c } else { '-' };
    let name: String = name.chars().map(allowed).take(NAME_LIMIT).collect();
    if name.starts_with(".-") || name.starts_with("..-") {
        name.replacen('.', "-", 1)
    } else {
        name
    }
}
