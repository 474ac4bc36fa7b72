//! The methods of [`Store`] that add sources, downloaded files and text objects.
//!
//! The `add_*` methods copy files, and the `move_*` methods take them out of a *scratch directory*,
//! a temporary directory from [`Store::scratch`]. A *text object* is a single file that evaluation
//! creates, such as a `.drv` file. The outputs of builds are added by `output.rs` instead.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use rayon::prelude::*;

use crate::draft::Draft;
use crate::record::StagedObject;
use crate::registration::register;
use crate::source::{flat_file_path, modified_while_reading_error};
use crate::{
    CAHash, Context, DeferredObjects, Error, FileListing, HashAlgorithm, HashedFiles, NixHash,
    ObjectInfo, Result, Store, StorePath, TextObject, build_ca_path, files, hash_file,
};

impl Store {
    /// Copies the listed files into the store, as an object that is addressed by its NAR hash. The
    /// files are not read if they were added before and their metadata has not changed since.
    pub fn add_listed(&self, name: &str, listing: FileListing) -> Result<StorePath> {
        if let Some(path) = self.cache().unchanged_source(name, &listing)? {
            return Ok(path);
        }
        let scratch = self.scratch()?;
        let fingerprint = listing.fingerprint();
        let mut draft = Draft::new(self, scratch.join("object"));
        let source = draft.hash_and_copy_new_files(listing)?;
        if let Some(fingerprint) = fingerprint {
            self.cache().set_source_hash(&fingerprint, &source.nar_hash);
        }
        self.add_draft(name, source, draft)
    }

    /// Like [`Self::add_listed`], for files that have been hashed already. Only the files whose
    /// contents are new to the store are read again.
    pub fn add_source(&self, name: &str, source: HashedFiles) -> Result<StorePath> {
        let scratch = self.scratch()?;
        self.add_draft(name, source, Draft::new(self, scratch.join("object")))
    }

    fn add_draft(&self, name: &str, source: HashedFiles, draft: Draft<'_>) -> Result<StorePath> {
        let path = source.store_path(name)?;
        if !self.contains(&path)? {
            let location = draft.complete(&source)?;
            let address = CAHash::Nar(source.nar_hash.clone());
            let info = ObjectInfo::new(path.clone(), &source, Some(&address));
            register(
                self,
                vec![StagedObject { info, contents: HashedFiles { location, ..source } }],
            )?;
        }
        Ok(path)
    }

    /// Like [`Self::add_source`], for files in a scratch directory, which may be moved out of it.
    pub fn move_source(&self, name: &str, contents: HashedFiles) -> Result<StorePath> {
        self.move_source_with_references(name, contents, BTreeSet::new())
    }

    /// Like [`Self::move_source`], for an object that refers to other objects.
    pub fn move_source_with_references(
        &self,
        name: &str,
        contents: HashedFiles,
        references: BTreeSet<StorePath>,
    ) -> Result<StorePath> {
        let address = CAHash::Nar(contents.nar_hash.clone());
        let path = build_ca_path(name, &address, &references, false).map_err(Error::input)?;
        if !self.contains(&path)? {
            let mut info = ObjectInfo::new(path.clone(), &contents, Some(&address));
            info.references = references;
            register(self, vec![StagedObject { info, contents }])?;
        }
        Ok(path)
    }

    /// Copies one file into the store, as an object that is addressed by the SHA-256 of its bytes.
    /// Nix calls this a flat content address.
    pub fn add_file(&self, name: &str, file: &Path) -> Result<StorePath> {
        let hash = hash_file(file, HashAlgorithm::Sha256)?;
        let path = flat_file_path(name, &hash)?;
        if self.contains(&path)? {
            return Ok(path);
        }
        let scratch = self.scratch()?;
        let copy = scratch.join("object");
        fs::copy(file, &copy).path_context("copy", file)?;
        files::set_mode(&copy, 0o444)?;
        if hash_file(&copy, HashAlgorithm::Sha256)? != hash {
            return Err(modified_while_reading_error(file));
        }
        self.move_file(name, &copy, &hash)
    }

    /// Like [`Self::add_file`], for a file in a scratch directory, which may be moved out of it.
    /// The file must not be executable, and the caller must have checked that it has `hash`.
    pub fn move_file(&self, name: &str, file: &Path, hash: &NixHash) -> Result<StorePath> {
        let path = flat_file_path(name, hash)?;
        if !self.contains(&path)? {
            let contents = HashedFiles::read(file, None)?;
            let info = ObjectInfo::new(path.clone(), &contents, Some(&CAHash::Flat(hash.clone())));
            register(self, vec![StagedObject { info, contents }])?;
        }
        Ok(path)
    }

    /// Adds text objects in one batch. Each text must come after the texts that it refers to. A dry
    /// run may have left some sources unwritten, as [deferred objects](DeferredObjects). A text
    /// that refers to such a source is not written either.
    pub fn add_texts<'a>(&self, texts: impl IntoIterator<Item = &'a TextObject>) -> Result<()> {
        let mut paths = HashSet::new();
        let texts: Vec<_> = texts.into_iter().filter(|text| paths.insert(text.path())).collect();
        self.pin(paths)?;
        let missing: Vec<_> = texts
            .into_par_iter()
            .with_min_len(256)
            .filter(|text| !self.is_on_disk(text.path()).unwrap_or(false))
            .collect();
        let mut to_write = Vec::new();
        for text in missing {
            if text.references().iter().any(|reference| self.is_deferred(reference)) {
                DeferredObjects::new(self).add_text(text)?;
            } else {
                to_write.push(text);
            }
        }
        if to_write.is_empty() {
            return Ok(());
        }
        let scratch = self.scratch()?;
        let staged = to_write.into_par_iter().with_min_len(16).map(|text| {
            let location = scratch.join(text.path().to_basename());
            fs::write(&location, text.contents()).path_context("write", &location)?;
            Ok(text.to_staged(location))
        });
        register(self, staged.collect::<Result<Vec<_>>>()?)
    }
}
