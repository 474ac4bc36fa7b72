//! Adds the user's files, and texts made by evaluation, to the store.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use rayon::prelude::*;

use crate::derivation::sha256;
use crate::draft::Draft;
use crate::register::Staged;
use crate::source::changed;
use crate::{
    CAHash, Context, Derivation, Digest, Error, HashAlgorithm, Listing, NixHash, ObjectInfo,
    Result, Source, Store, StorePath, build_ca_path, build_text_path, files, hash_file,
};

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
}

impl Store {
    /// Adds the files that were listed. They are not read if they were before, and look the same.
    /// `before_copy` is called unless the store has them already.
    pub fn add_listed(
        &self,
        name: &str,
        listing: Listing,
        before_copy: impl FnOnce(),
    ) -> Result<StorePath> {
        let (notes, fingerprint) = (self.notes("source"), listing.fingerprint());
        if let Some(hash) = fingerprint.and_then(|fingerprint| notes.read(fingerprint.0)) {
            let address = CAHash::Nar(NixHash::Sha256(hash));
            let path = build_ca_path(name, &address, [], false).map_err(Error::input)?;
            if self.contains(&path)? {
                return Ok(path);
            }
        }
        let scratch = self.scratch()?;
        let mut draft = Draft::new(self, scratch.join("object"));
        let source = draft.read(listing)?;
        if let (Some(fingerprint), NixHash::Sha256(hash)) = (fingerprint, &source.nar_hash) {
            notes.write(fingerprint.0, hash);
        }
        if !self.contains(&source.store_path(name)?)? {
            before_copy();
        }
        self.add_draft(name, source, draft)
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
        fs::copy(file, &copy).at("copy", file)?;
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
        let missing: Vec<_> = missing.collect();
        if missing.is_empty() {
            return Ok(());
        }
        let scratch = self.scratch()?;
        let staged = missing.into_par_iter().with_min_len(16).map(|text| {
            let location = scratch.join(text.path.to_basename());
            fs::write(&location, &text.contents).at("write", &location)?;
            let contents = Source::of_bytes(location, &text.contents);
            let address = CAHash::Text(sha256(&text.contents));
            let info = ObjectInfo::new(text.path.clone(), &contents, Some(&address));
            Ok(Staged {
                info: ObjectInfo { references: text.references.clone(), ..info },
                contents,
            })
        });
        self.register(staged.collect::<Result<Vec<_>>>()?)
    }
}

fn flat_path(name: &str, hash: &NixHash) -> Result<StorePath> {
    build_ca_path(name, &CAHash::Flat(hash.clone()), [], false).map_err(Error::input)
}
