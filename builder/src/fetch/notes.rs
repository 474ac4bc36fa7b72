//! Remembers between commands what a URL, a branch or a commit gave.

use std::fmt::Debug;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use store_core::{Result, Store, files};

/// How long an answer that may change is trusted, as Nix's `tarball-ttl` is by default.
const LIFETIME: Duration = Duration::from_secs(3600);

/// A line of text in the store's cache. It may be missing at any time.
pub(super) struct Note(PathBuf);

impl Note {
    pub(super) fn about(store: &Store, subject: &impl Debug) -> Self {
        let name = blake3::hash(format!("{subject:?}").as_bytes());
        Self(store.cache_path(&format!("fetched/{name}")))
    }

    pub(super) fn read(&self) -> Option<String> {
        fs::read_to_string(&self.0).ok()
    }

    pub(super) fn is_fresh(&self) -> bool {
        let age = self.0.metadata().ok().and_then(|file| file.modified().ok()?.elapsed().ok());
        age.is_some_and(|age| age < LIFETIME)
    }

    pub(super) fn write(&self, text: &str) -> Result<()> {
        self.0.parent().map_or(Ok(()), files::create_folder)?;
        files::write_atomically(&self.0, text.as_bytes())
    }
}
