//! Asks Git which files it ignores. Such files are seldom meant to be sources, and may be secret.
//!
//! [`GitIgnoreFilter`] leaves ignored files out of a copy. [`record_ignored_files`] handles sources that
//! were copied without that filter: it marks them in the store, so that `store push` does not upload them.
//!
//! Each repository answers only for its own files, so submodules and nested repositories are asked
//! separately. If Git fails, the filter fails too, and `record_ignored_files` marks the whole
//! source as ignored.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use store_core::{Error, IgnoredFiles, IgnoredFilesTable, Result, Store, StorePath, Tree};

/// If there are more paths than this to ask about, Git is asked about the whole repository instead,
/// which keeps its command line short.
const MAX_PATHSPECS: usize = 100;

/// The absolute paths that one repository ignores, or else Git's error message.
type GitAnswer = Result<Vec<PathBuf>, String>;

/// Decides which entries to leave out while one directory is copied.
#[derive(Default)]
pub struct GitIgnoreFilter {
    /// The directories in which some entry has been passed to `ignores`.
    visited_directories: HashSet<PathBuf>,
    ignored: HashSet<PathBuf>,
}

impl GitIgnoreFilter {
    /// Returns whether Git ignores `path`, which must be absolute and lead through no symbolic link.
    ///
    /// Call this for a directory before calling it for the directory's entries. If Git ignores the
    /// copied directory itself, none of its entries counts as ignored.
    pub fn ignores(&mut self, path: &Path) -> Result<bool> {
        let directory = path.parent().unwrap_or(path);
        if !self.visited_directories.contains(directory) {
            let is_top = self.visited_directories.is_empty();
            if (is_top || is_repository(directory))
                && let Some(repository) = enclosing_repository(directory)
            {
                let ignored = list_ignored(repository, &[directory]).map_err(|problem| {
                    let directory = directory.display();
                    Error::host(format!("cannot ask Git what to ignore in {directory}: {problem}"))
                        .hint("ignored files may be secret, so nothing is copied until `git status` works there")
                })?;
                self.ignored.extend(ignored);
            }
            self.visited_directories.insert(directory.to_owned());
        }
        Ok(self.ignored.contains(path))
    }
}

/// A file or directory that has been copied into the store.
pub struct CopiedSource {
    pub object: StorePath,
    /// The absolute path that was copied. Only its last component may be a symbolic link.
    pub origin: PathBuf,
    /// The list of the entries that were copied.
    pub tree: Tree,
}

/// Records in the store which of `sources` contain files that Git ignores. Calls `warn` with a message
/// for each source that is recorded for the first time, unless the whole source is ignored.
pub fn record_ignored_files(
    store: &Store,
    sources: &[CopiedSource],
    warn: &dyn Fn(&str),
) -> Result<()> {
    // Git runs once in each repository, for all the sources that the repository overlaps.
    let mut origins_by_repository: BTreeMap<PathBuf, Vec<&Path>> = BTreeMap::new();
    let mut repositories_by_source = Vec::new();
    for source in sources {
        let is_from_store = store.split_path(&source.origin).is_some();
        let repositories = if is_from_store { Vec::new() } else { source.repositories() };
        for repository in &repositories {
            origins_by_repository.entry(repository.clone()).or_default().push(&source.origin);
        }
        repositories_by_source.push(repositories);
    }
    let answers: BTreeMap<_, _> = origins_by_repository
        .iter()
        .map(|(repository, origins)| (repository, list_ignored(repository, origins)))
        .collect();

    let table = IgnoredFilesTable::new(store);
    for (source, repositories) in sources.iter().zip(&repositories_by_source) {
        let found = match store.split_path(&source.origin) {
            Some((parent, relative)) => source.inherit_ignored_files(table.get(&parent)?, relative),
            None => {
                source.ignored_files(repositories.iter().map(|repository| &answers[repository]))
            }
        };
        let recorded = table.get(&source.object)?;
        if let Some(found) = found {
            if recorded.as_ref() != Some(&found) {
                table.set(&source.object, &found)?;
            }
            if recorded.is_none() && !found.is_whole_source() {
                warn(&warning(&found));
            }
        } else if recorded.is_some_and(|recorded| recorded.origin == source.origin) {
            // A source's mark is cleared only by copying it again from the same path. Copying the
            // same files from somewhere outside Git does not make them public.
            table.clear(&source.object)?;
        }
    }
    Ok(())
}

fn warning(ignored: &IgnoredFiles) -> String {
    format!(
        "warning: {} is copied whole into the store, with files that Git ignores ({}). `store push` \
         will not upload it, and other checkouts cannot reuse what is built from it.\n\
         hint: filter it with `lib.cleanSource`, or refer only to the files that are needed",
        ignored.origin.display(),
        ignored.summary(),
    )
}

impl CopiedSource {
    /// Returns the repository that contains this source, and the repositories inside the source.
    fn repositories(&self) -> Vec<PathBuf> {
        let is_directory = |index: u32| self.tree.entry(index).kind.is_directory();
        let top = if is_directory(Tree::TOP) { Some(&*self.origin) } else { self.origin.parent() };
        let enclosing = top.and_then(enclosing_repository).map(Path::to_owned);
        let nested = (1..self.tree.count())
            .filter(|index| is_directory(*index))
            .map(|index| self.tree.path_under(&self.origin, index))
            .filter(|directory| is_repository(directory));
        enclosing.into_iter().chain(nested).collect()
    }

