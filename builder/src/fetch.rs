//! Brings files, archives and Git trees into the store while an expression is evaluated, under the
//! paths that Nix gives them.

pub(crate) mod archive;
mod builtin;
mod git;
pub(crate) mod layout;
pub(crate) mod nar;
mod notes;
mod url;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use store_core::{
    CAHash, Context, Error, ErrorCategory, HashAlgorithm, NixHash, Result, Scratch, Source, Store,
    StorePath, build_ca_path, hash_file,
};

pub use self::builtin::FetchUrl;
pub use self::git::{Checkout, Repository};
use self::notes::Note;
use crate::Progress;

/// What a fetched object is called in its scratch folder.
const OBJECT: &str = "object";
/// The notes of the URLs that each object has come from.
const ORIGINS: &str = "origins";

/// Fetches for one evaluation.
pub struct Fetcher {
    store: Arc<Store>,
    progress: Arc<dyn Progress>,
    settings: FetchSettings,
    /// What `read_only` or `dry_run` kept out of the store.
    held: RefCell<HashMap<StorePath, Scratch>>,
}

#[derive(Clone, Copy, Debug)]
pub struct FetchSettings {
    /// Use no network.
    pub offline: bool,
    /// Add nothing to the store. What is fetched lasts as long as the fetcher.
    pub read_only: bool,
    /// Copy nothing into the store that lies on this host.
    pub dry_run: bool,
}

/// A file or an archive to fetch.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    pub url: &'a str,
    pub name: &'a str,
    /// Unpack it, and drop a single top folder.
    pub unpack: bool,
    /// The SHA-256 of the file, or of the NAR of what is unpacked.
    pub expected: Option<&'a NixHash>,
}

impl Fetcher {
    pub fn new(store: Arc<Store>, progress: Arc<dyn Progress>, settings: FetchSettings) -> Self {
        Self { store, progress, settings, held: RefCell::default() }
    }

    /// Where an object lies that was fetched but kept out of the store.
    pub fn held(&self, path: &StorePath) -> Option<PathBuf> {
        self.held.borrow().get(path).map(|scratch| scratch.join(OBJECT))
    }

    pub fn url(&self, download: Download<'_>) -> Result<StorePath> {
        let Download { url, name, unpack, expected } = download;
        if let Some(hash) = expected {
            let path = download.path(hash)?;
            // A file that only other URLs have given may be here under a stale hash.
            let origins = self.origins(&path);
            if self.has(&path)? && (origins.is_empty() || origins.contains(&fingerprint(url))) {
                return Ok(self.note_origin(path, url));
            }
            return self.download(download);
        }
        if url::local_path(url).is_some() {
            return self.download(download);
        }
        let note = Note::about(&self.store, &(url, name, unpack));
        let known = match note.read().and_then(|path| path.parse().ok()) {
            Some(path) if self.has(&path)? => Some(path),
            _ => None,
        };
        self.refresh(&note, known, || self.download(download))
    }

    /// What an unpinned name stands for. An old answer serves if no new one can be had.
    fn refresh<T: ToString>(
        &self,
        note: &Note,
        known: Option<T>,
        ask: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match known {
            Some(known) if self.settings.offline || note.is_fresh() => Ok(known),
            _ => match (ask(), known) {
                (Ok(answer), _) => note.write(&answer.to_string()).map(|()| answer),
                (Err(error), Some(known)) if error.category == ErrorCategory::Host => {
                    let problem = error.message;
                    self.progress.note(&format!("warning: {problem}; using an earlier copy"));
                    Ok(known)
                }
                (Err(error), _) => Err(error),
            },
        }
    }

    fn origins(&self, path: &StorePath) -> Vec<[u8; 32]> {
        self.store.notes(ORIGINS).read(path.digest()).unwrap_or_default()
    }

    fn note_origin(&self, path: StorePath, url: &str) -> StorePath {
        let mut origins = self.origins(&path);
        if !origins.contains(&fingerprint(url)) {
            origins.push(fingerprint(url));
            self.store.notes(ORIGINS).write(path.digest(), &origins);
        }
        path
    }

    fn download(&self, download: Download<'_>) -> Result<StorePath> {
        self.transfer(download).map(|path| self.note_origin(path, download.url))
    }

    fn transfer(&self, download: Download<'_>) -> Result<StorePath> {
        let Download { url, name, unpack, .. } = download;
        let mut body = url::open(url, self.settings.offline)?;
        let is_local = url::local_path(url).is_some();
        if !is_local {
            self.progress.note(&format!("downloading {}", store_http::redact_credentials(url)));
        }
        let scratch = self.store.scratch()?;
        let file = scratch.join(if unpack { "archive" } else { OBJECT });
        url::save(url, &mut body, &file)?;
        if unpack {
            let top = archive::unpack(&file, &scratch.join("unpacked")).map_err(|error| {
                error.during(format!("cannot unpack {}", store_http::redact_credentials(url)))
            })?;
            fs::rename(&top, scratch.join(OBJECT)).path_context("move", &top)?;
            let source = Source::read(&scratch.join(OBJECT), None)?;
            download.check(&source.nar_hash)?;
            return self.keep(name, source, scratch, is_local);
        }
        let hash = hash_file(&file, HashAlgorithm::Sha256)?;
        download.check(&hash)?;
        if self.settings.read_only {
            Ok(self.hold(download.path(&hash)?, scratch))
        } else if self.settings.dry_run && is_local {
            Ok(self.hold(self.store.defer_file(name, &file)?, scratch))
        } else {
            self.store.add_file(name, &file)
        }
    }

    /// Takes a tree that lies at [`OBJECT`] in `scratch`.
    fn keep(
        &self,
        name: &str,
        source: Source,
        scratch: Scratch,
        is_local: bool,
    ) -> Result<StorePath> {
        if self.settings.read_only {
            Ok(self.hold(source.store_path(name)?, scratch))
        } else if self.settings.dry_run && is_local {
            Ok(self.hold(self.store.defer_source(name, source)?, scratch))
        } else {
            self.store.move_source(name, source)
        }
    }

    fn hold(&self, path: StorePath, scratch: Scratch) -> StorePath {
        self.held.borrow_mut().entry(path.clone()).or_insert(scratch);
        path
    }

    fn has(&self, path: &StorePath) -> Result<bool> {
        Ok(self.held(path).is_some() || self.store.contains(path)?)
    }
}

impl Download<'_> {
    fn path(&self, hash: &NixHash) -> Result<StorePath> {
        let address = if self.unpack { CAHash::Nar } else { CAHash::Flat };
        build_ca_path(self.name, &address(hash.clone()), [], false).map_err(Error::input)
    }

    fn check(&self, got: &NixHash) -> Result<()> {
        let Some(wanted) = self.expected.filter(|wanted| *wanted != got) else { return Ok(()) };
        let (url, wanted, got) =
            (store_http::redact_credentials(self.url), wanted.to_sri_string(), got.to_sri_string());
        Err(Error::failure(format!("hash mismatch in {url}\n  wanted {wanted}\n  got    {got}")))
    }
}

/// A URL may hold a password.
fn fingerprint(url: &str) -> [u8; 32] {
    blake3::hash(url.as_bytes()).into()
}
