//! Takes the tracked files of a work tree as they are on disk, committed or not.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result, Source};

use super::commit::SUBMODULE;
use super::program::{self, Git};
use super::{Checkout, Repository};
use crate::fetch::{Fetcher, OBJECT};

impl Fetcher {
    pub(super) fn work_tree(&self, top: &Path, repository: Repository<'_>) -> Result<Checkout> {
        let top = top.canonicalize().path_context("read", top)?;
        let (tracked, dirty) = tracked(&top, repository)?;
        if dirty {
            let top = top.display();
            self.progress.note(&format!("warning: {top} has changes that are not committed"));
        }
        let source = Source::read(&top, Some(&mut |path, _| Ok(tracked.contains(path))))?;
        let nar_hash = source.nar_hash.clone();
        let path = match source.store_path(repository.name)? {
            path if self.has(&path)? => path,
            path if self.settings.read_only => {
                let (scratch, tree) = (self.store.scratch()?, &source.tree);
                tree.create(&scratch.join(OBJECT), |position, copy, _, _| {
                    fs::copy(tree.path_under(&top, position), copy)
                        .path_context("create", copy)
                        .map(drop)
                })?;
                self.hold(path, scratch)
            }
            _ if self.settings.dry_run => self.store.defer_source(repository.name, source)?,
            _ => self.store.add_source(repository.name, source)?,
        };
        let git = Git::in_work_tree(&top);
        let rev = git.resolve("HEAD")?;
        let last_modified = rev.as_ref().map_or(Ok(0), |rev| git.time(rev))?;
        let rev_count = rev.as_ref().filter(|_| !dirty).map_or(Ok(0), |rev| git.count(rev))?;
        Ok(Checkout { path, nar_hash, rev, dirty, rev_count, last_modified })
    }
}

/// The files and folders to take, and whether any differs from `HEAD`.
fn tracked(top: &Path, repository: Repository<'_>) -> Result<(HashSet<PathBuf>, bool)> {
    let git = Git::in_work_tree(top);
    let status = ["status", "--porcelain", "--untracked-files=no", "--ignore-submodules=all"];
    let mut dirty = !git.bytes(&status)?.is_empty();
    let listing = git.bytes(&["ls-files", "--stage", "-z"])?;
    // Whether each is a folder.
    let mut paths = HashMap::new();
    for (words, path) in program::listed(&listing) {
        if words[0] != SUBMODULE && top.join(path).symlink_metadata().is_ok() {
            paths.extend(path.ancestors().map(|above| (above, above != path)));
        }
    }
    paths.remove(Path::new(""));
    let mut taken: HashSet<_> = paths.keys().map(PathBuf::from).collect();
    if repository.export_ignore {
        let ignored = git.export_ignored(paths.into_iter(), None)?;
        taken.retain(|path| !ignored.contains(path));
    }
    if repository.submodules && top.join(".gitmodules").exists() {
        let listed = git.submodules(["--file", ".gitmodules"])?;
        for (words, path) in program::listed(&listing) {
            if words[0] != SUBMODULE || !listed.contains_key(path) {
                continue;
            }
            if !top.join(path).join(".git").exists() {
                return Err(Error::input(format!("submodule '{}' is empty", path.display()))
                    .hint("run `git submodule update --init --recursive`, or pass a 'rev'"));
            }
            let (inner, inner_dirty) = tracked(&top.join(path), repository)?;
            taken.extend(path.ancestors().map(PathBuf::from));
            taken.extend(inner.iter().map(|inner| path.join(inner)));
            dirty |= inner_dirty;
        }
    }
    Ok((taken, dirty))
}
