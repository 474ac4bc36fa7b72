//! The Python package `store_driver`, which the binary carries. It is compiled once, and not at the
//! start of every script and every fork.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use include_dir::{Dir, include_dir};
use store_builder::{Job, materialise, sandbox_error, tail};
use store_core::{Context, Error, Result, Source, StorePath, files};
use store_sandbox::{Mount, Root, Sandbox};
use store_vmimage::Key;

use crate::rig::Rig;

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/python/store_driver");
/// Where a sandbox has the object.
pub(crate) const FOLDER: &str = "/driver";

/// The name and the text of each of its files.
pub fn client_files() -> impl Iterator<Item = (&'static Path, &'static [u8])> {
    FILES.files().map(|file| (file.path(), file.contents()))
}

/// The object that holds the package, for the Python of this test.
pub(crate) fn compile(job: &Job<'_>) -> Result<StorePath> {
    let key = Key::default().with(&["client", job.text("harness")?, job.text("python")?]).path();
    if let Some(known) = job.recall(&key, "the script's client")? {
        return Ok(known);
    }
    let scratch = job.store.scratch()?;
    let (top, package) = (scratch.join("top"), scratch.join("top/store_driver"));
    files::create_folder(&package)?;
    for (name, text) in client_files() {
        fs::write(package.join(name), text).path_context("write", &package)?;
    }
    let mut sandbox = python(job)?;
    sandbox.args(["-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash", FOLDER]);
    sandbox.mount(FOLDER, Mount::Writable(top.clone()));
    let status = sandbox.spawn().map_err(sandbox_error)?.wait();
    if !status.success() {
        return Err(Error::host(format!("Python cannot compile the driver's client ({status})")));
    }
    let path = job.store.add_source("store_driver", Source::read(&top, None)?)?;
    job.remember(&key, &path).map(|()| path)
}

/// One of the readings of a screenshot, for a client whose own Python has no OCR. `None` if there is
/// no such reading, or no time for it.
pub(crate) fn read_picture(
    rig: &Rig<'_>,
    png: Vec<u8>,
    reading: u8,
    timeout: Option<f64>,
) -> Result<Option<String>> {
    if Rig::parse::<serde_json::Value>(rig.job, "scriptOptions")?["ocr"] != true {
        return Err(Error::input("reading the screen needs `enableOCR = true` in the spec"));
    }
    let (mut output, writer) = io::pipe().context("create a pipe")?;
    let mut sandbox = python(rig.job)?;
    sandbox.mount(FOLDER, rig.client()).mount("/picture", Mount::Text(png));
    sandbox
        .env("PYTHONPATH", FOLDER)
        .env("LC_ALL", "C.UTF-8")
        .output(writer)
        .map_err(sandbox_error)?;
    sandbox.args([
        "-B",
        "-m",
        "store_driver.ocr",
        "/picture",
        &reading.to_string(),
        &serde_json::json!(timeout).to_string(),
    ]);
    let (process, mut text) = (sandbox.spawn().map_err(sandbox_error)?, Vec::new());
    output.read_to_end(&mut text).context("read a picture")?;
    let answer = serde_json::from_slice(&text).ok().filter(|_| process.wait().success());
    answer.ok_or_else(|| Error::failure(format!("the picture cannot be read:{}", tail(&text))))
}

pub(crate) fn python(job: &Job<'_>) -> Result<Sandbox> {
    sandbox(job, "/usr/bin/python3")
}

/// For a program of the script's root.
pub(crate) fn sandbox(job: &Job<'_>, program: &str) -> Result<Sandbox> {
    let root = Root::ReadOnly(materialise(job.store, &job.input("python")?)?);
    Ok(Sandbox::new(root, program))
}
