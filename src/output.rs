//! Formats the results that several subcommands print, as text or as JSON.

pub(crate) mod coverage;
pub(crate) mod dry_run;
pub(crate) mod test_results;

use serde_json::{Value, json};
use store_core::{Result, Store, StorePath};

use crate::terminal;

/// Prints the real path of each object, which is its location on the host, one on each line.
pub(crate) fn print_real_paths(store: &Store, objects: &[StorePath]) -> Result<()> {
    for object in objects {
        terminal::print_path(&store.real_path(object))?;
    }
    Ok(())
}

/// Prints a JSON list with the logical path (`/nix/store/…`) and the real path of each object.
pub(crate) fn print_paths_as_json(store: &Store, objects: &[StorePath]) -> Result<()> {
    print_json(&objects.iter().map(|object| paths_as_json(store, object)).collect())
}

pub(crate) fn paths_as_json(store: &Store, object: &StorePath) -> Value {
    json!({ "path": object.to_string(), "realPath": store.real_path(object).to_string_lossy() })
}

/// Prints a JSON value on one line.
pub(crate) fn print_json(value: &Value) -> Result<()> {
    terminal::print(value.to_string())
}
