//! Implements `fetchGit` of a local work tree: copies the tracked files as they are on disk, including
//! uncommitted changes.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use store_core::{Context, DeferredObjects, Error, HashedFiles, Result, StorePath};

use super::command::{self, Git, ListedEntry, SUBMODULE_MODE};
use super::{GitCheckout, GitFetchOptions};
use crate::fetch::{Fetcher, OBJECT_NAME};

/// The part of a work tree that goes into the store.
struct TrackedFiles {
    /// The files and their parent directories, relative to the work tree.
    paths: HashSet<PathBuf>,
    /// Whether any tracked file differs from `HEAD`.
    is_dirty: bool,
}

impl Fetcher {
    pub(super) fn fetch_work_tree(
        &self,
        directory: &Path,
        request: GitFetchOptions<'_>,
    ) -> Result<GitCheckout> {
        let directory = directory.canonicalize().path_context("read", directory)?;
        let TrackedFiles { paths, is_dirty } = tracked_files(&directory, request)?;
        if is_dirty {
            self.progress.note(&format!(
                "warning: {} has changes that are not committed",
                directory.display()
            ));
        }
        let source = HashedFiles::read(&directory, Some(&mut |path, _| Ok(paths.contains(path))))?;
        let nar_hash = source.nar_hash.clone();
        let path = self.copy_work_tree(&directory, request.name, source)?;

        let git = Git::in_work_tree(&directory);
        let rev = git.resolve("HEAD")?;
        let last_modified = match &rev {
            Some(rev) => git.commit_time(rev)?,
            None => 0,
        };
        let rev_count = match &rev {
            Some(rev) if !is_dirty => git.count_commits(rev)?,
            _ => 0,
        };
        Ok(GitCheckout { path, nar_hash, rev, dirty: is_dirty, rev_count, last_modified })
    }

    /// Copies `source`, which was read from `directory`, into the store. A read-only fetcher makes
    /// a temporary copy instead, and a dry run puts the copy off until it is needed.
    fn copy_work_tree(
        &self,
        directory: &Path,
        name: &str,
        source: HashedFiles,
    ) -> Result<StorePath> {
        let path = source.store_path(name)?;
        if self.has_object(&path)? {
            Ok(path)
        } else if self.settings.read_only {
            let scratch = self.store.scratch()?;
            source.tree.create(&scratch.join(OBJECT_NAME), |position, copy, _, _| {
                fs::copy(source.tree.path_under(directory, position), copy)
                    .path_context("create", copy)?;
                Ok(())
            })?;
            Ok(self.keep_temporarily(path, scratch))
        } else if self.settings.dry_run {
            DeferredObjects::new(&self.store).add_source(name, source)
        } else {
            self.store.add_source(name, source)
        }
    }
}

/// Lists the tracked files of the work tree at `directory`, with those of its submodules if requested.
fn tracked_files(directory: &Path, request: GitFetchOptions<'_>) -> Result<TrackedFiles> {
    let git = Git::in_work_tree(directory);
    let status = ["status", "--porcelain", "--untracked-files=no", "--ignore-submodules=all"];
    let mut is_dirty = !git.bytes(&status)?.is_empty();
    let listing = git.bytes(&["ls-files", "--stage", "-z"])?;

    let mut is_directory_by_path = HashMap::new();
    for ListedEntry { fields, path } in command::parse_listing(&listing) {
        if fields[0] != SUBMODULE_MODE && directory.join(path).symlink_metadata().is_ok() {
            is_directory_by_path
                .extend(path.ancestors().map(|ancestor| (ancestor, ancestor != path)));
        }
    }
    is_directory_by_path.remove(Path::new(""));
    let mut paths: HashSet<_> = is_directory_by_path.keys().map(PathBuf::from).collect();
    if request.export_ignore {
        let ignored = git.export_ignored(is_directory_by_path.into_iter(), None)?;
        paths.retain(|path| !ignored.contains(path));
    }

    if request.submodules && directory.join(".gitmodules").exists() {
        let submodule_urls = git.submodule_urls(["--file", ".gitmodules"])?;
        for ListedEntry { fields, path } in command::parse_listing(&listing) {
            if fields[0] != SUBMODULE_MODE || !submodule_urls.contains_key(path) {
                continue;
            }
            if !directory.join(path).join(".git").exists() {
                return Err(Error::input(format!("submodule '{}' is empty", path.display()))
                    .hint("run `git submodule update --init --recursive`, or pass a 'rev'"));
            }
            let submodule = tracked_files(&directory.join(path), request)?;
            paths.extend(path.ancestors().map(PathBuf::from));
            paths.extend(submodule.paths.iter().map(|inner_path| path.join(inner_path)));
            is_dirty |= submodule.is_dirty;
        }
    }
    Ok(TrackedFiles { paths, is_dirty })
}
