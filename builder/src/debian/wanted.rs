//! Which Debian packages a closure asks for.
//!
//! A program that is linked against `/usr/lib/libz.so` holds no hash for the reference scanner. So
//! `pkgs.NAME` is a small store object that names the package, and whatever refers to that object,
//! however indirectly, gets the package installed wherever it runs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::rc::Rc;

use store_core::{Context, Error, Kind, ObjectInfo, Result, Store, StorePath, files};

use super::lock::Names;
use super::package::is_name;
use super::repository::{self, Repositories};
use super::{local, substitutes};
use crate::{Builtin, Job, Verdict};

pub(crate) const BUILTIN: &str = "debian-package";
const LIST: &str = "nix-support/debian-packages";
const REPOSITORIES: &str = "nix-support/debian-repositories";
/// More than the names of all Debian's packages take.
const LIST_LIMIT: u64 = 4 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Wanted {
    /// Debian's packages. Those that one object names together are a group.
    groups: BTreeSet<Names>,
    /// The objects that hold packages of the user's own.
    pub(super) local: BTreeSet<StorePath>,
    /// The objects that hold packages which may take the place of Debian's.
    pub(super) substitutes: BTreeSet<StorePath>,
    /// The files of those that do, each with its object.
    pub(super) chosen: BTreeMap<String, StorePath>,
    pub(super) repositories: Repositories,
    /// Answers for debconf.
    pub(super) selections: String,
}

impl Wanted {
    pub(crate) fn group(names: Names) -> Self {
        Self { groups: BTreeSet::from([names]), ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.groups.is_empty() && !self.has_own() && self.selections.is_empty()
    }

    /// Whether any package is not from a repository.
    pub(super) fn has_own(&self) -> bool {
        !self.local.is_empty() || !self.chosen.is_empty()
    }

    pub(crate) fn is_one_group(&self) -> bool {
        self.groups.first().is_some_and(|group| *self == Self::group(group.clone()))
    }

    pub(crate) fn names(&self) -> Names {
        self.groups.iter().flatten().cloned().collect()
    }

    /// The group that is most worth a layer of its own, which other roots can share.
    pub(crate) fn shared(&self) -> Option<&Names> {
        let largest = self.groups.iter().filter(|group| group.len() > 1).max_by_key(|g| g.len());
        largest.filter(|_| !self.is_one_group())
    }
}

/// Remembers what each object's closure wants, so that a graph is walked once.
#[derive(Default)]
pub(crate) struct WantedIndex(HashMap<StorePath, Rc<Wanted>>);

impl WantedIndex {
    pub(crate) fn of(&mut self, store: &Store, paths: &BTreeSet<StorePath>) -> Result<Wanted> {
        let mut pending: Vec<_> = paths.iter().cloned().collect();
        while let Some(path) = pending.last().cloned() {
            if self.0.contains_key(&path) {
                pending.pop();
                continue;
            }
            let ObjectInfo { mut references, deriver, .. } = store.info(&path)?;
            references.remove(&path);
            let before = pending.len();
            pending.extend(references.iter().filter(|r| !self.0.contains_key(r)).cloned());
            if pending.len() == before {
                let mut wanted = self.union(&references);
                match named_by(store, &path)? {
                    Some(_) if !local::files(store, &path, local::FOLDER)?.is_empty() => {
                        wanted.local.insert(path.clone());
                    }
                    Some(names) if !local::files(store, &path, substitutes::FOLDER)?.is_empty() => {
                        wanted.substitutes.insert(path.clone());
                        wanted.groups.extend(Some(names).filter(|names| !names.is_empty()));
                    }
                    names => wanted.groups.extend(names),
                }
                // A build has no network, and so is not to send the host's apt anywhere.
                let is_ours = |deriver: StorePath| {
                    store
                        .read_derivation(&deriver)
                        .map_or(true, |it| it.builder.starts_with(b"builtin:debian-"))
                };
                let described =
                    text_of(store, &path, REPOSITORIES)?.filter(|_| deriver.is_some_and(is_ours));
                wanted.repositories.extend(
                    described.map(|it| repository::parse(&it)).transpose()?.into_iter().flatten(),
                );
                self.0.insert(path, Rc::new(wanted));
            }
        }
        Ok(self.union(paths))
    }

    fn union(&self, paths: &BTreeSet<StorePath>) -> Wanted {
        let all = paths.iter().map(|path| &self.0[path]);
        Wanted {
            groups: all.clone().flat_map(|wanted| &wanted.groups).cloned().collect(),
            local: all.clone().flat_map(|wanted| &wanted.local).cloned().collect(),
            substitutes: all.clone().flat_map(|wanted| &wanted.substitutes).cloned().collect(),
            repositories: all.flat_map(|wanted| &wanted.repositories).cloned().collect(),
            ..Wanted::default()
        }
    }
}

fn named_by(store: &Store, path: &StorePath) -> Result<Option<Names>> {
    let names = text_of(store, path, LIST)?.map(|list| parse_names(&list));
    names.transpose().map_err(|error| error.during(format!("{path}/{LIST}")))
}

fn text_of(store: &Store, path: &StorePath, name: &str) -> Result<Option<String>> {
    let file = store.real_path(path).join(name);
    if file.symlink_metadata().is_err() {
        return Ok(None);
    }
    // A build can leave links here, and those would lead to the host's files.
    let tree = store.tree(path)?;
    let kind = tree.find(Path::new(name)).map(|position| &tree.entry(position).kind);
    if !matches!(kind, Some(Kind::File { size: ..LIST_LIMIT, .. })) {
        return Ok(None);
    }
    Ok(Some(String::from_utf8_lossy(&fs::read(&file).path_context("read", &file)?).into_owned()))
}

pub(crate) fn parse_names(list: &str) -> Result<Names> {
    match list.split_whitespace().find(|name| !is_name(name)) {
        Some(name) => Err(Error::input(format!("'{name}' is not the name of a Debian package"))),
        None => Ok(list.split_whitespace().map(str::to_owned).collect()),
    }
}

/// Makes the object that names the Debian packages in `packages`.
pub(crate) struct Describe;

impl Builtin for Describe {
    /// The keys and folders of its repositories.
    fn may_refer_to(&self, job: &Job<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(job
            .derivation
            .input_sources
            .iter()
            .filter(|it| it.name().starts_with("apt-"))
            .cloned()
            .collect())
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        describe(&parse_names(job.text("packages")?)?, job).map(|()| Verdict::Passed)
    }
}

pub(super) fn describe(names: &Names, job: &Job<'_>) -> Result<()> {
    let out = &job.output("out")?;
    files::create_folder(&out.join("nix-support"))?;
    let list: String = names.iter().map(|name| format!("{name}\n")).collect();
    fs::write(out.join(LIST), list).path_context("write", out)?;
    if let Some(repositories) = job.derivation.variable("repositories") {
        fs::write(out.join(REPOSITORIES), repositories).path_context("write", out)?;
    }
    for folder in ["bin", "sbin", "lib", "share"] {
        symlink(format!("/usr/{folder}"), out.join(folder)).path_context("write", out)?;
    }
    Ok(())
}