    /// Returns the ignored files in this source, given the answers of its repositories.
    fn ignored_files<'a>(
        &self,
        answers: impl Iterator<Item = &'a GitAnswer>,
    ) -> Option<IgnoredFiles> {
        let mut paths = Vec::new();
        for answer in answers {
            match answer {
                Ok(ignored) => paths.extend(ignored),
                Err(problem) => {
                    let problem = format!("Git failed: {}", problem.lines().next().unwrap_or(""));
                    return Some(IgnoredFiles::unknown(self.origin.clone().into(), problem));
                }
            }
        }
        self.intersect(paths.into_iter().map(PathBuf::as_path), &self.origin)
    }

    /// Returns the ignored files in a source that was copied out of another store object. `parent`
    /// is the list of that object's ignored files, and `relative` is the source's path inside the
    /// object.
    fn inherit_ignored_files(
        &self,
        parent: Option<IgnoredFiles>,
        relative: &Path,
    ) -> Option<IgnoredFiles> {
        let parent = parent?;
        let found = self.intersect(parent.paths.iter().map(Path::new), relative)?;
        let origin: PathBuf = Path::new(&parent.origin).iter().chain(relative).collect();
        Some(IgnoredFiles { origin: origin.into(), error: parent.error, ..found })
    }

    /// Returns those of the `ignored` paths that this source contains, or `None` if there are none.
    /// `top` is the path of the source itself, relative to the same base as `ignored`.
    fn intersect<'a>(
        &self,
        ignored: impl Iterator<Item = &'a Path>,
        top: &Path,
    ) -> Option<IgnoredFiles> {
        let mut contained = BTreeSet::new();
        for path in ignored {
            // The empty path stands for the whole source.
            let relative =
                if top.starts_with(path) { Ok(Path::new("")) } else { path.strip_prefix(top) };
            if let Ok(relative) = relative
                && self.tree.find(relative).is_some_and(|index| self.contains_file(index))
            {
                contained.insert(relative);
            }
        }
        if contained.is_empty() {
            return None;
        }
        let topmost = contained
            .iter()
            .filter(|path| !path.ancestors().skip(1).any(|ancestor| contained.contains(ancestor)));
        let paths = topmost.map(|path| path.as_os_str().into()).collect();
        Some(IgnoredFiles { origin: self.origin.clone().into(), paths, error: None })
    }

    /// Returns whether the tree's entry at `index` consists of anything other than empty directories.
    fn contains_file(&self, index: u32) -> bool {
        !self.tree.entry(index).kind.is_directory()
            || self.tree.children(index).any(|child| self.contains_file(child))
    }
}

/// Returns whether Git ignores the whole file or directory at `path`. If Git fails, it may.
pub fn may_be_ignored(path: &Path) -> bool {
    let Some(repository) = path.parent().and_then(enclosing_repository) else { return false };
    let contains_path = |ignored: &PathBuf| path.starts_with(ignored);
    list_ignored(repository, &[path]).map_or(true, |ignored| ignored.iter().any(contains_path))
}

fn is_repository(directory: &Path) -> bool {
    directory.join(".git").exists()
}

/// Returns the top directory of the nearest Git repository at or above `path`.
pub fn enclosing_repository(path: &Path) -> Option<&Path> {
    path.ancestors().find(|ancestor| is_repository(ancestor))
}

/// Lists what a repository ignores at, under or above `paths`, followed by its `.git` directory.
///
/// This runs Git instead of parsing `.gitignore`, because only Git knows which files are tracked even
/// though they match a pattern.
fn list_ignored(repository: &Path, paths: &[&Path]) -> GitAnswer {
    let mut git = Command::new("git");
    // In a statically linked program, `Command::current_dir` would force a slow `fork`.
    git.arg("-C").arg(repository);
    // A nested repository may be untrusted, and its setting `core.fsmonitor` names a command to run.
    git.args(["-c", "core.fsmonitor=false", "--literal-pathspecs", "ls-files", "-z"]);
    git.args(["--others", "--ignored", "--exclude-standard", "--directory"]);
    // If some path covers the whole repository, there are no pathspecs.
    let pathspecs: Option<Vec<_>> = paths
        .iter()
        .map(|path| path.strip_prefix(repository).ok().filter(|path| *path != Path::new("")))
        .collect();
    if let Some(pathspecs) = pathspecs
        && pathspecs.len() <= MAX_PATHSPECS
    {
        // Git fails if the pathspecs' common prefix lies inside an ignored directory. Adding `.git`,
        // which matches nothing, ensures that they have no common prefix.
        git.args(["--", ".git"]).args(pathspecs);
    }
    // Inside a Git hook, the first four variables point to the hook's repository. The other two conflict
    // with `--literal-pathspecs`.
    for variable in
        ["DIR", "COMMON_DIR", "WORK_TREE", "INDEX_FILE", "GLOB_PATHSPECS", "ICASE_PATHSPECS"]
    {
        git.env_remove(format!("GIT_{variable}"));
    }
    let output = git.output().map_err(|error| format!("cannot run git: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        if stderr.is_empty() {
            return Err(format!("git ended with {}", output.status));
        }
        return Err(stderr);
    }
    let names = output.stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let names = names.map(OsStr::from_bytes).chain([OsStr::new(".git")]);
    // Collecting the components removes the slash that Git appends to a directory.
    Ok(names.map(|name| repository.join(name).components().collect()).collect())
}
