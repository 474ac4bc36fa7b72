//! Creates and reads *markers*: the small store objects through which a closure asks for Debian packages.
//!
//! A program that is linked against `/usr/lib/libz.so` contains no store hash for the reference scanner to
//! find. So `pkgs.NAME` is a marker that names the package. Anything that refers to a marker, however
//! indirectly, gets the marker's packages installed wherever it runs. Three builtins, which are builders
//! that run inside `store`, create markers:
//!
//! | Builtin | Nix function | The marker holds |
//! |---|---|---|
//! | `debian-package` | `pkgs.NAME` | Names of packages, and any third-party repositories |
//! | `debian-local` | `pkgs.localDeb` | The user's own `.deb` files, which are always installed |
//! | `debian-rebuilt` | `pkgs.fromSource` | Names, and rebuilt `.deb` files that replace Debian's if those would be installed |

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use store_builder::{BuildJob, Builtin, Verdict};
use store_core::{Context, EntryKind, Error, Result, Store, StorePath, files};

use super::local::{self, LOCAL_DIRECTORY, REBUILT_DIRECTORY};
use super::package::{PackageNames, is_package_name};

/// The file with one package name on each line. Every marker has it, even if it is empty.
const NAMES_FILE: &str = "nix-support/debian-packages";
/// The file with the JSON list of third-party repositories.
const REPOSITORIES_FILE: &str = "nix-support/debian-repositories";
/// If a marker has this file, its rebuilt packages are used only where no other marker rebuilds them.
const FALLBACK_FILE: &str = "nix-support/fallback";
/// A larger file in a marker is ignored. The names of all Debian's packages together take less.
const MAX_FILE_SIZE: u64 = 4 << 20;

/// Creates a marker that names the packages in the attribute `packages`.
pub(super) struct NamedPackagesMarker;

impl Builtin for NamedPackagesMarker {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        write_marker(job, &parse_names(job.attribute("packages")?)?)?;
        Ok(Verdict::Passed)
    }

    fn may_refer_to(&self, job: &BuildJob<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(repository_inputs(job))
    }
}

/// Creates a marker that holds the `.deb` files in the attribute `debs`.
pub(super) struct LocalPackagesMarker;

impl Builtin for LocalPackagesMarker {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        write_marker(job, &PackageNames::new())?;
        local::copy_debs(job, &job.output("out")?.join(LOCAL_DIRECTORY))?;
        Ok(Verdict::Passed)
    }

    fn may_refer_to(&self, job: &BuildJob<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(repository_inputs(job))
    }
}

/// Creates a marker that names the packages in the attribute `packages`, and holds the rebuilt `.deb`
/// files in `debs`. It also refers to the objects in `runtimeInputs`.
pub(super) struct RebuiltPackagesMarker;

impl Builtin for RebuiltPackagesMarker {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        write_marker(job, &parse_names(job.attribute("packages")?)?)?;
        let out = job.output("out")?;
        local::copy_debs(job, &out.join(REBUILT_DIRECTORY))?;
        if job.derivation.variable("isFallback") == Some(b"1") {
            fs::write(out.join(FALLBACK_FILE), "").path_context("write", &out)?;
        }
        let inputs: String =
            runtime_inputs(job)?.iter().map(|input| format!("{input}\n")).collect();
        fs::write(out.join("nix-support/runtime-inputs"), inputs).path_context("write", &out)?;
        Ok(Verdict::Passed)
    }

    fn may_refer_to(&self, job: &BuildJob<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(runtime_inputs(job)?.into_iter().collect())
    }
}

/// Returns the package names in `object`, or `None` if that object is not a marker.
pub(super) fn read_names(store: &Store, object: &StorePath) -> Result<Option<PackageNames>> {
    let Some(list) = read_file(store, object, NAMES_FILE)? else { return Ok(None) };
    let names =
        parse_names(&list).map_err(|error| error.during(format!("{object}/{NAMES_FILE}")))?;
    Ok(Some(names))
}

/// Returns the JSON list of third-party repositories in `object`, if it has one.
pub(super) fn read_repositories(store: &Store, object: &StorePath) -> Result<Option<String>> {
    read_file(store, object, REPOSITORIES_FILE)
}

/// Whether the rebuilt packages in `marker` give way to those of any other marker.
pub(super) fn is_fallback(store: &Store, marker: &StorePath) -> bool {
    store.real_path(marker).join(FALLBACK_FILE).exists()
}

/// Parses and validates a list of package names that are separated by white space.
pub(super) fn parse_names(list: &str) -> Result<PackageNames> {
    if let Some(name) = list.split_whitespace().find(|name| !is_package_name(name)) {
        return Err(Error::input(format!("'{name}' is not the name of a Debian package")));
    }
    Ok(list.split_whitespace().map(str::to_owned).collect())
}

/// Creates the derivation's output with the parts that all markers have.
fn write_marker(job: &BuildJob<'_>, names: &PackageNames) -> Result<()> {
    let out = &job.output("out")?;
    files::create_directory(&out.join("nix-support"))?;
    let list: String = names.iter().map(|name| format!("{name}\n")).collect();
    fs::write(out.join(NAMES_FILE), list).path_context("write", out)?;
    if let Some(repositories) = job.derivation.variable("repositories") {
        fs::write(out.join(REPOSITORIES_FILE), repositories).path_context("write", out)?;
    }
    // These links make paths such as `${pkgs.curl}/bin/curl` work.
    for directory in ["bin", "sbin", "lib", "share"] {
        symlink(format!("/usr/{directory}"), out.join(directory)).path_context("write", out)?;
    }
    Ok(())
}

/// Returns the inputs that hold the signing keys and local directories of third-party repositories. The Nix
/// code in `lib/` gives them names that start with "apt-".
fn repository_inputs(job: &BuildJob<'_>) -> BTreeSet<StorePath> {
    job.derivation
        .input_sources
        .iter()
        .filter(|input| input.name().starts_with("apt-"))
        .cloned()
        .collect()
}

fn runtime_inputs(job: &BuildJob<'_>) -> Result<Vec<StorePath>> {
    if job.derivation.variable("runtimeInputs").is_none() {
        return Ok(Vec::new());
    }
    job.inputs("runtimeInputs")
}

/// Reads the file `name` in a store object. Returns `None` unless it is a regular file of a sensible size.
fn read_file(store: &Store, object: &StorePath, name: &str) -> Result<Option<String>> {
    let file = store.real_path(object).join(name);
    if file.symlink_metadata().is_err() {
        return Ok(None);
    }
    // Any build can put symbolic links on this path, which would lead to the host's files. A lookup in
    // the object's tree follows no links.
    let tree = store.tree(object)?;
    let kind = tree.find(Path::new(name)).map(|position| &tree.entry(position).kind);
    if !matches!(kind, Some(EntryKind::File { size: ..MAX_FILE_SIZE, .. })) {
        return Ok(None);
    }
    let bytes = fs::read(&file).path_context("read", &file)?;
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}
