//! Provides the Python package `store_driver`, and the sandboxes in which Python and its helpers
//! run.
//!
//! `store_driver` is the client through which a test script makes calls to this crate. Its sources
//! are embedded in the `store` binary. They are compiled to bytecode once and cached in the store,
//! so that each Python process starts quickly.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use include_dir::{Dir, include_dir};
use store_builder::{BuildJob, log_tail, materialise, sandbox_error};
use store_core::{Context, Error, HashedFiles, Result, StorePath, files};
use store_sandbox::{Mount, Sandbox, SandboxRootfs};
use store_vmimage::CacheKey;

use crate::context::TestContext;

static CLIENT_SOURCES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/python/store_driver");
/// The directory in a sandbox that holds the package `store_driver`.
const CLIENT_MOUNT_POINT: &str = "/driver";
const PYTHON: &str = "/usr/bin/python3";

/// Returns the name and the contents of each file of the Python package `store_driver`.
pub fn python_client_files() -> impl Iterator<Item = (&'static Path, &'static [u8])> {
    CLIENT_SOURCES.files().map(|file| (file.path(), file.contents()))
}

/// Returns the store object that holds `store_driver`, compiled for the Python of the test in
/// `job`.
pub(crate) fn compile_client(job: &BuildJob<'_>) -> Result<StorePath> {
    // The attribute `harness` is the hash of the sources of `store` itself.
    let key = CacheKey::default()
        .with(&["client", job.attribute("harness")?, job.attribute("python")?])
        .path();
    if let Some(cached) = job.cached_object(&key, "the script's client")? {
        return Ok(cached);
    }
    let scratch = job.store.scratch()?;
    let object_directory = scratch.join("top");
    let package_directory = object_directory.join("store_driver");
    files::create_directory(&package_directory)?;
    for (name, contents) in python_client_files() {
        fs::write(package_directory.join(name), contents)
            .path_context("write", &package_directory)?;
    }
    let mut sandbox = script_sandbox(job, PYTHON)?;
    sandbox.args([
        "-m",
        "compileall",
        "-q",
        "--invalidation-mode",
        "unchecked-hash",
        CLIENT_MOUNT_POINT,
    ]);
    sandbox.mount(CLIENT_MOUNT_POINT, Mount::Writable(object_directory.clone()));
    let status = sandbox.spawn().map_err(sandbox_error)?.wait();
    if !status.success() {
        return Err(Error::host(format!("Python cannot compile the driver's client ({status})")));
    }
    let object =
        job.store.add_source("store_driver", HashedFiles::read(&object_directory, None)?)?;
    job.cache_object(&key, &object)?;
    Ok(object)
}

/// Returns a sandbox that runs `program` in the root file system that has the test's Python.
pub(crate) fn script_sandbox(job: &BuildJob<'_>, program: &str) -> Result<Sandbox> {
    let rootfs = SandboxRootfs::ReadOnly(materialise(job.store, &job.input("python")?)?);
    Ok(Sandbox::new(rootfs, program))
}

/// Returns a sandbox that runs a Python which can import `store_driver`.
pub(crate) fn client_sandbox(context: &TestContext<'_>) -> Result<Sandbox> {
    let mut sandbox = script_sandbox(context.job, PYTHON)?;
    sandbox.mount(CLIENT_MOUNT_POINT, context.python_client_mount());
    sandbox.env("PYTHONPATH", CLIENT_MOUNT_POINT).env("LC_ALL", "C.UTF-8");
    Ok(sandbox)
}

/// Runs OCR on a screenshot for a client of `store forks`, the command that gives other tools
/// copies of a test's machines. Such a tool, for example pytest, may have no OCR program.
///
/// A screenshot can be read in several ways, such as with inverted colours, and `variant` is the
/// index of one such way. Returns `None` if there is no such variant, or if `timeout_seconds` has
/// run out.
pub(crate) fn recognise_text(
    context: &TestContext<'_>,
    png: Vec<u8>,
    variant: u8,
    timeout_seconds: Option<f64>,
) -> Result<Option<String>> {
    if !context.has_script_option("ocr")? {
        return Err(Error::input("reading the screen needs `enableOCR = true` in the spec"));
    }
    let (mut output_reader, output_writer) = io::pipe().context("create a pipe")?;
    let mut sandbox = client_sandbox(context)?;
    sandbox.mount("/picture", Mount::Text(png));
    sandbox.output(output_writer).map_err(sandbox_error)?;
    let timeout_json = serde_json::json!(timeout_seconds).to_string();
    sandbox.args(["-B", "-m", "store_driver.ocr", "/picture", &variant.to_string(), &timeout_json]);
    let process = sandbox.spawn().map_err(sandbox_error)?;
    let mut output = Vec::new();
    output_reader.read_to_end(&mut output).context("read a picture")?;
    match serde_json::from_slice(&output) {
        Ok(text) if process.wait().success() => Ok(text),
        _ => Err(Error::failure(format!("the picture cannot be read:{}", log_tail(&output)))),
    }
}
