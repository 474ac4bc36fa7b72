//! `store init`

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use store_core::{Context, Error, ErrorCategory, files};

use crate::failure::Result;
use crate::{library, ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where to write it [default: the current folder]
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
}

pub(crate) fn run(arguments: &Arguments) -> Result {
    let folder = arguments.folder.clone().unwrap_or_default();
    let file = folder.join("default.nix");
    let written = files::create_folder(&folder).and_then(|()| match File::create_new(&file) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            Err(Error::input(format!("there is a {} already", file.display()))
                .hint("name another folder: `store init DIR`"))
        }
        new => {
            new.and_then(|mut new| new.write_all(library::template())).path_context("write", &file)
        }
    });
    written.map_err(|error| error.with_category(ErrorCategory::Input))?;
    let place = arguments.folder.as_ref().map_or(String::new(), |it| format!(" {}", it.display()));
    Ok(ui::print(format!("wrote {}; run it with `store vm{place}`", file.display()))?)
}
