//! `store init` creates `default.nix` with an example spec (a Nix file that describes a test), for
//! a new user to start from.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use store_core::{Context, Error, ErrorCategory, files};
use store_eval_host::library;

use crate::error::Result;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct InitArguments {
    /// The directory in which to create default.nix [default: the current directory]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
}

pub(crate) fn run(arguments: &InitArguments) -> Result {
    let directory = arguments.directory.clone().unwrap_or_default();
    let file = directory.join("default.nix");
    files::create_directory(&directory)
        .and_then(|()| write_template(&file))
        .map_err(|error| error.with_category(ErrorCategory::Input))?;
    let command = match &arguments.directory {
        Some(directory) => format!("store vm {}", directory.display()),
        None => "store vm".into(),
    };
    Ok(terminal::print(format!("wrote {}; run it with `{command}`", file.display()))?)
}

/// Writes the example spec, but never overwrites an existing file.
fn write_template(path: &Path) -> store_core::Result<()> {
    match File::create_new(path) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            Err(Error::input(format!("there is a {} already", path.display()))
                .hint("name another directory: `store init DIR`"))
        }
        file => file
            .and_then(|mut file| file.write_all(library::template()))
            .path_context("write", path),
    }
}
