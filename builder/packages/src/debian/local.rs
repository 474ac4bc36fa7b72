//! Handles `.deb` files that do not come from a repository: the user's own *local* packages, and Debian
//! packages that were *rebuilt* from source.
//!
//! Such files are kept in *markers*, the store objects that `pkgs.localDeb` and `pkgs.fromSource`
//! evaluate to. This module copies the files into a marker, and finds them there again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use store_builder::BuildJob;
use store_core::{Context, Digest, EntryKind, Error, Result, Store, StorePath, Tree, files};

use super::control::{ControlFile, LocalPackages};
use super::deb_file;

/// The directory of a marker that has NAME.deb for each local package.
pub(super) const LOCAL_DIRECTORY: &str = "nix-support/debs";
/// The directory of a marker that has NAME.deb for each rebuilt package.
pub(super) const REBUILT_DIRECTORY: &str = "nix-support/substitutes";

/// A `.deb` file in the store.
pub(super) struct DebFile {
    /// The name under which the file is copied, or shown in messages.
    pub name: String,
    /// Where the file can be read on the host.
    pub path: PathBuf,
}

/// Returns all packages that the derivation which `job` builds has as inputs. They are listed in three
/// attributes:
///
/// - `debs` has the store paths of downloaded packages.
/// - `local`, if present, has the store paths of markers with local packages.
/// - `chosen`, if present, has "MARKER:FILE" for each rebuilt package.
pub(super) fn input_debs(job: &BuildJob<'_>) -> Result<Vec<DebFile>> {
    let mut debs = Vec::new();
    for download in job.inputs("debs")? {
        debs.push(DebFile {
            name: download.name().to_owned(),
            path: job.store.real_path(&download),
        });
    }
    if job.derivation.variable("local").is_some() {
        for (name, path) in local_deb_paths(job.store, &job.inputs("local")?)? {
            debs.push(DebFile { name, path });
        }
    }
    if job.derivation.variable("chosen").is_some() {
        for (marker, name) in
            job.attribute("chosen")?.split(' ').filter_map(|entry| entry.split_once(':'))
        {
            let path = rebuilt_deb_path(job.store, &job.declared_input(marker)?, name)?;
            debs.push(DebFile { name: name.to_owned(), path });
        }
    }
    Ok(debs)
}

/// Validates the packages in the attribute `debs` of the derivation that `job` builds, and copies each to
/// NAME.deb in the new `directory`. The attribute lists paths inside the derivation's inputs. Each is a
/// `.deb` file, or a directory to search for such files.
pub(super) fn copy_debs(job: &BuildJob<'_>, directory: &Path) -> Result<()> {
    files::create_directory(directory)?;
    for source in job.attribute("debs")?.split_whitespace() {
        // The first four parts are "", "nix", "store" and the object's name.
        let object = source.split('/').take(4).collect::<Vec<_>>().join("/");
        let subpath = Path::new(source[object.len()..].trim_start_matches('/'));
        for deb in find_debs(job.store, &job.declared_input(&object)?, subpath)? {
            let (package_name, _) = deb_file::validate(&deb.path)
                .and_then(|()| parse_control_file(&deb.path))
                .map_err(|error| error.during(&deb.name))?;
            let copy = directory.join(format!("{package_name}.deb"));
            if copy.exists() {
                return Err(duplicate_error(&package_name));
            }
            fs::copy(&deb.path, &copy).path_context("copy", &deb.path)?;
            files::set_mode(&copy, 0o644)?;
        }
    }
    Ok(())
}

/// Returns the name and the digest of each file in the `directory` of a marker.
pub(super) fn list_debs(
    store: &Store,
    marker: &StorePath,
    directory: &str,
) -> Result<Vec<(String, Digest)>> {
    let mut debs = Vec::new();
    // Most objects lack the directory, and this check saves loading their trees.
    if store.real_path(marker).join(directory).symlink_metadata().is_err() {
        return Ok(debs);
    }
    let tree = store.tree(marker)?;
    let Some(directory) = tree.find(Path::new(directory)) else { return Ok(debs) };
    for position in tree.children(directory) {
        let entry = tree.entry(position);
        if let EntryKind::File { digest, .. } = entry.kind
            && let Ok(name) = str::from_utf8(&entry.name)
        {
            debs.push((name.to_owned(), digest));
        }
    }
    Ok(debs)
}

