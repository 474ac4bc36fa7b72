//! Asks Git which files it ignores. Such files are seldom meant to be sources, and may be secret.
//!
//! Each repository answers only for its own files, so submodules and nested repositories are asked
//! separately. If Git cannot answer, no file is assumed to be public.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use store_core::{Error, IgnoredFiles, Result, Store, StorePath, Tree};

use crate::ui;

/// With more paths than this, Git is asked about a whole repository.
const PATHSPEC_LIMIT: usize = 100;

/// Decides which entries to leave out of one copy of a folder.
#[derive(Default)]
pub(crate) struct Filter {
    /// The folders whose entries have been asked about.
    entered: HashSet<PathBuf>,
    ignored: HashSet<PathBuf>,
}

impl Filter {
    /// Whether Git ignores the entry at an absolute path without links. A folder has to be asked
    /// about before its entries. If Git ignores the top folder itself, all of it is kept.
    pub(crate) fn ignores(&mut self, path: &Path) -> Result<bool> {
        let folder = path.parent().unwrap_or(path);
        if !self.entered.contains(folder) {
            let is_top = self.entered.is_empty();
            if (is_top || is_repository(folder))
                && let Some(repository) = repository_of(folder)
            {
                let ignored = ask_git(repository, &[folder]).map_err(|problem| {
                    let folder = folder.display();
                    Error::host(format!("cannot ask Git what to ignore in {folder}: {problem}"))
                        .hint("ignored files may be secret, so nothing is copied until `git status` works there")
                })?;
                self.ignored.extend(ignored);
            }
            self.entered.insert(folder.to_owned());
        }
        Ok(self.ignored.contains(path))
    }
}

/// A file or folder that has been copied into the store.
pub(crate) struct Copied {
    pub object: StorePath,
    /// An absolute path. Only its last part may be a link.
    pub origin: PathBuf,
    pub tree: Tree,
}

