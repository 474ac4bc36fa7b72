//! Adds the user's files, and texts made by evaluation, to the store.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::derivation::sha256;
use crate::draft::Draft;
use crate::register::Staged;
use crate::source::changed;
use crate::{
    CAHash, Context, Derivation, Digest, Error, HashAlgorithm, Listing, NixHash, ObjectInfo,
    Result, Source, Store, StorePath, build_ca_path, build_text_path, files, hash_file,
};

/// The notes from the fingerprint of a listing to its NAR hash.
const SOURCE_HASHES: &str = "source";

/// A file that is named by its text and references, as `.drv` files are.
pub struct Text {
    path: StorePath,
    contents: Vec<u8>,
    references: BTreeSet<StorePath>,
}

impl Text {
    pub fn new(name: &str, contents: Vec<u8>, references: BTreeSet<StorePath>) -> Result<Self> {
        let path = build_text_path(name, &contents, &references).map_err(Error::input)?;
        Ok(Self { path, contents, references })
    }

    /// The `.drv` file of a derivation whose path and text have been worked out already.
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

    /// Describes the object, given a file at `location` that has these contents.
    pub(crate) fn staged(&self, location: PathBuf) -> Staged {
        let contents = Source::of_bytes(location, &self.contents);
        let address = CAHash::Text(sha256(&self.contents));
        let info = ObjectInfo::new(self.path.clone(), &contents, Some(&address));
        Staged { info: ObjectInfo { references: self.references.clone(), ..info }, contents }
    }
}

impl Store {
    /// Adds the files that were listed. They are not read if they were before, and look the same.
    pub fn add_listed(&self, name: &str, listing: Listing) -> Result<StorePath> {
        if let Some(path) = self.unchanged_source(name, &listing)? {
            return Ok(path);
        }
        let (scratch, fingerprint) = (self.scratch()?, listing.fingerprint());
        let mut draft = Draft::new(self, scratch.join("object"));
        let source = draft.read(listing)?;
        if let (Some(fingerprint), NixHash::Sha256(hash)) = (fingerprint, &source.nar_hash) {
            self.notes(SOURCE_HASHES).write(fingerprint.0, hash);
        }
        self.add_draft(name, source, draft)
    }

    /// The object that the listed files gave before, if they look the same and the store has it.
    pub(crate) fn unchanged_source(
        &self,
        name: &str,
        listing: &Listing,
    ) -> Result<Option<StorePath>> {
        let notes = self.notes(SOURCE_HASHES);
        let Some(hash) = listing.fingerprint().and_then(|it| notes.read(it.0)) else {
            return Ok(None);
        };
        let address = CAHash::Nar(NixHash::Sha256(hash));
        let path = build_ca_path(name, &address, [], false).map_err(Error::input)?;
        Ok(self.contains(&path)?.then_some(path))
    }

    /// Copies a source in under its NAR hash. Only contents that the store lacks are read again.
    pub fn add_source(&self, name: &str, source: Source) -> Result<StorePath> {
        let scratch = self.scratch()?;
        self.add_draft(name, source, Draft::new(self, scratch.join("object")))
    }

    fn add_draft(&self, name: &str, source: Source, draft: Draft<'_>) -> Result<StorePath> {
        let path = source.store_path(name)?;
        if !self.contains(&path)? {
            let location = draft.complete(&source)?;
            let address = CAHash::Nar(source.nar_hash.clone());
            let info = ObjectInfo::new(path.clone(), &source, Some(&address));
            self.register(vec![Staged { info, contents: Source { location, ..source } }])?;
        }
        Ok(path)
    }

    /// Like [`Self::add_source`] for a source in a scratch folder, which it may take away.
    pub fn move_source(&self, name: &str, contents: Source) -> Result<StorePath> {
        self.move_source_with(name, contents, BTreeSet::new())
    }

    /// The same, for a source that refers to other objects.
    pub fn move_source_with(
        &self,
        name: &str,
        contents: Source,
        references: BTreeSet<StorePath>,
    ) -> Result<StorePath> {
        let address = CAHash::Nar(contents.nar_hash.clone());
        let path = build_ca_path(name, &address, &references, false).map_err(Error::input)?;
        if !self.contains(&path)? {
            let info = ObjectInfo {
                references,
                ..ObjectInfo::new(path.clone(), &contents, Some(&address))
            };
            self.register(vec![Staged { info, contents }])?;
        }
        Ok(path)
    }

    /// Copies a file in under the hash of its bytes.
    pub fn add_file(&self, name: &str, file: &Path) -> Result<StorePath> {
        let hash = hash_file(file, HashAlgorithm::Sha256)?;
        let path = flat_path(name, &hash)?;
        if self.contains(&path)? {
            return Ok(path);
        }
        let scratch = self.scratch()?;
        let copy = scratch.join("object");
        fs::copy(file, &copy).path_context("copy", file)?;
        files::set_mode(&copy, 0o444)?;
        if hash_file(&copy, HashAlgorithm::Sha256)? != hash {
            return Err(changed(file));
        }
        self.move_file(name, &copy, &hash)
    }

    /// The same for a file in a scratch folder, which it may take away. It is not executable, and the
    /// caller has seen that it has this hash.
    pub fn move_file(&self, name: &str, file: &Path, hash: &NixHash) -> Result<StorePath> {
        let path = flat_path(name, hash)?;
        if !self.contains(&path)? {
            let contents = Source::read(file, None)?;
            let info = ObjectInfo::new(path.clone(), &contents, Some(&CAHash::Flat(hash.clone())));
            self.register(vec![Staged { info, contents }])?;
        }
        Ok(path)
    }

    /// The Merkle hash of the files that were listed, which are not added. They are not read if they
    /// were before, and look the same.
    pub fn digest_of(&self, listing: &Listing) -> Result<Digest> {
        let (notes, fingerprint) = (self.notes("digest"), listing.fingerprint());
        if let Some(digest) = fingerprint.and_then(|fingerprint| notes.read(fingerprint.0)) {
            return Ok(digest);
        }
        let digest = listing.digest()?;
        fingerprint.inspect(|fingerprint| notes.write(fingerprint.0, &digest));
        Ok(digest)
    }

    /// Adds texts in one batch. Each comes after those that it refers to.
    pub fn add_texts<'a>(&self, texts: impl IntoIterator<Item = &'a Text>) -> Result<()> {
        let mut seen = HashSet::new();
        let texts: Vec<_> = texts.into_iter().filter(|text| seen.insert(&text.path)).collect();
        self.pin(seen)?;
        let missing = (texts.into_par_iter().with_min_len(256))
            .filter(|text| !self.is_here(&text.path).unwrap_or(false));
        let mut new = Vec::new();
        for text in missing.collect::<Vec<_>>() {
            if !self.defer_text(text)? {
                new.push(text);
            }
        }
        if new.is_empty() {
            return Ok(());
        }
        let scratch = self.scratch()?;
        let staged = new.into_par_iter().with_min_len(16).map(|text| {
            let location = scratch.join(text.path.to_basename());
            fs::write(&location, &text.contents).path_context("write", &location)?;
            Ok(text.staged(location))
        });
        self.register(staged.collect::<Result<Vec<_>>>()?)
    }
}

pub(crate) fn flat_path(name: &str, hash: &NixHash) -> Result<StorePath> {
    build_ca_path(name, &CAHash::Flat(hash.clone()), [], false).map_err(Error::input)
}
