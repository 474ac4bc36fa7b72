//! Records which sources hold files that Git ignores, so that `store push` can leave them out.
//!
//! Unlike a note, such a record lasts as long as its object: losing it would publish the files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;

use serde::{Deserialize, Serialize};

use crate::store::{IGNORED, object_named};
use crate::{Context, Result, Store, StorePath, files};

/// The files in a source that Git ignores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IgnoredFiles {
    /// The file or folder that the source was copied from.
    pub origin: OsString,
    /// Paths from the top of the source. The empty path is the whole source.
    pub paths: Vec<OsString>,
    /// Why it is not known what Git ignores. The whole source then counts as ignored.
    pub error: Option<String>,
}

impl IgnoredFiles {
    pub fn unknown(origin: OsString, error: String) -> Self {
        Self { origin, paths: vec![OsString::new()], error: Some(error) }
    }

    /// Lists the first few paths, for a message.
    pub fn summary(&self) -> String {
        const SHOWN: usize = 3;
        let mut names =
            Vec::from_iter(self.paths.iter().take(SHOWN).map(|it| it.to_string_lossy()));
        if self.paths.len() > SHOWN {
            names.push(format!("and {} more", self.paths.len() - SHOWN).into());
        }
        names.join(", ")
    }

    pub fn is_whole_source(&self) -> bool {
        self.paths.iter().any(|path| path.is_empty())
    }
}

impl Store {
    pub fn ignored_files(&self, source: &StorePath) -> Result<Option<IgnoredFiles>> {
        let bytes = files::read_optional(&self.file(IGNORED, source))?;
        Ok(bytes.map(|bytes| {
            postcard::from_bytes(&bytes).unwrap_or_else(|_| {
                IgnoredFiles::unknown(source.name().into(), "the store's list is damaged".into())
            })
        }))
    }

    /// Every source that holds files which Git ignores.
    pub fn all_ignored_files(&self) -> Result<BTreeMap<StorePath, IgnoredFiles>> {
        let mut all = BTreeMap::new();
        for source in self.names_in(IGNORED)?.iter().filter_map(|name| object_named(name)) {
            if let Some(ignored) = self.ignored_files(&source)? {
                all.insert(source, ignored);
            }
        }
        Ok(all)
    }

    pub fn set_ignored_files(&self, source: &StorePath, ignored: &IgnoredFiles) -> Result<()> {
        let (pending, target) = (self.area().new_name(), self.file(IGNORED, source));
        let bytes = postcard::to_stdvec(ignored).expect("the list is plain data");
        files::write_atomically(&pending, &bytes)?;
        files::create_folder(&self.root().join(IGNORED))?;
        fs::rename(&pending, &target).path_context("write", &target)?;
        files::sync(&self.root().join(IGNORED))
    }

    pub fn clear_ignored_files(&self, source: &StorePath) -> Result<()> {
        files::remove(&self.file(IGNORED, source))
    }
}
