//! Writes out the files of a commit as they are stored: no filter runs, and no line end changes.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result};

use super::program::{self, Git};
use super::{Origin, Repository};
use crate::fetch::Fetcher;
use crate::fetch::layout::{Layout, damaged};

const FOLDER: &str = "040000";
const EXECUTABLE: &str = "100755";
const LINK: &str = "120000";
pub(super) const SUBMODULE: &str = "160000";

struct Entry<'a> {
    mode: &'a str,
    hash: &'a str,
    path: &'a Path,
}

impl Fetcher {
    /// Lays out the commit `rev`, which `git` has, in the folder `place`.
    pub(super) fn export(
        &self,
        origin: &Origin,
        git: &Git,
        rev: &str,
        repository: Repository<'_>,
        place: &Path,
        layout: &mut Layout,
    ) -> Result<()> {
        let listing = git.bytes(&["ls-tree", "-r", "-t", "-z", "--end-of-options", rev])?;
        let entries = program::listed(&listing)
            .filter_map(|(words, path)| Some(Entry { mode: words[0], hash: words.get(2)?, path }));
        let mut entries: Vec<_> = entries.collect();
        // Nix finds no attributes through an annotated tag, unless a work tree has them too.
        if repository.export_ignore
            && (matches!(origin, Origin::WorkTree(_))
                || git.line(&["cat-file", "-t", rev])? != "tag")
        {
            let ignored = self.ignored(git, rev, &entries)?;
            entries.retain(|entry| !entry.path.ancestors().any(|path| ignored.contains(path)));
        }
        let (folders, files): (Vec<_>, Vec<_>) = entries.iter().partition(|e| e.is_folder());
        layout.folder(place)?;
        folders.iter().try_for_each(|folder| layout.folder(&place.join(folder.path)))?;
        write_files(git, &files, place, layout)?;

        if !repository.submodules || !files.iter().any(|file| file.path == ".gitmodules") {
            return Ok(());
        }
        let urls = git.submodules(["--blob", &format!("{rev}:.gitmodules")])?;
        for Entry { hash, path, .. } in folders.iter().filter(|entry| entry.mode == SUBMODULE) {
            let Some(url) = urls.get(*path) else { continue };
            let whole =
                Repository { reference: None, shallow: false, all_refs: true, ..repository };
            let exported = submodule_origin(origin, git, url).and_then(|origin| {
                let git = self.having(&origin, hash, whole)?;
                self.export(&origin, &git, hash, whole, &place.join(path), layout)
            });
            exported.map_err(|error| error.during(format!("submodule '{}'", path.display())))?;
        }
        Ok(())
    }

    fn ignored(&self, git: &Git, rev: &str, entries: &[Entry<'_>]) -> Result<HashSet<PathBuf>> {
        if !entries.iter().any(|entry| entry.path.ends_with(".gitattributes")) {
            return Ok(HashSet::new());
        }
        let scratch = self.store.scratch()?;
        let index = scratch.join("index");
        let mut read = git.command(&["-c", "core.splitIndex=false", "read-tree"]);
        read.args(["--no-sparse-checkout", "--end-of-options", rev]).env("GIT_INDEX_FILE", &index);
        program::run(&mut read, &[])?;
        git.export_ignored(entries.iter().map(|e| (e.path, e.is_folder())), Some(&index))
    }
}

impl Entry<'_> {
    fn is_folder(&self) -> bool {
        matches!(self.mode, FOLDER | SUBMODULE)
    }
}

fn write_files(git: &Git, files: &[&Entry<'_>], place: &Path, layout: &mut Layout) -> Result<()> {
    let mut child = program::spawn(&mut git.command(&["cat-file", "--batch", "--buffer"]))?;
    let (mut questions, answers) = child.stdin.take().zip(child.stdout.take()).expect("piped");
    drop(child.stderr.take());
    let hashes: String = files.iter().flat_map(|file| [file.hash, "\n"]).collect();
    let written = std::thread::scope(|scope| {
        scope.spawn(move || questions.write_all(hashes.as_bytes()));
        // It is dropped on an error, which ends Git and so the thread.
        let mut answers = BufReader::new(answers);
        files.iter().try_for_each(|file| {
            let mut header = String::new();
            answers.read_line(&mut header).context("read from git")?;
            let size = header.split_whitespace().nth(2).and_then(|size| size.parse().ok());
            let size = size.ok_or_else(|| damaged(format!("it lacks {}", file.path.display())))?;
            let path = place.join(file.path);
            match file.mode {
                LINK => layout.link(&path, answers.by_ref().take(size))?,
                mode => layout.file(&path, mode == EXECUTABLE, size, &mut answers)?,
            }
            answers.read_exact(&mut [0]).context("read from git")
        })
    });
    child.wait().context("run git")?;
    written
}

/// A URL that starts with `./` or `../` is relative to that of the repository which names it.
fn submodule_origin(parent: &Origin, git: &Git, url: &str) -> Result<Origin> {
    let mut resolved = url.to_owned();
    if url.starts_with("./") || url.starts_with("../") {
        resolved = match parent {
            Origin::Remote(url) => url.clone(),
            Origin::Bare(path) => path.display().to_string(),
            Origin::WorkTree(path) => (git.optional(&["config", "remote.origin.url"])?)
                .unwrap_or_else(|| path.display().to_string()),
        };
        for part in url.split('/').filter(|part| !matches!(*part, "" | ".")) {
            let base = resolved.trim_end_matches('/');
            resolved = match (part, base.rfind(['/', ':'])) {
                ("..", Some(end)) => base[..=end].to_owned(),
                _ if base.ends_with(':') => format!("{resolved}{part}"),
                _ => format!("{base}/{part}"),
            };
        }
    }
    match (parent, Origin::of(&resolved)?) {
        (_, Origin::Remote(url)) if !url.starts_with("file:") => Ok(Origin::Remote(url)),
        (Origin::Remote(_), _) => Err(Error::input(format!(
            "a remote repository may not name the local one at {}",
            store_http::redact_credentials(&resolved)
        ))),
        (_, origin) => Ok(origin),
    }
}
