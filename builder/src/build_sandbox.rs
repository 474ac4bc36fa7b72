//! Sets up the sandbox in which a derivation's builder program runs, with the environment variables and
//! directories that Nix would give it. Unlike in Nix, the sandbox's `/` is a read-only Debian
//! installation, called the *root file system*.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use store_core::{
    Context, DerivationOutput, HashAlgorithm, Result, STORE_DIR, ScratchDirectory, StorePath,
    hash_bytes, nixbase32,
};
use store_sandbox::{Mount, Sandbox, SandboxRootfs};

use crate::{BuildJob, materialise, mount_passwd, run_logged};

/// The working directory of a build, inside its sandbox.
const BUILD_DIRECTORY: &str = "/build";
/// The user and group that a build runs as. They are the same as in Nix's sandbox.
const BUILD_UID: u32 = 1000;
const BUILD_GID: u32 = 100;
/// What common programs print when they cannot look up a host name, or have no route. A build that has
/// tried to reach the network shows that only in its log.
const NO_NETWORK_MESSAGES: [&str; 10] = [
    "Temporary failure in name resolution",
    "Temporary failure resolving",
    "Name or service not known",
    "ould not resolve host",
    "unable to resolve host",
    "etwork is unreachable",
    "EAI_AGAIN",
    "ENETUNREACH",
    "dial tcp: lookup",
    "UnknownHostException",
];
const NO_NETWORK_HINT: &str = "builds have no network. To get the dependencies in a project's lock file, build it with \
    pkgs.rustPlatform.buildRustPackage, pkgs.buildNpmPackage, pkgs.buildGoModule or pkgs.pythonEnv. To get any other \
    file, use pkgs.fetchurl";

type EnvironmentVariables = BTreeMap<BString, BString>;

/// The files and environment of one build. They outlive the builder program, so that a debugging shell
/// can be started in the same sandbox after a failure.
pub(crate) struct BuildSandbox {
    /// The host directory that holds the root file system.
    rootfs: PathBuf,
    /// The mounts besides the build's directories and inputs: `/etc/passwd` with the build user and, for a build
    /// that downloads a project's dependencies, the package manager's configuration files.
    extra_mounts: Vec<(PathBuf, Mount)>,
    /// The host directory that is mounted at `/build`.
    pub build_directory: ScratchDirectory,
    /// The host directory that is mounted at `/nix/store`, and in which the outputs are created.
    output_directory: PathBuf,
    /// Each store object that the build can see, with its location on the host.
    inputs: Vec<(StorePath, PathBuf)>,
    environment: EnvironmentVariables,
    /// Only two kinds of build get the host's network. A fixed-output derivation has a hash that pins what it
    /// downloads. The download of a project's dependencies is pinned by the project's lock file.
    pub has_network: bool,
}

impl BuildSandbox {
    /// Prepares a build that runs in the root file system `rootfs` and can see the objects in `closure`.
    pub(crate) fn new(
        job: &BuildJob<'_>,
        rootfs: &StorePath,
        closure: &BTreeSet<StorePath>,
    ) -> Result<Self> {
        let rootfs = materialise(job.store, rootfs)?;
        let build_directory = job.store.scratch()?;
        let is_fixed_output = job
            .derivation
            .outputs
            .values()
            .any(|output| matches!(output, DerivationOutput::Fixed(_)));
        let mut environment = build_environment(job, build_directory.path())?;
        if is_fixed_output {
            for name in attribute_words(job, "impureEnvVars") {
                if let Some(value) = std::env::var_os(OsStr::from_bytes(name)) {
                    environment.insert(name.into(), value.into_vec().into());
                }
            }
        }
        let user = format!("nixbld:x:{BUILD_UID}:{BUILD_GID}:Builder:{BUILD_DIRECTORY}:/bin/sh");
        let mut extra_mounts = Vec::new();
        if let Some(passwd) = mount_passwd(&rootfs, &user)? {
            extra_mounts.push(("/etc/passwd".into(), passwd));
        }
        let access = job.builder.packages.download_access(&job.derivation)?;
        let has_network = is_fixed_output || access.is_some();
        if let Some(access) = access {
            environment.extend(
                access.variables.into_iter().map(|(name, value)| (name.into(), value.into())),
            );
            extra_mounts.extend(access.mounts);
        }
        Ok(Self {
            rootfs,
            extra_mounts,
            build_directory,
            output_directory: job.output_directory.path().into(),
            inputs: closure
                .iter()
                .map(|input| (input.clone(), job.store.real_path(input)))
                .collect(),
            environment,
            has_network,
        })
    }

