//! `store why-depends` shows a shortest chain of references from one store object to another, and the
//! files that contain each reference.

use std::path::{Path, PathBuf};

use serde_json::json;
use store_core::Store;
use store_inspect::{ChainLink, has_name, shortest_reference_chain};

use crate::error::Result;
use crate::object_arguments::resolve_object;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

/// At most this many of the files that contain a reference are named.
const MAX_SHOWN_FILES: usize = 3;

#[derive(clap::Args)]
pub(crate) struct WhyDependsArguments {
    /// The store object to start from: a store path, or a link such as `result`
    #[arg(value_name = "PATH")]
    object: PathBuf,
    /// The dependency to find: a store path, a link, or the name of an object or of a Debian package
    #[arg(value_name = "DEPENDENCY")]
    dependency: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &WhyDependsArguments, settings: &GlobalSettings) -> Result {
    let store = Store::open_unpinned(&settings.store_directory)?;
    let start = resolve_object(&store, &arguments.object)?;
    let chain = match resolve_object(&store, &arguments.dependency) {
        Ok(dependency) => {
            // This fails if the dependency is not in the store.
            store.info(&dependency)?;
            shortest_reference_chain(&store, &start, |object| *object == dependency)?
        }
        Err(error) => {
            let name =
                arguments.dependency.to_str().filter(|name| !name.contains('/')).ok_or(error)?;
            shortest_reference_chain(&store, &start, |object| has_name(object, name))?
        }
    };

    if arguments.json {
        let links: Vec<_> = chain
            .iter()
            .map(|link| json!({ "path": link.object.to_string(), "files": file_names(link) }))
            .collect();
        return Ok(output::print_json(&json!({ "depends": !links.is_empty(), "chain": links }))?);
    }
    if chain.is_empty() {
        terminal::print(format!("{start} does not depend on {}", arguments.dependency.display()))?;
    }
    for link in &chain {
        terminal::print(link.object.to_string())?;
        if let Some(files) = file_names(link) {
            terminal::print(terminal::sanitise(&format!("  {}", describe_reference(files))))?;
        }
    }
    Ok(())
}

/// Returns the files that mention the next object, as in `./bin/hello`. The object itself is `.`.
fn file_names(link: &ChainLink) -> Option<Vec<String>> {
    let name = |file: &PathBuf| {
        Path::new(".").join(file).to_string_lossy().trim_end_matches('/').to_owned()
    };
    Some(link.mentioning_files.as_ref()?.iter().map(name).collect())
}

/// Returns the words that connect two objects in the printed chain.
fn describe_reference(mut files: Vec<String>) -> String {
    // An output refers to the Debian packages in its `buildInputs` even though no file mentions them.
    if files.is_empty() {
        return "has in its buildInputs".into();
    }
    if files == ["."] {
        return "mentions".into();
    }
    if files.len() > MAX_SHOWN_FILES {
        let hidden = files.split_off(MAX_SHOWN_FILES).len();
        files.push(format!("{hidden} more"));
    }
    format!("in {}, mentions", files.join(", "))
}
