//! Which Debian packages a closure asks for.
//!
//! A program that is linked against `/usr/lib/libz.so` holds no hash for the reference scanner. So
//! `pkgs.NAME` is a small store object that names the package, and whatever refers to that object,
//! however indirectly, gets the package installed wherever it runs.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::rc::Rc;

use store_core::{Context, Error, Kind, Result, Store, StorePath, files};

use super::local;
use super::lock::Names;
use super::package::is_name;
use crate::{Builtin, Job, Verdict};

pub(crate) const BUILTIN: &str = "debian-package";
const LIST: &str = "nix-support/debian-packages";
/// More than the names of all Debian's packages take.
const LIST_LIMIT: u64 = 4 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Wanted {
    /// Debian's packages. Those that one object names together are a group.
    groups: BTreeSet<Names>,
    /// The objects that hold packages of the user's own.
    pub(super) local: BTreeSet<StorePath>,
}

impl Wanted {
    pub(crate) fn group(names: Names) -> Self {
        Self { groups: BTreeSet::from([names]), local: BTreeSet::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.local.is_empty()
    }

    pub(crate) fn names(&self) -> Names {
        self.groups.iter().flatten().cloned().collect()
    }

    /// The group that is most worth a layer of its own, which other roots can share.
    pub(crate) fn shared(&self) -> Option<&Names> {
        let largest = self.groups.iter().filter(|group| group.len() > 1).max_by_key(|g| g.len());
        largest.filter(|_| self.groups.len() + self.local.len() > 1)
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
            let mut references = store.info(&path)?.references;
            references.remove(&path);
            let before = pending.len();
            pending.extend(references.iter().filter(|r| !self.0.contains_key(r)).cloned());
            if pending.len() == before {
                let mut wanted = self.union(&references);
                match named_by(store, &path)? {
                    Some(_) if !local::files(store, &path)?.is_empty() => {
                        wanted.local.insert(path.clone());
                    }
                    names => wanted.groups.extend(names),
                }
                self.0.insert(path, Rc::new(wanted));
            }
        }
        Ok(self.union(paths))
    }

    fn union(&self, paths: &BTreeSet<StorePath>) -> Wanted {
        let all = paths.iter().map(|path| &self.0[path]);
        Wanted {
            groups: all.clone().flat_map(|wanted| &wanted.groups).cloned().collect(),
            local: all.flat_map(|wanted| &wanted.local).cloned().collect(),
        }
    }
}

fn named_by(store: &Store, path: &StorePath) -> Result<Option<Names>> {
    let file = store.real_path(path).join(LIST);
    if file.symlink_metadata().is_err() {
        return Ok(None);
    }
    // A build can leave links here, and those would lead to the host's files.
    let tree = store.tree(path)?;
    let kind = tree.find(Path::new(LIST)).map(|position| &tree.entry(position).kind);
    if !matches!(kind, Some(Kind::File { size: ..LIST_LIMIT, .. })) {
        return Ok(None);
    }
    let list = String::from_utf8_lossy(&fs::read(&file).at("read", &file)?).into_owned();
    parse_names(&list).map(Some).map_err(|error| error.during(format!("{path}/{LIST}")))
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
    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        describe(&parse_names(job.text("packages")?)?, &job.output("out")?)
            .map(|()| Verdict::Passed)
    }
}

pub(super) fn describe(names: &Names, out: &Path) -> Result<()> {
    files::create_folder(&out.join("nix-support"))?;
    let list: String = names.iter().map(|name| format!("{name}\n")).collect();
    fs::write(out.join(LIST), list).at("write", out)?;
    for folder in ["bin", "sbin", "lib", "share"] {
        symlink(format!("/usr/{folder}"), out.join(folder)).at("write", out)?;
    }
    Ok(())
}