    /// Runs the derivation's builder program to its end, and fails if the program does.
    pub(crate) fn build(&self, job: &BuildJob<'_>) -> Result<()> {
        let mut sandbox = self.command(OsStr::from_bytes(&job.derivation.builder));
        sandbox.args(job.derivation.args.iter().map(|argument| OsStr::from_bytes(argument)));
        run_logged(job, sandbox).map_err(|error| {
            let has_tried_network =
                NO_NETWORK_MESSAGES.iter().any(|text| error.message.contains(text));
            if self.has_network || !has_tried_network {
                return error;
            }
            let old_hint =
                error.hint.as_ref().map_or(String::new(), |hint| format!("\nhint: {hint}"));
            error.hint(format!("{NO_NETWORK_HINT}{old_hint}"))
        })
    }

    /// Describes a sandbox that runs `program` with this build's files and environment.
    pub(crate) fn command(&self, program: &OsStr) -> Sandbox {
        let mut sandbox = Sandbox::new(SandboxRootfs::ReadOnly(self.rootfs.clone()), program);
        sandbox
            .user(BUILD_UID, BUILD_GID)
            .mount(BUILD_DIRECTORY, Mount::Writable(self.build_directory.path().into()))
            .mount(STORE_DIR, Mount::Writable(self.output_directory.clone()))
            .current_dir(BUILD_DIRECTORY);
        for (inside, mount) in &self.extra_mounts {
            sandbox.mount(inside, mount.clone());
        }
        // An earlier command in this sandbox may have left a symbolic link where a mount point was.
        self.remove_mount_points();
        for (input, host_path) in &self.inputs {
            sandbox.mount(input.to_string(), Mount::ReadOnly(host_path.clone()));
        }
        for (name, value) in &self.environment {
            sandbox.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
        }
        if self.has_network {
            sandbox.host_network();
            for file in ["/etc/resolv.conf", "/etc/hosts"] {
                sandbox.mount(file, Mount::Text(fs::read(file).unwrap_or_default()));
            }
        }
        sandbox
    }

    /// Removes the mount points of the inputs, which an earlier command has left beside the outputs.
    pub(crate) fn remove_mount_points(&self) {
        for (input, _) in &self.inputs {
            let _ = store_core::files::remove(&self.output_directory.join(input.to_basename()));
        }
    }
}

/// Returns the environment variables of a build. Attributes that are passed as files are written to
/// `build_directory`.
fn build_environment(job: &BuildJob<'_>, build_directory: &Path) -> Result<EnvironmentVariables> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from).to_string();
    let defaults = [
        ("PATH", "/path-not-set"),
        ("HOME", "/homeless-shelter"),
        ("NIX_STORE", STORE_DIR),
        ("NIX_BUILD_CORES", &cores),
    ];
    let mut environment = BTreeMap::from(defaults.map(|(name, value)| (name.into(), value.into())));
    if let Some(files) = job.derivation.structured_files(&job.outputs)? {
        for (variable, file_name, contents) in [
            ("NIX_ATTRS_JSON_FILE", ".attrs.json", files.json),
            ("NIX_ATTRS_SH_FILE", ".attrs.sh", files.shell),
        ] {
            environment
                .insert(variable.into(), write_build_file(build_directory, file_name, contents)?);
        }
    } else {
        environment.extend(attribute_variables(job, build_directory)?);
    }
    for name in ["NIX_BUILD_TOP", "TMPDIR", "TEMPDIR", "TMP", "TEMP", "PWD"] {
        environment.insert(name.into(), BUILD_DIRECTORY.into());
    }
    Ok(environment)
}

/// Returns one variable for each attribute of a derivation that does not use `__structuredAttrs`. An
/// attribute that `passAsFile` lists is written to a file, whose path is in the variable `NAMEPath`.
fn attribute_variables(job: &BuildJob<'_>, build_directory: &Path) -> Result<EnvironmentVariables> {
    let passed_as_file = attribute_words(job, "passAsFile");
    let mut environment = BTreeMap::new();
    for (name, value) in &job.derivation.env {
        if passed_as_file.contains(&name.as_slice()) {
            let hash = hash_bytes(HashAlgorithm::Sha256, name);
            let file_name = format!(".attr-{}", nixbase32::encode(hash.digest_as_bytes()));
            let variable = [name.as_slice(), b"Path"].concat();
            environment
                .insert(variable.into(), write_build_file(build_directory, &file_name, value)?);
        } else {
            environment.insert(name.clone(), value.clone());
        }
    }
    Ok(environment)
}

/// Writes a file to the build directory, and returns the file's path inside the sandbox.
fn write_build_file(
    build_directory: &Path,
    name: &str,
    contents: impl AsRef<[u8]>,
) -> Result<BString> {
    let path = build_directory.join(name);
    fs::write(&path, contents).path_context("write", &path)?;
    Ok(format!("{BUILD_DIRECTORY}/{name}").into())
}

/// Splits an attribute at white space. A missing attribute has no words.
fn attribute_words<'a>(job: &'a BuildJob<'_>, attribute: &str) -> Vec<&'a [u8]> {
    let value = job.derivation.variable(attribute).unwrap_or_default();
    value.fields_with(|c| c.is_ascii_whitespace()).collect()
}
