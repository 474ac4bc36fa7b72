//! Fetches from other repositories into bare ones in the store's cache.

use std::ffi::OsStr;
use std::fs::{self, File};

use store_core::{Context, Error, ErrorCategory, Result, files};

use super::program::{self, Git};
use super::{Origin, Repository};
use crate::fetch::Fetcher;
use crate::fetch::notes::Note;
use store_http as http;

/// What Git says when it was reached, but the user asked for what is not there.
const NOT_THERE: [&str; 6] = [
    "couldn't find remote ref",
    "not our ref",
    "unadvertised object",
    "does not appear to be a git repository",
    "' not allowed",
    "/' not found",
];

impl Fetcher {
    /// What the wanted branch, or else `HEAD`, points to.
    pub(super) fn remote_tip(&self, origin: &Origin, repository: Repository<'_>) -> Result<String> {
        let name = full_name(repository.reference);
        let ask = || {
            let (git, _lock) = self.cached(origin, repository.shallow)?;
            let ours = self.pull_one(&git, origin, &name, repository.shallow)?;
            git.resolve(&ours)?.ok_or_else(|| Error::input(format!("it has no '{name}'")))
        };
        if !matches!(origin, Origin::Remote(_)) {
            return ask();
        }
        let note = Note::about(&self.store, &(origin, &name));
        self.refresh(&note, note.read(), ask)
    }

    /// A repository on this host that has the commit `rev` of `origin`.
    pub(super) fn having(
        &self,
        origin: &Origin,
        rev: &str,
        repository: Repository<'_>,
    ) -> Result<Git> {
        let Repository { reference, shallow, all_refs, .. } = repository;
        let missing = || Error::input(format!("it has no commit {rev}"));
        if let Origin::WorkTree(top) = origin {
            let git = Git::in_work_tree(top);
            return if git.has_commit(rev)? { Ok(git) } else { Err(missing()) };
        }
        let (git, _lock) = self.cached(origin, shallow)?;
        // An interrupted fetch can leave a commit without its files.
        let is_complete = ["rev-list", "--quiet", "--objects", rev, "--not", "--all", "--"];
        if git.has_commit(rev)? && git.bytes(&is_complete).is_ok() {
            return Ok(git);
        }
        // Not every server hands out a commit by its hash.
        if let Err(refusal) = self.pull_one(&git, origin, rev, shallow) {
            let fetched = match all_refs {
                true => self.pull(&git, origin, "+refs/*:refs/all/*", shallow),
                false => self.pull_one(&git, origin, &full_name(reference), shallow).map(drop),
            };
            fetched.map_err(
                |error| if error.category == ErrorCategory::Host { error } else { refusal },
            )?;
        }
        if !git.has_commit(rev)? {
            return Err(missing().hint("name its branch as 'ref', or pass 'allRefs = true'"));
        }
        Ok(git)
    }

    /// The cache's repository for `origin`, and a lock on it.
    fn cached(&self, origin: &Origin, shallow: bool) -> Result<(Git, File)> {
        let name = format!("git-{}", blake3::hash(format!("{origin:?} {shallow}").as_bytes()));
        let (lock, folder) = (self.store.lock(&name)?, self.store.cache_path(&name));
        if !folder.exists() {
            let scratch = self.store.scratch()?;
            let new = scratch.join("repository");
            files::create_folder(&new)?;
            Git::bare(&new).bytes(&["init", "--quiet", "--bare", "--template="])?;
            fs::rename(&new, &folder).path_context("create", &folder)?;
        }
        Ok((Git::bare(&folder), lock))
    }

    /// Fetches a ref or a commit, and returns the ref that holds it here.
    fn pull_one(&self, git: &Git, origin: &Origin, name: &str, shallow: bool) -> Result<String> {
        let ours = cached_name(name);
        self.pull(git, origin, &format!("+{name}:{ours}"), shallow).map(|()| ours)
    }

    fn pull(&self, git: &Git, origin: &Origin, refspec: &str, shallow: bool) -> Result<()> {
        let location: &OsStr = match origin {
            Origin::Bare(path) | Origin::WorkTree(path) => path.as_ref(),
            Origin::Remote(url) => {
                http::check_online(&store_http::redact_credentials(url), self.settings.offline)?;
                self.progress.note(&format!("downloading {}", store_http::redact_credentials(url)));
                url.as_ref()
            }
        };
        let mut fetch = git.command(&["fetch", "--quiet", "--no-tags", "--update-shallow"]);
        fetch.args(shallow.then_some("--depth=1")).arg("--").arg(location).arg(refspec);
        program::run(&mut fetch, &[]).map(drop).map_err(|error| {
            let says = |text: &str| error.message.contains(text);
            if says("couldn't find remote ref refs/heads/") {
                error.hint("a tag is written 'refs/tags/NAME'")
            } else if matches!(origin, Origin::Remote(_)) && !NOT_THERE.into_iter().any(says) {
                error.with_category(ErrorCategory::Host)
            } else {
                error
            }
        })
    }
}

/// As in Nix, a short name is that of a branch.
fn full_name(reference: Option<&str>) -> String {
    match reference.unwrap_or("HEAD") {
        name if name == "HEAD" || name.starts_with("refs/") => name.to_owned(),
        name => format!("refs/heads/{name}"),
    }
}

/// Names are hashed, so that a branch `a/b` can follow a branch `a`.
fn cached_name(name: &str) -> String {
    format!("refs/fetched/{}", blake3::hash(name.as_bytes()))
}
