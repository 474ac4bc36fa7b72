//! Text objects: the single files that evaluation creates, such as `.drv` files and the results of
//! `builtins.toFile`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::derivation::sha256;
use crate::record::StagedObject;
use crate::{
    CAHash, Derivation, Error, HashedFiles, ObjectInfo, Result, StorePath, build_text_path,
};

/// A text object in memory. Its store path is computed from its name, contents and references.
pub struct TextObject {
    path: StorePath,
    contents: Vec<u8>,
    references: BTreeSet<StorePath>,
}

impl TextObject {
    pub fn new(name: &str, contents: Vec<u8>, references: BTreeSet<StorePath>) -> Result<Self> {
        let path = build_text_path(name, &contents, &references).map_err(Error::input)?;
        Ok(Self { path, contents, references })
    }

    /// Creates the `.drv` file of a derivation whose path and ATerm text are already known.
    pub fn of_derivation(path: StorePath, derivation: &Derivation, aterm: Vec<u8>) -> Self {
        Self { path, contents: aterm, references: derivation.references().cloned().collect() }
    }

    pub fn path(&self) -> &StorePath {
        &self.path
    }

    pub fn contents(&self) -> &[u8] {
        &self.contents
    }

    pub fn references(&self) -> &BTreeSet<StorePath> {
        &self.references
    }

    /// Describes the object so that it can be moved into the store, given that its contents were
    /// written to `location`.
    pub(crate) fn to_staged(&self, location: PathBuf) -> StagedObject {
        let contents = HashedFiles::of_bytes(location, &self.contents);
        let address = CAHash::Text(sha256(&self.contents));
        let mut info = ObjectInfo::new(self.path.clone(), &contents, Some(&address));
        info.references = self.references.clone();
        StagedObject { info, contents }
    }
}
