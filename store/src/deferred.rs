//! Lets a dry run use objects without writing them to the store.
//!
//! Such objects are called *deferred*. A deferred source is hashed in place and not copied. A text
//! object, such as a `.drv` file, is also deferred if it refers to a deferred object, and is kept
//! in memory. Within this process, [`Store::contains`], [`Store::info`], [`Store::tree`] and
//! [`Store::read_derivation`] answer as if deferred objects were stored.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::draft::Draft;
use crate::record::StagedObject;
use crate::registration::register;
use crate::source::flat_file_path;
use crate::store::DeferredObject;
use crate::{
    CAHash, Context, Digest, EntryKind, FileListing, HashAlgorithm, HashedFiles, ObjectInfo,
    Result, ScratchDirectory, Store, StorePath, TextObject, Tree, hash_file,
};

/// The name of an object's copy inside its scratch directory.
const COPY_NAME: &str = "object";

/// Adds deferred objects to a [`Store`], and writes them out when they are needed after all.
pub struct DeferredObjects<'a> {
    store: &'a Store,
}

impl<'a> DeferredObjects<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store }
    }

    /// Like [`Store::add_listed`], but copies nothing.
    pub fn add_listed(&self, name: &str, listing: FileListing) -> Result<StorePath> {
        match self.store.cache().unchanged_source(name, &listing)? {
            Some(path) => Ok(path),
            None => self.add_source(name, listing.read()?),
        }
    }

    /// Like [`Store::add_source`], but copies nothing. The caller must keep the files in place.
    pub fn add_source(&self, name: &str, contents: HashedFiles) -> Result<StorePath> {
        let address = CAHash::Nar(contents.nar_hash.clone());
        let info = ObjectInfo::new(contents.store_path(name)?, &contents, Some(&address));
        self.add(DeferredObject { info, contents, text: None })
    }

    /// Like [`Store::add_file`], but copies nothing. The caller must keep the file in place.
    pub fn add_file(&self, name: &str, file: &Path) -> Result<StorePath> {
        let hash = hash_file(file, HashAlgorithm::Sha256)?;
        let size = file.metadata().path_context("read", file)?.len();
        let kind = EntryKind::File { size, executable: false, digest: Digest::default() };
        let contents = HashedFiles::hash(file, Tree::build(kind, |_| Ok(Vec::new()))?)?;
        let path = flat_file_path(name, &hash)?;
        let info = ObjectInfo::new(path, &contents, Some(&CAHash::Flat(hash)));
        self.add(DeferredObject { info, contents, text: None })
    }

    pub(crate) fn add_text(&self, text: &TextObject) -> Result<StorePath> {
        let StagedObject { info, contents } = text.to_staged(PathBuf::new());
        self.add(DeferredObject { info, contents, text: Some(text.contents().to_vec()) })
    }

    /// Returns a location at which any object can be read. For a deferred object this is a
    /// temporary copy, and for a stored object it is [`Store::real_path`].
    pub fn readable_path(&self, path: &StorePath) -> Result<PathBuf> {
        let Some(object) = self.store.deferred_object(path) else {
            return Ok(self.store.real_path(path));
        };
        let mut copies = self.store.deferred_copies.lock();
        if !copies.contains_key(path) {
            copies.insert(path.clone(), self.copy_to_scratch(&object)?);
        }
        Ok(copies[path].join(COPY_NAME))
    }

    /// Writes the deferred objects in the closure of `path` to the store, so that a build can use
    /// them.
    pub fn write_to_store(&self, path: &StorePath) -> Result<()> {
        let Some(object) = self.store.deferred_object(path) else { return Ok(()) };
        for reference in &object.info.references {
            self.write_to_store(reference)?;
        }
        let scratch = self.copy_to_scratch(&object)?;
        let contents = HashedFiles { location: scratch.join(COPY_NAME), ..object.contents.clone() };
        register(self.store, vec![StagedObject { info: object.info.clone(), contents }])?;
        self.store.deferred_objects.lock().remove(path);
        Ok(())
    }

    /// Defers `object`, unless the store already has it.
    fn add(&self, object: DeferredObject) -> Result<StorePath> {
        let path = object.info.path.clone();
        if !self.store.contains(&path)? {
            self.store.deferred_objects.lock().insert(path.clone(), Arc::new(object));
        }
        Ok(path)
    }

    fn copy_to_scratch(&self, object: &DeferredObject) -> Result<ScratchDirectory> {
        let scratch = self.store.scratch()?;
        let copy = scratch.join(COPY_NAME);
        if let Some(text) = &object.text {
            fs::write(&copy, text).path_context("write", &copy)?;
        } else {
            Draft::new(self.store, copy).complete(&object.contents)?;
        }
        Ok(scratch)
    }
}
