//! Records which sources contain files that Git ignores, so that `store push` can leave those
//! sources out when it uploads to a binary cache.
//!
//! Ignored files often contain secrets, and a source whose list was lost could be published. So the
//! lists are not kept in the store's `cache/`, whose files may be lost. Each list is synced to the
//! disk, and lasts as long as its source.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;

use serde::{Deserialize, Serialize};

use crate::layout::{IGNORED, parse_basename};
use crate::{Context, Result, Store, StorePath, files};

/// The name of the *private marker*. That small source stands in for private data which reaches a derivation in
/// another way than as a source, such as a password from the environment. It counts as ignored by Git, and so
/// does everything that is built from it.
pub const PRIVATE_MARKER_NAME: &str = "store-private-marker";

/// Maps each source in a store to its [`IgnoredFiles`], if it has any.
pub struct IgnoredFilesTable<'a> {
    store: &'a Store,
}

/// The files in a source that Git ignores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IgnoredFiles {
    /// The file or directory that the source was copied from.
    pub origin: OsString,
    /// The ignored paths, relative to the source. The empty path stands for the whole source.
    pub paths: Vec<OsString>,
    /// Set if the ignored files could not be determined, as when Git failed. The whole source then
    /// counts as ignored.
    pub error: Option<String>,
}

impl<'a> IgnoredFilesTable<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store }
    }

    /// Returns the ignored files of `source`. If the stored list is damaged, the whole source
    /// counts as ignored.
    pub fn get(&self, source: &StorePath) -> Result<Option<IgnoredFiles>> {
        let Some(bytes) = files::read_optional(&self.store.path_in(IGNORED, source))? else {
            return Ok(None);
        };
        Ok(Some(postcard::from_bytes(&bytes).unwrap_or_else(|_| {
            let error = "the store's list of ignored files is damaged";
            IgnoredFiles::unknown(source.name().into(), error.into())
        })))
    }

    /// Returns every source that contains ignored files.
    pub fn all(&self) -> Result<BTreeMap<StorePath, IgnoredFiles>> {
        let mut all = BTreeMap::new();
        for name in self.store.list(IGNORED)? {
            if let Some(source) = parse_basename(&name)
                && let Some(ignored) = self.get(&source)?
            {
                all.insert(source, ignored);
            }
        }
        Ok(all)
    }

    pub fn set(&self, source: &StorePath, ignored: &IgnoredFiles) -> Result<()> {
        let temporary = self.store.process_directory().temporary_path();
        let bytes = postcard::to_stdvec(ignored).expect("the list is plain data");
        files::write_atomically(&temporary, &bytes)?;
        let directory = self.store.directory().join(IGNORED);
        files::create_directory(&directory)?;
        let target = self.store.path_in(IGNORED, source);
        fs::rename(&temporary, &target).path_context("write", &target)?;
        files::sync(&directory)
    }

    /// Marks `object` as private if `inputs`, from which it was made, include the
    /// [private marker](PRIVATE_MARKER_NAME).
    pub fn inherit_marker(&self, object: &StorePath, inputs: &BTreeSet<StorePath>) -> Result<()> {
        if inputs.iter().any(|input| input.name() == PRIVATE_MARKER_NAME) {
            self.set(object, &IgnoredFiles::for_private_marker())?;
        }
        Ok(())
    }

    /// Records that `source` contains no ignored files.
    pub fn clear(&self, source: &StorePath) -> Result<()> {
        files::remove(&self.store.path_in(IGNORED, source))
    }
}

impl IgnoredFiles {
    /// Marks the whole source as ignored, because `error` prevented finding out what Git ignores.
    pub fn unknown(origin: OsString, error: String) -> Self {
        Self { origin, paths: vec![OsString::new()], error: Some(error) }
    }

    /// Returns the entry of the [private marker](PRIVATE_MARKER_NAME), and of the objects that inherit it.
    pub fn for_private_marker() -> Self {
        Self { origin: PRIVATE_MARKER_NAME.into(), paths: vec![OsString::new()], error: None }
    }

    /// Lists the first few paths, for a message.
    pub fn summary(&self) -> String {
        const MAX_SHOWN: usize = 3;
        let mut names: Vec<_> =
            self.paths.iter().take(MAX_SHOWN).map(|path| path.to_string_lossy()).collect();
        if self.paths.len() > MAX_SHOWN {
            names.push(format!("and {} more", self.paths.len() - MAX_SHOWN).into());
        }
        names.join(", ")
    }

    pub fn is_whole_source(&self) -> bool {
        self.paths.iter().any(|path| path.is_empty())
    }
}
