//! `store export`

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use serde_json::json;
use store_builder::size;
use store_core::{Context, Error, ErrorCategory, Store, StorePath};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::{interrupt, subject, ui};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Objects to write with all that they refer to: logical paths, real paths or links
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The file to write, such as closure.tar.zst, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Arguments { paths, output, json }: &Arguments, settings: Settings) -> Result {
    let session = Session::here(settings)?;
    let store = session.store()?;
    let objects = subject::objects(store, paths)?;
    if output == Path::new("-") {
        if io::stdout().is_terminal() || *json {
            return Err(Error::input(
                "the archive needs standard output to itself, and no terminal",
            )
            .into());
        }
        return Ok(store.export(&objects, io::stdout().lock()).map(drop)?);
    }
    subject::check_output(store, output)?;
    let count = write(store, &objects, output)?;
    let bytes = output.metadata().path_context("read", output)?.len();
    Ok(ui::print(match json {
        true => json!({ "file": output.to_string_lossy(), "objects": count, "bytes": bytes })
            .to_string(),
        false => format!(
            "wrote {} to {} ({})",
            ui::count(count, "object"),
            output.display(),
            size(bytes)
        ),
    })?)
}

/// A file that was there stays until the new one is whole. Like the store, the new file is private.
fn write(store: &Store, objects: &[StorePath], output: &Path) -> store_core::Result<usize> {
    let wrong_call = |error: Error| error.with_category(ErrorCategory::Input);
    if output.exists() && !output.is_file() {
        let stream = std::fs::File::options().write(true).open(output);
        return store.export(objects, stream.path_context("write", output).map_err(wrong_call)?);
    }
    let target = output.canonicalize().unwrap_or_else(|_| output.to_owned());
    let file = tempfile::NamedTempFile::new_in(target.with_file_name("."));
    let file = file
        .map_err(|error| std::io::Error::from(error.kind()))
        .path_context("write", output)
        .map_err(wrong_call)?;
    interrupt::remove_at_end(file.path());
    let count = store.export(objects, file.as_file())?;
    file.as_file().sync_all().path_context("write", output)?;
    file.persist(target).path_context("write", output).map(|_| count)
}
