//! The user's own `.deb` files.
//!
//! `pkgs.localDeb` is an object like that of `pkgs.NAME`, which holds the packages instead of naming
//! them. Whatever refers to it gets them installed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use store_core::{Context, Digest, Error, Kind, Result, Store, StorePath, Tree, files};

use super::control::{Control, Controls};
use super::lock::Names;
use super::{Wanted, archive, substitutes, wanted};
use crate::{Builtin, Job, Verdict};

pub(crate) const BUILTIN: &str = "debian-local";
/// It holds NAME.deb for each package.
pub(super) const FOLDER: &str = "nix-support/debs";

/// Checks the packages in `debs`, which are files or folders of them, and makes their object.
pub(crate) struct Adopt;

impl Builtin for Adopt {
    fn may_refer_to(&self, job: &Job<'_>) -> Result<BTreeSet<StorePath>> {
        wanted::Describe.may_refer_to(job)
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        wanted::describe(&Names::new(), job)?;
        copy_in(job, &job.output("out")?.join(FOLDER)).map(|()| Verdict::Passed)
    }
}

/// Checks the packages in the job's `debs`, and copies each to NAME.deb in a new folder.
pub(super) fn copy_in(job: &Job<'_>, folder: &Path) -> Result<()> {
    files::create_folder(folder)?;
    for source in job.text("debs")?.split_whitespace() {
        let object = source.split('/').take(4).collect::<Vec<_>>().join("/");
        let inside = Path::new(source[object.len()..].trim_start_matches('/'));
        for (shown, deb) in find(job.store, &job.declared(&object)?, inside)? {
            let checked = archive::check(&deb).and_then(|()| read(&deb));
            let (name, _) = checked.map_err(|error| error.during(&shown))?;
            let copy = folder.join(format!("{name}.deb"));
            if copy.exists() {
                return Err(twice(&name));
            }
            fs::copy(&deb, &copy).path_context("copy", &deb)?;
            files::set_mode(&copy, 0o644)?;
        }
    }
    Ok(())
}

/// The file at `inside` in an object, or the `.deb` files under that folder, each with its name for
/// messages. No link is followed: it would lead to the host's files.
fn find(store: &Store, object: &StorePath, inside: &Path) -> Result<Vec<(String, PathBuf)>> {
    let tree = store.tree(object)?;
    let shown =
        |position| tree.path_under(Path::new(object.name()), position).display().to_string();
    let is_deb = |position: &u32| {
        let (entry, path) = (tree.entry(*position), tree.path(*position));
        let is_named = path == inside || entry.name.ends_with(b".deb") && path.starts_with(inside);
        is_named && matches!(entry.kind, Kind::File { .. })
    };
    let real = |position| (shown(position), tree.path_under(&store.real_path(object), position));
    let found: Vec<_> = (Tree::TOP..tree.count()).filter(is_deb).map(real).collect();
    if found.is_empty() {
        let place: PathBuf = Path::new(object.name()).iter().chain(inside).collect();
        return Err(Error::input(format!("there is no .deb file at {}", place.display()))
            .hint("localDeb follows no link: name the file itself"));
    }
    Ok(found)
}

/// The packages that an object holds in a folder, by their files' names.
pub(super) fn files(
    store: &Store,
    object: &StorePath,
    folder: &str,
) -> Result<Vec<(String, Digest)>> {
    if store.real_path(object).join(folder).symlink_metadata().is_err() {
        return Ok(Vec::new());
    }
    let tree = store.tree(object)?;
    let children = tree.find(Path::new(folder)).into_iter().flat_map(|top| tree.children(top));
    let files =
        children.map(|position| tree.entry(position)).filter_map(|entry| match entry.kind {
            Kind::File { digest, .. } => {
                Some((str::from_utf8(&entry.name).ok()?.to_owned(), digest))
            }
            _ => None,
        });
    Ok(files.collect())
}

/// The name and the real path of each package that a job has in `debs`, and in any `local` and `chosen`.
pub(super) fn all_files(job: &Job<'_>) -> Result<Vec<(String, PathBuf)>> {
    let named = |deb: &StorePath| (deb.name().to_owned(), job.store.real_path(deb));
    let mut all: Vec<_> = job.inputs("debs")?.iter().map(named).collect();
    if job.derivation.variable("local").is_some() {
        all.extend(distinct_files(job.store, &job.inputs("local")?)?);
    }
    if job.derivation.variable("chosen").is_some() {
        for (object, file) in job.text("chosen")?.split(' ').filter_map(|it| it.split_once(':')) {
            all.push(substitute(job.store, file, &job.declared(object)?)?);
        }
    }
    Ok(all)
}

fn substitute(store: &Store, file: &str, object: &StorePath) -> Result<(String, PathBuf)> {
    if !files(store, object, substitutes::FOLDER)?.iter().any(|(name, _)| name == file) {
        return Err(Error::input(format!("{object} has no package {file}")));
    }
    Ok((file.to_owned(), store.real_path(object).join(substitutes::FOLDER).join(file)))
}

/// The real path of each package that these objects hold, by its file's name.
fn distinct_files<'a>(
    store: &Store,
    objects: impl IntoIterator<Item = &'a StorePath>,
) -> Result<BTreeMap<String, PathBuf>> {
    let (mut digests, mut paths) = (BTreeMap::new(), BTreeMap::new());
    for object in objects {
        for (name, digest) in files(store, object, FOLDER)? {
            if digests.insert(name.clone(), digest).is_some_and(|other| other != digest) {
                return Err(twice(name.trim_end_matches(".deb")));
            }
            paths.insert(name.clone(), store.real_path(object).join(FOLDER).join(name));
        }
    }
    Ok(paths)
}

/// Of all in `wanted` that is not from a repository.
pub(super) fn controls(store: &Store, wanted: &Wanted) -> Result<Controls> {
    let mut files = distinct_files(store, &wanted.local)?;
    for (file, object) in &wanted.chosen {
        files.extend([substitute(store, file, object)?]);
    }
    files.iter().map(|(name, deb)| read(deb).map_err(|error| error.during(name))).collect()
}

fn read(deb: &Path) -> Result<(String, Control)> {
    let (name, control) = Control::parse(&archive::control(deb)?)
        .map_err(|problem| Error::input(format!("its control file has {problem}")))?;
    match control.architecture() {
        "all" | "amd64" => Ok((name, control)),
        other => Err(Error::input(format!("it is for {other}; only amd64 can be installed"))),
    }
}

fn twice(name: &str) -> Error {
    Error::input(format!("two local packages are called '{name}', and a root can have only one"))
}
