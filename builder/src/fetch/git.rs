//! `fetchGit`: decides which commit or work tree is meant, and describes it as Nix does.

mod commit;
mod program;
mod remote;
mod work_tree;

use std::path::{Path, PathBuf};

use store_core::{Context, Error, NixHash, Result, Source, StorePath};

use self::program::Git;
use super::layout::Layout;
use super::notes::Note;
use super::{Fetcher, OBJECT, url};

/// The most that a commit may hold, with its submodules.
const SIZE_LIMIT: u64 = 64 << 30;

/// What to take from a repository.
#[derive(Clone, Copy, Debug)]
pub struct Repository<'a> {
    /// A URL, `user@host:path`, or a path.
    pub url: &'a str,
    pub name: &'a str,
    /// A full hash in hexadecimal.
    pub rev: Option<&'a str>,
    pub reference: Option<&'a str>,
    pub submodules: bool,
    pub shallow: bool,
    pub all_refs: bool,
    pub export_ignore: bool,
}

#[derive(Clone, Debug)]
pub struct Checkout {
    pub path: StorePath,
    pub nar_hash: NixHash,
    /// `None` before the first commit. For a work tree it is `HEAD`.
    pub rev: Option<String>,
    /// Whether tracked files have changes that are not committed.
    pub dirty: bool,
    /// 0 if the history was not fetched.
    pub rev_count: u64,
    pub last_modified: u64,
}

/// Where a repository is.
#[derive(Debug)]
enum Origin {
    /// A folder with `.git`, which is read in place.
    WorkTree(PathBuf),
    /// A repository of this host that has no work tree. Like a remote one, it is fetched from.
    Bare(PathBuf),
    Remote(String),
}

impl Fetcher {
    pub fn git(&self, repository: Repository<'_>) -> Result<Checkout> {
        let Repository { url, rev, reference, .. } = repository;
        let fetch = || {
            if repository.submodules && repository.export_ignore {
                return Err(Error::input("'exportIgnore' does not go with 'submodules'"));
            }
            let origin = Origin::of(url)?;
            reference.map_or(Ok(()), program::check_reference)?;
            let rev = match (rev, reference, &origin) {
                (Some(rev), ..) => rev.to_owned(),
                (None, None, Origin::WorkTree(top)) => return self.work_tree(top, repository),
                (None, Some(name), Origin::WorkTree(top)) => Git::in_work_tree(top)
                    .resolve(name)?
                    .ok_or_else(|| Error::input(format!("it has no branch or tag '{name}'")))?,
                _ => self.remote_tip(&origin, repository)?,
            };
            self.commit(&origin, &rev, repository)
        };
        fetch().map_err(|error| {
            error.during(format!("cannot fetch {}", store_http::redact_credentials(url)))
        })
    }

    fn commit(&self, origin: &Origin, rev: &str, repository: Repository<'_>) -> Result<Checkout> {
        let Repository { name, submodules, shallow, export_ignore, .. } = repository;
        let subject = (origin, rev, name, submodules, shallow, export_ignore);
        let note = Note::about(&self.store, &subject);
        if let Some(known) = note.read().and_then(|line| Checkout::parse(rev, &line))
            && self.has(&known.path)?
        {
            return Ok(known);
        }
        let git = self.having(origin, rev, repository)?;
        if !shallow && git.line(&["rev-parse", "--is-shallow-repository"])? == "true" {
            return Err(Error::input("its history is cut short").hint("pass 'shallow = true'"));
        }
        let scratch = self.store.scratch()?;
        let mut layout = Layout::new(&scratch.join(OBJECT), SIZE_LIMIT);
        self.export(origin, &git, rev, repository, Path::new(""), &mut layout)?;
        let source = Source::read(&scratch.join(OBJECT), None)?;
        let checkout = Checkout {
            nar_hash: source.nar_hash.clone(),
            path: self.keep(name, source, scratch, !matches!(origin, Origin::Remote(_)))?,
            rev: Some(rev.to_owned()),
            dirty: false,
            rev_count: if shallow { 0 } else { git.count(rev)? },
            last_modified: git.time(rev)?,
        };
        note.write(&checkout.line()).map(|()| checkout)
    }
}

impl Origin {
    fn of(url: &str) -> Result<Self> {
        let before_path = url.split('/').next().unwrap_or(url);
        let path = match url::local_path(url) {
            Some(path) => path,
            None if url.contains("://") || before_path.contains(':') => {
                return Ok(Self::Remote(url.to_owned()));
            }
            None => std::path::absolute(url).context("find the repository")?,
        };
        Ok(if path.join(".git").exists() { Self::WorkTree(path) } else { Self::Bare(path) })
    }
}

impl Checkout {
    fn line(&self) -> String {
        let Self { path, nar_hash, rev_count, last_modified, .. } = self;
        format!("{path} {} {rev_count} {last_modified}", nar_hash.to_sri_string())
    }

    fn parse(rev: &str, line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        Some(Self {
            path: words.next()?.parse().ok()?,
            nar_hash: NixHash::parse(words.next()?).ok()?,
            rev: Some(rev.to_owned()),
            dirty: false,
            rev_count: words.next()?.parse().ok()?,
            last_modified: words.next()?.parse().ok()?,
        })
    }
}
