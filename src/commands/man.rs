//! `store man` writes a man page for `store` and one for each subcommand, generated from their help.

use std::path::PathBuf;

use clap::CommandFactory;
use store_core::{Context, files};

use crate::error::Result;
use crate::{CommandLine, terminal};

#[derive(clap::Args)]
pub(crate) struct ManArguments {
    /// The directory to write the man pages into, such as ~/.local/share/man/man1
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub(crate) fn run(ManArguments { directory }: &ManArguments) -> Result {
    files::create_directory(directory)?;
    clap_mangen::generate_to(CommandLine::command(), directory).path_context("write", directory)?;
    Ok(terminal::print_path(&directory.join("store.1"))?)
}
