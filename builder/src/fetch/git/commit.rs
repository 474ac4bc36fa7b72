//! Writes the files of a Git commit, and of its submodules, exactly as the repository stores them.
//!
//! Unlike `git checkout` and `git archive`, this runs no filters and converts no line endings.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use store_core::{Context, Error, Result};
use store_http::redact_credentials;

use super::command::{self, Git, SUBMODULE_MODE};
use super::{GitFetchOptions, GitLocation};
use crate::fetch::Fetcher;
use crate::fetch::tree_writer::{TreeWriter, damaged_error};

// The modes that `git ls-tree` lists.
const DIRECTORY_MODE: &str = "040000";
const EXECUTABLE_MODE: &str = "100755";
const SYMLINK_MODE: &str = "120000";

/// A file, directory or submodule of a commit.
struct CommitEntry<'a> {
    mode: &'a str,
    /// The hash of the entry's Git object. For a submodule, that is a commit of another repository.
    hash: &'a str,
    path: &'a Path,
}

impl Fetcher {
    /// Writes the files of the commit `rev` to the directory `prefix` of `writer`'s tree. `git` is a
    /// local repository that has the commit, and `location` is where that commit came from.
    pub(super) fn export_commit(
        &self,
        location: &GitLocation,
        git: &Git,
        rev: &str,
        request: GitFetchOptions<'_>,
        prefix: &Path,
        writer: &mut TreeWriter,
    ) -> Result<()> {
        let listing = git.bytes(&["ls-tree", "-r", "-t", "-z", "--end-of-options", rev])?;
        let mut entries: Vec<_> = command::parse_listing(&listing)
            .filter_map(|entry| {
                Some(CommitEntry {
                    mode: entry.fields[0],
                    hash: entry.fields.get(2)?,
                    path: entry.path,
                })
            })
            .collect();
        // If `rev` is an annotated tag, Nix applies `export-ignore` only in a work tree. The result has to
        // be the same as Nix's.
        if request.export_ignore
            && (matches!(location, GitLocation::WorkTree(_))
                || git.text(&["cat-file", "-t", rev])? != "tag")
        {
            let ignored = self.export_ignored_paths(git, rev, &entries)?;
            entries.retain(|entry| !entry.path.ancestors().any(|path| ignored.contains(path)));
        }
        let (directories, files): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| entry.is_directory());
        writer.add_directory(prefix)?;
        for directory in &directories {
            writer.add_directory(&prefix.join(directory.path))?;
        }
        write_files(git, &files, prefix, writer)?;

        if !request.submodules || !files.iter().any(|file| file.path == ".gitmodules") {
            return Ok(());
        }
        let urls = git.submodule_urls(["--blob", &format!("{rev}:.gitmodules")])?;
        // A submodule's commit may be on any branch of its repository.
        let request =
            GitFetchOptions { reference: None, shallow: false, all_refs: true, ..request };
        for submodule in directories.iter().filter(|entry| entry.mode == SUBMODULE_MODE) {
            let Some(url) = urls.get(submodule.path) else { continue };
            let mut export_submodule = || {
                let location = submodule_location(location, git, url)?;
                let git = self.repository_with_commit(&location, submodule.hash, request)?;
                self.export_commit(
                    &location,
                    &git,
                    submodule.hash,
                    request,
                    &prefix.join(submodule.path),
                    writer,
                )
            };
            export_submodule().map_err(|error| {
                error.during(format!("submodule '{}'", submodule.path.display()))
            })?;
        }
        Ok(())
    }

    /// Returns the paths of the entries that the commit's own attribute files mark as `export-ignore`.
    fn export_ignored_paths(
        &self,
        git: &Git,
        rev: &str,
        entries: &[CommitEntry<'_>],
    ) -> Result<HashSet<PathBuf>> {
        if !entries.iter().any(|entry| entry.path.ends_with(".gitattributes")) {
            return Ok(HashSet::new());
        }
        // `git check-attr` reads attribute files from an index, so the commit goes into a temporary index.
        let scratch = self.store.scratch()?;
        let index = scratch.join("index");
        let mut read_tree = git.command(&["-c", "core.splitIndex=false", "read-tree"]);
        read_tree
            .args(["--no-sparse-checkout", "--end-of-options", rev])
            .env("GIT_INDEX_FILE", &index);
        command::run(&mut read_tree, &[])?;
        git.export_ignored(
            entries.iter().map(|entry| (entry.path, entry.is_directory())),
            Some(&index),
        )
    }
}

