//! Runs a derivation's builder in a sandbox, with the environment that Nix gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use store_core::{
    Context, HashAlgorithm, Output, Result, STORE_DIR, StorePath, hash_bytes, nixbase32,
};
use store_sandbox::{Mount, Root, Sandbox};

use crate::{Job, log, materialise};

const BUILD_FOLDER: &str = "/build";
const USER: (u32, u32) = (1000, 100);

/// Builds in `root`, and returns the store objects that the build could see.
pub(crate) fn run(job: &Job<'_>, root: &StorePath) -> Result<BTreeSet<StorePath>> {
    let derivation = &job.derivation;
    let root = materialise(job.store, root)?;
    let work = job.store.scratch()?;
    let closure = job.closure()?;

    let mut sandbox = Sandbox::new(Root::ReadOnly(root.clone()), os(&derivation.builder));
    sandbox.args(derivation.args.iter().map(|arg| os(arg)));
    sandbox.user(USER.0, USER.1).mount("/etc/passwd", Mount::Text(passwd(&root)?));
    sandbox.mount(BUILD_FOLDER, Mount::Writable(work.path().into())).current_dir(BUILD_FOLDER);
    sandbox.mount(STORE_DIR, Mount::Writable(job.folder.path().into()));
    for input in &closure {
        sandbox.mount(input.to_string(), Mount::ReadOnly(job.store.real_path(input)));
    }
    for (name, value) in environment(job, work.path())? {
        sandbox.env(os(&name), os(&value));
    }
    // What the network gives cannot differ between builds if the result's hash is fixed.
    if derivation.outputs.values().any(|output| matches!(output, Output::Fixed(_))) {
        sandbox.host_network();
        for file in ["/etc/resolv.conf", "/etc/hosts"] {
            sandbox.mount(file, Mount::Text(fs::read(file).unwrap_or_default()));
        }
    }
    log::run_logged(job, sandbox).map(|()| closure)
}

/// Also writes to `work` the attributes that are passed as files.
fn environment(job: &Job<'_>, work: &Path) -> Result<BTreeMap<BString, BString>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from).to_string();
    let defaults = [
        ("PATH", "/path-not-set"),
        ("HOME", "/homeless-shelter"),
        ("NIX_STORE", STORE_DIR),
        ("NIX_BUILD_CORES", &cores),
    ];
    let mut environment = BTreeMap::from(defaults.map(|(name, value)| (name.into(), value.into())));
    match job.derivation.structured_files(&job.outputs)? {
        Some(files) => {
            for (variable, file, text) in [
                ("NIX_ATTRS_JSON_FILE", ".attrs.json", files.json),
                ("NIX_ATTRS_SH_FILE", ".attrs.sh", files.shell),
            ] {
                fs::write(work.join(file), text).at("write", &work.join(file))?;
                environment.insert(variable.into(), format!("{BUILD_FOLDER}/{file}").into());
            }
        }
        None => environment.extend(plain_attributes(job, work)?),
    }
    for name in ["NIX_BUILD_TOP", "TMPDIR", "TEMPDIR", "TMP", "TEMP", "PWD"] {
        environment.insert(name.into(), BUILD_FOLDER.into());
    }
    Ok(environment)
}

/// One variable for each attribute, or for the file that holds it if it is in `passAsFile`.
fn plain_attributes(job: &Job<'_>, work: &Path) -> Result<BTreeMap<BString, BString>> {
    let mut environment = BTreeMap::new();
    let as_files: Vec<_> = job
        .derivation
        .variable("passAsFile")
        .unwrap_or(b"")
        .fields_with(|c| c.is_ascii_whitespace())
        .collect();
    for (name, value) in &job.derivation.env {
        if as_files.contains(&name.as_slice()) {
            let hash = hash_bytes(HashAlgorithm::Sha256, name);
            let file = format!(".attr-{}", nixbase32::encode(hash.digest_as_bytes()));
            fs::write(work.join(&file), value).at("write", &work.join(&file))?;
            let variable = [name.as_slice(), b"Path"].concat();
            environment.insert(variable.into(), format!("{BUILD_FOLDER}/{file}").into());
        } else {
            environment.insert(name.clone(), value.clone());
        }
    }
    Ok(environment)
}

/// The root's users, and the one that builds.
fn passwd(root: &Path) -> Result<Vec<u8>> {
    let file = root.join("etc/passwd");
    let mut text = fs::read(&file).at("read", &file)?;
    text.extend(format!("nixbld:x:{}:{}:Builder:{BUILD_FOLDER}:/bin/sh\n", USER.0, USER.1).bytes());
    Ok(text)
}

fn os(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}