/// Records in the store which of these sources hold files that Git ignores, and warns of new ones.
pub(crate) fn record(store: &Store, copies: &[Copied]) -> Result<()> {
    let mut questions: BTreeMap<PathBuf, Vec<&Path>> = BTreeMap::new();
    let mut repositories = Vec::new();
    for copy in copies {
        let is_stored = store.split_path(&copy.origin).is_some();
        let own = if is_stored { Vec::new() } else { copy.repositories() };
        for repository in &own {
            questions.entry(repository.clone()).or_default().push(&copy.origin);
        }
        repositories.push(own);
    }
    let answers: BTreeMap<_, _> = questions
        .iter()
        .map(|(repository, paths)| (repository, ask_git(repository, paths)))
        .collect();

    for (copy, repositories) in copies.iter().zip(&repositories) {
        let found = match store.split_path(&copy.origin) {
            Some((parent, inside)) => copy.inherited(store.ignored_files(&parent)?, inside),
            None => copy.ignored(repositories.iter().map(|repository| &answers[repository])),
        };
        match (found, store.ignored_files(&copy.object)?) {
            (Some(found), known) if known.as_ref() != Some(&found) => {
                store.set_ignored_files(&copy.object, &found)?;
                if known.is_none() && !found.is_whole_source() {
                    warn(&found);
                }
            }
            // The same files in another place, outside Git, are no less private.
            (None, Some(known)) if known.origin == copy.origin => {
                store.clear_ignored_files(&copy.object)?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn warn(found: &IgnoredFiles) {
    ui::say(&format!(
        "warning: {} is copied whole into the store, with files that Git ignores ({}). `store push` \
         will leave it out, and no other checkout will get a hit on what is built from it.\n\
         hint: use `lib.cleanSource` on it, or name only what is needed",
        found.origin.display(),
        found.summary(),
    ));
}

impl Copied {
    /// The repository that it is in, and those inside it.
    fn repositories(&self) -> Vec<PathBuf> {
        let is_folder = |position: &u32| self.tree.entry(*position).kind.is_directory();
        let folders = (1..self.tree.count()).filter(is_folder);
        let folders = folders.map(|position| self.tree.path_under(&self.origin, position));
        let nested = folders.filter(|folder| is_repository(folder));
        let top = if is_folder(&Tree::TOP) { Some(&*self.origin) } else { self.origin.parent() };
        top.and_then(repository_of).map(Path::to_owned).into_iter().chain(nested).collect()
    }

    /// What it holds of the paths that its repositories ignore, and of their `.git` folders.
    fn ignored<'a>(&self, answers: impl Iterator<Item = &'a Answer>) -> Option<IgnoredFiles> {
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
        self.holding(paths.into_iter().map(PathBuf::as_path), &self.origin)
    }

    /// What it holds of the ignored files of another source, given where in that source it is from.
    fn inherited(&self, parent: Option<IgnoredFiles>, inside: &Path) -> Option<IgnoredFiles> {
        let parent = parent?;
        let found = self.holding(parent.paths.iter().map(Path::new), inside)?;
        let origin: PathBuf = Path::new(&parent.origin).iter().chain(inside).collect();
        Some(IgnoredFiles { origin: origin.into(), error: parent.error, ..found })
    }

    /// `top` is where the copy's own top is, in the terms of `ignored`.
    fn holding<'a>(
        &self,
        ignored: impl Iterator<Item = &'a Path>,
        top: &Path,
    ) -> Option<IgnoredFiles> {
        let mut paths = BTreeSet::new();
        for path in ignored {
            let inside =
                if top.starts_with(path) { Ok(Path::new("")) } else { path.strip_prefix(top) };
            if let Ok(inside) = inside
                && self.tree.find(inside).is_some_and(|position| self.has_file(position))
            {
                paths.insert(inside);
            }
        }
        let is_topmost = |path: &&&Path| !path.ancestors().skip(1).any(|it| paths.contains(it));
        let paths = Vec::from_iter(paths.iter().filter(is_topmost).map(|it| it.as_os_str().into()));
        let origin = self.origin.clone().into();
        (!paths.is_empty()).then_some(IgnoredFiles { origin, paths, error: None })
    }

    /// Whether an entry is more than empty folders.
    fn has_file(&self, position: u32) -> bool {
        !self.tree.entry(position).kind.is_directory()
            || self.tree.children(position).any(|child| self.has_file(child))
    }
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

fn repository_of(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|above| is_repository(above))
}

/// The paths that Git ignores, or what went wrong.
type Answer = Result<Vec<PathBuf>, String>;

/// What a repository ignores at, under or above `paths`, and its own `.git`. Only Git knows which
/// files are tracked in spite of a pattern.
fn ask_git(repository: &Path, paths: &[&Path]) -> Answer {
    let mut git = Command::new("git");
    // A nested repository may come from anywhere, and its monitor is a command to run.
    git.args(["-c", "core.fsmonitor=false", "--literal-pathspecs", "ls-files", "-z"]);
    git.args(["--others", "--ignored", "--exclude-standard", "--directory"]);
    let inside = |path: &&Path| {
        path.strip_prefix(repository).ok().filter(|it| *it != Path::new("")).map(Path::to_owned)
    };
    if let Some(pathspecs) = paths.iter().map(inside).collect::<Option<Vec<_>>>()
        && pathspecs.len() <= PATHSPEC_LIMIT
    {
        // Git fails if the pathspecs' common prefix lies inside an ignored folder. With `.git`,
        // which matches nothing, they have no common prefix.
        git.args(["--", ".git"]).args(pathspecs);
    }
    // A Git hook sets the first four for its own repository. The others conflict with literal paths.
    for variable in
        ["DIR", "COMMON_DIR", "WORK_TREE", "INDEX_FILE", "GLOB_PATHSPECS", "ICASE_PATHSPECS"]
    {
        git.env_remove(format!("GIT_{variable}"));
    }
    let output = git.current_dir(repository).output();
    let output = output.map_err(|error| format!("cannot run git: {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return Err(if said.is_empty() {
            format!("git ended with {}", output.status)
        } else {
            said
        });
    }
    let names = output.stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let names = names.map(OsStr::from_bytes).chain([OsStr::new(".git")]);
    Ok(names.map(|name| repository.join(name).components().collect()).collect())
}
