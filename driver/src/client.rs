//! The Python package `store_driver`, which the binary carries. It is compiled once, and not at the
//! start of every script and every fork.

use std::fs;
use std::path::Path;

use include_dir::{Dir, include_dir};
use store_builder::{Job, materialise, sandbox_error};
use store_core::{Context, Error, Result, Source, StorePath, files};
use store_sandbox::{Mount, Root, Sandbox};
use store_vmimage::Key;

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
    if let Some(known) = job.store.realisation(&key)?.and_then(|mut it| it.remove("out")) {
        return Ok(known);
    }
    let scratch = job.store.scratch()?;
    let (top, package) = (scratch.join("top"), scratch.join("top/store_driver"));
    files::create_folder(&package)?;
    for (name, text) in client_files() {
        fs::write(package.join(name), text).at("write", &package)?;
    }
    let mut sandbox = python(job)?;
    sandbox.args(["-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash", FOLDER]);
    sandbox.mount(FOLDER, Mount::Writable(top.clone()));
    let status = sandbox.spawn().map_err(sandbox_error)?.wait();
    if !status.success() {
        return Err(Error::host(format!("Python cannot compile the driver's client ({status})")));
    }
    let path = job.store.add_source("store_driver", Source::read(&top, None)?)?;
    job.store.add_realisation(&key, &[("out".into(), path.clone())].into()).map(|()| path)
}

pub(crate) fn python(job: &Job<'_>) -> Result<Sandbox> {
    let root = Root::ReadOnly(materialise(job.store, &job.input("python")?)?);
    Ok(Sandbox::new(root, "/usr/bin/python3"))
}
