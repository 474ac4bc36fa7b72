//! `store man`

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::CommandFactory;
use store_core::{Context, files};

use crate::failure::Result;
use crate::ui;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where to write them, such as ~/.local/share/man/man1
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub(crate) fn run(Arguments { folder }: &Arguments) -> Result {
    files::create_folder(folder)?;
    clap_mangen::generate_to(crate::Arguments::command(), folder).path_context("write", folder)?;
    Ok(ui::print(folder.join("store.1").as_os_str().as_bytes())?)
}