impl CommitEntry<'_> {
    fn is_directory(&self) -> bool {
        matches!(self.mode, DIRECTORY_MODE | SUBMODULE_MODE)
    }
}

/// Writes regular files and symbolic links, whose contents it gets from one `git cat-file --batch`.
fn write_files(
    git: &Git,
    files: &[&CommitEntry<'_>],
    prefix: &Path,
    writer: &mut TreeWriter,
) -> Result<()> {
    let mut child = command::spawn(&mut git.command(&["cat-file", "--batch", "--buffer"]))?;
    let mut stdin = child.stdin.take().expect("it is piped");
    let stdout = child.stdout.take().expect("it is piped");
    drop(child.stderr.take());
    let hashes: String = files.iter().flat_map(|file| [file.hash, "\n"]).collect();
    let result = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(hashes.as_bytes()));
        // An error drops this reader, which ends Git, and so also ends the thread that writes to Git.
        let mut objects = BufReader::new(stdout);
        for file in files {
            // Each object is a line "HASH TYPE SIZE", the contents, and a newline.
            let mut header = String::new();
            objects.read_line(&mut header).context("read from git")?;
            let Some(size) = header.split_whitespace().nth(2).and_then(|size| size.parse().ok())
            else {
                return Err(damaged_error(format!("it lacks {}", file.path.display())));
            };
            let path = prefix.join(file.path);
            match file.mode {
                SYMLINK_MODE => writer.add_symlink(&path, objects.by_ref().take(size))?,
                mode => writer.add_file(&path, mode == EXECUTABLE_MODE, size, &mut objects)?,
            }
            objects.read_exact(&mut [0]).context("read from git")?;
        }
        Ok(())
    });
    child.wait().context("run git")?;
    result
}

/// Returns the location of the submodule whose URL in `.gitmodules` is `url`. A remote repository may not
/// name a local repository, because it could then copy the host's files into the store.
fn submodule_location(parent: &GitLocation, parent_git: &Git, url: &str) -> Result<GitLocation> {
    let absolute_url = if url.starts_with("./") || url.starts_with("../") {
        let parent_url = match parent {
            GitLocation::Remote(url) => url.clone(),
            GitLocation::Bare(path) => path.display().to_string(),
            GitLocation::WorkTree(path) => parent_git
                .optional_text(&["config", "remote.origin.url"])?
                .unwrap_or_else(|| path.display().to_string()),
        };
        join_relative_url(parent_url, url)
    } else {
        url.to_owned()
    };
    let location = GitLocation::parse(&absolute_url)?;
    let is_remote = matches!(&location, GitLocation::Remote(url) if !url.starts_with("file:"));
    if matches!(parent, GitLocation::Remote(_)) && !is_remote {
        return Err(Error::input(format!(
            "a remote repository may not name the local repository {} as a submodule",
            redact_credentials(&absolute_url)
        )));
    }
    Ok(location)
}

/// Appends a relative path to `url`, which may be a URL, a path, or an SSH address like `host:path`.
fn join_relative_url(mut url: String, relative_path: &str) -> String {
    for part in relative_path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        let base = url.trim_end_matches('/');
        url = if part == ".."
            && let Some(last_separator) = base.rfind(['/', ':'])
        {
            base[..=last_separator].to_owned()
        } else if base.ends_with(':') {
            format!("{url}{part}")
        } else {
            format!("{base}/{part}")
        };
    }
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_submodule_url_is_relative_to_its_parents_url() {
        let join = |url: &str, relative_path| join_relative_url(url.to_owned(), relative_path);
        assert_eq!(join("https://host/me/app.git", "../lib.git"), "https://host/me/lib.git");
        assert_eq!(join("git@host:app.git", "../lib.git"), "git@host:lib.git");
        assert_eq!(join("/src/app/", "./lib"), "/src/app/lib");
    }
}
