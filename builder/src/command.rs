//! Runs a derivation's builder in a sandbox, with the environment that Nix gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use store_core::{
    Context, HashAlgorithm, Output, Result, STORE_DIR, Scratch, StorePath, hash_bytes, nixbase32,
};
use store_sandbox::{Mount, Root, Sandbox};

use crate::{Job, log, materialise, users};

const BUILD_FOLDER: &str = "/build";
const USER: (u32, u32) = (1000, 100);

/// All that a build's sandbox holds.
pub(crate) struct Workshop {
    root: PathBuf,
    passwd: Vec<u8>,
    pub work: Scratch,
    outputs: PathBuf,
    /// Where each lies on the host.
    inputs: Vec<(StorePath, PathBuf)>,
    environment: BTreeMap<BString, BString>,
    /// What the network gives cannot differ between builds if the result's hash is fixed.
    pub has_network: bool,
}

impl Workshop {
    /// For a build in `root` that can see `closure`.
    pub(crate) fn new(
        job: &Job<'_>,
        root: &StorePath,
        closure: &BTreeSet<StorePath>,
    ) -> Result<Self> {
        let (root, work) = (materialise(job.store, root)?, job.store.scratch()?);
        let has_network = job.derivation.outputs.values().any(|it| matches!(it, Output::Fixed(_)));
        let mut environment = environment(job, work.path())?;
        let passed_on = job.derivation.variable("impureEnvVars").filter(|_| has_network);
        for name in passed_on.unwrap_or_default().fields_with(|c| c.is_ascii_whitespace()) {
            let value = std::env::var_os(os(name)).map(|value| value.into_vec().into());
            environment.extend(value.map(|value| (name.into(), value)));
        }
        let inputs = closure.iter().map(|input| (input.clone(), job.store.real_path(input)));
        let builder = format!("nixbld:x:{}:{}:Builder:{BUILD_FOLDER}:/bin/sh\n", USER.0, USER.1);
        let (passwd, outputs) =
            ([users(&root)?, builder.into()].concat(), job.folder.path().into());
        Ok(Self { root, passwd, work, outputs, inputs: inputs.collect(), environment, has_network })
    }

    pub(crate) fn build(&self, job: &Job<'_>) -> Result<()> {
        let mut sandbox = self.sandbox(os(&job.derivation.builder));
        sandbox.args(job.derivation.args.iter().map(|arg| os(arg)));
        log::run_logged(job, sandbox)
    }

    pub(crate) fn sandbox(&self, program: &OsStr) -> Sandbox {
        let mut sandbox = Sandbox::new(Root::ReadOnly(self.root.clone()), program);
        sandbox.user(USER.0, USER.1).mount("/etc/passwd", Mount::Text(self.passwd.clone()));
        sandbox.mount(BUILD_FOLDER, Mount::Writable(self.work.path().into()));
        sandbox.mount(STORE_DIR, Mount::Writable(self.outputs.clone())).current_dir(BUILD_FOLDER);
        // An earlier command may have left a link where a mount point was.
        self.remove_mount_points();
        for (input, real) in &self.inputs {
            sandbox.mount(input.to_string(), Mount::ReadOnly(real.clone()));
        }
        for (name, value) in &self.environment {
            sandbox.env(os(name), os(value));
        }
        if self.has_network {
            sandbox.host_network();
            for file in ["/etc/resolv.conf", "/etc/hosts"] {
                sandbox.mount(file, Mount::Text(fs::read(file).unwrap_or_default()));
            }
        }
        sandbox
    }

    pub(crate) fn remove_mount_points(&self) {
        for (input, _) in &self.inputs {
            let _ = store_core::files::remove(&self.outputs.join(input.to_basename()));
        }
    }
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
                fs::write(work.join(file), text).path_context("write", &work.join(file))?;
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
            fs::write(work.join(&file), value).path_context("write", &work.join(&file))?;
            let variable = [name.as_slice(), b"Path"].concat();
            environment.insert(variable.into(), format!("{BUILD_FOLDER}/{file}").into());
        } else {
            environment.insert(name.clone(), value.clone());
        }
    }
    Ok(environment)
}

fn os(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}
