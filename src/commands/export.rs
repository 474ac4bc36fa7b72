//! `store export` writes the closures of some store objects to one archive, which `store import` reads.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use serde_json::json;
use store_builder::format_size;
use store_core::{Context, Error, ErrorCategory, Store, StorePath, transfer};
use store_eval_host::HostServices;
use tempfile::NamedTempFile;

use crate::error::Result;
use crate::object_arguments::{check_output_file, resolve_objects};
use crate::output::print_json;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{interrupt, terminal};

#[derive(clap::Args)]
pub(crate) struct ExportArguments {
    /// A store object to export with its closure: a store path, or a link such as `result`
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The archive to write, such as closure.tar.zst, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &ExportArguments, settings: GlobalSettings) -> Result {
    let ExportArguments { paths, output, json } = arguments;
    let session = Session::in_current_directory(settings)?;
    let store = session.store()?;
    let objects = resolve_objects(store, paths)?;
    if output == Path::new("-") {
        if io::stdout().is_terminal() || *json {
            return Err(Error::input(
                "`-o -` cannot be used with --json, or when standard output is a terminal",
            )
            .into());
        }
        transfer::export(store, &objects, io::stdout().lock())?;
        return Ok(());
    }
    check_output_file(store, output)?;
    let count = write_archive(store, &objects, output)?;
    let bytes = output.metadata().path_context("read", output)?.len();
    if *json {
        print_json(&json!({ "file": output.to_string_lossy(), "objects": count, "bytes": bytes }))?;
    } else {
        let objects = terminal::pluralise(count, "object");
        terminal::print(format!(
            "wrote {objects} to {} ({})",
            output.display(),
            format_size(bytes)
        ))?;
    }
    Ok(())
}

/// Writes the archive, and returns the number of objects in it. An existing file is replaced only
/// once the new archive is complete. The archive is readable only by its owner, as the store
/// directory is.
fn write_archive(store: &Store, objects: &[StorePath], output: &Path) -> store_core::Result<usize> {
    let as_input_error = |error: Error| error.with_category(ErrorCategory::Input);
    // A pipe or a device is written directly.
    if output.exists() && !output.is_file() {
        let stream = File::options().write(true).open(output);
        return transfer::export(
            store,
            objects,
            stream.path_context("write", output).map_err(as_input_error)?,
        );
    }
    let target = output.canonicalize().unwrap_or_else(|_| output.to_owned());
    let file = NamedTempFile::new_in(target.with_file_name("."))
        // The original error names the temporary file, which means nothing to the user.
        .map_err(|error| io::Error::from(error.kind()))
        .path_context("write", output)
        .map_err(as_input_error)?;
    interrupt::remove_on_exit(file.path());
    let count = transfer::export(store, objects, file.as_file())?;
    file.as_file().sync_all().path_context("write", output)?;
    file.persist(target).path_context("write", output)?;
    Ok(count)
}
