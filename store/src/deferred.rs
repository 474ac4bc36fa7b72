//! Objects that a dry run can plan with, but does not write to the store.
//!
//! Such objects are called *deferred*. A deferred source is hashed in place and not copied. A text
//! object, such as a `.drv` file, is also deferred if it refers to a deferred object, and is kept in
//! memory. To this process, [`Store::contains`],
//! [`Store::info`], [`Store::tree`] and [`Store::read_derivation`] answer as if both were stored.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::draft::Draft;
use crate::ingest::flat_path;
use crate::register::Staged;
use crate::{
    CAHash, Context, HashAlgorithm, Kind, Listing, ObjectInfo, Result, Scratch, Source, Store,
    StorePath, Text, Tree, hash_file, held,
};

const COPY: &str = "object";

#[derive(Default)]
pub(crate) struct DeferredObjects {
    objects: Mutex<HashMap<StorePath, Arc<Deferred>>>,
    /// Temporary copies of the objects whose files had to be read.
    copies: Mutex<HashMap<StorePath, Scratch>>,
}

pub(crate) struct Deferred {
    pub info: ObjectInfo,
    pub source: Source,
    /// The bytes of a text, which has no file on disk.
    pub text: Option<Vec<u8>>,
}

impl Store {
    /// Like [`Self::add_listed`], but copies nothing.
    pub fn defer_listed(&self, name: &str, listing: Listing) -> Result<StorePath> {
        match self.unchanged_source(name, &listing)? {
            Some(path) => Ok(path),
            None => self.defer_source(name, listing.read()?),
        }
    }

    /// Like [`Self::add_source`], but copies nothing. The caller keeps the files in place.
    pub fn defer_source(&self, name: &str, source: Source) -> Result<StorePath> {
        let address = CAHash::Nar(source.nar_hash.clone());
        let info = ObjectInfo::new(source.store_path(name)?, &source, Some(&address));
        self.defer(Deferred { info, source, text: None })
    }

    /// Like [`Self::add_file`], but copies nothing. The caller keeps the file in place.
    pub fn defer_file(&self, name: &str, file: &Path) -> Result<StorePath> {
        let hash = hash_file(file, HashAlgorithm::Sha256)?;
        let size = file.metadata().path_context("read", file)?.len();
        let plain = Kind::File { size, executable: false, digest: Default::default() };
        let source = Source::hash(file, Tree::build(plain, |_| Ok(Vec::new()))?)?;
        let info = ObjectInfo::new(flat_path(name, &hash)?, &source, Some(&CAHash::Flat(hash)));
        self.defer(Deferred { info, source, text: None })
    }

    /// Defers a text if it refers to a deferred object, and says whether it did.
    pub(crate) fn defer_text(&self, text: &Text) -> Result<bool> {
        if !text.references().iter().any(|reference| self.is_deferred(reference)) {
            return Ok(false);
        }
        let Staged { info, contents } = text.staged(PathBuf::new());
        self.defer(Deferred { info, source: contents, text: Some(text.contents().to_vec()) })?;
        Ok(true)
    }

    pub fn is_deferred(&self, path: &StorePath) -> bool {
        held(&self.deferred.objects).contains_key(path)
    }

    pub(crate) fn deferred(&self, path: &StorePath) -> Option<Arc<Deferred>> {
        held(&self.deferred.objects).get(path).cloned()
    }

    /// Like [`Self::real_path`], but makes a temporary copy of a deferred object.
    pub fn readable_path(&self, path: &StorePath) -> Result<PathBuf> {
        let Some(object) = self.deferred(path) else { return Ok(self.real_path(path)) };
        let mut copies = held(&self.deferred.copies);
        if !copies.contains_key(path) {
            copies.insert(path.clone(), self.copy_deferred(&object)?);
        }
        Ok(copies[path].join(COPY))
    }

    /// Adds an object and its closure to the store if they are deferred, since a build needs them.
    pub fn write_deferred(&self, path: &StorePath) -> Result<()> {
        let Some(object) = self.deferred(path) else { return Ok(()) };
        for reference in &object.info.references {
            self.write_deferred(reference)?;
        }
        let scratch = self.copy_deferred(&object)?;
        let contents = Source { location: scratch.join(COPY), ..object.source.clone() };
        self.register(vec![Staged { info: object.info.clone(), contents }])?;
        held(&self.deferred.objects).remove(path);
        Ok(())
    }

    fn defer(&self, object: Deferred) -> Result<StorePath> {
        let path = object.info.path.clone();
        if !self.contains(&path)? {
            held(&self.deferred.objects).insert(path.clone(), Arc::new(object));
        }
        Ok(path)
    }

    fn copy_deferred(&self, object: &Deferred) -> Result<Scratch> {
        let scratch = self.scratch()?;
        let copy = scratch.join(COPY);
        match &object.text {
            Some(text) => fs::write(&copy, text).path_context("write", &copy)?,
            None => _ = Draft::new(self, copy).complete(&object.source)?,
        }
        Ok(scratch)
    }
}
