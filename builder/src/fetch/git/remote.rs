//! Fetches commits from other Git repositories into bare mirrors in the store's cache directory.
//!
//! Each repository has its own mirror, which is kept so that later fetches are incremental. In error
//! messages, "it" is the repository that is fetched from.

use std::ffi::OsStr;
use std::fs::{self, File};

use store_core::{Context, Error, ErrorCategory, Result, files};
use store_http::{check_online, redact_credentials};

use super::command::{self, Git};
use super::{GitFetchOptions, GitLocation};
use crate::fetch::{Fetcher, UnpinnedSource};

/// Parts of Git's messages which mean that the request was wrong, as opposed to the network having failed.
const WRONG_REQUEST_MESSAGES: [&str; 6] = [
    "couldn't find remote ref",
    "not our ref",
    "unadvertised object",
    "does not appear to be a git repository",
    "' not allowed",
    "/' not found",
];

impl Fetcher {
    /// Returns the hash that the requested ref, or else `HEAD`, has in the repository at `location`.
    pub(super) fn resolve_remote_ref(
        &self,
        location: &GitLocation,
        request: GitFetchOptions<'_>,
    ) -> Result<String> {
        let name = full_ref_name(request.reference);
        let fetch = || {
            let (mirror, _lock) = self.open_mirror(location, request.shallow)?;
            let local_ref = self.fetch_ref(&mirror, location, &name, request.shallow)?;
            mirror.resolve(&local_ref)?.ok_or_else(|| Error::input(format!("it has no '{name}'")))
        };
        if !matches!(location, GitLocation::Remote(_)) {
            return fetch();
        }
        let key = format!("{:?}", (location, &name));
        self.resolve_unpinned(&key, self.store.cache().get::<UnpinnedSource>(&key), fetch)
    }

    /// Returns a local repository that has the commit `rev` of `location`, and fetches it if necessary.
    pub(super) fn repository_with_commit(
        &self,
        location: &GitLocation,
        rev: &str,
        request: GitFetchOptions<'_>,
    ) -> Result<Git> {
        let GitFetchOptions { reference, shallow, all_refs, .. } = request;
        let missing_error = || Error::input(format!("it has no commit {rev}"));
        if let GitLocation::WorkTree(directory) = location {
            let git = Git::in_work_tree(directory);
            return if git.has_commit(rev)? { Ok(git) } else { Err(missing_error()) };
        }
        let (mirror, _lock) = self.open_mirror(location, shallow)?;
        // An interrupted fetch can leave a commit without its files. `check_objects` fails for such a
        // commit.
        let check_objects = ["rev-list", "--quiet", "--objects", rev, "--not", "--all", "--"];
        if mirror.has_commit(rev)? && mirror.bytes(&check_objects).is_ok() {
            return Ok(mirror);
        }
        // Some servers do not serve a commit by its hash. In that case, the refs that may contain the
        // commit are fetched.
        if let Err(first_error) = self.fetch_ref(&mirror, location, rev, shallow) {
            let fallback = if all_refs {
                self.git_fetch(&mirror, location, "+refs/*:refs/all/*", shallow)
            } else {
                self.fetch_ref(&mirror, location, &full_ref_name(reference), shallow).map(drop)
            };
            if let Err(error) = fallback {
                return Err(if error.category == ErrorCategory::Host {
                    error
                } else {
                    first_error
                });
            }
        }
        if !mirror.has_commit(rev)? {
            return Err(missing_error().hint("name its branch as 'ref', or pass 'allRefs = true'"));
        }
        Ok(mirror)
    }

    /// Returns the mirror of `location`, which is created if necessary, and a lock on that mirror.
    fn open_mirror(&self, location: &GitLocation, shallow: bool) -> Result<(Git, File)> {
        let name = format!("git-{}", blake3::hash(format!("{location:?} {shallow}").as_bytes()));
        let lock = self.store.lock(&name)?;
        let directory = self.store.cache_path(&name);
        if !directory.exists() {
            let scratch = self.store.scratch()?;
            let staging = scratch.join("repository");
            files::create_directory(&staging)?;
            Git::bare(&staging).bytes(&["init", "--quiet", "--bare", "--template="])?;
            fs::rename(&staging, &directory).path_context("create", &directory)?;
        }
        Ok((Git::bare(&directory), lock))
    }

    /// Fetches the ref or commit `name` into `mirror`, and returns the name of the mirror's ref for it.
    fn fetch_ref(
        &self,
        mirror: &Git,
        location: &GitLocation,
        name: &str,
        shallow: bool,
    ) -> Result<String> {
        // The name is hashed, because Git cannot have both a ref `a` and a ref `a/b`.
        let local_ref = format!("refs/fetched/{}", blake3::hash(name.as_bytes()));
        self.git_fetch(mirror, location, &format!("+{name}:{local_ref}"), shallow)?;
        Ok(local_ref)
    }

    fn git_fetch(
        &self,
        mirror: &Git,
        location: &GitLocation,
        refspec: &str,
        shallow: bool,
    ) -> Result<()> {
        let source: &OsStr = match location {
            GitLocation::Bare(path) | GitLocation::WorkTree(path) => path.as_ref(),
            GitLocation::Remote(url) => {
                let redacted_url = redact_credentials(url);
                check_online(&redacted_url, self.settings.offline)?;
                self.progress.note(&format!("downloading {redacted_url}"));
                url.as_ref()
            }
        };
        let mut fetch = mirror.command(&["fetch", "--quiet", "--no-tags", "--update-shallow"]);
        if shallow {
            fetch.arg("--depth=1");
        }
        fetch.arg("--").arg(source).arg(refspec);
        command::run(&mut fetch, &[]).map_err(|error| classify_fetch_error(error, location))?;
        Ok(())
    }
}

/// Decides from Git's message whether a failed fetch is the user's mistake or a fault of the network.
fn classify_fetch_error(error: Error, location: &GitLocation) -> Error {
    if error.message.contains("couldn't find remote ref refs/heads/") {
        return error.hint("a tag is written 'refs/tags/NAME'");
    }
    let is_wrong_request = WRONG_REQUEST_MESSAGES.iter().any(|text| error.message.contains(text));
    if matches!(location, GitLocation::Remote(_)) && !is_wrong_request {
        return error.with_category(ErrorCategory::Host);
    }
    error
}

/// Expands the `ref` argument of `fetchGit`. As in Nix, a short name is taken to be a branch.
fn full_ref_name(reference: Option<&str>) -> String {
    let name = reference.unwrap_or("HEAD");
    if name == "HEAD" || name.starts_with("refs/") {
        name.to_owned()
    } else {
        format!("refs/heads/{name}")
    }
}