/// Reads the control files of all packages in `local_markers`, and of the rebuilt packages in
/// `rebuilt_files`, which maps file names to markers. A rebuilt package replaces a local package of the
/// same name.
pub(super) fn read_control_files(
    store: &Store,
    local_markers: &BTreeSet<StorePath>,
    rebuilt_files: &BTreeMap<String, StorePath>,
) -> Result<LocalPackages> {
    let mut paths = local_deb_paths(store, local_markers)?;
    for (name, marker) in rebuilt_files {
        paths.insert(name.clone(), rebuilt_deb_path(store, marker, name)?);
    }
    paths
        .iter()
        .map(|(name, path)| parse_control_file(path).map_err(|error| error.during(name)))
        .collect()
}

/// Returns the file at `subpath` in `object`, or all `.deb` files below the directory at `subpath`.
/// Symbolic links are not followed, because they could lead to the host's files.
fn find_debs(store: &Store, object: &StorePath, subpath: &Path) -> Result<Vec<DebFile>> {
    let tree = store.tree(object)?;
    let mut debs = Vec::new();
    for position in Tree::TOP..tree.count() {
        let entry = tree.entry(position);
        let path = tree.path(position);
        let is_selected =
            path == subpath || (entry.name.ends_with(b".deb") && path.starts_with(subpath));
        if is_selected && matches!(entry.kind, EntryKind::File { .. }) {
            debs.push(DebFile {
                name: tree.path_under(Path::new(object.name()), position).display().to_string(),
                path: tree.path_under(&store.real_path(object), position),
            });
        }
    }
    if debs.is_empty() {
        let location: PathBuf = Path::new(object.name()).iter().chain(subpath).collect();
        return Err(Error::input(format!("there is no .deb file at {}", location.display()))
            .hint("localDeb follows no symbolic link: name the file itself"));
    }
    Ok(debs)
}

/// Returns the host path of each local package in `markers`, by file name. Two markers may have the same
/// package only if the files are identical.
fn local_deb_paths<'a>(
    store: &Store,
    markers: impl IntoIterator<Item = &'a StorePath>,
) -> Result<BTreeMap<String, PathBuf>> {
    let mut digests = BTreeMap::new();
    let mut paths = BTreeMap::new();
    for marker in markers {
        for (name, digest) in list_debs(store, marker, LOCAL_DIRECTORY)? {
            let earlier_digest = digests.insert(name.clone(), digest);
            if earlier_digest.is_some_and(|earlier| earlier != digest) {
                return Err(duplicate_error(name.trim_end_matches(".deb")));
            }
            paths.insert(name.clone(), store.real_path(marker).join(LOCAL_DIRECTORY).join(name));
        }
    }
    Ok(paths)
}

/// Returns the host path of the rebuilt package `file_name` in `marker`.
fn rebuilt_deb_path(store: &Store, marker: &StorePath, file_name: &str) -> Result<PathBuf> {
    if !list_debs(store, marker, REBUILT_DIRECTORY)?.iter().any(|(name, _)| name == file_name) {
        return Err(Error::input(format!("{marker} has no package {file_name}")));
    }
    Ok(store.real_path(marker).join(REBUILT_DIRECTORY).join(file_name))
}

/// Returns the name and the control fields of the package in the file `deb`.
fn parse_control_file(deb: &Path) -> Result<(String, ControlFile)> {
    let (name, control) = ControlFile::parse(&deb_file::read_control_file(deb)?)
        .map_err(|problem| Error::input(format!("its control file has {problem}")))?;
    match control.architecture() {
        "all" | "amd64" => Ok((name, control)),
        other => Err(Error::input(format!("it is for {other}; only amd64 can be installed"))),
    }
}

fn duplicate_error(name: &str) -> Error {
    Error::input(format!(
        "two local packages are called '{name}', and a root file system can have only one"
    ))
}
